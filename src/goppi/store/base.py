"""What the runtime needs of a store. Methods block; the runtime keeps them off the event loop."""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from msgspec import Struct

from goppi.core.entries import Entry, Kind, Started, Status, Usage
from goppi.core.state import State
from goppi.core.values import describe
from goppi.store.charges import Charge

if TYPE_CHECKING:
    from goppi.store.inheritance import Inheritance
    from goppi.store.outbox import Outbox


def listed_prompt(state: State) -> str:
    """As much of a run's prompt as a list shows."""
    return describe(state.prompt)[:200]


class Summary(Struct, frozen=True):
    """A row of the list of runs. The journal is the truth; this is kept beside it for speed."""

    id: str
    agent: str
    model: str
    status: Status
    reason: str | None
    turns: int
    cost: float
    started_at: float
    updated_at: float
    prompt: str
    kind: Kind
    parent: str | None
    owner: str | None


class Spend(Struct, frozen=True):
    """A sum of the charges of many runs."""

    day: int  # Since the epoch, in UTC.
    agent: str
    model: str
    item: str
    usage: Usage
    cost: float
    saved: float


class Totals(NamedTuple):
    """The columns of a run's row that change as it goes on."""

    status: Status
    reason: str | None
    turns: int
    cost: float
    due_at: float | None  # When the run is due even without a message. None if it never is.

    @classmethod
    def of(cls, state: State) -> "Totals":
        reason = state.ended.reason if state.ended else None
        wait = state.wait
        due_at = wait.until if wait else None
        return cls(status=state.status, reason=reason, turns=len(state.turns), cost=state.total_cost, due_at=due_at)


@dataclass(slots=True)
class Append:
    """One atomic addition to a journal, made only if `token` holds the run and `seq` entries precede it."""

    run_id: str
    token: str
    seq: int
    entries: list[bytes]
    at: float
    totals: Totals | None = None  # Only if they have changed.
    creates: tuple[Started, str] | None = None  # With the start of the prompt, for the list.
    blobs: dict[str, bytes] = field(default_factory=dict)
    taken: list[str] = field(default_factory=list)  # Keys of the inbox messages among the entries.
    releases: bool = False
    durable: bool = False  # Must survive a power cut, and not only the end of the process.
    charges: Sequence[Charge] = ()  # With `releases`: all of the run's own so far.
    announces: bool = False  # With `releases`: its last entry goes in the outbox, unless the run has a parent.


@dataclass(frozen=True)
class Stored:
    """`inherited` and the folds may read the store, if the run builds on others."""

    entries: list[Entry]
    inbox: dict[str, Entry]
    is_claimed: bool  # A live process is advancing it.
    inheritance: "Inheritance" = field(compare=False, repr=False)

    @property
    def started(self) -> Started:
        first = self.entries[0]
        assert isinstance(first, Started)
        return first

    @cached_property
    def inherited(self) -> list[Entry]:
        """From the runs that this one builds on."""
        return self.inheritance.entries(self.started)

    def fold(self, entries: Iterable[Entry]) -> State:
        """These entries, on top of what the run inherits."""
        state = self.inheritance.state(self.started)
        for entry in entries:
            state.apply(entry)
        return state

    def state(self) -> State:
        """As it will be once the inbox has been taken."""
        return self.fold([*self.entries, *self.inbox.values()])


ProcessState = Literal["alive", "ended", "unreachable"]
CANCEL = "cancel"  # How the inbox key of a cancel begins.
# A scheduler's order of attempts. A token made under it takes a run from a live holder that has a lower one.
fence: ContextVar[tuple[int, ...] | None] = ContextVar("fence", default=None)


class Store(Protocol):
    location: str  # Without any password.
    outbox: "Outbox"

    @property
    def identity(self) -> str:
        """Random, and made with the store."""

    def new_token(self) -> str:
        """A token is alive until it is dropped or its process ends. Other processes need not see a drop."""

    def drop_token(self, token: str) -> None: ...

    def process_state(self, token: str) -> ProcessState:
        """The state of the process that made the token, whether or not the token has been dropped.

        "ended" is certain. PostgreSQL never says it, because a healthy process can lose its connections for a while.
        A process shows itself to others through its store object, so it must keep that object while it has work.
        """

    def claim(self, run_id: str, token: str) -> None:
        """Raises `Conflict` if a live token without a lower fence holds the run, or if `token` has been dropped."""

    def release(self, run_id: str, token: str) -> None:
        """If the store cannot be written now, this takes effect once it can."""

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        """One commit. For each: whether a cancel waits in its inbox, or why it was refused."""

    def append_now(self, batch: Sequence[Append]) -> list[bool | Exception] | None:
        """As `append`, if that is possible without waiting for a lock or a disk; else None."""

    def post(self, run_id: str, key: str, message: Entry) -> None:
        """Leave a message for the run's holder. Raises `Conflict` if `key` was ever used for this run."""

    def inbox(self, run_id: str) -> dict[str, Entry]: ...

    def cancelled_runs(self) -> list[str]:
        """Those with a cancel in their inbox."""

    def due_runs(self) -> list[tuple[str, str]]:
        """The id and agent of each run that is due and has no parent and no live holder, oldest first."""

    def is_due(self, run_id: str) -> bool:
        """Whether the run can go on now, whoever holds it. False if there is no such run.

        A run is due once its `due_at` has come. A waiting run is also due when a message is in its inbox, or when one
        of its waiting children is due.
        """

    def load(self, run_id: str) -> Stored: ...

    def entries(self, run_id: str, start: int = 0, end: int | None = None) -> list[Entry]:
        """The run's own journal, from a position on, and up to but without `end`."""

    def size(self, run_id: str, most: int) -> int:
        """The bytes of the run's journal and of those that it builds on. Counting may stop once it passes `most`."""

    def heirs(self, run_id: str) -> list[str]:
        """The runs that continue or fork this one."""

    def blob(self, digest: str) -> bytes: ...

    def runs(
        self,
        *,
        agent: str | None = None,
        status: str | None = None,
        owner: str | None = None,
        children: bool = False,
        before: str | None = None,
        text: str | None = None,
    ) -> Iterator[Summary]:
        """Newest first, from the one after the run `before`. One whose holder died is stopped and interrupted.

        Each word of `text` must be in the run's own prompt, replies, tool names, arguments or results.
        """

    def index(self) -> None:
        """Bring the search index up to date. A search does so itself; calling this early spares it the wait."""

    def spending(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        agent: str | None = None,
        owner: str | None = None,
    ) -> list[Spend]:
        """By whole UTC days: from the one that has `since` to the last that begins before `until`. Oldest first."""

    def costliest(self, limit: int, since: float | None = None, agent: str | None = None) -> list[Summary]:
        """Of the runs that have no parent, and were last active at `since` or later."""

    def resolve(self, prefix: str) -> str:
        """The id of the one run that has it, or begins with it. That run's children do not count."""

    def prune(self, *, run_ids: Sequence[str] = (), before: float | None = None) -> list[str]:
        """Delete for good, each with its children, these runs or all that ended before a time and have no heir."""
