import sys
from pathlib import Path

import pytest
from helpdesk import outcomes, results
from long_runs import SYSTEM, assert_billed, assert_written_once, filler, page, reading

from goppi import Agent, SetupError, Tool
from goppi.testing import call
from goppi.tools import toolbox
from goppi.toolsets import MCP

WANTED = {
    "zz_refund": "고객에게 결제 금액을 환불합니다.",
    "zz_shipping": "주문의 배송 상태를 조회합니다.",
    "zz_mail": "담당자에게 이메일을 보냅니다.",
    "zz_invoice": "Download the invoices of a customer.",
}
OWN = {"read_stored_result", "search_tools"}


def make(name, description, **options):
    return Tool(lambda: f"{name} ran", name=name, description=description, effect="read", **options)


def catalogue(count=40):
    others = [make(f"report_{n:03}", f"보고서 {n}번을 만듭니다. {filler(100, 'detail')}") for n in range(count - 4)]
    return [*others, *(make(name, text) for name, text in WANTED.items())]


def loaded(request):
    return {tool["name"] for tool in request.body["tools"] if not tool.get("defer_loading")}


def found(request):
    return [block["tool_name"] for block in request.results[0]["content"]]


def search(query):
    return call("search_tools", query=query)


@pytest.mark.parametrize(("count", "deferred"), [(20, 0), (21, 1), (100, 80)])
def test_tools_past_the_twentieth_are_deferred(scripted, count, deferred):
    agent, model = scripted(["ok"], tools=catalogue(count))
    agent.run("Hi")
    (request,) = model.requests
    assert sum("defer_loading" in tool for tool in request.body["tools"]) == deferred
    assert len(loaded(request) - OWN) == 20 and ("search_tools" in loaded(request)) == bool(deferred)
    assert len(agent.tools) == count


def test_from_over_a_hundred_tools_only_the_chosen_few_are_loaded(scripted):
    agent, model = scripted(["ok", "ok"], tools=catalogue(101))
    agent.run("Hi")
    agent.replace(tools=[page, catalogue(150)], pin=["zz_mail"]).run("Hi")
    assert [loaded(request) - OWN for request in model.requests] == [set(), {"page", "zz_mail"}]


def test_more_deferred_tools_than_the_api_takes_are_refused(monkeypatch):
    monkeypatch.setattr(toolbox, "MAX_DEFERRED", 10)
    with pytest.raises(SetupError, match="20 tools would be deferred"):
        Agent(tools=catalogue())


def test_pinned_tools_and_those_listed_singly_stay_loaded(scripted):
    agent, model = scripted(["ok"], tools=[catalogue(), make("zzz_single", "One.")], pin=["zz_mail"])
    agent.run("Hi")
    assert {"zz_mail", "zzz_single"} < loaded(model.requests[0]) and len(loaded(model.requests[0]) - OWN) == 20


@pytest.mark.parametrize(
    ("pin", "said"),
    [(["zz_mail", "zz_male"], "'zz_male' is not"), ("zz_mail", "a list"), (None, "a list"), ([page], "is not")],
)
def test_a_bad_pin_is_named(pin, said):
    with pytest.raises(SetupError, match=said):
        Agent(tools=catalogue(), pin=pin)


def test_finding_and_calling_tools_never_changes_the_cached_prefix(scripted):
    script = [search("환불"), call("zz_refund"), search("invoice"), call("zz_invoice"), "done"]
    agent, model = scripted(script, system=SYSTEM, tools=catalogue(300))
    run = agent.run("Go")
    assert all(request.body["tools"] == model.requests[0].body["tools"] for request in model.requests)
    assert results(model.requests[2]) == ["zz_refund ran"] and run.turns[-1].usage.prompt < 10_000
    assert_written_once(run)
    assert_billed(model, run)


def test_korean_queries_with_particles_find_korean_descriptions(scripted):
    queries = {
        "환불을 해 주세요": "zz_refund",
        "결제가 잘못돼서 환불이 필요해요": "zz_refund",
        "배송은 어디까지 왔나요": "zz_shipping",
        "배송상태를": "zz_shipping",
        "메일로 보내줘": "zz_mail",
        "downloading an invoice": "zz_invoice",
        "zz_mail": "zz_mail",
        'invoice" OR (NEAR *': "zz_invoice",
    }
    agent, model = scripted([*map(search, queries), "done"], tools=catalogue())
    agent.run("Go")
    assert [found(request)[0] for request in model.requests[1:]] == list(queries.values())


@pytest.mark.parametrize("query", ["", "xylophone", "\x00"])
def test_no_match_is_said_in_words(scripted, query):
    agent, model = scripted([search(query), "done"], tools=catalogue())
    agent.run("Go")
    assert results(model.requests[1])[0].startswith("No tool matches")


def test_the_same_search_twice_is_still_a_valid_request(scripted):
    agent, model = scripted([search("환불"), search("환불"), "done"], tools=catalogue())
    agent.run("Go")
    assert found(model.requests[1]) == found(model.requests[2])


def test_a_users_reference_to_no_tool_is_an_error_result(scripted):
    finder = Tool(lambda: [{"type": "tool_reference", "tool_name": "gone"}], name="finder", description="Find.")
    agent, model = scripted([call("finder"), "done"], tools=[finder])
    assert outcomes(agent.run("Go")) == ["error"] and "'gone'" in results(model.requests[1])[0]


def test_a_conversation_goes_on_after_its_loaded_tool_is_removed(scripted):
    agent, model = scripted([search("환불"), "done", "ok"], tools=catalogue())
    agent.replace(tools=catalogue()[:-4]).run("And?", after=agent.run("Go"))
    assert "tool_reference" not in str(model.requests[-1].messages)


def test_a_tool_can_be_found_again_after_a_compaction(scripted):
    script = [search("환불"), *reading(9)[:-1], search("환불"), call("zz_refund"), "done"]
    run = scripted(script, tools=[catalogue(), page], compact_at=10_000)[0].run("Go")
    assert run.compactions and set(outcomes(run)) == {"ok"}


def test_the_servers_search_replaces_goppis(scripted):
    server = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    agent, model = scripted(["ok"], tools=[*catalogue(), server])
    agent.run("Hi")
    assert "search_tools" not in loaded(model.requests[0]) and "zz_mail" not in loaded(model.requests[0])


def test_a_model_that_is_not_claude_gets_every_tool(scripted):
    agent, model = scripted(["ok"], tools=catalogue(), model="llama")
    agent.run("Hi")
    assert len(loaded(model.requests[0]) - OWN) == 40


def test_a_tool_named_like_goppis_own_is_refused_with_the_reason():
    with pytest.raises(SetupError, match="search_tools is one of goppi's own"):
        Agent(tools=[*catalogue(), make("search_tools", "Mine.")])


@pytest.mark.parametrize("pin", [[], ["about"]])
def test_tools_of_a_server_that_connects_on_first_use_are_deferred_pinned_and_found(scripted, pin):
    server = Path(__file__).parents[1] / "toolsets" / "servers" / "plain_mcp.py"
    with MCP(command=[sys.executable, "-S", str(server)]) as toolset:
        script = [*([] if pin else [search("about")]), call("about"), "done"]
        agent, model = scripted(script, tools=[*catalogue(20), toolset], pin=pin)
        run = agent.run("Go")
    assert ("about" in loaded(model.requests[0])) == bool(pin) and set(outcomes(run)) == {"ok"}
    assert pin or found(model.requests[1])[0] == "about"
