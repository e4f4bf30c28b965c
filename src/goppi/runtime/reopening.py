"""The groups over a run that is resumed by itself are reopened, so that their caps and totals cover it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakKeyDictionary

from goppi.core import steps
from goppi.core.entries import Resumed, Started
from goppi.core.errors import Conflict, SetupError
from goppi.core.run import is_eval
from goppi.core.state import State
from goppi.core.steps import Finish
from goppi.runtime.groups import hold, in_background
from goppi.runtime.journal import open_journal
from goppi.runtime.threads import in_thread
from goppi.runtime.tree import Node
from goppi.runtime.writer import Writer
from goppi.store.trees import started_of

_UNFINISHED = Finish("stopped", "unfinished", "some of its work is left; run it again with the same id.")
_MOST_REMEMBERED = 4
_Place: TypeAlias = tuple[Writer, str, Node | None]  # A group's store, id and parent.


@dataclass
class _Shared:
    """Runs that are resumed side by side hold their group together, and the last to end closes it."""

    users: int = 0
    node: Node | None = None
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


# Only the background loop touches these, since any run's own loop may end first.
_shared: dict[_Place, _Shared] = {}
# The groups last closed. Or resuming a map's items one by one would read its whole journal for each.
_left: WeakKeyDictionary[Writer, dict[str, State]] = WeakKeyDictionary()


@asynccontextmanager
async def above(writer: Writer, started: Started, open_now: Node | None) -> AsyncIterator[Node | None]:
    held = {node.journal.run_id: node for node in open_now.lineage()} if open_now else {}
    chain, run_id = [], started.run_id
    while started.parent and started.parent not in held:
        started = await in_thread(started_of, writer.store, started.parent)
        if started.kind == "agent":
            raise SetupError(f"Run {run_id} is a subagent's; resume the run above it, {started.run_id}.")
        if is_eval(started.kind, started.agent):
            raise SetupError(f"Run {run_id} is a trial of an eval, whose effects were not real; run the eval again.")
        chain.append(started.run_id)
    node = held.get(started.parent or "")
    async with AsyncExitStack() as stack:
        for group_id in reversed(chain):
            try:
                node = await stack.enter_async_context(_share((writer, group_id, node)))
            except Conflict as conflict:
                if node is not None or await in_thread(_any_capped, writer, chain):
                    raise Conflict(f"{conflict} Run {run_id} is under its cap; resume it after that.") from None
                break  # With no cap to keep, the group can catch up later.
        yield node


def _any_capped(writer: Writer, group_ids: list[str]) -> bool:
    return any(writer.store.load(group_id).state().limits.usd is not None for group_id in group_ids)


@asynccontextmanager
async def _share(place: _Place) -> AsyncIterator[Node]:
    try:
        yield await in_background(_join(place))
    finally:
        await in_background(_leave(place))


async def _join(place: _Place) -> Node:
    shared = _shared.setdefault(place, _Shared())
    shared.users += 1
    async with shared.turn:
        shared.node = shared.node or await shared.stack.enter_async_context(_reopen(*place))
        return shared.node


async def _leave(place: _Place) -> None:
    shared = _shared[place]
    async with shared.turn:
        shared.users -= 1
        try:
            if not shared.users:
                shared.node = None
                await shared.stack.aclose()
        finally:
            if not shared.users:  # Else another came while it closed.
                del _shared[place]


@asynccontextmanager
async def _reopen(writer: Writer, group_id: str, parent: Node | None) -> AsyncIterator[Node]:
    """Afterwards a map is done if its runs are. A workflow's code has yet to go on."""
    left = _left.setdefault(writer, {})
    async with open_journal(writer, group_id) as journal:
        await journal.claim(left.pop(group_id, None))
        state, status = journal.state, journal.state.status
        journal.record(Resumed(at=time.time()))
        async with hold(journal, parent, thorough=False) as group:
            yield group.node
            is_whole_map = state.started.kind == "map" and status == "waiting" and not state.children.unfinished
            if state.children.any_waiting():
                group.finish = steps.WAITING
            elif status != "done" and not is_whole_map:
                group.finish = _UNFINISHED
    left[group_id] = state
    if len(left) > _MOST_REMEMBERED:
        del left[next(iter(left))]
