"""goppi at its defaults, with its journal on disk. Only the limits are raised."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from bench.interface import API_KEY, MAX_TOKENS, MODEL
from bench.matrix import cells, inputs
from bench.matrix.cells import Work
from bench.matrix.job import SYSTEM, Job
from bench.matrix.worker import command
from goppi import Agent, Hooks, Limits, tool
from goppi.store.locations import open_store

_TOKEN = "a-token-for-the-benchmark"
_HOOKS = ("before_model", "after_model", "before_tool", "after_tool")
logging.getLogger("goppi").setLevel(logging.ERROR)  # It names the tools that are too many to be strict.


def make_agent(job: Job, work: Work | None = None) -> Agent[str]:
    work = work or job.work
    tools = [tool(each, effect="write" if work.writes else "read") for each in job.tools(lambda value: value, work)]
    if work.result == "child":
        tools[0] = make_agent(job, cells.FEATURES["child"]).replace(name="child").as_tool(inputs.TOOL)
    by_sdk = job.interface == "client"
    return Agent(
        model=MODEL,
        system=SYSTEM,
        tools=tools,
        max_tokens=MAX_TOKENS,
        limits=Limits(turns=10_000, usd=10_000),
        hooks=Hooks(**{name: job.hook() for name in _HOOKS}) if work.hooks else None,
        **({"client": _client(job.base_url)} if by_sdk else {"base_url": job.base_url, "api_key": API_KEY}),
    )


@cache
def _client(base_url: str) -> object:
    from bench.matrix import peers

    return peers.client(base_url, aiohttp=True)


def _library(job: Job) -> Callable[..., Any]:
    agent = make_agent(job)

    def take(event: Any) -> None:
        if event.type == "text":
            job.on_text(event.text)

    def talk(prompts: list[str]) -> str:
        if not job.listens:
            return agent.run(prompts[0]).text
        for event in agent.stream(prompts[0]):
            take(event)
        return event.run.text

    async def atalk(prompts: list[str]) -> str:
        run = None
        for prompt in prompts:
            if job.listens:
                async for event in agent.astream(prompt, after=run):
                    take(event)
                run = event.run
            else:
                run = await agent.arun(prompt, after=run)
        return run.text

    return talk if job.blocks else atalk


def _replay(job: Job, folder: Path) -> Callable[..., str]:
    from goppi.evals.case_from_run import CaseFromRun
    from goppi.evals.evaluation import evaluate

    agent, suite = make_agent(job), folder / "cases.yaml"
    run = agent.run(cells.prompts(job.feature, job.times)[0])
    CaseFromRun(open_store(), run.id, "case", None, folder).add_to(suite)

    def talk(_: list[str]) -> str:
        report = evaluate(agent, suite, replay=True)
        return run.text if report.passed else ""  # It passes only if every request is the recorded one.

    return talk


@contextmanager
def _service(job: Job, source: str, log: Path) -> Iterator[Callable[..., str]]:
    """Only the service's CPU is counted. Needs Linux."""

    def send(method: str, path: str, body: object = None) -> bytes:
        headers = {"authorization": f"Bearer {_TOKEN}", "content-type": "application/json"}
        connection.request(method, path, body and json.dumps(body), headers)
        return connection.getresponse().read()

    def talk(prompts: list[str]) -> str:
        run_id = None
        for prompt in prompts:
            run_id = json.loads(send("POST", "/v1/agents/agent/runs", {"prompt": prompt, "after": run_id}))["id"]
            for line in send("GET", f"/v1/runs/{run_id}/events").splitlines():
                if line.startswith(b"data: ") and (event := json.loads(line[6:]))["type"] == "text":
                    job.on_text(event["text"])
        return event["run"]["text"]

    line, env = [sys.executable, "-m", "goppi", "serve", source, "--port", "0"], os.environ | {"GOPPI_TOKEN": _TOKEN}
    with log.open("w") as errors, subprocess.Popen(line, env=env, stderr=errors) as process:
        try:
            while not (address := re.search(r"Serving .* on http://([^/\s]+)\S*\n", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(log.read_text()[-300:])
                time.sleep(0.05)
            job.clock = lambda: time.clock_gettime(~process.pid << 3 | 2)  # What clock_getcpuclockid() gives.
            with closing(HTTPConnection(address[1])) as connection:
                yield talk
        finally:
            process.terminate()


@contextmanager
def open_talk(job: Job) -> Iterator[Callable[..., Any]]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GOPPI_STORE"] = f"{folder}/runs.db"
        arguments = job.feature, job.times, "run", job.base_url
        Path(file := f"{folder}/served.py").write_text(
            f"from {__name__} import Job, make_agent\nagent = make_agent(Job{arguments})\n"
        )
        if job.interface == "http":
            with _service(job, f"{file}:agent", Path(folder, "log")) as talk:
                yield talk
        elif job.interface == "cli":
            yield command(job, ["goppi", "run", f"{file}:agent"])
        elif job.work.replays:
            yield _replay(job, Path(folder))
        elif job.work.defines:
            _kept_open = open_store()  # As the peers keep their client.
            yield lambda prompts: _library(job)(prompts)
        else:
            yield _library(job)
