"""Agents over HTTP. See docs/service.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from goppi.core.errors import needs_extra
from goppi.service.scheduler import LocalScheduler
from goppi.service.webhooks import Webhook

__all__ = ["Caller", "LocalScheduler", "Webhook", "create_app"]
# These are imported on first use, because they need FastAPI and a worker does not.
_HOMES = {"Caller": "goppi.service.auth", "create_app": "goppi.service.app"}

if TYPE_CHECKING:
    from goppi.service.app import create_app
    from goppi.service.auth import Caller
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'goppi.service' has no attribute {name!r}")
        with needs_extra("serve", "The service"):
            return getattr(import_module(_HOMES[name]), name)
