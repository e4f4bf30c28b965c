"""The page of pending calls, and the form with which a person decides one."""

from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Form, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.reports.tree import Lineage, PendingCall
from goppi.runtime import control
from goppi.viewer.pages import PAGE_SIZE, CurrentVisit, Visit, url

router = APIRouter()


class DecisionForm(BaseModel):
    run: str
    approval_key: str  # It names the call as the page showed it.
    verdict: Literal["approved", "denied", "took effect", "had no effect"]
    reason: str = ""
    result: str = ""
    back: str = ""  # The id of the run whose page had the form. It is empty for the inbox.


@router.get("/inbox")
def inbox(visit: CurrentVisit, before: str = "", decided: str = "") -> Response:
    lineage = Lineage(visit.store)
    pending: list[PendingCall] = []
    last = None
    for run in visit.store.runs(status="waiting", owner=visit.visitor.owner, children=True, before=before or None):
        if len(pending) >= PAGE_SIZE:
            last = pending[-1].state.started.run_id
            break
        if run.kind == "agent":
            with suppress(NotFound):  # The run has just been pruned.
                pending += lineage.pending_calls(visit.store.load(run.id).state())
    hint = visit.hint(visit.load(decided)) if decided else None
    return visit.page("inbox.html", pending=pending, before=before, last=last, decided=decided, hint=hint)


@router.post("/decide")
async def decide(visit: CurrentVisit, form: Annotated[DecisionForm, Form()]) -> Response:
    if not visit.visitor.may_decide:
        raise HTTPException(403, "You may look at runs, but not decide their calls.")
    root_id = await run_in_threadpool(_record, visit, form)
    if visit.on_decided:
        await visit.on_decided(root_id)
    return RedirectResponse(url("run", id=form.back) if form.back else url("inbox", decided=form.run), 303)


def _record(visit: Visit, form: DecisionForm) -> str:
    """Store the decision, and return the id of the root run."""
    state = visit.load(form.run).state()
    lineage = Lineage(visit.store)
    call = next((each.call for each in lineage.pending_calls(state) if each.approval_key == form.approval_key), None)
    if not call:
        raise Conflict("Your decision was not recorded: that call has been decided, or its run has moved on.")
    verdict: Literal["approved", "denied", "settled"] = "settled"
    if form.verdict == "approved" or form.verdict == "denied":
        verdict = form.verdict
    result = _typed_text(form.result)
    if verdict == "settled" and not result:
        raise SetupError("Enter the result that the model should get for this call.")
    control.decide(
        visit.store,
        form.run,
        call.id,
        verdict,
        by=visit.visitor.name,
        reason=_typed_text(form.reason) or None,
        result=result,
        is_error=form.verdict == "had no effect",
        approval_key=form.approval_key,
    )
    return lineage.from_root(state)[0].started.run_id


def _typed_text(text: str) -> str:
    """A browser sends each line break in a text area as CRLF."""
    return text.replace("\r\n", "\n").strip()
