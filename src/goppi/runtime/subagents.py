"""An agent as another agent's tool."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from goppi.core import model_texts, steps
from goppi.core.calls import Result
from goppi.core.entries import Spawned
from goppi.core.run import Call, Run
from goppi.core.state import DENIED
from goppi.core.steps import Finish
from goppi.core.values import digest, well_formed
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.tool_functions import ReadyCall, result_of
from goppi.tools.context import ToolError
from goppi.tools.tool import Tool

MAX_DEPTH = 5
# It starts or resumes the child that `Spawned` names, as a child of the given run.
type AdvanceChild = Callable[[ActiveRun, Spawned], Awaitable[Run[Any]]]


def _signature(task: str) -> str:
    """
    Args:
        task: What to do and what to report, with all that is needed: the subagent sees nothing of this conversation.
    """
    raise TypeError("A subagent runs only as a tool of another agent")


class Subagent(Tool[..., Any]):
    """Its calls run side by side, like reads. After an interruption, each child goes on from its own journal."""

    def __init__(self, agent: Any, advance: AdvanceChild, **options: Any) -> None:
        super().__init__(_signature, timeout=None, **options)
        self.agent = agent
        self.advance = advance


async def delegate(parent: ActiveRun, call: Call, ready: ReadyCall) -> Result | Finish:
    """Run the child for a call. A `Finish` leaves the call open, and says how the parent must end for now."""
    assert isinstance(ready.tool, Subagent)
    if parent.node.depth >= MAX_DEPTH:
        return Result("invalid", model_texts.TOO_DEEP.format(depth=MAX_DEPTH), input=ready.input)
    if not ready.input["task"].strip():
        return Result("invalid", model_texts.EMPTY_TASK, input=ready.input)
    child_id = call.child or f"{parent.journal.run_id}.{digest(ready.idempotency_key)[:8]}"
    spawned = Spawned(at=time.time(), child=child_id, call=call.id, input=well_formed(ready.input))
    child = await ready.tool.advance(parent, spawned)
    if child.status == "waiting":
        return steps.WAITING
    if child.status != "done" and (halt := parent.node.halted()):
        return halt
    seconds = sum(turn.latency + sum(each.seconds for each in turn.calls) for turn in child.turns)
    if child.status == "done" and child.reason != "empty":
        return await result_of(parent, call, ready, child.partial_text, None, seconds=seconds)
    return await result_of(parent, call, ready, None, ToolError(_report_of_unfinished(child)), seconds=seconds)


def _report_of_unfinished(child: Run[Any]) -> str:
    report = model_texts.CHILD_UNFINISHED.format(detail=child.detail or "it gave an empty reply.")
    # Without this list the parent would think that nothing has happened, and would give out the task again.
    if changes := _changes(child):
        report += model_texts.CHILD_CHANGES.format(changes=changes)
    if child.partial_text and child.reason != DENIED:  # The text may be the very thing that a hook denied.
        report += model_texts.CHILD_PARTIAL.format(text=child.partial_text)
    return report


def _changes(child: Run[Any]) -> str:
    begun = [call for turn in child.turns for call in turn.calls if call.started_at or call.child]
    counts = Counter((call.name, call.outcome or "unknown") for call in begun if call.effect != "read")
    return ", ".join(f"{name} ({count} {outcome})" for (name, outcome), count in counts.items())
