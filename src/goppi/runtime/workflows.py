"""A workflow is plain Python. Its runs and steps share one trace and one cap, and finished ones are skipped."""

import asyncio
import concurrent.futures
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar, copy_context
from types import TracebackType
from typing import Any, Self

from goppi.core.entries import StepFinished
from goppi.core.errors import Conflict, SetupError
from goppi.core.limits import Limits, check_limits
from goppi.core.run import Run, check_id
from goppi.core.values import decode, encode, well_formed
from goppi.runtime import sync
from goppi.runtime.active_run import current_owner
from goppi.runtime.groups.group import Group, busy, open_group
from goppi.runtime.groups.keys import as_input, as_json
from goppi.runtime.threads import call_user, in_thread
from goppi.runtime.trial import current_trial
from goppi.runtime.writer import Writer, writer_for
from goppi.store.locations import open_store
from goppi.store.trees import load_run

_current: ContextVar[Workflow | None] = ContextVar("goppi_workflow", default=None)


def current_workflow() -> Workflow | None:
    flow = _current.get()
    return flow if flow and flow._active else None  # A task may outlive the block that made it.


def check_workflow_is_open() -> None:
    """A task can outlive its workflow, as the other branches of an `asyncio.gather` do when one of them raises."""
    if (flow := _current.get()) and not flow._active:
        raise Conflict(
            f"The workflow {flow.id} has ended, and a run that its task began now would be outside its cap. "
            "Await the task inside the block."
        )


class Workflow:
    """See `workflow`. Its journal lives on the background loop, so that sync and async code can both use it."""

    def __init__(self, id: str, *, limits: Limits | None = None, store: str | os.PathLike[str] | None = None) -> None:
        check_id(id)
        check_limits(limits)
        self.id = id
        self._limits = limits or Limits()
        self._store = store
        self._lock = threading.Lock()
        self._stack = AsyncExitStack()
        self._opened: concurrent.futures.Future[Group] | None = None
        self._group: Group | None = None
        self._active = False

    def __enter__(self) -> Self:
        if self._active:
            raise SetupError(f"The workflow {self.id} is open already")
        trial = current_trial()
        if trial:
            check_workflow_is_open()  # If its trial has ended, the workflow would go into the real store.
        self._stored_id = trial.new_id(self.id) if trial else self.id
        self._outer = current_workflow()
        self._opened = None
        self._active = True
        self._context = copy_context()
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._leave(error)
        sync.wait_for(self._close(error))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._leave(error)
        try:
            if self._group and isinstance(error, Exception | None):
                # Runs that other tasks have started cost money and may have effects, so let them finish.
                await self._group.idle()
        finally:
            await sync.in_background(self._close(error))

    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Returns `fn(*args, **kwargs)` as JSON data. If the workflow has made this step before, `fn` is not called."""
        if inspect.iscoroutinefunction(fn):
            return sync.wait_for(self.astep(name, fn, *args, **kwargs))
        group, key = sync.wait_for(self._find(name, args, kwargs))
        began = time.monotonic()
        if done := group.node.journal.state.steps.get(key):
            return decode(encode(done.value))
        with self._running_step(group, key):
            return sync.wait_for(self._record(group, key, name, fn(*args, **kwargs), began))

    async def astep(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        group, key = await self._find(name, args, kwargs)
        began = time.monotonic()
        if done := group.node.journal.state.steps.get(key):
            return decode(encode(done.value))
        with self._running_step(group, key):
            return await self._record(group, key, name, await call_user(fn, *args, **kwargs), began)

    @property
    def run(self) -> Run[Any]:
        """The workflow as a run: its status, its children, and their cost and pending calls."""
        if self._opened is None:
            raise SetupError(f"The workflow {self.id} has not run anything yet")
        return load_run(self._opened.result().writer.store, self._stored_id)

    @property
    def cost(self) -> float:
        return self.run.cost if self._opened else 0

    async def group(self, default: Callable[[], Writer]) -> Group:
        """The group is opened on first use, so that a workflow with no `store=` can use its first agent's store."""
        with self._lock:
            self._opened = opened = self._opened or self._context.run(sync.submit, self._open(default))
        return opened.result() if opened.done() else await asyncio.shield(asyncio.wrap_future(opened))

    async def _open(self, default: Callable[[], Writer]) -> Group:
        choose = (lambda: writer_for(open_store(self._store))) if self._store else default
        outer = await self._outer.group(choose) if self._outer else None
        writer = outer.writer if outer else await in_thread(choose)
        parent = outer.node if outer else None
        owner = current_owner() or (outer.owner if outer else None)
        opening = open_group(
            writer, self._stored_id, kind="workflow", name="workflow", limits=self._limits, parent=parent, owner=owner
        )
        self._stack.enter_context(busy(outer))
        self._group = await self._stack.enter_async_context(opening)
        return self._group

    @contextmanager
    def _running_step(self, group: Group, key: str) -> Iterator[None]:
        group.raise_if_halted()
        outer = _current.set(_current.get() or self)  # A thread that the user started has no current workflow.
        try:
            with group.busy(), group.keys.within(key):
                yield
        finally:
            _current.reset(outer)

    def _leave(self, error: BaseException | None) -> None:
        self._active = False
        _current.reset(self._token)
        if isinstance(error, KeyboardInterrupt) and self._group:
            error.add_note(f"The workflow is saved. Continue by running it again with the id {self.id!r}.")

    async def _close(self, error: BaseException | None) -> None:
        if self._opened:
            await asyncio.gather(asyncio.wrap_future(self._opened), return_exceptions=True)
        await self._stack.__aexit__(type(error) if error else None, error, error.__traceback__ if error else None)

    async def _find(self, name: str, args: Any, kwargs: Any) -> tuple[Group, str]:
        if not self._active:
            raise SetupError(f"A step belongs inside `with workflow({self.id!r})`")
        if not isinstance(name, str):
            raise SetupError(f"A step's first argument is its name, not {type(name).__name__}")
        input = as_input([args, kwargs], f"The arguments of the step {name!r}")
        group = await self.group(lambda: writer_for(open_store()))
        return group, group.keys.next("step", well_formed(name), input)

    async def _record(self, group: Group, key: str, name: str, value: Any, began: float) -> Any:
        value = as_json(value, f"The step {name!r} ran, but its result")
        seconds = round(time.monotonic() - began, 4)
        await group.node.record(
            StepFinished(at=time.time(), key=key, name=well_formed(name), value=value, seconds=seconds), durable=True
        )
        return decode(encode(value))


@contextmanager
def inside(group: Group) -> Iterator[None]:
    """Runs that start in this block belong to a group that is open already, as they would to a workflow."""
    flow = Workflow(group.run_id)
    flow._opened = concurrent.futures.Future()
    flow._opened.set_result(group)
    flow._active = True
    outer = _current.set(flow)
    try:
        yield
    finally:
        flow._active = False
        _current.reset(outer)


def workflow(id: str, *, limits: Limits | None = None, store: str | os.PathLike[str] | None = None) -> Workflow:
    """Use with `with` or `async with`. Runs inside it share its cap, $5 by default, and its store.

    When it runs again with the same id, a run or `step` with the same input gives its stored result.
    """
    return Workflow(id, limits=limits, store=store)
