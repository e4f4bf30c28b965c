"""Runs one adapter on one of `tasks.py`, inside the adapter's venv. Started by `stand_in.py`."""

import asyncio
import importlib
import json
import sys
import urllib.request
from functools import partial
from typing import Any

from bench.interface import Config
from bench.tasks import FACT, MODEL, Task


def opening(task: Task, run: int) -> str:
    """The changing text goes where it harms no cache: in the first message, and not in the system prompt."""
    return "\n\n".join(filter(None, [task.context(run), task.prompt(run)]))


async def main(job: dict[str, Any]) -> dict[str, Any]:
    adapter, task, made = importlib.import_module(f"bench.adapters.{job['adapter']}"), Task(**job["task"]), []
    wait = partial(asyncio.to_thread, lambda: urllib.request.urlopen(f"{job['base_url']}/wait").close())
    options = frozenset([*job["options"], "defaults"])
    cfg = Config(job["base_url"], task.tools(made, wait), True, len, options, job["workdir"], MODEL, task.system())
    errors = []

    async def finish(run: int) -> None:
        try:
            if job["adapter"] == "goppi":
                answer = await drive(task.prompt(run), context=task.context(run))
            else:
                answer = await drive(opening(task, run))
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}"[:300])
            return
        keys = [key for key in made if key.startswith(f"{run}-")]
        if keys != [f"{run}-{step + 1}" for step in range(len(task.calls))]:
            raise RuntimeError(f"wrong calls: {keys}")
        if f"Ticket {run} is done" not in answer or (task.large_result and FACT.split()[-1] not in answer):
            raise RuntimeError(f"wrong final answer: {answer[-200:]!r}")

    async with adapter.open_agent(cfg) as drive:
        if task.at_once:
            await asyncio.gather(*map(finish, range(task.runs)))
        else:
            for run in range(task.runs):
                await finish(run)
    return {"finished": task.runs - len(errors), "first_failure": errors[0] if errors else None}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(json.loads(sys.argv[1])))))
