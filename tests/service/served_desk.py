"""The agents that the service's tests serve, and a model whose replies depend only on the request."""

import time
from pathlib import Path

from pydantic import BaseModel

from goppi import Agent, Context, Limits, Retries, tool
from goppi.testing import Fault, Reply, call

STORY = "".join(f"고삐 {number:03} " for number in range(60))


def note_down(line):
    with open("effects.txt", "a", encoding="utf-8") as file:
        file.write(line + "\n")


def effects():
    return Path("effects.txt").read_text(encoding="utf-8").splitlines() if Path("effects.txt").exists() else []


def wait_for_file(gate):
    """Wait for the file, or for the next test, which has another folder. Nothing else can end a tool's thread."""
    folder = Path.cwd()
    while Path.cwd() == folder and not Path(gate).exists():
        time.sleep(0.01)


@tool(effect="read")
def look(gate: str, ctx: Context) -> str:
    """Look something up, once the file `gate` exists."""
    wait_for_file(gate)
    return f"seen for {ctx.deps}"


@tool(effect="irreversible")
def refund(gate: str, ctx: Context) -> str:
    """Pay money back."""
    note_down(f"refund {ctx.run_id}")
    wait_for_file(gate)
    return "refunded"


class Verdict(BaseModel):
    urgent: bool


def script(request):
    """A prompt is a word, and perhaps the gate that its tool is to wait for."""
    word, _, gate = request.prompt.splitlines()[-1].partition(" ")
    gate = gate or "."
    if request.results:
        return f"Done: {request.results[0]['content']}"
    match word:
        case "look" | "refund" if request.turn == 1:
            return ["Let me.", call(word, gate=gate)]
        case "delegate":
            return call("clerk", task=f"refund {gate}")
        case "both":
            return [call("clerk", task="refund"), call("clerk", task=f"look {gate}")]
        case "nest":
            return call("manager", task="delegate")
        case "story":
            return Reply(STORY, pace=0.01)
        case "judge":
            return '{"urgent": true}'
        case "fail":
            return Fault.status(402)
    return f"OK {request.turn}"


def agents(**options):
    options = {"retries": Retries(seconds=2, first_delay=0.001)} | options
    options |= {} if "client" in options else {"api_key": "dummy"}
    # Subagents use their parent's connection to the stand-in, which --base-url may have changed.
    for_subagents = {name: value for name, value in options.items() if name not in ("client", "base_url", "api_key")}
    clerk = Agent(name="clerk", tools=[look, refund], **for_subagents)
    manager = Agent(name="manager", tools=[clerk.as_tool()], **for_subagents)
    tools = [look, refund, clerk.as_tool(), manager.as_tool()]
    desk = Agent(name="desk", tools=tools, limits=Limits(turns=9, usd=2), **options)
    return desk, Agent(name="judge", output=Verdict, **options)


desk, judge = agents(deps=lambda owner: f"<{owner}>")
