"""The report of an eval: what it contains, how it is stored, and how it is shown as text or as JUnit XML.

An eval is stored as a workflow. The trials are its children, and the report is its only step.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal
from xml.etree import ElementTree

import msgspec
from msgspec import Struct

from goppi.core.entries import StepFinished
from goppi.core.values import encode
from goppi.store.base import RunRow, Store
from goppi.text.display import counted, dollars, escaped

WORKFLOW_NAME = "eval"
STEP_NAME = "eval report"
_MAX_LINES = 10
_MAX_JSON_LENGTH = 200
# XML does not allow these characters, not even as character references.
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

type Measure = Literal["turns", "tool_calls", "tokens", "cost"]
MEASURE_NAMES: dict[Measure, str] = {"turns": "turns", "tool_calls": "tool calls", "tokens": "tokens", "cost": "cost"}
# Measures include subagents. `cost` is in US dollars and assumes a cold cache, so earlier runs do not change it.
type Measures = dict[Measure, float]


class Grade(Struct, frozen=True, kw_only=True):
    """A model's verdict on a rubric."""

    model: str
    passed: bool
    reason: str


class Trial(Struct, kw_only=True):
    """One run of one case."""

    run_id: str | None = None  # None if the run could not begin, and in a replay, which stores nothing.
    answer: str = ""  # Only the start of a long answer is kept.
    measures: Measures = {}
    failures: list[str] = []  # The trial has passed if this is empty. An item may have several lines.
    broken: bool = False  # The failure is not the agent's fault, as when the API failed or the eval reached its cap.
    notes: list[str] = []
    model_graded: Grade | None = None


class CaseResult(Struct, kw_only=True):
    name: str
    passed: bool
    passes: int
    interval: tuple[float, float]  # The 95% Wilson interval of the pass rate.
    measures: Measures  # The mean of its trials.
    baseline: Measures | None
    problems: list[str]  # Why it did not pass. An item may have several lines.
    notes: list[str]
    trials: list[Trial]


class SettingResult(Struct, kw_only=True):
    """The result of the whole suite with one model and one effort."""

    label: str
    model: str
    effort: str | None
    passed: bool
    passes: int
    trials: int
    interval: tuple[float, float]
    cost: float  # What it costs to run each case once.
    problems: list[str]  # Problems that belong to the whole suite and not to one case.
    cases: list[CaseResult]


class Report(Struct, kw_only=True):
    id: str
    agent: str
    suite: str
    passed: bool
    repeat: int
    replay: bool
    spent: float  # What the eval really cost, including the grader.
    cheapest: str | None  # The label of the cheapest setting that passed.
    settings: list[SettingResult]


# Stored reports.


def list_evals(store: Store, before: str | None = None) -> Iterator[RunRow]:
    """Newest first. The status is `done` if the gate passed, and `failed` with the reason `gate` if it did not."""
    return (run for run in store.runs(agent=WORKFLOW_NAME, before=before) if run.kind == "workflow")


def load_report(store: Store, eval_id: str) -> Report | None:
    """None if the eval is still running or was interrupted, or if the run is not an eval."""
    for entry in reversed(store.load(eval_id).entries):
        if isinstance(entry, StepFinished) and entry.name == STEP_NAME:
            return msgspec.convert(entry.value, Report)
    return None


# Text, which is the same for a terminal, JUnit and pytest.


def format_measure(measure: Measure, value: float) -> str:
    if measure == "cost":
        return dollars(value)
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1):g}"


def short_json(value: Any) -> str:
    text = encode(value).decode()
    return text if len(text) <= _MAX_JSON_LENGTH else f"{text[:_MAX_JSON_LENGTH]}..."


def summary(setting: SettingResult) -> str:
    cases = counted(len(setting.cases), "case")
    if failed := sum(not case.passed for case in setting.cases):
        return f"{failed} of {cases} failed"
    return setting.problems[0] if setting.problems else f"{cases} passed"


def explanation(case: CaseResult) -> str:
    """The case's problems and notes, and the id of a run to look at."""
    lines = _first_lines(case.problems) + _first_lines([f"note: {note}" for note in case.notes])
    trial = next((trial for trial in case.trials if trial.failures), case.trials[0])
    if case.problems and trial.answer:
        lines.append(f"answer: {short_json(trial.answer)}")
    if case.problems and trial.run_id:
        lines.append(f"run: {trial.run_id}")
    return "\n".join(lines)


def _first_lines(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more"]


# JUnit XML, which CI systems show as tests.


def junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=report.suite)
    for setting in report.settings:
        suite = ElementTree.SubElement(root, "testsuite", name=f"{report.agent} ({setting.label})")
        for case in setting.cases:
            test = _add_test(suite, case.name, case.problems, broken=any(trial.broken for trial in case.trials))
            ElementTree.SubElement(test, "system-out").text = explanation(case)
        if setting.problems:
            _add_test(suite, "(all cases)", setting.problems, broken=False)
    for element in [root, *root]:
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    text = _NOT_XML.sub(lambda match: escaped(match[0]), ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _add_test(suite: ElementTree.Element, name: str, problems: list[str], *, broken: bool) -> ElementTree.Element:
    test = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=name)
    if problems:
        problem = ElementTree.SubElement(test, "error" if broken else "failure", message=problems[0].partition("\n")[0])
        problem.text = "\n".join(problems)
    return test
