"""Runs that start together on a cold prefix let one request go first, so that it is written to the cache once."""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext

from goppi.claude.stream import Reader
from goppi.core.caching import FIVE_MINUTES
from goppi.runtime.scope import Scope

_PATIENCE = 60  # Seconds; then a run goes ahead, and at worst pays for the write too.
_WARM_FOR = FIVE_MINUTES - 10
_MOST_REMEMBERED = 10_000
_NOBODY_WAITS = nullcontext()

_lock = threading.Lock()
_warm_until: dict[Hashable, float] = {}
_warming: dict[Hashable, concurrent.futures.Future[None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_warming.clear)


class _Lead:
    """The others go once the response has begun, when the entry can be read; or once it is clear that it won't."""

    def __init__(self, prefixes: list[Hashable], cold: list[Hashable]) -> None:
        self._prefixes, self._cold, self._began = prefixes, cold, time.monotonic()
        self._gate: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._gate.set_running_or_notify_cancel()  # So that no follower can cancel it.
        _warming.update(dict.fromkeys(cold, self._gate))

    def started(self) -> None:
        with _lock:
            if len(_warm_until) > _MOST_REMEMBERED:
                _warm_until.clear()
            _warm_until.update(dict.fromkeys(self._prefixes, self._began + _WARM_FOR))
        self.__exit__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if not self._gate.done():
            with _lock:
                for prefix in self._cold:
                    if _warming.get(prefix) is self._gate:
                        del _warming[prefix]
            self._gate.set_result(None)


async def take_turn(scope: Scope, reader: Reader) -> AbstractContextManager[None]:
    """Make the request inside the block that this gives."""
    if scope.state.turns or not (prefixes := list(_prefixes(scope))):
        return _NOBODY_WAITS
    deadline = time.monotonic() + _PATIENCE
    while True:
        with _lock:
            now = time.monotonic()
            cold = [prefix for prefix in prefixes if not _is_warm(prefix, now)]
            gate = next((_warming[prefix] for prefix in cold if prefix in _warming), None)
            if gate is None or now >= deadline:
                lead = _Lead(prefixes, cold)
                reader.on_start.append(lead.started)
                return lead
        await asyncio.wait([asyncio.wrap_future(gate)], timeout=deadline - now)


def is_warm(scope: Scope) -> bool:
    """Whether another run has cached all that comes before this one's prompt."""
    prefixes, now = list(_prefixes(scope)), time.monotonic()
    return bool(prefixes) and all(_is_warm(prefix, now) for prefix in prefixes)


def _is_warm(prefix: Hashable, now: float) -> bool:
    return now < _warm_until.get(prefix, 0)


def _prefixes(scope: Scope) -> Iterator[Hashable]:
    template, started = scope.template, scope.state.started
    if not template.setup.markers:
        return
    stable = scope.transport.account, template.digest
    if template.stable_bytes >= 3 * template.model.min_cached:
        yield stable
    if started.base:
        yield stable, started.base.run_id, started.base.length
    elif context := template.shared_context(scope.state):
        yield stable, hash(context)
