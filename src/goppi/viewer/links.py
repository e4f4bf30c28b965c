"""Addresses. Every page is in one folder and every link is relative, so the viewer works under any prefix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

PAGE = 50
Item = TypeVar("Item")


def url(page: str = "", /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "", False)}
    return f"./{page}?{urlencode(given, doseq=True)}" if given else f"./{page}"


class Page(NamedTuple, Generic[Item]):
    rows: Sequence[Item]
    number: int
    last: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE


def page_with(number: int) -> int:
    """The page that has the row of this number, counting from one."""
    return math.ceil(number / PAGE) or 1


def page_of(rows: Sequence[Item], number: int) -> Page[Item]:
    last = page_with(len(rows))
    number = min(max(number, 1), last)
    return Page(rows[(number - 1) * PAGE : number * PAGE], number, last)


class ServedLinks:
    served = True

    def anchor(self, run_id: str, turn: int) -> str:
        return f"turn-{turn}"

    def run(self, run_id: str) -> str | None:
        return url("run", id=run_id)

    def turn(self, run_id: str, turn: int) -> str:
        page = page_with(turn)
        return f"{url('run', id=run_id, page=page > 1 and page)}#turn-{turn}"


@dataclass(frozen=True)
class FileLinks:
    """Within one file that holds several runs."""

    places: dict[str, int]
    served = False

    def anchor(self, run_id: str, turn: int) -> str:
        return f"run-{place}-turn-{turn}" if (place := self.places[run_id]) else f"turn-{turn}"

    def run(self, run_id: str) -> str | None:
        return f"#run-{self.places[run_id]}" if run_id in self.places else None

    def turn(self, run_id: str, turn: int) -> str:
        return f"#{self.anchor(run_id, turn)}"
