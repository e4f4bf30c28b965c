"""The list of runs, one run, one turn, and two runs side by side."""

from contextlib import suppress
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from goppi.core.entries import Status
from goppi.core.errors import NotFound, SetupError
from goppi.core.values import decode
from goppi.reports.trace import trace_of
from goppi.reports.trace_comparison import compare
from goppi.reports.trace_requests import request_at, request_of
from goppi.reports.trace_tree import Lineage
from goppi.store.trees import load_run
from goppi.viewer.links import page_of, page_with
from goppi.viewer.run_view import children_of, run_view
from goppi.viewer.visit import Visiting, first_page

router = APIRouter()


@router.get("/")
def runs(
    visit: Visiting,
    q: Annotated[str, Query(max_length=500)] = "",
    agent: str = "",
    status: Status | Literal[""] = "",
    children: bool = False,
    before: str = "",
) -> Response:
    found, last = first_page(
        visit.store.runs(
            agent=agent.strip() or None,
            status=status or None,
            owner=visit.visitor.owner,
            children=children or bool(q.strip()),  # What is looked for may be in an item of a map.
            before=before or None,
            text=q.strip() or None,
        )
    )
    query = {"q": q, "agent": agent, "status": status, "children": children}
    named = None
    with suppress(NotFound):
        named = q.strip() and visit.load(q.strip()).started.run_id
    statuses = get_args(Status)
    return visit.page("runs.html", runs=found, named=named, query=query, statuses=statuses, before=before, last=last)


@router.get("/run")
def run(
    visit: Visiting, id: str, page: int = 1, children: int = 1, status: Status | None = None, costliest: bool = False
) -> Response:
    trace = trace_of(visit.store, stored := visit.load(id))
    listed = children_of(trace, status, costliest_first=costliest)
    view = run_view(Lineage(visit.store), trace, visit.visitor, page=page, children=listed, children_page=children)
    query = {"id": id, "page": page > 1 and page, "children": children > 1 and children}
    return visit.page(
        "run.html", view=view, query=query | {"status": status, "costliest": costliest}, hint=visit.hint(stored)
    )


@router.get("/turn")
def turn(visit: Visiting, id: str, n: int) -> Response:
    trace = trace_of(visit.store, visit.load(id))
    sent = request_of(visit.store, trace, n)
    return visit.page(
        "turn.html", run=trace.run, turn=trace.run.turns[n - 1], sent=sent, body=decode(sent.body), entry=trace.asked[n]
    )


@router.get("/request")
def request(visit: Visiting, id: str, entry: int) -> Response:
    return Response(request_at(visit.store, visit.load(id), entry).body, media_type="application/json; charset=utf-8")


@router.get("/result")
def result(visit: Visiting, id: str, digest: str) -> Response:
    if digest not in visit.load(id).state().stored:
        raise NotFound(digest)
    return PlainTextResponse(visit.store.blob(digest))


@router.get("/compare")
def side_by_side(visit: Visiting, id: Annotated[list[str] | None, Query()] = None, page: int | None = None) -> Response:
    if not id or len(id) != 2:
        raise SetupError("Tick two runs to compare.")
    left, right = sorted(map(visit.load, id), key=lambda stored: stored.started.at)
    comparison = compare(visit.store, left, right)
    parting_page = page_with((comparison.parting or 0) + 1)
    return visit.page(
        "compare.html",
        ids=id,
        runs=[load_run(visit.store, stored.started.run_id) for stored in (left, right)],
        comparison=comparison,
        page=page_of(comparison.pairs, page or parting_page),
        parting_page=page and parting_page,
    )
