"""What PostgreSQL and Temporal add to a run, against one `goppi serve` on SQLite.

Every server is a real process on this machine, so the figures have no network in them, and all compete for its
cores. PostgreSQL syncs its commits. Temporal is its development server. The model answers at once, and its clock
times everything. Needs Linux, for /proc, and `initdb`, `pg_ctl` and `temporal` on the path.

  turn      from one request to the next in a long run, with a read or with a write
  start     from POST to the run's first reply
  wake      from an approval to the next reply
  load      runs of five turns, all posted at once; CPU is that of the process that advances them
  takeover  from SIGKILL to the next reply, on another worker
"""

import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

from bench import harness, report
from bench.harness import Failed, Json
from bench.interface import Plan
from bench.service import Served
from bench.venvs import ROOT

sys.path += [str(ROOT / "tests"), str(ROOT / "tests/cluster")]
from fleet import Fleet, Temporal, eventually
from servers import Postgres

SUBJECTS = SQLITE, POSTGRES, TEMPORAL = "SQLite", "PostgreSQL", "PostgreSQL + Temporal"
AGENTS = [f"bench.cluster_agents:{name}" for name in ("reads", "writes", "asks")]
TURNS, LOAD_TURNS, SAMPLES = 100, 5, 20
MOST_TAKEOVER_SECONDS = 30
COLUMNS = [
    *(("turn", name) for name in ("read_ms", "added_read_ms", "write_ms", "added_write_ms")),
    *(("start", "ms"), ("wake", "ms"), ("load", "runs_a_second"), ("load", "cpu_ms_a_run"), ("takeover", "seconds")),
]


class Client:
    """Each workload gives its runs' numbers, with the moment from which each is timed."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.numbers = fleet, itertools.count()

    def start(self, agent: str, turns: int) -> tuple[str, str]:
        number = next(self.numbers)
        return str(number), self.fleet.start(agent, Plan(number, turns).prompt())

    def wait(self, run_id: str, status: str = "done") -> Json:
        run: Json = self.fleet.request("GET", f"/v1/runs/{run_id}?wait=90")
        if run["status"] != status:
            raise Failed(f"a run is {run['status']}: {run['detail']}")
        return run

    def one(self, agent: str, turns: int) -> tuple[str, float]:
        began, (number, run_id) = time.monotonic(), self.start(agent, turns)
        self.wait(run_id)
        return number, began

    def wake(self) -> tuple[str, float]:
        number, run_id = self.start("asks", 2)
        (call,) = self.wait(run_id, "waiting")["pending"]
        time.sleep(0.2)  # As with a person, the run's workflow has closed by then.
        began = time.monotonic()
        self.fleet.decide(run_id, call, "approve")
        self.wait(run_id)
        return number, began

    def load(self, runs: int) -> tuple[list[str], float]:
        began = time.monotonic()
        with ThreadPoolExecutor(8) as pool:
            started = list(pool.map(lambda _: self.start("reads", LOAD_TURNS), range(runs)))
        while self.fleet.request("GET", "/v1/runs?status=running&limit=1")["runs"]:
            time.sleep(0.25)
        return [number for number, _ in started], began

    def takeover(self) -> tuple[str, float]:
        doomed = self.fleet.worker(*AGENTS, BENCH_HANG="1")
        number, run_id = self.start("reads", 2)
        eventually(lambda: self.fleet.get(run_id)["turns"])
        self.fleet.worker(*AGENTS)
        doomed.kill()
        began = time.monotonic()
        self.wait(run_id)
        return number, began


def measure(subject: str, postgres: Postgres, runs: int, samples: int = SAMPLES) -> Json:
    with ExitStack() as stack:
        folder, model = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(harness.serve())
        temporal = stack.enter_context(Temporal(folder)) if subject == TEMPORAL else None
        store = "runs.db" if subject == SQLITE else postgres.new_database()
        variables = {"BENCH_URL": model.url, "PYTHONPATH": harness.ENVIRONMENT["PYTHONPATH"]}
        client = Client(fleet := stack.enter_context(Fleet(folder, store, temporal, **variables)))
        service = fleet.service(*AGENTS, "--max-queue", 10_000)
        advancing = fleet.worker(*AGENTS) if temporal else service
        client.one("reads", 12), client.one("writes", 2), client.wake()  # Warm-up.

        long_runs = {kind: client.one(f"{kind}s", TURNS)[0] for kind in ("read", "write")}
        starts, wakes = [client.one("reads", 1) for _ in range(samples)], [client.wake() for _ in range(samples)]
        cpu_before = (cpu_seconds := Served(advancing.pid, "").cpu_seconds)()
        loaded, load_began = client.load(runs)
        cpu = cpu_seconds() - cpu_before
        advancing.terminate()
        advancing.wait()
        takeovers = [client.takeover()] if temporal else []

    if model.report["errors"] or not all(run["complete"] for run in model.report["runs"].values()):
        raise Failed("verification: incomplete history")
    replies = {number: run["ended_at"] for number, run in model.report["runs"].items()}

    def seconds_until_done(timed: list[tuple[str, float]]) -> float:
        return median(replies[number][-1] - began for number, began in timed)

    turn = {f"{kind}_ms": 1000 * (replies[n][-1] - replies[n][0]) / (TURNS - 1) for kind, n in long_runs.items()}
    load_seconds = max(replies[number][-1] for number in loaded) - load_began
    return {
        "turn": turn,
        "start": {"ms": 1000 * seconds_until_done(starts)},
        "wake": {"ms": 1000 * seconds_until_done(wakes)},
        "load": {"runs_a_second": runs / load_seconds, "cpu_ms_a_run": 1000 * cpu / runs},
        "takeover": {"seconds": seconds_until_done(takeovers)} if takeovers else {},
    }


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", type=int, default=300, help="in the load")
    args = parser.parse_args()
    with Postgres(fsync=True) as postgres:
        subjects = {subject: partial(measure, subject, postgres, args.runs) for subject in SUBJECTS}
        measured = harness.interleave("cluster", subjects, args.repeats)
    results = {
        workload: {subject: [one.get(workload, one) for one in rounds] for subject, rounds in measured.items()}
        for workload, _ in COLUMNS
    }
    for subject in (POSTGRES, TEMPORAL):
        for ours, base in zip(results["turn"][subject], results["turn"][SQLITE], strict=True):
            ours |= {f"added_{name}": ours[name] - base[name] for name in ours.keys() & base.keys() - {"error"}}
    takeover = report.figure(results["takeover"][TEMPORAL], "seconds")
    verdict = report.verdict("seconds until a killed worker's run goes on", takeover, under=MOST_TAKEOVER_SECONDS)
    return report.show(results, COLUMNS, [verdict], args.json)


if __name__ == "__main__":
    sys.exit(main())
