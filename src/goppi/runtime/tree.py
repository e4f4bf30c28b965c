"""A held run's place in its tree: whose money it spends, who can halt it, and what it tells its parent."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from goppi.core import steps
from goppi.core.entries import Entry, Spawned
from goppi.core.run import Call
from goppi.core.steps import Finish
from goppi.runtime.journal import Journal
from goppi.runtime.purse import Allowance, Purse
from goppi.runtime.threads import in_thread
from goppi.store.trees import look_below, pending_in

Listener = Callable[[Finish], object]


class Node:
    """Children may run on other event loops than their parent's."""

    def __init__(self, journal: Journal, parent: "Node | None", allowance: Allowance | None = None) -> None:
        self.journal, self.parent, self._allowance = journal, parent, allowance
        self.is_group = journal.state.started.kind != "agent"
        self.depth: int = 0 if parent is None or parent.is_group else parent.depth + 1
        self.halt: Finish | None = None  # Why it and all below it must stop, if they must.
        self._listeners: set[Listener] = set()  # Of this run and those below. Called from any thread.
        self.pending_below: dict[str, list[Call]] = {}
        self._loop = asyncio.get_running_loop()
        self.purse: Purse

    async def open(self, spawned: Spawned | None = None, *, thorough: bool = True) -> None:
        """Tell the parent, and catch up with children that a crash or another process left ahead of their tallies."""
        state = self.journal.state
        if self.parent:
            await self.parent.tell(spawned or Spawned(at=time.time(), child=self.journal.run_id))
        if children := state.children.unfinished if thorough else state.children.untallied:
            tallies, self.pending_below = await in_thread(look_below, self.journal.store, state, children, time.time())
            for tally in tallies:
                known = state.children.tallies[tally.child]
                if not known or tally.child in state.children.untallied or tally != replace(known, at=tally.at):
                    self.journal.record(tally)
        above = self.parent.purse if self.parent else self._allowance
        self.purse = Purse(state.limits.usd, state.total_cost + state.total_unconfirmed, above)

    async def close(self) -> None:
        if parent := self.parent:
            state = self.journal.state
            parent.pending_below.pop(self.journal.run_id, None)
            if pending := pending_in(state, self.pending()):
                parent.pending_below[self.journal.run_id] = pending
            await parent.tell(state.tally(time.time(), with_effects=not parent.is_group))

    def lineage(self) -> "Iterator[Node]":
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def halted(self) -> Finish | None:
        return self.halt or (self.parent.halted() if self.parent else None)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        for node in self.lineage():
            node._listeners.add(listener)
        try:
            yield
        finally:
            for node in self.lineage():
                node._listeners.discard(listener)

    def stop(self, finish: Finish) -> None:
        self.halt = self.halt or finish
        for listener in list(self._listeners):
            listener(finish)

    def out_of_money(self) -> Finish:
        """A parent's cap ends its whole tree. A group's leaves each item to find out whether it still fits."""
        tightest = self.purse.tightest()
        capped = next((node for node in self.lineage() if node.purse is tightest), None)
        if capped:
            finish = steps.out_of_money(capped.journal.state, tightest.spent, above=capped is not self)
        else:
            assert isinstance(tightest, Allowance)
            finish = tightest.finish
        top = self  # Each agent up to that cap would only run into it in turn.
        while top is not capped and top.parent and not top.parent.is_group:
            top = top.parent
        if top is not self:
            top.stop(finish)
        return finish

    async def tell(self, entry: Entry, *, durable: bool = False) -> None:
        """Record and commit an entry about a child or a step."""

        async def write() -> None:
            if not self.journal.state.ended:  # Else a task outlived its workflow, which will catch up when it reopens.
                self.journal.record(entry)
                await self.journal.commit(durable=durable)

        if asyncio.get_running_loop() is self._loop:
            await write()
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(write(), self._loop))

    def pending(self) -> list[Call]:
        return [call for calls in list(self.pending_below.values()) for call in calls]
