"""How a run comes to be held and ready for the loop: started, continued, forked or resumed."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from goppi.claude.failures import Retries
from goppi.claude.prices import Pricer, Rates
from goppi.claude.request import Template
from goppi.claude.transport import Transport
from goppi.core import effects, events
from goppi.core.entries import Answered, Asked, Base, Ended, Entry, Replied, Resumed, Started, decode_setup
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Json, digest
from goppi.runtime import loop
from goppi.runtime.hooks import HookChain
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.purse import Purse
from goppi.runtime.scope import OnEvent, Scope, tell
from goppi.runtime.threads import call_user, in_thread
from goppi.runtime.writer import Writer
from goppi.store.base import Stored
from goppi.tools.output import OutputType
from goppi.tools.tool import Tool

MAX_ID_LENGTH = 200


@dataclass(frozen=True)
class Engine:
    """An agent, as the runtime needs it."""

    name: str
    template: Template
    tools: dict[str, Tool[..., Any]]
    output: OutputType | None
    limits: Limits
    hooks: HookChain
    retries: Retries
    rates: Rates | None
    make_deps: Callable[[str | None], Any] | None
    source: str | None
    writer: Writer
    transport: Transport

    async def start(
        self,
        prompt: list[Json],
        *,
        run_id: str | None,
        after: str | None,
        context: str | None,
        deps: Any,
        owner: str | None,
        on_event: OnEvent | None,
    ) -> Run[Any]:
        prompt, context = self.transport.redact([prompt, context])
        if run_id is not None and (stored := await self._existing(run_id)):
            started = stored.entries[0]
            assert isinstance(started, Started)
            base = started.base.run_id if started.base else None
            if digest(started.prompt) != digest(prompt) or base != after:
                raise Conflict(f"Run {run_id} exists with another prompt; use a new run_id, or resume it by its id.")
            return await self._take_up(stored, run_id, None, deps, on_event)
        state, base_run = State(), None
        if after is not None:
            stored = await in_thread(self.writer.store.load, after)
            state = await in_thread(State, stored.inherited + stored.entries)
            if stored.held or state.status == "waiting":
                remedy = "wait for it" if stored.held else "decide its calls and resume it"
                raise Conflict(f"Run {after} has not ended; {remedy}, or cancel it, before you continue from it.")
            base_run, owner = Base(after, len(stored.entries)), owner or state.started.owner
            for message in stored.inbox.values():  # So that a denial or a settlement reaches the model.
                state.apply(message)
        return await self._begin(state, base_run, prompt, run_id, context, deps, owner, on_event)

    async def fork(
        self, run_id: str, turn: int, prompt: list[Json], *, deps: Any, on_event: OnEvent | None
    ) -> Run[Any]:
        stored = await in_thread(self.writer.store.load, run_id)
        length = _length_through(stored, turn, run_id)
        source = await in_thread(stored.state)
        if source.started.needs_deps and deps is None and not self.make_deps:
            raise SetupError(f"Run {run_id} was begun with deps; pass deps= to fork it.")
        state = await in_thread(State, stored.inherited + stored.entries[:length])
        base, past = Base(run_id, length, fork=True), sorted(source.repeats.effects)
        prompt = self.transport.redact(prompt)
        return await self._begin(state, base, prompt, None, None, deps, source.started.owner, on_event, past)

    async def resume(self, run_id: str, *, limits: Limits | None, deps: Any, on_event: OnEvent | None) -> Run[Any]:
        return await self._take_up(await in_thread(self.writer.store.load, run_id), run_id, limits, deps, on_event)

    async def _take_up(
        self, stored: Stored, run_id: str, limits: Limits | None, deps: Any, on_event: OnEvent | None
    ) -> Run[Any]:
        async with open_journal(self.writer, run_id) as journal:
            last = stored.entries[-1]
            if isinstance(last, Ended) and last.status == "done":  # It is final, so any number may read it at once.
                state = await in_thread(stored.state)
            else:
                await journal.claim()
                state = journal.state
            if state.started.agent != self.name:
                raise Conflict(f"Run {run_id} belongs to the agent {state.started.agent!r}, not to {self.name!r}.")
            if state.status == "done":
                run = state.snapshot(self.output.parse if self.output else None)
                tell(on_event, events.End(run))
                return run
            template = self.template
            if state.setup != template.digest:
                template = Template(decode_setup(await in_thread(self.writer.store.blob, state.setup)))
            tools = self._tools_for(template, state)
            deps = await self._deps(deps, state.started.owner)
            if state.started.needs_deps and deps is None:
                raise SetupError(f"Run {run_id} was begun with deps, which are never stored; pass deps= again.")
            loop.account_for_crash(journal)
            if not state.cancelled:  # Else a cancel arrived just as the last holder let go, and still counts.
                journal.record(Resumed(time.time(), limits.given if limits else {}))
            return await self._advance(journal, template, tools, deps, on_event)

    async def _existing(self, run_id: str) -> Stored | None:
        if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID_LENGTH and run_id.isprintable()):
            raise SetupError(f"run_id={run_id!r:.80}: give 1 to {MAX_ID_LENGTH} printable characters")
        try:
            return await in_thread(self.writer.store.load, run_id)
        except NotFound:
            return None

    async def _begin(
        self,
        state: State,
        base: Base | None,
        prompt: list[Json],
        run_id: str | None,
        context: str | None,
        deps: Any,
        owner: str | None,
        on_event: OnEvent | None,
        past_effects: list[str] | None = None,
    ) -> Run[Any]:
        template, now = self.template, time.time()
        deps = await self._deps(deps, owner)
        async with open_journal(self.writer, run_id or f"run_{os.urandom(8).hex()}") as journal:
            journal.state = state
            journal.attach(template)
            journal.record(
                Started(
                    now,
                    journal.run_id,
                    self.name,
                    template.setup.model,
                    template.digest,
                    self.limits.to_dict(),
                    prompt,
                    context,
                    base,
                    drops_thinking=base is not None and state.setup != template.digest,
                    past_effects=past_effects or [],
                    needs_deps=deps is not None,
                    owner=owner,
                    source=self.source,
                )
            )
            for call in state.open_calls():  # Every call needs a result, or no request is valid again.
                answer = effects.abandoned(call)
                journal.record(Answered(now, call.id, answer.outcome, answer.content, call.effect))
            return await self._advance(journal, template, self.tools, deps, on_event)

    async def _deps(self, given: Any, owner: str | None) -> Any:
        return await call_user(self.make_deps, owner) if given is None and self.make_deps else given

    def _tools_for(self, template: Template, state: State) -> dict[str, Tool[..., Any]]:
        """A run keeps the tools that it began with. One that has changed since is as good as gone."""
        if template is self.template:
            return self.tools
        schemas = template.setup.schemas
        tools = {name: tool for name, tool in self.tools.items() if schemas.get(name) == tool.schema_digest}
        for call in state.open_calls():
            if call.name in schemas and call.name not in tools and not effects.decided(call):
                change = "has another schema now" if call.name in self.tools else "is gone"
                raise SetupError(
                    f"Run {state.started.run_id} has a pending call of {call.name}, which {change}, so nothing was "
                    "run. Restore the tool, or deny the call, or cancel the run and continue with after=."
                )
        return tools

    async def _advance(
        self,
        journal: Journal,
        template: Template,
        tools: dict[str, Tool[..., Any]],
        deps: Any,
        on_event: OnEvent | None,
    ) -> Run[Any]:
        state, model = journal.state, template.setup.model
        pricer = Pricer(model, self.rates if model == self.template.setup.model else None)
        purse = Purse(state.limits.usd, state.cost + state.held)
        output = self.output if template.setup.typed else None
        return await loop.advance(
            Scope(
                journal, state, template, self.transport, pricer, purse, self.retries,
                tools, output, self.hooks, deps, on_event,
            )
        )  # fmt: skip


def _length_through(stored: Stored, turn: int, run_id: str) -> int:
    """How many entries there are before the request that followed `turn`."""
    entries: list[Entry] = stored.entries
    replies = [position for position, entry in enumerate(entries) if isinstance(entry, Replied)]
    if type(turn) is not int or not 0 <= turn <= len(replies):
        raise SetupError(f"Run {run_id} has {len(replies)} turns; fork after one from 0 to {len(replies)}.")
    start = replies[turn - 1] if turn else 0
    return next((p for p in range(start, len(entries)) if isinstance(entries[p], Asked)), len(entries))
