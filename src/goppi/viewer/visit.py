"""One request of someone who has been let in."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, TypeAlias

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse

from goppi.core.errors import NotFound
from goppi.store.base import RunRow, Store, Stored
from goppi.viewer.access import Visitor, has_cookie
from goppi.viewer.links import PAGE
from goppi.viewer.rendering import render

OnDecided: TypeAlias = Callable[[str], Awaitable[None]]
Hint: TypeAlias = Callable[[Stored], str | None]


@dataclass(frozen=True)
class Visit:
    request: Request
    visitor: Visitor
    store: Store
    on_decided: OnDecided | None
    hint: Hint

    def load(self, run_id: str) -> Stored:
        """Every page reads a run through this. Someone else's is as missing as one that never was."""
        stored = self.store.load(run_id)
        if not self.visitor.may_see(stored.started.owner):
            raise NotFound(run_id)
        return stored

    def page(self, template: str, /, **values: object) -> HTMLResponse:
        return HTMLResponse(render(template, visitor=self.visitor, has_cookie=has_cookie(self.request), **values))


def first_page(runs: Iterable[RunRow]) -> tuple[list[RunRow], str | None]:
    """With the id to go on from, if there are more."""
    found = list(islice(runs, PAGE + 1))
    return found[:PAGE], found[PAGE - 1].id if len(found) > PAGE else None


async def _visit(request: Request) -> Visit:
    visit: Visit = request.state.visit
    return visit


Visiting: TypeAlias = Annotated[Visit, Depends(_visit)]
