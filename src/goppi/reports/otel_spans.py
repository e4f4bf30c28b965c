"""A journal as spans under OpenTelemetry's conventions for generative AI. `goppi.otel` sends them.

A span cannot be reopened, and a run may wait for a week. So a journal is cut into stretches, each from a start or a
resume to the next ending, and each stretch is one `invoke_agent` span. They all have the same `goppi.run.id`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from goppi.core import entries as e
from goppi.core.errors import NotFound
from goppi.core.events import EventReader, RequestEnd
from goppi.core.replies import SERVER_CALLS
from goppi.core.state import INTERRUPTED
from goppi.core.values import Json, describe, digest, encode, text_block
from goppi.store.base import Store, Stored

_PROVIDER = {"gen_ai.provider.name": "anthropic"}
_ERROR_OUTCOMES = ("error", "unknown", "invalid")  # If a call was denied or held, a guard has worked as it should.


@dataclass(slots=True, kw_only=True)
class Span:
    key: str  # A digest that is the same each time that the journal is read.
    name: str
    start: float
    end: float
    attributes: Json  # An attribute whose value is None is not sent.
    content: Json = field(default_factory=dict)  # The attributes that hold what users, the model or tools wrote.
    is_request: bool = False
    children: list[Span] = field(default_factory=list)

    def adopt(self, children: Iterable[Span]) -> None:
        """A span lasts at least until its last child ends."""
        self.children = list(children)
        self.end = max([self.end, *(child.end for child in self.children)])


class Stretch(NamedTuple):
    """The entries `first:stop` of a journal."""

    first: int
    stop: int
    ended: e.Ended | None  # None if the process died, or is still at work.

    @property
    def was_interrupted(self) -> bool:
        return self.ended is None or self.ended.reason == INTERRUPTED.reason


def stretches_of(entries: Sequence[e.Entry]) -> list[Stretch]:
    """A start or a resume that nothing follows is no stretch: the run was only stored, for another process to run."""
    found = []
    first = None
    for position, entry in enumerate(entries):
        if isinstance(entry, e.Started | e.Resumed):
            if first is not None and position > first + 1:
                found.append(Stretch(first, position, None))
            first = position
        elif isinstance(entry, e.Ended):
            # An ending has no start or resume before it if the run was cancelled while it waited.
            found.append(Stretch(position if first is None else first, position + 1, entry))
            first = None
    if first is not None and len(entries) > first + 1:
        found.append(Stretch(first, len(entries), None))
    return found


def spans_of(store: Store, stored: Stored, stretches: Iterable[Stretch]) -> Iterator[Span]:
    """The `invoke_agent` span for each of these stretches of an agent's run. They must be in the journal's order."""
    return map(_SpanBuilder(store, stored).agent_span, stretches)


class _SpanBuilder:
    def __init__(self, store: Store, stored: Stored) -> None:
        self._store = store
        self._entries = stored.entries
        self._started = stored.started
        first_run = next((entry for entry in stored.inherited if isinstance(entry, e.Started)), stored.started)
        self._conversation_id = first_run.run_id
        self._reader = EventReader(stored.started.run_id)
        for entry in stored.inherited:  # This run gives results to the calls that are still open there.
            self._reader.events_of(entry)
        self._unread = 0  # The position of the first entry that the reader has not been given.

    def agent_span(self, stretch: Stretch) -> Span:
        for entry in self._entries[self._unread : stretch.first]:
            self._reader.events_of(entry)
        children = list(self._read(stretch))
        self._unread = stretch.stop

        started = self._started
        ended = stretch.ended or INTERRUPTED
        # Decisions and cancels have the times of another clock, and may come days after a crash.
        entries = self._entries[stretch.first : stretch.stop]
        times = [entry.at for entry in entries if not isinstance(entry, e.Decided | e.Cancelled)]
        span = self._span(stretch.first, "invoke_agent", started.agent, start=times[0], end=max(times))
        span.adopt(children)
        span.attributes |= {
            "gen_ai.agent.name": started.agent,
            "gen_ai.request.model": self._reader.model,
            "goppi.run.parent": started.parent,
            "goppi.run.status": ended.status,
            "goppi.run.reason": ended.reason,
            "error.type": ended.reason if ended.status in ("stopped", "failed") else None,
            **_PROVIDER,
        }
        span.content["goppi.run.detail"] = ended.detail
        if stretch.first <= 1:  # The first stretch of a submitted run begins with the resume that follows its start.
            context = [text_block(started.context)] if started.context else []
            message = {"role": "user", "parts": _parts(context + started.prompt)}
            span.content["gen_ai.input.messages"] = _json([message])
        return span

    def _read(self, stretch: Stretch) -> Iterator[Span]:
        """Give the reader the entries of a stretch, and yield the spans of its requests and calls."""
        intents: dict[str, e.Intended] = {}
        delegations: dict[str, Span] = {}
        for position in range(stretch.first, stretch.stop):
            entry = self._entries[position]
            # This comes before the reader gets the entry, because the reader forgets a call that has its result.
            match entry:
                case e.Intended():
                    intents[entry.call] = entry
                case e.Spawned() if entry.call:
                    span = self._call_span(position, entry.call, entry.input, start=entry.at, end=entry.at)
                    span.adopt(self._subagent_spans(entry, stretch))
                    delegations[entry.call] = span
                    yield span
                case e.CallFinished() if entry.call in delegations:
                    _add_result(delegations.pop(entry.call), entry)
                case e.CallFinished():
                    start, end = _call_times(entry, intents.pop(entry.call, None), self._entries[stretch.first].at)
                    span = self._call_span(position, entry.call, entry.input, start=start, end=end)
                    _add_result(span, entry)
                    yield span
            for event in self._reader.events_of(entry):
                if isinstance(event, RequestEnd):
                    yield self._request_span(position, event)

    def _request_span(self, position: int, request: RequestEnd) -> Span:
        start = request.start
        end = request.end
        span = self._span(position, "chat", request.model, start=start.at, end=end.at)
        span.is_request = True
        span.attributes |= {
            **_PROVIDER,
            "gen_ai.request.model": request.model,
            "gen_ai.usage.input_tokens": end.usage.prompt,  # The conventions count cached tokens as input too.
            "gen_ai.usage.cache_read.input_tokens": end.usage.cache_read,
            "gen_ai.usage.cache_creation.input_tokens": end.usage.cache_write,
            "gen_ai.usage.output_tokens": end.usage.output,
            "goppi.cost.usd": float(end.cost),
        }
        if isinstance(start, e.Renewing) or isinstance(end, e.Renewed):
            span.attributes["goppi.request.purpose"] = "renewal"
            return span
        span.start = max(start.at, end.at - end.seconds)
        span.attributes |= {
            "goppi.request.purpose": "compaction" if start.compacts else "turn",
            "gen_ai.request.max_tokens": start.max_tokens,
            "goppi.request.id": end.request_id,
        }
        if isinstance(end, e.RequestFailed):
            # The server wrote the text after the colon, and that text may quote the request.
            span.attributes["error.type"] = end.error.partition(":")[0]
            span.content["goppi.error"] = end.error
        elif isinstance(end, e.Replied):
            span.attributes |= {
                "gen_ai.response.id": end.message_id,
                "gen_ai.response.model": end.model,
                "gen_ai.response.finish_reasons": [end.stop_reason],
                "goppi.turn": request.turn,
                "goppi.cost.estimated": end.estimated or None,
            }
            message = {"role": "assistant", "parts": _parts(end.content), "finish_reason": end.stop_reason}
            span.content["gen_ai.output.messages"] = _json([message])
        return span

    def _call_span(self, position: int, call_id: str, input: Json | None, *, start: float, end: float) -> Span:
        """`input` has the arguments after the hooks, or is None if they are the model's own."""
        call = self._reader.calls[call_id]
        span = self._span(position, "execute_tool", call.name, start=start, end=end)
        span.attributes |= {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "goppi.turn": self._reader.turn,
        }
        span.content["gen_ai.tool.call.arguments"] = _json(call.input if input is None else input)
        return span

    def _subagent_spans(self, spawned: e.Spawned, stretch: Stretch) -> Iterable[Span]:
        """The spans of what a subagent did during this stretch of its parent."""
        try:
            child = self._store.load(spawned.child)
        except NotFound:  # The process ended after it recorded the child and before it started it.
            return []
        resumes = (entry.at for entry in self._entries[stretch.stop :] if isinstance(entry, e.Resumed))
        next_resume = next(resumes, math.inf)
        during = []
        for each in stretches_of(child.entries):
            first = child.entries[each.first]
            if spawned.at <= first.at < next_resume and not isinstance(first, e.Ended):
                during.append(each)
        return spans_of(self._store, child, during)

    def _span(self, position: int, operation: str, target: str, *, start: float, end: float) -> Span:
        started = self._started
        return Span(
            key=digest([started.run_id, started.at, position]),
            name=f"{operation} {target}",
            start=start,
            end=max(start, end),
            attributes={
                "gen_ai.operation.name": operation,
                "gen_ai.conversation.id": self._conversation_id,
                "goppi.run.id": started.run_id,
            },
        )


def _call_times(finished: e.CallFinished, intent: e.Intended | None, earliest: float) -> tuple[float, float]:
    """When a call began and ended. A call whose time was not measured did not run, or was interrupted."""
    is_measured = finished.seconds or (finished.began and not intent)
    if not is_measured:
        return (intent or finished).at, finished.at
    start = finished.began or finished.at - finished.seconds
    return max(start, earliest), start + finished.seconds


def _add_result(span: Span, finished: e.CallFinished) -> None:
    span.attributes |= {
        "goppi.tool.effect": finished.effect,
        "goppi.tool.outcome": finished.outcome,
        "error.type": finished.outcome if finished.outcome in _ERROR_OUTCOMES else None,
    }
    span.content["gen_ai.tool.call.result"] = describe(finished.content)


def _parts(blocks: list[Json]) -> list[Json]:
    """The blocks of a message, in the form that the conventions give."""
    return [_part(block) for block in blocks if block.get("thinking") != ""]


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "content": block["text"]}
    if block["type"] == "thinking":
        return {"type": "reasoning", "content": block["thinking"]}
    if block["type"] in ("tool_use", *SERVER_CALLS):
        return {"type": "tool_call", "id": block["id"], "name": block["name"], "arguments": block["input"]}
    return {"type": block["type"]}


def _json(value: object) -> str:
    return encode(value).decode()
