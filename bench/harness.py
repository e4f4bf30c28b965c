"""What every benchmark needs: a fresh server, workers in a clean environment, verification and fair repeats."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.interface import TEXT, Plan
from bench.venvs import ROOT

Json = dict[str, Any]

# The whole environment of a worker, besides HOME and TMPDIR. Nothing is inherited.
ENVIRONMENT = {
    "PATH": os.defpath,
    "PYTHONPATH": str(ROOT),
    "PYTHONDONTWRITEBYTECODE": "1",
    "AGNO_TELEMETRY": "false",
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class Failed(Exception):
    """The adapter crashed, or did not do all the work."""


def parser(description: str | None, repeats: int = 3) -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    common.add_argument("-r", "--repeats", type=int, default=repeats, help="processes per cell; the median is shown")
    common.add_argument("--timeout", type=float, default=300, help="seconds per process")
    common.add_argument("--json", type=Path, help="write every repeat's figures here")
    return common


def parse(adapter: str) -> tuple[str, list[str], str]:
    """The module, options and venv that an adapter's name stands for."""
    rest, _, venv = adapter.partition("@")
    name, *options = rest.split("+")
    file = Path(__file__).with_name("adapters") / f"{name}.py"
    if not file.exists():
        sys.exit(f"There is no adapter {name!r} in {file.parent}.")
    return name, options, venv or re.findall(r'^VENV = "(.+)"', file.read_text(), re.MULTILINE)[0]


@dataclass
class Server:
    url: str
    report: Json = field(default_factory=dict)  # Filled in once the server has stopped.


@contextmanager
def serve() -> Iterator[Server]:
    command, pipe = [sys.executable, "-m", "bench.server"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=ENVIRONMENT) as process:
        assert process.stdout
        server = Server(f"http://127.0.0.1:{int(process.stdout.readline())}")
        try:
            yield server
        finally:
            report = process.communicate()[0]
    if not report:
        raise Failed("the server could not parse a request")
    server.report = json.loads(report)


def work(python: Path, module: str, job: Json, timeout: float, environment: Mapping[str, str] = ENVIRONMENT) -> Json:
    """Run a module in a fresh process, in `job["workdir"]`. It is given the job, and prints its result, as JSON."""
    command, workdir = [python, "-m", module, json.dumps(job)], job["workdir"]
    env = {**environment, "HOME": workdir, "TMPDIR": workdir}
    try:
        worker = subprocess.run(command, env=env, cwd=workdir, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise Failed(f"over {timeout:g} s") from None
    if worker.returncode:
        raise Failed(worker.stderr.strip()[-600:] or f"exit code {worker.returncode}")
    return json.loads(worker.stdout.splitlines()[-1])


def verify(plans: list[Plan], client: Json, server: Json, *, stream: bool) -> None:
    turns = sum(p.turns for p in plans)
    keys = [key for key, _, _ in client["calls"]]
    runs = server["runs"].values()
    checks = {
        f"server errors {server['errors'][:1]}": not server["errors"],
        "incomplete history": len(runs) == len(plans) and all(r["complete"] for r in runs),
        "tool calls": len(keys) == len(set(keys)) == sum((p.turns - 1) * p.calls for p in plans),
        "streaming mode": sum(r["streamed"] for r in runs) == turns * stream,
        "text deltas": client["characters"] == turns * len(TEXT) * stream,
    }
    if failed := [name for name, passed in checks.items() if not passed]:
        raise Failed("verification: " + ", ".join(failed))


def interleave(label: str, subjects: dict[str, Callable[[], Json]], repeats: int) -> dict[str, list[Json]]:
    """Measure every subject once a round, so that a slow spell of the machine hits all alike."""
    results: dict[str, list[Json]] = {name: [] for name in subjects}
    for number in range(1, repeats + 1):
        for name, measure in subjects.items():
            try:
                result = measure()
            except Failed as error:
                result = {"error": str(error)}
            results[name].append(result)
            print(f"{label} {number}/{repeats} {name} {result.get('error', '')}", file=sys.stderr)
    return results
