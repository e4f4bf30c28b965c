"""What one `goppi serve` process costs: CPU and memory with many streaming runs at once, and memory over many runs.

Each run is started with a POST and read to its end as server-sent events. The library does the same runs with the
same agent, and hands its text to a function. Needs Linux, for /proc.
"""

import asyncio
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import aiohttp

from bench import harness, report
from bench.harness import Failed, Json
from bench.interface import TEXT, Plan
from goppi.testing import Request, ScriptedModel, call

TOKEN = "a-token-for-the-benchmark"
TURNS = 5
LATENCY_MS, STREAM_MS = 2000, 8000  # A slow model, so that two cores can keep every stream going.
MOST_MEGABYTES = 250
MOST_CPU_RATIO = 2
MOST_GROWTH_MEGABYTES = 5  # From a quarter of the way to the end.
_AT_ONCE = 50  # In the long workload.


class Served:
    def __init__(self, pid: int, url: str) -> None:
        self.pid, self.url = pid, url
        self.streams = self.most_streams = 0

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def megabytes(self, field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024

    @asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        headers, connector = {"authorization": f"Bearer {TOKEN}"}, aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            self.url, connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(), raise_for_status=True
        ) as session:
            yield session

    async def run(self, session: aiohttp.ClientSession, prompt: str, turns: int) -> None:
        async with session.post("/v1/agents/agent/runs", json={"prompt": prompt}) as response:
            run_id = (await response.json())["id"]
        async with session.get(f"/v1/runs/{run_id}/events") as response:
            body = await response.content.readuntil(b"event: text")
            self.streams += 1
            self.most_streams = max(self.most_streams, self.streams)
            body += await response.read()
            self.streams -= 1
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: ")]
        text = "".join(event["text"] for event in events if event["type"] == "text")
        if text != TEXT * turns or events[-1]["run"]["status"] != "done":
            raise Failed(f"a stream lacks some text, or its run is not done: {events[-1]!r:.300}")


@contextmanager
def goppi_serve(base_url: str) -> Iterator[Served]:
    command = [sys.executable, "-m", "goppi", "serve", "bench.service_agent:agent", "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as errors:
        env = harness.ENVIRONMENT | {"HOME": folder, "GOPPI_TOKEN": TOKEN, "BENCH_URL": base_url}
        with subprocess.Popen(command, env=env, cwd=folder, stderr=errors) as process:
            try:
                while not (url := re.search(r"Serving .* on (\S+)\n", log.read_text())):
                    if process.poll() is not None:
                        raise Failed(log.read_text()[-600:])
                    time.sleep(0.05)
                yield Served(process.pid, url[1])
            except (aiohttp.ClientError, TimeoutError) as error:
                raise Failed(f"{error!r} {log.read_text()[-600:]}") from None
            finally:
                process.terminate()


def plans_for(runs: int) -> tuple[Plan, list[Plan]]:
    """A warm-up, and the runs that are timed."""
    return Plan(0, 12), [Plan(1 + number, TURNS, 1, LATENCY_MS, STREAM_MS) for number in range(runs)]


def library(runs: int, timeout: float) -> Json:
    warm_up, plans = plans_for(runs)
    batches = [{"plans": batch, "delays": []} for batch in ([warm_up], plans)]
    job = {"adapter": "goppi", "options": [], "stream": True, "batches": batches}
    with tempfile.TemporaryDirectory() as workdir, harness.serve() as model:
        job |= {"base_url": model.url, "workdir": workdir}
        client = harness.work(Path(sys.executable), "bench.worker", job, timeout)
    harness.verify([warm_up, *plans], client, model.report, stream=True)
    return {"cpu_ms": 1000 * client["samples"][1]["cpu_s"] / (runs * TURNS), "rss_mb": client["rss_mb"]}


def service(runs: int, timeout: float) -> Json:
    warm_up, plans = plans_for(runs)

    async def drive(served: Served) -> Json:
        async with served.session() as session, asyncio.timeout(timeout):
            await served.run(session, warm_up.prompt(), warm_up.turns)
            before = served.cpu_seconds()
            await asyncio.gather(*(served.run(session, plan.prompt(), TURNS) for plan in plans))
            cpu_ms = 1000 * (served.cpu_seconds() - before) / (runs * TURNS)
        return {"cpu_ms": cpu_ms, "rss_mb": served.megabytes("VmHWM"), "at_once": served.most_streams}

    with harness.serve() as model, goppi_serve(model.url) as served:
        result = asyncio.run(drive(served))
    if model.report["errors"] or [run["complete"] for run in model.report["runs"].values()] != [True] * (runs + 1):
        raise Failed("verification: incomplete history")
    return result


def endurance(runs: int) -> Json:
    """`bench.server` keeps every conversation and numbers only 10,000, so the scripted model stands in here."""

    def script(request: Request) -> str | list[str | Json]:
        return TEXT if request.results else [TEXT, call("lookup_0", key="k0", query="orders")]

    async def drive(served: Served) -> Json:
        async def keep_running(numbers: Iterator[int]) -> None:
            for number in numbers:
                await served.run(session, f"Look into account {number}.", 2)

        marks = []
        async with served.session() as session:
            for quarter in range(4):
                numbers = iter(range(quarter * runs // 4, (quarter + 1) * runs // 4))
                await asyncio.gather(*(keep_running(numbers) for _ in range(_AT_ONCE)))
                marks.append(served.megabytes("VmRSS"))
        return {"rss_mb": marks[-1], "growth_mb": marks[-1] - marks[0], "quarters_mb": marks}

    with ScriptedModel(script, keeps_requests=False) as model, model.serve() as url, goppi_serve(url) as served:
        return asyncio.run(drive(served))


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--at-once", type=int, default=1000, help="streaming runs at once; 0 leaves that out")
    parser.add_argument("--in-all", type=int, default=20_000, help="runs over which memory must be flat; 0 likewise")
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    results: report.Results = {}
    columns, verdicts = [], []
    if args.at_once:
        subjects = {each.__name__: partial(each, args.at_once, args.timeout) for each in (library, service)}
        results["streams"] = tries = harness.interleave("streams", subjects, args.repeats)
        columns += [("streams", column) for column in ("cpu_ms", "rss_mb", "at_once")]
        ratio = report.ratio(tries["service"], tries["library"], "cpu_ms")
        verdicts += [
            report.verdict("streams at once", report.figure(tries["service"], "at_once"), at_least=args.at_once),
            report.verdict("peak MB", report.figure(tries["service"], "rss_mb"), under=MOST_MEGABYTES),
            report.verdict("CPU a turn, over the library's", ratio, under=MOST_CPU_RATIO),
        ]
    if args.in_all:
        results["long"] = tries = harness.interleave("long", {"service": partial(endurance, args.in_all)}, 1)
        columns += [("long", "rss_mb"), ("long", "growth_mb")]
        growth = report.figure(tries["service"], "growth_mb")
        verdicts.append(report.verdict(f"MB gained over {args.in_all:,} runs", growth, under=MOST_GROWTH_MEGABYTES))
    return report.show(results, columns, verdicts, args.json)


if __name__ == "__main__":
    sys.exit(main())
