"""The calls that wait for a person, and that person's answers."""

from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Form, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.reports.trace_tree import Lineage, Question
from goppi.runtime import control
from goppi.viewer.links import PAGE, url
from goppi.viewer.visit import Visit, Visiting

router = APIRouter()


class Answer(BaseModel):
    run: str
    approval_key: str  # The question as the page showed it.
    verdict: Literal["approved", "denied", "took effect", "had no effect"]
    reason: str = ""
    result: str = ""
    back: str = ""  # The run whose page it was on; else it was the inbox.


@router.get("/inbox")
def inbox(visit: Visiting, before: str = "", decided: str = "") -> Response:
    lineage, last = Lineage(visit.store), None
    questions: list[Question] = []
    for run in visit.store.runs(status="waiting", owner=visit.visitor.owner, children=True, before=before or None):
        if len(questions) >= PAGE:
            last = questions[-1].state.started.run_id
            break
        if run.kind == "agent":
            with suppress(NotFound):  # Pruned just now.
                questions += lineage.questions(visit.store.load(run.id).state())
    hint = visit.hint(visit.load(decided)) if decided else None
    return visit.page("inbox.html", questions=questions, before=before, last=last, decided=decided, hint=hint)


@router.post("/decide")
async def decide(visit: Visiting, answer: Annotated[Answer, Form()]) -> Response:
    if not visit.visitor.may_decide:
        raise HTTPException(403, "You may look at runs, but not decide for them.")
    root = await run_in_threadpool(_record, visit, answer)
    if visit.on_decided:
        await visit.on_decided(root)
    return RedirectResponse(url("run", id=answer.back) if answer.back else url("inbox", decided=answer.run), 303)


def _record(visit: Visit, answer: Answer) -> str:
    """Gives the id of the root run."""
    state, lineage = visit.load(answer.run).state(), Lineage(visit.store)
    question = next((each for each in lineage.questions(state) if each.approval_key == answer.approval_key), None)
    if not question:
        raise Conflict("Your answer was not recorded: that call has been decided, or its run has moved on.")
    reason, result = (text.replace("\r\n", "\n").strip() for text in (answer.reason, answer.result))
    settles = answer.verdict not in ("approved", "denied")
    if settles and not result:
        raise SetupError("Say what the model is to be told that the call returned.")
    control.decide(
        visit.store,
        answer.run,
        question.call.id,
        answer.verdict if answer.verdict in ("approved", "denied") else "settled",
        by=visit.visitor.name,
        reason=reason or None,
        result=result,
        is_error=answer.verdict == "had no effect",
        approval_key=answer.approval_key,
    )
    return [*lineage.above(state), state][0].started.run_id
