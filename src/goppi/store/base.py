"""The interface of a store, and the values that it takes and gives.

Its methods block, so the runtime calls them outside the event loop.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from goppi.core.entries import Entry, Kind, Started, Status, Usage
from goppi.core.state import State
from goppi.core.values import describe
from goppi.store.charges import Charge

type ProcessState = Literal["alive", "ended", "unreachable"]
CANCEL = "cancel"  # The inbox key of every cancel begins with this.
# A scheduler sets this to the rank of its current attempt, and each new token records it. A token with a higher fence
# can claim a run from a live holder with a lower one.
fence: ContextVar[tuple[int, ...] | None] = ContextVar("fence", default=None)


class RunRow(Struct, frozen=True):
    """A row of the list of runs. It repeats facts from the journal, so that a list need not read journals."""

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


def listed_prompt(state: State) -> str:
    """The start of a run's prompt, as the list of runs shows it."""
    return describe(state.prompt)[:200]


class Totals(Struct, frozen=True, kw_only=True):
    """The columns of a run's row that change as the run goes on."""

    status: Status
    reason: str | None
    turns: int
    cost: float
    due_at: float | None  # When the run is due even without a message. None if it never is.

    @classmethod
    def of(cls, state: State) -> Totals:
        reason = state.ended.reason if state.ended else None
        wait = state.wait
        due_at = wait.until if wait else None
        return cls(status=state.status, reason=reason, turns=len(state.turns), cost=state.total_cost, due_at=due_at)


class Spend(Struct, frozen=True, kw_only=True):
    """A sum of the charges of many runs."""

    day: int  # UTC days since the epoch.
    agent: str
    model: str
    item: str
    usage: Usage
    cost: float
    saved: float


class Append(Struct, kw_only=True):
    """One atomic addition to a journal.

    The store makes it only if `token` has claimed the run, and the journal has exactly `seq` entries.
    """

    run_id: str
    token: str
    seq: int
    entries: list[bytes]
    at: float
    totals: Totals | None = None  # None if they have not changed.
    creates: tuple[Started, str] | None = None  # A new run's first entry, and its `listed_prompt`.
    blobs: dict[str, bytes] = {}
    taken: list[str] = []  # The keys of the inbox messages that are among the entries.
    releases: bool = False  # Whether the same commit releases the run.
    durable: bool = False  # Whether it must survive a power cut. Every append survives the end of the process.
    # These two apply only when the append releases the run.
    charges: Sequence[Charge] = ()  # All of the run's charges so far, without those of its children.
    announces: bool = False  # Whether the last entry goes in the outbox. That of a child never does.


class Inheritance(Protocol):
    """Gives what a run inherits from the runs that it continues or forks. Both methods may read the store."""

    def entries(self, started: Started) -> list[Entry]: ...

    def state(self, started: Started) -> State:
        """The fold of `entries`. It is a new object, which the caller may change."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """A run as it was loaded. If it builds on other runs, `inherited`, `fold` and `state` may read the store."""

    entries: list[Entry]
    inbox: dict[str, Entry]
    is_claimed: bool  # Whether a live process is advancing the run.
    inheritance: Inheritance = field(compare=False, repr=False)

    @property
    def started(self) -> Started:
        first = self.entries[0]
        assert isinstance(first, Started)
        return first

    @cached_property
    def inherited(self) -> list[Entry]:
        """The entries of the runs that this one builds on, oldest first."""
        return self.inheritance.entries(self.started)

    def fold(self, entries: Iterable[Entry]) -> State:
        """The state after the inherited entries and then these."""
        state = self.inheritance.state(self.started)
        for entry in entries:
            state.apply(entry)
        return state

    def state(self) -> State:
        """The state that the run will have once its holder has taken the messages in its inbox."""
        return self.fold([*self.entries, *self.inbox.values()])


class Ending(NamedTuple):
    """A row of the outbox."""

    run_id: str
    seq: int  # The place of the `Ended` entry in the run's journal.
    tries: int  # How many times the row has been taken.


class Outbox(Protocol):
    """The endings of runs that a webhook has not been told of yet.

    A row is written in the same commit as its ending, so a crash cannot separate them. A process that takes a row
    hides it from others for a while, and then removes it or puts it off. If that process dies, the row appears again.
    """

    def take(self, agents: Collection[str], limit: int, now: float, until: float) -> list[Ending]:
        """Take the rows of these agents whose time has come, oldest first. Nobody else gets them before `until`."""

    def put_off(self, ending: Ending, until: float) -> None:
        """This does nothing if someone else has taken the row since."""

    def remove(self, ending: Ending) -> None: ...


class Store(Protocol):
    location: str  # It never includes a password.
    outbox: Outbox

    @property
    def identity(self) -> str:
        """A random string that is made when the store is created."""

    def new_token(self) -> str:
        """A token is alive until it is dropped or its process ends. Other processes may not see that it was dropped."""

    def drop_token(self, token: str) -> None: ...

    def process_state(self, token: str) -> ProcessState:
        """The state of the process that made the token, whether or not the token has been dropped.

        "ended" is certain. On PostgreSQL a healthy process can lose its connections for a while, so an absent process
        is only "unreachable", unless it ran on this machine.
        Others see a process through its store object, so the process must keep that object while it has work.
        """

    def claim(self, run_id: str, token: str) -> None:
        """Raises `Conflict` if `token` has been dropped, or if the run has a live holder that it does not outrank."""

    def release(self, run_id: str, token: str) -> None:
        """If the store cannot be written now, the release takes effect once it can."""

    def append(self, batch: Sequence[Append]) -> list[bool | Exception]:
        """Write the batch in one commit.

        For each append, this gives whether a cancel is in the run's inbox, or the error that refused the append.
        """

    def append_now(self, batch: Sequence[Append]) -> list[bool | Exception] | None:
        """The same as `append`, but it gives None and writes nothing if it would have to wait for a lock or a disk."""

    def post(self, run_id: str, key: str, message: Entry) -> None:
        """Leave a message for the run's holder. Raises `Conflict` if `key` was ever used for this run."""

    def inbox(self, run_id: str) -> dict[str, Entry]: ...

    def cancelled_runs(self) -> list[str]:
        """The ids of the runs that have a cancel in their inbox."""

    def due_runs(self) -> list[tuple[str, str]]:
        """The id and agent of each run that is due and has no parent and no live holder, oldest first."""

    def is_due(self, run_id: str) -> bool:
        """Whether the run can go on now, even if it has a holder. False if there is no such run.

        A run is due once its `due_at` has come. A waiting run is also due when a message is in its inbox, or when one
        of its waiting children is due.
        """

    def load(self, run_id: str) -> Stored: ...

    def entries(self, run_id: str, start: int = 0, end: int | None = None) -> list[Entry]:
        """The slice `[start:end]` of the run's own journal."""

    def size(self, run_id: str, most: int) -> int:
        """The bytes in the journals of the run and of those that it builds on. The count may stop above `most`."""

    def heirs(self, run_id: str) -> list[str]:
        """The ids of the runs that continue or fork this one."""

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
    ) -> Iterator[RunRow]:
        """List runs, newest first. With `before`, list only those that are older than that run.

        A run whose holder died is listed as stopped, with the reason "interrupted".
        Each word of `text` must be in the run's own prompt, replies, tool names, arguments or results.
        """

    def index(self) -> None:
        """Bring the search index up to date. A search does this too, so calling it early makes that search quicker."""

    def spending(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        agent: str | None = None,
        owner: str | None = None,
    ) -> list[Spend]:
        """The sums for each whole UTC day that overlaps the time from `since` to `until`, oldest first."""

    def costliest(self, limit: int, since: float | None = None, agent: str | None = None) -> list[RunRow]:
        """The most expensive of the runs that have no parent and were last active at `since` or later."""

    def resolve(self, prefix: str) -> str:
        """The id that equals `prefix`, or the only one that begins with it. The ids of its children are ignored."""

    def prune(self, *, run_ids: Sequence[str] = (), before: float | None = None) -> list[str]:
        """Delete these runs for good, and all that were last active before a time. Gives the ids that it deleted.

        A run goes together with its children. It stays if a run that is kept builds on it.
        """
