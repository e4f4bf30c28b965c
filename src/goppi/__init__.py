"""goppi runs Claude agents in production: bounded, journalled and cheap by default."""

# Each name is imported on first use, so that a CLI command pays only for what it needs.
lazy from goppi.agent import Agent
lazy from goppi.claude.prices import Rates
lazy from goppi.claude.retries import Retries
lazy from goppi.core.entries import Usage
lazy from goppi.core.errors import Conflict, GoppiError, NotFound, SetupError, StoreError
lazy from goppi.core.events import Event
lazy from goppi.core.limits import Limits
lazy from goppi.core.run import Call, Run, RunError, Turn
lazy from goppi.runtime.hooks import Deny, Hooks
lazy from goppi.runtime.workflows import Workflow, workflow
lazy from goppi.tools.content import Document, Image
lazy from goppi.tools.context import Context, OutcomeUnknown, ToolError
lazy from goppi.tools.tool import Tool, tool

__all__ = [
    "Agent",
    "Call",
    "Conflict",
    "Context",
    "Deny",
    "Document",
    "Event",
    "GoppiError",
    "Hooks",
    "Image",
    "Limits",
    "NotFound",
    "OutcomeUnknown",
    "Rates",
    "Retries",
    "Run",
    "RunError",
    "SetupError",
    "StoreError",
    "Tool",
    "ToolError",
    "Turn",
    "Usage",
    "Workflow",
    "tool",
    "workflow",
]
