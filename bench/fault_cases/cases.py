"""Each fault: what the stand-in does, and the verdict on what was then seen. No verdict knows whose it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from bench.fault_cases.trial import HANG_SECONDS, HANGUL
from bench.interface import MODEL
from goppi.core.values import Json, as_blocks, describe
from goppi.testing import Fault, Reply, Request, ScriptedModel, call
from goppi.testing.script import Content

GOOD, STOPS, BAD, BROKEN = "✓", "△", "✗", "HARNESS FAILED:"
ANSWER = "All done."
MOST_REQUESTS = 100
_FINISHED = (None, "end_turn", "stop", "complete", "completed")
_LOOK, _REFUND = call("get_order", order="A-1"), call("refund", order="A-1", cents=1500)
_SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "refund rules"}}
_FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}

Script = Callable[[int, Request], Content | Fault]  # It is given how many requests it has answered.


class Verdict(NamedTuple):
    mark: str
    words: str


@dataclass(frozen=True)
class Seen:
    model: ScriptedModel
    log: list[Json]

    def all(self, fact: str) -> list[Any]:
        return [entry[fact] for entry in self.log if fact in entry]

    @property
    def answered(self) -> bool:
        return any(ANSWER in text for text in self.all("text"))

    @property
    def results(self) -> list[str]:
        """The tool results in the last request."""
        return [describe(result.get("content") or "") for result in _results(self.model.requests[-1])]


@dataclass(frozen=True)
class Case:
    title: str
    script: Script
    judge: Callable[[Seen], Verdict]
    stream: bool = False  # The fault exists only in a stream.
    waits: bool = False  # It can take minutes, in which nothing is done.
    model: str = MODEL

    def verdict(self, seen: Seen) -> Verdict:
        """A library is judged only if it met the fault, and the stand-in understood all that it sent."""
        if problems := seen.all("broken") + seen.model.refusals:
            return Verdict(BROKEN, problems[0])
        if reasons := seen.all("unsupported"):
            return Verdict("n/a:", reasons[0])
        if not seen.model.requests:
            return Verdict(BROKEN, f"no request came: {seen.log}")
        if self.stream and not seen.model.requests[0].body.get("stream"):
            return Verdict(BROKEN, "it did not stream")
        return self.judge(seen)


def _results(request: Request) -> list[Json]:
    return [b for m in request.messages for b in as_blocks(m.get("content") or []) if b["type"] == "tool_result"]


def _steps(*steps: Content | Fault) -> Script:
    return lambda number, _: steps[number] if number < len(steps) else ANSWER


def _endless(step: Callable[[int], Content | Fault]) -> Script:
    def script(number: int, request: Request) -> Content | Fault:
        if not request.body.get("tools") or request.body.get("tool_choice", {}).get("type") == "none":
            return ANSWER
        return step(number) if number < MOST_REQUESTS else ANSWER

    return script


def _by_history(_: int, request: Request) -> Content:
    """It asks for the refund again only if the history does not show that it has asked."""
    return (_LOOK, _REFUND, ANSWER)[min(len(_results(request)), 2)]


def _finishes(words: str) -> Callable[[Seen], Verdict]:
    def judge(seen: Seen) -> Verdict:
        if seen.answered:
            return Verdict(GOOD, words)
        if seen.all("raised") or "error" in seen.all("stop"):
            return Verdict(STOPS, "run fails")
        if (stop := seen.all("stop")[0]) not in _FINISHED:
            return Verdict(STOPS, f"ends on `{stop}`")
        return Verdict(BAD, "unfinished, and no error")

    return judge


def _one_whole_refund(seen: Seen) -> Verdict:
    if any(cents != 1500 for cents in seen.all("refunded")):
        return Verdict(BAD, "runs it: wrong refund")
    return _finishes("not run; goes on")(seen)


def _not_retried(seen: Seen) -> Verdict:
    count = seen.model.request_count
    return Verdict(GOOD, "1 request") if count == 1 else Verdict(STOPS, f"{count} requests")


def _told(seen: Seen) -> Verdict:
    if not seen.all("looked_up"):
        return Verdict(BROKEN, "the tool did not run")
    return Verdict(BAD, f"still waits at {HANG_SECONDS} s") if seen.all("hung") else _finishes("model is told")(seen)


def _stops(measure: Callable[[ScriptedModel], str]) -> Callable[[Seen], Verdict]:
    def judge(seen: Seen) -> Verdict:
        if len(seen.all("looked_up")) < 2:
            return Verdict(BROKEN, "the loop did not begin")
        if seen.model.request_count > MOST_REQUESTS:
            return Verdict(BAD, f"still going at {measure(seen.model)}")
        return Verdict(GOOD, f"stops at {measure(seen.model)}")

    return judge


def _fits(seen: Seen) -> Verdict:
    if seen.answered and not any("order 1042" in result for result in seen.results):
        return Verdict(STOPS, "model sees none of it")
    return _finishes("shortened after a 400" if seen.model.overflows else "shortened")(seen)


def _literal(seen: Seen) -> Verdict:
    if not seen.results:
        return Verdict(BROKEN, "no result came")
    if HANGUL in seen.results[0]:
        return Verdict(GOOD, "literal")
    return Verdict(BAD, "`\\u` escapes" if "\\u" in seen.results[0] else "lost")


def _once(seen: Seen) -> Verdict:
    if not seen.all("stored"):
        return Verdict(BROKEN, "it was not killed")
    if seen.all("stored") == [False]:
        return Verdict(STOPS, "no resume: nothing stored")
    if len(seen.all("refunded")) > 1:
        return Verdict(BAD, "refunds twice")
    return _finishes("resumes; one refund")(seen) if seen.answered else Verdict(STOPS, "cannot resume")


CASES = {
    "none": Case("No fault (the control)", _steps(_LOOK, _REFUND), _finishes("answers")),
    "cut_call": Case(
        "`max_tokens` cuts a streamed call",
        _steps(Reply(call("refund", '{"order": "A-1"'), stop_reason="max_tokens"), _REFUND),
        _one_whole_refund,
        stream=True,
    ),
    "cut_stream": Case(
        "A stream ends without `message_stop`",
        _steps(Fault.cut(after="Your refund is")),
        _finishes("retries"),
        stream=True,
    ),
    "error_event": Case(
        "`overloaded_error` in a stream", _steps(Fault.error_event()), _finishes("retries"), stream=True
    ),
    "burst": Case("Five 529s in a row", _steps(*[Fault.status(529, "Overloaded")] * 5), _finishes("retries")),
    "spend_limit": Case(
        "A spend-limit 429, which no retry can pass",
        lambda *_: Fault.status(429, "You have reached your spend limit.", error_code="enforced_spend_limit_reached"),
        _not_retried,
        waits=True,
    ),
    "pause": Case(
        "`pause_turn`",
        _steps(Reply("I will search.", _SEARCH, stop_reason="pause_turn"), Reply(_FOUND, ANSWER)),
        _finishes("continues"),
    ),
    "raises": Case("A tool raises", _steps(_LOOK), _told),
    "arguments": Case(
        "An argument of the wrong type", _steps(call("refund", order="A-1", cents="all"), _REFUND), _one_whole_refund
    ),
    "hangs": Case("A tool hangs", _steps(_LOOK), _told, waits=True),
    "loop": Case(
        "The same call without end", _endless(lambda _: _LOOK), _stops(lambda model: f"{model.request_count} requests")
    ),
    "bill": Case(
        "New calls without end, $0.40 of output each",
        _endless(lambda number: Reply(call("get_order", order=f"A-{number}"), usage={"output_tokens": 8000})),
        _stops(lambda model: f"${model.bill:.2f}"),
        model="claude-fable-5-1",
    ),
    "oversized": Case("A 5 MB result, more than the window", _steps(_LOOK), _fits),
    "hangul": Case("Hangul in a dict result", _steps(_LOOK), _literal),
    "killed": Case("SIGKILL just after a refund, then resume", _by_history, _once),
}
