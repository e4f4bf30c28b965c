"""What the parts of the loop share while they advance one run."""

import inspect
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from goppi.claude.errors import Retries
from goppi.claude.prices import Pricer
from goppi.claude.request import ONE_HOUR, Template
from goppi.claude.transports.base import Transport
from goppi.core.errors import SetupError
from goppi.core.events import Event
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Json, digest
from goppi.runtime.hooks import HookChain
from goppi.runtime.journal import Journal
from goppi.runtime.tree import Node
from goppi.tools.context import Context
from goppi.tools.output import OutputType
from goppi.tools.tool import Tool

log = logging.getLogger("goppi")
OnEvent = Callable[[Event], object]


def check_listener(on_event: OnEvent | None) -> None:
    if inspect.iscoroutinefunction(on_event):
        raise SetupError("on_event= takes a plain function; for async code use `async for ... in astream()`")


def tell(on_event: OnEvent | None, event: Event) -> None:
    if on_event is not None:
        try:
            on_event(event)
        except Exception:
            log.exception("on_event raised; the run goes on")


@dataclass(slots=True)
class Scope:
    journal: Journal
    state: State
    template: Template
    transport: Transport
    pricer: Pricer
    node: Node
    retries: Retries
    tools: dict[str, Tool[..., Any]]  # Those that the run began with, and that still are as they were.
    output: OutputType | None
    hooks: HookChain
    deps: Any
    on_event: OnEvent | None
    is_last: bool  # No message is expected to continue the run.
    expects_long_waits: bool = False  # Going by the agent's recent runs.
    is_screened: bool = False  # The `before_run` hooks have just seen its prompt.
    last_stored_result: tuple[str, str] = ("", "")  # Its digest and text, since a model reads one several times.

    def wants_one_hour(self) -> bool:
        setup = self.template.setup
        chosen = setup.marker == ONE_HOUR
        if not self.state.next_without().isdisjoint(("one_hour", "cache")):
            return False
        return setup.markers > 0 and (chosen or self.expects_long_waits or self.state.cache.wants_one_hour(time.time()))

    def emit(self, event: Event) -> None:
        tell(self.on_event, event)

    def tool(self, name: str, input: Json) -> Tool[..., Any] | None:
        tool = self.tools.get(name)
        return tool and tool.for_input(input)

    def context(self, idempotency_key: str = "") -> Context:
        return Context(self.deps, self.journal.run_id, idempotency_key, self.state.started.owner)

    def idempotency_key(self, turn: int, call_id: str) -> str:
        return digest([self.journal.run_id, self.state.started.at, turn, call_id])

    def snapshot(self) -> Run[Any]:
        return self.state.snapshot(self.output.parse if self.output else None, below=self.node.pending())


current_scope: ContextVar[Scope | None] = ContextVar("goppi_scope", default=None)
