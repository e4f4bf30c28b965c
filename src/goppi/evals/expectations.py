"""A case's `expect`: how it is read, and whether a run meets it."""

import json
import re
import runpy
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy from pydantic_core import to_json

from goppi.core.run import Call, Run
from goppi.core.values import Json, decode, encode, well_formed
from goppi.evals.report import MEASURE_NAMES, Measure, Measures, format_measure, short_json
from goppi.evals.syntax import Bare, Field, normalized
from goppi.runtime.threads import call_user
from goppi.text.display import counted

REGEX_SECONDS = 2
_LIMIT_KEYS: dict[str, Measure] = {
    "max_turns": "turns",
    "max_tool_calls": "tool_calls",
    "max_tokens": "tokens",
    "max_usd": "cost",
}
_ANSWER_KEYS = ("contains", "not_contains", "equals", "regex", "output")
_CALL_KEYS = ("calls", "not_calls", "order")
_KEYS = (*_ANSWER_KEYS, *_CALL_KEYS, *_LIMIT_KEYS, "check", "rubric", "status")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
type CheckFiles = dict[Path, dict[str, Any]]  # The globals of each file of checks, so that a suite runs each file once.


# Patterns for values and calls. Stubs and approvals use them too.


def matches(wanted: Any, found: Any) -> bool:
    """Keys that `wanted` leaves out may have any value. Lists must match item by item."""
    if isinstance(wanted, dict):
        if not isinstance(found, dict):
            return False
        return all(key in found and matches(item, found[key]) for key, item in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(wanted) == len(found) and all(map(matches, wanted, found, strict=True))
    if isinstance(found, str):
        return normalized(wanted) == normalized(found)
    meaning = wanted.meaning() if isinstance(wanted, Bare) else wanted
    return bool(meaning == found) and isinstance(meaning, bool) == isinstance(found, bool)


def without_prose(input: Json) -> Json:
    """Leave out the texts of several words. A model repeats an id exactly, but never a whole message."""
    kept = {}
    for key, value in input.items():
        if isinstance(value, dict):
            kept[key] = without_prose(value)
        elif not (isinstance(value, str) and len(value.split(maxsplit=1)) > 1):
            kept[key] = value
    return kept


@dataclass(frozen=True)
class CallPattern:
    """A tool's name, and some of the arguments of a call to it."""

    tool: str
    arguments: Json  # Bare words are kept as `Bare`, since `010` may have to match a text and `10` a number.
    source: Field

    @classmethod
    def read(cls, field: Field, what: str, optional: Collection[str] = ()) -> tuple[CallPattern, dict[str, Field]]:
        """Read a tool's name, or a mapping with `tool` and `with`. The mapping is returned too, for its other keys."""
        keys = {"tool": field} if isinstance(field.value, str) else field.keys(what, ["tool"], ["with", *optional])
        given = keys["with"].mapping() if "with" in keys else {}
        arguments = {name: item.data(keep_bare=True) for name, item in given.items()}
        return cls(tool=keys["tool"].text(), arguments=arguments, source=field), keys

    @property
    def input(self) -> Json:
        """The arguments as plain JSON data."""
        return self.source.mapping()["with"].data() if self.arguments else {}

    def matches(self, call: Call) -> bool:
        return call.name == self.tool and matches(self.arguments, call.input)

    def __str__(self) -> str:
        return f"{self.tool} with {short_json(self.input)}" if self.arguments else self.tool


# Regular expressions.

# The search runs in a child process. A search that backtracks keeps the GIL, so no timer or signal handler could end it
# in this one. `faulthandler` does not need the GIL, and it ends the child even if this process has been killed.
_SEARCH_PROGRAM = """
import faulthandler, json, re, sys
pattern, text, seconds = json.load(sys.stdin)
faulthandler.dump_traceback_later(seconds, exit=True)
print(bool(re.search(pattern, text)))
"""


class Regex:
    def __init__(self, source: Field) -> None:
        self.pattern = normalized(source.text())
        self._source = source
        self._is_too_slow = False  # Once it is, the case's other trials fail without waiting.
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise source.error(f"the regex is not valid: {error}") from None

    def is_in(self, text: str) -> bool:
        """This blocks. It raises `SetupError`, with the file and the line, if the search takes too long."""
        if not self._is_too_slow:
            search = subprocess.run(
                [sys.executable, "-I", "-S", "-W", "ignore", "-c", _SEARCH_PROGRAM],
                input=json.dumps([self.pattern, text, REGEX_SECONDS]).encode(),
                capture_output=True,
                check=False,
            )
            if search.returncode == 0:
                return search.stdout.strip() == b"True"
            self._is_too_slow = True
        raise self._source.error(
            f"the regex /{self.pattern:.80}/ did not finish within {REGEX_SECONDS} seconds; "
            "a repeat inside a repeat, as in (a+)+, can take for ever"
        )


# The keys of `expect`.


@dataclass(kw_only=True)
class Expect:
    status: str = "done"
    contains: list[str] = field(default_factory=list)
    not_contains: list[str] = field(default_factory=list)
    equals: str | None = None
    regex: list[Regex] = field(default_factory=list)
    output: Field | None = None
    calls: list[tuple[CallPattern, float | None]] = field(default_factory=list)  # Each has its `times`, if given.
    not_calls: list[CallPattern] = field(default_factory=list)
    order: list[CallPattern] = field(default_factory=list)
    limits: Measures = field(default_factory=dict)
    checks: dict[str, Callable[[Run[Any]], object]] = field(default_factory=dict)
    rubric: str | None = None

    @classmethod
    def read(cls, source: Field, check_files: CheckFiles) -> Expect:
        if not (keys := source.keys("expect", (), _KEYS)):
            raise source.error(f"expect is empty; its keys are {', '.join(_KEYS)}")
        expect = cls()
        for key, value in keys.items():
            is_empty = value.value == ({} if key == "output" else [])
            if is_empty or value.is_null:
                raise value.error(f"{value.name} is empty")
            match key:
                case "contains" | "not_contains":
                    setattr(expect, key, [normalized(item.text()) for item in value.items()])
                case "equals" | "rubric":
                    setattr(expect, key, normalized(value.text()).strip())
                case "not_calls" | "order":
                    setattr(expect, key, [CallPattern.read(item, f"an item of {key}")[0] for item in value.items()])
                case "calls":
                    expect.calls = [_read_expected_call(item) for item in value.items()]
                case "regex":
                    expect.regex = [Regex(item) for item in value.items()]
                case "output":
                    expect.output = value
                case "check":
                    expect.checks = {item.text(): _load_check(item, check_files) for item in value.items()}
                case "status":
                    expect.status = value.choice(("done", "waiting", "stopped", "failed"))
                case _:
                    expect.limits[_LIMIT_KEYS[key]] = value.number(whole=key != "max_usd")
        return expect

    @property
    def call_patterns(self) -> list[CallPattern]:
        return [*(pattern for pattern, _ in self.calls), *self.not_calls, *self.order]

    def failures(self, run: Run[Any], calls: list[Call], measures: Measures) -> list[str]:
        """What the run does not meet, apart from the checks and the rubric. `calls` includes those of its children.

        Call it in a thread, because a regex blocks. A regex that takes too long raises `SetupError`.
        """
        failures = []
        if run.status != self.status:
            pending = ", ".join(f"{call.name} needs {call.needs}" for call in run.pending)
            why = (run.detail or pending).rstrip(".")
            failures.append(f"the run is {run.status}, not {self.status}" + (f": {why}" if why else ""))
        elif run.reason == "empty":
            failures.append("the model gave no answer")
        else:
            failures += self._answer_failures(run)
        failures += self._call_failures(calls)
        for key, measure in _LIMIT_KEYS.items():
            if measure in self.limits and measures[measure] > self.limits[measure]:
                found = format_measure(measure, measures[measure])
                limit = format_measure(measure, self.limits[measure])
                failures.append(f"{MEASURE_NAMES[measure]}: {found} is over {key}, {limit}")
        return failures

    async def failed_checks(self, run: Run[Any]) -> list[str]:
        failures = []
        for name, function in self.checks.items():
            try:
                verdict = await call_user(function, run)
            except (Exception, SystemExit) as error:
                verdict = f"{type(error).__name__}: {error}".removesuffix(": ")
            if verdict is not True:  # None fails too, because `re.search` returns it when it finds nothing.
                why = verdict if verdict and isinstance(verdict, str) else f"it returned {verdict!r:.80}, not True"
                failures.append(well_formed(f"the check {name} failed: {why}"))
        return failures

    def _answer_failures(self, run: Run[Any]) -> Iterator[str]:
        answer = normalized(_without_json_escapes(run.partial_text))
        yield from (f"the answer lacks {short_json(text)}" for text in self.contains if text not in answer)
        yield from (f"the answer has {short_json(text)}" for text in self.not_contains if text in answer)
        yield from (f"the answer does not match /{regex.pattern}/" for regex in self.regex if not regex.is_in(answer))
        if self.equals is not None and answer.strip() != self.equals:
            yield f"the answer is not {short_json(self.equals)}"
        if self.output:
            yield from _output_failures(self.output, _output_as_json(run), "output")

    def _call_failures(self, calls: list[Call]) -> Iterator[str]:
        made = list(filter(_was_made, calls))
        for pattern, times in self.calls:
            count = sum(map(pattern.matches, made))
            if times is not None and count != times:
                yield f"{pattern} was called {counted(count, 'time')}, not {times:g}"
            elif times is None and not count:
                others = [call.input for call in made if call.name == pattern.tool]
                yield f"{pattern} was not called" + (f"; its calls had {short_json(others)}" if others else "")
        for pattern in self.not_calls:  # Here even a call that was refused counts.
            if call := next(filter(pattern.matches, calls), None):
                yield f"{pattern.tool} was called, with {short_json(call.input)}"
        remaining = iter(made)  # Each pattern goes on from the call that matched the pattern before it.
        if not all(any(map(pattern.matches, remaining)) for pattern in self.order):
            order = ", ".join(map(str, self.order))
            yield f"the calls are not in the order {order}: they were {short_json([call.name for call in made])}"


def _read_expected_call(field: Field) -> tuple[CallPattern, float | None]:
    pattern, keys = CallPattern.read(field, "an item of calls", ["times"])
    return pattern, keys["times"].number(whole=True) if "times" in keys else None


def _load_check(source: Field, check_files: CheckFiles) -> Callable[[Run[Any]], object]:
    if not (match := re.fullmatch(r"(.+\.py):(\w+)", source.text())):
        raise source.error("a check is FILE.py:FUNCTION, where the path starts at this file's folder")
    if (path := source.file.parent / match[1]) not in check_files:
        try:
            check_files[path] = runpy.run_path(str(path))
        except (Exception, SystemExit) as error:
            raise source.error(f"cannot load {path}: {type(error).__name__}: {error}") from None
    function: Callable[[Run[Any]], object] | None = check_files[path].get(match[2])
    if not callable(function):
        raise source.error(f"{path} has no function {match[2]}")
    return function


def _was_made(call: Call) -> bool:
    """A call that reached an approver was made, whatever the decision. One that the agent's code refused was not."""
    if call.outcome == "denied":
        return bool(call.decisions)
    return call.outcome not in ("invalid", "held", "skipped")


def _without_json_escapes(answer: str) -> str:
    """In JSON, a model may write Hangul as escapes, and then `not_contains` would never find it."""
    try:
        decode(answer)
    except ValueError, RecursionError:
        return answer
    return _JSON_STRING.sub(lambda string: encode(decode(string[0])).decode(), answer)


def _output_as_json(run: Run[Any]) -> Any:
    output = run.output if run.status == "done" else run.partial_text
    try:
        # An agent without `output=` gives text, which may be JSON.
        return decode(output if isinstance(output, str) else to_json(output))
    except ValueError, RecursionError:
        return output


def _output_failures(wanted: Field, found: Any, path: str) -> Iterator[str]:
    if isinstance(wanted.value, dict) and isinstance(found, dict):
        for key, item in wanted.value.items():
            if key in found:
                yield from _output_failures(item, found[key], f"{path}.{key}")
            else:
                yield f"{path} has no field {key}; it has {short_json(list(found))}"
    elif not matches(wanted.data(keep_bare=True), found):
        yield f"{path} is {short_json(found)}, not {short_json(wanted.data())}"
