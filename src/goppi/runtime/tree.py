"""A run's place in its tree: which caps it spends under, who can halt it, and what it tells its parent.

A subagent runs on its parent's event loop. The runs of a workflow cannot: a workflow may mix blocking calls, threads
and `asyncio.run`, and an async tool must stay on its caller's loop, to which its clients are bound. That is why a node
and its cap may be used from any thread.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from goppi.core import steps
from goppi.core.entries import Entry, Spawned
from goppi.core.run import Call
from goppi.core.steps import Finish
from goppi.runtime.caps import Cap, SharedCap
from goppi.runtime.journal import Journal
from goppi.runtime.threads import in_thread
from goppi.store.trees import look_below, pending_in

type OnHalt = Callable[[Finish], object]


class TreeNode:
    cap: Cap  # It is set by `open`.

    def __init__(self, journal: Journal, parent: TreeNode | None, shared_cap: SharedCap | None = None) -> None:
        self.journal = journal
        self.parent = parent
        self.is_group = journal.state.started.kind != "agent"
        self.depth: int = 0 if parent is None or parent.is_group else parent.depth + 1
        self.halt: Finish | None = None  # If set, this run and all its descendants must stop in this way.
        self.pending_below: dict[str, list[Call]] = {}  # The pending calls of each child and its descendants.
        self._shared_cap = shared_cap
        self._on_halt: set[OnHalt] = set()  # These belong to this run and its descendants.
        self._loop = asyncio.get_running_loop()

    async def open(self, spawned: Spawned | None = None, *, thorough: bool = True) -> None:
        """Tell the parent that the run starts, and bring the tallies of the children up to date.

        A crash or another process can leave a child's journal ahead of its tally. Without `thorough`, only the
        children that have no tally since they last started are read.
        """
        state = self.journal.state
        if self.parent:
            await self.parent.record(spawned or Spawned(at=time.time(), child=self.journal.run_id))
        if children := state.children.unfinished if thorough else state.children.untallied:
            tallies, self.pending_below = await in_thread(look_below, self.journal.store, state, children, time.time())
            for tally in tallies:
                known = state.children.tallies[tally.child]
                if not known or tally.child in state.children.untallied or tally != replace(known, at=tally.at):
                    self.journal.record(tally)
        parent_cap = self.parent.cap if self.parent else self._shared_cap
        self.cap = Cap(state.limits.usd, state.total_cost + state.total_unconfirmed, parent_cap)

    async def close(self) -> None:
        """Give the parent this run's tally and pending calls."""
        if parent := self.parent:
            state = self.journal.state
            parent.pending_below.pop(self.journal.run_id, None)
            if pending := pending_in(state, self.pending()):
                parent.pending_below[self.journal.run_id] = pending
            await parent.record(state.tally(time.time(), with_effects=not parent.is_group))

    def lineage(self) -> Iterator[TreeNode]:
        """This node, and then each of its ancestors."""
        node: TreeNode | None = self
        while node:
            yield node
            node = node.parent

    def halted(self) -> Finish | None:
        return self.halt or (self.parent.halted() if self.parent else None)

    @contextmanager
    def on_halt(self, callback: OnHalt) -> Iterator[None]:
        """Inside this block, `callback` is called from any thread when this run or an ancestor is stopped."""
        for node in self.lineage():
            node._on_halt.add(callback)
        try:
            yield
        finally:
            for node in self.lineage():
                node._on_halt.discard(callback)

    def stop(self, finish: Finish) -> None:
        self.halt = self.halt or finish
        for callback in list(self._on_halt):
            callback(finish)

    def out_of_money(self) -> Finish:
        """A parent's cap stops its whole tree. A group's cap stops only this run, because another may still fit."""
        tightest = self.cap.tightest()
        capped = next((node for node in self.lineage() if node.cap is tightest), None)
        if capped:
            finish = steps.out_of_money(capped.journal.state, tightest.spent, is_ancestor=capped is not self)
        else:
            assert isinstance(tightest, SharedCap)
            finish = tightest.finish
        # Each agent between this run and the cap would reach it with its next request, so they all stop now.
        top = self
        while top is not capped and top.parent and not top.parent.is_group:
            top = top.parent
        if top is not self:
            top.stop(finish)
        return finish

    async def record(self, entry: Entry, *, durable: bool = False) -> None:
        """Record and commit an entry about a child or a step, from any event loop."""

        async def write() -> None:
            # A task can outlive its workflow. The workflow then reads the child's journal when it next runs.
            if not self.journal.state.ended:
                self.journal.record(entry)
                await self.journal.commit(durable=durable)

        if asyncio.get_running_loop() is self._loop:
            await write()
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(write(), self._loop))

    def pending(self) -> list[Call]:
        """The pending calls of all its descendants."""
        return [call for calls in list(self.pending_below.values()) for call in calls]
