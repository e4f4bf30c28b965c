"""Threads for blocking work. There is no limit to their number, and none holds up exit.

The standard pool has both faults: a few hung tools would starve every run, and then the process.
"""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from goppi.tools.tool import is_async

T = TypeVar("T")
_IDLE_SECONDS = 30


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="goppi-worker", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
                self._idle.release()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return


_pool = _Pool()
submit = _pool.submit
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def deliver(future: "asyncio.Future[Any]", value: object) -> None:
    """Complete a future from any thread, unless nobody waits for it any more."""

    def complete() -> None:
        if not future.done():
            future.set_result(value)

    with suppress(RuntimeError):  # Its loop has closed.
        future.get_loop().call_soon_threadsafe(complete)


async def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    future = asyncio.get_running_loop().create_future()
    context = contextvars.copy_context()

    def job() -> None:
        try:
            deliver(future, (context.run(fn, *args, **kwargs), None))
        except BaseException as error:
            deliver(future, (None, error))

    submit(job)
    value: T
    value, error = await future
    if error:
        try:
            raise error
        finally:
            del error, future  # Its traceback holds this frame, and a cycle would keep every frame above it.
    return value


async def call_user(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking other runs."""
    value = fn(*args, **kwargs) if is_async(fn) else await in_thread(fn, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value
