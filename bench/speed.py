"""Time, CPU and memory of agent runtimes against a loopback server, and goppi's targets.

An adapter is `name[+option...][@venv]`: a file in `adapters/`, the options it is given and a venv
to use instead of its own. `interface.py` says how to write one.
"""

import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from bench import harness, report, venvs
from bench.harness import Json
from bench.interface import Plan

RUNNER = "sdk_runner+threads"  # The SDK's tool runner at its defaults.
LOOP = "sdk_loop+aiohttp+threads@floor"  # The tuned hand-written loop.
ADAPTERS = [
    "goppi",
    "floor",
    LOOP,
    RUNNER,
    "sdk_runner+threads+eager",
    "pydantic_ai",
    "pydantic_ai+threads",
    "langgraph",
    "langgraph+sqlite",
    "agno",
    "strands",
]


@dataclass(frozen=True)
class Workload:
    turns: int
    columns: tuple[str, ...] = ("cpu_ms",)
    stream: bool = True
    runs: int = 1
    calls: int = 1
    latency_ms: int = 0
    stream_ms: int = 0
    delays: tuple[float, ...] = ()
    batches: int = 1  # Timed repeats within one process, after a warm-up run.
    cold: bool = False


WORKLOADS = {
    "a_json": Workload(25, stream=False, batches=5),
    "a_sse": Workload(25, batches=5),  # All events of a turn arrive in one read.
    "a_paced": Workload(25, stream_ms=80),  # One event every 2 ms: a read each, as from a model.
    "b_json": Workload(250, stream=False),
    "b_sse": Workload(250),
    "c": Workload(5, ("turns_per_s", "cpu_ms", "rss_mb"), runs=200, latency_ms=200),
    "c_paced": Workload(5, runs=200, latency_ms=200, stream_ms=1000),  # An event every 27 ms.
    "d": Workload(2, ("first_request_s", "exit_s", "process_cpu_s"), cold=True),
    # Three turns of calls and an instant closing reply: 9.9 s at worst, 4.5 s at best.
    "e": Workload(4, ("wall_s", "parallel", "early"), calls=4, stream_ms=1200, delays=(1.2, 0.3, 0.3, 0.3)),
}


# Workload, column, and how many times under each peer's figure goppi's must be.
TARGETS = [
    ("a_sse", "cpu_ms", {RUNNER: 5, LOOP: 2}),
    ("b_sse", "cpu_ms", {RUNNER: 5, LOOP: 2}),
    ("c", "cpu_ms", {RUNNER: 6, LOOP: 2.5}),
    ("c_paced", "cpu_ms", {RUNNER: 4}),
    ("d", "first_request_s", {RUNNER: 3}),
    ("e", "wall_s", {LOOP: 1.5}),
]
MOST_MEGABYTES = 90  # In workload `c`.


def measure(python: Path, adapter: str, load: Workload, timeout: float) -> Json:
    """One fresh server and one fresh worker process."""
    name, options, _ = harness.parse(adapter)
    warm_up = [] if load.cold else [Plan(0, 12)]
    timed = [
        [Plan(1 + b * load.runs + r, load.turns, load.calls, load.latency_ms, load.stream_ms) for r in range(load.runs)]
        for b in range(load.batches)
    ]
    batches: list[Json] = [{"plans": [plan], "delays": []} for plan in warm_up]
    batches += [{"plans": plans, "delays": load.delays} for plans in timed]
    job = {"adapter": name, "options": options, "stream": load.stream, "batches": batches}
    with tempfile.TemporaryDirectory() as workdir, harness.serve() as served:
        started = time.monotonic()
        client = harness.work(python, "bench.worker", job | {"base_url": served.url, "workdir": workdir}, timeout)
        exited = time.monotonic()
    if "unsupported" in client:
        return client
    server, plans = served.report, warm_up + [plan for batch in timed for plan in batch]
    harness.verify(plans, client, server, stream=load.stream)

    samples, turns = client["samples"][len(warm_up) :], load.runs * load.turns
    wall = median(s["wall_s"] for s in samples)
    result = {
        "cpu_ms": 1000 * median(s["cpu_s"] for s in samples) / turns,
        "wall_s": wall,
        "turns_per_s": turns / wall,
        "rss_mb": client["rss_mb"],
        "process_cpu_s": client["process_cpu_s"],
        "request_kb": server["runs"]["1"]["bytes"] / load.turns / 1000,
        "connections": server["connections"],
        "server_cpu_ms": 1000 * server["cpu_s"] / sum(p.turns for p in plans),
    }
    if load.cold:
        result |= {"first_request_s": server["first_request_at"] - started, "exit_s": exited - started}
    if load.delays:
        first, second, *_ = sorted((start, end) for key, start, end in client["calls"] if key.startswith("r0001t000"))
        result |= {"parallel": second[0] < first[1], "early": first[0] < server["runs"]["1"]["ended_at"][0]}
    return result


def targets(results: report.Results) -> list[list[str]]:
    """A row for each target whose figures were measured."""
    rows = []
    for workload, column, peers in TARGETS:
        row = results.get(workload, {})
        for peer, times in peers.items():
            if "goppi" in row and peer in row:
                ratio = report.ratio(row[peer], row["goppi"], column)
                rows.append(report.verdict(f"{workload} {column}: {peer} / goppi", ratio, at_least=times))
    if tries := results.get("c", {}).get("goppi"):
        rows.append(report.verdict("c rss_mb: goppi", report.figure(tries, "rss_mb"), under=MOST_MEGABYTES))
    return rows


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("-a", "--adapters", nargs="+", default=ADAPTERS)
    streaming = [name for name, load in WORKLOADS.items() if load.stream]  # goppi always streams.
    parser.add_argument("-w", "--workloads", nargs="+", default=streaming, choices=WORKLOADS)
    args = parser.parse_args()

    pythons = {adapter: venvs.ready(harness.parse(adapter)[2]) for adapter in args.adapters}
    results = {}
    for name in args.workloads:
        subjects = {a: partial(measure, python, a, WORKLOADS[name], args.timeout) for a, python in pythons.items()}
        results[name] = harness.interleave(name, subjects, args.repeats)
    columns = [(name, column) for name in results for column in WORKLOADS[name].columns]
    return report.show(results, columns, targets(results), args.json)


if __name__ == "__main__":
    sys.exit(main())
