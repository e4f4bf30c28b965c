"""Blocking calls, and iterators of events, on top of the async engine.

Blocking calls share an event loop on a thread of its own. So they work where a loop is running
already, as in a notebook. Connections, and the clients of async tools, also last from one call to the next.
"""

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.events import Event
from goppi.core.run import resume_command
from goppi.runtime.listener import OnEvent, check_listener, tell
from goppi.runtime.threads import NoThread, deliver, start_thread

type Job[T] = Callable[[OnEvent], Coroutine[Any, Any, T]]
_SECONDS_TO_STOP = 10  # An interrupted job gets this long to store its end.


class _Background:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def loop(self, *, to_block_on: bool = True) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                try:
                    self._thread = start_thread(loop.run_forever, "goppi-loop")
                except NoThread:
                    loop.close()
                    raise
                self._loop = loop
        if to_block_on and threading.current_thread() is self._thread:
            raise SetupError("A blocking call inside an async tool or hook would never return; await its twin (arun).")
        return self._loop

    def stop(self) -> None:
        if self._loop and self._thread:
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(self._loop.shutdown_asyncgens(), self._loop).result(2)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(1)
            if not self._loop.is_running():
                self._loop.close()


_background = _Background()
atexit.register(_background.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background.__init__)  # type: ignore[misc]


class _Running:
    """A coroutine on the background loop. Leaving the block early interrupts it, and waits for it to stop."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            self._loop = _background.loop()
        except SetupError, NoThread:
            coroutine.close()
            raise
        self._loop.call_soon_threadsafe(self._start, coroutine)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        try:
            self.future.set_result(task.result())
        except BaseException as error:
            self.future.set_exception(error)

    def __enter__(self) -> concurrent.futures.Future[Any]:
        return self.future

    def __exit__(self, *_: object) -> None:
        if not self.future.done() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            concurrent.futures.wait([self.future], _SECONDS_TO_STOP)


def submit[T](coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _background.loop(to_block_on=False))


async def in_background[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine that runs on the background loop. It finishes even if the caller is cancelled."""
    return await asyncio.shield(asyncio.wrap_future(submit(coroutine)))


def wait_for[T](coroutine: Coroutine[Any, Any, T]) -> T:
    with _Running(coroutine) as future:
        value: T = future.result()
        return value


def feed[T](items: Any, job: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
    """If `items` is an iterator, it is read in the caller's thread, because a database cursor works only there."""
    if not isinstance(items, Iterator):
        return wait_for(job(items))
    wanted: SimpleQueue[asyncio.Future[Any] | None] = SimpleQueue()

    async def relay() -> AsyncGenerator[Any]:
        while True:
            wanted.put(next_item := asyncio.get_running_loop().create_future())
            item, error = await next_item
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            yield item

    with _Running(job(relay())) as future:
        future.add_done_callback(lambda _: wanted.put(None))
        while (next_item := wanted.get()) is not None:
            try:
                deliver(next_item, (next(items), None))
            except Exception as error:
                deliver(next_item, (None, error))
        value: T = future.result()
        return value


def run[T](job: Job[T], on_event: OnEvent | None) -> T:
    """`on_event` is called in the caller's thread. Ctrl-C leaves a run that can be resumed, and says how."""
    check_listener(on_event)
    run_id = None
    queue: SimpleQueue[Event | None] = SimpleQueue()

    def listen(event: Event) -> None:
        nonlocal run_id
        if event.type == "start":
            run_id = event.run_id
        if on_event is not None:
            queue.put(event)

    try:
        with _Running(job(listen)) as future:
            for event in _until_done(queue, future):
                tell(on_event, event)
            value: T = future.result()
            return value
    except KeyboardInterrupt as interrupt:
        if run_id:
            interrupt.add_note(f"The run is saved. Continue with agent.resume({run_id!r}) or: {resume_command(run_id)}")
        raise


def _until_done(queue: SimpleQueue[Event | None], future: concurrent.futures.Future[Any]) -> Iterator[Event]:
    future.add_done_callback(lambda _: queue.put(None))
    return iter(queue.get, None)


def iterate[T](job: Job[T]) -> Generator[Event, None, T]:
    """The job's events, in the caller's thread. A slow reader does not delay the run."""
    queue: SimpleQueue[Event | None] = SimpleQueue()
    with _Running(job(queue.put)) as future:
        yield from _until_done(queue, future)
        value: T = future.result()
        return value


async def aiterate(job: Job[Any]) -> AsyncGenerator[Event]:
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(job(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while (event := await queue.get()) is not None:
            yield event
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
