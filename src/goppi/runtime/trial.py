"""What an agent needs to know when it runs inside an eval, even if a tool or a hook has started it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from goppi.claude.transports.base import Transport
from goppi.core.errors import SetupError
from goppi.runtime.engine import Engine


class TrialGuard(ABC):
    """Keeps the runs of one trial apart from real runs, and from those of other trials.

    Args:
        run_id: The id of the trial's own run. The id of every other run of the trial begins with it.
        replay: In a replay, the transport of every agent.
    """

    def __init__(self, run_id: str, replay: Transport | None) -> None:
        self.run_id = run_id
        self.replay = replay
        self._names: dict[str, str] = {}

    @abstractmethod
    def stubbed(self, engine: Engine) -> Engine:
        """The same agent, with tools that ask the case before they run."""

    def new_id(self, name: str) -> str:
        """The id to store in place of one that the user's code chose, such as "daily". A real run may need that one."""
        return self.find(name) or self._names.setdefault(name, f"{self.run_id}.named.{name}")

    def find(self, run_id: str) -> str | None:
        """The stored id, or None if the run is not one of this trial's."""
        return run_id if f"{run_id}.".startswith(f"{self.run_id}.") else self._names.get(run_id)

    def own_id(self, run_id: str) -> str:
        """The stored id of a run that is about to be continued or changed."""
        if found := self.find(run_id):
            return found
        raise SetupError(f"Run {run_id} is not a part of this eval, which may read it but not continue or change it.")


# An eval sets this to None outside its trials. So it has no value only where the eval's context has been lost.
_current: ContextVar[TrialGuard | None] = ContextVar("goppi_trial")
_only_an_eval = threading.Event()


def current_trial() -> TrialGuard | None:
    try:
        return _current.get()
    except LookupError:
        if _only_an_eval.is_set():
            raise SetupError(
                "An agent was used in a thread that is outside the eval, where its effects would be real. "
                "Call it through contextvars.copy_context().run, or use asyncio.to_thread or agent.map."
            ) from None
        return None


@contextmanager
def in_trial(trial: TrialGuard | None) -> Iterator[None]:
    outer = _current.set(trial)
    try:
        yield
    finally:
        _current.reset(outer)


@contextmanager
def only_an_eval() -> Iterator[None]:
    """Use this in a process that only runs an eval. A run in a thread without the eval's context is then refused."""
    _only_an_eval.set()
    try:
        yield
    finally:
        _only_an_eval.clear()
