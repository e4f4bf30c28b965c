import pytest

from goppi import OutcomeUnknown, tool
from goppi.reports.audit import audit_rows
from goppi.testing import call


def outcome_in_audit(agent, run_id="r"):
    (row,) = audit_rows(agent.get(run_id))
    return row.outcome


def test_the_audit_ties_a_subagents_calls_to_the_call_that_started_it(shell, scripted, desk):
    clerk, _ = scripted([call("refund", amount=5), "Refunded."], name="clerk", tools=desk)
    boss, _ = scripted([call("clerk", task="Refund it"), "Done."], name="boss", tools=[clerk.as_tool()])
    run = boss.run("Handle it")

    def rows():
        found = shell("audit", run.id, "--json").json
        assert found == shell("audit", "--json").json
        return [(r["agent"], r["tool"], r["decided_by"], r["outcome"], r["parent"], r["child"]) for r in found]

    (child,) = run.children
    assert rows() == [
        ("boss", "clerk", None, "waiting", None, child),
        ("clerk", "refund", None, "waiting", run.id, None),
    ]
    boss.approve(run.id, run.pending[0].id, by="ops")
    boss.resume(run.id)
    assert rows() == [("boss", "clerk", None, "ok", None, child), ("clerk", "refund", "ops", "ok", run.id, None)]


def test_the_outcome_follows_an_approved_call_to_its_end(scripted):
    seen = []

    @tool(effect="irreversible")
    def pay() -> str:
        """Pay."""
        seen.append(outcome_in_audit(agent))
        return "paid"

    agent, _ = scripted([call("pay"), "Done."], tools=[pay])
    run = agent.run("Go", run_id="r")
    seen.append(outcome_in_audit(agent))
    agent.approve("r", run.pending[0].id)
    seen.append(outcome_in_audit(agent))
    agent.resume("r")
    assert [*seen, outcome_in_audit(agent)] == ["waiting", "not run", "running", "ok"]


@pytest.mark.parametrize(("is_error", "outcome"), [(False, "ok"), (True, "error")])
def test_a_settlement_shows_before_the_run_is_resumed(scripted, is_error, outcome):
    @tool(effect="irreversible", approval=False)
    def pay() -> str:
        """Pay."""
        raise OutcomeUnknown("The bank did not reply.")

    agent, _ = scripted([call("pay")], tools=[pay])
    run = agent.run("Go", run_id="r")
    assert outcome_in_audit(agent) == "unknown"
    agent.settle("r", run.pending[0].id, "Checked with the bank.", is_error=is_error)
    assert outcome_in_audit(agent) == outcome
