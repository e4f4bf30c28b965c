import asyncio

import pytest
from helpdesk import outcomes, results

from goppi import Conflict, Context, NotFound, RunError, SetupError, ToolError, tool
from goppi.testing import call

REFUND = call("refund", amount=100)


def test_an_irreversible_call_waits_and_runs_once_approved(scripted, desk):
    agent, _ = scripted([REFUND, "Done"], tools=desk)
    run = agent.run("Go")
    assert (run.status, [(c.name, c.input) for c in run.pending]) == ("waiting", [("refund", {"amount": 100})])
    with pytest.raises(RunError, match="refund"):
        _ = run.text
    assert agent.resume(run.id).status == "waiting" and desk.done == []

    agent.replace().approve(run.id, run.pending[0].id, "checked the statement", by="ops")
    run = agent.resume(run.id)
    (decision,) = run.turns[0].calls[0].decisions
    assert (decision.verdict, decision.by, decision.reason) == ("approved", "ops", "checked the statement")
    assert run.started_at <= decision.at
    assert agent.resume(run.id) == run and desk.done == [("refund", 100)]


def test_a_decision_counts_once(scripted, desk):
    agent, _ = scripted([REFUND], tools=desk)
    run = agent.run("Go")
    agent.deny(run.id, run.pending[0].id, by="ops")
    with pytest.raises(Conflict, match="already denied by ops"):
        agent.approve(run.id, run.pending[0].id)
    with pytest.raises(NotFound):
        agent.approve(run.id, "toolu_other")


def test_the_reason_for_a_denial_reaches_the_model(scripted, desk):
    agent, model = scripted([REFUND, "Sorry"], tools=desk)
    run = agent.run("Go")
    agent.deny(run.id, run.pending[0].id, "금액이 틀림")
    assert outcomes(agent.resume(run.id)) == ["denied"] and desk.done == []
    assert "금액이 틀림" in results(model.requests[1])[0]


def test_all_approvals_of_a_reply_show_at_once_and_order_holds(scripted, desk):
    agent, _ = scripted([[REFUND, call("add_note", text="x"), call("refund", amount=5)], "Done"], tools=desk)
    run = agent.run("Go")
    first, second = run.pending
    agent.approve(run.id, second.id)
    assert [c.id for c in agent.resume(run.id).pending] == [first.id] and desk.done == []
    agent.approve(run.id, first.id)
    agent.resume(run.id)
    assert desk.done == [("refund", 100), ("add_note", "x"), ("refund", 5)]


def test_a_repeat_needs_a_new_approval_that_says_so(scripted, desk):
    agent, _ = scripted([REFUND | {"id": "toolu_a"}, REFUND | {"id": "toolu_b"}], tools=desk)
    run = agent.run("Go")
    assert not run.pending[0].repeat
    agent.approve(run.id, "toolu_a")
    assert [(c.id, c.repeat) for c in agent.resume(run.id).pending] == [("toolu_b", True)]
    assert len(desk.done) == 1


def test_a_predicate_decides_by_the_arguments_and_fails_closed(scripted):
    @tool(approval=lambda amount: 100 / amount < 1)
    def credit(amount: int):
        return "ok"

    for amount, status in [(5, "done"), (500, "waiting"), (0, "waiting")]:
        agent, _ = scripted(lambda r, n=amount: "Done" if r.results else call("credit", amount=n), tools=[credit])
        assert agent.run("Go").status == status


def test_a_read_that_needs_approval_does_not_start_early(scripted):
    seen = []
    agent, _ = scripted(
        [call("peek"), "Done"], tools=[tool(lambda: seen.append(1), name="peek", effect="read", approval=True)]
    )
    run = agent.run("Go")
    assert seen == []
    agent.approve(run.id, run.pending[0].id)
    assert agent.resume(run.id).text == "Done" and seen == [1]


def hanging(began, **options):
    @tool(timeout=0.05, **options)
    async def pay(ctx: Context):
        began.append(ctx.idempotency_key)
        await asyncio.Event().wait()

    return pay


def test_an_irreversible_call_with_no_outcome_waits_to_be_settled(scripted):
    agent, model = scripted([call("pay"), "Done"], tools=[hanging(began := [], effect="irreversible", approval=False)])
    run = agent.run("Go")
    (pending,) = agent.resume(run.id).pending
    assert pending.needs == "settlement"
    with pytest.raises(Conflict, match="settle it"):
        agent.approve(run.id, pending.id)
    agent.settle(run.id, pending.id, result={"영수증": 7})
    agent.resume(run.id)
    assert results(model.requests[1]) == ['{"영수증":7}'] and len(began) == 1


def test_reconcile_closes_an_unknown_outcome(scripted):
    pay = hanging([], effect="irreversible", approval=False, reconcile=lambda ctx: "it went through")
    agent, model = scripted([call("pay"), "Done"], tools=[pay])
    assert outcomes(agent.run("Go")) == ["ok"]
    assert results(model.requests[1]) == ["it went through"]


def test_not_yet_happened_proves_nothing_right_after_a_timeout(scripted):
    def not_there():
        raise ToolError("no such payment")

    agent, _ = scripted([call("pay")], tools=[hanging([], effect="irreversible", approval=False, reconcile=not_there)])
    assert agent.run("Go").pending[0].needs == "settlement"


def test_repeating_a_write_whose_outcome_is_unknown_needs_approval(scripted):
    agent, model = scripted([call("pay"), call("pay")], tools=[hanging(began := [])])
    run = agent.run("Go")
    assert "outcome is unknown" in results(model.requests[1])[0]
    assert (run.pending[0].repeat, len(began)) == (True, 1)


def test_an_idempotent_repeat_has_the_same_key(scripted):
    agent, _ = scripted([call("pay"), call("pay"), "Done"], tools=[hanging(began := [], idempotent=True)])
    agent.run("Go")
    assert len(began) == 2 and began[0] == began[1]


def test_a_pending_tool_that_has_gone_or_changed_runs_nothing(scripted, desk):
    agent, _ = scripted([[REFUND, call("add_note", text="x")], "Done"], tools=desk)
    run = agent.run("Go")
    agent.approve(run.id, run.pending[0].id)

    def refund(amount: int, currency: str): ...

    with pytest.raises(SetupError, match="refund, which is gone"):
        agent.replace(tools=[desk.add_note]).resume(run.id)
    with pytest.raises(SetupError, match="another schema"):
        agent.replace(tools=[desk.add_note, refund]).resume(run.id)
    assert desk.done == []
    assert agent.resume(run.id).text == "Done"


def test_a_resumed_run_keeps_its_prompt_and_tools(scripted, desk):
    agent, model = scripted([REFUND, "Done", "Again"], tools=desk, system="Version one")
    run = agent.run("Go")
    deployed = agent.replace(system="Version two", tools=[*desk, tool(lambda: 1, name="new")])
    deployed.approve(run.id, run.pending[0].id)
    deployed.resume(run.id)
    deployed.run("More", after=run)
    first, resumed, continued = [request.body for request in model.requests]
    assert (resumed["system"], resumed["tools"]) == (first["system"], first["tools"])
    assert "'thinking'" in str(resumed["messages"])
    assert continued["system"][0]["text"] == "Version two" and "'thinking'" not in str(continued["messages"])
