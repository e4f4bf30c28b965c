"""A run as users see it."""

import shlex
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
from msgspec import Struct

from goppi.core.entries import (
    Base,
    Compacted,
    Decided,
    Kind,
    Need,
    Outcome,
    Renewed,
    Repaired,
    RequestFailed,
    Split,
    Status,
    Usage,
)
from goppi.core.errors import GoppiError, SetupError
from goppi.core.limits import Limits
from goppi.core.values import Content, Effect, Json, describe

MAX_ID_LENGTH = 200
# How far a call has come. "decided" means that a person has denied or settled it, and "delegated" that a subagent's
# run works on it.
type Phase = Literal[
    "new", "awaiting_approval", "approved", "started", "awaiting_settlement", "decided", "delegated", "finished"
]


class Call(Struct):
    """One tool call. `input` is what the tool gets, after any hook."""

    id: str
    name: str
    input: Json
    effect: Effect | None = None
    needs: Need | None = None  # What a person must do, if the call waits for one.
    repeat: bool = False  # The same call may already have taken effect.
    decisions: list[Decided] = []
    idempotency_key: str | None = None  # It is set when a call that is not a read starts.
    started_at: float | None = None
    outcome: Outcome | None = None
    result: Content | None = None
    note: str | None = None
    seconds: float = 0
    stored: str | None = None  # It is set if `result` is an excerpt. `agent.result(call)` gives the whole text.
    child: str | None = None  # The id of the subagent's run that works on the call.
    run_id: str | None = None  # In `pending`: the id of the child that made the call, if a child did.
    stubbed: bool = False  # An eval gave its result, and it had no effect.
    phase: Phase = "new"

    @property
    def is_error(self) -> bool:
        return self.outcome not in (None, "ok")

    @property
    def text(self) -> str:
        """The result as plain text."""
        return describe(self.result or "")


class Turn(Struct, frozen=True, kw_only=True):
    """One reply of the model, with its calls."""

    number: int
    at: float
    model: str
    stop_reason: str
    request_id: str | None
    latency: float
    usage: Usage
    cost: float
    text: str
    content: list[Json]
    calls: list[Call]
    split: Split = Split()
    cache_miss: str | None = None  # If the turn paid again for cached tokens, this says why.


@dataclass(frozen=True, kw_only=True)
class Run[Output]:
    """A snapshot of a run. `reason` is one word for code, and `detail` a sentence for people.

    `cost`, `usage` and `pending` include those of its children.
    """

    id: str
    agent: str
    model: str
    status: Status
    reason: str | None
    cost: float
    cost_is_estimate: bool = field(repr=False)
    detail: str | None = field(repr=False)
    started_at: float = field(repr=False)
    prompt: str = field(repr=False)
    kind: Kind = field(repr=False)
    owner: str | None = field(repr=False)
    base: Base | None = field(repr=False)
    parent: str | None = field(repr=False)
    children: list[str] = field(repr=False)
    limits: Limits = field(repr=False)
    usage: Usage = field(repr=False)
    turns: list[Turn] = field(repr=False)
    broken_attempts: list[RequestFailed] = field(repr=False)
    repairs: list[Repaired] = field(repr=False)
    compactions: list[Compacted] = field(repr=False)
    renewals: list[Renewed] = field(repr=False)
    pending: list[Call] = field(repr=False)
    partial_text: str = field(repr=False)
    _parse: Callable[[], Output] = field(repr=False, compare=False)
    _continued: bool = field(default=False, repr=False)
    _withheld: bool = field(default=False, repr=False)

    @property
    def text(self) -> str:
        """The answer. Raises `RunError` unless the run is done; see `partial_text`."""
        if self.status != "done":
            raise RunError(self)
        return self.partial_text

    @property
    def output(self) -> Output:
        """The answer as the agent's `output` type, or as text. Raises `RunError` unless the run is done."""
        if self.status != "done":
            raise RunError(self)
        return self._parse()

    def to_dict(self) -> Json:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        plain: Json = msgspec.to_builtins(public | {"limits": self.limits.to_dict()})
        for holder, usage in zip([plain, *plain["turns"]], [self.usage, *(t.usage for t in self.turns)], strict=True):
            holder["usage"] = msgspec.structs.asdict(usage)  # The journal leaves zeros out, but users expect them.
        for turn, shown in zip(self.turns, plain["turns"], strict=True):
            shown["split"] = msgspec.structs.asdict(turn.split)
        return plain | {"text": self.partial_text if self.status == "done" else None}


_LIMIT_REASONS = ("turns", "usd", "seconds")


class RunError(GoppiError):
    """A run has no answer. `run` holds all that it did."""

    def __init__(self, run: Run[Any]) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        run = self.run
        if run.status == "running":
            return f"Run {run.id} is still running."
        if is_eval(run.kind, run.agent):
            return f"The eval {run.id} is {run.status}."
        if run.kind != "agent":
            return f"The {run.kind} {run.id} is {run.status}. Continue by running it again with the same id."
        if run.status == "waiting":
            calls = ", ".join(f"{call.name} ({call.id}) needs {call.needs}" for call in run.pending)
            return f"Run {run.id} is waiting: {calls or 'all is decided'}. Continue with agent.resume({run.id!r})."
        return f"Run {run.id} {run.status}: {run.detail} {advice(run)}"


def can_be_resumed(run: Run[Any]) -> bool:
    return not (run._continued or run._withheld)


def advice(run: Run[Any]) -> str:
    """How to go on with a run that has stopped or failed."""
    higher = f", limits=Limits({run.reason}=...)" if run.reason in _LIMIT_REASONS else ""
    if run._continued:
        return "A later message has continued its conversation; send the next one after that, or fork this run."
    if run._withheld:
        return "Its prompt was not stored; to try again, send the prompt again."
    if run.parent and higher:
        return f"Raise that limit, and run {run.parent} again."
    if run.reason != "refusal":
        return f"Continue with agent.resume({run.id!r}{higher})."
    alone = f"Continue with agent.resume({run.id!r}, model=...)"
    if run.parent:
        return f"{alone}, which redoes only this run. Running {run.parent} again with another model may redo them all."
    return f"{alone}."


def isolated[Output](run: Run[Output]) -> Run[Output]:
    """A copy for a hook or a listener, so that nothing that it does can change the run itself."""
    return replace(
        run,
        turns=_CopiedOnUse(run.turns),
        repairs=_CopiedOnUse(run.repairs),
        compactions=_CopiedOnUse(run.compactions),
    )


class _CopiedOnUse(list[Any]):
    """A list that copies an item when the item is read.

    A hook gets the run before every turn, so copying all of its turns each time would take quadratic time.
    """

    def __init__(self, originals: list[Any]) -> None:
        super().__init__(originals)
        self._copies: dict[int, Any] = {}  # `deepcopy` remembers its copies here, so each item is copied once.

    def __getitem__(self, index: Any) -> Any:
        return deepcopy(super().__getitem__(index), self._copies)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self[index] for index in reversed(range(len(self))))

    def __add__(self, other: Any) -> Any:
        return list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + list(self)

    def copy(self) -> list[Any]:
        return list(self)

    def pop(self, index: Any = -1) -> Any:
        return deepcopy(super().pop(index), self._copies)

    def __reduce__(self) -> Any:
        return list, (list(self),)


def is_eval(kind: Kind, agent: str) -> bool:
    return (kind, agent) == ("workflow", "eval")


def check_id(run_id: object) -> None:
    if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_ID_LENGTH and run_id.isprintable()):
        raise SetupError(f"run_id={run_id!r:.80}: give 1 to {MAX_ID_LENGTH} printable characters")


def resume_command(run_id: str, reason: str | None = None) -> str:
    higher = f" --{reason} N" if reason in _LIMIT_REASONS else ""
    return f"goppi resume {shlex.quote(run_id)}{higher}"
