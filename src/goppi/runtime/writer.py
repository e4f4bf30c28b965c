"""All of a process's writing to one store, and its watch for cancels from elsewhere."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from goppi.core.errors import StoreError
from goppi.runtime import threads
from goppi.store.base import Append, Store

WATCH_SECONDS = 0.1
_CROWD = 16  # Runs in progress; with fewer, their writes rarely meet.
_GATHER_SECONDS = 0.001  # Nothing beside a model's reply, and it halves the commits of a crowd.
_Waiting = tuple[Append, asyncio.Future[bool | Exception]]
_writers: "weakref.WeakValueDictionary[int, Writer]" = weakref.WeakValueDictionary()
_choosing = threading.Lock()


def writer_for(store: Store) -> "Writer":
    with _choosing:
        return _writers.setdefault(id(store), Writer(store))


def _forget_writers() -> None:
    """Their threads and their runs stayed in the parent."""
    global _choosing
    _choosing = threading.Lock()
    _writers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_writers)


class Writer:
    """A write that need not wait is made on the spot. The rest queue for a thread and share its commits.

    Among many runs, the writes that an event loop gathers in a moment share a commit too.
    A run waits for each of its writes, so the queue never holds more than the runs in progress do.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pid = os.getpid()  # A forked child needs a writer of its own.
        self._lock = threading.Lock()
        self._queue: list[_Waiting] = []
        self._gathered: dict[asyncio.AbstractEventLoop, list[_Waiting]] = {}
        self._draining = False
        self._watched: dict[str, Callable[[], object]] = {}
        self._watching = False

    async def write(self, append: Append) -> bool:
        """Whether a cancel waits. If the caller is cancelled the write still happens, before any later one."""
        if self._watched and not self._watching:
            self._start_watching()
        loop = asyncio.get_running_loop()
        gathered = self._gathered.get(loop)
        if gathered is None and len(self._watched) >= _CROWD:
            gathered = self._gathered[loop] = []
            loop.call_later(_GATHER_SECONDS, self._flush, loop)
        if gathered is None and (results := self._write_now([append])):
            result = results[0]
        else:
            waiting = append, loop.create_future()
            if gathered is None:
                self._enqueue([waiting])
            else:
                gathered.append(waiting)
            try:
                result = await waiting[1]
            except asyncio.CancelledError:
                self._flush(loop)  # Before the run is let go, or its loop closes.
                raise
        if isinstance(result, Exception):
            raise result
        return result

    def _write_now(self, batch: list[Append]) -> list[bool | Exception] | None:
        try:
            return None if self._draining else self.store.append_now(batch)
        except Exception as error:
            return [error] * len(batch)

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        if not (batch := self._gathered.pop(loop, None)):
            return
        if results := self._write_now([append for append, _ in batch]):
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
        else:
            self._enqueue(batch)

    def _enqueue(self, batch: list[_Waiting]) -> None:
        with self._lock:
            self._queue += batch
            if self._draining:
                return
            self._draining = True
        try:
            threads.submit(self._drain)
        except threads.NoThread:
            self._drain()  # It is better to hold up this event loop than to lose the result of a call.

    def _drain(self) -> None:
        while True:
            with self._lock:
                batch, self._queue = self._queue, []
                if not batch:
                    self._draining = False
                    return
            try:
                results = self.store.append([append for append, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                threads.deliver(future, result)

    def watch(self, run_id: str, on_cancel: Callable[[], object]) -> None:
        """Call `on_cancel`, from another thread, while a cancel waits for this run."""
        with self._lock:
            self._watched[run_id] = on_cancel
        self._start_watching()

    def _start_watching(self) -> None:
        """If no thread can start, each write tries again. Until then, a run sees a cancel at its own next write."""
        with self._lock, suppress(threads.NoThread):
            if not self._watching:
                threads.submit(self._watch)
                self._watching = True

    def unwatch(self, run_id: str, on_cancel: Callable[[], object]) -> None:
        with self._lock:
            if self._watched.get(run_id) is on_cancel:
                del self._watched[run_id]

    def _watch(self) -> None:
        while True:
            time.sleep(WATCH_SECONDS)
            with self._lock:
                if not self._watched:
                    self._watching = False
                    return
            with suppress(StoreError):  # The runs will meet a broken store for themselves.
                for run_id in self.store.cancelled_runs():
                    if on_cancel := self._watched.get(run_id):
                        with suppress(RuntimeError):  # Its event loop has closed.
                            on_cancel()
