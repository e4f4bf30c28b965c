"""Advancing stored runs with nobody watching: all that the service and a worker have in common."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from goppi.agent import Agent, config_of
from goppi.core import steps
from goppi.core.errors import Conflict, GoppiError, NotFound, SetupError, StoreError
from goppi.core.events import Event
from goppi.core.run import Run
from goppi.core.state import INTERRUPTED
from goppi.runtime import control
from goppi.runtime.active_run import current_run
from goppi.runtime.engine import AdvanceOptions, Engine
from goppi.runtime.threads import in_thread
from goppi.runtime.tree import TreeNode
from goppi.service import served
from goppi.service.budget import SMALL_BYTES, ByteBudget
from goppi.service.courier import AnnouncingWriter, Courier
from goppi.service.daily import DailyCap
from goppi.service.feed import Broadcast, Feed, FeedingWriter
from goppi.service.webhooks import Webhook
from goppi.store.base import Stored

log = logging.getLogger("goppi")
MAX_FRUITLESS_ATTEMPTS = 8  # Or a run that kills its process would be taken up for ever.
MAX_ACTIVE_BYTES = 128 * 2**20
_LARGEST_HISTORY = 32 * 2**20  # The API takes no larger request, so the rest of a longer one has been compacted.
_FLUSH_SECONDS = 3


class Runner:
    def __init__(
        self,
        agents: Iterable[Agent[Any]],
        *,
        daily_usd: float | None = None,
        webhook: Webhook | None = None,
        max_active_bytes: int = MAX_ACTIVE_BYTES,
    ) -> None:
        if type(max_active_bytes) is not int or max_active_bytes < 1:
            raise SetupError(f"max_active_bytes={max_active_bytes!r}: give a whole number above zero")
        self._max_active_bytes = max_active_bytes
        self.memory = ByteBudget(max_active_bytes)  # Of the journals of the runs that are being advanced.
        self.agents = _by_name(list(agents))
        stores = {(store := config_of(agent).writer().store).location: store for agent in self.agents.values()}
        if len(stores) > 1:
            raise SetupError("The agents have different stores, and a service has one; give them all the same.")
        (self.store,) = stores.values()
        self.feed = Feed()
        self.writer = (AnnouncingWriter if webhook else FeedingWriter)(self.store, self.feed)
        self.cap = None if daily_usd is None else DailyCap(self.store, daily_usd)
        self.engines: dict[str, Engine] = {}
        self.courier: Courier | None = None
        self.endings: Counter[tuple[str, str]] = Counter()  # By agent and status.
        self.nodes: dict[Broadcast, TreeNode] = {}  # Of the runs that are being advanced.
        self._webhook = webhook
        self._refreshing: asyncio.Task[None] | None = None
        self._winding_down = False

    async def open(self) -> None:
        """A missing key or a toolset that cannot connect shows now, and not in a caller's first run."""
        self._winding_down = False
        self.memory = ByteBudget(self._max_active_bytes)  # It belongs to one event loop.
        for name, agent in self.agents.items():
            self.engines[name] = replace((await config_of(agent).engine())[0], writer=self.writer)
        if self.cap:
            await self.cap.refresh()
            self._refreshing = asyncio.create_task(self.cap.keep_fresh())
        self.courier = Courier(self._webhook, self.store, self.agents) if self._webhook else None

    async def close(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
        if self.courier:
            await self.courier.close(_FLUSH_SECONDS)

    async def due(self) -> list[tuple[str, str]]:
        """The id and agent of each run that the service accepted, that nobody holds and that can go on."""
        due = await in_thread(self.store.due_runs)
        return [(run_id, agent) for run_id, agent in due if agent in self.agents and served.is_served(run_id)]

    async def advance(self, run_id: str, agent: str) -> Run[Any] | None:
        """None if there was nothing to do. Raises `Conflict` if it is for someone else to advance, and `StoreError`.

        A large run stays in the store until there is room for it in memory.
        """
        size = await in_thread(self.store.size, run_id, _LARGEST_HISTORY)
        async with self.memory.using(size):
            if self._winding_down and size > SMALL_BYTES:  # Or all that wait for room would be loaded, only to stop.
                raise Conflict(f"Run {run_id} is left for the next process.")
            return await self._advance(run_id, agent)

    async def _advance(self, run_id: str, agent: str) -> Run[Any] | None:
        with suppress(NotFound):  # It has been pruned.
            if stored := await in_thread(self._load_if_due, run_id):
                with self.feed.broadcasting(run_id) as broadcast:
                    run = await self._take_up(stored, self.engines[agent], broadcast)
                if broadcast.length:  # Else someone else ended it first.
                    self.report(run)
                return run
        return None

    def wind_down(self) -> None:
        """Every run here ends as interrupted at its next step, so no write is cut and no reply is paid for twice."""
        self._winding_down = True
        for node in self.nodes.values():
            node.halt = node.halt or steps.CUT_OFF

    def report(self, run: Run[Any]) -> None:
        """Count and announce a run that this process has just let go of."""
        if run.reason == INTERRUPTED.reason:
            return
        self.endings[run.agent, run.status] += 1
        if self.cap and run.reason == self.cap.finish.reason:
            self.cap.has_stopped_a_run = True
        if self.courier:
            self.courier.wake()

    def _load_if_due(self, run_id: str) -> Stored | None:
        return self.store.load(run_id) if self.store.is_due(run_id) else None

    async def _take_up(self, stored: Stored, engine: Engine, broadcast: Broadcast) -> Run[Any]:
        def on_event(event: Event) -> None:
            if event.type != "start":
                broadcast.on_event(event)
            elif active := current_run.get():
                self.nodes[broadcast] = active.node
                if self._winding_down:
                    active.node.halt = steps.CUT_OFF

        run_id = stored.started.run_id
        if (attempts := served.fruitless_attempts(stored.entries)) >= MAX_FRUITLESS_ATTEMPTS:
            return await control.fail(
                self.writer, run_id, f"its process ended {attempts} times in a row at the same step."
            )
        try:
            return await engine.resume_stored(
                stored, AdvanceOptions(on_event=on_event, unless_ended=True, shared_cap=self.cap)
            )
        except (Conflict, StoreError):
            raise
        except Exception as error:
            log.exception("Run %s cannot go on", run_id)
            # The message of an error in the user's code may hold anything, and callers read this.
            is_ours = isinstance(error, GoppiError)
            return await control.fail(
                self.writer, run_id, str(error) if is_ours else f"its code raised {type(error).__name__}."
            )
        finally:
            self.nodes.pop(broadcast, None)


def _by_name(agents: list[Agent[Any]]) -> dict[str, Agent[Any]]:
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise SetupError("A service needs a list of one or more agents.")
    named: dict[str, Agent[Any]] = {}
    for agent in agents:
        if named.setdefault(agent.name, agent) is not agent:
            raise SetupError(f"Two agents are called {agent.name!r}; give each its own name=.")
        if not agent.name.strip(".") or "/" in agent.name:
            raise SetupError(f"The name {agent.name!r} cannot be part of a URL's path; give the agent another.")
    return named
