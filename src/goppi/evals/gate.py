"""The gate, which decides from the trials whether each case passes, and the baseline that it compares them with.

A failed trial fails its case, unless the repeats and the baseline show that the failure may be noise. A case also
fails if a measure grows by more than the tolerance, and by more than the variation between its trials can explain.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import comb, sqrt
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import msgspec

from goppi.core.errors import SetupError
from goppi.evals.report import MEASURE_NAMES, CaseResult, Measure, Measures, SettingResult, Trial, format_measure
from goppi.evals.syntax import Field, error_at, normalized, read_yaml
from goppi.text.files import read_text

_SIGNIFICANCE = 0.05
_MIN_TRIALS = 5  # With fewer, the test could almost never tell a real drop from noise.
_STANDARD_ERRORS = 2
_Z_95 = 1.959964


# Pass rates.


class PassRate(NamedTuple):
    passes: int
    trials: int

    def __str__(self) -> str:
        return f"{self.passes}/{self.trials}"


def wilson(passes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson interval of a pass rate."""
    centre = passes + _Z_95**2 / 2
    scale = trials + _Z_95**2
    half_width = _Z_95 * sqrt(passes * (trials - passes) / trials + _Z_95**2 / 4)
    return max(0, round((centre - half_width) / scale, 4)), min(1, round((centre + half_width) / scale, 4))


def chance_of_drop(old: PassRate, new: PassRate) -> float:
    """Fisher's exact test: how likely it is that the new trials have so many failures, if nothing has changed."""
    new_failures = new.trials - new.passes
    failures = new_failures + old.trials - old.passes
    at_least_as_many = range(new_failures, min(failures, new.trials) + 1)
    ways = sum(comb(new.trials, count) * comb(old.trials, failures - count) for count in at_least_as_many)
    return ways / comb(new.trials + old.trials, failures)


# The baseline.


class Figures(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the trials of one case add up to. A baseline stores this for each case."""

    passes: int
    trials: int
    mean: Measures
    deviation: Measures = {}

    @property
    def rate(self) -> PassRate:
        return PassRate(self.passes, self.trials)

    @classmethod
    def of(cls, trials: list[Trial]) -> Figures:
        """If any trial passed, only those are measured. One that fails early says nothing of what an answer costs."""
        passed = [trial for trial in trials if not trial.failures]
        rows = [trial.measures for trial in passed or trials if trial.measures]
        columns = {measure: [row[measure] for row in rows] for measure in MEASURE_NAMES if rows}
        return cls(
            passes=len(passed),
            trials=len(trials),
            mean={measure: round(fmean(column), 8) for measure, column in columns.items()},
            deviation={measure: round(stdev(column), 8) for measure, column in columns.items() if len(column) > 1},
        )


type Baseline = dict[str, Figures]  # The keys are the names of the cases.


def load_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise SetupError(f"There is no baseline {path}; make it with --update.")
    documents = read_yaml(read_text(path), path)  # The file is JSON, but the YAML reader gives errors their lines.
    if len(documents) != 1:
        raise error_at(path, 1, "this is not a baseline; delete it, and make it again with --update")
    cases = documents[0].keys("a baseline", ["cases"])["cases"].mapping()
    return {normalized(name): _read_figures(field) for name, field in cases.items()}


def _read_figures(field: Field) -> Figures:
    keys = field.keys("a case of a baseline", ["passes", "trials", "mean"], ["deviation"])
    passes = int(keys["passes"].number(whole=True))
    trials = int(keys["trials"].number(whole=True))
    if trials == 0 or passes > trials:
        raise field.error(f"there cannot be {passes} passes in {trials} trials")

    def measures(key: str) -> Measures:
        given = keys[key].keys(key, MEASURE_NAMES)
        return {measure: given[measure].number() for measure in MEASURE_NAMES}

    return Figures(
        passes=passes,
        trials=trials,
        mean=measures("mean"),
        deviation=measures("deviation") if "deviation" in keys else {},
    )


def baseline_text(baseline: Baseline) -> str:
    """Each case has one line, so that a diff shows which cases have changed."""
    lines = [json.dumps({name: msgspec.to_builtins(baseline[name])}, ensure_ascii=False) for name in sorted(baseline)]
    return '{"cases": {\n' + ",\n".join(f"  {line[1:-1]}" for line in lines) + "\n}}\n"


# The gate.


@dataclass(frozen=True)
class Gate:
    baseline: Baseline | None
    tolerance: float  # A percentage.
    update: bool = False  # The trials will become the baseline, so a difference from it is a note and not a problem.

    def judge(self, label: str, model: str, effort: str | None, trials: dict[str, list[Trial]]) -> SettingResult:
        """`trials` has the trials of each case, by the case's name."""
        new = {name: Figures.of(case_trials) for name, case_trials in trials.items()}
        old = new if self.update else self.baseline or {}
        # Only these cases have enough trials for a statistical test.
        testable = {name for name in new if name in old and min(old[name].trials, new[name].trials) >= _MIN_TRIALS}
        # Each flaky case is one more chance of a false alarm, so the threshold is divided by their number.
        unsteady = sum(old[name].passes < old[name].trials or new[name].passes < new[name].trials for name in testable)
        significance = _SIGNIFICANCE / max(1, unsteady)
        cases = [
            self._judge_case(name, trials[name], new[name], significance if name in testable else None) for name in new
        ]

        problems = []
        all_cases_passed = all(case.passed for case in cases)
        if testable and all_cases_passed:
            old_rate = _pooled_rate(old[name] for name in testable)
            new_rate = _pooled_rate(new[name] for name in testable)
            if chance_of_drop(old_rate, new_rate) < _SIGNIFICANCE:
                problems.append(f"over all cases, the pass rate fell from {old_rate} to {new_rate}")
        rate = _pooled_rate(new.values())
        return SettingResult(
            label=label,
            model=model,
            effort=effort,
            passed=all_cases_passed and not problems,
            passes=rate.passes,
            trials=rate.trials,
            interval=wilson(rate.passes, rate.trials),
            cost=sum(trial.measures.get("cost", 0) / new[name].trials for name in new for trial in trials[name]),
            problems=problems,
            cases=cases,
        )

    def _judge_case(self, name: str, trials: list[Trial], new: Figures, significance: float | None) -> CaseResult:
        """`significance` is None if there are too few trials for a statistical test."""
        old = (self.baseline or {}).get(name)
        broken = any(trial.broken for trial in trials)
        counts = Counter(failure for trial in trials for failure in trial.failures)
        problems = [text if len(trials) == 1 else f"in {n} of {len(trials)}: {text}" for text, n in counts.items()]
        notes = list(dict.fromkeys(note for trial in trials for note in trial.notes))

        may_be_noise = problems and new.passes and not broken and (old or self.update)
        if may_be_noise:
            if significance is None:
                notes.append(f"to tell noise from a regression, run this and the baseline with --repeat {_MIN_TRIALS}")
            elif old and not self.update and chance_of_drop(old.rate, new.rate) < significance:
                problems.insert(0, f"the pass rate fell from {old.rate} to {new.rate}")
            else:
                in_baseline = f", and {old.rate} in the baseline" if old else ""
                notes += [f"it is unsteady: {new.rate}{in_baseline}", *problems]
                problems = []

        growth = list(self._growth(old, new)) if old and not broken else []
        if self.update:
            if not problems:
                notes += [f"accepted: {text}" for text in growth]
        elif growth:
            if not problems:
                notes.append("if that is intended, accept it with --update")
            problems += growth
        elif self.baseline is not None and not old:
            problems.append("it is not in the baseline; add it with --update")
        return CaseResult(
            name=name,
            passed=not problems,
            passes=new.passes,
            interval=wilson(new.passes, new.trials),
            measures=new.mean,
            baseline=old.mean if old else None,
            problems=problems,
            notes=notes,
            trials=trials,
        )

    def _growth(self, old: Figures, new: Figures) -> Iterator[str]:
        for measure, name in MEASURE_NAMES.items():
            before = old.mean[measure]
            after = new.mean[measure]
            allowed = max(before * self.tolerance / 100, _STANDARD_ERRORS * _standard_error(measure, old, new))
            if after - before > allowed + 1e-7:
                share = f"+{after / before - 1:.0%}; " if before else ""
                change = f"from {format_measure(measure, before)} to {format_measure(measure, after)}"
                yield f"{name} grew {change} ({share}the tolerance is {self.tolerance:g}%)"


def _standard_error(measure: Measure, old: Figures, new: Figures) -> float:
    """The standard error of the difference of the means. With few new trials, the baseline's deviation is used."""
    if old.trials < _MIN_TRIALS:
        return 0
    old_deviation = old.deviation.get(measure, 0)
    new_deviation = new.deviation.get(measure, 0) if new.trials >= _MIN_TRIALS else old_deviation
    return sqrt(old_deviation**2 / (old.passes or old.trials) + new_deviation**2 / (new.passes or new.trials))


def _pooled_rate(cases: Iterable[Figures]) -> PassRate:
    rates = [case.rate for case in cases]
    return PassRate(sum(rate.passes for rate in rates), sum(rate.trials for rate in rates))
