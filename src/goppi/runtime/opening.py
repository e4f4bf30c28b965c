"""How a run comes to be held and ready for the loop: started, continued, forked or resumed."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from goppi.claude.errors import Retries
from goppi.claude.prices import Pricer, Rates
from goppi.claude.request import Template
from goppi.claude.transports.base import Transport
from goppi.core import events
from goppi.core.effects import decided
from goppi.core.entries import (
    Asked,
    Base,
    Cancelled,
    Ended,
    Entry,
    Replied,
    Resumed,
    SetupChanged,
    Spawned,
    Started,
    decode_setup,
)
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run
from goppi.core.state import DENIED, State
from goppi.core.steps import Finish, out_of_time
from goppi.core.values import Json, describe, digest, text_block
from goppi.runtime import continuing, loop, renewal, reopening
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

log = logging.getLogger("goppi")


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
    tree_unknown: dict[str, str | None] = field(default_factory=dict)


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
    is_last: bool = False  # No message is expected to continue the run.


@dataclass(frozen=True, slots=True)
class Screening:
    """What the `before_run` hooks made of a prompt before it was stored."""

    is_done: bool = False
    denial: Finish | None = None


_NOT_SCREENED = Screening()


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
    changes_model: bool = False  # Whether a run that began with another model goes on with this one.

    async def start(self, task: Task, occasion: Occasion, *, same_context: bool = False) -> Run[Any]:
        """A run with the task's id that exists is resumed or returned."""
        if task.run_id is None or not (stored := await self._existing(task.run_id)):
            return await self.start_new(task, occasion)
        started, task = stored.started, self._redacted(task)
        _check_owner(started, task)
        given = _prompted(stored)
        base = started.base.run_id if started.base else None
        if base != task.after or (given and digest(given.prompt) != digest(task.prompt)):
            raise Conflict(f"Run {task.run_id} exists with another prompt; use a new run_id, or resume it by its id.")
        if same_context and given and given.context != task.context:
            raise Conflict(
                f"Run {task.run_id} has this prompt but another context=, and its agent has effects that must not "
                "repeat. Pass the same context (take the time from a workflow's step), or use a new id."
            )
        return await self.take_up(stored, occasion, task)

    async def start_new(self, task: Task, occasion: Occasion) -> Run[Any]:
        """Raises `Conflict` if the task's id is taken."""
        task = self._redacted(task)
        if task.after is None:
            return await self._begin(State(), None, task, await self._deps(occasion.deps, task.owner), occasion)
        stored = await in_thread(self._load_conversation, task.after)
        _check_owner(stored.started, task)
        task = replace(task, owner=task.owner or stored.started.owner)
        deps = await self._deps(occasion.deps, task.owner)  # First, since closing a run cannot be undone.
        stored = await continuing.closed(self.writer, stored)
        state = await in_thread(stored.fold, stored.entries)
        return await self._begin(
            state, Base(run_id=stored.started.run_id, length=len(stored.entries)), task, deps, occasion
        )

    def _redacted(self, task: Task) -> Task:
        prompt, context = self.transport.redact([task.prompt, task.context])
        return replace(task, prompt=prompt, context=context)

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
            tree_unknown={} if self.definition.only_reads else state.repeats.unknown.copy(),
        )
        deps = None if self.make_deps else parent.deps
        return await self.start(task, Occasion(deps, parent=parent.node, spawned=spawned, is_last=True))

    async def fork(
        self,
        run_id: str,
        turn: int,
        prompt: list[Json],
        occasion: Occasion,
        group: Group | None = None,
        owner: str | None = None,
    ) -> Run[Any]:
        stored = await in_thread(self._load_conversation, run_id)
        _check_owner(stored.started, Task(prompt, owner=owner))
        length, fork_id = _length_through(stored, turn, run_id), None
        if group:
            changeable = self.definition.template.digest if self.definition.only_reads else None
            fork_id = group.keys.next_id("fork", self.name, run_id, turn, prompt, changeable)
            occasion = self._within(group, occasion)
            if earlier := await self._existing(fork_id):
                return await self.take_up(earlier, occasion, self._redacted(Task(prompt)))
        source = await in_thread(stored.state)
        await in_thread(trees.catch_up, self.writer.store, source)
        if source.started.withheld and not prompt:
            raise SetupError(f"A hook denied the prompt of run {run_id}, so it was not stored; give the fork a prompt.")
        if source.started.needs_deps and occasion.deps is None and not self.make_deps:
            raise SetupError(f"Run {run_id} was begun with deps; pass deps= to fork it.")
        state = await in_thread(stored.fold, stored.entries[:length])
        past = sorted(source.repeats.effects)
        task = self._redacted(Task(prompt, fork_id, owner=source.started.owner or owner, past_effects=past))
        deps = await self._deps(occasion.deps, task.owner)
        return await self._begin(state, Base(run_id=run_id, length=length, fork=True), task, deps, occasion)

    async def resume(self, run_id: str, occasion: Occasion) -> Run[Any]:
        return await self.take_up(await in_thread(self.writer.store.load, run_id), occasion)

    async def take_up(self, stored: Stored, occasion: Occasion, task: Task | None = None) -> Run[Any]:
        """`task` is given when the run is asked for again, and not resumed by its id."""
        started = stored.started
        if started.kind != "agent":
            raise Conflict(f"{started.run_id} is a {started.kind}; continue it by running it again with that id.")
        if started.agent != self.name:
            raise Conflict(f"Run {started.run_id} belongs to the agent {started.agent!r}, not to {self.name!r}.")
        if await continuing.was_left_open(self.writer.store, stored):
            stored = await continuing.closed(self.writer, stored)
        last = stored.entries[-1]
        # A subagent that was itself cancelled stays so: its parent is told.
        called_off = occasion.spawned and any(isinstance(e, Cancelled) and not e.child for e in stored.entries)
        is_final = isinstance(last, Ended) and (
            last.status == "done" or (task and last.continued) or (called_off and last.reason == "cancelled")
        )
        is_given_again = task and not _prompted(stored)
        if is_final or (occasion.only_store and not is_given_again):  # Any number may read it at once.
            return await self._as_it_is(started.run_id, occasion)
        if occasion.spawned and isinstance(last, Ended) and last.status == "waiting":
            occasion = replace(occasion, unless_ended=True)  # It may be cancelled before we hold it.
        if occasion.spawned or not started.parent:
            return await self._continue(started.run_id, occasion, task)
        async with reopening.above(self.writer, started, occasion.parent) as parent:
            return await self._continue(started.run_id, replace(occasion, parent=parent), task)

    async def _as_it_is(self, run_id: str, occasion: Occasion) -> Run[Any]:
        output = self.definition.output
        run = await in_thread(trees.load_run, self.writer.store, run_id, output.parse if output else None)
        tell(occasion.on_event, events.End(run))
        return run

    async def _continue(self, run_id: str, occasion: Occasion, task: Task | None) -> Run[Any]:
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
            resumed, screening = Resumed(at=time.time(), limits=occasion.limits), _NOT_SCREENED
            if state.started.withheld and task and not (state.ended and state.ended.continued):
                screening = await self._screen(state.started, task.prompt, deps, occasion)
                if not screening.denial:
                    resumed = msgspec.structs.replace(resumed, prompt=task.prompt, context=task.context)
            if not screening.denial:
                loop.reopen(journal, resumed)
            if occasion.only_store:
                await journal.commit(durable=True, release=True)
                return state.snapshot()
            if self._moves_to_its_model(state):
                template, tools = self.definition.template, self.definition.tools
                model = template.setup.model
                journal.attach(template.digest, template.encoded)
                journal.record(
                    SetupChanged(at=time.time(), setup=template.digest, why=f"it goes on with {model}", model=model)
                )
            return await self._advance(journal, template, tools, deps, occasion, screening)

    def _moves_to_its_model(self, state: State) -> bool:
        model = self.definition.template.setup.model
        if model == state.model:
            return False
        if not self.changes_model:
            message = "Run %s keeps its model, %s. To go on with %s, give that to resume() as model=."
            log.warning(message, state.started.run_id, state.model, model)
        return self.changes_model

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

    async def _begin(self, state: State, base: Base | None, task: Task, deps: Any, occasion: Occasion) -> Run[Any]:
        template = self.definition.template
        started = Started(
            at=time.time(),
            run_id=task.run_id or new_id(),
            agent=self.name,
            model=template.setup.model,
            setup=template.digest,
            limits=self.limits.to_dict() | occasion.limits,
            prompt=task.prompt,
            context=task.context,
            base=base,
            drops_thinking=base is not None and state.setup != template.digest,
            past_effects=list(task.past_effects),
            needs_deps=deps is not None,
            owner=task.owner,
            source=self.source,
            parent=occasion.parent.journal.run_id if occasion.parent else None,
            tree_effects=list(task.tree_effects),
            tree_unknown=task.tree_unknown,
            drops_unsent=bool(task.prompt and state.ended and state.ended.reason == DENIED),
        )
        screening = await self._screen(started, task.prompt or state.prompt, deps, occasion)
        if screening.denial and task.prompt:
            started = msgspec.structs.replace(started, prompt=[], context=None, withheld=True)
        async with open_journal(self.writer, started.run_id) as journal:
            journal.state = state
            journal.attach(template.digest, template.encoded)
            journal.record(started)
            continuing.answer_open_calls(journal)  # A fork may begin in the middle of a turn.
            if not occasion.only_store:
                return await self._advance(journal, template, self.definition.tools, deps, occasion, screening)
            if screening.denial:
                await loop.end(journal, screening.denial)
            else:
                await journal.commit(durable=True, release=True)
            return state.snapshot()

    async def _screen(self, started: Started, prompt: list[Json], deps: Any, occasion: Occasion) -> Screening:
        """Show a prompt to the `before_run` hooks while it is in no journal yet."""
        if not self.hooks.before_run:
            return _NOT_SCREENED
        async with open_journal(self.writer, started.run_id) as draft:  # It is never committed.
            draft.state = State([started])
            scope = self._scope(draft, self.definition.template, self.definition.tools, deps, occasion)
            run = replace(draft.state.snapshot(), prompt=describe(prompt))
            try:
                async with asyncio.timeout(draft.state.limits.seconds):
                    return Screening(is_done=True, denial=await loop.screen(scope, run))
            except TimeoutError:
                return Screening(is_done=True, denial=out_of_time(draft.state))

    async def _deps(self, given: Any, owner: str | None) -> Any:
        return await call_user(self.make_deps, owner) if given is None and self.make_deps else given

    def _tools_for(self, template: Template, state: State) -> dict[str, Tool[..., Any]]:
        """A run keeps the tools that it began with. One that has changed since is as good as gone."""
        if template is self.definition.template:
            return self.definition.tools
        schemas, today = template.setup.schemas, self.definition.tools
        tools = {name: tool for name, tool in today.items() if schemas.get(name) == tool.schema_digest}
        for call in state.open_calls():
            if call.name in schemas and call.name not in tools and not decided(call):
                change = "has another schema now" if call.name in today else "is gone"
                raise SetupError(
                    f"Run {state.started.run_id} has a pending call of {call.name}, which {change}, so nothing was "
                    "run. Restore the tool, or deny the call, or cancel the run and continue with after=."
                )
        return tools

    def _scope(
        self, journal: Journal, template: Template, tools: dict[str, Tool[..., Any]], deps: Any, occasion: Occasion
    ) -> Scope:
        setup, definition = template.setup, self.definition
        rates = self.rates if setup.model == definition.template.setup.model else None
        return Scope(
            journal=journal,
            state=journal.state,
            template=template,
            transport=self.transport,
            pricer=Pricer(setup.model, rates, regional=self.transport.regional),
            node=Node(journal, occasion.parent, occasion.allowance),
            retries=self.retries,
            tools=tools,
            output=definition.output if setup.typed else None,
            hooks=self.hooks,
            deps=deps,
            on_event=occasion.on_event,
            is_last=occasion.is_last,
        )

    async def _advance(
        self,
        journal: Journal,
        template: Template,
        tools: dict[str, Tool[..., Any]],
        deps: Any,
        occasion: Occasion,
        screening: Screening,
    ) -> Run[Any]:
        scope = self._scope(journal, template, tools, deps, occasion)
        scope.is_screened = screening.is_done
        if template.setup.markers and (self.definition.may_wait or (tools and not template.can_renew)):
            scope.expects_long_waits = await renewal.expects_long_waits(
                journal.store, self.name, scope.pricer, can_renew=template.can_renew
            )
        await scope.node.open(occasion.spawned)
        try:
            return await loop.advance(scope, screening.denial)
        finally:
            await scope.node.close()


def _check_owner(started: Started, task: Task) -> None:
    """A run that has no owner is anyone's, and a caller that names no owner is the application itself."""
    if task.owner is not None and started.owner not in (None, task.owner):
        raise Conflict(f"Run {started.run_id} belongs to another owner; give each owner's runs ids of their own.")


def _prompted(stored: Stored) -> Started | Resumed | None:
    """The entry that has the run's prompt. There is none while a hook keeps denying it."""
    if not stored.started.withheld:
        return stored.started
    return next((entry for entry in stored.entries if isinstance(entry, Resumed) and entry.prompt), None)


def _length_through(stored: Stored, turn: int, run_id: str) -> int:
    """How many entries there are before the request that followed `turn`."""
    entries: list[Entry] = stored.entries
    replies = [position for position, entry in enumerate(entries) if isinstance(entry, Replied)]
    if type(turn) is not int or not 0 <= turn <= len(replies):
        raise SetupError(f"Run {run_id} has {len(replies)} turns; fork after one from 0 to {len(replies)}.")
    start = replies[turn - 1] if turn else 0
    return next((p for p in range(start, len(entries)) if isinstance(entries[p], Asked)), len(entries))
