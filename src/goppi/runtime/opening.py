"""How a run comes to be held and ready for the loop: started, continued, forked or resumed."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from goppi.claude.failures import Retries
from goppi.claude.prices import Pricer, Rates
from goppi.claude.request import Template
from goppi.claude.transport import Transport
from goppi.core import effects, events
from goppi.core.entries import (
    Answered,
    Asked,
    Base,
    Cancelled,
    Ended,
    Entry,
    Replied,
    Resumed,
    Spawned,
    Started,
    decode_setup,
)
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Json, digest, text_block
from goppi.runtime import loop, renewal, reopening
from goppi.runtime.definition import Definition
from goppi.runtime.groups import Group
from goppi.runtime.hooks import HookChain
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.purse import Allowance
from goppi.runtime.scope import OnEvent, Scope, tell
from goppi.runtime.threads import call_user, in_thread
from goppi.runtime.tree import Node
from goppi.runtime.writer import Writer
from goppi.store import trees
from goppi.store.base import Stored
from goppi.tools.tool import Tool


@dataclass(frozen=True, slots=True)
class Task:
    """What a new run is to do."""

    prompt: list[Json]
    run_id: str | None = None
    after: str | None = None
    context: str | None = None
    owner: str | None = None
    past_effects: Iterable[str] = ()
    tree_effects: Iterable[str] = ()


@dataclass(frozen=True, slots=True)
class Occasion:
    """What comes with one advance of a run, and is not stored."""

    deps: Any = None
    on_event: OnEvent | None = None
    limits: Json = field(default_factory=dict)  # Changes.
    parent: Node | None = None
    spawned: Spawned | None = None
    only_store: bool = False  # Leave a new run for whoever resumes it.
    unless_ended: bool = False  # Leave a run that has failed or been stopped, other than by an interruption, as it is.
    allowance: Allowance | None = None


def new_id(prefix: str = "run") -> str:
    return f"{prefix}_{os.urandom(8).hex()}"


@dataclass(frozen=True)
class Engine:
    """An agent, as the runtime needs it."""

    name: str
    definition: Definition
    limits: Limits
    hooks: HookChain
    retries: Retries
    rates: Rates | None
    make_deps: Callable[[str | None], Any] | None
    source: str | None
    writer: Writer
    transport: Transport

    async def start(self, task: Task, occasion: Occasion, *, same_context: bool = False) -> Run[Any]:
        """A run with the task's id that exists is resumed or returned."""
        if task.run_id is not None and (stored := await self._existing(task.run_id)):
            started, (prompt, context) = stored.started, self.transport.redact([task.prompt, task.context])
            base = started.base.run_id if started.base else None
            if digest(started.prompt) != digest(prompt) or base != task.after:
                raise Conflict(
                    f"Run {task.run_id} exists with another prompt; use a new run_id, or resume it by its id."
                )
            if same_context and started.context != context:
                raise Conflict(
                    f"Run {task.run_id} has this prompt but another context=, and its agent has effects that must not "
                    "repeat. Pass the same context (take the time from a workflow's step), or use a new id."
                )
            return await self.take_up(stored, occasion)
        return await self.start_new(task, occasion)

    async def start_new(self, task: Task, occasion: Occasion) -> Run[Any]:
        """Raises `Conflict` if the task's id is taken."""
        prompt, context = self.transport.redact([task.prompt, task.context])
        task = replace(task, prompt=prompt, context=context)
        if task.after is None:
            return await self._begin(State(), None, task, occasion)
        stored = await in_thread(self._load_conversation, task.after)
        state = await in_thread(stored.fold, stored.entries)
        if stored.held or state.status == "waiting":
            remedy = "wait for it" if stored.held else "decide its calls and resume it"
            raise Conflict(f"Run {task.after} has not ended; {remedy}, or cancel it, before you continue from it.")
        for message in stored.inbox.values():  # So that a denial or a settlement reaches the model.
            state.apply(message)
        await in_thread(trees.catch_up, self.writer.store, state)
        task = replace(task, owner=task.owner or state.started.owner)
        return await self._begin(state, Base(stored.started.run_id, len(stored.entries)), task, occasion)

    async def start_in(self, group: Group, task: Task, occasion: Occasion) -> Run[Any]:
        """An agent that only reads runs again if anything about it has changed. One with effects never does."""
        definition, matched = self.definition, task.run_id is None
        if matched:
            changeable = [definition.template.digest, task.context] if definition.only_reads else None
            run_id = group.keys.next_id(self.name, task.prompt, task.after, task.owner, changeable)
            task = replace(task, run_id=run_id)
        return await self.start(task, self._within(group, occasion), same_context=matched)

    def _within(self, group: Group, occasion: Occasion) -> Occasion:
        """Like the group itself, its runs go on under today's limits."""
        return replace(occasion, parent=group.node, limits=self.limits.to_dict() | group.limits_for_each)

    async def start_below(self, parent: Scope, spawned: Spawned) -> Run[Any]:
        assert spawned.input
        state = parent.state
        task = Task(
            [text_block(spawned.input["task"])],
            spawned.child,
            owner=state.started.owner,
            past_effects=sorted(state.forked_effects),
            tree_effects=() if self.definition.only_reads else sorted(state.repeats.effects),
        )
        deps = None if self.make_deps else parent.deps
        return await self.start(task, Occasion(deps, parent=parent.node, spawned=spawned))

    async def fork(
        self, run_id: str, turn: int, prompt: list[Json], occasion: Occasion, group: Group | None = None
    ) -> Run[Any]:
        stored = await in_thread(self._load_conversation, run_id)
        length, fork_id = _length_through(stored, turn, run_id), None
        if group:
            changeable = self.definition.template.digest if self.definition.only_reads else None
            fork_id = group.keys.next_id("fork", self.name, run_id, turn, prompt, changeable)
            occasion = self._within(group, occasion)
            if earlier := await self._existing(fork_id):
                return await self.take_up(earlier, occasion)
        source = await in_thread(stored.state)
        await in_thread(trees.catch_up, self.writer.store, source)
        if source.started.needs_deps and occasion.deps is None and not self.make_deps:
            raise SetupError(f"Run {run_id} was begun with deps; pass deps= to fork it.")
        state = await in_thread(stored.fold, stored.entries[:length])
        past = sorted(source.repeats.effects)
        task = Task(self.transport.redact(prompt), fork_id, owner=source.started.owner, past_effects=past)
        return await self._begin(state, Base(run_id, length, fork=True), task, occasion)

    async def resume(self, run_id: str, occasion: Occasion) -> Run[Any]:
        return await self.take_up(await in_thread(self.writer.store.load, run_id), occasion)

    async def take_up(self, stored: Stored, occasion: Occasion) -> Run[Any]:
        started, last = stored.started, stored.entries[-1]
        if started.kind != "agent":
            raise Conflict(f"{started.run_id} is a {started.kind}; continue it by running it again with that id.")
        if started.agent != self.name:
            raise Conflict(f"Run {started.run_id} belongs to the agent {started.agent!r}, not to {self.name!r}.")
        # A subagent that was itself cancelled stays so: its parent is told.
        called_off = occasion.spawned and any(isinstance(e, Cancelled) and not e.child for e in stored.entries)
        is_final = isinstance(last, Ended) and (last.status == "done" or (called_off and last.reason == "cancelled"))
        if is_final or occasion.only_store:  # Any number may read it at once.
            return await self._as_it_is(started.run_id, occasion)
        if occasion.spawned and isinstance(last, Ended) and last.status == "waiting":
            occasion = replace(occasion, unless_ended=True)  # It may be cancelled before we hold it.
        if occasion.spawned or not started.parent:
            return await self._continue(started.run_id, occasion)
        async with reopening.above(self.writer, started, occasion.parent) as parent:
            return await self._continue(started.run_id, replace(occasion, parent=parent))

    async def _as_it_is(self, run_id: str, occasion: Occasion) -> Run[Any]:
        output = self.definition.output
        run = await in_thread(trees.load_run, self.writer.store, run_id, output.parse if output else None)
        tell(occasion.on_event, events.End(run))
        return run

    async def _continue(self, run_id: str, occasion: Occasion) -> Run[Any]:
        async with open_journal(self.writer, run_id) as journal:
            await journal.claim()
            state, template = journal.state, self.definition.template
            if state.status == "done" or (occasion.unless_ended and not state.can_be_cancelled):
                return await self._as_it_is(run_id, occasion)
            if state.setup != template.digest:
                template = Template(decode_setup(await in_thread(self.writer.store.blob, state.setup)))
            tools = self._tools_for(template, state)
            deps = await self._deps(occasion.deps, state.started.owner)
            if state.started.needs_deps and deps is None:
                raise SetupError(f"Run {run_id} was begun with deps, which are never stored; pass deps= again.")
            loop.account_for_crash(journal)
            if not state.cancelled:  # Else a cancel arrived just as the last holder let go, and still counts.
                journal.record(Resumed(time.time(), occasion.limits))
            return await self._advance(journal, template, tools, deps, occasion)

    async def _existing(self, run_id: str) -> Stored | None:
        try:
            return await in_thread(self.writer.store.load, run_id)
        except NotFound:
            return None

    def _load_conversation(self, run_id: str) -> Stored:
        stored = self.writer.store.load(run_id)
        if stored.started.kind != "agent":
            raise SetupError(f"{run_id} is a {stored.started.kind}, which has no conversation; give one of its runs.")
        return stored

    async def _begin(self, state: State, base: Base | None, task: Task, occasion: Occasion) -> Run[Any]:
        template = self.definition.template
        deps, now = await self._deps(occasion.deps, task.owner), time.time()
        async with open_journal(self.writer, task.run_id or new_id()) as journal:
            journal.state = state
            journal.attach(template.digest, template.encoded)
            journal.record(
                Started(
                    now,
                    journal.run_id,
                    self.name,
                    template.setup.model,
                    template.digest,
                    self.limits.to_dict() | occasion.limits,
                    task.prompt,
                    task.context,
                    base,
                    drops_thinking=base is not None and state.setup != template.digest,
                    past_effects=list(task.past_effects),
                    needs_deps=deps is not None,
                    owner=task.owner,
                    source=self.source,
                    parent=occasion.parent.journal.run_id if occasion.parent else None,
                    tree_effects=list(task.tree_effects),
                )
            )
            for call in state.open_calls():  # Every call needs a result, or no request is valid again.
                answer = effects.abandoned(call)
                journal.record(Answered(now, call.id, answer.outcome, answer.content, call.effect))
            if occasion.only_store:
                await journal.commit(durable=True, release=True)
                return state.snapshot()
            return await self._advance(journal, template, self.definition.tools, deps, occasion)

    async def _deps(self, given: Any, owner: str | None) -> Any:
        return await call_user(self.make_deps, owner) if given is None and self.make_deps else given

    def _tools_for(self, template: Template, state: State) -> dict[str, Tool[..., Any]]:
        """A run keeps the tools that it began with. One that has changed since is as good as gone."""
        if template is self.definition.template:
            return self.definition.tools
        schemas, today = template.setup.schemas, self.definition.tools
        tools = {name: tool for name, tool in today.items() if schemas.get(name) == tool.schema_digest}
        for call in state.open_calls():
            if call.name in schemas and call.name not in tools and not effects.decided(call):
                change = "has another schema now" if call.name in today else "is gone"
                raise SetupError(
                    f"Run {state.started.run_id} has a pending call of {call.name}, which {change}, so nothing was "
                    "run. Restore the tool, or deny the call, or cancel the run and continue with after=."
                )
        return tools

    async def _advance(
        self, journal: Journal, template: Template, tools: dict[str, Tool[..., Any]], deps: Any, occasion: Occasion
    ) -> Run[Any]:
        setup, definition = template.setup, self.definition
        pricer = Pricer(setup.model, self.rates if setup.model == definition.template.setup.model else None)
        long_waits = False
        if setup.markers and (definition.may_wait or (tools and not template.can_renew)):
            long_waits = await renewal.expects_long_waits(
                journal.store, self.name, pricer, can_renew=template.can_renew
            )
        node = Node(journal, occasion.parent, occasion.allowance)
        await node.open(occasion.spawned)
        scope = Scope(
            journal, journal.state, template, self.transport, pricer, node, self.retries,
            tools, definition.output if setup.typed else None, self.hooks, deps, occasion.on_event, long_waits,
        )  # fmt: skip
        try:
            return await loop.advance(scope)
        finally:
            await node.close()


def _length_through(stored: Stored, turn: int, run_id: str) -> int:
    """How many entries there are before the request that followed `turn`."""
    entries: list[Entry] = stored.entries
    replies = [position for position, entry in enumerate(entries) if isinstance(entry, Replied)]
    if type(turn) is not int or not 0 <= turn <= len(replies):
        raise SetupError(f"Run {run_id} has {len(replies)} turns; fork after one from 0 to {len(replies)}.")
    start = replies[turn - 1] if turn else 0
    return next((p for p in range(start, len(entries)) if isinstance(entries[p], Asked)), len(entries))
