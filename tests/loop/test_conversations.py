import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpdesk import outcomes, results, until

from goppi import Agent, Conflict, Context, Limits, RunError, SetupError, tool
from goppi.core.values import describe
from goppi.testing import Fault, call


def test_after_continues_the_conversation_with_fresh_limits(scripted):
    agent, model = scripted(["One", "Two", "Three"], limits=Limits(turns=1))
    run = agent.run("c", after=agent.run("b", after=agent.run("a").id))
    texts = [describe(message["content"]).removeprefix("[thinking]\n") for message in model.requests[2].messages]
    assert texts == ["a", "One", "b", "Two", "c"]
    assert (len(run.turns), run.text) == (1, "Three") and run.cost < model.bill


def test_a_waiting_run_must_end_before_it_is_continued(scripted, desk):
    agent, model = scripted([call("refund", amount=1), "All right"], tools=desk)
    run = agent.run("Go")
    with pytest.raises(Conflict, match="has not ended"):
        agent.run("Never mind", after=run)
    agent.cancel(run.id, by="ops")
    assert (agent.get(run.id).status, agent.get(run.id).reason) == ("stopped", "cancelled")
    agent.run("Never mind", after=run)
    assert results(model.requests[1])[0].startswith("Not run") and desk.done == []


def test_a_run_id_is_never_started_twice(scripted):
    agent, _ = scripted([Fault.status(400), "Done"])
    with pytest.raises(RunError):
        agent.run("Go", run_id="주문-1")
    assert agent.run("Go", run_id="주문-1") == agent.run("Go", run_id="주문-1")
    with pytest.raises(Conflict, match="another prompt"):
        agent.run("Stop", run_id="주문-1")
    with pytest.raises(Conflict, match="belongs to"):
        agent.replace(name="other").run("Go", run_id="주문-1")


def test_a_finished_run_can_be_asked_for_by_many_at_once(scripted):
    agent, _ = scripted(["Done"])
    agent.run("Go", run_id="r")

    async def ask():
        return await asyncio.gather(*(agent.arun("Go", run_id="r") for _ in range(8)))

    assert {run.text for run in asyncio.run(ask())} == {"Done"}


def test_deps_are_never_stored_and_are_needed_to_resume(scripted, tmp_path):
    @tool(approval=True)
    def use(ctx: Context):
        return len(ctx.deps)

    agent, model = scripted([call("use"), "Done"], tools=[use])
    run = agent.run("Go", deps="db-password")
    agent.approve(run.id, run.pending[0].id)
    with pytest.raises(SetupError, match="pass deps="):
        agent.resume(run.id)
    agent.resume(run.id, deps="db-password")
    assert results(model.requests[1]) == ["11"]
    assert not any(b"db-password" in file.read_bytes() for file in tmp_path.glob(".goppi/runs.db*") if file.is_file())


def test_the_deps_factory_is_given_the_stored_owner(scripted):
    @tool(approval=True)
    def who(ctx: Context):
        return ctx.deps

    agent, model = scripted([call("who"), "Done"], tools=[who], deps=lambda owner: f"db of {owner}")
    run = agent.run("Go", owner="tenant-7")
    agent.approve(run.id, run.pending[0].id)
    agent.resume(run.id)
    assert results(model.requests[1]) == ["db of tenant-7"]


@pytest.mark.parametrize("effect, outcome", [("read", "ok"), ("write", "unknown")])
def test_cancel_cuts_a_tool_short_and_only_a_read_runs_again(scripted, effect, outcome):
    began, release = [], threading.Event()

    @tool(effect=effect)
    def work():
        began.append(1)
        release.wait(30)

    agent, _ = scripted([call("work"), "Done"], tools=[work])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run, "Go", run_id="r")
        until(lambda: began)
        assert Agent().get("r").status == "running"
        with pytest.raises(Conflict, match="being advanced"):
            agent.resume("r")
        Agent().cancel("r", by="ops")
        assert "cancelled by ops" in str(running.exception())
    release.set()
    assert outcomes(agent.resume("r")) == [outcome]
    assert len(began) == (2 if effect == "read" else 1)


def test_cancelling_a_finished_run_changes_nothing(scripted):
    agent, _ = scripted(["Done"])
    run = agent.run("Go")
    agent.cancel(run.id)
    assert agent.get(run.id) == run


def test_a_fork_keeps_the_first_turns_and_leaves_its_source_alone(scripted, desk):
    agent, model = scripted([call("add_note", text="a"), call("add_note", text="b"), "Old", "New"], tools=desk)
    source = agent.run("Go")
    fork = agent.fork(source.id, 1)
    assert model.requests[3].messages == model.requests[1].messages
    assert (fork.text, len(desk.done), agent.get(source.id)) == ("New", 2, source)
    with pytest.raises(SetupError, match="0 to 3"):
        agent.fork(source.id, 4)


def test_a_fork_never_repeats_an_effect_unasked(scripted, desk):
    agent, _ = scripted(lambda r: "Done" if r.results else call("add_note", text="a"), tools=desk)
    fork = agent.fork(agent.run("Go").id, 0)
    second_fork = agent.fork(fork.id, 0, "Try again")
    assert [call.repeat for run in (fork, second_fork) for call in run.pending] == [True, True]
    assert len(desk.done) == 1
