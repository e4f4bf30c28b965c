"""The runner advances stored runs in the background. The service and the cluster's workers both use it."""

import asyncio
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from goppi.agent import Agent, config_of
from goppi.core import steps
from goppi.core.entries import CallFinished, Ended, Entry, Replied, Resumed, Started
from goppi.core.errors import Conflict, GoppiError, NotFound, SetupError, StoreError
from goppi.core.events import Event
from goppi.core.run import Run
from goppi.core.state import INTERRUPTED
from goppi.core.values import digest
from goppi.runtime import control
from goppi.runtime.active_run import current_run
from goppi.runtime.engine import AdvanceOptions, Engine
from goppi.runtime.threads import in_thread
from goppi.runtime.tree import TreeNode
from goppi.runtime.writer import Writer
from goppi.service.daily_cap import DailyCap
from goppi.service.feed import Feed, Progress
from goppi.service.limits import MAX_ACTIVE_BYTES, SMALL_BYTES, ByteLimit, check_count
from goppi.service.webhooks import Webhook, WebhookSender
from goppi.store.base import Append, Store, Stored

log = logging.getLogger("goppi")
MAX_ATTEMPTS_PER_STEP = 8  # Without a limit, a run that kills its process would be resumed for ever.
_MAX_HISTORY_BYTES = 32 * 2**20  # The API takes no larger request, so the rest of a longer history has been compacted.
_SERVICE_RUN_ID = re.compile(r"srv_[0-9a-f]{24}")


def new_run_id(owner: str, idempotency_key: str | None) -> str:
    """The same owner and key always give the same id. Ids are unique in the store, so a repeat makes no second run."""
    if idempotency_key is None:
        return f"srv_{os.urandom(12).hex()}"
    return f"srv_{digest([owner, idempotency_key])[:24]}"


def is_service_run(run_id: str) -> bool:
    """Whether a service accepted this run, and so must advance it whenever it is due."""
    return bool(_SERVICE_RUN_ID.fullmatch(run_id))


class Runner:
    def __init__(
        self,
        agents: Iterable[Agent[Any]],
        *,
        daily_usd: float | None = None,
        webhook: Webhook | None = None,
        max_active_bytes: int = MAX_ACTIVE_BYTES,
    ) -> None:
        self._max_active_bytes = check_count("max_active_bytes", max_active_bytes)
        self.agents = _by_name(list(agents))
        self.store = _common_store(self.agents.values())
        self.feed = Feed(self.store)
        self.writer = _PublishingWriter(self.store, self.feed, has_webhook=webhook is not None)
        self.cap = None if daily_usd is None else DailyCap(self.store, daily_usd)
        self.engines: dict[str, Engine] = {}
        self.webhook_sender: WebhookSender | None = None
        self.endings: Counter[tuple[str, str]] = Counter()  # How many runs have ended here, by agent and status.
        self.active: dict[Progress, TreeNode] = {}  # The runs that are being advanced.
        self._webhook = webhook
        self._cap_task: asyncio.Task[None] | None = None
        self._is_halting = False

    async def open(self) -> None:
        """Open the agents now, so that a missing key or a broken toolset shows before any caller's run."""
        self._is_halting = False
        self.memory = ByteLimit(self._max_active_bytes)  # It counts the journals of the runs that are being advanced.
        self.feed.wake_all()  # A wake-up that was timed on an earlier event loop would never come.
        for name, agent in self.agents.items():
            engine, _ = await config_of(agent).engine()
            self.engines[name] = replace(engine, writer=self.writer)
        if self.cap:
            await self.cap.refresh()
            self._cap_task = asyncio.create_task(self.cap.keep_fresh())
        if self._webhook:
            self.webhook_sender = WebhookSender(self._webhook, self.store, self.agents)

    async def close(self) -> None:
        if self._cap_task:
            self._cap_task.cancel()
        if self.webhook_sender:
            await self.webhook_sender.close()

    async def due_runs(self) -> dict[str, str]:
        """The agent of each due run, by the run's id. This lists only the service's runs of these agents."""
        due = await in_thread(self.store.due_runs)
        return {run_id: agent for run_id, agent in due if agent in self.agents and is_service_run(run_id)}

    def can_advance(self, started: Started) -> bool:
        """A run that another program started must be of the same agent, and need no deps that only it has."""
        engine = self.engines.get(started.agent)
        if not engine or started.parent or started.kind != "agent":
            return False
        if is_service_run(started.run_id):
            return True
        has_deps = not started.needs_deps or engine.make_deps is not None
        return has_deps and started.source in (None, engine.source)

    async def advance(self, run_id: str, agent: str) -> Run[Any] | None:
        """Advance a run until it ends or waits. Returns None if it is not due.

        A large run stays in the store until there is room for it in memory.
        Raises `Conflict` if another holder is to advance it, and `StoreError`.
        """
        size = await in_thread(self.store.size, run_id, _MAX_HISTORY_BYTES)
        async with self.memory.using(size):
            if self._is_halting and size > SMALL_BYTES:  # Otherwise each run that waits for room is loaded in vain.
                raise Conflict(f"Run {run_id} is left for the next process.")
            with suppress(NotFound):  # The run has been pruned.
                if stored := await in_thread(self._load_if_due, run_id):
                    with self.feed.advancing(run_id) as progress:
                        run = await self._resume(stored, self.engines[agent], progress)
                    if progress.length:  # If nothing was committed here, another process ended the run first.
                        self.report(run)
                    return run
        return None

    def halt_runs(self) -> None:
        """Make every run end as interrupted at its next step. So no write is cut off, and no reply is billed twice."""
        self._is_halting = True
        for node in self.active.values():
            node.halt = node.halt or steps.CUT_OFF

    def report(self, run: Run[Any]) -> None:
        """Tell the metrics, the daily cap and the webhook of a run that this process has just released."""
        if run.reason == INTERRUPTED.reason:
            return
        self.endings[run.agent, run.status] += 1
        if self.cap and run.reason == self.cap.finish.reason:
            self.cap.has_stopped_a_run = True
        if self.webhook_sender:
            self.webhook_sender.wake()

    def _load_if_due(self, run_id: str) -> Stored | None:
        return self.store.load(run_id) if self.store.is_due(run_id) else None

    async def _resume(self, stored: Stored, engine: Engine, progress: Progress) -> Run[Any]:
        run_id = stored.started.run_id

        def on_event(event: Event) -> None:
            if event.type == "text" or event.type == "thinking":
                self.feed.publish(run_id, progress.add_text(event))
            elif event.type == "start" and (run := current_run.get()):
                self.active[progress] = run.node
                if self._is_halting:
                    run.node.halt = steps.CUT_OFF

        attempts = _attempts_at_this_step(stored.entries)
        if attempts >= MAX_ATTEMPTS_PER_STEP:
            detail = f"its process ended {attempts} times in a row at the same step."
            return await control.fail(self.writer, run_id, detail)
        options = AdvanceOptions(on_event=on_event, unless_ended=True, shared_cap=self.cap)
        try:
            return await engine.resume_stored(stored, options)
        except Conflict, StoreError:
            raise
        except Exception as error:
            log.exception("Run %s cannot go on", run_id)
            # Callers can read the detail, and the message of an error in the user's code may contain a secret.
            detail = str(error) if isinstance(error, GoppiError) else f"its code raised {type(error).__name__}."
            return await control.fail(self.writer, run_id, detail)
        finally:
            self.active.pop(progress, None)


class _PublishingWriter(Writer):
    """Puts endings in the webhook's outbox, and publishes each commit to the feed."""

    def __init__(self, store: Store, feed: Feed, *, has_webhook: bool) -> None:
        super().__init__(store)
        self._feed = feed
        self._has_webhook = has_webhook

    async def write(self, append: Append) -> bool:
        if self._has_webhook and append.releases and append.totals:
            append.announces = append.totals.status != "running" and append.totals.reason != INTERRUPTED.reason
        has_cancel = await super().write(append)
        # Readers learn of an entry only once it is stored, so no crash can take back what they were told.
        self._feed.publish_commit(append)
        return has_cancel


def _attempts_at_this_step(entries: list[Entry]) -> int:
    """How many times the run has been resumed since it last made progress."""
    attempts = 0
    for entry in reversed(entries):
        if isinstance(entry, Replied | CallFinished | Ended):
            break
        if isinstance(entry, Resumed):
            attempts += 1
    return attempts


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


def _common_store(agents: Iterable[Agent[Any]]) -> Store:
    stores = [config_of(agent).writer().store for agent in agents]
    if len({store.location for store in stores}) > 1:
        raise SetupError("The agents have different stores, and a service has one; give them all the same.")
    return stores[-1]
