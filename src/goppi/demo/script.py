"""The demo's scripted model. It goes by the history alone, so a resumed or forked run finds its place."""

import re

from goppi.core.values import decode, describe
from goppi.testing import Reply, Request, call

_APOLOGY = (
    "고객님, 안녕하세요.\n\n{order_id} 주문이 중복 결제된 것을 확인하여 {amount_krw:,}원을 환불했습니다. "
    "카드사에 따라 영업일 기준 3~5일이 걸릴 수 있습니다.\n불편을 드려 죄송합니다."
)


def support_script(request: Request) -> Reply:
    ticket_id = re.findall(r"TICKET-\d+", request.prompt)[0]
    results = [b for message in request.messages for b in message["content"] if b["type"] == "tool_result"]
    if not results:
        return Reply("티켓을 먼저 확인하겠습니다.", call("get_ticket", ticket_id=ticket_id))
    if failed := next((result for result in results if result.get("is_error")), None):
        return Reply(f"{ticket_id} 처리를 마치지 못했습니다. 담당자의 확인이 필요합니다: {describe(failed['content'])}")
    duplicate = decode(results[0]["content"])["payments"][-1]
    steps = [
        Reply(
            "같은 주문이 2초 간격으로 두 번 결제되었습니다. 두 번째 결제를 환불합니다.",
            call("refund", payment_id=duplicate["id"]),
        ),
        Reply(
            "고객에게 결과를 알립니다.", call("send_reply", ticket_id=ticket_id, message=_APOLOGY.format(**duplicate))
        ),
        Reply(call("update_ticket", ticket_id=ticket_id, status="resolved", note=f"중복 결제 {duplicate['id']} 환불")),
        Reply(f"{ticket_id} 처리 완료: 중복 결제 {duplicate['amount_krw']:,}원을 환불하고 고객에게 안내했습니다."),
    ]
    return steps[min(len(results), len(steps)) - 1]
