"""Times one subject on some cells, inside the subject's venv. Started by `__main__.py`."""

import asyncio
import gc
import importlib
import inspect
import json
import resource
import subprocess
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from bench.interface import Unsupported
from bench.matrix import cells, inputs
from bench.matrix.job import Job


def measure(subject: ModuleType, job: Job, least_seconds: float) -> float:
    """CPU milliseconds a request, over whole conversations."""
    work, spent, talks = job.work, 0.0, 0
    for turn in range(work.turns * work.messages):
        inputs.result(work, turn)
    with subject.open_talk(job) as talk:
        if job.interface != "cli":  # Its start is what is measured.
            converse(talk, job, warm_up=True)
        gc.collect()
        while not talks or spent < least_seconds:
            spent, talks = spent + converse(talk, job), talks + 1
    return 1000 * spent / talks / work.requests


def converse(talk: Callable[..., Any], job: Job, *, warm_up: bool = False) -> float:
    """The CPU seconds of one conversation. Where only its length grows, a short one warms up the same code."""
    work = job.work
    times = 1 if warm_up and work.grows in ("turns", "messages") and not work.replays else job.times
    prompts, job.characters, job.hook_calls = cells.prompts(job.feature, times), 0, 0
    before = job.clock()
    if inspect.isawaitable(answer := talk(prompts)):
        answer = asyncio.get_event_loop_policy().get_event_loop().run_until_complete(answer)
    spent = job.clock() - before
    texts = [inputs.reply_text(work, turn) for turn in range(work.turns * work.messages)]
    checks = {
        "the answer": answer == texts[-1],
        "text deltas": job.characters == sum(map(len, texts)) * job.listens,
        "hooks": job.hook_calls == (4 * work.turns - 2) * work.hooks,
    }
    if not warm_up and (failed := [name for name, passed in checks.items() if not passed]):
        raise RuntimeError(f"verification: {', '.join(failed)}")
    return spent


def command(job: Job, words: list[str]) -> Callable[[list[str]], str]:
    """A talk that is a process of its own, timed from its start to its exit."""
    job.clock = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [sys.executable, "-m", *words]
    return lambda prompts: subprocess.run([*line, *prompts], capture_output=True, check=True).stdout.decode().strip()


def main(order: dict[str, Any]) -> dict[str, Any]:
    subject, figures = importlib.import_module(f"bench.matrix.{order['subject']}"), {}
    asyncio.set_event_loop(asyncio.new_event_loop())
    for feature, interface, times in order["cells"]:
        name = f"{cells.Cell(feature, interface)} x{times}"
        try:
            figure = measure(subject, Job(feature, times, interface, order["base_url"]), order["least_seconds"])
            figures[name] = {"cpu_ms": figure}
        except Unsupported:
            pass
        except Exception as error:
            figures[name] = {"error": f"{type(error).__name__}: {error}"[:300]}
        inputs.result.cache_clear()
    return figures


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
