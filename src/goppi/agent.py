"""The public face. It checks options and wires the parts together; the work is in `runtime`."""

import logging
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any, Generic, Self, TypeAlias, TypedDict, Unpack

from typing_extensions import TypeVar

from goppi.claude.failures import Retries
from goppi.claude.models import DEFAULT_MODEL, Effort, lookup
from goppi.claude.prices import Rates
from goppi.claude.request import Template
from goppi.claude.setup import DEFAULT_MAX_TOKENS, Cache, build_setup
from goppi.claude.transport import connect
from goppi.core import notes
from goppi.core.errors import SetupError
from goppi.core.events import Event
from goppi.core.limits import Limits
from goppi.core.run import Run, RunError
from goppi.core.values import Json, encode, text_block, well_formed
from goppi.runtime import blocking, control
from goppi.runtime.hooks import HookChain
from goppi.runtime.opening import Engine
from goppi.runtime.scope import OnEvent, check_listener
from goppi.runtime.threads import in_thread
from goppi.runtime.writer import Writer, writer_for
from goppi.store.locations import open_store
from goppi.tools.output import OutputType
from goppi.tools.results import Document, Image, prompt_blocks
from goppi.tools.toolbox import Toolbox

log = logging.getLogger("goppi")
Output = TypeVar("Output", default=str)
Prompt: TypeAlias = str | Sequence[str | Json | Image | Document]


class RunOptions(TypedDict, total=False):
    deps: Any  # For tools and hooks, as `Context.deps`. Never stored.
    context: str | None  # Changing text, such as the time or the user. It goes behind the cached prefix.
    after: str | Run[Any] | None  # Continue the conversation of this run.
    run_id: str | None  # A run with this id that exists is resumed or returned, never started again.
    owner: str | None  # Whom the run is for. Stored, and given to the `deps` factory.


class Agent(Generic[Output]):
    """A model, its instructions and its tools. One agent serves any number of runs at once.

    Each method that does I/O has a coroutine twin with an `a` in front. See docs/reference.md for the options.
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
        client: object = None,
        request: Json | None = None,
        betas: Sequence[str] = (),
        cache: Cache = True,
        retries: Retries | None = None,
        rates: Rates | None = None,
    ) -> None:
        self._options = {key: value for key, value in locals().items() if key != "self"}
        for option, kind in (("name", str), ("model", str), ("limits", Limits), ("retries", Retries), ("rates", Rates)):
            if not isinstance(value := self._options[option], kind) and (value is not None or kind is str):
                raise SetupError(f"{option}={value!r:.80}: give a {kind.__name__}")
        if deps is not None and not callable(deps):
            raise SetupError("Agent(deps=) takes a function of the run's owner; give a value as run(deps=)")
        if client is not None and (base_url or api_key):
            raise SetupError("client= brings its own address and credentials; leave out base_url= and api_key=")
        self.name, self.model, self.limits, self.store = name, model, limits or Limits(), store
        toolbox = Toolbox(tools)
        self.tools = toolbox.tools
        self._options["tools"] = [*toolbox.server_tools, *toolbox.tools.values()]  # An iterator is spent by now.
        self._output = None if output in (None, str) else OutputType(output)
        self._hooks = HookChain(hooks)
        self._source: str | None = None
        self._writer: Writer | None = None
        self._engine: Engine | None = None

        accepts = lookup(model)
        if self.limits.tokens and not accepts.task_budget:
            log.warning("%s has no task budget, so Limits(tokens=) is not sent", model)
        blocks = [text_block(system)] if isinstance(system, str) else list(system or ())
        blocks = [block for block in blocks if block["text"].strip()]
        if self.tools:
            blocks.append(text_block(notes.LITERAL_ARGUMENTS))
        room, form = accepts.strict, self._output.strict if self._output else None
        if form and (form.optional > room.optional or form.unions > room.unions):
            form = None
        if self._output and not form:
            blocks.append(text_block(notes.OUTPUT_SCHEMA.format(schema=encode(self._output.schema).decode())))
        definitions = toolbox.definitions(
            tools=room.tools,
            optional=room.optional - (form.optional if form else 0),
            unions=room.unions - (form.unions if form else 0),
        )
        self._template = Template(
            build_setup(
                model=model,
                max_tokens=max_tokens,
                system=blocks,
                tools=definitions,
                schemas={name: tool.schema_digest for name, tool in self.tools.items()},
                output_format={"type": "json_schema", "schema": form.schema} if form else None,
                typed=self._output is not None,
                effort=effort,
                thinking=thinking,
                cache=cache,
                request=request or {},
                betas=betas,
            )
        )

    def replace(self, **options: Any) -> Self:
        """An agent like this one, with some options changed. `client=` and `base_url=` displace each other."""
        displaced = ("base_url", "api_key") if "client" in options else ("client",) if "base_url" in options else ()
        kept = {name: value for name, value in self._options.items() if name not in displaced}
        agent = type(self)(**kept | options)
        agent._source = self._source
        agent._writer = None if "store" in options else self._writer
        return agent

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r}, model={self.model!r}, tools={list(self.tools)})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.store != ":memory:":
            self._engine = self._writer = None  # The store closes once nothing else uses it.

    # Running. These raise `RunError` for a run that stopped or failed, and return one that is done or waiting.

    async def arun(
        self, prompt: Prompt, *, on_event: OnEvent | None = None, **options: Unpack[RunOptions]
    ) -> Run[Output]:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
        after, context = options.get("after"), options.get("context")
        if not isinstance(context, str | None):
            raise SetupError(f"context= takes text, not {type(context).__name__}; objects for tools go in deps=")
        blocks = prompt_blocks(prompt)
        run = await (await self._ready(on_event)).start(
            blocks,
            run_id=options.get("run_id"),
            after=after.id if isinstance(after, Run) else after,
            context=well_formed(context) if context and context.strip() else None,
            deps=options.get("deps"),
            owner=options.get("owner"),
            on_event=on_event,
        )
        return _unless_unfinished(run)

    async def aresume(
        self, run_id: str, *, limits: Limits | None = None, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        engine = await self._ready(on_event)
        return _unless_unfinished(await engine.resume(run_id, limits=limits, deps=deps, on_event=on_event))

    async def afork(
        self, run_id: str, turn: int, prompt: Prompt | None = None, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        blocks = [] if prompt is None else prompt_blocks(prompt)
        engine = await self._ready(on_event)
        return _unless_unfinished(await engine.fork(run_id, turn, blocks, deps=deps, on_event=on_event))

    def astream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        return blocking.aiterate(lambda on_event: self.arun(prompt, on_event=on_event, **options))

    def run(self, prompt: Prompt, *, on_event: OnEvent | None = None, **options: Unpack[RunOptions]) -> Run[Output]:
        """Run until the model has answered, or a call waits for a person."""
        return blocking.run(lambda sink: self.arun(prompt, on_event=sink, **options), on_event)

    def resume(
        self, run_id: str, *, limits: Limits | None = None, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        """Continue a run from wherever it was left, in any process. `limits` changes only the fields given."""
        return blocking.run(lambda sink: self.aresume(run_id, limits=limits, deps=deps, on_event=sink), on_event)

    def fork(
        self, run_id: str, turn: int, prompt: Prompt | None = None, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> Run[Output]:
        """A new run from the first `turn` turns of another. Repeating one of its effects needs approval."""
        return blocking.run(lambda sink: self.afork(run_id, turn, prompt, deps=deps, on_event=sink), on_event)

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Generator[Event, None, Run[Output]]:
        """The run's events; the last is `End`. Leaving early interrupts the run, which can be resumed."""
        return blocking.iterate(lambda on_event: self.arun(prompt, on_event=on_event, **options))

    # Looking and deciding. These need no API key.

    async def aget(self, run_id: str) -> Run[Output]:
        parse = self._output.parse if self._output else None
        return await in_thread(lambda: self._open().store.load(run_id).snapshot(parse))

    async def aapprove(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        await in_thread(lambda: control.decide(self._open().store, run_id, call_id, "approved", by=by, reason=reason))

    async def adeny(self, run_id: str, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        await in_thread(lambda: control.decide(self._open().store, run_id, call_id, "denied", by=by, reason=reason))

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
        store = (await in_thread(self._open)).store
        await in_thread(
            control.decide, store, run_id, call_id, "settled", by=by, reason=reason, result=result, is_error=is_error
        )

    async def acancel(self, run_id: str, *, by: str | None = None) -> None:
        await control.cancel(await in_thread(self._open), run_id, by)

    def get(self, run_id: str) -> Run[Output]:
        """The run as it is now, whatever its status."""
        return blocking.wait_for(self.aget(run_id))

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

    def _open(self) -> Writer:
        if self._writer is None or self._writer.pid != os.getpid():
            writer = writer_for(open_store(self.store))
            if self._writer is None or self._writer.pid != os.getpid():  # Or another thread was quicker.
                self._writer = writer
        return self._writer

    async def _ready(self, on_event: OnEvent | None) -> Engine:
        """Credentials and the store are looked for on first use, so that defining an agent needs neither."""
        check_listener(on_event)
        if self._engine is None or self._engine.writer.pid != os.getpid():
            options = self._options
            transport = connect(options["client"], options["base_url"], options["api_key"])
            self._engine = Engine(
                name=self.name,
                template=self._template,
                tools=self.tools,
                output=self._output,
                limits=self.limits,
                hooks=self._hooks,
                retries=options["retries"] or Retries(),
                rates=options["rates"],
                make_deps=options["deps"],
                source=self._source,
                writer=await in_thread(self._open),
                transport=transport,
            )
        return self._engine


def _unless_unfinished(run: Run[Output]) -> Run[Output]:
    if run.status in ("stopped", "failed"):
        raise RunError(run)
    return run
