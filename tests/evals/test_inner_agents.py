"""In an eval, an agent that a tool or a hook runs is stubbed, capped and measured like a subagent."""

import asyncio
import json
from pathlib import Path

import pytest
from helpdesk import last_text, results

import goppi
from goppi import Agent, Context, Hooks, Limits, SetupError, tool
from goppi.store.locations import open_store
from goppi.testing import call

DONE = "expect: {status: done}"


def noting(request):
    return call("add_note", text="x") if not request.results else "Noted."


@pytest.fixture
def clerk(scripted, desk):
    """An agent that adds a note, and its model."""
    return scripted(noting, name="clerk", tools=[desk])


@pytest.fixture
def with_tool(scripted):
    """An agent that calls this function once as a read tool, and answers with its result."""

    def make(function, **options):
        def script(request):
            return results(request)[0] if request.results else call("look")

        return scripted(script, tools=[tool(function, name="look", effect="read")], **options)

    return make


def statuses():
    return sorted((run.agent, run.status) for run in open_store().runs(children=True))


def test_its_writes_are_stubbed_and_its_cost_and_calls_count(clerk, with_tool, desk, try_case):
    agent, model = with_tool(lambda: clerk[0].run("Note it").text)
    result = try_case(agent, "expect: {equals: Noted., order: [look, add_note]}")
    assert result.passed and not desk.done
    assert (result.measures["turns"], result.measures["tool_calls"]) == (4, 2)
    assert result.measures["cost"] == pytest.approx(model.bill + clerk[1].bill)
    assert next(open_store().runs()).cost == pytest.approx(model.bill + clerk[1].bill)
    agent.run("Help")
    assert desk.done == [("add_note", "x")]


@pytest.mark.parametrize("how", ["stream", "map", "capped map", "workflow", "fork", "submit", "async", "made here"])
def test_no_way_of_starting_it_has_an_effect(clerk, with_tool, desk, try_case, how):
    other, model = clerk

    def look():
        match how:
            case "stream":
                list(other.stream("Go"))
            case "map" | "capped map":
                other.map(["Go"], limits=None if how == "map" else Limits(usd=1))
            case "workflow":
                with goppi.workflow("daily", store="elsewhere.db") as flow:
                    other.run("Go")
                assert flow.run.status == "done"
            case "fork":
                other.fork(other.submit("Go").id, 0)
            case "submit":
                other.resume(other.submit("Go").id)
            case "made here":
                Agent(client=model, tools=[desk], store="elsewhere.db").run("Go")
        return "OK"

    async def look_async():
        await other.arun("Go")
        return "OK"

    result = try_case(with_tool(look_async if how == "async" else look)[0], "expect: {equals: OK, calls: [add_note]}")
    assert result.passed and result.measures["turns"] == 4
    assert not desk.done and not Path("elsewhere.db").exists()


def test_hooks_predicates_and_deps_factories_have_stubbed_agents_and_know_of_the_eval(scripted, clerk, desk, try_case):
    seen = []

    def hook(ctx, *_):
        seen.append(ctx.in_eval)
        clerk[0].run("Go")

    def needs_approval(ctx: Context):
        return hook(ctx)

    names = ("before_run", "before_model", "after_model", "before_tool", "after_tool", "after_run")
    agent, _ = scripted(
        [call("work"), "OK"] * 2,
        tools=[tool(lambda: "done", name="work", approval=needs_approval)],
        hooks=Hooks(**dict.fromkeys(names, hook)),
        deps=lambda owner: clerk[0].run("Go").text,
    )
    assert try_case(agent, "expect: {calls: [{tool: add_note, times: 10}]}").passed
    assert not desk.done and seen == [True] * 9
    agent.run("Help")
    assert seen[9:] == [False] * 9


def test_the_agent_of_a_reconcile_function_is_stubbed(scripted, clerk, desk, try_case):
    @tool(reconcile=lambda: clerk[0].run("Go").text)
    def send() -> str:
        raise goppi.OutcomeUnknown("The line dropped.")

    agent, _ = scripted([call("send"), "OK"], tools=[send])
    assert try_case(agent, "expect: {calls: [add_note]}", perform=["send"]).passed and not desk.done


def test_a_case_states_its_results_and_may_let_it_perform(clerk, with_tool, desk, try_case):
    agent, _ = with_tool(lambda: clerk[0].run("Go").text)
    assert try_case(agent, f"tools: [{{tool: add_note, result: stated}}]\n{DONE}").passed
    assert results(clerk[1].requests[1]) == ["stated"]
    assert "the case has no result" in try_case(agent, f"tools: []\n{DONE}").problems[0]
    assert "add_note was called" in try_case(agent, "expect: {not_calls: [add_note]}").problems[0]
    with pytest.raises(SetupError, match="add_note has no argument 'txt'"):
        try_case(agent, "expect: {not_calls: [{tool: add_note, with: {txt: x}}]}")
    assert not desk.done
    assert try_case(agent, DONE, perform=["add_note"]).passed and desk.done == [("add_note", "x")]


def test_the_evals_cap_stops_it(scripted, with_tool, desk, try_case):
    def endless(request):
        return call("get_ticket", ticket_id=f"{request.turn} " * 2000)

    spender, spent = scripted(endless, name="spender", tools=[desk], limits=Limits(turns=None, usd=None))
    agent, model = with_tool(lambda: spender.run("Go").text)
    assert try_case(agent, DONE, usd=0.2).problems == ["it did not finish within the eval's cap; raise --usd"]
    assert 0.1 < spent.bill + model.bill <= 0.2


def test_an_id_that_it_chooses_collides_with_no_real_run_and_no_other_trial(clerk, with_tool, desk, try_case):
    other, model = clerk

    def look():
        other.run("Go", run_id="daily")
        return other.run("More", after="daily").text + other.get("daily").text

    agent, _ = with_tool(look)
    assert try_case(agent, "expect: {equals: Noted.Noted.}", repeat=2).passed
    assert model.request_count == 8 and not desk.done
    other.run("Go", run_id="daily")
    assert desk.done == [("add_note", "x")]


@pytest.mark.parametrize("action", ["resume", "approve", "cancel", "continue", "fork"])
def test_it_reads_a_real_run_but_cannot_touch_one(scripted, with_tool, desk, try_case, action):
    payer, _ = scripted([call("refund", amount=5)], name="payer", tools=[desk], store="real.db")
    real = payer.run("Pay")
    actions = {
        "resume": lambda: payer.resume(real.id),
        "approve": lambda: payer.approve(real.id, real.pending[0].id),
        "cancel": lambda: payer.cancel(real.id),
        "continue": lambda: payer.run("More", after=real),
        "fork": lambda: payer.fork(real.id, 0),
    }

    def look():
        with pytest.raises(SetupError, match="not a part of this eval"):
            actions[action]()
        return payer.get(real.id).status

    assert try_case(with_tool(look)[0], "expect: {equals: waiting}").passed
    assert payer.get(real.id).pending == real.pending


def test_nothing_is_left_for_a_person_to_approve_or_resume(scripted, with_tool, desk, try_case):
    payer, _ = scripted([call("refund", amount=5)] * 2, name="payer", tools=[desk])

    def look():
        with goppi.workflow("payment"):
            payer.run("Pay")
        return f"{payer.run('Pay').status} {payer.submit('Later').id}"

    status, submitted = try_case(with_tool(look)[0], DONE).trials[0].answer.split()
    assert status == "waiting" and ("eval", "done") in statuses()
    assert "waiting" not in {status for _, status in statuses()}
    with pytest.raises(SetupError, match="eval"):
        payer.resume(submitted)


def test_a_run_that_a_hook_does_not_wait_for_is_still_counted(scripted, clerk, desk, try_case):
    tasks = []
    clerk[1].latency = 0.05

    async def after_run(ctx, run):
        tasks.append(asyncio.create_task(clerk[0].arun("Go")))

    agent, _ = scripted(["OK"], hooks=Hooks(after_run=after_run))
    assert try_case(agent, "expect: {calls: [add_note]}").passed and not desk.done


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"mcp_servers": [{"type": "url", "name": "crm", "url": "https://crm.invalid/mcp"}]}, "crm"),
        ({"container": "container_1"}, "container"),
    ],
)
def test_what_the_api_itself_would_change_fails_the_case_until_it_is_allowed(
    scripted, with_tool, try_case, fields, name
):
    remote, model = scripted(["Changed."], name="remote", request=fields)
    agent, _ = with_tool(lambda: remote.run("Go").text)
    assert f"--perform {name}" in try_case(agent, DONE).problems[0] and not model.requests
    assert try_case(agent, DONE, perform=[name]).passed


def test_a_replay_counts_a_tools_agent_as_it_was_recorded(clerk, with_tool, desk, try_case):
    agent, _ = with_tool(lambda: clerk[0].run("Go").text)
    expect = "expect: {order: [look, add_note]}"
    recorded, replayed = try_case(agent, expect, record=True), try_case(agent, expect, replay=True)
    assert recorded.passed and replayed.passed and replayed.measures == pytest.approx(recorded.measures)
    assert try_case(agent, expect, replay=True, perform=["look"]).measures == pytest.approx(recorded.measures)
    assert clerk[1].request_count == 2 and not desk.done


def test_a_replay_plays_a_hooks_agents_and_shows_how_they_have_changed(scripted, clerk, desk, try_case):
    other, model = clerk
    prompts = ["First", "Second"]

    def after_run(ctx, run):
        first = other.run(prompts[0], after=run)
        for prompt in prompts[1:]:
            other.run(prompt, after=first)

    agent, _ = scripted(["OK"], hooks=Hooks(after_run=after_run))
    expect = "expect: {calls: [{tool: add_note, times: 2}]}"
    recorded, replayed = try_case(agent, expect, record=True), try_case(agent, expect, replay=True)
    assert replayed.passed and replayed.measures == pytest.approx(recorded.measures)
    prompts[1] = "Changed"
    assert "turn 1 of clerk differs" in try_case(agent, expect, replay=True).problems[0]
    prompts[1:] = ["Second", "Third"]
    assert "of clerk was not made in the recorded run" in try_case(agent, expect, replay=True).problems[0]
    del prompts[1:]
    assert "ended before the recorded request for turn 1 of clerk" in try_case(agent, expect, replay=True).problems[0]
    assert model.request_count == 4 and not desk.done


def test_a_replay_matches_a_hooks_runs_by_their_prompts_in_any_order(scripted, try_case):
    echo, model = scripted(last_text, name="echo")
    prompts, answers = ["a", "b", "c"], []

    def before_run(ctx, run):
        answers.append([each.text for each in echo.map(prompts)])

    agent, _ = scripted(["OK"], hooks=Hooks(before_run=before_run))
    try_case(agent, DONE, record=True)
    prompts.reverse()
    assert try_case(agent, DONE, replay=True).passed and answers == [["a", "b", "c"], ["c", "b", "a"]]
    assert model.request_count == 3


def test_the_runs_of_an_earlier_prompt_count_in_the_figures_but_not_in_the_calls(scripted, clerk, try_case):
    def before_run(ctx, run):
        if run.prompt == "Before":
            clerk[0].run("Go")

    agent, _ = scripted(["OK"] * 2, hooks=Hooks(before_run=before_run))
    result = try_case(agent, "earlier: [Before]\nexpect: {not_calls: [add_note]}")
    assert result.passed and result.measures["turns"] == 4


def test_headers_reach_the_api_from_every_setting_and_the_grader(scripted, try_case):
    verdict = json.dumps({"reason": "Kind.", "passed": True})
    agent, model = scripted(["OK", verdict], http=True, headers={"anthropic-workspace-id": "w1"})
    assert try_case(agent, "expect: {rubric: It is kind.}", efforts=["low"]).passed
    assert [request.headers["anthropic-workspace-id"] for request in model.requests] == ["w1", "w1"]


def test_the_command_refuses_an_agent_in_a_thread_that_has_lost_the_evals_context(goppi):
    Path("front.py").write_text(
        """
from concurrent.futures import ThreadPoolExecutor
from goppi import Agent, tool
import shop

@tool(effect="read")
def ask() -> str:
    with ThreadPoolExecutor() as pool:
        return pool.submit(shop.agent.run, "Note it").result().text

agent = Agent(tools=[ask])
""",
        encoding="utf-8",
    )
    Path("cases.yaml").write_text("- {name: a, prompt: Help, expect: {status: done}}", encoding="utf-8")
    model = goppi.serve([call("ask"), "OK"])
    goppi("eval", "front.py:agent", "cases.yaml")
    assert "copy_context" in results(model.requests[1])[0] and not goppi.effects
