"""What the service needs of whoever advances its runs: this process, or workers elsewhere.

The store alone says whether a run is due. So scheduling a run twice, or when it has nothing to do, is harmless,
and a sweep of `Runner.due` finds every run whose scheduling was lost.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from msgspec import Struct

if TYPE_CHECKING:
    from goppi.service.runner import Runner


class Delta(Struct, frozen=True, tag=True, gc=False):
    """A piece of the reply to the request at position `asked` of the journal, after `offset` characters of its kind."""

    kind: Literal["text", "thinking"]
    text: str
    asked: int
    offset: int


class Committed(Struct, frozen=True, tag=True, gc=False):
    """The journal has these entries from position `seq` on. With none, it says only that there is one at `seq`."""

    seq: int
    entries: list[bytes] = []
    released: bool = False  # Its holder has let go.


# News only saves time: a listener makes up for any that is lost, late or repeated by reading the store.
News: TypeAlias = Delta | Committed
OnNews: TypeAlias = Callable[[News], object]


class Scheduler(Protocol):
    async def start(self, runner: "Runner") -> None:
        """From now on, see to it that all of `runner.due()` gets advanced."""

    async def drain(self, seconds: float) -> None:
        """Take up nothing more. Whatever this process still advances after `seconds` is interrupted."""

    async def schedule(self, run_id: str, agent: str) -> None:
        """Have `Runner.advance` called for a stored run: once more, if that is happening now. Never raises."""

    def withdraw(self, run_id: str) -> None:
        """The run has been cancelled, so it needs no place in the queue."""

    def queue_length(self) -> int:
        """How many runs wait for their turn, as last known."""

    def has(self, run_id: str) -> bool:
        """Whether the run is queued or being advanced in this very process."""

    def listening(self, run_id: str, on_news: OnNews) -> AbstractContextManager[object]:
        """Meanwhile, `on_news` is called on the service's event loop. It never blocks."""
