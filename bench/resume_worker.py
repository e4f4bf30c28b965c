"""One phase of `resume.py`, inside goppi's venv."""

import json
import sys
import time
from typing import Any

from bench.adapters.goppi import make_agent, text_listener
from bench.interface import TEXT, Config, Plan
from bench.worker import Recorder
from goppi import Hooks, RunError

RUN_ID = "resumed"


def begin(cfg: Config, plan: Plan) -> None:
    agent = make_agent(cfg).replace(hooks=Hooks(before_model=lambda _, run: len(run.turns) < plan.turns - 1))
    try:
        agent.run(plan.prompt(), run_id=RUN_ID, on_event=text_listener(cfg))
    except RunError as error:
        if len(error.run.turns) != plan.turns - 1:
            raise
    else:
        raise RuntimeError("the run did not stop before its last turn")


def resume(cfg: Config, warm_up: Plan) -> dict[str, float]:
    # Imports on first use would add the same to both lengths, and so flatter the ratio.
    on_event = text_listener(cfg)
    make_agent(cfg).replace(store=f"{cfg.workdir}/warm-up.db").run(warm_up.prompt(), on_event=on_event)
    agent = make_agent(cfg)
    wall, cpu = time.monotonic(), time.process_time()
    answer = agent.resume(RUN_ID, on_event=on_event).text
    times = {"wall_ms": 1000 * (time.monotonic() - wall), "cpu_ms": 1000 * (time.process_time() - cpu)}
    if answer != TEXT:
        raise RuntimeError(f"wrong final answer: {answer[-200:]!r}")
    return times


def main(job: dict[str, Any]) -> dict[str, Any]:
    seen, times = Recorder(), {}
    if job["phase"] == "begin":
        begin(seen.config(job), Plan(*job["plan"]))
    else:
        times = resume(seen.config(job), Plan(*job["warm_up"]))
    return {"calls": seen.calls, "characters": seen.characters, **times}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
