"""The public face. It checks options and wires the parts together; the work is in `runtime`."""

import logging
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypedDict, Unpack

from typing_extensions import TypeVar

from goppi.claude.errors import Retries
from goppi.claude.headers import checked_headers, secrets_in
from goppi.claude.models import DEFAULT_MODEL, Effort, lookup
from goppi.claude.prices import Rates
from goppi.claude.setup import DEFAULT_MAX_TOKENS, Cache
from goppi.claude.transports.base import is_cloud
from goppi.core.entries import Spawned
from goppi.core.errors import NotFound, SetupError
from goppi.core.events import Event
from goppi.core.limits import Limits, check_limits
from goppi.core.run import Call, Run, RunError, check_id
from goppi.core.values import Json, well_formed
from goppi.runtime import blocking, control, fanout
from goppi.runtime.builtins import BuiltIn
from goppi.runtime.children import Subagent
from goppi.runtime.connection import Connection
from goppi.runtime.definition import Definition, define
from goppi.runtime.groups import Group, busy
from goppi.runtime.hooks import HookChain
from goppi.runtime.maps import Map
from goppi.runtime.opening import Engine, Occasion, Task, new_id
from goppi.runtime.owners import call_factory, current_owner
from goppi.runtime.scope import OnEvent, Scope, check_listener
from goppi.runtime.threads import in_thread
from goppi.runtime.trial import current_trial
from goppi.runtime.workflows import current_workflow, refuse_stragglers
from goppi.runtime.writer import Writer, writer_for
from goppi.store import trees
from goppi.store.base import Store
from goppi.store.locations import MEMORY, open_store
from goppi.tools.content import Document, Image
from goppi.tools.output import OutputType
from goppi.tools.prompt import prompt_blocks
from goppi.tools.tool import Tool
from goppi.tools.toolbox import connecting, gather

log = logging.getLogger("goppi")
Output = TypeVar("Output", default=str)
Prompt: TypeAlias = str | Sequence[str | Json | Image | Document]
_DEFINING_OPTIONS = (
    *("model", "system", "tools", "pin", "max_tokens", "effort", "thinking"),
    *("cache", "request", "betas", "compact_at"),
)
_COLLECTION_OPTIONS = ("system", "tools", "pin", "request", "betas")
_RETRIES = Retries()
# Set while a file is imported just for its agents, which must neither spend money nor have effects.
only_defining: ContextVar[bool] = ContextVar("goppi_only_defining", default=False)


class RunOptions(TypedDict, total=False):
    deps: Any  # For tools and hooks, as `Context.deps`. Never stored.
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


class Agent(Generic[Output]):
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
        self._options = {key: value for key, value in locals().items() if key != "self"}
        for option, kind in (("name", str), ("model", str), ("limits", Limits), ("retries", Retries), ("rates", Rates)):
            if not isinstance(value := self._options[option], kind) and (value is not None or kind is str):
                raise SetupError(f"{option}={value!r:.80}: give a {kind.__name__}")
        if deps is not None and not callable(deps):
            raise SetupError("Agent(deps=) takes a function of the run's owner; give a value as run(deps=)")
        if client is not None and (base_url or api_key):
            raise SetupError("client= brings its own address and credentials; leave out base_url= and api_key=")
        self._options["name"] = well_formed(name)
        self._options["limits"] = limits or Limits()
        self._options["headers"] = checked_headers(headers)
        # These are read again by `replace`, and once a toolset has connected. The caller may have changed them by then.
        self._options["tools"] = gather(tools)
        self._options["hooks"] = list(hooks) if isinstance(hooks, Iterable) else hooks
        self._options |= {option: _copied(self._options[option]) for option in _COLLECTION_OPTIONS}
        self._toolsets = connecting(self._options["tools"])
        self._output = None if output in (None, str) else OutputType(output)
        self._hooks = HookChain(self._options["hooks"])
        self._source: str | None = None
        self._changes_model = False  # A model that was given to `replace` also holds for the runs that are resumed.
        self._writer: Writer | None = None
        self._connection = Connection(client, base_url, api_key, self._options["headers"])
        self._definition: Definition | None = None
        self._defining = threading.Lock()
        if self.limits.tokens and not lookup(model).task_budget:
            log.warning("%s has no task budget, so Limits(tokens=) is not sent", model)
        if not self._toolsets:
            self._define()

    if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt attribute.

        def __setattr__(self, name: str, value: object) -> None:
            if name in vars(self).get("_options", ()):
                raise AttributeError(f"An agent cannot be changed; make another with agent.replace({name}=...).")
            super().__setattr__(name, value)

    @property
    def name(self) -> str:
        return str(self._options["name"])

    @property
    def model(self) -> str:
        return str(self._options["model"])

    @property
    def limits(self) -> Limits:
        limits: Limits = self._options["limits"]
        return limits

    @property
    def store(self) -> str | os.PathLike[str] | None:
        store: str | os.PathLike[str] | None = self._options["store"]
        return store

    @property
    def tools(self) -> Mapping[str, Tool[..., Any]]:
        """By name, without goppi's own. A toolset that has to connect does so now."""
        tools = self._define().tools
        return MappingProxyType({name: tool for name, tool in tools.items() if not isinstance(tool, BuiltIn)})

    def replace(self, **options: Any) -> Self:
        """An agent like this one, with some options changed. `client=` and `base_url=` displace each other."""
        displaced = ("base_url", "api_key") if "client" in options else ("client",) if "base_url" in options else ()
        kept = {name: value for name, value in self._options.items() if name not in displaced}
        if options.get("client") is not None and self._options["client"] is None:
            # Like the key, a credential in a header was meant for the server that the client displaces.
            kept["headers"] = {name: value for name, value in kept["headers"].items() if not secrets_in({name: value})}
        agent = type(self)(**kept | options)
        agent._source = self._source
        agent._changes_model = self._changes_model or "model" in options
        agent._writer = None if "store" in options else self._writer
        return agent

    def __repr__(self) -> str:
        return (
            f"Agent(name={self.name!r}, model={self.model!r}, tools={list(self.tools) if self._definition else '...'})"
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for toolset in self._toolsets_in_tree():
            await in_thread(toolset.close)
        if self.store != MEMORY:
            self._writer = None  # The store closes once nothing else uses it.

    # Running. These raise `RunError` for a run that stopped or failed, and return one that is done or waiting.

    async def arun(
        self, prompt: Prompt, *, on_event: OnEvent | None = None, **options: Unpack[RunOptions]
    ) -> Run[Output]:
        check_listener(on_event)
        task, occasion = _task(prompt, options), Occasion(options.get("deps"), on_event)
        engine, group = await self._engine()
        task = _placed(task, group)
        with busy(group):
            run = await (engine.start_in(group, task, occasion) if group else engine.start(task, occasion))
        return _unless_unfinished(run)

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
        engine, group = await self._engine()
        occasion = Occasion(deps, on_event, limits.given if limits else {}, group.node if group else None)
        with busy(group):
            return _unless_unfinished(await engine.resume(_own_id(run_id), occasion))

    async def afork(
        self, run_id: str, turn: int, prompt: Prompt | None = None, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        check_listener(on_event)
        blocks = [] if prompt is None else prompt_blocks(prompt)
        engine, group = await self._engine()
        with busy(group):
            run = await engine.fork(
                _own_id(run_id), turn, blocks, Occasion(deps, on_event), group, _inherited_owner(group)
            )
        return _unless_unfinished(run)

    async def asubmit(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[Output]:
        task, (engine, group) = _task(prompt, options), await self._engine()
        task, occasion = _placed(task, group), Occasion(options.get("deps"), only_store=True)
        if not group:
            return await engine.start(task, occasion)
        if not group.is_trial:
            raise SetupError("submit() leaves a run for later, which a workflow cannot cap; use run()")
        return await engine.start_in(group, task, occasion)  # As a part of the eval, no one else can resume it.

    async def amap(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], **options: Unpack[MapOptions]
    ) -> list[Run[Output]]:
        rest: Any = dict(options)
        check_limits(limits := rest.pop("limits", None))
        concurrency = rest.pop("concurrency", fanout.CONCURRENCY)
        job = Map(prompts, _task("-", rest), limits, concurrency)
        engine, group = await self._engine()
        job = replace(job, shared=_placed(job.shared, group))
        return await job.run(engine, group, Occasion(rest.get("deps")))

    def astream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        return blocking.aiterate(lambda on_event: self.arun(prompt, on_event=on_event, **options))

    def run(self, prompt: Prompt, *, on_event: OnEvent | None = None, **options: Unpack[RunOptions]) -> Run[Output]:
        """Run until the model has answered, or a call waits for a person."""
        return blocking.run(lambda sink: self.arun(prompt, on_event=sink, **options), on_event)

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
        return blocking.run(
            lambda sink: self.aresume(run_id, limits=limits, model=model, deps=deps, on_event=sink), on_event
        )

    def fork(
        self, run_id: str, turn: int, prompt: Prompt | None = None, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        """A new run from the first `turn` turns of another. Repeating one of its effects needs approval."""
        return blocking.run(lambda sink: self.afork(run_id, turn, prompt, deps=deps, on_event=sink), on_event)

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Generator[Event, None, Run[Output]]:
        """The run's events; the last is `End`. Leaving early interrupts the run, which can be resumed."""
        return blocking.iterate(lambda on_event: self.arun(prompt, on_event=on_event, **options))

    def submit(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[Output]:
        """Store a run without starting it. `resume`, in any process, runs it."""
        return blocking.wait_for(self.asubmit(prompt, **options))

    def map(self, prompts: Iterable[Prompt], **options: Unpack[MapOptions]) -> list[Run[Output]]:
        """One run for each prompt, in their order, whatever became of it. With the same `run_id` it goes on."""
        if options.get("run_id") is None and not current_workflow():
            options["run_id"] = new_id("map")
        try:
            return blocking.feed(prompts, lambda source: self.amap(source, **options))
        except KeyboardInterrupt as interrupt:
            if map_id := options.get("run_id"):
                interrupt.add_note(f"The map is saved. Continue by calling it again with run_id={map_id!r}.")
            raise

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, approval: bool | Callable[..., Any] = False
    ) -> Tool[..., Any]:
        """This agent as another's tool. Each call is a child run, of which the parent sees only the answer."""

        async def advance(parent: Scope, spawned: Spawned) -> Run[Any]:
            engine, _ = await self._engine(parent)
            return await engine.start_below(parent, spawned)

        description = description or f"Hand a task to the agent {self.name}, and get its report."
        effect = "read" if self._definition and self._definition.only_reads else "write"
        return Subagent(
            self, advance, name=name or self.name, description=description, effect=effect, approval=approval
        )

    # Looking and deciding. These need no API key.

    async def aget(self, run_id: str) -> Run[Output]:
        parse = self._output.parse if self._output else None
        trial = current_trial()
        if trial and not trial.find(run_id):  # An eval may read a real run.
            return await in_thread(trees.load_run, (await self._own_writer()).store, run_id, parse)
        return await in_thread(trees.load_run, await self._store(), _own_id(run_id), parse)

    async def aresult(self, call: Call) -> str:
        if not call.stored:
            return call.text
        try:
            whole = await in_thread((await self._store()).blob, call.stored)
        except NotFound:
            if not current_trial():
                raise
            whole = await in_thread((await self._own_writer()).store.blob, call.stored)  # The call is a real run's.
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
        writer, _ = await self._place()
        await control.cancel(writer, _own_id(run_id), by)

    def get(self, run_id: str) -> Run[Output]:
        """The run as it is now, whatever its status."""
        return blocking.wait_for(self.aget(run_id))

    def result(self, call: Call) -> str:
        """The whole text of a call's result, of which the model may have seen only an excerpt."""
        return blocking.wait_for(self.aresult(call))

    def approve(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """Allow a pending call, once and with these very arguments. It runs on `resume`."""
        blocking.wait_for(self.aapprove(run_id, call_id, reason, by=by))

    def deny(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """Refuse a pending call. The model is given the reason on `resume`."""
        blocking.wait_for(self.adeny(run_id, call_id, reason, by=by))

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
        blocking.wait_for(self.asettle(run_id, call_id, result, is_error=is_error, reason=reason, by=by))

    def cancel(self, run_id: str, *, by: str | None = None) -> None:
        """Stop a run, in whichever process it is. A run that has ended is left as it is."""
        blocking.wait_for(self.acancel(run_id, by=by))

    def _toolsets_in_tree(self) -> list[Any]:
        tools = self._definition.tools.values() if self._definition else ()
        below = [toolset for tool in tools if isinstance(tool, Subagent) for toolset in tool.agent._toolsets_in_tree()]
        return self._toolsets + below

    def _define(self) -> Definition:
        with self._defining:
            if self._definition is None:
                options = self._options | {"request": self._options["request"] or {}}
                given: Json = {name: options[name] for name in _DEFINING_OPTIONS}
                self._definition = define(**given, output=self._output, on_cloud=is_cloud(options["client"]))
            return self._definition

    def _open(self) -> Writer:
        if self._writer is None or self._writer.pid != os.getpid():
            writer = writer_for(open_store(self.store))
            if self._writer is None or self._writer.pid != os.getpid():  # Or another thread was quicker.
                self._writer = writer
        return self._writer

    async def _own_writer(self) -> Writer:
        is_open = self._writer and self._writer.pid == os.getpid()
        return self._open() if is_open else await in_thread(self._open)

    async def _place(self) -> tuple[Writer, Group | None]:
        """Where runs go: into the workflow or eval that is open, or else into the agent's own store."""
        trial = current_trial()
        if not (flow := current_workflow()):
            return await self._own_writer(), None
        group = await flow.group(self._open)
        both_in_memory = self.store == group.writer.store.location == MEMORY
        must_be_the_same = self.store is not None and not both_in_memory and not trial
        if must_be_the_same and await self._own_writer() is not group.writer:
            raise SetupError(f"{self.name} has another store than its workflow; give the workflow that store=.")
        return group.writer, group

    async def _store(self) -> Store:
        return (await self._place())[0].store

    async def _decide(self, run_id: str, call_id: str, verdict: Any, **details: Any) -> None:
        await in_thread(control.decide, await self._store(), _own_id(run_id), call_id, verdict, **details)

    async def _engine(self, parent: Scope | None = None) -> tuple[Engine, Group | None]:
        """Credentials and the store are looked for on first use, so that defining an agent needs neither."""
        if only_defining.get():
            raise SetupError('it starts a run when it is imported; put that under `if __name__ == "__main__":`')
        options, trial = self._options, current_trial()
        if trial and trial.player:
            transport = trial.player
        else:
            transport = self._connection.below(parent.transport) if parent else self._connection.transport()
        definition = self._definition or await in_thread(self._define)
        writer, group = (parent.journal.writer, None) if parent else await self._place()
        if not parent:
            refuse_stragglers()
        retries = options["retries"] or (parent.retries if parent else _RETRIES)
        make_deps = partial(call_factory, options["deps"]) if options["deps"] else None
        engine = Engine(
            self.name, definition, self.limits, self._hooks, retries, options["rates"],
            make_deps, self._source, writer, transport, self._changes_model,
        )  # fmt: skip
        return trial.stubbed(engine) if trial else engine, group


def _copied(value: Any) -> Any:
    """Lists and dicts are copied at every depth. The tools and other objects in them stay the same ones."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_copied(item) for item in value]
    return set(value) if isinstance(value, set) else value


def _placed(task: Task, group: Group | None) -> Task:
    """The task with what it takes from the code that starts it: an owner, and in an eval, ids of the trial's own."""
    if task.owner is None and (owner := _inherited_owner(group)):
        task = replace(task, owner=owner)
    if trial := current_trial():
        run_id = task.run_id and trial.new_id(task.run_id)
        task = replace(task, run_id=run_id, after=task.after and trial.own_id(task.after))
    return task


def _inherited_owner(group: Group | None) -> str | None:
    return current_owner() or (group.owner if group else None)


def _own_id(run_id: str) -> str:
    trial = current_trial()
    return trial.own_id(run_id) if trial else run_id


def _task(prompt: Prompt, options: RunOptions) -> Task:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    after, context, run_id = options.get("after"), options.get("context"), options.get("run_id")
    if not isinstance(context, str | None):
        raise SetupError(f"context= takes text, not {type(context).__name__}; objects for tools go in deps=")
    if not isinstance(owner := options.get("owner"), str | None):
        raise SetupError(f"owner= takes text, not {type(owner).__name__}")
    if run_id is not None:
        check_id(run_id)
    context = well_formed(context) if context and context.strip() else None
    after = after.id if isinstance(after, Run) else after
    return Task(prompt_blocks(prompt), run_id, after, context, well_formed(owner))


def _unless_unfinished(run: Run[Output]) -> Run[Output]:
    if run.status in ("stopped", "failed"):
        raise RunError(run)
    return run
