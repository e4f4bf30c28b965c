"""`Agent`, the public face of the library. The work is done in `runtime`."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from goppi.claude.models import DEFAULT_MODEL, Effort
from goppi.claude.prices import Rates
from goppi.claude.retries import Retries
from goppi.claude.setup import DEFAULT_MAX_TOKENS, Cache
from goppi.core.entries import Spawned
from goppi.core.errors import NotFound, SetupError
from goppi.core.events import Event
from goppi.core.limits import Limits, check_limits
from goppi.core.run import Call, Run, RunError, check_id
from goppi.core.values import Json, well_formed
from goppi.runtime import control, sync
from goppi.runtime.active_run import ActiveRun, current_owner
from goppi.runtime.builtin_tools import BuiltIn
from goppi.runtime.config import AgentConfig, AgentOptions, checked_options
from goppi.runtime.engine import AdvanceOptions, StartOptions, new_id
from goppi.runtime.groups.group import Group, busy
from goppi.runtime.listener import OnEvent, check_listener
from goppi.runtime.maps import CONCURRENCY, Map
from goppi.runtime.subagents import Subagent
from goppi.runtime.threads import in_thread
from goppi.runtime.trial import current_trial
from goppi.runtime.workflows import current_workflow
from goppi.store import trees
from goppi.store.base import Store
from goppi.tools.content import Document, Image
from goppi.tools.prompt import prompt_blocks
from goppi.tools.tool import Tool

type Prompt = str | Sequence[str | Json | Image | Document]


class RunOptions(TypedDict, total=False):
    deps: Any  # Tools and hooks get it as `Context.deps`. It is never stored.
    context: str | None  # Changing text, such as the time or the user. It goes behind the cached prefix.
    after: str | Run[Any] | None  # Continue the conversation of this run.
    run_id: str | None  # A run with this id that exists is resumed or returned, never started again.
    owner: str | None  # Whom the run is for. By default, the owner of the run whose tool or hook starts it.


class MapOptions(TypedDict, total=False):
    limits: Limits | None  # `usd` and `seconds` cap the whole map. Without it, each run has only its own limits.
    concurrency: int
    run_id: str | None
    deps: Any
    context: str | None
    after: str | Run[Any] | None
    owner: str | None


class Agent[Output = str]:
    """A model, its instructions and its tools. One agent serves any number of runs at once.

    Its options are fixed; `replace` gives an agent with other ones. See docs/reference.md for the options.
    Each method that does I/O has a coroutine twin with an `a` in front.
    """

    def __init__(
        self,
        *,
        name: str = "agent",
        model: str = DEFAULT_MODEL,
        system: str | Sequence[Json] | None = None,
        tools: Iterable[Any] = (),
        limits: Limits | None = None,
        effort: Effort | None = None,
        thinking: bool | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        output: type[Output] | None = None,
        deps: Callable[[str | None], Any] | None = None,
        hooks: object = None,
        store: str | os.PathLike[str] | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        client: object = None,
        request: Json | None = None,
        betas: Sequence[str] = (),
        cache: Cache = True,
        retries: Retries | None = None,
        rates: Rates | None = None,
        pin: Sequence[str] = (),
        compact_at: int | None = None,
    ) -> None:
        given = {option: value for option, value in locals().items() if option != "self"}
        self._config = AgentConfig(checked_options(given))

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any misspelt attribute.

        def __setattr__(self, name: str, value: object) -> None:
            if name in AgentOptions.__struct_fields__ and "_config" in vars(self):
                raise AttributeError(f"An agent cannot be changed; make another with agent.replace({name}=...).")
            super().__setattr__(name, value)

    @property
    def name(self) -> str:
        return self._config.options.name

    @property
    def model(self) -> str:
        return self._config.options.model

    @property
    def limits(self) -> Limits:
        return self._config.options.limits

    @property
    def store(self) -> str | os.PathLike[str] | None:
        return self._config.options.store

    @property
    def tools(self) -> Mapping[str, Tool[..., Any]]:
        """The agent's tools by name, without goppi's own. A toolset that has to connect does so now."""
        tools = self._config.definition().tools
        return MappingProxyType({name: tool for name, tool in tools.items() if not isinstance(tool, BuiltIn)})

    def replace(self, **options: Any) -> Self:
        """An agent like this one, with some options changed. `client=` and `base_url=` each remove the other."""
        agent = type(self)(**self._config.options.merged_with(options))
        agent._config.inherit(self._config, options)
        return agent

    def __repr__(self) -> str:
        tools = list(self.tools) if self._config.known_definition else "..."
        return f"Agent(name={self.name!r}, model={self.model!r}, tools={tools})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for toolset in _toolsets_with_subagents(self._config):
            await in_thread(toolset.close)
        self._config.close_store()

    # Running. These raise `RunError` for a run that stopped or failed, and return one that is done or waiting.

    async def arun(
        self, prompt: Prompt, *, on_event: OnEvent | None = None, **options: Unpack[RunOptions]
    ) -> Run[Output]:
        check_listener(on_event)
        start = _start_options(prompt, options)
        advance = AdvanceOptions(deps=options.get("deps"), on_event=on_event)
        engine, group = await self._config.engine()
        start = _with_owner_and_trial_ids(start, group)
        with busy(group):
            run = await (engine.start_in_group(group, start, advance) if group else engine.start(start, advance))
        return _raise_if_stopped_or_failed(run)

    async def aresume(
        self,
        run_id: str,
        *,
        limits: Limits | None = None,
        model: str | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> Run[Output]:
        if model is not None:
            return await self.replace(model=model).aresume(run_id, limits=limits, deps=deps, on_event=on_event)
        check_listener(on_event)
        check_limits(limits)
        engine, group = await self._config.engine()
        advance = AdvanceOptions(
            deps=deps, on_event=on_event, limits=limits.given if limits else {}, parent=group.node if group else None
        )
        with busy(group):
            return _raise_if_stopped_or_failed(await engine.resume(_stored_id(run_id), advance))

    async def afork(
        self, run_id: str, turn: int, prompt: Prompt | None = None, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        check_listener(on_event)
        blocks = [] if prompt is None else prompt_blocks(prompt)
        advance = AdvanceOptions(deps=deps, on_event=on_event)
        engine, group = await self._config.engine()
        with busy(group):
            run = await engine.fork(_stored_id(run_id), turn, blocks, advance, group, _inherited_owner(group))
        return _raise_if_stopped_or_failed(run)

    async def asubmit(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[Output]:
        start = _start_options(prompt, options)
        advance = AdvanceOptions(deps=options.get("deps"), only_store=True)
        engine, group = await self._config.engine()
        start = _with_owner_and_trial_ids(start, group)
        if not group:
            return await engine.start(start, advance)
        if not group.is_trial:
            raise SetupError("submit() leaves a run for later, which a workflow cannot cap; use run()")
        return await engine.start_in_group(group, start, advance)  # It belongs to the eval, so nobody can resume it.

    async def amap(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], **options: Unpack[MapOptions]
    ) -> list[Run[Output]]:
        shared: Any = dict(options)
        limits = shared.pop("limits", None)
        concurrency = shared.pop("concurrency", CONCURRENCY)
        check_limits(limits)
        job = Map(prompts=prompts, shared=_start_options("-", shared), limits=limits, concurrency=concurrency)
        engine, group = await self._config.engine()
        job = replace(job, shared=_with_owner_and_trial_ids(job.shared, group))
        return await job.run(engine, group, shared.get("deps"))

    def astream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AsyncGenerator[Event]:
        return sync.aiterate(lambda on_event: self.arun(prompt, on_event=on_event, **options))

    def run(self, prompt: Prompt, *, on_event: OnEvent | None = None, **options: Unpack[RunOptions]) -> Run[Output]:
        """Run until the model has answered, or a call waits for a person."""
        return sync.run(lambda sink: self.arun(prompt, on_event=sink, **options), on_event)

    def resume(
        self,
        run_id: str,
        *,
        limits: Limits | None = None,
        model: str | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> Run[Output]:
        """Continue a run from wherever it was left, in any process. `limits` changes only the fields given.

        With `model`, the run goes on with that model, and with this agent's system prompt and tools as they are now.
        """
        return sync.run(
            lambda sink: self.aresume(run_id, limits=limits, model=model, deps=deps, on_event=sink), on_event
        )

    def fork(
        self, run_id: str, turn: int, prompt: Prompt | None = None, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        """A new run from the first `turn` turns of another. Repeating one of its effects needs approval."""
        return sync.run(lambda sink: self.afork(run_id, turn, prompt, deps=deps, on_event=sink), on_event)

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Generator[Event, None, Run[Output]]:
        """The run's events; the last is `End`. Leaving early interrupts the run, which can be resumed."""
        return sync.iterate(lambda on_event: self.arun(prompt, on_event=on_event, **options))

    def submit(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[Output]:
        """Store a run without starting it. `resume`, in any process, runs it."""
        return sync.wait_for(self.asubmit(prompt, **options))

    def map(self, prompts: Iterable[Prompt], **options: Unpack[MapOptions]) -> list[Run[Output]]:
        """Returns one run for each prompt, in order and with any status. With the same `run_id`, a map goes on."""
        if options.get("run_id") is None and not current_workflow():
            options["run_id"] = new_id("map")
        try:
            return sync.feed(prompts, lambda source: self.amap(source, **options))
        except KeyboardInterrupt as interrupt:
            if map_id := options.get("run_id"):
                interrupt.add_note(f"The map is saved. Continue by calling it again with run_id={map_id!r}.")
            raise

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, approval: bool | Callable[..., Any] = False
    ) -> Tool[..., Any]:
        """This agent as another's tool. Each call is a child run, of which the parent sees only the answer."""

        async def advance(parent: ActiveRun, spawned: Spawned) -> Run[Any]:
            engine, _ = await self._config.engine(parent)
            return await engine.start_subagent(parent, spawned)

        description = description or f"Hand a task to the agent {self.name}, and get its report."
        definition = self._config.known_definition
        effect = "read" if definition and definition.only_reads else "write"
        return Subagent(
            self, advance, name=name or self.name, description=description, effect=effect, approval=approval
        )

    # Looking and deciding. These need no API key.

    async def aget(self, run_id: str) -> Run[Output]:
        output = self._config.output
        parse = output.parse if output else None
        trial = current_trial()
        if trial and not trial.find(run_id):  # An eval may read a real run.
            return await in_thread(trees.load_run, (await self._config.awriter()).store, run_id, parse)
        return await in_thread(trees.load_run, await self._store(), _stored_id(run_id), parse)

    async def aresult(self, call: Call) -> str:
        if not call.stored:
            return call.text
        try:
            whole = await in_thread((await self._store()).blob, call.stored)
        except NotFound:
            if not current_trial():
                raise
            whole = await in_thread(
                (await self._config.awriter()).store.blob, call.stored
            )  # The call belongs to a real run.
        return whole.decode()

    async def aapprove(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        await self._decide(run_id, call_id, "approved", by=by, reason=reason)

    async def adeny(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        await self._decide(run_id, call_id, "denied", by=by, reason=reason)

    async def asettle(
        self,
        run_id: str,
        call_id: str,
        result: Any,
        *,
        is_error: bool = False,
        reason: str | None = None,
        by: str | None = None,
    ) -> None:
        await self._decide(run_id, call_id, "settled", by=by, reason=reason, result=result, is_error=is_error)

    async def acancel(self, run_id: str, *, by: str | None = None) -> None:
        writer, _ = await self._config.destination()
        await control.cancel(writer, _stored_id(run_id), by)

    def get(self, run_id: str) -> Run[Output]:
        """The run as it is now, whatever its status."""
        return sync.wait_for(self.aget(run_id))

    def result(self, call: Call) -> str:
        """The whole text of a call's result, of which the model may have seen only an excerpt."""
        return sync.wait_for(self.aresult(call))

    def approve(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """Allow a pending call, once and with exactly these arguments. It runs on `resume`."""
        sync.wait_for(self.aapprove(run_id, call_id, reason, by=by))

    def deny(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """Refuse a pending call. The model is given the reason on `resume`."""
        sync.wait_for(self.adeny(run_id, call_id, reason, by=by))

    def settle(
        self,
        run_id: str,
        call_id: str,
        result: Any,
        *,
        is_error: bool = False,
        reason: str | None = None,
        by: str | None = None,
    ) -> None:
        """Say what became of a call whose outcome is unknown. `is_error` says that it did not take effect."""
        sync.wait_for(self.asettle(run_id, call_id, result, is_error=is_error, reason=reason, by=by))

    def cancel(self, run_id: str, *, by: str | None = None) -> None:
        """Stop a run, in whichever process it is. A run that has ended is left as it is."""
        sync.wait_for(self.acancel(run_id, by=by))

    async def _store(self) -> Store:
        writer, _ = await self._config.destination()
        return writer.store

    async def _decide(self, run_id: str, call_id: str, verdict: Any, **details: Any) -> None:
        await in_thread(control.decide, await self._store(), _stored_id(run_id), call_id, verdict, **details)


def config_of(agent: Agent[Any]) -> AgentConfig:
    """For goppi's own service, evals and CLI. It is not a public name."""
    return agent._config


def _toolsets_with_subagents(config: AgentConfig) -> list[Any]:
    toolsets = list(config.toolsets)
    for tool in config.known_definition.tools.values() if config.known_definition else ():
        if isinstance(tool, Subagent):
            toolsets += _toolsets_with_subagents(config_of(tool.agent))
    return toolsets


def _with_owner_and_trial_ids(start: StartOptions, group: Group | None) -> StartOptions:
    """A run takes its owner from the code that starts it. In an eval, it also gets ids that belong to its trial."""
    if start.owner is None and (owner := _inherited_owner(group)):
        start = replace(start, owner=owner)
    if trial := current_trial():
        run_id = start.run_id and trial.new_id(start.run_id)
        start = replace(start, run_id=run_id, after=start.after and trial.own_id(start.after))
    return start


def _inherited_owner(group: Group | None) -> str | None:
    return current_owner() or (group.owner if group else None)


def _stored_id(run_id: str) -> str:
    trial = current_trial()
    return trial.own_id(run_id) if trial else run_id


def _start_options(prompt: Prompt, options: RunOptions) -> StartOptions:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    after = options.get("after")
    context = options.get("context")
    run_id = options.get("run_id")
    if not isinstance(context, str | None):
        raise SetupError(f"context= takes text, not {type(context).__name__}; objects for tools go in deps=")
    if not isinstance(owner := options.get("owner"), str | None):
        raise SetupError(f"owner= takes text, not {type(owner).__name__}")
    if run_id is not None:
        check_id(run_id)
    context = well_formed(context) if context and context.strip() else None
    after = after.id if isinstance(after, Run) else after
    return StartOptions(
        prompt=prompt_blocks(prompt), run_id=run_id, after=after, context=context, owner=well_formed(owner)
    )


def _raise_if_stopped_or_failed[Output](run: Run[Output]) -> Run[Output]:
    if run.status in ("stopped", "failed"):
        raise RunError(run)
    return run
