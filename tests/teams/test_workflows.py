import asyncio
from pathlib import Path

import pytest
from helpdesk import results

import goppi
from goppi import Agent, Conflict, Limits, RunError, SetupError
from goppi.store.locations import open_store
from goppi.testing import Fault, Reply, call


def test_running_it_again_skips_the_finished_steps(scripted):
    agent, model = scripted(["Summary", Fault.status(400), "요약"])
    reads = []

    def job():
        with goppi.workflow("report") as flow:
            text = flow.step("read", lambda path: reads.append(path) or ("Text", 1), Path("a.txt"))
            assert text == ["Text", 1]
            return agent.run(f"Translate {agent.run(text[0]).text}").text, flow

    with pytest.raises(RunError):
        job()
    assert agent.get("report").status == "failed"
    answer, flow = job()
    assert answer == job()[0] == "요약" and len(reads) == 1
    assert (flow.run.status, len(flow.run.children), flow.cost) == ("done", 2, pytest.approx(model.bill))
    assert [run.id for run in open_store().runs()] == ["report"]


def test_a_step_with_other_input_runs_again(scripted):
    agent, model = scripted(lambda r: str(model.request_count))

    def job(agent, prompt, context=None):
        with goppi.workflow("w") as flow:
            return agent.run(prompt, context=context).text, agent.run(prompt).text, flow.step("same", str, prompt)

    assert job(agent, "a") == job(agent, "a") == ("1", "2", "a")
    assert job(agent, "b") == ("3", "4", "b")
    assert job(agent, "a", "Today") == ("5", "1", "a")
    assert job(agent.replace(system="Be brief."), "a") == ("6", "7", "a")


def test_a_step_with_effects_is_never_repeated_for_a_change_around_it(scripted, desk):
    agent, _ = scripted([call("add_note", text="x"), "Noted"], tools=desk)
    for each in (agent, agent.replace(system="Reworded")):
        with goppi.workflow("w"):
            assert each.run("Note", context="Monday").text == "Noted"
    with pytest.raises(Conflict, match="context"), goppi.workflow("w"):
        agent.run("Note", context="Tuesday")
    assert len(desk.done) == 1


def test_one_cap_covers_runs_maps_and_inner_workflows(scripted):
    agent, model = scripted(lambda r: Reply("ok", usage={"output_tokens": 1000}), max_tokens=1000)

    def job(usd):
        with goppi.workflow("w", limits=Limits(usd=usd)) as flow:
            agent.map(["a", "b"])
            with goppi.workflow("inner"):
                for n in range(10):
                    agent.run(f"Step {n}")
        return flow

    with pytest.raises(RunError, match=r"\$0.06 on w"):
        job(0.06)
    assert 0.04 < model.bill <= 0.06 and agent.get("w").reason == "usd"
    assert job(1).cost == pytest.approx(model.bill)
    assert [request.prompt for request in model.requests].count("Step 0") == 1


@pytest.mark.parametrize("inside", [True, False])
def test_an_approval(scripted, desk, inside):
    agent, model = scripted([call("refund", amount=1), "Paid"], tools=desk)

    def job():
        with goppi.workflow("w"):
            run = agent.run("Pay")
            if inside and run.pending:
                agent.approve(run.id, run.pending[0].id)
                run = agent.resume(run.id)
            return run.text

    if not inside:
        with pytest.raises(RunError, match="waiting"):
            job()
        waiting = agent.get("w")
        assert waiting.status == "waiting"
        agent.approve("w", waiting.pending[0].id)
    assert job() == "Paid" and desk.done == [("refund", 1)]
    assert (agent.get("w").status, agent.get("w").cost) == ("done", pytest.approx(model.bill))


def test_async_steps_run_side_by_side(scripted):
    agent, model = scripted(lambda r: r.prompt.upper())

    async def job():
        async with goppi.workflow("w") as flow:
            runs = await asyncio.gather(*map(agent.arun, "abc"))
            return await flow.astep("join", "".join, [run.text for run in runs])

    assert asyncio.run(job()) == asyncio.run(job()) == "ABC" and model.request_count == 3


def test_a_run_that_a_tool_starts_is_under_the_cap(scripted):
    inner, inner_model = scripted(["Inner"], name="inner")
    agent, model = scripted([call("ask"), "Done"], tools=[goppi.tool(lambda: inner.run("Hi").text, name="ask")])
    with goppi.workflow("w") as flow:
        agent.run("Go")
    assert results(model.requests[1]) == ["Inner"] and flow.cost == pytest.approx(model.bill + inner_model.bill)


def test_it_takes_its_first_agents_store_and_refuses_a_second(scripted):
    agent, model = scripted(["One"], store="mine.db")
    with pytest.raises(SetupError, match="another store"), goppi.workflow("w"):
        agent.run("Go")
        Agent(client=model, store="other.db").run("Go")
    assert agent.get("w").kind == "workflow"


def test_a_second_holder_and_a_value_that_is_not_json_are_refused(scripted):
    async def other():
        async with goppi.workflow("w") as second:
            await second.astep("one", int)

    with goppi.workflow("w") as flow:
        with pytest.raises(SetupError, match="ran, but its result"):
            flow.step("open", object)
        with pytest.raises(Conflict):
            asyncio.run(other())
