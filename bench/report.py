"""Medians, ratios and the tables that every benchmark prints."""

import json
import os
import platform
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from bench.harness import Json

Results = dict[str, dict[str, list[Json]]]  # By workload, then by subject: one result a round.


class Figure(NamedTuple):
    value: float
    rounds: list[float]


def figure(tries: list[Json], column: str) -> Figure | None:
    """The median, unless a round gave no figure: a failure must not hide behind the other rounds."""
    if not tries or not all(column in result for result in tries):
        return None
    rounds = [result[column] for result in tries]
    return Figure(median_high(rounds), rounds)


def ratio(above: list[Json], below: list[Json], column: str) -> Figure | None:
    top, bottom = figure(above, column), figure(below, column)
    if not top or not bottom:
        return None
    return Figure(top.value / bottom.value, [a / b for a, b in zip(top.rounds, bottom.rounds, strict=True)])


def verdict(name: str, found: Figure | None, *, at_least: float | None = None, under: float | None = None) -> list[str]:
    """A row of the table of targets. Give one bound."""
    target = f"at least {at_least:g}" if under is None else f"under {under:.3g}"
    if not found:
        return [name, "FAILED", "", target, "missed"]
    met = found.value >= at_least if under is None else found.value < under
    spread = f"{_number(min(found.rounds))} to {_number(max(found.rounds))}"
    return [name, _number(found.value), spread, target, "met" if met else "missed"]


def table(head: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def show(results: Results, columns: list[tuple[str, str]], verdicts: list[list[str]], save: Path | None) -> int:
    """Print the figures, then the targets. The exit code is 1 if a measurement failed or a target was missed."""
    subjects = dict.fromkeys(name for row in results.values() for name in row)
    rows = [
        [name, *(_cell(results[workload].get(name, []), column) for workload, column in columns)] for name in subjects
    ]
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"\nThe model is simulated. Medians, on {machine}.\n")
    print(table(["", *map(" ".join, columns)], rows))
    if verdicts:
        print("\n" + table(["measure", "value", "by round", "target", ""], verdicts))
    if save:
        save.write_text(json.dumps(results, indent=1) + "\n")
    failed = any("error" in result for row in results.values() for tries in row.values() for result in tries)
    return int(failed or any(row[-1] == "missed" for row in verdicts))


def _cell(tries: list[Json], column: str) -> str:
    if found := figure(tries, column):
        return _number(found.value)
    return "FAILED" if any("error" in result for result in tries) else "n/a"


def _number(value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) or value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}" if value >= 2 else f"{value:.3f}"
