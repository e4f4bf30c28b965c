"""All of a process's writing of journals to one store."""

import asyncio
import os
import threading
import weakref

from goppi.runtime import threads
from goppi.runtime.cancels import CancelPoller
from goppi.store.base import Append, Store

_MANY_RUNS = 16  # With fewer runs in progress, two writes rarely come at the same moment.
_GATHER_SECONDS = 0.001  # This is tiny compared with a reply, and it halves the commits of many runs.
type _Waiting = tuple[Append, asyncio.Future[bool | Exception]]
_writers: weakref.WeakValueDictionary[int, Writer] = weakref.WeakValueDictionary()
_writers_lock = threading.Lock()


def writer_for(store: Store) -> Writer:
    with _writers_lock:
        return _writers.setdefault(id(store), Writer(store))


def _forget_writers() -> None:
    """After a fork, the writers' threads and runs exist only in the parent process."""
    global _writers_lock
    _writers_lock = threading.Lock()
    _writers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_writers)


class Writer:
    """A write that need not wait for a lock or a disk is made at once. Others queue for a thread and share commits.

    With many runs, the writes that an event loop gathers in one moment also share a commit.
    A run waits for each of its writes, so the queue is never longer than the number of runs in progress.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pid = os.getpid()  # A forked process needs a writer of its own.
        self.cancels = CancelPoller(store)
        self._lock = threading.Lock()
        self._queue: list[_Waiting] = []
        self._gathered: dict[asyncio.AbstractEventLoop, list[_Waiting]] = {}
        self._draining = False

    async def write(self, append: Append) -> bool:
        """Returns whether a cancel is in the run's inbox.

        If the caller is cancelled, the write still happens, and it happens before any later one.
        """
        loop = asyncio.get_running_loop()
        gathered = self._gathered.get(loop)
        if gathered is None and len(self.cancels.watched) >= _MANY_RUNS:
            gathered = self._gathered[loop] = []
            loop.call_later(_GATHER_SECONDS, self._flush, loop)
        if gathered is None and (results := self._write_now([append])):
            result = results[0]
        else:
            written: asyncio.Future[bool | Exception] = loop.create_future()
            if gathered is None:
                self._enqueue([(append, written)])
            else:
                gathered.append((append, written))
            try:
                result = await written
            except asyncio.CancelledError:
                self._flush(loop)  # The write must not wait until the run is released or its loop has closed.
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
            self._drain()  # It is better to block this event loop than to lose the result of a call.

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
