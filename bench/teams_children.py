"""Times one subagent, and then five, from the first one's start to the last one's report. Started by `teams.py`."""

import json
import sys
import time

from bench.interface import API_KEY, TEXT
from bench.tasks import Task
from goppi import Agent, tool
from goppi.core.events import Event
from goppi.testing import RateLimits, Reply, Request, ScriptedModel, call

_CHILD = Task(("search_order",) * 2)
_EVENTS_A_REPLY = 30


def timed(count: int, seconds: float) -> float:
    """A child has three turns. Each reply begins after `seconds`, and streams for about as long again."""

    def answer(request: Request) -> Reply:
        if request.prompt == "Delegate":
            return Reply(*([call("reader", task=f"Part {n}") for n in range(count)] if request.turn == 1 else [TEXT]))
        calls = [call("search_order", key=f"{request.turn}", query="open")] if request.turn < 3 else []
        return Reply(TEXT, *calls, latency=seconds, pace=seconds / _EVENTS_A_REPLY)

    def note(event: Event) -> None:
        if event.type in ("tool_call", "tool_result"):
            times.append(time.monotonic())

    times: list[float] = []
    made: list[str] = []
    limits = RateLimits(requests=4_000, input_tokens=2_000_000, output_tokens=400_000)
    reader = Agent(name="reader", system=_CHILD.system(), tools=map(tool(effect="read"), _CHILD.tools(made)))
    with ScriptedModel(answer, rate_limits=limits) as model, model.serve() as url:
        run = Agent(tools=[reader.as_tool()], base_url=url, api_key=API_KEY).run("Delegate", on_event=note)
    if [each.outcome for each in run.turns[0].calls] != ["ok"] * count or len(made) != 2 * count:
        raise RuntimeError("a child did not do its work")
    return times[-1] - times[0]


if __name__ == "__main__":
    seconds = json.loads(sys.argv[1])["seconds"]
    timed(1, 0)  # For the imports. Each stand-in has a cache of its own.
    print(json.dumps({"one_s": timed(1, seconds), "five_s": timed(5, seconds)}))
