"""Agents over HTTP. See docs/service.md."""

from typing import TYPE_CHECKING, Any

from goppi.core.errors import needs_extra
from goppi.service.access import Caller
from goppi.service.local import LocalScheduler
from goppi.service.webhooks import Webhook

__all__ = ["Caller", "LocalScheduler", "Webhook", "create_app"]

if TYPE_CHECKING:
    from goppi.service.app import create_app
else:

    def __getattr__(name: str) -> Any:
        """Loaded on first use, since a worker needs no FastAPI."""
        if name != "create_app":
            raise AttributeError(f"module 'goppi.service' has no attribute {name!r}")
        with needs_extra("serve", "The service"):
            from goppi.service.app import create_app
        return create_app
