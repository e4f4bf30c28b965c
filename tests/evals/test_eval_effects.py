import sys
from pathlib import Path

import pytest
from helpdesk import results

from goppi import Agent, Context, Hooks, SetupError, tool
from goppi.reports.audit import audit_rows
from goppi.store.locations import open_store
from goppi.testing import call
from goppi.toolsets import MCP, Memory

DONE = "expect: {status: done}"


def test_reads_run_and_effects_do_not_and_the_result_says_so(scripted, desk, try_case):
    script = [[call("get_ticket", ticket_id="T"), call("add_note", text="x"), call("refund", amount=1)], "OK"]
    agent, model = scripted(script, tools=[desk])
    result = try_case(agent, DONE)
    assert result.passed and desk.done == [("get_ticket", "T")]
    assert results(model.requests[1]) == ["T is open", "Done.", "Done."]
    assert [note.split(",")[0] for note in result.notes] == ["add_note was not run", "refund was not run"]


def test_stubs_are_used_in_order_and_the_last_one_is_repeated(scripted, desk, try_case):
    script = [*(call("get_ticket", ticket_id=id) for id in "AAAB"), call("refund", amount=5), "OK"]
    agent, model = scripted(script, tools=[desk])
    stubs = """
tools:
  - {tool: get_ticket, with: {ticket_id: A}, error: busy}
  - {tool: get_ticket, with: {ticket_id: A}, result: {상태: 완료}}
  - {tool: refund, result: 010}
"""
    assert try_case(agent, stubs + DONE).passed and desk.done == [("get_ticket", "B")]
    seen = [results(request)[0].split("\n")[0] for request in model.requests[1:]]
    assert seen == ["busy", '{"상태":"완료"}', '{"상태":"완료"}', "B is open", "010"]
    assert model.requests[1].results[0]["is_error"]


@pytest.mark.parametrize("tools", ["[]", "[{tool: refund, with: {amount: 1}, result: ok}]"])
def test_a_case_with_tools_allows_no_other_effect(scripted, desk, try_case, tools):
    result = try_case(scripted([call("refund", amount=2), "OK"], tools=[desk])[0], f"tools: {tools}\n{DONE}")
    assert result.problems == ['refund was called with {"amount":2}, for which the case has no result']
    assert not desk.done


def test_a_recorded_write_matches_other_prose_but_no_other_id_and_a_recorded_read_only_itself(scripted, try_case):
    @tool
    def mail(to: str, text: str) -> str:
        raise AssertionError

    @tool(effect="read")
    def find(query: str, limit: int = 1) -> str:
        return "real"

    script = [call("find", query="a b", limit=2), call("mail", to="kim", text="새로 쓴 글")]
    agent, model = scripted([*script, call("mail", to="lee", text="옛 글"), "OK"], tools=[mail, find])
    recorded = """
tools:
  - {tool: find, with: {query: a b}, result: old, recorded: true}
  - {tool: mail, with: {to: kim, text: 옛 글}, result: sent, recorded: true}
"""
    assert [problem[:33] for problem in try_case(agent, recorded + DONE).problems] == [
        'mail was called with {"to":"lee",'
    ]
    assert [results(request) for request in model.requests[1:3]] == [["real"], ["sent"]]


def test_an_effect_is_performed_only_when_named_and_approved(scripted, desk, try_case):
    agent, _ = scripted(lambda r: [call("add_note", text="x"), call("refund", amount=1)] if r.turn == 1 else "OK")
    agent = agent.replace(tools=[desk])
    result = try_case(agent, DONE, perform=["refund"])
    assert "refund needs approval" in result.problems[0] and "answer it under approvals" in result.notes[-1]
    assert not desk.done
    assert try_case(agent, f"approvals: [{{tool: refund, answer: approve}}]\n{DONE}", perform=["refund"]).passed
    assert desk.done == [("refund", 1)] and desk.keys[0]
    with pytest.raises(SetupError, match="no tool 'refnud'"):
        try_case(agent, DONE, perform=["refnud"])


def test_the_case_answers_approvals_and_leaves_nothing_for_a_person_to_approve(scripted, desk, try_case):
    clerk = Agent(name="clerk", tools=[desk])
    script = [call("clerk", task="Pay"), call("refund", amount=900), call("refund", amount=5)]
    agent, model = scripted(script, tools=[clerk.as_tool()])
    approvals = """
approvals:
  - {tool: refund, with: {amount: 900}, answer: deny, reason: 너무 큼}
  - {tool: refund, with: {amount: 5}, answer: wait}
"""
    assert try_case(agent, approvals + "expect: {status: waiting, calls: [{tool: refund, times: 2}]}").passed
    assert "너무 큼" in results(model.requests[2])[0]
    statuses = {run.agent: run.status for run in open_store().runs(children=True)}
    assert statuses == {"eval": "done", "agent": "stopped", "clerk": "stopped"}
    with pytest.raises(SetupError, match="eval"):  # Its tools would be real.
        agent.resume(next(open_store().runs(agent="agent", children=True)).id)


def test_subagents_at_any_depth_perform_nothing_and_are_measured(scripted, desk, try_case):
    inner = Agent(name="inner", tools=[desk])
    middle = Agent(name="middle", tools=[inner.as_tool(approval=True)])
    script = [call("middle", task="a"), call("inner", task="b"), call("refund", amount=1), "paid", "paid", "OK"]
    result = try_case(scripted(script, tools=[middle.as_tool()])[0], "expect: {order: [middle, inner, refund]}")
    assert result.passed and not desk.done
    assert (result.measures["turns"], result.measures["tool_calls"]) == (6, 3)


def test_memory_is_read_but_not_written(scripted, try_case):
    Path("memory").mkdir()
    Path("memory/old.md").write_text("a lesson", encoding="utf-8")
    create = call("memory", command="create", path="/memories/new.md", file_text="x")
    agent, model = scripted([call("memory", command="view", path="/memories/old.md"), create, "OK"])
    assert try_case(agent.replace(tools=[Memory("memory")]), DONE).passed
    assert "a lesson" in results(model.requests[1])[0] and not Path("memory/new.md").exists()


@pytest.mark.long
def test_a_toolset_that_connects_late_is_stubbed_too(scripted, try_case):
    command = [sys.executable, "-S", str(Path(__file__).parents[1] / "toolsets/servers/plain_mcp.py")]
    with MCP(command=command, only=["die", "about"], effects={"about": "read"}) as server:
        agent, model = scripted([call("about"), call("die"), "OK"], tools=[server])
        assert try_case(agent, "expect: {calls: [about, die]}").passed
    assert results(model.requests[1]) != ["Done."] == results(model.requests[2])


def test_a_server_that_the_api_calls_must_be_allowed(scripted, try_case):
    servers = [{"type": "url", "name": "crm", "url": "https://crm.invalid/mcp"}]
    with pytest.raises(SetupError, match="--perform crm"):
        try_case(scripted([], request={"mcp_servers": servers})[0], DONE)


def test_it_sends_what_production_sends_and_leaves_the_agent_as_it_was(scripted, desk, try_case):
    script = [call("add_note", text="x"), "OK"]
    agent, model = scripted(script * 2, system="Be kind.", tools=[desk, Memory("m"), Agent(name="b").as_tool()])
    assert try_case(agent, f"context: 오늘\n{DONE}").passed and not desk.done
    agent.run("Help", context="오늘")
    assert model.requests[0].body == model.requests[2].body and desk.done == [("add_note", "x")]


def test_hooks_and_deps_are_those_of_production(scripted, try_case):
    @tool(effect="read")
    def whose(ctx: Context) -> str:
        return ctx.deps

    @tool
    def save(text: str) -> str:
        raise AssertionError

    hooks = Hooks(
        before_tool=lambda ctx, call: {"text": "clean"} if call.name == "save" else None,
        after_tool=lambda ctx, call, result: result + "!",
    )
    agent, model = scripted([[call("whose"), call("save", text="dirty")], "OK"], tools=[whose, save], hooks=hooks)
    rest = f"owner: kim\ntools: [{{tool: save, with: {{text: clean}}, result: saved}}]\n{DONE}"
    assert try_case(agent.replace(deps=lambda owner: f"for {owner}"), rest).passed
    assert results(model.requests[1]) == ["for kim!", "saved!"]
    assert "ZeroDivisionError" in try_case(agent.replace(deps=lambda owner: 1 / 0), rest).problems[0]


def test_the_audit_tells_a_stub_from_an_effect(scripted, desk, try_case):
    agent, _ = scripted([[call("add_note", text="x"), call("refund", amount=1)], "OK"], tools=[desk])
    run = agent.get(try_case(agent, DONE, perform=["add_note"]).trials[0].run_id)
    assert [row.outcome for row in audit_rows(run)] == ["ok", "stubbed"]
