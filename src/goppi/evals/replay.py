"""Recordings, and the transport that replays them for as long as today's requests are the recorded ones.

An inner run is one that a tool or a hook starts. The run of a subagent is not an inner run, but a child.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from goppi.claude.errors import Failure, api_failure
from goppi.claude.models import PLATFORMS
from goppi.claude.request import Template
from goppi.claude.stream import Reader
from goppi.claude.transports.base import Transport
from goppi.core import entries as e
from goppi.core.errors import NotFound, SetupError
from goppi.core.events import EventReader, RequestEnd
from goppi.core.model_texts import SUMMARY_OPENING
from goppi.core.run import Run
from goppi.core.state import State
from goppi.core.values import Content, Json, as_blocks, decode, encode, text_block
from goppi.evals.cases import Case, StubResult, recording_path
from goppi.reports.compare import diff, pretty
from goppi.runtime.active_run import ActiveRun, current_run
from goppi.store.base import Store
from goppi.text import files

# With these outcomes, the tool ran. Other outcomes come from goppi or a hook, and a replay produces them again.
TOOL_OUTCOMES = ("ok", "error", "unknown")
_DIFF_LINES = 40
_LINE_LENGTH = 160
_ABSENT: Any = object()

# Maps the id of each inner run to the id of the call that started it, or to None if no call did.
type InnerRuns = dict[str, str | None]
# The id of the call whose tool or `after_tool` hook is running. A replay skips both, and the runs that they start.
current_call: ContextVar[str | None] = ContextVar("goppi_eval_call", default=None)


@contextmanager
def in_call(call_id: str) -> Iterator[None]:
    outer = current_call.set(call_id)
    try:
        yield
    finally:
        current_call.reset(outer)


# Recordings.


class Recording(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The journals of a run and of all runs below it.

    Every request can be built again from a journal, which grows with each turn and not with the square of the turns.
    """

    journals: dict[str, list[e.Entry]]  # The keys are run ids. The first journal has the whole conversation.
    setups: dict[str, e.Setup]
    stored: dict[str, str]  # The large results, by digest.
    inner: InnerRuns = {}

    @classmethod
    def of(cls, store: Store, run_id: str, inner: InnerRuns | None = None) -> Self:
        recording = cls(journals={}, setups={}, stored={}, inner=inner or {})
        for top_id in (run_id, *recording.inner):
            recording._add(store, top_id)
        return recording

    @classmethod
    def load(cls, case: Case) -> Self:
        """A file is preferred to the case's own `recording` key, since `--record` writes only files."""
        path = recording_path(case.source.file, case.name)
        inline = None if path.exists() else case.recording
        if not (inline or path.exists()):
            raise case.source.error(f"the case {case.name!r} has no recording to replay; make one with --record")
        try:
            recording = msgspec.json.decode(inline.text() if inline else files.read_text(path), type=cls)
            if not recording._is_complete():
                raise msgspec.ValidationError("a part of it is missing")
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"the recording is damaged ({error}); make it again with --record"
            raise inline.error(problem) if inline else SetupError(f"{path}: {problem}.") from None
        return recording

    def save(self, suite: Path, case_name: str) -> None:
        files.write(recording_path(suite, case_name), self.to_json() + "\n", private=True)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def result(self, outcome: str, content: Content, stored: str | None) -> StubResult:
        """The result as the tool gave it, before a large one was cut."""
        if stored:
            media = [block for block in as_blocks(content) if block["type"] != "text"]
            content = [text_block(self.stored[stored]), *media] if media else self.stored[stored]
        return StubResult(content, is_error=outcome != "ok", recorded=True)

    def _add(self, store: Store, run_id: str) -> None:
        run = store.load(run_id)
        self.journals[run_id] = [_without_personal_data(entry) for entry in run.inherited + run.entries]
        for entry in self.journals[run_id]:
            if isinstance(entry, e.Started | e.SetupChanged) and entry.setup not in self.setups:
                self.setups[entry.setup] = e.decode_setup(store.blob(entry.setup))
            elif isinstance(entry, e.CallFinished) and entry.stored:
                self.stored[entry.stored] = store.blob(entry.stored).decode()
            elif isinstance(entry, e.Spawned) and entry.call and entry.child not in self.journals:
                with suppress(NotFound):  # The process ended before the child began.
                    self._add(store, entry.child)

    def _is_complete(self) -> bool:
        entries = [entry for journal in self.journals.values() for entry in journal]
        setups = {entry.setup for entry in entries if isinstance(entry, e.Started | e.SetupChanged)}
        stored = {entry.stored for entry in entries if isinstance(entry, e.CallFinished) and entry.stored}
        return (
            bool(entries)
            and all(journal and isinstance(journal[0], e.Started) for journal in self.journals.values())
            and self.inner.keys() <= self.journals.keys()
            and setups <= self.setups.keys()
            and stored <= self.stored.keys()
        )


def _without_personal_data(entry: e.Entry) -> e.Entry:
    """A recording goes into a repository, where paths and the names of approvers do not belong."""
    if isinstance(entry, e.Started):
        return replace(entry, source=None)
    return replace(entry, by="") if isinstance(entry, e.Decided) else entry


# Replaying.


class _RecordedRun:
    """One recorded journal, and how far it has been replayed."""

    def __init__(self, journal: list[e.Entry], *, is_inner: bool) -> None:
        """An inner run's inherited entries are skipped, because the runs that it continues have their own journals."""
        self.last_start = [entry for entry in journal if isinstance(entry, e.Started)][-1]
        first = journal.index(self.last_start) if is_inner else 0
        self.entries = journal[first:]
        self.state = State(journal[:first])  # It stays at the moment at which the current request was in flight.
        self.requests = self._requests()
        # The keys of these two are the ids of the calls in the replies that have been replayed.
        self.results: dict[str, e.CallFinished] = {}
        self.child_ids: dict[str, str] = {}
        self._position = -1  # Where the end of the current request is in `entries`.

    def extras_left_out(self) -> set[e.Extra]:
        """The extras that the next request left out from the start, before the API had refused it."""
        repairs = (entry for entry in self._until_next_request() if isinstance(entry, e.Repaired))
        return {extra for repair in repairs for extra in repair.without}

    def _requests(self) -> Iterator[RequestEnd]:
        """The requests for turns and compactions. Cache renewals depend on the clock, so they are not replayed."""
        reader = EventReader(self.last_start.run_id)
        for position, entry in enumerate(self.entries):
            for event in reader.events_of(entry):
                if not isinstance(event, RequestEnd) or isinstance(event.start, e.Renewing):
                    continue
                if not self._is_retried(position):
                    self._move_to(position)
                    yield event
            self.state.apply(entry)

    def _move_to(self, position: int) -> None:
        self._position = position
        for entry in self._until_next_request():
            if isinstance(entry, e.CallFinished):
                self.results[entry.call] = entry
            elif isinstance(entry, e.Spawned) and entry.call:
                self.child_ids[entry.call] = entry.child

    def _until_next_request(self) -> Iterator[e.Entry]:
        later = (self.entries[position] for position in range(self._position + 1, len(self.entries)))
        return takewhile(lambda entry: not isinstance(entry, e.Asked), later)

    def _is_retried(self, position: int) -> bool:
        """Whether the request that ends here failed, and the same request was simply sent again."""
        entry = self.entries[position]
        if not isinstance(entry, e.RequestFailed) or entry.cause or entry.refusal:
            return False
        match self.entries[position + 1 : position + 3]:
            case [e.SetupChanged(), *_] | [e.Ended(status="failed")]:
                return False
        return True


class Replay(Transport):
    """The transport of every agent in one trial. `run_id` is the id of the trial's own run."""

    has_cache = False

    def __init__(self, recording: Recording, run_id: str) -> None:
        self._recording = recording
        self._run_id = run_id
        self._first_difference: str | None = None
        self._templates = {digest: Template(setup) for digest, setup in recording.setups.items()}
        self._by_recorded_id = {
            recorded_id: _RecordedRun(journal, is_inner=recorded_id in recording.inner)
            for recorded_id, journal in recording.journals.items()
        }
        self._by_todays_id: dict[str, _RecordedRun] = {}
        self._main = next(iter(self._by_recorded_id.values()))
        self._inner_not_begun = dict(recording.inner)
        requests = [entry for entry in self._main.entries if isinstance(entry, e.Asked)]
        self.first_party = all(request.first_party for request in requests)
        self.platform = PLATFORMS[requests[0].platform if requests else "claude"]

    # What the engine asks of a transport.

    async def send(self, body: list[bytes], betas: str, reader: Reader) -> None:
        run = current_run.get()
        assert run
        if not run.state.asked:  # This request is a cache renewal.
            raise Failure("replay", "a replay has no cache", sent=False)
        match None if self._first_difference else self._recorded_end(run, body, betas):
            case e.Replied() | e.Compacted() as reply:
                reader.begin(200, {"content-type": "application/json"})
                reader.feed(encode({"type": "message", **_api_message(reply)}))
                if isinstance(reply, e.Replied):
                    reader.malformed |= reply.malformed
            case e.RequestFailed(refusal=e.Refusal() as refusal):
                raise api_failure(refusal.status, {}, {"message": refusal.message})
            case e.RequestFailed() as failed:
                kind = "request_too_large" if failed.cause == "too_long" else "invalid_request_error"
                raise Failure(kind, failed.error, retryable=False, status=400)
            case _:
                raise Failure("replay", "a request differs from the recorded one", retryable=False, sent=False)

    def has_paused(self, run_id: str, call_id: str, measured: bool) -> bool:
        recorded = self._by_todays_id.get(run_id)
        finished = recorded.results.get(call_id) if recorded else None
        return bool(finished and finished.after_pause)

    def refused_extras(self, subjects: tuple[str, ...]) -> set[e.Extra]:
        """The recorded run left these out from its start, because its process had seen the API refuse them."""
        run = current_run.get()
        assert run
        recorded = self._recorded_run(run)
        return recorded.extras_left_out() if recorded else set()

    # What the trial asks.

    def result(self, run_id: str, call_id: str) -> StubResult | None:
        finished = self._by_todays_id[run_id].results.get(call_id)
        if not finished or finished.outcome not in TOOL_OUTCOMES:
            return None
        return self._recording.result(finished.outcome, finished.content, finished.stored)

    def skipped_inner_runs(self) -> InnerRuns:
        """The inner runs that did not begin today, because the call that once started them got a recorded result."""
        return {run_id: call_id for run_id, call_id in self._inner_not_begun.items() if call_id}

    def take_recorded_tree(self, run_id: str) -> dict[str, Run[Any]]:
        """A skipped run and all runs below it, as they were recorded. `difference` then ignores them."""
        if not self._by_recorded_id.pop(run_id, None):
            return {}
        run = State(self._recording.journals[run_id]).snapshot()
        tree = {run_id: run}
        for child_id in run.children:
            tree |= self.take_recorded_tree(child_id)
        return tree

    def difference(self) -> str | None:
        """How today's run differs from the recorded one, if it does. Call this once, after the run."""
        if self._first_difference:
            return self._first_difference
        for recorded in self._by_recorded_id.values():
            if next(recorded.requests, None):
                where = f"turn {len(recorded.state.turns) + 1} of {recorded.state.started.agent}"
                return f"replay: the run ended before the recorded request for {where}"
        return None

    # Matching today's runs and requests with the recorded ones.

    def _recorded_end(self, run: ActiveRun, body: list[bytes], betas: str) -> e.RequestEnd | None:
        """How the recorded request ended. If today's request is not the same, note the difference and return None."""
        state = run.state
        assert state.asked
        purpose = "a summary before " if state.asked.compacts else ""
        where = f"the request for {purpose}turn {len(state.turns) + 1} of {state.started.agent}"
        recorded = self._recorded_run(run)
        if not recorded or not (request := next(recorded.requests, None)):
            self._first_difference = f"replay: {where} was not made in the recorded run"
            return None
        assert isinstance(request.start, e.Asked)
        template = self._templates[recorded.state.setup]
        recorded_body = template.body(recorded.state, request.start)
        # The last part of a body has all but the history. To decode an equal history in each turn would be slow.
        if b"".join(recorded_body[:-1]) == b"".join(body[:-1]):
            recorded_body = [b'{"messages":[', recorded_body[-1]]
            body = [b'{"messages":[', body[-1]]
        old = _comparable(recorded_body, template.betas(recorded.state), template)
        new = _comparable(body, betas, run.template)
        if old == new:
            return request.end
        path, old, new = _find_difference(old, new)
        heading = f"replay: {where} differs at {path.lstrip('.')} (- recorded, + today)"
        self._first_difference = "\n".join([heading, *_readable_diff(old, new)])
        return None

    def _recorded_run(self, run: ActiveRun) -> _RecordedRun | None:
        run_id = run.journal.run_id
        if run_id in self._by_todays_id:
            return self._by_todays_id[run_id]
        parent = run.node.parent
        if parent and not parent.is_group:
            call = next(call for call in parent.journal.state.calls.values() if call.child == run_id)
            recorded_id = self._by_todays_id[parent.journal.run_id].child_ids.get(call.id, "")
            recorded = self._by_recorded_id.get(recorded_id)
        elif run_id == self._run_id or run_id.startswith(f"{self._run_id}.earlier"):
            recorded = self._main
        else:
            recorded = self._take_inner_run(run.state.started)
        if recorded:
            self._by_todays_id[run_id] = recorded
        return recorded

    def _take_inner_run(self, today: e.Started) -> _RecordedRun | None:
        """Inner runs may begin in any order, so they are matched by their prompts.

        If no prompt matches, another run of the same agent is taken, so that the user gets a diff.
        """

        def distance(run_id: str) -> tuple[bool, bool]:
            start = self._by_recorded_id[run_id].last_start
            has_other_prompt = (start.prompt, start.context) != (today.prompt, today.context)
            has_other_call = self._inner_not_begun[run_id] != current_call.get()
            return has_other_prompt, has_other_call

        candidates = [
            run_id for run_id in self._inner_not_begun if self._by_recorded_id[run_id].last_start.agent == today.agent
        ]
        if not candidates:
            return None
        closest = min(candidates, key=distance)
        del self._inner_not_begun[closest]
        return self._by_recorded_id[closest]


def _api_message(entry: e.Replied | e.Compacted) -> Json:
    """The message of the API from which the entry was made."""
    if isinstance(entry, e.Replied):
        return {
            "id": entry.message_id,
            "model": entry.model,
            "content": entry.content,
            "stop_reason": entry.stop_reason,
            "stop_details": entry.stop_details,
            "container": {"id": entry.container},
            "usage": _api_usage(entry.usage, entry.context_tokens),
        }
    usage = _api_usage(entry.usage, entry.usage.prompt + entry.usage.output)
    if entry.summary["type"] == "compaction":
        return {"content": [entry.summary], "stop_reason": "compaction", "usage": usage}
    text = entry.summary["text"].removeprefix(SUMMARY_OPENING)
    return {"content": [text_block(text)], "stop_reason": "end_turn", "usage": usage}


def _api_usage(usage: e.Usage, context_tokens: int) -> Json:
    """Split the usage into two iterations, so that the last one adds up to `context_tokens`.

    The last iteration gives the size of the conversation, and that decides when the conversation is compacted.
    """
    totals = {
        "output_tokens": usage.output,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write,
        "input_tokens": usage.input,
    }
    last: Json = {}
    for name, total in totals.items():
        last[name] = min(total, context_tokens - sum(last.values()))
    earlier = {name: total - last[name] for name, total in totals.items()}
    one_hour_tokens = min(usage.cache_write_1h, last["cache_creation_input_tokens"])
    last["cache_creation"] = {"ephemeral_1h_input_tokens": one_hour_tokens}
    return {
        "iterations": [{"type": "earlier", **earlier}, last],
        "server_tool_use": {"web_search_requests": usage.web_searches},
    }


# Comparing two requests.


def _comparable(body: list[bytes], betas: str, template: Template) -> Json:
    """The request without the parts that depend on the clock, on the money that is left, or on the server."""
    request: Json = decode(b"".join(body))
    request |= {"max_tokens": template.setup.max_tokens, "diagnostics": None, "betas": betas}
    blocks = [block for message in request["messages"] for block in message["content"]]
    for part in [request, *request.get("tools", ()), *request.get("system", ()), *blocks]:
        part.pop("cache_control", None)
    if "tools" in request:  # In a list, a new tool would look like a change to all the tools after it.
        request["tools"] = {tool.get("name") or str(index): tool for index, tool in enumerate(request["tools"])}
    return request


def _find_difference(old: Any, new: Any, path: str = "") -> tuple[str, Any, Any]:
    """The path of the first value that differs, and its two versions."""
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in old | new if old.get(key, _ABSENT) != new.get(key, _ABSENT))
        return _find_difference(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}")
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        index = next(index for index, item in enumerate(old) if item != new[index])
        return _find_difference(old[index], new[index], f"{path}[{index}]")
    return path, old, new


def _readable_diff(old: Any, new: Any) -> list[str]:
    if isinstance(old, str) and isinstance(new, str):
        texts = [old, new]
    else:
        texts = ["(nothing)" if value is _ABSENT else pretty(value) for value in (old, new)]
    equal_characters = sum(1 for _ in takewhile(bool, map(str.__eq__, *texts, strict=False)))
    line_start = texts[0].rfind("\n", 0, equal_characters) + 1
    shown_from = equal_characters - _LINE_LENGTH // 2
    if shown_from > line_start:  # The difference is far into a long line.
        texts = [f"{text[:line_start]}...{text[shown_from:]}" for text in texts]
    lines = diff(*texts)
    shown = [line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in lines[:_DIFF_LINES]]
    return shown if len(lines) <= _DIFF_LINES else [*shown, "..."]
