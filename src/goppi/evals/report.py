"""What an eval found. It is kept as the one step of a workflow whose children are the eval's runs."""

from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

import msgspec
from msgspec import Struct

from goppi.core.entries import StepFinished
from goppi.store.base import RunRow, Store

WORKFLOW, STEP = "eval", "eval report"
Measure: TypeAlias = Literal["turns", "tool_calls", "tokens", "cost"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
# Subagents are included. `cost` is in US dollars, as from a cold cache, so that it does not depend on what ran before.
Measures: TypeAlias = dict[Measure, float]


class Grade(Struct, frozen=True):
    """A model's opinion on a rubric."""

    model: str
    passed: bool
    reason: str


class Trial(Struct, kw_only=True):
    """One go at one case."""

    run_id: str | None = None  # None if it could not begin, and in a replay, which is not stored.
    answer: str = ""  # Its start, if it is long.
    measures: Measures = {}
    failures: list[str] = []  # None of them means a pass. One may have several lines.
    broken: bool = False  # It says nothing of the agent: the API failed, say, or the eval's cap was reached.
    notes: list[str] = []
    model_graded: Grade | None = None


class CaseResult(Struct, kw_only=True):
    name: str
    passed: bool
    passes: int
    interval: tuple[float, float]  # Wilson's, at 95%, for the pass rate.
    measures: Measures  # The mean of its trials.
    baseline: Measures | None
    problems: list[str]  # Why it did not pass. One may have several lines.
    notes: list[str]
    trials: list[Trial]


class SettingResult(Struct, kw_only=True):
    """The whole suite with one model and effort."""

    label: str
    model: str
    effort: str | None
    passed: bool
    passes: int
    trials: int
    interval: tuple[float, float]
    cost: float  # Of going through the suite once.
    problems: list[str]  # Of the suite as a whole.
    cases: list[CaseResult]


class Report(Struct, kw_only=True):
    id: str
    agent: str
    suite: str
    passed: bool
    repeat: int
    replay: bool
    spent: float  # What the eval really cost, with grading.
    cheapest: str | None  # The label of the cheapest setting that passed.
    settings: list[SettingResult]


def list_evals(store: Store, before: str | None = None) -> Iterator[RunRow]:
    """Newest first. The status is `done` if the gate passed, and `failed` with the reason `gate` if it did not."""
    return (run for run in store.runs(agent=WORKFLOW, before=before) if run.kind == "workflow")


def load_report(store: Store, eval_id: str) -> Report | None:
    """None for an eval that is still running or was interrupted, and for any other run."""
    for entry in reversed(store.load(eval_id).entries):
        if isinstance(entry, StepFinished) and entry.name == STEP:
            return msgspec.convert(entry.value, Report)
    return None
