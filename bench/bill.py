"""What the same tasks cost with each runtime, on the stand-in's own bill at Sonnet 5.6 prices. All simulated.

The tasks are in `tasks.py`. Every reply is billed 300 output tokens. "ideal" is the plain conversation with
each token written to the cache once and read ever after, so a runtime that sends less can cost less.
A peer is shown at its defaults, with `+cache` (prompt caching, five minutes), and with `+tuned`: caching
and whatever else it offers for that one task (tool search, the one-hour cache, offloading large results).
"""

import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bench import harness, report, venvs
from bench.harness import Json
from bench.tasks import TASKS, Task

CACHED_RUNNER = "sdk_runner+threads+cache"
PEERS = ["sdk_runner+threads", "pydantic_ai", "langgraph", "agno", "strands"]
ADAPTERS = ["ideal", "goppi", *(peer + savings for peer in PEERS for savings in ("", "+cache", "+tuned"))]
# By task: whose bill goppi's is divided by, and the most that may give.
TARGETS = {
    "25 turns": ("ideal", 1.05),
    "10 tickets": ("ideal", 1.05),
    "600 KB": (CACHED_RUNNER, 1 / 4),
    "300 tools": (CACHED_RUNNER, 1 / 3),
    "slow tools": (CACHED_RUNNER, 1 / 2),
    "16 runs": ("ideal", 1.1),
}


def hosted(host: Path, adapter: str, task: Task, timeout: float, module: str = "bench.client", **more: object) -> Json:
    """A fresh stand-in under `host`, which is goppi's interpreter, and a fresh process for the adapter."""
    name, options, venv = ("ideal", [], "goppi") if adapter == "ideal" else harness.parse(adapter)
    if "tuned" in options:
        useful = {"cache": True, "search": task.many_tools, "1h": task.slow_tools, "offload": task.large_result}
        options += [option for option, helps in useful.items() if helps]
    python = str(host if venv == "goppi" else venvs.ready(venv))
    job = {"adapter": name, "options": options, "task": asdict(task), "python": python, "module": module, **more}
    with tempfile.TemporaryDirectory() as workdir:
        return harness.work(host, "bench.stand_in", job | {"workdir": workdir, "timeout": timeout}, timeout + 30)


def measure(host: Path, adapter: str, task: Task, timeout: float) -> Json:
    result = hosted(host, adapter, task, timeout)
    if failure := result.get("first_failure"):
        raise harness.Failed(failure)
    return result


def targets(results: report.Results) -> list[list[str]]:
    return [
        report.verdict(f"{task}: goppi / {other}", report.ratio(row["goppi"], row[other], "usd"), under=most)
        for task, (other, most) in TARGETS.items()
        if (row := results.get(task, {})).keys() >= {"goppi", other}
    ]


def main() -> int:
    parser = harness.parser(__doc__, repeats=1)
    parser.add_argument("-a", "--adapters", nargs="+", default=ADAPTERS)
    parser.add_argument("-w", "--workloads", nargs="+", default=TASKS, choices=TASKS)
    args = parser.parse_args()

    host, results = venvs.ready("goppi"), {}
    for name in args.workloads:
        subjects = {adapter: partial(measure, host, adapter, TASKS[name], args.timeout) for adapter in args.adapters}
        results[name] = harness.interleave(name, subjects, args.repeats)
    return report.show(results, [(name, "usd") for name in results], targets(results), args.json)


if __name__ == "__main__":
    sys.exit(main())
