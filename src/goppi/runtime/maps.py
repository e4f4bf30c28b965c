"""One agent over many prompts: a limited number of runs at once, under one cap, with the results in order."""

import asyncio
import logging
import sys
import time
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sized
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from goppi.core.entries import Ended, Started
from goppi.core.errors import NotFound, SetupError, StoreError
from goppi.core.limits import Limits
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.steps import Finish
from goppi.runtime.engine import AdvanceOptions, Engine, StartOptions, new_id
from goppi.runtime.groups.group import Group, busy, open_group
from goppi.runtime.threads import in_thread
from goppi.store.trees import started_of
from goppi.tools.prompt import prompt_blocks

log = logging.getLogger("goppi")
CONCURRENCY = 32
_END: Any = object()
_CHANGED = (
    "The agent or the context of map %s has changed since its last pass, so the items that were done then are run and "
    "paid for again. To redo only one that failed, stop now and use agent.resume(its_id, model=...)."
)


@dataclass(frozen=True, kw_only=True)
class Map:
    prompts: Iterable[Any] | AsyncIterable[Any]
    shared: StartOptions  # What all the runs have in common. Its `run_id` is the map's, and its prompt is not used.
    limits: Limits | None
    concurrency: int

    def __post_init__(self) -> None:
        if isinstance(self.prompts, str | bytes | dict) or not isinstance(self.prompts, Iterable | AsyncIterable):
            raise SetupError(f"map() takes many prompts, not one {type(self.prompts).__name__}")
        if type(self.concurrency) is not int or self.concurrency < 1:
            raise SetupError(f"concurrency={self.concurrency!r}: give a whole number above zero")

    async def run(self, engine: Engine, workflow: Group | None, deps: Any) -> list[Run[Any]]:
        options = AdvanceOptions(deps=deps, is_last=True)
        with busy(workflow):
            async with self._group(engine, workflow) as group:
                if self.shared.run_id and engine.definition.only_reads:
                    await self._warn_of_changes(engine, group)

                async def run_one(prompt: Any) -> Run[Any]:
                    start = replace(self.shared, prompt=prompt_blocks(prompt), run_id=None)
                    return await engine.start_in_group(group, start, options)

                return await self._run_all(group, run_one)

    @asynccontextmanager
    async def _group(self, engine: Engine, workflow: Group | None) -> AsyncIterator[Group]:
        """In a workflow, a map with no id uses the workflow's keys, because maps may change their order."""
        keys = workflow.keys if workflow and not self.shared.run_id else None
        if workflow and keys and not self.limits:  # With no id and no cap, the map needs no journal of its own.
            group = Group(workflow.node)
            group.keys = keys
            group.limits_for_each = workflow.limits_for_each
            yield group
            return
        async with open_group(
            engine.writer,
            self.shared.run_id or (keys.next_id("map", engine.name) if keys else new_id("map")),
            kind="map",
            name=engine.name,
            limits=self.limits or Limits(usd=None),
            parent=workflow.node if workflow else None,
            owner=self.shared.owner,
        ) as group:
            group.keys = keys or group.keys
            yield group

    async def _warn_of_changes(self, engine: Engine, group: Group) -> None:
        """If an agent only reads, its runs are matched by their setup too. So a change pays for every item again."""
        earlier = group.node.journal.state.children.tallies
        if not earlier:
            return
        with suppress(NotFound):
            last = await in_thread(started_of, engine.writer.store, next(reversed(earlier)))
            has_changed = last.setup != engine.definition.template.digest or last.context != self.shared.context
            if has_changed and not last.withheld:
                log.warning(_CHANGED, group.run_id)

    async def _run_all(self, group: Group, run_one: Callable[[Any], Awaitable[Run[Any]]]) -> list[Run[Any]]:
        """A prompt is read only when its run can start. Runs in progress finish even if the iterable raises."""
        total = len(self.prompts) if isinstance(self.prompts, Sized) else None
        runs: list[Any] = []
        tasks: set[asyncio.Task[None]] = set()
        store_errors: list[StoreError] = []
        must_stop = False
        free_places = asyncio.Semaphore(self.concurrency)
        next_prompt = _reader(self.prompts)
        progress = _Progress(total)

        async def run_at(position: int, prompt: Any) -> None:
            nonlocal must_stop
            try:
                run = await run_one(prompt)
            except StoreError as error:
                store_errors.append(error)
                must_stop = True
                return
            except Exception as error:
                run = _never_started(group, position, error)
            finally:
                free_places.release()
            runs[position] = run
            progress.add(run)
            # An iterable with no length may have no end, so a halted map stops reading it.
            if total is None and run.status != "done" and group.node.halted():
                must_stop = True

        try:
            while await free_places.acquire() and not must_stop and (prompt := await next_prompt()) is not _END:
                runs.append(None)
                task = asyncio.create_task(run_at(len(runs) - 1, prompt))
                tasks.add(task)
                task.add_done_callback(tasks.discard)
        except asyncio.CancelledError:
            for task in tasks:
                task.cancel()
            raise
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)
            progress.end()
        if store_errors:
            raise store_errors[0]
        if unfinished := sum(run.status != "done" for run in runs):
            group.finish = Finish("stopped", "unfinished", f"{unfinished} of its {len(runs)} runs did not finish.")
        return runs


def _reader(prompts: Iterable[Any] | AsyncIterable[Any]) -> Callable[[], Awaitable[Any]]:
    """A function that gives the next prompt, or `_END`."""
    if isinstance(prompts, AsyncIterable):
        source = aiter(prompts)
        return lambda: anext(source, _END)
    iterator = iter(prompts)

    async def next_prompt() -> Any:
        return next(iterator, _END)

    return next_prompt


def _never_started(group: Group, position: int, error: Exception) -> Run[Any]:
    """A failed run that is in no store. It keeps the place of its prompt in the results."""
    now = time.time()
    started = Started(
        at=now,
        run_id=f"{group.run_id}.{position}",
        agent=group.node.journal.state.started.agent,
        model="",
        setup="",
        limits={},
        prompt=[],
        parent=group.run_id,
    )
    detail = f"it could not begin ({type(error).__name__}: {str(error).rstrip('.')})."
    return State([started, Ended(at=now, status="failed", reason="not_started", detail=detail)]).snapshot()


class _Progress:
    """One line on standard error, if that is a terminal."""

    def __init__(self, total: int | None) -> None:
        self._of_total = "" if total is None else f"/{total}"
        self._statuses: Counter[str] = Counter()
        self._cost = 0.0
        self._shown_at = 0.0
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())

    def add(self, run: Run[Any]) -> None:
        self._statuses[run.status] += 1
        self._cost += run.cost
        if time.monotonic() - self._shown_at > 0.1:
            self._show("")

    def end(self) -> None:
        if self._statuses:
            self._show("\n")

    def _show(self, end: str) -> None:
        if self._is_terminal:
            self._shown_at = time.monotonic()
            others = "".join(f", {count} {status}" for status, count in self._statuses.items() if status != "done")
            line = f"\r{self._statuses['done']}{self._of_total} done{others}, ${self._cost:.4f}"
            print(line, end=end, file=sys.stderr, flush=True)
