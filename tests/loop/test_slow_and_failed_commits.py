"""What a run must do before it waits for a commit, and what must survive a commit that fails."""

import asyncio

import pytest
from helpdesk import until

from goppi import RunError, StoreError, ToolError, tool
from goppi.agent import config_of
from goppi.runtime.writer import Writer
from goppi.testing import Fault, Reply, ScriptedModel, call


def fail_one_commit(monkeypatch, marker):
    write = Writer.write

    async def failing(writer, append):
        if any(marker in entry for entry in append.entries):
            monkeypatch.setattr(Writer, "write", write)
            raise StoreError("The disk is full.")
        return await write(writer, append)

    monkeypatch.setattr(Writer, "write", failing)


def test_a_read_of_a_refused_reply_does_not_start_while_the_reply_is_stored(scripted, desk, monkeypatch):
    write = Writer.write

    async def slow(writer, append):
        await asyncio.sleep(0.02)
        return await write(writer, append)

    monkeypatch.setattr(Writer, "write", slow)
    agent, _ = scripted([Reply(call("get_ticket", ticket_id="T-1"), "No", stop_reason="refusal")], tools=desk)
    with pytest.raises(RunError):
        agent.run("Go")
    assert desk.done == []


def test_reconcile_is_believed_after_the_commit_of_a_result_has_failed(scripted, monkeypatch):
    def nothing_happened(amount: int):
        raise ToolError("Nothing was paid.")

    @tool(effect="irreversible", approval=False, reconcile=nothing_happened)
    def pay(amount: int) -> str:
        """Pay."""
        raise ToolError("The card was declined.")

    agent, _ = scripted([call("pay", amount=1), "Done"], tools=[pay])
    fail_one_commit(monkeypatch, b'"answered"')
    with pytest.raises(StoreError):
        agent.run("Go", run_id="run")
    until(lambda: config_of(agent).writer().store.inbox("run"))
    run = agent.resume("run")
    assert run.status == "done" and run.turns[0].calls[0].text == "Nothing was paid."


def test_an_extra_that_was_refused_stays_out_after_the_commit_of_the_reply_has_failed(scripted, monkeypatch):
    def refuses(request):
        return Fault.status(400, "diagnostics: not available") if "diagnostics" in request.body else None

    agent, model = scripted(ScriptedModel(["Lost", "Done"], refuses=refuses))
    fail_one_commit(monkeypatch, b'"replied"')
    with pytest.raises(StoreError):
        agent.run("Go", run_id="run")
    assert agent.resume("run").text == "Done"
    assert len(model.unforeseen) == 1
