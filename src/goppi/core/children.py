"""What a run knows of its children."""

from goppi.core.entries import Tallied, Usage


class Children:
    def __init__(self) -> None:
        self.tallies: dict[str, Tallied | None] = {}  # In the order in which they began.
        self.unfinished: dict[str, None] = {}  # Their own journals may be ahead of their tallies.
        self.untallied: set[str] = set()  # Since they last began or went on.
        self.cost = self.unconfirmed = 0.0
        self.usage = Usage()
        self.estimated = False

    def spawn(self, child: str) -> None:
        self.tallies.setdefault(child)
        self.unfinished[child] = None
        self.untallied.add(child)

    def any_waiting(self) -> bool:
        return any((tally := self.tallies[child]) and tally.status == "waiting" for child in self.unfinished)

    def tally(self, new: Tallied) -> None:
        old = self.tallies.get(new.child) or Tallied(at=0, child=new.child, status="running", cost=0)
        self.tallies[new.child] = new
        self.untallied.discard(new.child)
        self.cost += new.cost - old.cost
        self.unconfirmed = max(0, self.unconfirmed + new.unconfirmed - old.unconfirmed)
        self.usage += new.usage - old.usage
        self.estimated |= new.estimated
        if new.status == "done":
            self.unfinished.pop(new.child, None)
