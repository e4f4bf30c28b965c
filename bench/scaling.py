"""How tool search and memory grow with ten times as much: 500 and 5,000 tools, 1,000 and 10,000 files.

The figures are milliseconds of real calls in a run with a scripted model. A first search builds the index.
Linear growth gives a ratio of 10 and quadratic growth 100; the target leaves room for noise and for sorting.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from bench import harness, report, venvs
from bench.harness import Json

WORKLOADS = {
    "tools": (500, ("define_ms", "first_search_ms", "search_ms")),
    "memory": (1_000, ("list_ms", "first_search_ms", "search_ms", "create_ms")),
}
MOST_GROWTH = 13


def measure(python: Path, workload: str, size: int, timeout: float) -> Json:
    with tempfile.TemporaryDirectory() as workdir:
        job = {"workload": workload, "size": size, "workdir": workdir}
        return harness.work(python, "bench.scaling_worker", job, timeout)


def main() -> int:
    args = harness.parser(__doc__).parse_args()
    python, results, columns, verdicts = venvs.ready("goppi"), {}, [], []
    for name, (size, measured) in WORKLOADS.items():
        subjects = {f"{times}x": partial(measure, python, name, times * size, args.timeout) for times in (1, 10)}
        results[name] = tries = harness.interleave(name, subjects, args.repeats)
        for column in measured:
            columns.append((name, column))
            growth = report.ratio(tries["10x"], tries["1x"], column)
            verdicts.append(report.verdict(f"{name} {column}: 10x / 1x", growth, under=MOST_GROWTH))
    return report.show(results, columns, verdicts, args.json)


if __name__ == "__main__":
    sys.exit(main())
