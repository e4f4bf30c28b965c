"""The group that a map's runs belong to."""

import logging
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from goppi.core.errors import NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run
from goppi.runtime.fanout import fan_out
from goppi.runtime.groups import Group, busy, open_group
from goppi.runtime.opening import Engine, Occasion, Task, new_id
from goppi.runtime.threads import in_thread
from goppi.store.trees import started_of
from goppi.tools.prompt import prompt_blocks

log = logging.getLogger("goppi")
_CHANGED = (
    "The agent or the context of map %s has changed since its last pass, so the items that were done then are run and "
    "paid for again. To redo only one that failed, stop now and use agent.resume(its_id, model=...)."
)


@dataclass(frozen=True)
class Map:
    prompts: Iterable[Any] | AsyncIterable[Any]
    shared: Task  # With the id of the map, and no prompt that counts.
    limits: Limits | None
    concurrency: int

    def __post_init__(self) -> None:
        if isinstance(self.prompts, str | bytes | dict) or not isinstance(self.prompts, Iterable | AsyncIterable):
            raise SetupError(f"map() takes many prompts, not one {type(self.prompts).__name__}")
        if type(self.concurrency) is not int or self.concurrency < 1:
            raise SetupError(f"concurrency={self.concurrency!r}: give a whole number above zero")

    async def run(self, engine: Engine, workflow: Group | None, occasion: Occasion) -> list[Run[Any]]:
        with busy(workflow):
            async with self._group(engine, workflow) as group:
                if self.shared.run_id and engine.definition.only_reads:
                    await self._warn_of_changes(engine, group)

                async def run_one(prompt: Any) -> Run[Any]:
                    task = replace(self.shared, prompt=prompt_blocks(prompt), run_id=None)
                    return await engine.start_in(group, task, replace(occasion, is_last=True))

                return await fan_out(group, self.prompts, run_one, self.concurrency)

    async def _warn_of_changes(self, engine: Engine, group: Group) -> None:
        """An agent that only reads is matched on its definition, so a change pays for every item again."""
        earlier = group.node.journal.state.children.tallies
        if not earlier:
            return
        with suppress(NotFound):
            last = await in_thread(started_of, engine.writer.store, next(reversed(earlier)))
            if not last.withheld and (last.setup, last.context) != (
                engine.definition.template.digest,
                self.shared.context,
            ):
                log.warning(_CHANGED, group.run_id)

    @asynccontextmanager
    async def _group(self, engine: Engine, workflow: Group | None) -> AsyncIterator[Group]:
        """The runs of a workflow's map without an id are matched like its others, since its maps may change order."""
        map_id, parent = self.shared.run_id, workflow.node if workflow else None
        keys = workflow.keys if workflow and not map_id else None
        if workflow and keys and not self.limits:
            group = Group(workflow.node)
            group.keys, group.limits_for_each = keys, workflow.limits_for_each
            yield group
            return
        map_id = map_id or (keys.next_id("map", engine.name) if keys else new_id("map"))
        limits = self.limits or Limits(usd=None)
        async with open_group(engine.writer, map_id, "map", engine.name, limits, parent, self.shared.owner) as group:
            group.keys = keys or group.keys
            yield group
