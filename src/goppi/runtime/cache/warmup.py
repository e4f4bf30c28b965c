"""When runs with the same prefix start together, one request goes first, so that the prefix is cached only once."""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext

from goppi.claude.stream import Reader
from goppi.core.cache import FIVE_MINUTES
from goppi.runtime.active_run import ActiveRun

_LONGEST_WAIT_SECONDS = 60  # After that a run goes ahead, and at worst it pays for the write too.
_WARM_SECONDS = FIVE_MINUTES - 10
_MOST_REMEMBERED = 10_000
_NOBODY_WAITS = nullcontext()

_lock = threading.Lock()
_warm_until: dict[Hashable, float] = {}
_being_written: dict[Hashable, concurrent.futures.Future[None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_being_written.clear)


class _FirstRequest:
    """The other runs wait until its response begins, when the cache can be read, or until it has failed."""

    def __init__(self, prefixes: list[Hashable], cold: list[Hashable]) -> None:
        self._prefixes = prefixes
        self._cold = cold
        self._began = time.monotonic()
        self._done: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._done.set_running_or_notify_cancel()  # A waiting run that is cancelled must not cancel this future.
        _being_written.update(dict.fromkeys(cold, self._done))

    def response_began(self) -> None:
        with _lock:
            if len(_warm_until) > _MOST_REMEMBERED:
                _warm_until.clear()
            _warm_until.update(dict.fromkeys(self._prefixes, self._began + _WARM_SECONDS))
        self.__exit__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if not self._done.done():
            with _lock:
                for prefix in self._cold:
                    if _being_written.get(prefix) is self._done:
                        del _being_written[prefix]
            self._done.set_result(None)


async def wait_for_first_request(run: ActiveRun, reader: Reader) -> AbstractContextManager[None]:
    """Wait while another run writes this run's prefix to the cache. Make the request inside the returned block."""
    if run.state.turns or not (prefixes := list(_prefixes(run))):
        return _NOBODY_WAITS
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        with _lock:
            now = time.monotonic()
            cold = [prefix for prefix in prefixes if not _is_warm(prefix, now)]
            other = next((_being_written[prefix] for prefix in cold if prefix in _being_written), None)
            if other is None or now >= deadline:
                first = _FirstRequest(prefixes, cold)
                reader.on_start.append(first.response_began)
                return first
        await asyncio.wait([asyncio.wrap_future(other)], timeout=deadline - now)


def is_warm(run: ActiveRun) -> bool:
    """Whether another run has cached all that comes before this run's prompt."""
    prefixes = list(_prefixes(run))
    now = time.monotonic()
    return bool(prefixes) and all(_is_warm(prefix, now) for prefix in prefixes)


def _is_warm(prefix: Hashable, now: float) -> bool:
    return now < _warm_until.get(prefix, 0)


def _prefixes(run: ActiveRun) -> Iterator[Hashable]:
    """Keys for the parts of the first request that other runs may share: the setup, and a base run or a context."""
    template = run.template
    base = run.state.started.base
    if not template.setup.markers:
        return
    setup = run.transport.account, template.digest
    if template.stable_bytes >= 3 * template.model.min_cached:
        yield setup
    if base:
        yield setup, base.run_id, base.length
    elif context := template.shared_context(run.state):
        yield setup, hash(context)
