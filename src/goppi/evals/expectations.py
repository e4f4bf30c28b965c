"""A case's `expect`: reading it, and holding a run to it."""

import re
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from goppi.core.run import Call, Run
from goppi.core.values import decode, encode
from goppi.evals.fields import Field
from goppi.evals.measures import NOUNS, figure
from goppi.evals.patterns import CallPattern, brief, composed, fits
from goppi.evals.regexes import Regex
from goppi.evals.report import Measure, Measures
from goppi.text.display import counted

_CEILINGS: dict[str, Measure] = {
    "max_turns": "turns",
    "max_tool_calls": "tool_calls",
    "max_tokens": "tokens",
    "max_usd": "cost",
}
_KEYS = (
    *("contains", "not_contains", "equals", "regex", "output", "calls", "not_calls", "order"),
    *(*_CEILINGS, "check", "rubric", "status"),
)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
Modules = dict[Path, dict[str, Any]]  # So that a file of checks is run once for a suite.


@dataclass
class Expect:
    status: str = "done"
    contains: list[str] = field(default_factory=list)
    not_contains: list[str] = field(default_factory=list)
    equals: str | None = None
    regex: list[Regex] = field(default_factory=list)
    output: Field | None = None
    calls: list[tuple[CallPattern, float | None]] = field(default_factory=list)  # With how many times.
    not_calls: list[CallPattern] = field(default_factory=list)
    order: list[CallPattern] = field(default_factory=list)
    ceilings: Measures = field(default_factory=dict)
    checks: dict[str, Callable[[Run[Any]], object]] = field(default_factory=dict)
    rubric: str | None = None

    @classmethod
    def read(cls, source: Field, modules: Modules) -> "Expect":
        expect = cls()
        if not (keys := source.keys("expect", (), _KEYS)):
            raise source.error(f"expect is empty; its keys are {', '.join(_KEYS)}")
        for key, value in keys.items():
            items = value.items() if key != "output" or value.is_null else []
            match key:
                case "contains" | "not_contains":
                    setattr(expect, key, [composed(item.text()) for item in items])
                case "equals" | "rubric":
                    setattr(expect, key, composed(value.text()).strip())
                case "not_calls" | "order":
                    setattr(expect, key, [CallPattern.read(item, f"an item of {key}")[0] for item in items])
                case "calls":
                    for call, more in (CallPattern.read(item, "an item of calls", ["times"]) for item in items):
                        expect.calls.append((call, more["times"].number(whole=True) if "times" in more else None))
                case "regex":
                    expect.regex = [Regex.read(item) for item in items]
                case "output" if value.value == {}:
                    raise value.error("output is empty")
                case "output":
                    expect.output = value
                case "check":
                    expect.checks = {item.text(): _function(item, modules) for item in items}
                case "status":
                    expect.status = value.choice(("done", "waiting", "stopped", "failed"))
                case _:
                    expect.ceilings[_CEILINGS[key]] = value.number(whole=key != "max_usd")
        return expect

    @property
    def patterns(self) -> list[CallPattern]:
        return [*(pattern for pattern, _ in self.calls), *self.not_calls, *self.order]

    def unmet(self, run: Run[Any], calls: list[Call], measures: Measures) -> Iterator[str]:
        """All but the checks and the rubric. `calls` has those of subagents too. A regex may block, or raise."""
        if run.status != self.status:
            waits = ", ".join(f"{call.name} needs {call.needs}" for call in run.pending)
            why = (run.detail or waits).rstrip(".")
            yield f"the run is {run.status}, not {self.status}" + (f": {why}" if why else "")
        elif run.reason == "empty":
            yield "the model gave no answer"
        else:
            yield from self._unmet_by_answer(run)
        yield from self._unmet_by_calls(calls)
        for key, measure in _CEILINGS.items():
            if measures[measure] > (ceiling := self.ceilings.get(measure, measures[measure])):
                found = figure(measure, measures[measure])
                yield f"{NOUNS[measure]}: {found} is over {key}, {figure(measure, ceiling)}"

    def _unmet_by_answer(self, run: Run[Any]) -> Iterator[str]:
        answer = composed(_unescaped(run.partial_text))
        yield from (f"the answer lacks {brief(text)}" for text in self.contains if text not in answer)
        yield from (f"the answer has {brief(text)}" for text in self.not_contains if text in answer)
        yield from (f"the answer does not match /{regex.pattern}/" for regex in self.regex if not regex.is_in(answer))
        if self.equals is not None and answer.strip() != self.equals:
            yield f"the answer is not {brief(self.equals)}"
        if self.output:
            yield from _unmet_by_output(self.output, _output_of(run), "output")

    def _unmet_by_calls(self, calls: list[Call]) -> Iterator[str]:
        made = list(filter(_was_made, calls))
        for pattern, times in self.calls:
            count = sum(map(pattern.matches, made))
            if times is not None and count != times:
                yield f"{pattern} was called {counted(count, 'time')}, not {times:g}"
            elif times is None and not count:
                others = [call.input for call in made if call.name == pattern.tool]
                yield f"{pattern} was not called" + (f"; its calls had {brief(others)}" if others else "")
        for pattern in self.not_calls:  # Even an attempt that came to nothing counts.
            if call := next(filter(pattern.matches, calls), None):
                yield f"{pattern.tool} was called, with {brief(call.input)}"
        rest = iter(made)
        if not all(any(map(pattern.matches, rest)) for pattern in self.order):
            order = ", ".join(map(str, self.order))
            yield f"the calls are not in the order {order}: they were {brief([call.name for call in made])}"


def _was_made(call: Call) -> bool:
    """One that reached an approver was, whatever the answer. One that the agent's own code refused was not."""
    return call.outcome not in ("invalid", "held", "skipped") and (call.outcome != "denied" or bool(call.decisions))


def _unescaped(answer: str) -> str:
    """In JSON, a model may spell Hangul in escapes, where `not_contains` would never find it."""
    try:
        decode(answer)
    except (ValueError, RecursionError):
        return answer
    return _JSON_STRING.sub(lambda string: encode(decode(string[0])).decode(), answer)


def _output_of(run: Run[Any]) -> Any:
    from pydantic_core import to_json

    output = run.output if run.status == "done" else run.partial_text
    try:
        return decode(output if isinstance(output, str) else to_json(output))  # Without `output=` it is JSON text.
    except (ValueError, RecursionError):
        return output


def _unmet_by_output(wanted: Field, found: Any, path: str) -> Iterator[str]:
    if isinstance(wanted.value, dict) and isinstance(found, dict):
        for key, item in wanted.value.items():
            if key in found:
                yield from _unmet_by_output(item, found[key], f"{path}.{key}")
            else:
                yield f"{path} has no field {key}; it has {brief(list(found))}"
    elif not fits(wanted.data(keep_bare=True), found):
        yield f"{path} is {brief(found)}, not {brief(wanted.data())}"


def _function(source: Field, modules: Modules) -> Callable[[Run[Any]], object]:
    if not (match := re.fullmatch(r"(.+\.py):(\w+)", source.text())):
        raise source.error("a check is FILE.py:FUNCTION, with the file's path from this file's folder")
    if (path := source.file.parent / match[1]) not in modules:
        try:
            modules[path] = runpy.run_path(str(path))
        except (Exception, SystemExit) as error:
            raise source.error(f"cannot load {path}: {type(error).__name__}: {error}") from None
    function: Callable[[Run[Any]], object] | None = modules[path].get(match[2])
    if not callable(function):
        raise source.error(f"{path} has no function {match[2]}")
    return function
