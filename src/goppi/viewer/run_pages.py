"""The pages about runs: their list, one run, one turn, two runs side by side, and a run as a single file."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from goppi.core.entries import Status
from goppi.core.errors import NotFound, SetupError
from goppi.core.run import is_eval
from goppi.core.values import Json, decode
from goppi.reports import cost
from goppi.reports.compare import compare
from goppi.reports.trace import Trace, findings, request_at, request_of, setup_of, trace_of
from goppi.reports.tree import Lineage, PendingCall, branches
from goppi.store.base import Store
from goppi.store.trees import load_run, runs_in
from goppi.viewer import charts
from goppi.viewer.access import Visitor
from goppi.viewer.pages import CurrentVisit, FileLinks, Page, first_page, page_number_of, page_of, render

_MAX_RUNS_IN_A_FILE = 200
_MAX_WAITING_RUNS = 20  # A run's page shows the pending calls of this many runs. The inbox has all of them.
# The dollars by tool need the journal of every run in the tree. A larger tree gets a link to the spend page instead.
_MAX_RUNS_TO_ADD_UP = 200
_MAX_TOOL_COSTS = 8

router = APIRouter()


@router.get("/")
def runs(
    visit: CurrentVisit,
    q: Annotated[str, Query(max_length=500)] = "",
    agent: str = "",
    status: Status | Literal[""] = "",
    children: bool = False,
    before: str = "",
) -> Response:
    text = q.strip()
    found, last = first_page(
        visit.store.runs(
            agent=agent.strip() or None,
            status=status or None,
            owner=visit.visitor.owner,
            children=children or bool(text),  # The text may be in a child, such as an item of a map.
            before=before or None,
            text=text or None,
        )
    )
    named = None  # The run whose id is the text of the search.
    if text:
        with suppress(NotFound):
            named = visit.load(text).started.run_id
    query = {"q": q, "agent": agent, "status": status, "children": children}
    statuses = get_args(Status)
    return visit.page("runs.html", runs=found, named=named, query=query, statuses=statuses, before=before, last=last)


@router.get("/run")
def run(
    visit: CurrentVisit,
    id: str,
    page: int = 1,
    children: int = 1,
    status: Status | None = None,
    costliest: bool = False,
) -> Response:
    """`page` is the page of turns or steps, and `children` is the page of children."""
    stored = visit.load(id)
    trace = trace_of(visit.store, stored)
    listed = page_of(_children(trace, status, costliest_first=costliest), children)
    view = _run_view(Lineage(visit.store), trace, visit.visitor, page=page, children=listed)
    query = {
        "id": id,
        "page": page if page > 1 else None,
        "children": children if children > 1 else None,
        "status": status,
        "costliest": costliest,
    }
    return visit.page("run.html", view=view, query=query, hint=visit.hint(stored))


@router.get("/turn")
def turn(visit: CurrentVisit, id: str, n: int) -> Response:
    trace = trace_of(visit.store, visit.load(id))
    sent = request_of(visit.store, trace, n)
    return visit.page(
        "turn.html",
        run=trace.run,
        turn=trace.run.turns[n - 1],
        sent=sent,
        body=decode(sent.body),
        entry=trace.request_positions[n],
    )


@router.get("/request")
def request(visit: CurrentVisit, id: str, entry: int) -> Response:
    return Response(request_at(visit.store, visit.load(id), entry).body, media_type="application/json; charset=utf-8")


@router.get("/result")
def result(visit: CurrentVisit, id: str, digest: str) -> Response:
    if digest not in visit.load(id).state().stored:
        raise NotFound(digest)
    return PlainTextResponse(visit.store.blob(digest))


@router.get("/compare")
def side_by_side(
    visit: CurrentVisit, id: Annotated[list[str] | None, Query()] = None, page: int | None = None
) -> Response:
    if not id or len(id) != 2:
        raise SetupError("Select two runs to compare.")
    left, right = sorted(map(visit.load, id), key=lambda stored: stored.started.at)
    comparison = compare(visit.store, left, right)
    parting_page = page_number_of((comparison.parting or 0) + 1)
    return visit.page(
        "compare.html",
        ids=id,
        runs=[load_run(visit.store, stored.started.run_id) for stored in (left, right)],
        comparison=comparison,
        page=page_of(comparison.pairs, page or parting_page),
        parting_page=parting_page if page else None,
    )


def as_file(store: Store, run_id: str, hint: str | None = None) -> str:
    """One page with the run and the runs below it. It has whole texts, and needs no server."""
    ids = [run.id for run in islice(runs_in(store, run_id), _MAX_RUNS_IN_A_FILE + 1)]
    kept = ids[:_MAX_RUNS_IN_A_FILE]
    visitor = Visitor(may_decide=False)
    lineage = Lineage(store)
    views = []
    for each in kept:
        trace = trace_of(store, store.load(each))
        views.append(_run_view(lineage, trace, visitor, page=None, children=page_of(trace.run.children, None)))
    return render(
        "file.html",
        views=views,
        hint=hint,
        is_cut=kept != ids,
        visitor=visitor,
        links=FileLinks({each: index for index, each in enumerate(kept)}),
        stored_text=lambda digest: store.blob(digest).decode(),
    )


def _run_view(lineage: Lineage, trace: Trace, visitor: Visitor, *, page: int | None, children: Page[str]) -> Json:
    """The values for `run_body.html`. If `page` is None, all turns and steps are shown."""
    run = trace.run
    state = trace.state
    store = lineage.store
    found = findings(trace)
    descendants = list(branches(store, children.rows))
    is_small = len(run.children) + sum(len(branch.run.children) for branch in descendants) <= _MAX_RUNS_TO_ADD_UP
    return {
        "trace": trace,
        "run": run,
        "is_eval": is_eval(run.kind, run.agent),
        "ancestors": [each.started for each in lineage.from_root(state)[:-1] if visitor.may_see(each.started.owner)],
        "setup": setup_of(store, state) if run.kind == "agent" else None,
        "pending": [each for each in _pending_calls(trace, lineage) if visitor.may_see(each.state.started.owner)],
        "findings": found,
        "chart": charts.token_chart(run.turns, found),
        "lanes": charts.lanes(trace),
        "costs": charts.largest(cost.of_run(store, run.id).by_tool, _MAX_TOOL_COSTS) if is_small else [],
        "turns": page_of(run.turns, page),
        "steps": page_of(list(state.steps.values()), page),
        "incidents": trace.incidents_by_turn(),
        "children": children,
        "branches": [branch for branch in descendants if visitor.may_see(branch.run.owner)],
        "statuses": Counter(trace.statuses().values()),
    }


def _children(trace: Trace, status: Status | None, *, costliest_first: bool) -> list[str]:
    tallies = trace.state.children.tallies
    children = [child for child, child_status in trace.statuses().items() if status in (None, child_status)]
    if costliest_first:
        children.sort(key=lambda child: -tally.cost if (tally := tallies[child]) else 0)
    return children


def _pending_calls(trace: Trace, lineage: Lineage) -> list[PendingCall]:
    """The pending calls of the run and of the runs below it. The run's own calls have no `run_id`."""
    waiting = list(dict.fromkeys(call.run_id for call in trace.run.pending))[:_MAX_WAITING_RUNS]
    states = [lineage.state(run_id) if run_id else trace.state for run_id in waiting]
    return [pending for state in states for pending in lineage.pending_calls(state)]
