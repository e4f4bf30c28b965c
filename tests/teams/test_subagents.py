import asyncio
import os
import threading

import pytest
from helpdesk import outcomes, results, until
from pydantic import BaseModel

from goppi import Agent, Conflict, Context, Hooks, Limits, RunError, SetupError, tool
from goppi.runtime.subagents import MAX_DEPTH
from goppi.store.locations import open_store
from goppi.testing import Fault, Reply, ScriptedModel, call


def by_prompt(**plans):
    return lambda request: plans[request.prompt][request.turn - 1]


def test_the_parent_sees_only_the_report_and_pays_for_the_child(scripted, desk):
    reader = Agent(name="reader", model="claude-haiku-5-5", system="Read.", tools=[desk.get_ticket], store="other.db")
    script = by_prompt(Go=[call("read", task="T1"), "Done"], T1=[call("get_ticket", ticket_id="T-1"), "열려 있음"])
    agent, model = scripted(script, tools=[reader.as_tool(name="read", description="Read a ticket.")])
    run = agent.run("Go")
    child = agent.get(run.children[0])
    assert results(model.requests[-1]) == ["열려 있음"] and "T-1 is open" not in str(model.requests[-1].body)
    assert [request.body["model"][7:12] for request in model.requests] == ["sonne", "haiku", "haiku", "sonne"]
    assert (child.parent, child.agent, run.turns[0].calls[0].child) == (run.id, "reader", child.id)
    assert run.cost == pytest.approx(model.bill) and run.usage == model.usage and child.cost > 0
    assert not os.path.exists("other.db")
    assert [(each.id, each.cost) for each in open_store().runs()] == [(run.id, run.cost)]


@pytest.mark.parametrize("effect", ["read", "write"])
def test_the_children_of_one_reply_run_at_once(scripted, effect):
    barrier = threading.Barrier(5, timeout=20)
    child = Agent(name="child", tools=[tool(barrier.wait, name="meet", effect=effect)])
    tasks = [call("child", task=f"Part {n}") for n in range(5)]

    def script(request):
        return (
            [tasks, "Done"][request.turn - 1]
            if request.prompt == "Go"
            else [call("meet"), request.prompt][request.turn - 1]
        )

    agent, model = scripted(script, tools=[child.as_tool()])
    run = agent.run("Go")
    assert results(model.requests[-1]) == [f"Part {n}" for n in range(5)]
    assert [outcomes(agent.get(each)) for each in run.children] == [["ok"]] * 5


def test_a_child_has_its_own_client_and_typed_output_and_inherits_deps_and_owner(scripted):
    class Report(BaseModel):
        who: str

    def whoami(ctx: Context):
        return f"{ctx.deps} {ctx.owner}"

    child, _ = scripted(
        [call("whoami"), lambda r: f'{{"who": "{results(r)[0]}"}}'], name="child", tools=[whoami], output=Report
    )
    agent, model = scripted([call("child", task="Who?"), "Done"], tools=[child.as_tool()])
    agent.run("Go", deps="db", owner="kim")
    assert results(model.requests[1]) == ['{"who": "db kim"}']


@pytest.mark.parametrize(
    ("steps", "told"),
    [
        ([call("get_ticket", ticket_id="1"), "Half of it"], "limit of 1 turns"),
        ([Fault.status(400, "max_tokens: Bad")], "Bad"),
        ([Reply("No", stop_reason="refusal")], "refused"),
        ([Reply(), Reply()], "empty reply"),
    ],
)
def test_a_child_that_did_not_finish_is_an_error(scripted, desk, steps, told):
    child = Agent(name="child", tools=[desk.get_ticket], limits=Limits(turns=1 if "turns" in told else 5))
    agent, model = scripted([call("child", task="Try"), *steps, "Done"], tools=[child.as_tool()])
    assert outcomes(agent.run("Go")) == ["error"]
    assert model.requests[-1].results[0]["is_error"] and told in results(model.requests[-1])[0]


def test_an_approval_two_levels_down_shows_at_the_root(scripted, desk):
    clerk = Agent(name="clerk", tools=[Agent(name="cashier", tools=desk).as_tool()])
    script = by_prompt(
        Go=[call("clerk", task="Sort"), "Done"],
        Sort=[call("cashier", task="Pay"), "Sorted"],
        Pay=[call("refund", amount=5), "Paid"],
    )
    agent, model = scripted(script, tools=[clerk.as_tool()])
    run = agent.run("Go")
    (pending,) = run.pending
    assert (run.status, pending.name, agent.get(run.id).pending) == ("waiting", "refund", [pending])
    assert agent.resume(run.id).pending == [pending] and desk.done == []
    with pytest.raises(SetupError, match="subagent"):
        Agent(name="cashier", tools=desk, client=model).resume(pending.run_id)
    agent.approve(run.id, pending.id)
    with pytest.raises(Conflict):
        agent.approve(run.id, pending.id)
    assert agent.get(run.id).pending == []
    assert agent.resume(run.id).text == "Done"
    assert desk.done == [("refund", 5)] and model.request_count == 6


def test_a_second_child_that_repeats_an_irreversible_call_shows_as_a_repeat(scripted, desk):
    pay = [call("refund", amount=5), "Paid"]
    script = by_prompt(Go=[call("child", task="Pay"), call("child", task="Again"), "Done"], Pay=pay, Again=pay)
    agent, _ = scripted(script, tools=[Agent(name="child", tools=desk).as_tool()])
    run = agent.run("Go")
    agent.approve(run.id, run.pending[0].id)
    assert [run.pending[0].repeat, agent.resume(run.id).pending[0].repeat] == [False, True]


def test_a_fork_does_not_repeat_a_childs_write_unasked(scripted, desk):
    script = by_prompt(Go=[call("child", task="Note"), "Done"], Note=[call("add_note", text="x"), "Noted"])
    agent, _ = scripted(script, tools=[Agent(name="child", tools=desk).as_tool()])
    fork = agent.fork(agent.run("Go").id, 0)
    assert [(each.name, each.repeat) for each in fork.pending] == [("add_note", True)] and len(desk.done) == 1


def test_the_cap_ends_the_whole_tree_promptly(scripted):
    @tool(effect="read")
    async def look(n: int):
        await asyncio.sleep(3600 if n < 0 and not raised else 0)
        return n

    def script(request):
        if request.prompt == "Go":
            return [["Splitting", call("child", task="Spend"), call("child", task="Hang")], "Done"][request.turn - 1]
        if request.turn > (12 if request.prompt == "Spend" else 1):
            return "Report"
        return Reply(call("look", n=request.turn if request.prompt == "Spend" else -1), usage={"output_tokens": 2000})

    raised = False
    agent, model = scripted(script, tools=[Agent(name="child", tools=[look]).as_tool()], limits=Limits(usd=0.15))
    with pytest.raises(RunError) as stopped:
        agent.run("Go")
    run = stopped.value.run
    assert (run.status, run.reason, run.partial_text) == ("stopped", "usd", "Splitting")
    assert 0.1 < run.cost == pytest.approx(model.bill) and model.bill <= 0.15
    assert [agent.get(child).reason for child in run.children] == ["usd", "usd"]
    raised = True
    assert agent.resume(run.id, limits=Limits(usd=2)).cost == pytest.approx(model.bill)
    assert results(model.requests[-1]) == ["Report", "Report"]


@pytest.fixture
def hanging(scripted):
    began = []

    @tool(effect="read")
    async def hang():
        began.append(True)
        await asyncio.sleep(3600 if len(began) == 1 else 0)

    script = by_prompt(Go=[call("child", task="Wait"), "Done"], Wait=[call("hang"), "Report"])
    return *scripted(script, tools=[Agent(name="child", tools=[hang]).as_tool()]), began


def test_the_roots_deadline_covers_a_child_which_then_goes_on(hanging):
    agent, model, began = hanging
    began.append(True)
    agent.run("Go")  # So that nothing slow is left to import.
    began.clear()
    with pytest.raises(RunError, match="seconds") as stopped:
        agent.replace(limits=Limits(seconds=1.5)).run("Go")
    assert agent.get(stopped.value.run.children[0]).status == "stopped"
    assert agent.resume(stopped.value.run.id, limits=Limits(seconds=None)).text == "Done"
    assert model.request_count == 8


@pytest.mark.parametrize("whom", ["root", "child"])
def test_a_cancel(hanging, whom):
    agent, model, began = hanging

    def cancel():
        until(lambda: began)
        agent.cancel("root" if whom == "root" else agent.get("root").children[0])

    (thread := threading.Thread(target=cancel)).start()
    if whom == "root":
        with pytest.raises(RunError, match="cancelled"):
            agent.run("Go", run_id="root")
        assert agent.get(agent.get("root").children[0]).status == "stopped" and model.request_count == 2
        assert outcomes(agent.resume("root")) == ["ok"]
    else:
        assert outcomes(agent.run("Go", run_id="root")) == ["error"]
        assert "cancelled" in results(model.requests[-1])[0]
    thread.join()


def test_depth_is_bounded():
    def script(request):
        return call("deeper", task="Go") if request.turn == 1 else results(request)[0]

    agent = Agent(name="deeper")
    for _ in range(MAX_DEPTH + 3):
        agent = Agent(name="deeper", tools=[agent.as_tool()])
    with ScriptedModel(script) as model:
        assert f"nested {MAX_DEPTH} deep" in agent.replace(client=model).run("Go").text
    assert model.request_count == 2 * (MAX_DEPTH + 1)


def test_the_parents_hooks_see_the_task_and_the_report(scripted):
    hooks = Hooks(before_tool=lambda _, each: {"task": "Changed"}, after_tool=lambda _, each, text: text.upper())
    agent, model = scripted(
        [call("child", task="Try"), lambda r: r.prompt, "Done"], tools=[Agent(name="child").as_tool()], hooks=hooks
    )
    agent.run("Go")
    assert results(model.requests[-1]) == ["CHANGED"]


def test_an_agent_is_not_a_tool_until_it_is_made_one():
    with pytest.raises(SetupError, match="as_tool"):
        Agent(tools=[Agent(name="child")])


def test_the_parent_is_told_what_an_unfinished_child_may_have_changed(scripted, desk):
    @tool
    async def send(ctx: Context):
        await agent.acancel(ctx.run_id)
        await asyncio.sleep(3600)

    calls = [call("get_ticket", ticket_id="1"), call("add_note", text="x"), call("send"), call("add_note", text="y")]
    child = Agent(name="child", tools=[desk, send])
    agent, model = scripted([call("child", task="Try"), calls, "Done"], tools=[child.as_tool()])
    agent.run("Go")
    assert results(model.requests[-1])[0].endswith("repeat the task: add_note (1 ok), send (1 unknown).")


@pytest.mark.parametrize("tasks", [["pay 7 ", "pay 7"], ["pay 7", "pay 7 "], ["pay 7 ", "pay 7 "]])
def test_two_tasks_that_a_hook_makes_the_same_count_as_a_repeat(scripted, desk, tasks):
    child, _ = scripted([call("add_note", text="paid"), "Paid"], name="payer", tools=[desk.add_note])
    hooks = Hooks(before_tool=lambda ctx, call: {"task": call.input["task"].strip()})
    agent, _ = scripted([[call("payer", task=task) for task in tasks], "Done"], tools=[child.as_tool()], hooks=hooks)
    run = agent.run("Pay")
    assert [each.outcome for each in run.turns[0].calls] == ["ok", "held"]
    assert desk.done == [("add_note", "paid")]
