"""What the page of one run shows, served or as a file."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from goppi.core.run import is_eval
from goppi.core.values import Json
from goppi.reports import cost
from goppi.reports.trace import Trace, trace_of
from goppi.reports.trace_findings import findings
from goppi.reports.trace_requests import setup_of
from goppi.reports.trace_tree import Lineage, Question, branches
from goppi.store.base import Store
from goppi.store.trees import runs_in
from goppi.viewer import charts
from goppi.viewer.access import Visitor
from goppi.viewer.links import FileLinks, Item, Page, page_of
from goppi.viewer.rendering import render

MOST_RUNS_IN_A_FILE = 200
_MOST_ASKING = 20  # Runs whose pending calls are on the page. The inbox has them all.
_MOST_ADDED_UP = 200  # Children whose journals are read for the dollars by tool, without being asked to.
_MOST_ITEMS = 8


def run_view(
    lineage: Lineage,
    trace: Trace,
    visitor: Visitor,
    *,
    page: int | None,
    children: Sequence[str],
    children_page: int | None,
) -> Json:
    """A page of None is all of them."""
    run, state, store = trace.run, trace.state, lineage.store
    found, listed = findings(trace), _page(children, children_page)
    below = list(branches(store, listed.rows))
    is_small = len(run.children) + sum(len(branch.run.children) for branch in below) <= _MOST_ADDED_UP
    return {
        "trace": trace,
        "run": run,
        "is_eval": is_eval(run.kind, run.agent),
        "above": [each.started for each in lineage.above(state) if visitor.may_see(each.started.owner)],
        "setup": setup_of(store, state) if run.kind == "agent" else None,
        "questions": [each for each in _questions(trace, lineage) if visitor.may_see(each.state.started.owner)],
        "findings": found,
        "chart": charts.token_chart(run.turns, found),
        "lanes": charts.lanes(trace),
        "costs": charts.largest(cost.of_run(store, run.id).by_tool, _MOST_ITEMS) if is_small else [],
        "turns": _page(run.turns, page),
        "steps": _page(list(state.steps.values()), page),
        "incidents": trace.incidents_by_turn(),
        "children": listed,
        "branches": [branch for branch in below if visitor.may_see(branch.run.owner)],
        "statuses": Counter(trace.statuses().values()),
    }


def children_of(trace: Trace, status: str | None, *, costliest_first: bool) -> list[str]:
    tallies = trace.state.children.tallies
    children = [child for child, its in trace.statuses().items() if status in (None, its)]
    if costliest_first:
        children.sort(key=lambda child: -tally.cost if (tally := tallies[child]) else 0)
    return children


def as_file(store: Store, run_id: str, hint: str | None = None) -> str:
    """The run and those below it, with whole texts, in a page that needs nothing else."""
    ids = [run.id for run in islice(runs_in(store, run_id), MOST_RUNS_IN_A_FILE + 1)]
    kept, visitor, views = ids[:MOST_RUNS_IN_A_FILE], Visitor(may_decide=False), []
    lineage = Lineage(store)
    for each in kept:
        trace = trace_of(store, store.load(each))
        views.append(run_view(lineage, trace, visitor, page=None, children=trace.run.children, children_page=None))
    return render(
        "file.html",
        views=views,
        hint=hint,
        is_cut=kept != ids,
        visitor=visitor,
        links=FileLinks({each: place for place, each in enumerate(kept)}),
        stored_text=lambda digest: store.blob(digest).decode(),
    )


def _page(rows: Sequence[Item], number: int | None) -> Page[Item]:
    return Page(rows, 1, 1) if number is None else page_of(rows, number)


def _questions(trace: Trace, lineage: Lineage) -> list[Question]:
    asking = list(dict.fromkeys(call.run_id for call in trace.run.pending))[:_MOST_ASKING]
    states = [lineage.state(run_id) if run_id else trace.state for run_id in asking]
    return [question for state in states for question in lineage.questions(state)]
