"""When one run of a group is resumed alone, its groups are reopened, so that their caps and totals cover it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from goppi.core import steps
from goppi.core.entries import Resumed, Started
from goppi.core.errors import Conflict, SetupError
from goppi.core.run import is_eval
from goppi.core.state import State
from goppi.core.steps import Finish
from goppi.runtime.groups.group import run_group
from goppi.runtime.journal import open_journal
from goppi.runtime.sync import in_background
from goppi.runtime.threads import in_thread
from goppi.runtime.tree import TreeNode
from goppi.runtime.writer import Writer
from goppi.store.trees import started_of

_UNFINISHED = Finish("stopped", "unfinished", "some of its work is left; run it again with the same id.")
_MOST_REMEMBERED = 4
type _Place = tuple[Writer, str, TreeNode | None]  # The store, the id and the parent of a group.


@dataclass
class _Shared:
    """Runs that are resumed side by side share their open group. The last one to end closes it."""

    users: int = 0
    node: TreeNode | None = None
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


# Only the background loop uses these, because the event loop of any one run may end before the others.
_shared: dict[_Place, _Shared] = {}
# The states of the groups that were closed last. Without them, resuming each item of a map would read the map's whole
# journal again.
_closed: WeakKeyDictionary[Writer, dict[str, State]] = WeakKeyDictionary()


@asynccontextmanager
async def groups_above(writer: Writer, started: Started, open_now: TreeNode | None) -> AsyncIterator[TreeNode | None]:
    """Gives the node of the run's parent. `open_now` is the group that the caller is in, which needs no reopening."""
    already_open = {node.journal.run_id: node for node in open_now.lineage()} if open_now else {}
    run_id = started.run_id
    chain = []
    while started.parent and started.parent not in already_open:
        started = await in_thread(started_of, writer.store, started.parent)
        if started.kind == "agent":
            raise SetupError(f"Run {run_id} is a subagent's; resume the run above it, {started.run_id}.")
        if is_eval(started.kind, started.agent):
            raise SetupError(f"Run {run_id} is a trial of an eval, whose effects were not real; run the eval again.")
        chain.append(started.run_id)
    node = already_open.get(started.parent or "")
    async with AsyncExitStack() as stack:
        for group_id in reversed(chain):
            try:
                node = await stack.enter_async_context(_share((writer, group_id, node)))
            except Conflict as conflict:
                if node is not None or await in_thread(_any_capped, writer, chain):
                    raise Conflict(f"{conflict} Run {run_id} is under its cap; resume it after that.") from None
                break  # Another process has the group. It has no cap, so its totals can be brought up to date later.
        yield node


def _any_capped(writer: Writer, group_ids: list[str]) -> bool:
    return any(writer.store.load(group_id).state().limits.usd is not None for group_id in group_ids)


@asynccontextmanager
async def _share(place: _Place) -> AsyncIterator[TreeNode]:
    try:
        yield await in_background(_join(place))
    finally:
        await in_background(_leave(place))


async def _join(place: _Place) -> TreeNode:
    shared = _shared.setdefault(place, _Shared())
    shared.users += 1
    async with shared.lock:
        shared.node = shared.node or await shared.stack.enter_async_context(_reopen(*place))
        return shared.node


async def _leave(place: _Place) -> None:
    shared = _shared[place]
    async with shared.lock:
        shared.users -= 1
        try:
            if not shared.users:
                shared.node = None
                await shared.stack.aclose()
        finally:
            if not shared.users:  # Another run may have joined while the group was closing.
                del _shared[place]


@asynccontextmanager
async def _reopen(writer: Writer, group_id: str, parent: TreeNode | None) -> AsyncIterator[TreeNode]:
    """Afterwards a map is done if all its runs are. A workflow is not, because the rest of its code has yet to run."""
    closed = _closed.setdefault(writer, {})
    async with open_journal(writer, group_id) as journal:
        await journal.claim(closed.pop(group_id, None))
        state = journal.state
        status = state.status
        journal.record(Resumed(at=time.time()))
        async with run_group(journal, parent, thorough=False) as group:
            yield group.node
            is_whole_map = state.started.kind == "map" and status == "waiting" and not state.children.unfinished
            if state.children.any_waiting():
                group.finish = steps.WAITING
            elif status != "done" and not is_whole_map:
                group.finish = _UNFINISHED
    closed[group_id] = state
    if len(closed) > _MOST_REMEMBERED:
        del closed[next(iter(closed))]
