import pytest
from long_runs import SYSTEM, assert_billed, assert_written_once, blocks, filler, markers, page, reading, unmarked

from goppi import Agent, Tool
from goppi.testing import ScriptedModel, call
from goppi.testing.usage import PromptCache


@pytest.mark.parametrize("http", [False, True])
def test_each_token_is_written_once_and_read_ever_after(scripted, http):
    agent, model = scripted(reading(24), system=SYSTEM, tools=[page], http=http)
    run = agent.run("Read it all")
    assert_written_once(run)
    assert run.usage.cache_write == run.turns[-1].usage.prompt
    assert [turn.cache_miss for turn in run.turns] == [None] * 25
    assert_billed(model, run)


def test_context_is_written_once_at_the_opening_and_never_moved(scripted):
    agent, model = scripted(reading(3), system=SYSTEM, tools=[page])
    agent.run("Read", context="Now: 22:31")
    for request in model.requests:
        assert [block["text"] for block in request.messages[0]["content"]] == ["Now: 22:31", "Read"]
        assert str(request.body).count("22:31") == 1


def test_other_runs_read_the_stable_layer_whatever_their_context(scripted, caplog):
    agent, model = scripted(["ok"] * 5, system=SYSTEM, tools=[page])
    runs = [agent.run(f"Ticket {n}", context=f"Now: 22:3{n}") for n in range(5)]
    assert all(run.usage.cache_read > 5_000 and run.usage.cache_write < 10 for run in runs[1:])
    assert not caplog.records
    assert_billed(model, *runs)


def test_runs_with_one_long_context_share_it(scripted):
    agent, _ = scripted(["ok"] * 2, system=SYSTEM)
    first, second = (agent.run(f"Question {n}", context=filler(3_000, "manual")) for n in range(2))
    assert first.usage.cache_write > 8_000 and second.usage.cache_write < 10


def test_a_continued_conversation_reads_its_history_and_appends_its_own_context(scripted):
    agent, model = scripted([*reading(2), "more"], system=SYSTEM, tools=[page])
    first = agent.run("Read", context="Now: 22:31")
    second = agent.run("Again", context="Now: 22:32", after=first)
    assert second.usage.cache_read == first.turns[-1].usage.prompt
    texts = [block["text"] for block in blocks(model.requests[-1]) if block["type"] == "text"]
    assert texts == ["Now: 22:31", "Read", "done", "Now: 22:32", "Again"]


def test_the_order_of_a_tool_list_does_not_reach_the_request(desk):
    search = {"type": "web_search_20260209", "name": "web_search"}
    tools, model = [*desk, page, search, {"type": "web_fetch_20260209", "name": "web_fetch"}], ScriptedModel(["a", "b"])
    for listed in (tools, tools[::-1]):
        Agent(client=model, tools=listed).run("Hi")
    assert model.requests[0].body["tools"] == model.requests[1].body["tools"]


def test_large_tools_outlive_a_change_of_the_system_prompt(scripted):
    agent, _ = scripted(["a", "b"], system="One", tools=[Tool(page.function, description=filler(2_000))])
    agent.run("Hi")
    assert agent.replace(system="Another").run("Hi").usage.cache_read > 2_000


@pytest.mark.parametrize("collapses_runs", [False, True])
def test_a_wide_turn_stays_within_the_look_back(scripted, collapses_runs):
    wide = [[call("page", number=18 * turn + n, tokens=50) for n in range(18)] for turn in range(3)]
    agent, model = scripted([*wide, "done"], system=SYSTEM, tools=[Tool(page.function, description=filler(900))])
    model.cache = PromptCache(collapses_runs=collapses_runs)
    assert_written_once(agent.run("Read", context=filler(500)))
    assert {len(markers(request)) for request in model.requests} == {4}


@pytest.mark.parametrize("own", range(1, 5))
def test_a_users_markers_are_kept_and_never_make_a_fifth(scripted, own):
    system = [
        {"type": "text", "text": filler(600, f"p{n}"), "cache_control": {"type": "ephemeral"}} for n in range(own)
    ]
    agent, model = scripted(reading(2), system=system, tools=[page])
    agent.run("Read", context=filler(500))
    assert model.requests[-1].body["system"][:own] == system
    assert len(markers(model.requests[-1])) == min(4, own + 2)


def test_an_hour_for_the_system_prompt_is_not_an_hour_for_the_history(scripted):
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    agent, _ = scripted(reading(3), system=system, tools=[page])
    assert [turn.usage.cache_write_1h > 0 for turn in agent.run("Read").turns] == [True, False, False, False]


def test_caching_can_be_turned_off(scripted):
    agent, model = scripted(reading(2), system=SYSTEM, tools=[page], cache=False)
    run = agent.run("Read")
    assert all(request.body == unmarked(request.body) for request in model.requests)
    assert run.usage.input == run.usage.prompt
    assert_billed(model, run)
