"""One fault at a time, each at the moment when it does the most harm."""

import asyncio
import signal

import pytest
from fleet import eventually
from fleet_agents import DESK, THRIFTY, facts, plan
from temporalio.client import Client

from goppi import Agent

pytestmark = pytest.mark.long


@pytest.fixture
def fleet(deploy):
    with deploy() as fleet:
        fleet.serving = fleet.service(DESK, THRIFTY)
        yield fleet


def outcomes(run):
    return [call["outcome"] for turn in run["turns"] for call in turn["calls"]]


def test_sigterm_lets_a_write_finish_and_hands_over_at_the_next_step(fleet):
    first = fleet.worker(DESK, "--drain-seconds", 60)
    run_id = fleet.start("desk", plan(("clerk", [("note", "slow"), ("note", "later")])))
    eventually(lambda: facts(fleet, "note", "slow"))
    second = fleet.worker(DESK)
    first.terminate()
    first.until_it_says("Handing runs over")
    (fleet.folder / "slow").touch()

    assert first.wait() == 0 and first.said.endswith("within 60 s.\n")  # The handover itself has nothing to report.
    child = fleet.get(fleet.at_rest(run_id)["children"][0])
    assert (child["status"], outcomes(child), child["broken_attempts"]) == ("done", ["ok", "ok"], [])
    assert [(fact.key, fact.pid) for fact in facts(fleet, "note")] == [("slow", first.pid), ("later", second.pid)]


def test_a_write_that_outlasts_the_drain_is_not_repeated(fleet):
    first = fleet.worker(DESK, "--drain-seconds", 0.1)
    run_id = fleet.start("desk", plan(("note", "slow")))
    eventually(lambda: facts(fleet, "note"))
    first.terminate()
    assert first.wait() == 0
    fleet.worker(DESK)
    assert outcomes(fleet.at_rest(run_id)) == ["unknown"] and len(facts(fleet, "note")) == 1


def test_a_payment_that_was_cut_off_is_settled_from_any_machine(fleet):
    first, agent = fleet.worker(DESK, "--drain-seconds", 0.1), Agent(store=fleet.store)
    run_id = fleet.start("desk", plan(("clerk", [("pay", "slow")])))
    agent.approve(run_id, fleet.at_rest(run_id)["pending"][0]["id"])
    eventually(lambda: facts(fleet, "pay"))
    first.terminate()
    assert first.wait() == 0
    fleet.worker(DESK)
    agent.settle(run_id, fleet.at_rest(run_id)["pending"][0]["id"], "paid")
    assert fleet.at_rest(run_id)["status"] == "done" and len(facts(fleet, "pay")) == 1


def test_a_thawed_worker_neither_goes_on_nor_takes_the_run_back(fleet):
    frozen = fleet.worker(DESK)
    run_id = fleet.start("desk", plan(("clerk", [("note", "slow before"), ("note", "slow after")])))
    eventually(lambda: facts(fleet, "note"))
    frozen.send_signal(signal.SIGSTOP)
    rightful = fleet.worker(DESK)
    eventually(lambda: facts(fleet, "note", "slow after"))
    (fleet.folder / "slow before").touch()
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    assert frozen.wait() == 0

    (fleet.folder / "slow after").touch()
    child = fleet.get(fleet.at_rest(run_id)["children"][0])
    assert (child["status"], outcomes(child)) == ("done", ["unknown", "ok"])
    assert [fact.pid for fact in facts(fleet, "note")] == [frozen.pid, rightful.pid]


def test_a_run_that_no_worker_can_advance_fails_visibly_and_can_be_resumed(fleet, temporal):
    worker = fleet.worker(DESK)
    paying = fleet.start("desk", plan(("pay", "once")))
    (pending,) = fleet.at_rest(paying)["pending"]
    worker.terminate()
    worker.wait()

    worker = fleet.worker(DESK, THRIFTY, WITHOUT_PAY="1", DEPS_PROBLEM="canary-password")
    fleet.decide(paying, pending, "approve")
    without_tool, without_deps = fleet.at_rest(paying), fleet.at_rest(fleet.start("thrifty", plan()))
    assert without_tool["status"] == "failed" and "pay, which is gone" in without_tool["detail"]
    assert without_deps["status"] == "failed" and "RuntimeError" in without_deps["detail"]
    assert "canary-password" in worker.said and b"canary" not in temporal.stored_bytes()
    worker.terminate()
    worker.wait()

    fleet.worker(DESK)
    fleet.request("POST", f"/v1/runs/{paying}/resume")
    assert fleet.at_rest(paying)["status"] == "done" and len(facts(fleet, "pay")) == 1


def test_runs_outlast_temporal_and_a_missing_worker_is_named(fleet, temporal):
    fleet.worker(DESK)
    under_way = fleet.start("desk", plan(("note", "slow")))
    eventually(lambda: facts(fleet, "note"))
    temporal.stop()
    try:
        accepted, unserved = fleet.start("desk", plan("Late.")), fleet.start("thrifty", plan())
        fleet.serving.until_it_says("Temporal takes no runs")
        (fleet.folder / "slow").touch()
        assert outcomes(fleet.at_rest(under_way)) == ["ok"]
    finally:
        temporal.start()
    assert fleet.at_rest(accepted)["text"] == "Late."
    fleet.serving.until_it_says("No worker serves the agent thrifty")
    assert fleet.get(unserved)["status"] == "running"


def test_two_stores_in_one_namespace_keep_their_runs_apart(fleet, deploy, temporal):
    async def statuses(run_id):
        client = await Client.connect(temporal.address)
        return [workflow.status.name async for workflow in client.list_workflows() if workflow.id.endswith(run_id)]

    same = {"Idempotency-Key": "and so the same id"}
    with deploy() as other:
        other.launch("worker", DESK)
        other.service(DESK)
        run_id = fleet.start("desk", plan("Ours."), **same)
        assert other.start("desk", plan("Theirs."), **same) == run_id
        assert other.at_rest(run_id)["text"] == "Theirs."
        eventually(lambda: {"COMPLETED", "RUNNING"} <= set(asyncio.run(statuses(run_id))))
    assert Agent(store=fleet.store).get(run_id).turns == []


def test_the_daily_cap_counts_what_another_worker_has_spent(fleet):
    costly = plan(("note", "words " * 10_000))
    first = fleet.worker(DESK)
    spent = fleet.at_rest(fleet.start("desk", costly))["cost"]
    first.terminate()
    first.wait()
    fleet.worker(DESK, "--daily-usd", spent)
    run = fleet.at_rest(fleet.start("desk", plan("Hello.")))
    assert (run["status"], run["reason"], run["cost"]) == ("stopped", "daily_usd", 0)
