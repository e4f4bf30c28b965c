"""goppi runs Claude agents in production: bounded, journalled and cheap by default."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that a CLI command pays only for what it needs.
_HOMES = {
    "agent": ["Agent"],
    "claude.errors": ["Retries"],
    "claude.prices": ["Rates"],
    "core.entries": ["Usage"],
    "core.errors": ["Conflict", "GoppiError", "NotFound", "SetupError", "StoreError"],
    "core.events": ["Event"],
    "core.limits": ["Limits"],
    "core.run": ["Call", "Run", "RunError", "Turn"],
    "runtime.hooks": ["Deny", "Hooks"],
    "runtime.workflows": ["Workflow", "workflow"],
    "tools.context": ["Context", "OutcomeUnknown", "ToolError"],
    "tools.content": ["Document", "Image"],
    "tools.tool": ["Tool", "tool"],
}

if TYPE_CHECKING:
    from goppi.agent import Agent as Agent
    from goppi.claude.errors import Retries as Retries
    from goppi.claude.prices import Rates as Rates
    from goppi.core.entries import Usage as Usage
    from goppi.core.errors import Conflict as Conflict
    from goppi.core.errors import GoppiError as GoppiError
    from goppi.core.errors import NotFound as NotFound
    from goppi.core.errors import SetupError as SetupError
    from goppi.core.errors import StoreError as StoreError
    from goppi.core.events import Event as Event
    from goppi.core.limits import Limits as Limits
    from goppi.core.run import Call as Call
    from goppi.core.run import Run as Run
    from goppi.core.run import RunError as RunError
    from goppi.core.run import Turn as Turn
    from goppi.runtime.hooks import Deny as Deny
    from goppi.runtime.hooks import Hooks as Hooks
    from goppi.runtime.workflows import Workflow as Workflow
    from goppi.runtime.workflows import workflow as workflow
    from goppi.tools.content import Document as Document
    from goppi.tools.content import Image as Image
    from goppi.tools.context import Context as Context
    from goppi.tools.context import OutcomeUnknown as OutcomeUnknown
    from goppi.tools.context import ToolError as ToolError
    from goppi.tools.tool import Tool as Tool
    from goppi.tools.tool import tool as tool
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"goppi.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'goppi' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
