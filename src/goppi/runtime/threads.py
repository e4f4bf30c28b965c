"""Threads for blocking work, and calling the user's functions without blocking other runs.

The standard thread pool has a fixed size and is joined at exit. There, a few tools that hang would stop every run, and
the process could not end. Here only the operating system limits the number of threads, and none delays the exit.
"""

import asyncio
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from goppi.core.errors import GoppiError
from goppi.tools.tool import Tool, is_async

log = logging.getLogger("goppi")
type Ending = tuple[Any, BaseException | None]  # What a function returned, and what it raised.
_IDLE_SECONDS = 30
_PATIENCE_SECONDS = 5  # How long a job waits for a free thread when no new one can start.
_RETRY_SECONDS = 0.05
_FIRST_WARNING = 32  # Warn at this many abandoned threads, and again each time that their number doubles.
_abandoned_tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to its tasks.


class NoThread(GoppiError):
    """The operating system refuses another thread."""


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise NoThread(
            f"The process cannot start another thread; it has {threading.active_count()}. "
            "A sync tool or hook that hangs keeps its thread, so give its own network calls a timeout."
        ) from None
    return thread


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self.abandoned: set[object] = set()  # Jobs that still run, although nobody waits for them.
        self._warn_at = _FIRST_WARNING
        self._is_full = False

    def submit(self, job: Callable[[], None]) -> None:
        """If this raises `NoThread`, the job will never run."""
        if not self._idle.acquire(blocking=False):
            try:
                start_thread(self._work, "goppi-worker")
            except NoThread as error:
                if not self._is_full:
                    log.warning("%s", error)
                self._is_full = True
                raise
            self._is_full = False
        self._jobs.put(job)

    def warn_if_many_abandoned(self, newest: object) -> None:
        count = len(self.abandoned)
        if count <= 1:
            self._warn_at = _FIRST_WARNING
        elif count >= self._warn_at:
            self._warn_at = 2 * count
            log.warning(
                "Threads are piling up: %d still run calls that timed out or were cancelled, the newest in %s. "
                "A thread cannot be stopped from outside, so give that function's own network calls a timeout.",
                count,
                _name_of(newest),
            )

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
                self._idle.release()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return


def _name_of(fn: object) -> str:
    if isinstance(tool := getattr(fn, "__self__", None), Tool):
        return tool.name
    return getattr(fn, "__qualname__", type(fn).__name__)


_pool = _Pool()
submit = _pool.submit
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def deliver(future: asyncio.Future[Any], value: object) -> None:
    """Complete a future from any thread, unless nobody waits for it any more."""

    def complete() -> None:
        if not future.done():
            future.set_result(value)

    with suppress(RuntimeError):  # Its loop has closed.
        future.get_loop().call_soon_threadsafe(complete)


async def in_thread[T](fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    future = asyncio.get_running_loop().create_future()
    context = contextvars.copy_context()
    key = object()
    is_running = True

    def job() -> None:
        nonlocal is_running
        try:
            deliver(future, (context.run(fn, *args, **kwargs), None))
        except BaseException as error:
            deliver(future, (None, error))
        is_running = False
        _pool.abandoned.discard(key)

    await _submit_patiently(job)
    value: T
    try:
        value, error = await future
    except asyncio.CancelledError:
        _pool.abandoned.add(key)  # The job may end at any moment, so the key is added before the check.
        if not is_running:
            _pool.abandoned.discard(key)
        _pool.warn_if_many_abandoned(fn)
        raise
    if error:
        try:
            raise error
        finally:
            del error, future  # Its traceback holds this frame, and a cycle would keep every frame above it.
    return value


async def _submit_patiently(job: Callable[[], None]) -> None:
    """At the thread limit, a burst of work only has to wait a moment. If no thread becomes free, they all hang."""
    for _ in range(int(_PATIENCE_SECONDS / _RETRY_SECONDS)):
        with suppress(NoThread):
            submit(job)
            return
        await asyncio.sleep(_RETRY_SECONDS)
    submit(job)


async def call_user(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking other runs."""
    value = fn(*args, **kwargs) if is_async(fn) else await in_thread(fn, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value


async def call_with_timeout(
    fn: Callable[..., Any], arguments: dict[str, Any], *, is_async: bool, seconds: float | None
) -> Ending | None:
    """Returns None after `seconds`.

    The function runs in a task of its own, so the caller can go on even if the function ignores a cancellation.
    """
    loop = asyncio.get_running_loop()
    ending: asyncio.Future[Ending | None] = loop.create_future()

    def end(result: Ending | None) -> None:
        if not ending.done():
            ending.set_result(result)

    async def run() -> None:
        try:
            value = fn(**arguments) if is_async else await in_thread(fn, **arguments)
            end((await value if inspect.isawaitable(value) else value, None))
        except KeyboardInterrupt, GeneratorExit:
            raise
        except BaseException as error:  # argparse raises SystemExit, and MCP clients raise CancelledError.
            end((None, error))

    task = loop.create_task(run(), eager_start=True)
    timer = loop.call_later(seconds, end, None) if seconds and not ending.done() else None
    try:
        return await ending
    finally:
        if timer:
            timer.cancel()
        if task.cancel():
            _abandoned_tasks.add(task)
            task.add_done_callback(_abandoned_tasks.discard)
