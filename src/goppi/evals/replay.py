"""A transport that plays recorded replies, for as long as the requests are those that were recorded."""

from collections.abc import Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from goppi.claude.errors import Failure, api_failure
from goppi.claude.models import PLATFORMS
from goppi.claude.request import Template
from goppi.claude.stream import Reader
from goppi.claude.transports.base import Transport
from goppi.core.entries import (
    Asked,
    CallFinished,
    Compacted,
    Ended,
    Entry,
    Extra,
    Repaired,
    Replied,
    RequestFailed,
    SetupChanged,
    Spawned,
    Started,
    Usage,
)
from goppi.core.notes import SUMMARY_OPENING
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Json, decode, encode, text_block
from goppi.evals.recording import RAN, Recording
from goppi.evals.suite import Result
from goppi.reports.compare import diff, pretty
from goppi.runtime.active_run import ActiveRun, current_run

_DIFF_LINES, _LINE_LENGTH = 40, 160
_ABSENT: Any = object()
# The id of the call whose tool or `after_tool` hook is running. A replay leaves out both, and the runs that they start.
current_call: ContextVar[str | None] = ContextVar("goppi_eval_call", default=None)


class _Tape:
    """One recorded conversation, folded as far as it has been played."""

    def __init__(self, entries: list[Entry], *, whole: bool) -> None:
        """Unless it is played `whole`, only its last run is: each run before that one has a tape of its own."""
        self.last_start = [entry for entry in entries if isinstance(entry, Started)][-1]
        first = 0 if whole else entries.index(self.last_start)
        self.entries, self.state = entries[first:], State(entries[:first])
        self.answers: dict[str, CallFinished] = {}  # These two by the ids of the calls that have been played.
        self.children: dict[str, str] = {}
        self._played = -1  # The position of the last reply that has been played.
        self.exchanges = self._exchanges()

    def _exchanges(self) -> Iterator[tuple[Asked, Replied | Compacted | RequestFailed]]:
        for position, entry in enumerate(self.entries):
            asked = self.state.asked
            if asked and isinstance(entry, Replied | Compacted | RequestFailed) and self._matters(position):
                for later in takewhile(lambda later: not isinstance(later, Asked), self._after(position)):
                    if isinstance(later, CallFinished):
                        self.answers[later.call] = later
                    elif isinstance(later, Spawned) and later.call:
                        self.children[later.call] = later.child
                self._played = position
                yield asked, entry
            self.state.apply(entry)

    def left_out_next(self) -> set[Extra]:
        """The extras that the next request went without before any refusal of its own."""
        before = takewhile(lambda entry: not isinstance(entry, Asked), self._after(self._played))
        return {extra for entry in before if isinstance(entry, Repaired) for extra in entry.without}

    def _after(self, position: int) -> Iterator[Entry]:
        return (self.entries[later] for later in range(position + 1, len(self.entries)))

    def _matters(self, position: int) -> bool:
        """A broken attempt that was simply made again is left out."""
        entry, following = self.entries[position], self.entries[position + 1 : position + 3]
        if (
            not isinstance(entry, RequestFailed)
            or entry.cause
            or entry.refusal
            or (following and isinstance(following[0], SetupChanged))
        ):
            return True
        return len(following) == 1 and isinstance(following[0], Ended) and following[0].status == "failed"


class Player(Transport):
    has_cache = False

    def __init__(self, recording: Recording, run_id: str) -> None:
        """`run_id` is that of the trial's own run."""
        self.difference: str | None = None  # The first.
        self._recording = recording
        self._templates = {digest: Template(setup) for digest, setup in recording.setups.items()}
        self._run_id = run_id
        self._tapes = {
            recorded_id: _Tape(entries, whole=recorded_id not in recording.inner)
            for recorded_id, entries in recording.journals.items()
        }
        self._main = next(iter(self._tapes.values()))
        self._unplayed = dict(recording.inner)  # The runs of tools and hooks that have not begun today.
        self._by_run: dict[str, _Tape] = {}  # By the ids of today's runs.
        requests = [entry for entry in self._main.entries if isinstance(entry, Asked)]
        self.first_party = all(asked.first_party for asked in requests)
        self.platform = PLATFORMS[requests[0].platform if requests else "claude"]

    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        scope = current_run.get()
        assert scope
        if not scope.state.asked:  # It only keeps the cache alive, which depends on the clock.
            raise Failure("replay", "a replay has no cache", sent=False)
        outcome = None if self.difference else self._compare(scope, body, betas)
        if outcome is None:
            raise Failure("replay", "a request differs from the recorded one", retryable=False, sent=False)
        if isinstance(outcome, RequestFailed) and (refusal := outcome.refusal):
            raise api_failure(refusal.status, {}, {"message": refusal.message})
        if isinstance(outcome, RequestFailed):
            kind = "request_too_large" if outcome.cause == "too_long" else "invalid_request_error"
            raise Failure(kind, outcome.error, retryable=False, status=400)
        reader.begin(200, {"content-type": "application/json"})
        reader.feed(encode({"type": "message", **_message(outcome)}))
        reader.malformed |= outcome.malformed if isinstance(outcome, Replied) else {}

    def result(self, run_id: str, call_id: str) -> Result | None:
        answer = self._by_run[run_id].answers.get(call_id)
        ran = answer and answer.outcome in RAN
        return self._recording.result(answer.outcome, answer.content, answer.stored) if answer and ran else None

    def has_paused(self, run_id: str, call_id: str, measured: bool) -> bool:
        answer = self._by_run[run_id].answers.get(call_id) if run_id in self._by_run else None
        return bool(answer and answer.after_pause)

    def refused_extras(self, subjects: tuple[str, ...]) -> set[Extra]:
        """What the recorded run left out from its start, since the process had seen it refused before."""
        scope = current_run.get()
        assert scope
        tape = self._tape(scope)
        return tape.left_out_next() if tape else set()

    def runs_left_out(self) -> Iterator[tuple[str, str, dict[str, Run[Any]]]]:
        """Each recorded run that a call started and that was not played: its id, the call's, and its tree."""
        left_out = {run_id: call for run_id, call in self._unplayed.items() if call}
        for run_id, call in left_out.items():
            yield run_id, call, dict(self._as_recorded(run_id))

    def _as_recorded(self, run_id: str) -> Iterator[tuple[str, Run[Any]]]:
        if self._tapes.pop(run_id, None):
            run = State(self._recording.journals[run_id]).snapshot()
            yield run_id, run
            for child in run.children:
                yield from self._as_recorded(child)

    def finish(self) -> str | None:
        """How today's run differs from the recorded one, if it does."""
        for tape in () if self.difference else self._tapes.values():
            if next(tape.exchanges, None):
                where = f"turn {len(tape.state.turns) + 1} of {tape.state.started.agent}"
                return f"replay: the run ended before the recorded request for {where}"
        return self.difference

    def _compare(self, scope: ActiveRun, body: list[bytes], betas: str) -> Replied | Compacted | RequestFailed | None:
        state, tape = scope.state, self._tape(scope)
        assert state.asked
        purpose = "a summary before " if state.asked.compacts else ""
        where = f"the request for {purpose}turn {len(state.turns) + 1} of {state.started.agent}"
        if not (tape and (exchange := next(tape.exchanges, None))):
            self.difference = f"replay: {where} was not made in the recorded run"
            return None
        template = self._templates[tape.state.setup]
        recorded = template.body(tape.state, exchange[0])
        if b"".join(recorded[:-1]) == b"".join(body[:-1]):  # Then the history need not be decoded, turn after turn.
            recorded, body = [b'{"messages":[', recorded[-1]], [b'{"messages":[', body[-1]]
        old = _comparable(recorded, template.betas(tape.state), template)
        new = _comparable(body, betas, scope.template)
        if old == new:
            return exchange[1]
        path, old, new = _first_difference(old, new)
        heading = f"replay: {where} differs at {path.lstrip('.')} (- recorded, + today)"
        self.difference = "\n".join([heading, *_readable_diff(old, new)])
        return None

    def _tape(self, scope: ActiveRun) -> _Tape | None:
        run_id, parent = scope.journal.run_id, scope.node.parent
        if run_id not in self._by_run:
            tape: _Tape | None = self._main
            if parent and not parent.is_group:
                call = next(call for call in parent.journal.state.calls.values() if call.child == run_id)
                tape = self._tapes.get(self._by_run[parent.journal.run_id].children.get(call.id, ""))
            elif run_id != self._run_id and not run_id.startswith(f"{self._run_id}.earlier"):
                tape = self._inner_tape(scope.state.started)
            if not tape:
                return None
            self._by_run[run_id] = tape
        return self._by_run[run_id]

    def _inner_tape(self, today: Started) -> _Tape | None:
        """Runs may begin in any order, so the prompt decides. Failing that, any run of the agent shows a difference."""

        def distance(run_id: str) -> tuple[bool, bool]:
            recorded = self._tapes[run_id].last_start
            is_same = (recorded.prompt, recorded.context) == (today.prompt, today.context)
            return not is_same, self._unplayed[run_id] != current_call.get()

        candidates = [run_id for run_id in self._unplayed if self._tapes[run_id].last_start.agent == today.agent]
        if not candidates:
            return None
        closest = min(candidates, key=distance)
        del self._unplayed[closest]
        return self._tapes[closest]


def _message(entry: Replied | Compacted) -> Json:
    if isinstance(entry, Replied):
        return {
            "id": entry.message_id,
            "model": entry.model,
            "content": entry.content,
            "stop_reason": entry.stop_reason,
            "stop_details": entry.stop_details,
            "container": {"id": entry.container},
            "usage": _reported(entry.usage, entry.context_tokens),
        }
    by_server = entry.summary["type"] == "compaction"
    block = entry.summary if by_server else text_block(entry.summary["text"].removeprefix(SUMMARY_OPENING))
    usage = _reported(entry.usage, entry.usage.prompt + entry.usage.output)
    return {"content": [block], "stop_reason": "compaction" if by_server else "end_turn", "usage": usage}


def _reported(usage: Usage, context_tokens: int) -> Json:
    """The same totals, and the same size of the conversation, which decides when it is compacted."""
    counts = {
        "output_tokens": usage.output,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write,
        "input_tokens": usage.input,
    }
    last: Json = {}
    for name, count in counts.items():
        last[name] = min(count, context_tokens - sum(last.values()))
    before = {name: count - last[name] for name, count in counts.items()}
    last["cache_creation"] = {
        "ephemeral_1h_input_tokens": min(usage.cache_write_1h, last["cache_creation_input_tokens"])
    }
    return {
        "iterations": [{"type": "earlier", **before}, last],
        "server_tool_use": {"web_search_requests": usage.web_searches},
    }


def _comparable(body: list[bytes], betas: str, template: Template) -> Json:
    """Without what depends on the clock, the money left or the server."""
    request: Json = decode(b"".join(body))
    request |= {"max_tokens": template.setup.max_tokens, "diagnostics": None, "betas": betas}
    blocks = [block for message in request["messages"] for block in message["content"]]
    for holder in [request, *request.get("tools", ()), *request.get("system", ()), *blocks]:
        holder.pop("cache_control", None)
    if "tools" in request:  # So that a new tool is shown as that, and not as a change to all that follow it.
        request["tools"] = {tool.get("name") or str(place): tool for place, tool in enumerate(request["tools"])}
    return request


def _first_difference(old: Any, new: Any, path: str = "") -> tuple[str, Any, Any]:
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in old | new if old.get(key, _ABSENT) != new.get(key, _ABSENT))
        return _first_difference(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}")
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        index = next(index for index, item in enumerate(old) if item != new[index])
        return _first_difference(old[index], new[index], f"{path}[{index}]")
    return path, old, new


def _readable_diff(old: Any, new: Any) -> list[str]:
    are_texts = isinstance(old, str) and isinstance(new, str)
    texts = ["(nothing)" if value is _ABSENT else value if are_texts else pretty(value) for value in (old, new)]
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, *texts)))
    line_start = texts[0].rfind("\n", 0, same) + 1
    if (start := same - _LINE_LENGTH // 2) > line_start:  # The difference is far into a long line.
        texts = [f"{text[:line_start]}...{text[start:]}" for text in texts]
    lines = diff(*texts)
    shown = [line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in lines[:_DIFF_LINES]]
    return shown + ["..."] * (len(lines) > _DIFF_LINES)
