"""A group is a map or a workflow: a run that asks no model, and gives its children one cap and one trace."""

import asyncio
import concurrent.futures
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import replace

from goppi.core import steps
from goppi.core.entries import Kind, Resumed, Started
from goppi.core.errors import Conflict, GoppiError, NotFound
from goppi.core.limits import Limits
from goppi.core.run import RunError
from goppi.core.steps import Finish
from goppi.core.values import Json
from goppi.runtime.groups.keys import Keys
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.tree import TreeNode
from goppi.runtime.writer import Writer


class Group:
    def __init__(self, node: TreeNode) -> None:
        self.node = node
        self.writer = node.journal.writer
        self.run_id = node.journal.run_id
        self.owner = node.journal.state.started.owner
        self.is_trial = False  # Whether it stands for one trial of an eval.
        self.finish: Finish | None = None  # How it ends, unless it is halted or waits.
        self.keys = Keys(self.run_id)
        self.limits_for_each: Json = {}  # Turns and tokens limit each run. Dollars and seconds limit the whole group.
        self._work: set[concurrent.futures.Future[None]] = set()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """`idle` waits until every such block has ended."""
        finished = concurrent.futures.Future[None]()
        self._work.add(finished)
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
    writer: Writer,
    run_id: str,
    *,
    kind: Kind,
    name: str,
    limits: Limits,
    parent: TreeNode | None,
    owner: str | None = None,
) -> AsyncIterator[Group]:
    """Start the group. If it exists, resume it with these limits."""
    own_limits = {"turns": None, "tokens": None, "usd": limits.usd, "seconds": limits.seconds} | limits.given
    started = Started(
        at=time.time(),
        run_id=run_id,
        agent=name,
        model="",
        setup="",
        limits=own_limits,
        prompt=[],
        owner=owner,
        kind=kind,
        parent=parent.journal.run_id if parent else None,
    )
    async with open_journal(writer, run_id) as journal:
        try:
            await journal.claim()
        except NotFound:
            journal.record(started)
        else:
            _check_is_the_same(journal.state.started, started)
            journal.record(Resumed(at=time.time(), limits=own_limits))
        async with run_group(journal, parent) as group:
            group.limits_for_each = {name: limits.given[name] for name in ("turns", "tokens") if name in limits.given}
            yield group


def _check_is_the_same(stored: Started, wanted: Started) -> None:
    group = f"{wanted.kind} {wanted.run_id}"
    if (stored.kind, stored.agent) != (wanted.kind, wanted.agent):
        raise Conflict(f"The id {wanted.run_id} belongs to the {stored.kind} {stored.agent!r}; use another.")
    # One owner would get the other's stored steps, or would repeat the other's effects.
    if wanted.owner not in (None, stored.owner):
        whose = "another owner" if stored.owner else "no owner"
        raise Conflict(f"The {group} was begun for {whose}; use an id of its own for each owner.")
    # It would bring the results of its first parent into the second, or would escape the first one's cap.
    if stored.parent not in (None, wanted.parent):
        raise Conflict(f"The {group} is a part of {stored.parent}; run it there, or use another id.")


@asynccontextmanager
async def run_group(journal: Journal, parent: TreeNode | None, *, thorough: bool = True) -> AsyncIterator[Group]:
    """The group runs inside this block. A cancel or its time limit halts its children. Leaving the block ends it."""
    node = TreeNode(journal, parent)
    state = journal.state
    await node.open(thorough=thorough)
    await journal.commit()
    group = Group(node)
    cancel_came = asyncio.Event()

    async def halt_on_cancel_or_timeout() -> None:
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

    unwatch = journal.watch_for_cancel(cancel_came.set)
    watcher = asyncio.create_task(halt_on_cancel_or_timeout())
    finish = steps.CUT_OFF
    try:
        yield group
        finish = steps.WAITING if node.pending() else group.finish or Finish("done")
    except Exception as error:
        finish = _finish_after(error)
        raise
    finally:
        unwatch()
        watcher.cancel()
        await journal.end(finish if finish.status == "done" else node.halted() or finish)
        await node.close()


def _finish_after(error: Exception) -> Finish:
    if not isinstance(error, RunError) or error.run.status == "running":
        # The message is not stored, because it comes from the user's code and may contain anything.
        return Finish("failed", "error", f"its code raised {type(error).__name__}.")
    run = error.run
    return steps.WAITING if run.status == "waiting" else Finish(run.status, run.reason, run.detail)
