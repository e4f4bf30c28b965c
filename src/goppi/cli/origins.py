"""What the CLI records of how it started a run, and the commands that it suggests for one."""

import shlex
import shutil
import sys
from dataclasses import dataclass

import msgspec

from goppi.core.run import resume_command
from goppi.store.base import Stored
from goppi.store.locations import without_password


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """Enough to build the agent again. With the server, or a local model's run would be resumed at Anthropic's."""

    agent: str | None = None  # FILE.py:NAME; none for the default agent and the demo's.
    folder: str | None = None  # The default agent's.
    demo: bool = False
    live: bool = False
    model: str | None = None
    base_url: str | None = None

    @property
    def is_scripted(self) -> bool:
        return self.demo and not self.live and not self.base_url


def origin_of(stored: Stored) -> Origin | None:
    """None for a run that was started from Python."""
    return msgspec.json.decode(source, type=Origin) if (source := stored.started.source) else None


def _program() -> list[str]:
    """After `make demo`, or from a virtual environment that is not active, `goppi` is not on the path."""
    if shutil.which("goppi"):
        return ["goppi"]
    return [sys.executable, "-m", "goppi"] if sys.argv[0].endswith("__main__.py") else [sys.argv[0]]


@dataclass(frozen=True)
class Hints:
    """Commands that work when they are pasted."""

    store: object = None
    agent: str | None = None  # Needed to resume a run that has no origin.

    @classmethod
    def of(cls, stored: Stored, store: object, agent: str | None = None) -> "Hints":
        return cls(store, None if origin_of(stored) else agent or "FILE.py:NAME")

    def command(self, *words: str) -> str:
        return shlex.join([*_program(), *words]) + self._store_option()

    def resume(self, run_id: str, reason: str | None = None) -> str:
        agent = f" {shlex.quote(self.agent)}" if self.agent else ""
        command = shlex.join(_program()) + resume_command(run_id, reason).removeprefix("goppi")
        return command + agent + self._store_option()

    def _store_option(self) -> str:
        return f" --store {shlex.quote(without_password(str(self.store)))}" if self.store else ""
