"""Spend over time, and the reports of evals."""

import time
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from goppi.core.values import DAY
from goppi.evals.report import list_evals, load_report
from goppi.reports import cost
from goppi.viewer import charts
from goppi.viewer.links import url
from goppi.viewer.visit import Visit, Visiting, first_page

router = APIRouter()
_MOST_SHARES = 10


@router.get("/spend")
def spend(
    visit: Visiting, days: Annotated[int, Query(ge=1, le=366)] = 30, agent: str = "", id: str | None = None
) -> Response:
    today, store, name = int(time.time() // DAY), visit.store, agent.strip() or None
    first = today - days + 1
    if id:
        first = max(today - 365, min(first, int(visit.load(id).started.at // DAY)))
        report = cost.of_run(store, id)
    elif visit.visitor.owner is None:
        report = cost.of_store(store, since=first * DAY, agent=name)
    else:
        report = cost.Report(store.spending(since=first * DAY, agent=name, owner=visit.visitor.owner), [], False)
    shares = {"tool": report.by_tool, "agent": report.by_agent, "model": report.by_model}
    return visit.page(
        "spend.html",
        report=report,
        chart=charts.spend_chart(report, range(first, today + 1)),
        shares={title: charts.largest(parts, _MOST_SHARES) for title, parts in shares.items()},
        costliest=[part for part in report.by_run if part.name != cost.OTHER_RUNS and visit.visitor.owner is None],
        by_day=[(part.name, part.cost) for part in reversed(report.by_day)],
        days=days,
        agent=agent,
        run_id=id,
    )


@router.get("/evals")
def evals(visit: Visiting, before: str = "") -> Response:
    _require_all(visit)
    found, last = first_page(list_evals(visit.store, before or None))
    rows = [(run, load_report(visit.store, run.id)) for run in found]
    return visit.page("evals.html", rows=rows, before=before, last=last)


@router.get("/eval")
def one_eval(visit: Visiting, id: str) -> Response:
    _require_all(visit)
    if report := load_report(visit.store, id):
        return visit.page("eval.html", report=report)
    return RedirectResponse(url("run", id=id), 303)


def _require_all(visit: Visit) -> None:
    if visit.visitor.owner is not None:
        raise HTTPException(403, "Evals are for those who may see every run.")
