"""One agent over many prompts: a bounded number at once, in order, under one cap."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sized
from typing import Any

from goppi.core.entries import Ended, Started
from goppi.core.errors import StoreError
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.steps import Finish
from goppi.runtime.groups import Group

CONCURRENCY = 32
_END: Any = object()


async def fan_out(
    group: Group,
    prompts: Iterable[Any] | AsyncIterable[Any],
    run_one: Callable[[Any], Awaitable[Run[Any]]],
    concurrency: int,
) -> list[Run[Any]]:
    """A prompt is taken only when there is room for it. Runs in progress finish even if the iterable raises.

    An iterable with no length may have no end, so once the map is halted it is read no further than one stopped run.
    """
    runs: list[Any] = []
    tasks: set[asyncio.Task[None]] = set()
    broken: list[StoreError] = []
    over = False
    room, take = asyncio.Semaphore(concurrency), _taker(prompts)
    progress = _Progress(len(prompts) if isinstance(prompts, Sized) else None)

    async def one(position: int, prompt: Any) -> None:
        nonlocal over
        try:
            runs[position] = await run_one(prompt)
        except StoreError as error:
            broken.append(error)
            return
        except Exception as error:
            runs[position] = _never_began(group, position, error)
        finally:
            room.release()
        progress.add(runs[position])
        over |= runs[position].status != "done" and bool(group.node.halted()) and not isinstance(prompts, Sized)

    try:
        while await room.acquire() and not (broken or over) and (prompt := await take()) is not _END:
            runs.append(None)
            tasks.add(task := asyncio.create_task(one(len(runs) - 1, prompt)))
            task.add_done_callback(tasks.discard)
    except asyncio.CancelledError:
        for task in tasks:
            task.cancel()
        raise
    finally:
        await asyncio.gather(*tasks, return_exceptions=True)
        progress.end()
    if broken:
        raise broken[0]
    if left := sum(run.status != "done" for run in runs):
        group.finish = Finish("stopped", "unfinished", f"{left} of its {len(runs)} runs did not finish.")
    return runs


def _taker(prompts: Iterable[Any] | AsyncIterable[Any]) -> Callable[[], Awaitable[Any]]:
    if isinstance(prompts, AsyncIterable):
        source = aiter(prompts)
        return lambda: anext(source, _END)
    iterator = iter(prompts)

    async def take() -> Any:
        return next(iterator, _END)

    return take


def _never_began(group: Group, position: int, error: Exception) -> Run[Any]:
    now, name = time.time(), group.node.journal.state.started.agent
    started = Started(
        at=now,
        run_id=f"{group.run_id}.{position}",
        agent=name,
        model="",
        setup="",
        limits={},
        prompt=[],
        parent=group.run_id,
    )
    detail = f"it could not begin ({type(error).__name__}: {str(error).rstrip('.')})."
    return State([started, Ended(at=now, status="failed", reason="not_started", detail=detail)]).snapshot()


class _Progress:
    """One line on a terminal's standard error, and nothing anywhere else."""

    def __init__(self, total: int | None) -> None:
        self._of = "" if total is None else f"/{total}"
        self._statuses: Counter[str] = Counter()
        self._cost, self._shown_at = 0.0, 0.0
        self._on = bool(sys.stderr and sys.stderr.isatty())

    def add(self, run: Run[Any]) -> None:
        self._statuses[run.status] += 1
        self._cost += run.cost
        if time.monotonic() - self._shown_at > 0.1:
            self._show("")

    def end(self) -> None:
        if self._statuses:
            self._show("\n")

    def _show(self, end: str) -> None:
        if self._on:
            self._shown_at = time.monotonic()
            others = "".join(f", {count} {status}" for status, count in self._statuses.items() if status != "done")
            line = f"\r{self._statuses['done']}{self._of} done{others}, ${self._cost:.4f}"
            print(line, end=end, file=sys.stderr, flush=True)
