"""What a run tells its consumers as it goes. Events are not stored; see `entries`."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from goppi.core.entries import Outcome, Usage
from goppi.core.run import Run
from goppi.core.values import Content, Json


class Start(Struct, frozen=True):
    """The run is stored, or has been taken up again."""

    run_id: str
    type: Literal["start"] = "start"


class Text(Struct, frozen=True, gc=False):
    text: str
    turn: int
    type: Literal["text"] = "text"


class Thinking(Struct, frozen=True, gc=False):
    text: str
    turn: int
    type: Literal["thinking"] = "thinking"


class Retry(Struct, frozen=True):
    """Drop the text, thinking and calls that you have of this turn: the model is asked again."""

    turn: int
    reason: str
    delay: float = 0
    type: Literal["retry"] = "retry"


class TurnEnd(Struct, frozen=True):
    turn: int
    stop_reason: str
    usage: Usage
    cost: float
    latency: float
    type: Literal["turn"] = "turn"


class Compaction(Struct, frozen=True):
    """The older part of the conversation has been replaced by a summary."""

    cost: float
    type: Literal["compaction"] = "compaction"


class ToolCall(Struct, frozen=True):
    """A tool starts. A read may do so before its turn has ended."""

    id: str
    name: str
    input: Json
    turn: int
    type: Literal["tool_call"] = "tool_call"


class ToolResult(Struct, frozen=True):
    """A call has its answer, whether or not the tool ran."""

    id: str
    name: str
    result: Content
    outcome: Outcome
    seconds: float
    turn: int
    type: Literal["tool_result"] = "tool_result"

    @property
    def is_error(self) -> bool:
        return self.outcome != "ok"


class End(Struct, frozen=True):
    """The last event."""

    run: Run[Any]
    type: Literal["end"] = "end"


Event: TypeAlias = Start | Text | Thinking | Retry | TurnEnd | Compaction | ToolCall | ToolResult | End
