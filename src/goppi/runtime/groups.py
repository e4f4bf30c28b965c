"""A map or a workflow: a run that asks no model, and holds one cap and one trace for its children."""

import asyncio
import concurrent.futures
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import (
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from typing import Any, TypeVar

from goppi.core import steps
from goppi.core.entries import Kind, Resumed, Started
from goppi.core.errors import Conflict, GoppiError, NotFound
from goppi.core.limits import Limits
from goppi.core.run import RunError
from goppi.core.steps import Finish
from goppi.core.values import Json
from goppi.runtime import blocking, loop
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.matching import Keys
from goppi.runtime.tree import Node
from goppi.runtime.writer import Writer

T = TypeVar("T")


class Group:
    def __init__(self, node: Node) -> None:
        self.node, self.writer, self.run_id = node, node.journal.writer, node.journal.run_id
        self.owner = node.journal.state.started.owner
        self.is_trial = False  # Whether it is one trial's share of an eval.
        self.finish: Finish | None = None  # How it ends, unless it is halted or waits.
        self.keys = Keys(self.run_id)
        self.limits_for_each: Json = {}  # Dollars and seconds cap the whole. Turns and tokens are for each run.
        self._work: set[concurrent.futures.Future[None]] = set()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._work.add(finished := concurrent.futures.Future[None]())
        try:
            yield
        finally:
            self._work.discard(finished)
            finished.set_result(None)

    async def idle(self) -> None:
        while work := self._work.copy():
            await asyncio.wait([asyncio.wrap_future(finished) for finished in work])

    def raise_if_halted(self) -> None:
        if halt := self.node.halted():
            run = self.node.journal.state.snapshot()
            raise RunError(replace(run, status=halt.status, reason=halt.reason, detail=halt.detail))


def busy(group: Group | None) -> AbstractContextManager[None]:
    return group.busy() if group else nullcontext()


@asynccontextmanager
async def open_group(
    writer: Writer, run_id: str, kind: Kind, name: str, limits: Limits, parent: Node | None, owner: str | None = None
) -> AsyncIterator[Group]:
    """Begin the group, or go on with it under today's limits."""
    whole = {"turns": None, "tokens": None, "usd": limits.usd, "seconds": limits.seconds} | limits.given
    above = parent.journal.run_id if parent else None
    async with open_journal(writer, run_id) as journal:
        try:
            await journal.claim()
        except NotFound:
            journal.record(
                Started(
                    at=time.time(),
                    run_id=run_id,
                    agent=name,
                    model="",
                    setup="",
                    limits=whole,
                    prompt=[],
                    owner=owner,
                    kind=kind,
                    parent=above,
                )
            )
        else:
            started = journal.state.started
            if (started.kind, started.agent) != (kind, name):
                raise Conflict(f"The id {run_id} belongs to the {started.kind} {started.agent!r}; use another.")
            if owner not in (None, started.owner):  # One owner would get the other's steps, or repeat its effects.
                whose = "another owner" if started.owner else "no owner"
                raise Conflict(f"The {kind} {run_id} was begun for {whose}; use an id of its own for each owner.")
            if started.parent not in (None, above):  # It would bring that one's results, or slip out of its cap.
                raise Conflict(f"The {kind} {run_id} is a part of {started.parent}; run it there, or use another id.")
            journal.record(Resumed(at=time.time(), limits=whole))
        async with hold(journal, parent) as group:
            group.limits_for_each = {name: limits.given[name] for name in ("turns", "tokens") if name in limits.given}
            yield group


async def in_background(coroutine: Coroutine[Any, Any, T]) -> T:
    """On the loop where groups live that have no one task of their own. It finishes even if we are cancelled."""
    return await asyncio.shield(asyncio.wrap_future(blocking.submit(coroutine)))


@asynccontextmanager
async def hold(journal: Journal, parent: Node | None, *, thorough: bool = True) -> AsyncIterator[Group]:
    node, state = Node(journal, parent), journal.state
    await node.open(thorough=thorough)
    await journal.commit()
    group, cancel_came = Group(node), asyncio.Event()

    async def halt_when_due() -> None:
        with suppress(TimeoutError, GoppiError):
            async with asyncio.timeout(state.limits.seconds and state.limits.seconds - state.seconds):
                while not state.cancelled:
                    await cancel_came.wait()
                    cancel_came.clear()
                    await journal.read_inbox()
        if state.cancelled:
            node.stop(steps.cancelled(state))
        elif state.limits.seconds:
            detail = f"the limit of {state.limits.seconds:g} seconds on {journal.run_id} was reached."
            node.stop(replace(steps.out_of_time(state), detail=detail))

    unwatch, watcher = journal.watch(cancel_came.set), asyncio.create_task(halt_when_due())
    finish = steps.CUT_OFF
    try:
        yield group
        finish = steps.WAITING if node.pending() else group.finish or Finish("done")
    except Exception as error:
        if isinstance(error, RunError) and (run := error.run).status != "running":
            finish = steps.WAITING if run.status == "waiting" else Finish(run.status, run.reason, run.detail)
        else:  # Its message is the user's, and may hold anything.
            finish = Finish("failed", "error", f"its code raised {type(error).__name__}.")
        raise
    finally:
        unwatch()
        watcher.cancel()
        await loop.end(journal, finish if finish.status == "done" else node.halted() or finish)
        await node.close()
