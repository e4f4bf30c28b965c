"""How the time to resume a run grows with its length.

One process takes a run up to its last turn and stops. Another, already warm from a short run in
another store, makes a fresh Agent and is timed from `resume` to the end: opening the store,
reading the journal and that last turn.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from bench import harness, report, venvs
from bench.harness import Json
from bench.interface import Plan

SHORT, LONG = 100, 1000  # The server numbers turns with three digits.
MOST_TIMES = 10


def measure(python: Path, turns: int, timeout: float) -> Json:
    warm_up, plan = Plan(0, 12), Plan(1, turns)
    with tempfile.TemporaryDirectory() as workdir, harness.serve() as server:
        job = {"base_url": server.url, "workdir": workdir, "stream": True, "options": []}
        job |= {"warm_up": warm_up, "plan": plan}
        first = harness.work(python, "bench.resume_worker", job | {"phase": "begin"}, timeout)
        second = harness.work(python, "bench.resume_worker", job | {"phase": "resume"}, timeout)
    both = {name: first[name] + second[name] for name in ("calls", "characters")}
    harness.verify([warm_up, plan], both, server.report, stream=True)
    return {name: second[name] for name in ("wall_ms", "cpu_ms")}


def main() -> int:
    args = harness.parser(__doc__).parse_args()
    subjects = {f"{n:,} turns": partial(measure, venvs.ready("goppi"), n, args.timeout) for n in (SHORT, LONG)}
    results = harness.interleave("resume", subjects, args.repeats)
    short, long = results.values()
    name = f"resume wall_ms: {LONG:,} turns / {SHORT:,}"
    growth = report.verdict(name, report.ratio(long, short, "wall_ms"), under=MOST_TIMES)
    return report.show({"resume": results}, [("resume", "wall_ms"), ("resume", "cpu_ms")], [growth], args.json)


if __name__ == "__main__":
    sys.exit(main())
