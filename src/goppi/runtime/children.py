"""An agent as another agent's tool."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from goppi.core import notes, steps
from goppi.core.effects import Answer
from goppi.core.entries import Spawned
from goppi.core.run import Call, Run
from goppi.core.state import DENIED
from goppi.core.steps import Finish
from goppi.core.values import digest, well_formed
from goppi.runtime import execution
from goppi.runtime.execution import Ready
from goppi.runtime.scope import Scope
from goppi.tools.context import ToolError
from goppi.tools.tool import Tool

MAX_DEPTH = 5
# Starts or continues the child that `Spawned` names, under the given run.
Advance: TypeAlias = Callable[[Scope, Spawned], Awaitable[Run[Any]]]


def _signature(task: str) -> str:
    """
    Args:
        task: What to do and what to report, with all that is needed: the subagent sees nothing of this conversation.
    """
    raise TypeError("A subagent runs only as a tool of another agent")


class Subagent(Tool[..., Any]):
    """Its calls run side by side like reads, and after an interruption each child goes on from its own journal."""

    def __init__(self, agent: Any, advance: Advance, **options: Any) -> None:
        super().__init__(_signature, timeout=None, **options)
        self.agent, self.advance = agent, advance


async def delegate(scope: Scope, call: Call, ready: Ready, key: str, now: float) -> Answer | Finish:
    """A `Finish` leaves the call open, and is how the parent must end for now."""
    assert isinstance(ready.tool, Subagent)
    if scope.node.depth >= MAX_DEPTH:
        return Answer("invalid", notes.TOO_DEEP.format(depth=MAX_DEPTH))
    if not ready.input["task"].strip():
        return Answer("invalid", "Not run: the task is empty.")
    child = call.child or f"{scope.journal.run_id}.{digest(key)[:8]}"
    run = await ready.tool.advance(scope, Spawned(at=now, child=child, call=call.id, input=well_formed(ready.input)))
    if run.status == "waiting":
        return steps.WAITING
    if run.status != "done" and (halt := scope.node.halted()):
        return halt
    seconds = sum(turn.latency + sum(c.seconds for c in turn.calls) for turn in run.turns)
    if run.status == "done" and run.reason != "empty":
        return await execution.conclude(scope, call, ready, key, run.partial_text, None, seconds=seconds)
    report = notes.CHILD_UNFINISHED.format(detail=run.detail or "it gave an empty reply.")
    if changes := _changes(run):  # Or the parent would take it that nothing happened, and hand the task out again.
        report += f"\nIt had begun calls that change things, so check before you repeat the task: {changes}."
    if run.partial_text and run.reason != DENIED:  # That text may be what a hook denied.
        report += notes.CHILD_PARTIAL.format(text=run.partial_text)
    return await execution.conclude(scope, call, ready, key, None, ToolError(report), seconds=seconds)


def _changes(run: Run[Any]) -> str:
    begun = [call for turn in run.turns for call in turn.calls if call.started_at or call.child]
    counts = Counter((call.name, call.outcome or "unknown") for call in begun if call.effect != "read")
    return ", ".join(f"{name} ({count} {outcome})" for (name, outcome), count in counts.items())
