"""Tokens, which hold runs. One reads `process/counter/fence`, and is alive for as long as its process is."""

import itertools
import os
from abc import ABC, abstractmethod
from pathlib import Path

from goppi.core.values import digest
from goppi.store.base import ProcessState, fence

_own_names: set[str] = set()  # A process takes a new name each time that it opens a store afresh.


class Holders(ABC):
    _when_absent: ProcessState = "unreachable"  # What is known of a process that is not present.

    def __init__(self) -> None:
        self._name = ""
        self._tokens: set[str] = set()
        self._counter = itertools.count()

    @abstractmethod
    def _announce(self) -> None:
        """Give this process its `_name`, and let others see that it is there."""

    @abstractmethod
    def _is_present(self, name: str) -> bool: ...

    def new_token(self) -> str:
        if not self._name:
            self._announce()
        order = fence.get()
        token = f"{self._name}/{next(self._counter)}/{'.'.join(f'{part:d}' for part in order) if order else ''}"
        self._tokens.add(token)
        return token

    def drop_token(self, token: str) -> None:
        self._tokens.discard(token)

    def is_alive(self, token: str | None, seen: dict[str, bool] | None = None) -> bool:
        """`seen` remembers other processes, for tokens that were all read before the first call."""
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
        return "ended" if _has_left_this_machine(name) else self._when_absent

    def disown(self) -> None:
        """In a forked child, which would otherwise pass for its parent."""
        self._name = ""
        self._tokens.clear()


def new_name() -> str:
    name = f"{os.getpid()}-{os.urandom(6).hex()}-{_machine()}"
    _own_names.add(name)
    return name


def _machine() -> str:
    """Equal for processes that see the same process ids. Empty where the system does not tell."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest([boot, os.readlink("/proc/self/ns/pid")])[:12]
    except OSError:
        return ""


def _has_left_this_machine(name: str) -> bool:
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
    """Only where both have a fence: a scheduler's order says nothing about those who work without it."""
    ours, theirs = ([int(part) for part in t.rpartition("/")[2].split(".") if part] for t in (token, holder))
    return bool(theirs) and ours > theirs
