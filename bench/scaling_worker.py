"""Times tool search or memory at one size, in English and Korean. Started by `scaling.py`."""

import json
import sys
import time
from pathlib import Path
from statistics import median

from goppi import Agent, Tool
from goppi.core.run import Call
from goppi.core.values import Json
from goppi.testing import ScriptedModel, call
from goppi.toolsets import Memory

_TOPICS = [
    "refund an invoice",
    "track a shipment",
    "고객의 주문을 취소합니다",
    "청구서를 발송합니다",
    "reset a password",
]
_REPEATS = 7


def about(number: int) -> str:
    """Many share each topic, so that a search has much to rank."""
    return f"{_TOPICS[number % len(_TOPICS)]} in region {number}"


def play(agent: Agent[str], calls: list[Json]) -> list[Call]:
    run = agent.replace(client=ScriptedModel([*calls, "Done"], keeps_requests=False)).run("Go")
    made = [each for turn in run.turns for each in turn.calls]
    if failed := [each for each in made if each.outcome != "ok"]:
        raise RuntimeError(f"a call failed: {failed[0]}")
    return made


def search_times(searches: list[Call], wanted: list[str]) -> Json:
    if not all(name in str(search.result) for search, name in zip(searches, wanted, strict=True)):
        raise RuntimeError("a search missed")
    first, *later = (1000 * search.seconds for search in searches)
    return {"first_search_ms": first, "search_ms": median(later)}


def sought(size: int) -> list[int]:
    return [size - 1 - turn for turn in range(_REPEATS)]


def tools(size: int) -> Json:
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "The key of the record."}}}
    definitions = [{"name": f"tool_{n:05}", "description": about(n), "input_schema": schema} for n in range(size)]
    began = time.perf_counter()
    agent = Agent(tools=Tool.from_definitions(definitions, lambda name, input: name))
    defined = {"define_ms": 1000 * (time.perf_counter() - began)}
    searches = play(agent, [call("search_tools", query=about(n)) for n in sought(size)])
    return defined | search_times(searches, [f"tool_{n:05}" for n in sought(size)])


def memory(size: int) -> Json:
    (folder := Path(f"memory-{size}")).mkdir()
    for number in range(size):
        (folder / f"{number:05}.md").write_text(f"How to {about(number)}\n\n{'Check it twice. ' * 20}\n", "utf-8")
    calls = [call("search_memory", query=about(n)) for n in sought(size)]
    for n in range(_REPEATS):
        calls.append(call("memory", command="create", path=f"/memories/new-{n}.md", file_text=f"A new lesson, {n}"))
        calls.append(call("memory", command="view", path="/memories"))
    made = play(Agent(tools=[Memory(folder)]), calls)
    creating, listing = (1000 * median(each.seconds for each in made[_REPEATS + n :: 2]) for n in (0, 1))
    found = search_times(made[:_REPEATS], [f"{n:05}.md" for n in sought(size)])
    return found | {"create_ms": creating, "list_ms": listing}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    workload = {"tools": tools, "memory": memory}[job["workload"]]
    workload(30)  # For the imports.
    print(json.dumps(workload(job["size"])))
