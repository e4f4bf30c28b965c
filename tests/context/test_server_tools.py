"""Server tools change what the API's counts mean, and who reads a result."""

import pytest
from helpdesk import results
from long_runs import HAIKU, SYSTEM, assert_billed, filler, page, reading

from goppi import Tool, tool
from goppi.testing import Reply, call

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CODE = {"type": "code_execution_20260120", "name": "code_execution"}
NO_USAGE = dict.fromkeys(["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"], 0)


def server_call(number, name="web_search"):
    return {"type": "server_tool_use", "id": f"srvtoolu_{number}", "name": name, "input": {}}


def server_result(number, content, kind="web_search"):
    return {"type": f"{kind}_tool_result", "tool_use_id": f"srvtoolu_{number}", "content": content}


def searches(count, tokens):
    found = [{"type": "web_search_result", "encrypted_content": filler(tokens)}]
    return [block for n in range(count) for block in (server_call(n), server_result(n, found), "Found.")]


def from_code(name, **arguments):
    return call(name, **arguments) | {"caller": {"type": CODE["type"], "tool_id": "srvtoolu_0"}}


@pytest.mark.parametrize("cache", [True, False])
def test_the_stand_in_adds_up_the_passes_as_the_api_does(scripted, cache):
    agent, model = scripted([searches(2, 1_000)], system=SYSTEM, tools=[SEARCH], cache=cache)
    run = agent.run("Research")
    assert 18_000 < run.usage.prompt < 18_500 and run.usage.output < 100
    assert 7_000 < run.usage.cache_write < 7_300 if cache else run.usage.input == run.usage.prompt
    assert_billed(model, run)


def test_a_turn_of_many_searches_does_not_end_a_run_that_the_default_cap_can_pay_for(scripted):
    script = [Reply(*searches(10, 7_000), stop_reason="pause_turn"), "done"]
    agent, model = scripted(script, system=SYSTEM, tools=[SEARCH])
    run = agent.run("Research")
    assert run.text.endswith("done") and run.turns[0].usage.prompt > 400_000 and run.cost < 0.5
    assert_billed(model, run)


def test_added_up_passes_do_not_bring_a_compaction_on(scripted):
    script = [*reading(7, 6_000)[:-1], [*searches(2, 100), call("page", number=99)], "done"]
    run = scripted(script, model=HAIKU, tools=[page, SEARCH])[0].run("Research")
    assert run.turns[-2].usage.prompt > 100_000 and not run.compactions


def test_added_up_passes_in_the_first_turn_do_not_keep_a_compaction_off(scripted):
    script = [[*searches(8, 3_000), call("page", number=99)], *reading(14, 6_000)]
    agent, model = scripted(script, model=HAIKU, tools=[page, SEARCH])
    run = agent.run("Research")
    assert run.turns[0].usage.prompt > 100_000 and len(run.compactions) == 1
    assert 80_000 < max(turn.usage.prompt for turn in run.turns[1:]) < 100_000
    assert_billed(model, run)


def test_code_on_the_server_gets_results_unaltered_and_its_calls_are_free(scripted):
    rows = Tool(lambda: filler(20_000), name="rows", description="Rows.", effect="read")
    rows.extra = {"allowed_callers": [CODE["type"]]}
    script = [
        Reply(server_call(0, "code_execution"), from_code("rows"), container="container_1"),
        Reply(from_code("rows"), usage=NO_USAGE | {"cache_creation": {}}),
        [server_result(0, {}, "code_execution"), "done"],
    ]
    agent, model = scripted(script, system=SYSTEM, tools=[rows, CODE])
    run = agent.run("Add them up")
    assert [results(request) == [filler(20_000)] for request in model.requests[1:]] == [True, True]
    assert not any(definition.get("strict") for definition in model.requests[0].body["tools"])
    assert run.turns[1].cost == 0 and not run.cost_is_estimate and not any(turn.cache_miss for turn in run.turns)
    assert_billed(model, run)


def test_a_request_that_set_off_a_server_call_is_not_sent_again_as_a_renewal(scripted, clock):
    @tool(timeout=None)
    def build(number: int) -> str:
        """Run a build."""
        clock.sleep(6 * 60)
        return "passed"

    script = [[server_call(0), call("build", number=0)], [server_result(0, []), call("build", number=1)], "done"]
    agent, model = scripted(script, system=SYSTEM, tools=[build, SEARCH | {"max_uses": 1}])
    agent.run("Build")
    assert [len(request.messages) for request in model.requests if request.is_renewal] == [1]


def test_a_conversation_goes_on_after_a_tool_that_the_servers_search_found_is_removed(scripted):
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    found = {
        "type": "tool_search_tool_search_result",
        "tool_references": [{"type": "tool_reference", "tool_name": "a"}],
    }
    deferred = Tool(page.function, name="a", extra={"defer_loading": True})
    script = [[server_call(0, search["name"]), server_result(0, found, "tool_search"), "Found."], "ok"]
    agent, _ = scripted(script, tools=[search, page, deferred])
    assert agent.replace(tools=[search, page]).run("And?", after=agent.run("Go")).text == "ok"
