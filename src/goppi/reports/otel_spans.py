"""A journal as spans under OpenTelemetry's conventions for generative AI. Plain data: nothing is sent from here.

A span cannot be reopened, and a run may wait for a week. So each stretch from a start or a resume to the next end is
one `invoke_agent` span, and the stretches of a run have `goppi.run.id` in common.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from goppi.core import entries as e
from goppi.core.errors import NotFound
from goppi.core.replies import SERVER_CALLS
from goppi.core.state import INTERRUPTED
from goppi.core.values import Json, describe, digest, encode
from goppi.store.base import Store, Stored

_PROVIDER = {"gen_ai.provider.name": "anthropic"}
_FAILED_CALLS = ("error", "unknown", "invalid")  # A call that was denied or held is a guard at work.


@dataclass(slots=True)
class Span:
    key: str  # A digest that is the same whenever the journal is read.
    name: str
    start: float
    end: float
    attributes: dict[str, Any]  # None stands for absent.
    content: dict[str, Any] = field(default_factory=dict)  # Attributes with what users, the model or tools wrote.
    is_request: bool = False
    children: "list[Span]" = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Stretch:
    first: int  # Positions in the journal.
    stop: int
    ended: e.Ended | None  # None if the process died, or is still at work.

    @property
    def was_cut_off(self) -> bool:
        return self.ended is None or self.ended.reason == INTERRUPTED.reason


def stretches(entries: Sequence[e.Entry]) -> list[Stretch]:
    found, first = [], None
    for position, entry in enumerate(entries):
        if isinstance(entry, e.Started | e.Resumed):
            if first is not None and position > first + 1:  # Else it was only stored, for someone else to run.
                found.append(Stretch(first, position, None))
            first = position
        elif isinstance(entry, e.Ended):  # With no start, it is the cancelling of a run that waited.
            found.append(Stretch(position if first is None else first, position + 1, entry))
            first = None
    if first is not None and len(entries) > first + 1:
        found.append(Stretch(first, len(entries), None))
    return found


class Spans:
    """Of one agent's run."""

    def __init__(self, store: Store, stored: Stored) -> None:
        self._store, self._entries, self._started = store, stored.entries, stored.started
        opening = next((entry for entry in stored.inherited if isinstance(entry, e.Started)), self._started)
        self._common = {"gen_ai.conversation.id": opening.run_id, "goppi.run.id": self._started.run_id}
        self._calls: dict[str, Json] = {}  # The newest `tool_use` block with each id, up to `_read`.
        self._turns = self._read = 0
        for entry in stored.inherited:  # Their open calls are answered in this run.
            self._note(entry)
        self._turns = 0

    def of(self, stretch: Stretch) -> Span:
        """For stretches in their order."""
        for entry in self._entries[self._read : stretch.first]:
            self._note(entry)
        self._read = stretch.stop
        started, ended, children = self._started, stretch.ended or INTERRUPTED, list(self._inside(stretch))
        own = self._entries[stretch.first : stretch.stop]
        # Decisions and cancels are timed by another clock, and may come days after a crash.
        times = [entry.at for entry in own if not isinstance(entry, e.Decided | e.Cancelled)]
        attributes = {
            "gen_ai.agent.name": started.agent,
            "gen_ai.request.model": started.model,
            "goppi.run.parent": started.parent,
            "goppi.run.status": ended.status,
            "goppi.run.reason": ended.reason,
            "error.type": ended.reason if ended.status in ("stopped", "failed") else None,
        }
        span = self._span(stretch.first, "invoke_agent", started.agent, times[0], max(times), attributes | _PROVIDER)
        span.end, span.children = max([span.end, *(child.end for child in children)]), children
        span.content["goppi.run.detail"] = ended.detail
        if stretch.first <= 1:
            task = ([{"type": "text", "text": started.context}] if started.context else []) + started.prompt
            span.content["gen_ai.input.messages"] = _json([{"role": "user", "parts": _parts(task)}])
        return span

    def _inside(self, stretch: Stretch) -> Iterator[Span]:
        asked, intents, opened = None, {}, self._entries[stretch.first].at
        delegations: dict[str, Span] = {}
        for position in range(stretch.first, stretch.stop):
            self._note(entry := self._entries[position])
            match entry:
                case e.Asked() | e.Renewing():
                    asked = entry
                case e.Replied() | e.Compacted() | e.RequestFailed() | e.Renewed() if asked:
                    yield self._request(position, asked, entry)
                case e.Intended():
                    intents[entry.call] = entry
                case e.Spawned() if entry.call:
                    span = delegations[entry.call] = self._call(position, entry.call, entry.at, entry.at, entry.input)
                    span.children = list(self._below(entry, stretch))
                    span.end = max([span.end, *(child.end for child in span.children)])
                    yield span
                case e.CallFinished() if entry.call in delegations:
                    _conclude(delegations.pop(entry.call), entry)
                case e.CallFinished():
                    intent = intents.pop(entry.call, None)
                    if entry.seconds or (entry.began and not intent):
                        start = entry.began or entry.at - entry.seconds
                        start, end = max(start, opened), start + entry.seconds
                    else:  # It did not run, or was given up on.
                        start, end = (intent or entry).at, entry.at
                    yield _conclude(self._call(position, entry.call, start, end, entry.input), entry)

    def _request(
        self, position: int, asked: e.Asked | e.Renewing, entry: e.Replied | e.Compacted | e.RequestFailed | e.Renewed
    ) -> Span:
        usage, model = entry.usage, self._started.model
        attributes: dict[str, Any] = _PROVIDER | {
            "gen_ai.request.model": model,
            "gen_ai.usage.input_tokens": usage.prompt,  # By the conventions, cached tokens are among them.
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
            "gen_ai.usage.output_tokens": usage.output,
            "goppi.cost.usd": float(entry.cost),
        }
        if isinstance(asked, e.Renewing) or isinstance(entry, e.Renewed):
            start, attributes["goppi.request.purpose"] = asked.at, "renewal"
        else:
            start = max(asked.at, entry.at - entry.seconds)
            attributes["goppi.request.purpose"] = "compaction" if asked.compacts else "turn"
            attributes |= {"gen_ai.request.max_tokens": asked.max_tokens, "goppi.request.id": entry.request_id}
        span = self._span(position, "chat", model, start, entry.at, attributes)
        span.is_request = True
        if isinstance(entry, e.RequestFailed):  # What follows the colon is the server's, and may quote the request.
            span.attributes["error.type"], span.content["goppi.error"] = entry.error.partition(":")[0], entry.error
        elif isinstance(entry, e.Replied):
            span.attributes |= {
                "gen_ai.response.id": entry.message_id,
                "gen_ai.response.model": entry.model,
                "gen_ai.response.finish_reasons": [entry.stop_reason],
                "goppi.turn": self._turns,
                "goppi.cost.estimated": entry.estimated or None,
            }
            message = {"role": "assistant", "parts": _parts(entry.content), "finish_reason": entry.stop_reason}
            span.content["gen_ai.output.messages"] = _json([message])
        return span

    def _call(self, position: int, call_id: str, start: float, end: float, input: Json | None) -> Span:
        call = self._calls[call_id]
        attributes = {
            "gen_ai.tool.name": call["name"],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call_id,
            "goppi.turn": self._turns,
        }
        span = self._span(position, "execute_tool", call["name"], start, end, attributes)
        span.content["gen_ai.tool.call.arguments"] = _json(call["input"] if input is None else input)
        return span

    def _below(self, spawned: e.Spawned, stretch: Stretch) -> Iterator[Span]:
        """What a subagent did within this stretch of its parent's."""
        later = (entry.at for entry in self._entries[stretch.stop :] if isinstance(entry, e.Resumed))
        until = next(later, float("inf"))
        with suppress(NotFound):  # It was announced, and the process ended before it began.
            stored = self._store.load(spawned.child)
            spans = Spans(self._store, stored)
            for theirs in stretches(stored.entries):
                opening = stored.entries[theirs.first]
                if spawned.at <= opening.at < until and not isinstance(opening, e.Ended):
                    yield spans.of(theirs)

    def _span(self, position: int, operation: str, of: str, start: float, end: float, attributes: Json) -> Span:
        key = digest([self._started.run_id, self._started.at, position])
        attributes = {"gen_ai.operation.name": operation, **self._common, **attributes}
        return Span(key, f"{operation} {of}", start, max(start, end), attributes)

    def _note(self, entry: e.Entry) -> None:
        if isinstance(entry, e.Replied):
            self._turns += 1
            self._calls |= {block["id"]: block for block in entry.content if block["type"] == "tool_use"}


def _conclude(span: Span, entry: e.CallFinished) -> Span:
    span.attributes |= {
        "goppi.tool.effect": entry.effect,
        "goppi.tool.outcome": entry.outcome,
        "error.type": entry.outcome if entry.outcome in _FAILED_CALLS else None,
    }
    span.content["gen_ai.tool.call.result"] = describe(entry.content)
    return span


def _parts(blocks: list[Json]) -> list[Json]:
    def part(block: Json) -> Json:
        if block["type"] == "text":
            return {"type": "text", "content": block["text"]}
        if block["type"] == "thinking":
            return {"type": "reasoning", "content": block["thinking"]}
        if block["type"] in ("tool_use", *SERVER_CALLS):
            return {"type": "tool_call", "id": block["id"], "name": block["name"], "arguments": block["input"]}
        return {"type": block["type"]}

    return [part(block) for block in blocks if block.get("thinking") != ""]


def _json(value: object) -> str:
    return encode(value).decode()
