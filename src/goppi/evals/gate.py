"""From trials to a verdict.

A failed trial fails its case, unless repeats and a baseline show that it may be noise. A measure fails it by growing
past the tolerance, and by more than its own scatter explains.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

from goppi.evals.baseline import Baseline, Figures
from goppi.evals.measures import NOUNS, figure
from goppi.evals.report import MEASURES, CaseResult, Measure, SettingResult, Trial
from goppi.evals.stats import chance_of_drop, wilson

SIGNIFICANCE = 0.05
FEWEST_TRIALS = 5  # With fewer, the test could hardly ever tell a drop from noise.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Gate:
    baseline: Baseline | None
    tolerance: float  # Per cent.
    accepts: bool = False  # The trials are to become the baseline, so how they differ from it is only noted.

    def judge(self, label: str, model: str, effort: str | None, trials: dict[str, list[Trial]]) -> SettingResult:
        now = {name: Figures.of(its) for name, its in trials.items()}
        held_to = now if self.accepts else self.baseline or {}
        pairs = {name: (then, now[name]) for name in now if (then := held_to.get(name))}
        pairs = {name: pair for name, pair in pairs.items() if min(each.trials for each in pair) >= FEWEST_TRIALS}
        # Each case that ever fails is one more chance of a false alarm.
        unsteady = sum(any(each.passes < each.trials for each in pair) for pair in pairs.values())
        level = SIGNIFICANCE / max(1, unsteady)
        cases = [self._case(name, trials[name], now[name], level if name in pairs else None) for name in trials]
        problems = []
        if pairs and all(case.passed for case in cases):
            then_all, now_all = (_pooled([pair[side] for pair in pairs.values()]) for side in (0, 1))
            if chance_of_drop(then_all, now_all) < SIGNIFICANCE:
                problems.append(f"over all cases, the pass rate fell from {_rate(*then_all)} to {_rate(*now_all)}")
        passes, count = _pooled(list(now.values()))
        return SettingResult(
            label=label,
            model=model,
            effort=effort,
            passed=not problems and all(case.passed for case in cases),
            passes=passes,
            trials=count,
            interval=wilson(passes, count),
            cost=sum(trial.measures.get("cost", 0) / len(its) for its in trials.values() for trial in its),
            problems=problems,
            cases=cases,
        )

    def _case(self, name: str, trials: list[Trial], now: Figures, level: float | None) -> CaseResult:
        then, broken = (self.baseline or {}).get(name), any(trial.broken for trial in trials)
        counts = Counter(failure for trial in trials for failure in trial.failures)
        failures = [text if len(trials) == 1 else f"in {n} of {len(trials)}: {text}" for text, n in counts.items()]
        problems, notes = failures, list(dict.fromkeys(note for trial in trials for note in trial.notes))
        if failures and (then or self.accepts) and now.passes and not broken:
            before, after = (then or now).rate, now.rate
            if level is None:
                notes.append(f"to tell noise from a regression, this and the baseline need --repeat {FEWEST_TRIALS}")
            elif not self.accepts and chance_of_drop(before, after) < level:
                problems = [f"the pass rate fell from {_rate(*before)} to {_rate(*after)}", *failures]
            else:
                problems = []
                in_baseline = f", and {_rate(*before)} in the baseline" if then else ""
                notes += [f"it is unsteady: {_rate(*after)}{in_baseline}", *failures]
        growth = list(self._growth(then, now)) if then and not broken else []
        if self.accepts:
            notes += [] if problems else [f"accepted: {each}" for each in growth]
        elif growth:
            notes += [] if problems else ["if that is intended, accept it with --update"]
            problems += growth
        elif self.baseline is not None and not then:
            problems.append("it is not in the baseline; add it with --update")
        return CaseResult(
            name=name,
            passed=not problems,
            passes=now.passes,
            interval=wilson(now.passes, now.trials),
            measures=now.mean,
            baseline=then.mean if then else None,
            problems=problems,
            notes=notes,
            trials=trials,
        )

    def _growth(self, then: Figures, now: Figures) -> Iterator[str]:
        for measure in MEASURES:
            before, after = then.mean[measure], now.mean[measure]
            allowed = max(before * self.tolerance / 100, _STANDARD_ERRORS * _error(measure, then, now))
            if after - before > allowed + 1e-7:
                share = f"+{after / before - 1:.0%}; " if before else ""
                change = f"from {figure(measure, before)} to {figure(measure, after)}"
                yield f"{NOUNS[measure]} grew {change} ({share}the tolerance is {self.tolerance:g}%)"


def _error(measure: Measure, then: Figures, now: Figures) -> float:
    """Of the difference of two means. One trial shows no scatter, so it is taken to have the baseline's."""
    if then.trials < FEWEST_TRIALS:
        return 0
    before = then.deviation.get(measure, 0)
    after = now.deviation.get(measure, 0) if now.trials >= FEWEST_TRIALS else before
    return sqrt(before**2 / (then.passes or then.trials) + after**2 / (now.passes or now.trials))


def _pooled(figures: list[Figures]) -> tuple[int, int]:
    return sum(each.passes for each in figures), sum(each.trials for each in figures)


def _rate(passes: int, trials: int) -> str:
    return f"{passes}/{trials}"
