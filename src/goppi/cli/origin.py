"""What a run records about the command that started it, so that a later command can build the same agent."""

import msgspec

from goppi.store.base import Stored


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """It is stored as JSON in `Started.source`."""

    agent: str | None = None  # FILE.py:NAME. It is None for the default agent and for the demo.
    folder: str | None = None  # The folder that the default agent reads.
    demo: bool = False
    live: bool = False
    model: str | None = None
    base_url: str | None = None  # Without this, the run of a local model would be resumed on Anthropic's server.

    @property
    def is_scripted(self) -> bool:
        return self.demo and not self.live and not self.base_url


def origin_of(stored: Stored) -> Origin | None:
    """None for a run that was started from Python."""
    source = stored.started.source
    return msgspec.json.decode(source, type=Origin) if source else None
