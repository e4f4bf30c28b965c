"""A workflow that runs again finds each piece of its work, whatever surrounds it, and nothing escapes from it."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from helpdesk import results, until

import goppi
from goppi import Conflict, Limits, RunError, SetupError
from goppi.testing import Fault, Reply, call


def noting(request):
    return call("add_note", text=request.prompt) if request.turn == 1 else f"Noted {request.prompt}"


@pytest.mark.parametrize("limits", [None, Limits(usd=1)])
def test_maps_that_come_in_another_order_repeat_nothing(scripted, desk, limits):
    agent, model = scripted(noting, tools=desk)
    for batches in (["ab", "cd"], ["cd", "ab"], ["dc"]):
        with goppi.workflow("w") as flow:
            for batch in batches:
                assert [run.text for run in agent.map(list(batch), limits=limits)] == [f"Noted {x}" for x in batch]
    assert len(desk.done) == 4 and flow.cost == pytest.approx(model.bill)


def test_waiting_items_go_on_when_their_maps_change_places(scripted, desk):
    agent, model = scripted(lambda r: call("refund", amount=int(r.prompt)) if r.turn == 1 else "Paid", tools=desk)

    async def job(*batches):
        async with goppi.workflow("w"):
            return [run for runs in await asyncio.gather(*map(agent.amap, batches)) for run in runs]

    for run in asyncio.run(job(["1", "2"], ["3", "4"])):
        agent.approve("w", run.pending[0].id)
    assert [run.text for run in asyncio.run(job(["3", "4"], ["1", "2"]))] == ["Paid"] * 4 and len(desk.done) == 4
    assert (agent.get("w").status, agent.get("w").cost) == ("done", pytest.approx(model.bill))


def test_a_skipped_step_keeps_its_runs_to_itself(scripted):
    agent, _ = scripted(["Yes", "No", "Perhaps"])

    def job(votes):
        with goppi.workflow("w") as flow:
            return [flow.step("vote", lambda _: agent.run("Well?").text, n) for n in range(votes)]

    assert job(1) == ["Yes"] and job(3) == ["Yes", "No", "Perhaps"]


def test_a_step_that_was_cut_short_finds_its_runs_again(scripted, desk):
    agent, _ = scripted(noting, tools=desk)
    with pytest.raises(ZeroDivisionError), goppi.workflow("w") as flow:
        flow.step("note", lambda: agent.run("a") and 1 / 0)
    with goppi.workflow("w") as flow:
        assert flow.step("note", lambda: agent.run("a").text) == "Noted a"
    assert len(desk.done) == 1


def test_a_step_in_any_thread_is_in_its_workflow(scripted):
    agent, model = scripted(lambda r: r.prompt)
    with goppi.workflow("w") as flow, ThreadPoolExecutor() as pool:
        texts = pool.map(lambda x: flow.step("ask", lambda x: agent.run(x).text, x), "abc")
        assert list(texts) == ["a", "b", "c"]
    assert flow.cost == pytest.approx(model.bill) and model.bill


def test_a_workflow_inside_a_tool_skips_its_finished_runs(scripted, desk):
    inner, _ = scripted(noting, name="inner", tools=desk)

    @goppi.tool(idempotent=True)
    def onboard():
        with goppi.workflow("onboarding") as flow, ThreadPoolExecutor() as pool:
            pool.submit(flow.step, "first", lambda: inner.run("b").text).result()
            return inner.run("a").text

    agent, model = scripted([call("onboard"), call("onboard"), "Done"], tools=[onboard])
    agent.run("Go")
    assert results(model.requests[2])[0].startswith("Noted a") and len(desk.done) == 2


def test_a_fork_is_a_step_too(scripted):
    agent, _ = scripted(["First", "Second"])
    for _ in range(2):
        with goppi.workflow("w"):
            assert agent.fork(agent.run("Go").id, 0, "Again").text == "Second"


def test_a_set_is_the_same_argument_in_any_order():
    @dataclass
    class Batch:
        ids: set[int]

    sent = []
    assert list({0, 8}) != list({8, 0})  # As a set of strings differs from one process to the next.
    for ids in ({0, 8}, {8, 0}):
        with goppi.workflow("w") as flow:
            flow.step("send", lambda *_: sent.append(1), ids, [Batch(ids)])
    assert sent == [1]


@pytest.mark.parametrize("make", [lambda: iter("ab"), lambda: {"lines": io.StringIO("a\nb")}])
def test_an_argument_that_reading_would_use_up_is_refused(make):
    with goppi.workflow("w") as flow, pytest.raises(SetupError, match="used up"):
        flow.step("count", list, make())


@pytest.mark.parametrize("reason", ["cancelled", "seconds"])
def test_no_step_begins_after_a_cancel_or_the_deadline(scripted, reason):
    agent, sent = scripted([])[0], []
    limits = Limits(seconds=0.001 if reason == "seconds" else None)
    with goppi.workflow("w") as flow:
        flow.step("first", int)
    with pytest.raises(RunError) as raised, goppi.workflow("w", limits=limits) as flow:
        flow.step("first", int)
        if reason == "cancelled":
            agent.cancel("w")
        until(flow._group.node.halted)
        flow.step("send", sent.append, 1)
    assert (sent, raised.value.run.reason, flow.run.reason) == ([], reason, reason)


def test_a_branch_does_not_go_on_outside_a_workflow_that_has_failed(scripted):
    def script(request):
        if request.prompt == "bad":
            return Fault.status(400)
        return Reply("Slow", latency=0.1)

    agent, model = scripted(script)

    async def branch():
        await agent.arun((await agent.arun("a")).text)

    async def job():
        with pytest.raises(ZeroDivisionError):
            async with goppi.workflow("w") as flow:
                task = asyncio.create_task(branch())
                while not model.request_count:
                    await asyncio.sleep(0.001)
                raise ZeroDivisionError
        assert [(await agent.aget(child)).status for child in flow.run.children] == ["done"]
        with pytest.raises(Conflict, match="has ended"):
            await task

    asyncio.run(job())
    assert model.request_count == 1 and agent.get("w").cost == pytest.approx(model.bill)


def test_a_higher_limit_on_the_agent_counts_when_it_runs_again(scripted, desk):
    agent, _ = scripted([call("add_note", text="a"), "So far", "Done"], tools=desk, limits=Limits(turns=1))
    with pytest.raises(RunError, match="1 turns"), goppi.workflow("w"):
        agent.run("Go")
    with goppi.workflow("w"):
        assert agent.replace(limits=Limits(turns=5)).run("Go").text == "Done"


def test_an_id_from_another_workflow_is_refused(scripted):
    agent, _ = scripted(["January"])
    with goppi.workflow("january"):
        agent.map(["a"], run_id="items")
    with pytest.raises(Conflict, match="a part of january"), goppi.workflow("february"):
        agent.map(["a"], run_id="items")
    with pytest.raises(Conflict, match="a part of january"):
        agent.map(["b"], run_id="items")


def test_the_error_of_a_run_that_is_still_running_ends_it_as_failed():
    with pytest.raises(RunError), goppi.workflow("w") as flow:
        flow.step("first", int)
        _ = flow.run.text
    assert flow.run.status == "failed"


def test_an_answer_from_before_the_output_type_changed(scripted, desk):
    agent, _ = scripted(["Plain"], tools=desk)
    for each in (agent, agent.replace(output=int)):
        with goppi.workflow("w"):
            run = each.run("Go")
    with pytest.raises(SetupError, match="another output type"):
        _ = run.output
    assert run.text == "Plain"


def test_an_agent_in_memory_is_not_written_to_disk(scripted):
    agent, _ = scripted(["One", "Two"], store=":memory:")
    with goppi.workflow("w"):
        assert [each.run("Go").text for each in (agent, agent.replace(store=":memory:"))] == ["One", "Two"]
    with pytest.raises(SetupError, match="another store"), goppi.workflow("w") as flow:
        flow.step("first", int)
        agent.run("Go")


def test_a_step_is_named_by_text_and_may_take_bytes():
    for _ in range(2):
        with goppi.workflow("w") as flow:
            assert flow.step("size\ud800", len, b"\xff") == 1
            with pytest.raises(SetupError, match="its name"):
                flow.step(5, int)


def test_ctrl_c_says_how_to_go_on():
    with pytest.raises(KeyboardInterrupt, match="again with the id 'w'"), goppi.workflow("w") as flow:
        flow.step("first", int)
        raise KeyboardInterrupt
    assert flow.run.reason == "interrupted"
