"""Events: what readers are told about a run. They are not stored, but derived from entries by `EventReader`.

The library's stream, the service's stream, traces, spans and replays all read a journal through that one reader.
Only a live run can tell what no entry has: pieces of text, when a tool starts, and that a failed request is retried.
"""

from typing import Any, Literal

from msgspec import Struct

from goppi.core import entries as e
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Content, Json, text_of

# The events that `stream` and `on_event` give to users.


class Start(Struct, frozen=True):
    """The run is stored, or has been resumed."""

    run_id: str
    type: Literal["start"] = "start"


class Text(Struct, frozen=True, gc=False):
    run_id: str
    text: str
    turn: int
    type: Literal["text"] = "text"


class Thinking(Struct, frozen=True, gc=False):
    run_id: str
    text: str
    turn: int
    type: Literal["thinking"] = "thinking"


class Retry(Struct, frozen=True, kw_only=True):
    """The model is asked again. Drop the text, thinking and calls that you have of this turn."""

    run_id: str
    turn: int
    reason: str
    delay: float = 0
    type: Literal["retry"] = "retry"


class TurnEnd(Struct, frozen=True, kw_only=True):
    run_id: str
    turn: int
    stop_reason: str
    text: str
    usage: e.Usage
    cost: float
    latency: float
    type: Literal["turn"] = "turn"


class Compaction(Struct, frozen=True, kw_only=True):
    """A summary has replaced the older part of the conversation."""

    run_id: str
    cost: float
    type: Literal["compaction"] = "compaction"


class ToolCall(Struct, frozen=True, kw_only=True):
    """The model has called a tool. A live run tells this when the tool starts, which can be before the turn ends."""

    run_id: str
    id: str
    name: str
    input: Json
    turn: int
    type: Literal["tool_call"] = "tool_call"


class ToolResult(Struct, frozen=True, kw_only=True):
    """A call has its result, whether or not the tool ran."""

    run_id: str
    id: str
    name: str
    result: Content
    outcome: e.Outcome
    seconds: float
    turn: int
    type: Literal["tool_result"] = "tool_result"

    @property
    def is_error(self) -> bool:
        return self.outcome != "ok"


class End(Struct, frozen=True, kw_only=True):
    """The last event."""

    run_id: str
    run: Run[Any]
    type: Literal["end"] = "end"


# This is a plain union and not a `type` statement, so that users can give it to `isinstance`.
Event = Start | Text | Thinking | Retry | TurnEnd | Compaction | ToolCall | ToolResult | End


# The events that only goppi's own readers get.


class RequestEnd(Struct, frozen=True, kw_only=True):
    """A request has ended, in whatever way. This pairs its two entries."""

    run_id: str
    turn: int  # The turn that the request gave, or else the next turn.
    position: int  # Where `start` stands in the journal.
    model: str  # The model that was asked. It can change in the middle of a run.
    start: e.RequestStart
    end: e.RequestEnd
    type: Literal["request"] = "request"


class Decision(Struct, frozen=True, kw_only=True):
    """A person has approved, denied or settled a call."""

    run_id: str
    id: str
    verdict: Literal["approved", "denied", "settled"]
    by: str
    type: Literal["decision"] = "decision"


type JournalEvent = Start | Retry | TurnEnd | Compaction | ToolCall | ToolResult | RequestEnd | Decision

# If a request follows a reply with one of these verdicts, the new reply takes the place of that one.
_RETRY_REASONS: dict[e.Verdict, str] = {
    "answer": "the answer did not match its type",
    "cut": "the reply was cut off",
    "off_schema": "the reply broke a strict schema",
}


class EventReader:
    """Give it the entries of one run in their order. It keeps only what events need, which is far less than a fold."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.model = ""  # The model of the next request.
        self.turn = 0  # How many replies it has read.
        self.position = 0  # How many entries it has read.
        self.calls: dict[str, ToolCall] = {}  # The calls that have no result yet, by id.
        self._request: e.RequestStart | None = None  # The request in flight.
        self._request_position = 0
        self._reply: e.Replied | None = None  # The last reply, until the request for another turn follows it.
        self._is_at_turn_limit = False  # The last request for a turn asked only for a summary of the work.

    @classmethod
    def after(cls, state: State) -> EventReader:
        """A reader for the entries that will follow those in `state`."""
        reader = cls(state.started.run_id)
        reader.model = state.model
        reader.turn = len(state.turns)
        reader.position = state.length
        for call in state.open_calls():
            reader._open_call(call.id, call.name, call.input)
        reader._reply = state.reply
        reader._is_at_turn_limit = bool(state.last_asked and state.last_asked.forbids_tools)
        return reader

    def events_of(self, entry: e.Entry) -> list[JournalEvent]:
        """To read a run that continues or forks another, give the inherited entries first and ignore their events."""
        self.position += 1
        match entry:
            case e.Asked() | e.Renewing():
                return self._request_started(entry)
            case e.Replied():
                return self._replied(entry)
            case e.CallFinished():
                return [self._result(entry)]
            case e.RequestFailed() | e.Renewed():
                return self._request_ended(entry, self.turn + 1)
            case e.Compacted():
                return self._compacted(entry)
            case e.Decided():
                return [Decision(run_id=self.run_id, id=entry.call, verdict=entry.verdict, by=entry.by)]
            case e.SetupChanged():
                self.model = entry.model or self.model
            case e.Started():
                self.model = entry.model
                self.turn = 0
                self.position = 1
                self._request = self._reply = None
                return [Start(self.run_id)]
        return []

    def _request_started(self, entry: e.RequestStart) -> list[JournalEvent]:
        self._request = entry
        self._request_position = self.position - 1
        if isinstance(entry, e.Renewing) or entry.compacts:
            return []
        reply, self._reply = self._reply, None
        # The summary at the turn limit stays valid when the run is resumed, so no retry follows it.
        was_summary, self._is_at_turn_limit = self._is_at_turn_limit, entry.forbids_tools
        if reply and reply.verdict in _RETRY_REASONS and not was_summary:
            return [Retry(run_id=self.run_id, turn=self.turn, reason=_RETRY_REASONS[reply.verdict])]
        return []

    def _request_ended(self, entry: e.RequestEnd, turn: int) -> list[JournalEvent]:
        start, self._request = self._request, None
        if start is None:  # The reader began in the middle of the request.
            return []
        position = self._request_position
        return [RequestEnd(run_id=self.run_id, turn=turn, position=position, model=self.model, start=start, end=entry)]

    def _replied(self, entry: e.Replied) -> list[JournalEvent]:
        self._reply = entry
        self.turn += 1
        events = self._request_ended(entry, self.turn)
        events.append(
            TurnEnd(
                run_id=self.run_id,
                turn=self.turn,
                stop_reason=entry.stop_reason,
                text=text_of(entry.content),
                usage=entry.usage,
                cost=entry.cost,
                latency=entry.seconds,
            )
        )
        if entry.verdict in ("calls", "paused"):
            for block in entry.content:
                if block["type"] == "tool_use":
                    events.append(self._open_call(block["id"], block["name"], block["input"]))
        return events

    def _compacted(self, entry: e.Compacted) -> list[JournalEvent]:
        events = self._request_ended(entry, self.turn + 1)
        events.append(Compaction(run_id=self.run_id, cost=entry.cost))
        if self._reply and self._reply.stop_reason == "model_context_window_exceeded":
            self._reply = None
            events.append(Retry(run_id=self.run_id, turn=self.turn, reason="the reply filled the context window"))
        return events

    def _open_call(self, call_id: str, name: str, input: Json) -> ToolCall:
        call = self.calls[call_id] = ToolCall(run_id=self.run_id, id=call_id, name=name, input=input, turn=self.turn)
        return call

    def _result(self, entry: e.CallFinished) -> ToolResult:
        call = self.calls.pop(entry.call, None)
        return ToolResult(
            run_id=self.run_id,
            id=entry.call,
            name=call.name if call else "",  # The call is in an inherited entry that the reader was not given.
            result=entry.content,
            outcome=entry.outcome,
            seconds=entry.seconds,
            turn=self.turn,
        )
