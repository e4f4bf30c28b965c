"""The demo's scripted model. Each reply depends only on the request, so it also works for a resumed or forked run."""

import re

from goppi.core.values import Json, decode, describe
from goppi.testing import Reply, Request, call

_APOLOGY = (
    "고객님, 안녕하세요.\n\n{order_id} 주문이 중복 결제된 것을 확인하여 {amount:,}원을 환불했습니다. "
    "카드사에 따라 영업일 기준 3~5일이 걸릴 수 있습니다.\n불편을 드려 죄송합니다."
)
_NOTHING_DUE = "고객님, 안녕하세요.\n\n결제 내역을 확인했으나 환불해 드릴 중복 결제는 없었습니다."
_ENGLISH_APOLOGY = "Hello,\n\nOrder {order_id} was charged twice, and we have refunded {amount:,} won. We are sorry."
_ENGLISH_NOTHING_DUE = "Hello,\n\nWe have checked your payments, and found no double charge to refund."


def support_script(request: Request) -> Reply:
    if not (match := re.search(r"TICKET-\d+", request.prompt)):
        return Reply("티켓 번호를 알려 주세요.")
    ticket_id = match[0]
    results = [block for message in request.messages for block in message["content"] if block["type"] == "tool_result"]
    if not results:
        return Reply("티켓을 먼저 확인하겠습니다.", call("get_ticket", ticket_id=ticket_id))
    if failed := next((result for result in results if result.get("is_error")), None):
        return Reply(f"{ticket_id} 처리를 마치지 못했습니다. 담당자의 확인이 필요합니다: {describe(failed['content'])}")
    replies = _replies_for(ticket_id, decode(results[0]["content"]))
    return replies[min(len(results), len(replies)) - 1]


def _replies_for(ticket_id: str, ticket: Json) -> list[Reply]:
    """The replies that follow the result of `get_ticket`, in order."""
    duplicates = _duplicates(ticket["payments"])
    amount = sum(payment["amount_krw"] for payment in duplicates)
    in_english = ticket["body"].isascii()
    if duplicates:
        message = (_ENGLISH_APOLOGY if in_english else _APOLOGY).format(amount=amount, **duplicates[0])
        note = f"중복 결제 {', '.join(payment['id'] for payment in duplicates)} 환불"
        outcome = f"중복 결제 {amount:,}원을 환불하고"
    else:
        message = _ENGLISH_NOTHING_DUE if in_english else _NOTHING_DUE
        note = "중복 결제 없음"
        outcome = "환불할 중복 결제가 없음을"
    why = "같은 주문이 중복으로 결제되었습니다. 나중 결제를 환불합니다."
    return [
        *(Reply(why, call("refund", payment_id=payment["id"])) for payment in duplicates),
        Reply("고객에게 결과를 알립니다.", call("send_reply", ticket_id=ticket_id, message=message)),
        Reply(call("update_ticket", ticket_id=ticket_id, status="resolved", note=note)),
        Reply(f"{ticket_id} 처리 완료: {outcome} 고객에게 안내했습니다."),
    ]


def _duplicates(payments: list[Json]) -> list[Json]:
    """The payments that come after the first for their order, and have not been refunded."""
    first = {payment["order_id"]: payment for payment in reversed(payments)}
    return [payment for payment in payments if payment is not first[payment["order_id"]] and not payment["refunded"]]
