"""How a run gets into the loop: it is started, continued from another run, forked or resumed."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from goppi.claude.prices import Pricer, Rates
from goppi.claude.request import Template
from goppi.claude.retries import Retries
from goppi.claude.transports.base import Transport
from goppi.core import events
from goppi.core.entries import Asked, Base, Cancelled, Ended, Replied, Resumed, Spawned, Started, decode_setup
from goppi.core.errors import Conflict, NotFound, SetupError
from goppi.core.limits import Limits
from goppi.core.run import Run
from goppi.core.state import DENIED, State
from goppi.core.steps import Finish, out_of_time
from goppi.core.values import Json, describe, digest, text_block
from goppi.runtime import conversations, loop
from goppi.runtime.active_run import ActiveRun, PreparedSetup
from goppi.runtime.cache import renewal
from goppi.runtime.caps import SharedCap
from goppi.runtime.definition import Definition
from goppi.runtime.groups import reopen
from goppi.runtime.groups.group import Group
from goppi.runtime.hooks import HookChain
from goppi.runtime.journal import Journal, open_journal
from goppi.runtime.listener import Listener, OnEvent, tell
from goppi.runtime.threads import call_user, in_thread
from goppi.runtime.tree import TreeNode
from goppi.runtime.writer import Writer
from goppi.store import trees
from goppi.store.base import Stored

log = logging.getLogger("goppi")


@dataclass(frozen=True, slots=True, kw_only=True)
class StartOptions:
    """What a new run is to do. All of it is stored."""

    prompt: list[Json]
    run_id: str | None = None
    after: str | None = None
    context: str | None = None
    owner: str | None = None
    # `Started` explains these three.
    past_effects: Iterable[str] = ()
    tree_effects: Iterable[str] = ()
    tree_unknown: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class AdvanceOptions:
    """What the caller gives each time that it advances a run."""

    deps: Any = None
    on_event: OnEvent | None = None
    limits: Json = field(default_factory=dict)  # Only the limits that change.
    parent: TreeNode | None = None
    spawned: Spawned | None = None  # It is set if the run is a subagent's.
    shared_cap: SharedCap | None = None
    only_store: bool = False  # Store the run, and leave it for whoever resumes it.
    unless_ended: bool = False  # Do not resume a run that has failed or stopped, unless it was only interrupted.
    is_last: bool = False  # No message is expected to continue the run.


def new_id(prefix: str = "run") -> str:
    return f"{prefix}_{os.urandom(8).hex()}"


@dataclass(frozen=True, kw_only=True)
class Engine:
    """An agent with its store and its connection open."""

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
    changes_model: bool = False  # Whether a run that started with another model goes on with this one.

    # New runs.

    async def start(self, start: StartOptions, options: AdvanceOptions, *, same_context: bool = False) -> Run[Any]:
        """If a run with this id exists, it is resumed or returned, and not started again."""
        if start.run_id is None or not (stored := await self._existing(start.run_id)):
            return await self.start_new(start, options)
        start = self._redacted(start)
        _check_owner(stored.started, start.owner)
        given = _entry_with_prompt(stored)
        base = stored.started.base.run_id if stored.started.base else None
        if base != start.after or (given and digest(given.prompt) != digest(start.prompt)):
            raise Conflict(f"Run {start.run_id} exists with another prompt; use a new run_id, or resume it by its id.")
        if same_context and given and given.context != start.context:
            raise Conflict(
                f"Run {start.run_id} has this prompt but another context=, and its agent has effects that must not "
                "repeat. Pass the same context (take the time from a workflow's step), or use a new id."
            )
        return await self.resume_stored(stored, options, start)

    async def start_new(self, start: StartOptions, options: AdvanceOptions) -> Run[Any]:
        """Raises `Conflict` if a run with this id exists."""
        start = self._redacted(start)
        if start.after is None:
            return await self._begin(State(), None, start, await self._with_deps(options, start.owner))
        stored = await in_thread(self._load_conversation, start.after)
        _check_owner(stored.started, start.owner)
        start = replace(start, owner=start.owner or stored.started.owner)
        options = await self._with_deps(options, start.owner)  # This may fail, and closing a run cannot be undone.
        stored = await conversations.close_permanently(self.writer, stored)
        state = await in_thread(stored.fold, stored.entries)
        return await self._begin(state, Base(run_id=stored.started.run_id, length=len(stored.entries)), start, options)

    async def start_in_group(self, group: Group, start: StartOptions, options: AdvanceOptions) -> Run[Any]:
        """A run with no id of its own gets one from its input, so that the group finds it when it runs again.

        An agent that only reads runs again if its setup or context has changed. An agent with effects never does.
        """
        definition = self.definition
        is_matched = start.run_id is None
        if is_matched:
            changeable = [definition.template.digest, start.context] if definition.only_reads else None
            run_id = group.keys.next_id(self.name, start.prompt, start.after, start.owner, changeable)
            start = replace(start, run_id=run_id)
        return await self.start(start, self._in_group(group, options), same_context=is_matched)

    async def start_subagent(self, parent: ActiveRun, spawned: Spawned) -> Run[Any]:
        assert spawned.input
        state = parent.state
        only_reads = self.definition.only_reads
        start = StartOptions(
            prompt=[text_block(spawned.input["task"])],
            run_id=spawned.child,
            owner=state.started.owner,
            past_effects=sorted(state.repeats.forked_effects),
            tree_effects=() if only_reads else sorted(state.repeats.effects),
            tree_unknown={} if only_reads else state.repeats.unknown.copy(),
        )
        deps = None if self.make_deps else parent.deps
        return await self.start(start, AdvanceOptions(deps=deps, parent=parent.node, spawned=spawned, is_last=True))

    async def fork(
        self,
        run_id: str,
        turn: int,
        prompt: list[Json],
        options: AdvanceOptions,
        group: Group | None = None,
        owner: str | None = None,
    ) -> Run[Any]:
        stored = await in_thread(self._load_conversation, run_id)
        _check_owner(stored.started, owner)
        length = _length_through_turn(stored, turn, run_id)
        fork_id = None
        if group:
            changeable = self.definition.template.digest if self.definition.only_reads else None
            fork_id = group.keys.next_id("fork", self.name, run_id, turn, prompt, changeable)
            options = self._in_group(group, options)
            if earlier := await self._existing(fork_id):
                return await self.resume_stored(earlier, options, self._redacted(StartOptions(prompt=prompt)))
        source = await in_thread(stored.state)
        await in_thread(trees.catch_up, self.writer.store, source)
        if source.started.withheld and not prompt:
            raise SetupError(f"A hook denied the prompt of run {run_id}, so it was not stored; give the fork a prompt.")
        if source.started.needs_deps and options.deps is None and not self.make_deps:
            raise SetupError(f"Run {run_id} was begun with deps; pass deps= to fork it.")
        state = await in_thread(stored.fold, stored.entries[:length])
        start = StartOptions(
            prompt=prompt,
            run_id=fork_id,
            owner=source.started.owner or owner,
            past_effects=sorted(source.repeats.effects),
        )
        base = Base(run_id=run_id, length=length, fork=True)
        return await self._begin(state, base, self._redacted(start), await self._with_deps(options, start.owner))

    async def _begin(self, state: State, base: Base | None, start: StartOptions, options: AdvanceOptions) -> Run[Any]:
        """`state` is the fold of `base`, and is empty for a new conversation."""
        template = self.definition.template
        started = Started(
            at=time.time(),
            run_id=start.run_id or new_id(),
            agent=self.name,
            model=template.setup.model,
            setup=template.digest,
            limits=self.limits.to_dict() | options.limits,
            prompt=start.prompt,
            context=start.context,
            base=base,
            drops_thinking=base is not None and state.setup != template.digest,
            past_effects=list(start.past_effects),
            needs_deps=options.deps is not None,
            owner=start.owner,
            source=self.source,
            parent=options.parent.journal.run_id if options.parent else None,
            tree_effects=list(start.tree_effects),
            tree_unknown=start.tree_unknown,
            drops_unsent=bool(start.prompt and state.ended and state.ended.reason == DENIED),
        )
        denial = await self._check_unstored_prompt(started, start.prompt or state.prompt, options)
        if denial and start.prompt:
            started = msgspec.structs.replace(started, prompt=[], context=None, withheld=True)
        async with open_journal(self.writer, started.run_id) as journal:
            journal.state = state
            journal.attach(template.digest, template.encoded)
            journal.record(started)
            conversations.finish_open_calls(journal)  # A fork may begin in the middle of a turn.
            if not options.only_store:
                run = self._active_run(journal, self._prepare(template), options)
                return await self._advance(run, options, prompt_is_checked=True, denial=denial)
            if denial:
                await journal.end(denial)
            else:
                await journal.commit(durable=True, release=True)
            return state.snapshot()

    async def _check_unstored_prompt(
        self, started: Started, prompt: list[Json], options: AdvanceOptions
    ) -> Finish | None:
        """Show a prompt to the `before_run` hooks before it is stored, so that a denied prompt never is."""
        if not self.hooks.before_run:
            return None
        async with open_journal(self.writer, started.run_id) as draft:  # It is never committed.
            draft.state = State([started])
            run = self._active_run(draft, self._prepare(self.definition.template), options)
            shown = replace(draft.state.snapshot(), prompt=describe(prompt))
            try:
                async with asyncio.timeout(draft.state.limits.seconds):
                    return await loop.check_prompt(run, shown)
            except TimeoutError:
                return out_of_time(draft.state)

    # Stored runs.

    async def resume(self, run_id: str, options: AdvanceOptions) -> Run[Any]:
        return await self.resume_stored(await in_thread(self.writer.store.load, run_id), options)

    async def resume_stored(
        self, stored: Stored, options: AdvanceOptions, start: StartOptions | None = None
    ) -> Run[Any]:
        """`start` is given when the caller has asked for the same run again, and has not resumed it by its id."""
        started = stored.started
        if started.kind != "agent":
            raise Conflict(f"{started.run_id} is a {started.kind}; continue it by running it again with that id.")
        if started.agent != self.name:
            raise Conflict(f"Run {started.run_id} belongs to the agent {started.agent!r}, not to {self.name!r}.")
        if await conversations.was_left_open(self.writer.store, stored):
            stored = await conversations.close_permanently(self.writer, stored)
        if _has_nothing_to_do(
            stored, options, start
        ):  # It is not claimed, so any number of callers may read it at once.
            return await self._return_stored(started.run_id, options)
        last = stored.entries[-1]
        if options.spawned and isinstance(last, Ended) and last.status == "waiting":
            options = replace(options, unless_ended=True)  # It may be cancelled before we have claimed it.
        if options.spawned or not started.parent:
            return await self._claim_and_advance(started.run_id, options, start)
        async with reopen.groups_above(self.writer, started, options.parent) as parent:
            return await self._claim_and_advance(started.run_id, replace(options, parent=parent), start)

    async def _return_stored(self, run_id: str, options: AdvanceOptions) -> Run[Any]:
        output = self.definition.output
        run = await in_thread(trees.load_run, self.writer.store, run_id, output.parse if output else None)
        tell(options.on_event, events.End(run_id=run_id, run=run))
        return run

    async def _claim_and_advance(self, run_id: str, options: AdvanceOptions, start: StartOptions | None) -> Run[Any]:
        async with open_journal(self.writer, run_id) as journal:
            await journal.claim()
            state = journal.state
            if state.status == "done" or (options.unless_ended and not state.can_be_cancelled):
                return await self._return_stored(run_id, options)
            prepared = await self._prepare_stored(state)
            options = await self._with_deps(options, state.started.owner)
            if state.started.needs_deps and options.deps is None:
                raise SetupError(f"Run {run_id} was begun with deps, which are never stored; pass deps= again.")

            resumed = Resumed(at=time.time(), limits=options.limits)
            denial = None
            # A hook denied the prompt before, so it is not stored. The caller has now given it again.
            has_new_prompt = bool(start and state.started.withheld and not (state.ended and state.ended.continued))
            if start and has_new_prompt:
                denial = await self._check_unstored_prompt(state.started, start.prompt, options)
                resumed = msgspec.structs.replace(resumed, prompt=start.prompt, context=start.context)
            if not denial:
                journal.resume(resumed)
            if options.only_store:
                await journal.commit(durable=True, release=True)
                return state.snapshot()

            run = self._active_run(journal, prepared, options)
            if self._must_change_model(state):
                run.change_model(self._prepare(self.definition.template))
            return await self._advance(run, options, prompt_is_checked=has_new_prompt, denial=denial)

    def _must_change_model(self, state: State) -> bool:
        model = self.definition.template.setup.model
        if model == state.model:
            return False
        if not self.changes_model:
            message = "Run %s keeps its model, %s. To go on with %s, give that to resume() as model=."
            log.warning(message, state.started.run_id, state.model, model)
        return self.changes_model

    async def _prepare_stored(self, state: State) -> PreparedSetup:
        """A run keeps the setup with which it started, even if the agent has changed since."""
        definition = self.definition
        if state.setup == definition.template.digest:
            return self._prepare(definition.template)
        prepared = self._prepare(Template(decode_setup(await in_thread(self.writer.store.blob, state.setup))))
        for call in state.open_calls():
            is_missing = call.name in prepared.template.setup.schemas and call.name not in prepared.tools
            if is_missing and call.phase != "decided":
                change = "has another schema now" if call.name in definition.tools else "is gone"
                raise SetupError(
                    f"Run {state.started.run_id} has a pending call of {call.name}, which {change}, so nothing was "
                    "run. Restore the tool, or deny the call, or cancel the run and continue with after=."
                )
        return prepared

    # Into the loop.

    def _prepare(self, template: Template) -> PreparedSetup:
        definition = self.definition
        setup = template.setup
        tools = definition.tools
        if template is not definition.template:  # A tool whose schema has changed since counts as missing.
            tools = {name: tool for name, tool in tools.items() if setup.schemas.get(name) == tool.schema_digest}
        rates = self.rates if setup.model == definition.template.setup.model else None
        return PreparedSetup(
            template=template,
            pricer=Pricer(setup.model, rates, regional=self.transport.regional),
            tools=tools,
            output=definition.output if setup.typed else None,
        )

    def _active_run(self, journal: Journal, prepared: PreparedSetup, options: AdvanceOptions) -> ActiveRun:
        if options.on_event:
            journal.listener = Listener(options.on_event, journal.state)
        return ActiveRun(
            journal=journal,
            state=journal.state,
            node=TreeNode(journal, options.parent, options.shared_cap),
            prepared=prepared,
            transport=self.transport,
            retries=self.retries,
            hooks=self.hooks,
            deps=options.deps,
            on_event=options.on_event,
            is_last=options.is_last,
        )

    async def _advance(
        self, run: ActiveRun, options: AdvanceOptions, *, prompt_is_checked: bool, denial: Finish | None
    ) -> Run[Any]:
        template = run.template
        cache_may_expire = self.definition.may_wait or (run.tools and not template.can_renew)
        if template.setup.markers and cache_may_expire:
            run.expects_long_waits = await renewal.expects_long_waits(
                run.journal.store, self.name, run.pricer, can_renew=template.can_renew
            )
        await run.node.open(options.spawned)
        try:
            return await loop.advance(run, prompt_is_checked=prompt_is_checked, denial=denial)
        finally:
            await run.node.close()

    async def _with_deps(self, options: AdvanceOptions, owner: str | None) -> AdvanceOptions:
        if options.deps is None and self.make_deps:
            return replace(options, deps=await call_user(self.make_deps, owner))
        return options

    def _in_group(self, group: Group, options: AdvanceOptions) -> AdvanceOptions:
        """When a group runs again, its runs get the limits that the code has now, as the group itself does."""
        return replace(options, parent=group.node, limits=self.limits.to_dict() | group.limits_for_each)

    def _redacted(self, start: StartOptions) -> StartOptions:
        prompt, context = self.transport.redact([start.prompt, start.context])
        return replace(start, prompt=prompt, context=context)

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


def _check_owner(started: Started, owner: str | None) -> None:
    """Anyone may use a run that has no owner. A caller that names no owner is the application, and may use any run."""
    if owner is not None and started.owner not in (None, owner):
        raise Conflict(f"Run {started.run_id} belongs to another owner; give each owner's runs ids of their own.")


def _has_nothing_to_do(stored: Stored, options: AdvanceOptions, start: StartOptions | None) -> bool:
    last = stored.entries[-1]
    if isinstance(last, Ended):
        if last.status == "done" or (start and last.continued):
            return True
        # A subagent that someone cancelled by its own id stays cancelled, and its parent gets that as the result.
        if options.spawned and last.reason == "cancelled":
            return any(isinstance(entry, Cancelled) and not entry.child for entry in stored.entries)
    gives_withheld_prompt = start and not _entry_with_prompt(stored)
    return options.only_store and not gives_withheld_prompt


def _entry_with_prompt(stored: Stored) -> Started | Resumed | None:
    """None if a hook has denied the prompt every time so far."""
    if not stored.started.withheld:
        return stored.started
    return next((entry for entry in stored.entries if isinstance(entry, Resumed) and entry.prompt), None)


def _length_through_turn(stored: Stored, turn: int, run_id: str) -> int:
    """How many entries there are before the request that followed `turn`."""
    entries = stored.entries
    replies = [position for position, entry in enumerate(entries) if isinstance(entry, Replied)]
    if type(turn) is not int or not 0 <= turn <= len(replies):
        raise SetupError(f"Run {run_id} has {len(replies)} turns; fork after one from 0 to {len(replies)}.")
    first = replies[turn - 1] if turn else 0
    requests = (position for position in range(first, len(entries)) if isinstance(entries[position], Asked))
    return next(requests, len(entries))
