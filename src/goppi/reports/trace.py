"""The trace of one run: its timeline, what happened between its turns, its notable turns, and its exact requests."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from goppi.claude.request import Template
from goppi.core import entries as e
from goppi.core.errors import NotFound
from goppi.core.events import EventReader, RequestEnd, ToolResult, TurnEnd
from goppi.core.run import Run, Turn
from goppi.core.state import INTERRUPTED, State
from goppi.store.base import Store, Stored
from goppi.store.trees import catch_up
from goppi.text.display import counted, dollars

type IntervalKind = Literal["model", "tool", "broken", "compaction", "step"]
type IncidentKind = Literal[
    "broken attempt", "repair", "compaction", "cache renewal", "new prefix", "paused", "resumed", "cancelled"
]


class Interval(Struct, frozen=True, kw_only=True):
    """A piece of work on the timeline. The timeline's clock stands still while the run waits or is stopped."""

    kind: IntervalKind
    name: str
    turn: int  # It is zero in a map or a workflow.
    start: float
    seconds: float


class Incident(Struct, frozen=True, kw_only=True):
    """Something that happened between two turns."""

    kind: IncidentKind
    at: float
    after_turn: int
    text: str
    cost: float = 0
    body: str = ""  # The summary, if this is a compaction.
    request_position: int | None = None  # Where its request stands in the journal, if that can be rebuilt.


@dataclass(frozen=True, kw_only=True)
class Trace:
    stored: Stored
    state: State
    run: Run[Any]
    intervals: list[Interval]
    pauses: list[float]  # The times on the timeline at which the run was resumed.
    incidents: list[Incident]
    request_positions: dict[int, int]  # Where the request of each turn stands in the journal.

    def statuses(self) -> dict[str, e.Status]:
        """The status of each child. A child with no recorded ending counts as stopped if this run was interrupted."""
        unknown: e.Status = "stopped" if self.run.reason == INTERRUPTED.reason else "running"
        return {
            child: tally.status if tally and tally.status != "running" else unknown
            for child, tally in self.state.children.tallies.items()
        }

    def incidents_by_turn(self) -> dict[int, list[Incident]]:
        found: dict[int, list[Incident]] = {}
        for incident in self.incidents:
            found.setdefault(incident.after_turn, []).append(incident)
        return found


def trace_of(store: Store, stored: Stored) -> Trace:
    state = stored.fold([stored.started])
    tracer = _Tracer(state)
    for entry in [*stored.entries[1:], *stored.inbox.values()]:
        tracer.read(entry)
    return Trace(
        stored=stored,
        state=state,
        run=state.snapshot(abandoned=not stored.is_claimed, below=catch_up(store, state)),
        intervals=tracer.intervals,
        pauses=tracer.pauses,
        incidents=tracer.incidents,
        request_positions=tracer.request_positions,
    )


class _Tracer:
    """Folds entries into the state, which has the timeline's clock, and collects the parts of a trace."""

    def __init__(self, state: State) -> None:
        self.intervals: list[Interval] = []
        self.pauses: list[float] = []
        self.incidents: list[Incident] = []
        self.request_positions: dict[int, int] = {}
        self._state = state
        self._reader = EventReader.after(state)
        self._child_starts: dict[str, float] = {}  # By the id of a subagent's call, or of a group's child.

    def read(self, entry: e.Entry) -> None:
        state = self._state
        ended = state.ended
        known_repairs = len(state.repairs)
        state.apply(entry)
        # A repair is listed only once the API has accepted a request with it. It belongs before that request's turn.
        for repair in state.repairs[known_repairs:]:
            self._add_incident("repair", repair, _describe_repair(repair))
        for event in self._reader.events_of(entry):
            match event:
                case RequestEnd():
                    self._request_ended(event)
                case TurnEnd():
                    self._add_interval("model", "model", event.turn, event.latency)
                case ToolResult() if event.outcome in ("ok", "error", "unknown"):
                    start = self._child_starts.pop(event.id, None)
                    seconds = event.seconds if start is None else state.seconds - start
                    self._add_interval("tool", event.name, event.turn, seconds)
        # These entries have no events.
        match entry:
            case e.Spawned():
                self._child_starts.setdefault(entry.call or entry.child, state.seconds)
            case e.Tallied() if entry.child in self._child_starts:
                self._add_interval("tool", "children", 0, state.seconds - self._child_starts.pop(entry.child))
            case e.StepFinished():
                self._add_interval("step", entry.name, 0, entry.seconds)
            case e.SetupChanged():
                self._add_incident("new prefix", entry, entry.why)
            case e.Cancelled():
                text = f"its child {entry.child}, by {entry.by}" if entry.child else f"by {entry.by}"
                self._add_incident("cancelled", entry, text)
            case e.Resumed():
                self._resumed(entry, ended)

    def _request_ended(self, request: RequestEnd) -> None:
        match request.start, request.end:
            case _, e.Replied():
                self.request_positions[request.turn] = request.position
            case _, e.RequestFailed() as end:
                self._add_interval("broken", "broken attempts", request.turn, end.seconds)
                self._add_incident("broken attempt", end, end.error, cost=end.cost, position=request.position)
            case e.Asked(compacts=messages), e.Compacted() as end:
                self._add_interval("compaction", "compaction", request.turn, end.seconds)
                text = f"a summary took the place of {counted(messages, 'message')}"
                summary = end.summary.get("text") or end.summary.get("content") or ""
                self._add_incident("compaction", end, text, cost=end.cost, body=summary, position=request.position)
            case _, e.Renewed() as end if end.usage.prompt:
                self._add_incident("cache renewal", end, f"kept {end.usage.prompt:,} tokens cached", cost=end.cost)

    def _resumed(self, entry: e.Resumed, ended: e.Ended | None) -> None:
        if ended:  # There is no ending if the process died, or if the run had only been submitted.
            self._add_incident("paused", ended, f"{ended.status}: {ended.detail}" if ended.detail else ended.status)
        limits = ", ".join(f"{name}={value}" for name, value in entry.limits.items() if value is not None)
        self._add_incident("resumed", entry, f"with {limits}" if limits else "")
        self.pauses.append(self._state.seconds)

    def _add_interval(self, kind: IntervalKind, name: str, turn: int, seconds: float) -> None:
        """Add an interval that ends at the entry that was just read."""
        now = self._state.seconds
        seconds = min(seconds, now)
        self.intervals.append(Interval(kind=kind, name=name, turn=turn, start=now - seconds, seconds=seconds))

    def _add_incident(
        self,
        kind: IncidentKind,
        entry: e.Entry,
        text: str,
        *,
        cost: float = 0,
        body: str = "",
        position: int | None = None,
    ) -> None:
        turn = self._reader.turn
        self.incidents.append(
            Incident(
                kind=kind, at=entry.at, after_turn=turn, text=text, cost=cost, body=body, request_position=position
            )
        )


def _describe_repair(repair: e.Repaired) -> str:
    changes = [f"left out {' and '.join(repair.without)}"] if repair.without else []
    if repair.edits:
        changes.append(f"replaced {counted(len(repair.edits), 'block')} from message {repair.edits[0].path[0]} on")
    return f"{', '.join(changes) or 'dropped the earlier thinking'}: {repair.why}"


# The turns to look at first.

_BLOW_UP_TOKENS = 2_000
_BLOW_UP_FACTOR = 5
_MAX_FINDINGS_OF_A_KIND = 3


class TurnFinding(NamedTuple):
    kind: Literal["blow-up", "costliest", "cache miss", "failed call", "broken attempt", "repair", "compaction"]
    turn: int
    text: str


def findings(trace: Trace) -> list[TurnFinding]:
    turns = trace.run.turns
    if not turns:
        return []
    misses = [TurnFinding("cache miss", turn.number, turn.cache_miss) for turn in turns if turn.cache_miss]
    failures = [
        TurnFinding("failed call", turn.number, f"{call.name}: {call.outcome}")
        for turn in turns
        for call in turn.calls
        if call.outcome in ("error", "invalid", "unknown", "held")
    ]
    found = [*_blow_ups(turns), *_costliest(turns), *_earliest(misses), *_earliest(failures)]
    for kind in ("broken attempt", "repair", "compaction"):
        incidents = [incident for incident in trace.incidents if incident.kind == kind]
        found += _earliest([TurnFinding(kind, min(each.after_turn + 1, len(turns)), each.text) for each in incidents])
    return found


def _blow_ups(turns: list[Turn]) -> list[TurnFinding]:
    """The turns in which the prompt doubled, or grew by far more than it usually does."""
    steps = [(after.usage.prompt - before.usage.prompt, before, after) for before, after in pairwise(turns)]
    usual_growth = median_low([growth for growth, *_ in steps] or [0])
    found = []
    for growth, before, after in sorted(steps, key=lambda step: -step[0])[:_MAX_FINDINGS_OF_A_KIND]:
        if growth < max(_BLOW_UP_TOKENS, min(before.usage.prompt, usual_growth * _BLOW_UP_FACTOR)):
            continue
        cause = "the reply"
        if before.calls and before.usage.output < growth / 2:
            cause = f"the result of {max(before.calls, key=lambda call: len(str(call.result))).name}"
        sizes = f"{before.usage.prompt:,} to {after.usage.prompt:,} tokens"
        text = f"the prompt grew from {sizes}, after {cause} in turn {before.number}"
        found.append(TurnFinding("blow-up", after.number, text))
    return found


def _costliest(turns: list[Turn]) -> list[TurnFinding]:
    total = sum(turn.cost for turn in turns)
    if len(turns) < 2 or not total:
        return []
    costliest = max(turns, key=lambda turn: turn.cost)
    text = f"{dollars(costliest.cost)}, {costliest.cost / total:.0%} of what the {counted(len(turns), 'turn')} cost"
    return [TurnFinding("costliest", costliest.number, text)]


def _earliest(found: list[TurnFinding]) -> list[TurnFinding]:
    """Keep only the first few, because an early fault often causes the later ones."""
    kept = found[:_MAX_FINDINGS_OF_A_KIND]
    if more := len(found) - len(kept):
        kept[-1] = kept[-1]._replace(text=f"{kept[-1].text} (and {more:,} more later)")
    return kept


# Exact requests. They are not stored, because the journal folds into the same bytes that were sent.


class ExactRequest(NamedTuple):
    body: bytes
    betas: str  # The `anthropic-beta` header.


def request_of(store: Store, trace: Trace, turn: int) -> ExactRequest:
    if turn not in trace.request_positions:
        raise NotFound(f"Run {trace.run.id} has no turn {turn}; it has {len(trace.request_positions)}.")
    return request_at(store, trace.stored, trace.request_positions[turn])


def request_at(store: Store, stored: Stored, position: int) -> ExactRequest:
    asked = stored.entries[position] if 0 <= position < len(stored.entries) else None
    if not isinstance(asked, e.Asked):
        raise NotFound(f"Entry {position} of run {stored.started.run_id} is not a request.")
    state = stored.fold(stored.entries[: position + 1])
    template = Template(setup_of(store, state))
    return ExactRequest(b"".join(template.body(state, asked, diagnose=asked.first_party)), template.betas(state))


def setup_of(store: Store, state: State) -> e.Setup:
    setup: e.Setup = e.decode_setup(store.blob(state.setup))
    return setup
