"""One run in the order that things happened: where its time went, and all that came between its turns."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from goppi.core import entries as e
from goppi.core.run import Run
from goppi.core.state import INTERRUPTED, State
from goppi.store.base import Store, Stored
from goppi.store.trees import catch_up
from goppi.text.display import counted

SpanKind = Literal["model", "tool", "broken", "compaction", "step"]
IncidentKind = Literal[
    "broken attempt", "repair", "compaction", "cache renewal", "new prefix", "paused", "resumed", "cancelled"
]


class Span(NamedTuple):
    """Its clock is the run's own, which stands still while the run waits or is stopped."""

    kind: SpanKind
    name: str
    turn: int
    start: float
    seconds: float


class Incident(NamedTuple):
    kind: IncidentKind
    at: float
    after_turn: int
    text: str
    cost: float = 0
    body: str = ""  # A compaction's summary.
    request: int | None = None  # The position of its `Asked` in the journal.


@dataclass
class Trace:
    stored: Stored
    state: State
    run: Run[Any] = field(init=False)
    spans: list[Span] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    asked: dict[int, int] = field(default_factory=dict)  # By turn, the position of its `Asked` in the journal.
    pauses: list[float] = field(default_factory=list)  # On the clock of the spans.

    def statuses(self) -> dict[str, e.Status]:
        """Of the children. One that has not said how it ended is running only if this run is."""
        unknown: e.Status = "stopped" if self.run.reason == INTERRUPTED.reason else "running"
        tallies = self.state.children.tallies
        return {child: t.status if t and t.status != "running" else unknown for child, t in tallies.items()}

    def incidents_by_turn(self) -> dict[int, list[Incident]]:
        found: dict[int, list[Incident]] = {}
        for incident in self.incidents:
            found.setdefault(incident.after_turn, []).append(incident)
        return found


def trace_of(store: Store, stored: Stored) -> Trace:
    trace = Trace(stored, state := stored.fold(()))
    tracer = _Tracer(trace)
    for entry in [*stored.entries, *stored.inbox.values()]:
        state.apply(entry)
        tracer.follow(entry)
    trace.run = state.snapshot(abandoned=not stored.is_claimed, below=catch_up(store, state))
    return trace


class _Tracer:
    """Sees each entry just after the fold has."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.state = trace, trace.state
        self._position = self._compacts = 0  # Of the last request.
        self._repairs = 0
        self._ended: e.Ended | None = None
        self._spawned: dict[str, float] = {}

    def follow(self, entry: e.Entry) -> None:
        state, turns = self.state, len(self.state.turns)
        for repair in state.repairs[self._repairs :]:  # This entry has shown that they work.
            after_turn = turns - isinstance(entry, e.Replied)
            self.trace.incidents.append(Incident("repair", repair.at, after_turn, _described(repair)))
        self._repairs = len(state.repairs)
        match entry:
            case e.Asked():
                self._position, self._compacts = state.length - 1, entry.compacts
            case e.Replied():
                self.trace.asked[turns] = self._position
                self._span("model", "model", turns, entry.seconds)
            case e.CallFinished() if entry.outcome in ("ok", "error", "unknown"):
                began = self._spawned.pop(entry.call, None)
                seconds = entry.seconds if began is None else state.seconds - began
                self._span("tool", state.calls[entry.call].name, turns, seconds)
            case e.Spawned():
                self._spawned.setdefault(entry.call or entry.child, state.seconds)
            case e.Tallied() if entry.child in self._spawned:  # Of a group; a subagent's time is that of its call.
                self._span("tool", "children", 0, state.seconds - self._spawned.pop(entry.child))
            case e.StepFinished():
                self._span("step", entry.name, 0, entry.seconds)
            case e.RequestFailed():
                self._span("broken", "broken attempts", turns + 1, entry.seconds)
                self._note("broken attempt", entry, entry.error, entry.cost, request=self._position)
            case e.Compacted():
                self._span("compaction", "compaction", turns + 1, entry.seconds)
                summary = entry.summary.get("text") or entry.summary.get("content") or ""
                text = f"a summary took the place of {counted(self._compacts, 'message')}"
                self._note("compaction", entry, text, entry.cost, summary, self._position)
            case e.Renewed() if entry.usage.prompt:
                self._note("cache renewal", entry, f"kept {entry.usage.prompt:,} tokens cached", entry.cost)
            case e.SetupChanged():
                self._note("new prefix", entry, entry.why)
            case e.Cancelled():
                self._note(
                    "cancelled", entry, f"its child {entry.child}, by {entry.by}" if entry.child else f"by {entry.by}"
                )
            case e.Ended():
                self._ended = entry
            case e.Resumed():
                self._resumed(entry)

    def _resumed(self, entry: e.Resumed) -> None:
        if ended := self._ended:  # Else its process died, or it was only submitted.
            self._note("paused", ended, f"{ended.status}: {ended.detail}" if ended.detail else ended.status)
        limits = ", ".join(f"{name}={value}" for name, value in entry.limits.items() if value is not None)
        self._note("resumed", entry, f"with {limits}" if limits else "")
        self.trace.pauses.append(self.state.seconds)
        self._ended = None

    def _span(self, kind: SpanKind, name: str, turn: int, seconds: float) -> None:
        seconds = min(seconds, self.state.seconds)
        self.trace.spans.append(Span(kind, name, turn, self.state.seconds - seconds, seconds))

    def _note(
        self, kind: IncidentKind, entry: e.Entry, text: str, cost: float = 0, body: str = "", request: int | None = None
    ) -> None:
        self.trace.incidents.append(Incident(kind, entry.at, len(self.state.turns), text, cost, body, request))


def _described(repair: e.Repaired) -> str:
    changes = [f"left out {' and '.join(repair.without)}"] if repair.without else []
    if repair.edits:
        changes.append(f"replaced {counted(len(repair.edits), 'block')} from message {repair.edits[0].path[0]} on")
    return f"{', '.join(changes) or 'dropped the earlier thinking'}: {repair.why}"
