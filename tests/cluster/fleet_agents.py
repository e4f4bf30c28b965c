"""The agents that the cluster's tests serve. Their tools write to a ledger in the working folder, which outlives them.

A prompt is a plan: a JSON list with what the model does in each turn. `follow_plan` is that model.
"""

import asyncio
import json
import os
import random
import time
from pathlib import Path
from typing import NamedTuple

from goppi import Agent, Context, Limits, tool
from goppi.core.values import as_blocks
from goppi.runtime.active_run import current_run
from goppi.testing import Fault, Reply, call

DESK, THRIFTY = f"{__file__}:desk", f"{__file__}:thrifty"


def plan(*turns):
    return json.dumps(turns, ensure_ascii=False)


def follow_plan(request):
    turns = json.loads(as_blocks(request.messages[0]["content"])[0]["text"])
    turn = turns[request.turn - 1] if request.turn <= len(turns) else "Done."
    if isinstance(turn, str):
        return Reply(turn, pace=0.01 if len(turn) > 100 else None)
    name, argument = turn
    if name == "never finish":
        return Fault.stall(after=Reply(argument, pace=0.001))
    if name == "clerk":
        return call(name, task=plan(*argument))
    return call(name, key=argument)


def record(kind, key):
    with open("ledger", "ab", buffering=0) as file:
        file.write(json.dumps([kind, key, os.getpid(), time.time()]).encode() + b"\n")


class Fact(NamedTuple):
    kind: str
    key: str
    pid: int
    at: float


def facts(fleet, kind, key=None):
    lines = ledger.read_bytes().split(b"\n")[:-1] if (ledger := fleet.folder / "ledger").exists() else []
    start = json.dumps([kind] if key is None else [kind, key])[:-1].encode()
    return [Fact(*json.loads(line)) for line in lines if line.startswith(start)]


async def _act(kind, key):
    """This waits while the file "jam" exists. A key that begins with "slow" also waits for a file of that name."""
    record(kind, key)
    while Path("jam").exists() or (key.startswith("slow") and not Path(key).exists()):
        await asyncio.sleep(0.1)
    await asyncio.sleep(random.uniform(0, float(os.environ.get("TOOL_SECONDS", 0))))
    return f"{kind} {key}"


@tool(effect="read")
async def look(key: str) -> str:
    """Look a record up."""
    return await _act("look", key)


@tool(effect="read")
def export(key: str) -> str:
    """Give a result that is larger than Temporal would carry."""
    return "".join(f"{key} row {number}\n" for number in range(200_000))


@tool
async def note(key: str) -> str:
    """Add a note."""
    return await _act("note", key)


@tool(effect="irreversible")
async def pay(key: str) -> str:
    """Send money."""
    return await _act("pay", key)


class Witness:
    def before_run(self, ctx: Context, run):
        if current_run.get().journal.is_claimed:  # The service also shows it a new prompt, before that is stored.
            record("took", run.id)

    def after_run(self, ctx: Context, run):
        record("left", run.id)


def _deps(owner):
    if problem := os.environ.get("DEPS_PROBLEM"):
        raise RuntimeError(problem)
    return {}


_WHERE = {"base_url": os.environ.get("MODEL_URL"), "api_key": "dummy"}
_tools = [look, export, note, *([] if os.environ.get("WITHOUT_PAY") else [pay])]
clerk = Agent(name="clerk", tools=_tools, **_WHERE)
desk = Agent(name="desk", tools=[*_tools, clerk.as_tool()], hooks=Witness(), deps=_deps, **_WHERE)
thrifty = desk.replace(name="thrifty", limits=Limits(usd=0.05), max_tokens=1000)
