"""The texts, arguments and results of a `Work`. They are random, and the same in every process."""

import datetime
import random
from functools import cache
from typing import Any

from bench.matrix.cells import Work

Json = dict[str, Any]
TOOL = "find_order"
_DAY = datetime.date(2031, 5, 4)
_ENGLISH = (
    'the customer asked whether order 1042 had shipped and "express" delivery was charged twice so we should check '
    "payment records, warehouse notes and refund policy before answering. Total: $18.50\n"
)
_KOREAN = (
    "고객님께서 주문하신 상품의 결제가 두 번 처리되어 환불을 접수했습니다. "
    "배송 현황과 영수증(PDF)은 3일 안에 보내 드립니다 🙏\n"
)


@cache
def prose(characters: int, seed: str, korean: bool = False) -> str:
    words = random.Random(seed).choices((_KOREAN if korean else _ENGLISH).split(" "), k=characters // 2)
    return f"So {' '.join(words)}"[: characters - 1] + "."


def reply_text(work: Work, turn: int) -> str:
    return prose(work.characters, f"reply {turn}", work.korean)


def arguments(work: Work, turn: int) -> Json:
    if not work.items:
        return {"number": turn, "query": prose(40, f"query {turn}", work.korean)}
    lines = [
        {"sku": f"A-{turn}-{n}", "quantity": n, "due": "2031-05-04", "address": {"city": "Busan", "floor": n % 7}}
        for n in range(work.items)
    ]
    return {"number": turn, "lines": lines}


@cache
def result(work: Work, turn: int) -> Any:
    """No two are equal, so nothing can be stored or encoded once for all."""
    if work.result == "image":
        return b"\x89PNG\r\n\x1a\n" + random.Random(turn).randbytes(work.size)
    if work.result == "rows":
        notes = [prose(30, f"note {n}", korean=n % 3 == 0) for n in range(50)]
        rows = [
            {"id": n, "turn": turn, "note": notes[n % 50], "total": n / 4, "due": _DAY, "tags": ["web", "kr"]}
            for n in range(work.size)
        ]
        return {"count": len(rows), "rows": rows}
    if work.result == "log":
        return f"Log {turn}. {prose(work.size, 'log')}"
    return prose(work.characters, f"result {turn}", work.korean)
