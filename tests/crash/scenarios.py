"""What the crash test runs. To add a scenario, add it to `SCENARIOS`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from kill_points import KillPoints
from processes import Ledger

from goppi import Agent, Context, ToolError, tool
from goppi.core.values import describe
from goppi.testing import call

RUN_ID = "the-run"
NO_EFFECT = "It did not take effect."
FORBIDDEN = "forbidden"
_AGAIN = "Trying again."


@dataclass(frozen=True)
class Scenario:
    """Each call has its own `what`, under which the ledger knows its effect."""

    make_agent: Callable[..., Agent]  # Of the tools, and the options that say where the model and the store are.
    plans: dict[str, list]  # By a run's prompt, the model's replies. The first is the top run's.

    @property
    def prompt(self):
        return next(iter(self.plans))

    def planned(self, *names):
        blocks = [block for plan in self.plans.values() for reply in plan for block in reply]
        return [block["input"]["what"] for block in blocks if isinstance(block, dict) and block["name"] in names]

    def reply(self, request):
        """Follows the plan, and makes a call again if it is told that it had no effect."""
        replies = [message["content"] for message in request.messages if message["role"] == "assistant"]
        failed = {result["tool_use_id"] for result in request.results if NO_EFFECT in describe(result["content"])}
        if failed:
            return [_AGAIN, *(call(b["name"], b["input"]) for b in replies[-1] if b.get("id") in failed)]
        return self.plans[request.prompt][sum(_AGAIN not in describe(reply) for reply in replies)]


SCENARIOS = {
    "helpdesk": Scenario(
        lambda tools, **where: Agent(tools=tools, **where),
        {
            "Handle the ticket": [
                ["Looking.", call("look_up", what="ticket"), call("look_up", what="order")],
                [call("add_note", what="메모"), call("look_up", what="notes"), call("add_note", what="second note")],
                [call("set_status", what="status")],
                [call("refund", what="first refund")],
                [call("send_reply", what="reply"), call("add_note", what="last note")],
                [call("refund", what=FORBIDDEN), call("refund", what="second refund")],
                ["All done."],
            ]
        },
    ),
    "tree": Scenario(
        lambda tools, **where: Agent(tools=[*tools, _team(tools, "clerk", _team(tools, "junior"))], **where),
        {
            "Lead the work": [
                [call("clerk", task="Refund"), call("clerk", task="Reply"), call("look_up", what="queue")],
                [call("add_note", what="closing note")],
                ["All done."],
            ],
            "Refund": [[call("junior", task="Note")], [call("refund", what="first refund")], ["Refunded."]],
            "Reply": [[call("send_reply", what="reply"), call("refund", what=FORBIDDEN)], ["Replied."]],
            "Note": [[call("add_note", what="메모"), call("set_status", what="status")], ["Noted."]],
        },
    ),
}


def _team(tools, name, *below):
    return Agent(name=name, tools=[*tools, *below]).as_tool()


def make_tools(ledger, reach):
    def take_effect(name, what, ctx):
        reach(f"before effect {name}")
        ledger.add("began", what, ctx.idempotency_key)
        reach(f"inside effect {name}")
        ledger.add("effect", what)
        reach(f"after effect {name}")
        return f"did {what}"

    def find_refund(what):
        reach("reconciling")
        if what not in ledger.of("effect"):
            raise ToolError(NO_EFFECT)
        return f"did {what}"

    @tool(effect="read")
    async def look_up(what: str) -> str:
        """Read something."""
        reach("inside read")
        return f"saw {what}"

    @tool
    def add_note(what: str, ctx: Context) -> str:
        """Add a note."""
        return take_effect("add_note", what, ctx)

    @tool(idempotent=True)
    def set_status(what: str, ctx: Context) -> str:
        """Set the status."""
        return take_effect("set_status", what, ctx)

    @tool(effect="irreversible", reconcile=find_refund)
    def refund(what: str, ctx: Context) -> str:
        """Pay money back."""
        return take_effect("refund", what, ctx)

    @tool(effect="irreversible")
    async def send_reply(what: str, ctx: Context) -> str:
        """E-mail the customer."""
        return take_effect("send_reply", what, ctx)

    return [look_up, add_note, set_status, refund, send_reply]


def make_agent(name, folder, url, reach=lambda kind: None):
    tools = make_tools(Ledger(folder), reach)
    return SCENARIOS[name].make_agent(tools, store=folder / "runs.db", base_url=url, api_key="dummy")


def live(name, folder, url, fatal):
    """One process's life: start or resume the run, and play the person who decides its calls."""
    ledger = Ledger(folder)
    points = KillPoints(ledger, fatal)
    points.install()
    asyncio.run(_drive(make_agent(name, folder, url, points.reach), SCENARIOS[name].prompt, ledger))
    ledger.add("passed", points.passed)


async def _drive(agent, prompt, ledger):
    def on_event(event):
        if event.type == "turn":
            ledger.add("finished", prompt, event.turn)

    while (run := await agent.arun(prompt, run_id=RUN_ID, on_event=on_event)).status == "waiting":
        for pending in run.pending:
            what = pending.input["what"]
            ledger.add("shown", pending.id, pending.needs, pending.name)
            if pending.needs == "settlement":
                happened = what in ledger.of("effect")
                await agent.asettle(run.id, pending.id, f"did {what}" if happened else NO_EFFECT, is_error=not happened)
            elif what == FORBIDDEN:
                await agent.adeny(run.id, pending.id, "too much")
            else:
                ledger.add("approving", what)
                await agent.aapprove(run.id, pending.id)
            ledger.add("decided", pending.id, pending.needs, pending.name)
