"""An agent's options, and the things that are opened for it on first use: its toolsets, store and connection."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct, structs

from goppi.claude.headers import checked_headers, merged, secrets_in
from goppi.claude.models import Effort, lookup
from goppi.claude.prices import Rates
from goppi.claude.retries import Retries
from goppi.claude.setup import Cache
from goppi.claude.transports import connect
from goppi.claude.transports.base import Transport, is_cloud
from goppi.core.errors import SetupError
from goppi.core.limits import Limits
from goppi.core.values import Json, well_formed
from goppi.runtime.active_run import ActiveRun, call_factory
from goppi.runtime.definition import Definition, define
from goppi.runtime.engine import Engine
from goppi.runtime.groups.group import Group
from goppi.runtime.hooks import HookChain
from goppi.runtime.threads import in_thread
from goppi.runtime.trial import current_trial
from goppi.runtime.workflows import check_workflow_is_open, current_workflow
from goppi.runtime.writer import Writer, writer_for
from goppi.store.locations import MEMORY, open_store
from goppi.tools.output import OutputType
from goppi.tools.toolbox import connecting, gather

log = logging.getLogger("goppi")
_DEFAULT_RETRIES = Retries()
# This is set while a file is imported only to find its agents. They must then neither spend money nor have effects.
only_defining: ContextVar[bool] = ContextVar("goppi_only_defining", default=False)


class AgentOptions(Struct, frozen=True, kw_only=True):
    """The arguments of `Agent`, after `checked_options`. docs/reference.md explains them."""

    name: str
    model: str
    system: str | Sequence[Json] | None
    tools: list[Any]
    limits: Limits
    effort: Effort | None
    thinking: bool | None
    max_tokens: int
    output: Any
    deps: Callable[[str | None], Any] | None
    hooks: object
    store: str | os.PathLike[str] | None
    base_url: str | None
    api_key: str | None
    headers: dict[str, str]
    client: object
    request: Json | None
    betas: Sequence[str]
    cache: Cache
    retries: Retries | None
    rates: Rates | None
    pin: Sequence[str]
    compact_at: int | None

    def __repr__(self) -> str:
        return f"AgentOptions(name={self.name!r}, ...)"  # The key and the headers must not reach a log.

    def merged_with(self, changes: Json) -> Json:
        """The arguments for another agent. `client=` and `base_url=` each remove the other."""
        kept = structs.asdict(self)
        if "client" in changes:
            del kept["base_url"], kept["api_key"]
        elif "base_url" in changes:
            del kept["client"]
        if changes.get("client") is not None and self.client is None:
            # Like the key, a credential in a header was meant for the server that the client now replaces.
            kept["headers"] = {name: value for name, value in self.headers.items() if not secrets_in({name: value})}
        return kept | changes


def checked_options(given: Json) -> AgentOptions:
    """The options that go into a request are checked later, when the setup is built."""
    for option, kind in (("name", str), ("model", str), ("limits", Limits), ("retries", Retries), ("rates", Rates)):
        value = given[option]
        if not isinstance(value, kind) and (value is not None or kind is str):
            raise SetupError(f"{option}={value!r:.80}: give a {kind.__name__}")
    if given["deps"] is not None and not callable(given["deps"]):
        raise SetupError("Agent(deps=) takes a function of the run's owner; give a value as run(deps=)")
    if given["client"] is not None and (given["base_url"] or given["api_key"]):
        raise SetupError("client= brings its own address and credentials; leave out base_url= and api_key=")
    checked: Json = given | {
        "name": well_formed(given["name"]),
        "limits": given["limits"] or Limits(),
        "headers": checked_headers(given["headers"]),
        "tools": gather(given["tools"]),
        "hooks": list(given["hooks"]) if isinstance(given["hooks"], Iterable) else given["hooks"],
    }
    # These are read again by `replace` and when a toolset connects. By then the caller may have changed its own lists.
    for option in ("system", "tools", "pin", "request", "betas"):
        checked[option] = _copied(checked[option])
    return AgentOptions(**checked)


def _copied(value: Any) -> Any:
    """Lists and dicts are copied at every depth. The tools and other objects in them stay the same ones."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_copied(item) for item in value]
    return set(value) if isinstance(value, set) else value


class _Address(NamedTuple):
    """The arguments of `connect`."""

    client: object
    base_url: str | None
    api_key: str | None
    headers: dict[str, str]


_addresses: WeakKeyDictionary[Transport, _Address] = WeakKeyDictionary()


def _connect(address: _Address) -> Transport:
    transport = connect(*address)
    if transport is not address.client:  # An entry whose value refers to its own key would never be freed.
        _addresses[transport] = address
    return transport


class AgentConfig:
    """All that is behind one `Agent`. The rest of goppi gets it from `goppi.agent.config_of`.

    Credentials and the store are looked for on first use, so that defining an agent needs neither.
    """

    def __init__(self, options: AgentOptions) -> None:
        self.options = options
        self.toolsets = connecting(options.tools)  # Those that must connect before their tools are known.
        self.output = None if options.output in (None, str) else OutputType(options.output)
        self.hooks = HookChain(options.hooks)
        self.has_own_address = bool(options.client or options.base_url or options.api_key)
        self.source: str | None = None  # Where the CLI loaded the agent from.
        self.changes_model = False  # A model that was given to `replace` also applies to the runs that are resumed.
        self.known_definition: Definition | None = None  # It is None until the toolsets have connected.
        self._definition_lock = threading.Lock()
        self._writer: Writer | None = None
        self._transport: Transport | None = None
        self._transports_by_parent: WeakKeyDictionary[Transport, Transport] = WeakKeyDictionary()
        if options.limits.tokens and not lookup(options.model).task_budget:
            log.warning("%s has no task budget, so Limits(tokens=) is not sent", options.model)
        if not self.toolsets:
            self.definition()

    def inherit(self, original: AgentConfig, changes: Json) -> None:
        """Call this on an agent that `replace` has made."""
        self.source = original.source
        self.changes_model = original.changes_model or "model" in changes
        if "store" not in changes:
            self._writer = original._writer

    def definition(self) -> Definition:
        """This blocks while a toolset connects."""
        with self._definition_lock:
            if self.known_definition is None:
                options = self.options
                self.known_definition = define(
                    model=options.model,
                    system=options.system,
                    tools=options.tools,
                    pin=options.pin,
                    output=self.output,
                    on_cloud=is_cloud(options.client),
                    max_tokens=options.max_tokens,
                    effort=options.effort,
                    thinking=options.thinking,
                    cache=options.cache,
                    request=options.request or {},
                    betas=options.betas,
                    compact_at=options.compact_at,
                )
            return self.known_definition

    # The connection. Each transport is kept, so that all runs share its sockets.

    def transport(self) -> Transport:
        options = self.options
        if self._transport is None:
            self._transport = _connect(_Address(options.client, options.base_url, options.api_key, options.headers))
        return self._transport

    def _subagent_transport(self, parent: Transport) -> Transport:
        """A subagent that names no server or key uses its parent's, and adds its own headers to the parent's."""
        if self.has_own_address:
            return self.transport()
        if not self.options.headers or parent not in _addresses:  # A scripted model has no HTTP headers.
            return parent
        if parent not in self._transports_by_parent:
            address = _addresses[parent]
            headers = merged(address.headers, self.options.headers)
            self._transports_by_parent[parent] = _connect(address._replace(headers=headers))
        return self._transports_by_parent[parent]

    # The store.

    def writer(self) -> Writer:
        """The writer of the agent's own store. This blocks while the store opens."""
        if not self._has_writer():
            writer = writer_for(open_store(self.options.store))
            if not self._has_writer():  # Another thread may have been quicker.
                self._writer = writer
        assert self._writer
        return self._writer

    async def awriter(self) -> Writer:
        return self.writer() if self._has_writer() else await in_thread(self.writer)

    def close_store(self) -> None:
        """The store really closes when nothing else uses it. One in memory stays, because it could not be reopened."""
        if self.options.store != MEMORY:
            self._writer = None

    def _has_writer(self) -> bool:
        return self._writer is not None and self._writer.pid == os.getpid()

    async def destination(self) -> tuple[Writer, Group | None]:
        """Where runs go now: into the workflow or eval that is open, or else into the agent's own store."""
        trial = current_trial()
        if not (workflow := current_workflow()):
            return await self.awriter(), None
        group = await workflow.group(self.writer)
        store = self.options.store
        both_in_memory = store == group.writer.store.location == MEMORY
        must_be_the_same = store is not None and not both_in_memory and not trial
        if must_be_the_same and await self.awriter() is not group.writer:
            name = self.options.name
            raise SetupError(f"{name} has another store than its workflow; give the workflow that store=.")
        return group.writer, group

    async def engine(self, parent: ActiveRun | None = None) -> tuple[Engine, Group | None]:
        """The engine for a run that starts now, and the group that the run belongs to. `parent` is for a subagent."""
        if only_defining.get():
            raise SetupError('it starts a run when it is imported; put that under `if __name__ == "__main__":`')
        options = self.options
        trial = current_trial()
        if trial and trial.replay:
            transport = trial.replay
        elif parent:
            transport = self._subagent_transport(parent.transport)
        else:
            transport = self.transport()
        definition = self.known_definition or await in_thread(self.definition)
        if parent:
            writer, group = parent.journal.writer, None
        else:
            writer, group = await self.destination()
            check_workflow_is_open()
        engine = Engine(
            name=options.name,
            definition=definition,
            limits=options.limits,
            hooks=self.hooks,
            retries=options.retries or (parent.retries if parent else _DEFAULT_RETRIES),
            rates=options.rates,
            make_deps=partial(call_factory, options.deps) if options.deps else None,
            source=self.source,
            writer=writer,
            transport=transport,
            changes_model=self.changes_model,
        )
        return (trial.stubbed(engine) if trial else engine), group
