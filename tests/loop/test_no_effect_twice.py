import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpdesk import outcomes, results, until
from journals import comparing_with_the_journal, scribble

from goppi import Agent, Conflict, Hooks, Limits, OutcomeUnknown, RunError, ToolError, tool, workflow
from goppi.agent import config_of
from goppi.runtime import conversations
from goppi.runtime.writer import Writer
from goppi.testing import Fault, Reply, call
from goppi.testing.script import fallback


class Mailer:
    """Its tool works until it is released, and then sends or fails."""

    def __init__(self, effect, *, sends=True, **options):
        self.sent, self.began, self.release = [], threading.Event(), threading.Event()

        def find():
            if not self.sent:
                raise ToolError("Nothing was sent.")
            return "It was sent."

        @tool(effect=effect, approval=False, reconcile=find, **options)
        def send():
            self.began.set()
            self.release.wait(60)
            if not sends:
                raise ConnectionError("The server has gone.")
            self.sent.append(1)

        self.send = send


def send_until_it_works(request):
    return "Done" if request.results and "Nothing was sent" not in results(request)[0] else call("send")


def stop_during_the_call(agent, mailer, how):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run, "Go", run_id="r")
        assert mailer.began.wait(30)
        if how == "cancelled":
            agent.cancel("r")
        assert running.exception().run.reason == how


@pytest.mark.parametrize("how", ["cancelled", "seconds"])
def test_nothing_happened_is_not_believed_while_the_first_call_works(scripted, how):
    mailer = Mailer("write")
    agent, _ = scripted(send_until_it_works, tools=[mailer.send], limits=Limits(seconds=1 if how == "seconds" else 60))
    stop_during_the_call(agent, mailer, how)
    assert outcomes(agent.resume("r", limits=Limits(seconds=None))) == ["unknown"]
    mailer.release.set()
    assert until(lambda: mailer.sent) == [1]


@pytest.mark.parametrize("sends, told", [(True, "It was sent."), (False, "Nothing was sent.")])
def test_a_call_waits_while_its_function_works_and_is_reconciled_once_that_ends(scripted, sends, told):
    mailer = Mailer("irreversible", sends=sends, timeout=0.2)
    agent, model = scripted([call("send"), "Done"], tools=[mailer.send])
    run = agent.resume(agent.run("Go").id)
    assert [pending.needs for pending in run.pending] == ["settlement"]
    mailer.release.set()
    until(lambda: config_of(agent).writer().store.due_runs())  # This is what makes a service take it up.
    assert agent.resume(run.id).status == "done" and results(model.requests[1]) == [told]


RESUME_ELSEWHERE = """
import sys
from goppi import Agent, ToolError, tool
from goppi.testing import ScriptedModel

def find():
    raise ToolError("Nothing was sent.")

@tool(effect="irreversible", approval=False, reconcile=find)
def send(): ...

print(Agent(tools=[send], client=ScriptedModel(lambda _: "Done")).resume("r").status)
"""


def test_another_process_believes_it_only_once_the_function_has_ended(scripted):
    def resume_elsewhere():
        return subprocess.run([sys.executable, "-c", RESUME_ELSEWHERE], capture_output=True, text=True).stdout.strip()

    mailer = Mailer("irreversible", sends=False)
    agent, _ = scripted([call("send")], tools=[mailer.send])
    stop_during_the_call(agent, mailer, "cancelled")
    assert resume_elsewhere() == "waiting"
    mailer.release.set()
    assert resume_elsewhere() == "done"


def test_a_cancelled_coroutine_may_have_left_a_thread_at_work(scripted):
    mailer = Mailer("write")

    @tool(reconcile=mailer.send.reconcile)
    async def send():
        await asyncio.to_thread(mailer.send)

    agent, _ = scripted(send_until_it_works, tools=[send])
    stop_during_the_call(agent, mailer, "cancelled")
    assert outcomes(agent.resume("r")) == ["unknown"]
    mailer.release.set()
    assert until(lambda: mailer.sent) == [1]


def test_a_function_that_itself_reported_the_doubt_has_ended(scripted):
    @tool(effect="irreversible", approval=False, reconcile=Mailer("write").send.reconcile)
    async def send():
        raise OutcomeUnknown("The connection dropped.")

    agent, model = scripted([call("send"), "Done"], tools=[send])
    assert (run := agent.run("Go")).status == "waiting"
    assert agent.resume(run.id).status == "done" and results(model.requests[1]) == ["Nothing was sent."]


@pytest.mark.parametrize("through_a_child", [False, True])
def test_a_run_that_was_continued_cannot_act_again(scripted, desk, through_a_child):
    asks = [call("clerk", task="Refund")] * through_a_child + [call("refund", amount=1)]
    tools = [Agent(name="clerk", tools=desk).as_tool()] if through_a_child else desk
    agent, _ = scripted([*asks, *asks, *["Done"] * (1 + through_a_child)], tools=tools)
    first = agent.run("Refund it")
    agent.cancel(first.id)
    second = agent.run("Please, refund it", after=first)
    while second.pending:
        agent.approve(second.id, second.pending[0].id)
        second = agent.resume(second.id)

    with pytest.raises(Conflict, match="has continued its conversation"):
        agent.resume(first.id)
    with pytest.raises(Conflict, match="not waiting"):
        agent.approve(first.id, first.pending[0].id)
    with pytest.raises(RunError, match="has continued its conversation"):
        agent.run("Refund it", run_id=first.id)
    assert (agent.get(first.id).reason, agent.get(first.id).pending) == ("cancelled", [])
    assert desk.done == [("refund", 1)]


def test_many_messages_may_continue_one_stopped_run_at_once(scripted):
    agent, _ = scripted([Fault.status(401), *["Done"] * 12])
    with pytest.raises(RunError) as failed:
        agent.run("Go")
    assert {run.status for run in agent.map(list("abcdefghijkl"), after=failed.value.run)} == {"done"}


def test_a_submitted_message_knows_what_a_child_did_before_a_crash(scripted, monkeypatch):
    paid = []

    @tool(effect="irreversible", approval=False)
    def pay():
        paid.append(1)

    def script(request):
        return call("pay") if request.prompt == "Pay" else call("payer", task="Pay")

    agent, _ = scripted(script, tools=[Agent(name="payer", tools=[pay]).as_tool()])
    write = Writer.write

    async def until_paid(writer, append):
        if paid:
            raise SystemError("The process has died.")
        return await write(writer, append)

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(Writer, "write", until_paid)
        agent.run("Go", run_id="r")
    with comparing_with_the_journal() as compared:
        run = agent.resume(agent.submit("Try again", after="r").id)
    assert [pending.repeat for pending in run.pending] == [True] and paid == [1] and compared


def test_a_write_whose_outcome_is_unknown_needs_approval_in_another_child_too(scripted):
    @tool
    def send(to: str):
        raise OutcomeUnknown("The connection dropped.")

    script = [call("mailer", task="Mail Kim"), call("send", to="kim"), "Unsure", call("mailer", task="Write to Kim")]
    agent, _ = scripted([*script, call("send", to="kim")], tools=[Agent(name="mailer", tools=[send]).as_tool()])
    assert [(pending.name, pending.repeat) for pending in agent.run("Go").pending] == [("send", True)]


def test_a_run_that_was_continued_but_never_closed_cannot_act_again(scripted, desk, monkeypatch):
    async def as_in_format_1(_, stored):
        return stored

    agent, _ = scripted([call("refund", amount=1), "All right"], tools=desk)
    first = agent.run("Refund it")
    agent.cancel(first.id)
    with monkeypatch.context() as patch:
        patch.setattr(conversations, "close_permanently", as_in_format_1)
        agent.run("Never mind", after=first)
    with pytest.raises(Conflict, match="has continued its conversation"):
        agent.resume(first.id)


def test_listeners_and_hooks_cannot_change_a_run_through_what_they_are_shown(scripted):
    charged = []

    @tool
    def charge(card: dict):
        charged.append(card)
        return [{"type": "text", "text": "charged"}]

    def mask(_, shown):
        if turns := getattr(shown, "turns", None):
            scribble([turns.copy(), [] + turns, turns + [], turns[-1:], turns.pop()])  # noqa: RUF005
        scribble(shown)

    hooks = Hooks(before_run=mask, before_model=mask, after_model=mask, after_run=mask)
    step = call("charge", card={"number": "1234"})
    agent, model = scripted([step, step, "Done"], tools=[charge], hooks=hooks)
    with comparing_with_the_journal():
        run = asyncio.run(agent.arun("Go", on_event=scribble))
    assert outcomes(run) == ["ok", "held"] and charged == [{"number": "1234"}]
    assert "scribbled" not in repr(model.requests) and run == agent.get(run.id)


CONNECTOR = {
    "tools": [{"type": "mcp_toolset", "mcp_server_name": "tracker"}],
    "request": {"mcp_servers": [{"type": "url", "url": "https://tracker.example/mcp", "name": "tracker"}]},
    "betas": ["mcp-client-2025-11-20"],
}
CREATE = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "create", "server_name": "tracker", "input": {}}


@pytest.mark.parametrize(
    "first, is_told",
    [(Fault.cut(after=[CREATE]), True), (Reply(CREATE, stop_reason="max_tokens"), True), (Fault.status(529), False)],
)
def test_the_model_is_told_when_a_lost_reply_may_have_called_a_connector(scripted, first, is_told):
    agent, model = scripted([first, Fault.status(529), "Done"], **CONNECTOR)
    agent.run("Create a ticket")
    assert repr(model.requests[2].messages).count("may have called tools") == is_told


def test_an_agent_with_a_server_side_connector_is_not_run_again_by_a_workflow(scripted):
    agent, model = scripted(["Created the ticket"], **CONNECTOR)
    for system in ("Be brief.", "Be very brief."):
        with workflow("tickets"):
            agent.replace(system=system).run("Create a ticket")
    assert len(model.requests) == 1 and agent.as_tool().effect == "write"


def test_the_calls_of_a_model_that_declined_do_not_run(scripted, desk):
    declined = [call("get_ticket", ticket_id="T"), call("add_note", text="first")]
    reply = Reply(*declined, fallback("claude-opus-4-8"), call("add_note", text="second"), pace=0.001)
    agent, model = scripted(
        [reply, "Done"],
        tools=desk,
        request={"fallbacks": [{"model": "claude-opus-4-8"}]},
        betas=["server-side-fallback-2026-07-01"],
    )
    agent.run("Go")
    assert desk.done == [("add_note", "second")] and results(model.requests[1]) == ["noted"]
