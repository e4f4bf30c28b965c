"""Runs one adapter on one workload inside the adapter's venv. Started by `speed.py`."""

import asyncio
import importlib
import json
import sys
import time
from typing import Any

from bench.interface import TEXT, TOOL_COUNT, Config, Plan, Tool, Unsupported, peak_megabytes, tool_result


class Recorder:
    """The tools and the text sink, noting what the adapter really did."""

    def __init__(self) -> None:
        self.delays: list[float] = []
        self.calls: list[tuple[str, float, float]] = []
        self.characters = 0

    def on_text(self, delta: str) -> None:
        self.characters += len(delta)

    def tool(self, number: int) -> Tool:
        async def lookup(key: str, query: str, limit: int = 10) -> str:
            """Look up a record in one of the company's read-only stores.

            Args:
                key: The key of the record.
                query: What to look for in it.
                limit: The most rows to return.
            """
            start = time.monotonic()
            if self.delays:
                await asyncio.sleep(self.delays[int(key[-1])])
            self.calls.append((key, start, time.monotonic()))
            return tool_result(key)

        lookup.__name__ = lookup.__qualname__ = f"lookup_{number}"
        return lookup

    def config(self, job: dict[str, Any]) -> Config:
        tools = [self.tool(n) for n in range(TOOL_COUNT)]
        return Config(job["base_url"], tools, job["stream"], self.on_text, frozenset(job["options"]), job["workdir"])


async def main(job: dict[str, Any]) -> dict[str, Any]:
    adapter = importlib.import_module(f"bench.adapters.{job['adapter']}")
    seen = Recorder()
    cfg = seen.config(job)
    samples = []
    async with adapter.open_agent(cfg) as run:
        for batch in job["batches"]:
            seen.delays = batch["delays"]
            prompts = [Plan(*plan).prompt() for plan in batch["plans"]]
            wall, cpu = time.monotonic(), time.process_time()
            answers = await asyncio.gather(*map(run, prompts))
            samples.append({"wall_s": time.monotonic() - wall, "cpu_s": time.process_time() - cpu})
            if not all(answer.endswith(TEXT) for answer in answers):
                raise RuntimeError(f"wrong final answer: {answers[0][-200:]!r}")
    return {
        "samples": samples,
        "calls": seen.calls,
        "characters": seen.characters,
        "rss_mb": peak_megabytes(),
        "process_cpu_s": time.process_time(),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(asyncio.run(main(json.loads(sys.argv[1])))))
    except Unsupported as reason:
        print(json.dumps({"unsupported": str(reason)}))
