import time

import pytest

from goppi import Limits, OutcomeUnknown, SetupError, tool
from goppi.testing import call


def test_no_decision_leaves_a_journal_that_cannot_be_read(scripted):
    @tool(effect="irreversible")
    def wire():
        raise OutcomeUnknown("The line went dead.")

    agent, _ = scripted([call("wire"), "Done"], tools=[wire])
    run = agent.run("Pay")
    with pytest.raises(SetupError, match="reason= takes text"):
        agent.approve(run.id, run.pending[0].id, reason={"ticket": 7})
    agent.approve(run.id, run.pending[0].id)
    agent.settle(run.id, agent.resume(run.id).pending[0].id, "Bounced", is_error=1)
    assert agent.resume(run.id).turns[0].calls[0].outcome == "error"


def test_the_time_until_a_cancel_of_a_run_that_nobody_holds_does_not_count(scripted, monkeypatch):
    agent, _ = scripted(["Done"], limits=Limits(seconds=600))
    run, now = agent.submit("Go"), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3600)
    agent.cancel(run.id)
    assert agent.get(run.id).reason == "cancelled" and agent.resume(run.id).text == "Done"
