"""A run that this process is advancing: all that the parts of the loop share."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from goppi.claude.prices import Pricer
from goppi.claude.request import ONE_HOUR, Template
from goppi.claude.retries import Retries
from goppi.claude.transports.base import Transport
from goppi.core.compaction import ContextSizes
from goppi.core.entries import SetupChanged
from goppi.core.events import Event
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Json
from goppi.runtime.hooks import HookChain
from goppi.runtime.journal import Journal
from goppi.runtime.listener import OnEvent, tell
from goppi.runtime.threads import call_user
from goppi.runtime.tree import TreeNode
from goppi.tools.context import Context
from goppi.tools.output import OutputType
from goppi.tools.tool import Tool


@dataclass(frozen=True, kw_only=True)
class PreparedSetup:
    """A setup with all that follows from it. These parts always change together."""

    template: Template
    pricer: Pricer
    tools: dict[str, Tool[..., Any]]  # Only the setup's tools that the agent still has, with the same schema.
    output: OutputType | None

    @cached_property
    def context_sizes(self) -> ContextSizes:
        return self.template.context_sizes(self.pricer)


@dataclass(slots=True, kw_only=True)
class ActiveRun:
    journal: Journal
    state: State
    node: TreeNode
    prepared: PreparedSetup  # It always belongs to `state.setup`.
    transport: Transport
    retries: Retries
    hooks: HookChain
    deps: Any
    on_event: OnEvent | None
    is_last: bool  # No message is expected to continue the run.
    expects_long_waits: bool = False  # The agent's recent runs have waited longer than the short cache lasts.
    last_stored_result: tuple[str, str] = ("", "")  # A digest and its text. A model often reads one several times.

    @property
    def template(self) -> Template:
        return self.prepared.template

    @property
    def pricer(self) -> Pricer:
        return self.prepared.pricer

    @property
    def tools(self) -> dict[str, Tool[..., Any]]:
        return self.prepared.tools

    def change_model(self, prepared: PreparedSetup) -> None:
        """Later requests are built, priced and sized for this setup."""
        template = prepared.template
        model = template.setup.model
        self.journal.attach(template.digest, template.encoded)
        why = f"it goes on with {model}"
        self.journal.record(SetupChanged(at=time.time(), setup=template.digest, why=why, model=model))
        self.prepared = prepared

    def wants_one_hour(self) -> bool:
        """Whether the next request should use the one-hour cache."""
        setup = self.template.setup
        if not setup.markers or not self.state.next_without().isdisjoint(("one_hour", "cache")):
            return False
        return setup.marker == ONE_HOUR or self.expects_long_waits or self.state.cache.wants_one_hour(time.time())

    def tell(self, event: Event) -> None:
        """Only for an event that no entry gives. The journal's listener tells the others."""
        tell(self.on_event, event)

    def tool(self, name: str, input: Json) -> Tool[..., Any] | None:
        tool = self.prepared.tools.get(name)
        return tool and tool.for_input(input)

    def context(self, idempotency_key: str = "") -> Context:
        return Context(
            deps=self.deps, run_id=self.journal.run_id, idempotency_key=idempotency_key, owner=self.state.started.owner
        )

    def snapshot(self) -> Run[Any]:
        output = self.prepared.output
        return self.state.snapshot(output.parse if output else None, below=self.node.pending())


# The run whose loop, tool or hook is running now.
current_run: ContextVar[ActiveRun | None] = ContextVar("goppi_run", default=None)
# While a `deps` factory runs, this has the run in which it was called and the owner that it was given.
_factory: ContextVar[tuple[ActiveRun | None, str | None] | None] = ContextVar("goppi_deps_factory", default=None)


def current_owner() -> str | None:
    """The owner of the run whose tool, hook or `deps` factory is calling. A run that it starts has the same owner."""
    run = current_run.get()
    factory = _factory.get()
    if factory and factory[0] is run:  # Otherwise a run has started inside the factory, and that run is calling.
        return factory[1]
    return run.state.started.owner if run else None


async def call_factory(make_deps: Callable[[str | None], Any], owner: str | None) -> Any:
    """A `deps` factory is called before its run is active, so the owner is kept here in the meantime."""
    outer = _factory.set((current_run.get(), owner))
    try:
        return await call_user(make_deps, owner)
    finally:
        _factory.reset(outer)
