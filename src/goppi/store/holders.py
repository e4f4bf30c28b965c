"""The tokens with which processes claim runs, and whether a token's process is alive.

A token is `name/counter/fence`. The name is that of its process, and has the form `pid-random-machine`.
"""

import itertools
import os
from abc import ABC, abstractmethod
from pathlib import Path

from goppi.core.values import digest
from goppi.store.base import ProcessState, fence

_own_names: set[str] = set()  # A process gets a new name for each store object that it makes.


class Holders(ABC):
    """Each database has its own way to show that a process is present, which a subclass provides."""

    _state_when_absent: ProcessState = "unreachable"

    def __init__(self) -> None:
        self._name = ""
        self._tokens: set[str] = set()
        self._counter = itertools.count()

    @abstractmethod
    def _register(self) -> None:
        """Give this process its `_name`, and let other processes see that it is present."""

    @abstractmethod
    def _is_present(self, name: str) -> bool: ...

    def new_token(self) -> str:
        if not self._name:
            self._register()
        rank = ".".join(f"{part:d}" for part in fence.get() or ())
        token = f"{self._name}/{next(self._counter)}/{rank}"
        self._tokens.add(token)
        return token

    def drop_token(self, token: str) -> None:
        self._tokens.discard(token)

    def is_alive(self, token: str | None, seen: dict[str, bool] | None = None) -> bool:
        """`seen` caches which other processes are present. Read the tokens first, or a new one may look dead."""
        if token is None:
            return False
        if (name := token.partition("/")[0]) == self._name:
            return token in self._tokens
        seen = {} if seen is None else seen
        if name not in seen:
            seen[name] = self._is_present(name)
        return seen[name]

    def process_state(self, token: str) -> ProcessState:
        name = token.partition("/")[0]
        # A forked child inherits the set, so the process id is compared too.
        is_own = name in _own_names and process_of(token) == str(os.getpid())
        if is_own or self._is_present(name):
            return "alive"
        return "ended" if _has_ended_on_this_machine(name) else self._state_when_absent

    def reset_after_fork(self) -> None:
        """Call this in a forked child, which must not use its parent's name and tokens."""
        self._name = ""
        self._tokens.clear()


def new_name() -> str:
    name = f"{os.getpid()}-{os.urandom(6).hex()}-{_machine()}"
    _own_names.add(name)
    return name


def _machine() -> str:
    """A string that is equal for processes that see the same process ids. It is empty if that cannot be known."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest([boot, os.readlink("/proc/self/ns/pid")])[:12]
    except OSError:
        return ""


def _has_ended_on_this_machine(name: str) -> bool:
    machine = _machine()
    if not (machine and name.endswith(f"-{machine}")):
        return False
    try:
        os.kill(int(process_of(name)), 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def process_of(token: str) -> str:
    return token.partition("-")[0]


def outranks(token: str, holder: str) -> bool:
    """A token without a fence does not come from a scheduler, so it cannot be compared."""
    theirs = _fence_of(holder)
    return bool(theirs) and _fence_of(token) > theirs


def _fence_of(token: str) -> list[int]:
    return [int(part) for part in token.rpartition("/")[2].split(".") if part]
