"""The figures that later evals are held to, in a file for the repository."""

import json
from pathlib import Path
from statistics import fmean, stdev

import msgspec

from goppi.core.errors import SetupError
from goppi.evals.fields import Field, read_text, yaml_documents
from goppi.evals.patterns import composed
from goppi.evals.report import MEASURES, Measures, Trial


class Figures(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one case."""

    passes: int
    trials: int
    mean: Measures
    deviation: Measures = {}

    @property
    def rate(self) -> tuple[int, int]:
        return self.passes, self.trials

    @classmethod
    def of(cls, trials: list[Trial]) -> "Figures":
        """A trial that fails early is cheap, and says nothing of what an answer costs."""
        passed = [trial for trial in trials if not trial.failures]
        measured = [trial.measures for trial in passed or trials if trial.measures]
        columns = {measure: [row[measure] for row in measured] for measure in MEASURES if measured}
        mean = {measure: round(fmean(column), 8) for measure, column in columns.items()}
        deviation = {measure: round(stdev(column), 8) for measure, column in columns.items() if len(column) > 1}
        return cls(len(passed), len(trials), mean, deviation)


Baseline = dict[str, Figures]


def load_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise SetupError(f"There is no baseline {path}; make it with --update.")
    if len(documents := yaml_documents(read_text(path), path)) != 1:  # JSON is YAML too, and so errors have lines.
        raise SetupError(f"{path}, line 1: this is not a baseline; delete it, and make it again with --update.")
    cases = documents[0].keys("a baseline", ["cases"])["cases"].mapping()
    return {composed(name): _figures(field) for name, field in cases.items()}


def _figures(field: Field) -> Figures:
    def measures(key: str) -> Measures:
        given = keys[key].keys(key, MEASURES) if key in keys else {}
        return {measure: given[measure].number() for measure in MEASURES if given}

    keys = field.keys("a case of a baseline", ["passes", "trials", "mean"], ["deviation"])
    passes, trials = (int(keys[key].number(whole=True)) for key in ("passes", "trials"))
    if not passes <= trials > 0:
        raise field.error(f"{passes} passes in {trials} trials cannot be")
    return Figures(passes, trials, measures("mean"), measures("deviation"))


def baseline_text(baseline: Baseline) -> str:
    """A line for each case, so that a diff shows which have changed."""
    lines = [json.dumps({name: msgspec.to_builtins(baseline[name])}, ensure_ascii=False) for name in sorted(baseline)]
    return '{"cases": {\n' + ",\n".join(f"  {line[1:-1]}" for line in lines) + "\n}}\n"
