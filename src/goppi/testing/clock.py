"""A clock for tests. It makes the process's clocks skip to the next timer, but only while no work is going on."""

import asyncio
import concurrent.futures
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self
from unittest.mock import patch
from weakref import WeakSet

from goppi.runtime import threads

_PATIENCE = 10  # If work shows no progress for this many real seconds, we assume that it waits for the test.
_POLL_SECONDS = 0.0002
_TICK = 1e-6  # A clock that stands still moves by this much when it is read, so that events keep their order.
_real_monotonic = time.monotonic
_call_uncounted = asyncio.BaseEventLoop.call_soon_threadsafe
_unskipped: Callable[[], float] = _real_monotonic
_skipped = 0.0  # The seconds that all clocks have skipped. Monotonic time must not go back when a clock ends.


def _monotonic() -> float:
    return _unskipped() + _skipped


def _stand_still(still: bool) -> None:
    global _unskipped
    now = _unskipped()
    behind = _real_monotonic() - now
    _unskipped = itertools.count(now, _TICK).__next__ if still else lambda: _real_monotonic() - behind


class Clock:
    """Within `with Clock() as clock:`, it moves `time.time`, `time.monotonic` and the timers of asyncio's loops."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loops: WeakSet[asyncio.BaseEventLoop] = WeakSet()
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._order = itertools.count()
        self._callbacks = 0  # How many callbacks all loops have been given. While this grows, work is going on.
        self._working: set[object] = set()  # Jobs on goppi's threads.
        self._job = threading.local()
        self._sleepers: dict[concurrent.futures.Future[None], tuple[float, object]] = {}
        self._running = 0  # How many `running()` blocks are open.
        self._open = False

    def __enter__(self) -> Self:
        epoch = time.time() - _monotonic()
        loop_type = asyncio.BaseEventLoop
        call_at = loop_type.call_at
        submit = threads.submit

        def counting(schedule: Callable[..., asyncio.Handle]) -> Callable[..., asyncio.Handle]:
            def counted(loop: Any, *args: Any, **kwargs: Any) -> asyncio.Handle:
                with self._changed:
                    self._callbacks += 1
                    self._loops.add(loop)
                    return schedule(loop, *args, **kwargs)

            return counted

        def noted(loop: Any, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:
            timer = call_at(loop, *args, **kwargs)
            with self._changed:
                heapq.heappush(self._timers, (timer.when(), next(self._order), timer))
            return timer

        time.monotonic = _monotonic
        self._patches = ExitStack()
        self._patches.enter_context(patch.object(time, "time", lambda: epoch + _monotonic()))
        self._patches.enter_context(patch.object(loop_type, "call_soon", counting(loop_type.call_soon)))
        self._patches.enter_context(patch.object(loop_type, "call_soon_threadsafe", counting(_call_uncounted)))
        self._patches.enter_context(patch.object(loop_type, "call_at", noted))
        self._patches.enter_context(patch.object(threads, "submit", lambda job: submit(self._tracked(job))))
        self._open = True
        self._driver = threading.Thread(target=self._drive, name="goppi-clock", daemon=True)
        self._driver.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._open = False
            self._changed.notify()
        self._driver.join()
        self._patches.close()
        self._wake(float("inf"))

    def advance(self, seconds: float) -> None:
        """Jump forward at once, for example between a run that waits for a person and its `resume`."""
        global _skipped
        self._check(seconds)
        with self._changed:
            _skipped += seconds
        self._ping()

    def sleep(self, seconds: float) -> None:
        """Sleep in a sync tool. Each timer that falls due meanwhile fires on time, and what it starts can finish."""
        self._alarm(seconds, getattr(self._job, "token", None)).result()

    async def asleep(self, seconds: float) -> None:
        await asyncio.wrap_future(self._alarm(seconds, None))

    @contextmanager
    def running(self) -> Iterator[None]:
        """In this block every wait on an event loop is skipped: retries, pacing and the stand-in's latency.

        Work takes no time, so what happens when does not depend on the speed of the machine.
        """
        self._check(0)
        with self._changed:
            self._running += 1
            _stand_still(True)
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                _stand_still(self._running > 0)

    def _check(self, seconds: float) -> None:
        if not self._open:
            raise RuntimeError("A Clock works only inside `with Clock() as clock:`")
        if not 0 <= seconds < float("inf"):
            raise ValueError(f"A clock cannot move by {seconds!r} seconds")

    def _alarm(self, seconds: float, job: object) -> concurrent.futures.Future[None]:
        self._check(seconds)
        alarm: concurrent.futures.Future[None] = concurrent.futures.Future()
        with self._changed:
            self._sleepers[alarm] = _monotonic() + seconds, job
            self._working.discard(job)
            self._changed.notify()
        return alarm

    def _tracked(self, job: Callable[[], None]) -> Callable[[], None]:
        if getattr(job, "__name__", "") == "_poll":  # The poller for cancels lasts as long as any run.
            return job
        self._working.add(token := object())

        def tracked() -> None:
            self._job.token = token
            try:
                job()
            finally:
                self._working.discard(token)

        return tracked

    def _drive(self) -> None:
        """The clock's own thread. Each time that all work has stopped, it skips to what is due next."""
        global _skipped
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._sleepers or self._running or not self._open)
                if not self._open:
                    return
            callbacks_when_idle = self._wait_until_idle()
            with self._changed:
                if callbacks_when_idle != self._callbacks or self._working:
                    continue
                if (due := self._next_due()) is not None:
                    _skipped += max(0, due - _monotonic())
                self._wake(_monotonic())
                if due is None:
                    self._changed.wait(_POLL_SECONDS)

    def _next_due(self) -> float | None:
        self._sleepers = {alarm: sleep for alarm, sleep in self._sleepers.items() if not alarm.cancelled()}
        if not (self._sleepers or self._running):
            return None
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        due = min((at for at, _ in self._sleepers.values()), default=None)
        return heapq.heappop(self._timers)[0] if self._timers and (due is None or self._timers[0][0] < due) else due

    def _wake(self, now: float) -> None:
        for alarm, (at, job) in list(self._sleepers.items()):
            if at <= now:
                del self._sleepers[alarm]
                self._working.update([job] if job else [])
                with suppress(concurrent.futures.InvalidStateError):
                    alarm.set_result(None)

    def _wait_until_idle(self) -> int:
        """Wait until every loop has polled its sockets several times in a row and found nothing to do.

        Returns the number of callbacks at that moment.
        """
        idle_rounds = 0
        seen = self._callbacks
        deadline = _real_monotonic() + _PATIENCE
        while idle_rounds < 3 and self._open:
            busy_loops = [ping for ping in self._ping() if not ping.wait(0.1)]
            if self._working:
                time.sleep(_POLL_SECONDS)
            if seen != self._callbacks:
                idle_rounds = 0
                seen = self._callbacks
                deadline = _real_monotonic() + _PATIENCE
                continue
            idle_rounds = 0 if busy_loops or self._working else idle_rounds + 1
            if _real_monotonic() > deadline:
                self._working.clear()
                break
        return seen

    def _ping(self) -> list[threading.Event]:
        """Wake every loop, since one that sleeps does not notice a jump. Each loop sets its event when it has woken."""
        with self._changed:
            loops = [loop for loop in self._loops if loop.is_running()]
        pings = []
        for loop in loops:
            with suppress(RuntimeError):  # The loop has just closed.
                woken = threading.Event()
                _call_uncounted(loop, woken.set)
                pings.append(woken)
        return pings
