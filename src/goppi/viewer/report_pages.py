"""The pages that show reports: spend over time, and the results of evals."""

import time
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from goppi.core.values import DAY
from goppi.evals.report import list_evals, load_report
from goppi.reports import cost
from goppi.viewer import charts
from goppi.viewer.pages import CurrentVisit, Visit, first_page, url

_MAX_SHARES = 10

router = APIRouter()


@router.get("/spend")
def spend(
    visit: CurrentVisit, days: Annotated[int, Query(ge=1, le=366)] = 30, agent: str = "", id: str | None = None
) -> Response:
    """The spend of the last `days`, or with `id` that of one run and the runs below it."""
    store = visit.store
    name = agent.strip() or None
    today = int(time.time() // DAY)
    first = today - days + 1
    if id:
        first = max(today - 365, min(first, int(visit.load(id).started.at // DAY)))
        report = cost.of_run(store, id)
    elif visit.visitor.owner is None:
        report = cost.of_store(store, since=first * DAY, agent=name)
    else:
        spends = store.spending(since=first * DAY, agent=name, owner=visit.visitor.owner)
        report = cost.Report(spends=spends, by_run=[], estimated=False)
    shares = {"tool": report.by_tool, "agent": report.by_agent, "model": report.by_model}
    return visit.page(
        "spend.html",
        report=report,
        chart=charts.spend_chart(report, range(first, today + 1)),
        shares={title: charts.largest(parts, _MAX_SHARES) for title, parts in shares.items()},
        costliest=[part for part in report.by_run if part.name != cost.OTHER_RUNS and visit.visitor.owner is None],
        by_day=[(part.name, part.cost) for part in reversed(report.by_day)],
        days=days,
        agent=agent,
        run_id=id,
    )


@router.get("/evals")
def evals(visit: CurrentVisit, before: str = "") -> Response:
    _refuse_owners(visit)
    found, last = first_page(list_evals(visit.store, before or None))
    rows = [(run, load_report(visit.store, run.id)) for run in found]
    return visit.page("evals.html", rows=rows, before=before, last=last)


@router.get("/eval")
def one_eval(visit: CurrentVisit, id: str) -> Response:
    _refuse_owners(visit)
    if report := load_report(visit.store, id):
        return visit.page("eval.html", report=report)
    return RedirectResponse(url("run", id=id), 303)


def _refuse_owners(visit: Visit) -> None:
    if visit.visitor.owner is not None:
        raise HTTPException(403, "Only a visitor who may see all runs can see evals.")
