"""Many runs at once against `goppi.testing`'s stand-in. All simulated. `bill` has the cost of a shared prefix.

children: the seconds that one subagent and five take, on a cold prefix and the lowest tier's rate limits.
requests, tokens, minute: 500 runs of two turns start together, and the stand-in enforces rate limits. In the
  first two it does so by the second, which the headers do not show. `used_%` is the share of the tighter limit,
  from the first accepted request to the last. Peers cache, and have the SDK's two retries, or 30 with `+patient`.
map: the peak memory of a process that maps 1,000 or 10,000 prompts, with and without the finished results.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import bill, harness, report, venvs
from bench.harness import Json
from bench.tasks import Task

PEERS = ["sdk_runner+threads+cache", "pydantic_ai+cache", "langgraph+cache"]
ADAPTERS = ["goppi", *(peer + retries for peer in PEERS for retries in ("", "+patient"))]
CROWD = Task(("search_order",), 2_000, 200, 500, runs=500, at_once=True, first_latency=0.2, latency=0.2)
LIMITS = {
    "requests": {"requests": 2_400, "input_tokens": 2_000_000, "output_tokens": 1_000_000, "per_second": True},
    "tokens": {"requests": 4_000, "input_tokens": 800_000, "output_tokens": 1_000_000, "per_second": True},
    "minute": {"requests": 700, "input_tokens": 400_000, "output_tokens": 400_000, "per_second": False},
}
COLUMNS = {
    "children": ("one_s", "five_s"),
    **dict.fromkeys(LIMITS, ("finished", "refused_%", "used_%")),
    "map": ("1k_mb", "10k_mb", "1k_aside_mb", "10k_aside_mb"),
}


def children(host: Path, timeout: float, seconds: float = 0.3) -> Json:
    with tempfile.TemporaryDirectory() as workdir:
        result = harness.work(host, "bench.teams_children", {"workdir": workdir, "seconds": seconds}, timeout)
    return result | {"ratio": result["five_s"] / result["one_s"]}


def limited(host: Path, adapter: str, limits: Json, timeout: float, runs: int = CROWD.runs) -> Json:
    seen = bill.hosted(host, adapter, replace(CROWD, runs=runs), timeout, limits=limits)
    used = seen | {"requests": seen["requests"] - seen["refused"]}
    minutes = (seen["busy_s"] + (1 if limits["per_second"] else 60)) / 60  # A bucket starts full.
    share = max(used[name] / (limits[name] * minutes) for name in ("requests", "input_tokens", "output_tokens"))
    return seen | {"refused_%": 100 * seen["refused"] / seen["requests"], "used_%": 100 * share}


def memory(host: Path, timeout: float, few: int = 1_000) -> Json:
    small, large = (
        bill.hosted(host, "goppi", Task((), 200, runs=runs), timeout, "bench.teams_map") for runs in (few, 10 * few)
    )
    result = {"1k_mb": small["peak_mb"], "10k_mb": large["peak_mb"]}
    result |= {
        "1k_aside_mb": small["peak_mb"] - small["results_mb"],
        "10k_aside_mb": large["peak_mb"] - large["results_mb"],
    }
    return result | {"ratio": result["10k_aside_mb"] / result["1k_aside_mb"]}


def targets(name: str, tries: list[Json]) -> list[list[str]]:
    if name not in LIMITS:
        what, most = ("five / one", 1.3) if name == "children" else ("10,000 / 1,000, results aside", 1.5)
        return [report.verdict(f"{name}: {what}", report.figure(tries, "ratio"), under=most)]
    return [
        report.verdict(f"{name}: runs finished", report.figure(tries, "finished"), at_least=CROWD.runs),
        report.verdict(f"{name}: % of requests refused", report.figure(tries, "refused_%"), under=2),
        report.verdict(f"{name}: % of the limit used", report.figure(tries, "used_%"), at_least=90),
    ]


def main() -> int:
    parser = harness.parser(__doc__, repeats=1)
    parser.add_argument("-a", "--adapters", nargs="+", default=ADAPTERS, help="for the rate limits")
    parser.add_argument("-w", "--workloads", nargs="+", default=COLUMNS, choices=COLUMNS)
    args = parser.parse_args()

    host, results = venvs.ready("goppi"), {}
    for name in args.workloads:
        if name in LIMITS:
            subjects = {a: partial(limited, host, a, LIMITS[name], args.timeout) for a in args.adapters}
        else:
            subjects = {"goppi": partial(children if name == "children" else memory, host, args.timeout)}
        results[name] = harness.interleave(name, subjects, args.repeats)
    verdicts = [row for name, tries in results.items() if "goppi" in tries for row in targets(name, tries["goppi"])]
    return report.show(results, [(name, column) for name in results for column in COLUMNS[name]], verdicts, args.json)


if __name__ == "__main__":
    sys.exit(main())
