from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goppi import Limits, Rates, Usage, tool
from goppi.claude.prices import Pricer
from goppi.core import entries as e
from goppi.core.state import State
from goppi.store import charges as c
from goppi.store.locations import open_store
from goppi.testing import Fault, Reply, call
from goppi.testing.usage import positions_of

SYSTEM = "You look after a warehouse. " * 300


@tool(effect="read")
def dump(size: int) -> str:
    """Give much."""
    return "word " * size


@tool(effect="read")
def peek(n: int) -> str:
    """Give little."""
    return f"{n}번 선반은 비어 있습니다"


def charged(run):
    state = open_store(None).load(run.id).state()
    found = c.charges(state)
    assert_adds_up(found, state)
    return {charge.item: charge for charge in found}


def assert_adds_up(found, state):
    assert sum(charge.cost for charge in found) == pytest.approx(state.cost, abs=1e-12)
    assert sum((charge.usage for charge in found), Usage()) == state.usage
    for charge in found:
        usage = charge.usage
        assert min(usage.input, usage.cache_read, usage.cache_write_1h, usage.cache_write - usage.cache_write_1h) >= 0
        assert charge.cost > -1e-12


def cost_of_results(model, run, rates):
    """Block by block, from the requests that the stand-in received."""
    names = {made.id: made.name for turn in run.turns for made in turn.calls}
    dollars = Counter()
    for request, turn in zip(model.requests, run.turns, strict=True):
        cached, usage = turn.usage.cache_read, turn.usage
        fresh_rate = rates.write_rate(one_hour=False) if usage.cache_write else rates.input
        for position in positions_of(request.body):
            read = min(cached, position.tokens)
            cached -= read
            if name := names.get(position.block.get("tool_use_id")):
                dollars[name] += (read * rates.read_rate + (position.tokens - read) * fresh_rate) / 1e6
    return dollars


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"rates": Rates(7, 9, cache_read=3, cache_write=20)}])
def test_a_tool_pays_for_its_result_in_every_turn_that_carried_it(scripted, options):
    script = [call("dump", size=4000), *(call("peek", n=n) for n in range(8)), call("dump", size=900), "Done."]
    agent, model = scripted(script, system=SYSTEM, tools=[dump, peek], **options)
    run = agent.run("Count the stock.")
    found, rates = charged(run), Pricer(agent.model, options.get("rates")).tariff().rates(0)
    expected = cost_of_results(model, run, rates)
    assert found["dump"].cost == pytest.approx(expected["dump"], rel=0.002)
    assert found["peek"].cost == pytest.approx(expected["peek"], rel=0.02)
    assert found["dump"].usage.prompt == pytest.approx(10 * 5005 + 1130, rel=0.002)
    assert found.keys() == {"dump", "peek", c.SETUP, c.PROMPT, c.REPLIES}
    uncached = rates.cost(Usage(run.usage.prompt, run.usage.output))
    assert sum(charge.saved for charge in found.values()) == pytest.approx(uncached - run.cost)


def test_the_results_of_one_turn_share_by_size(scripted):
    script = [[call("peek", n=1), call("dump", size=3000)], call("peek", n=2), "Done."]
    agent, model = scripted(script, system=SYSTEM, tools=[dump, peek])
    run = agent.run("Count the stock.")
    expected = cost_of_results(model, run, Pricer(agent.model).tariff().rates(0))
    assert {name: charged(run)[name].cost for name in expected} == pytest.approx(expected, rel=0.15)


def test_a_compaction_ends_the_charge_and_has_its_own(scripted):
    def dump_cost(turns_after):
        steps = iter([call("dump", size=3000), call("peek", n=-1), *(call("peek", n=n) for n in range(turns_after))])

        def script(request):
            return "A summary." if "compaction" in request.body else next(steps, "Done.")

        agent, _ = scripted(script, system=SYSTEM, tools=[dump, peek], compact_at=6_000)
        run = agent.run("Count the stock.")
        assert len(run.compactions) == 1
        assert charged(run)[c.COMPACTION].cost > run.compactions[0].cost
        return charged(run)["dump"].usage.prompt

    assert dump_cost(2) == dump_cost(12) > 3000


def test_a_long_reply_that_was_dropped_takes_nothing_from_the_tools(scripted):
    cut = Reply(call("peek", n=1), stop_reason="max_tokens", usage={"output_tokens": 30_000})
    script = [call("dump", size=3000), cut, call("peek", n=2), call("peek", n=3), "Done."]
    agent, model = scripted(script, system=SYSTEM, tools=[dump, peek])
    run = agent.run("Count the stock.")
    expected = cost_of_results(model, run, Pricer(agent.model).tariff().rates(0))
    assert charged(run)["dump"].cost == pytest.approx(expected["dump"], rel=0.01)


def test_a_broken_attempt_has_its_own_item(scripted):
    agent, _ = scripted([Fault.status(529), Fault.cut(), "Done."], system=SYSTEM)
    run = agent.run("Hello")
    assert charged(run)[c.BROKEN].cost == run.broken_attempts[1].cost > 0


def test_a_run_that_continues_another_pays_only_for_its_own_requests(scripted):
    agent, _ = scripted([call("dump", size=3000), "Done.", "More."], system=SYSTEM, tools=[dump])
    later = agent.run("And now?", after=agent.run("Count the stock."))
    assert charged(later).keys() == {c.EARLIER, c.PROMPT, c.REPLIES}


def test_a_server_tool_pays_its_fee_and_its_passes_and_no_other_tool_does(scripted):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    searched = Reply(
        search, found, call("peek", n=2), usage={"input_tokens": 40_000, "server_tool_use": {"web_search_requests": 2}}
    )
    tools = [peek, {"type": "web_search_20250305", "name": "web_search", "max_uses": 2}]
    agent, _ = scripted([call("peek", n=1), searched, "Done."], system=SYSTEM, tools=tools, limits=Limits(usd=None))
    by_item = charged(agent.run("Look it up."))
    assert by_item["web_search"].cost == pytest.approx(0.02 + 0.08, rel=0.03)
    assert by_item["peek"].usage.prompt < 100


counts = st.sampled_from([0, 0, 1, 7, 900, 120_000])
requests = st.fixed_dictionaries(
    {
        "usage": st.fixed_dictionaries(
            dict.fromkeys(
                ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"], counts
            )
            | {"cache_creation": st.fixed_dictionaries({"ephemeral_1h_input_tokens": counts})}
        ),
        "model": st.sampled_from(["claude-haiku-5-5"] * 3 + ["claude-opus-5-6"]),
        "calls": st.lists(st.sampled_from(["a", "b", "server"]), max_size=3),
        "hours": st.sampled_from([0, 0, 0, 20]),
        "kind": st.sampled_from(["turn"] * 4 + ["compaction", "renewal"]),
    }
)


@settings(max_examples=200)
@given(st.lists(requests, max_size=8))
def test_the_parts_add_up_whatever_a_server_reports(made):
    at, prompt = 0.0, [{"type": "text", "text": "Hi"}]
    state = State(
        [e.Started(at=at, run_id="run", agent="agent", model="claude-haiku-5-5", setup="", limits={}, prompt=prompt)]
    )
    for number, request in enumerate(made):
        at += 1 + request["hours"] * 3600
        bill = Pricer(request["model"]).bill(request["usage"])
        blocks = [
            call(name) | {"id": f"{number}.{n}", "type": "server_tool_use" if name == "server" else "tool_use"}
            for n, name in enumerate(request["calls"])
        ]
        if request["kind"] == "renewal":
            entries = [e.Renewed(at=at, usage=bill.usage, cost=bill.cost)] if bill.usage.prompt else []
        elif request["kind"] == "compaction":
            summary = {"type": "text", "text": "So far."}
            entries = [
                e.Asked(at=at, max_tokens=1, reserved=0, compacts=1),
                e.Compacted(
                    at=at, summary=summary, note="-", keeps_thinking=False, usage=bill.usage, cost=bill.cost, seconds=0
                ),
            ]
        else:
            reply = e.Replied(
                at=at,
                verdict="calls",
                stop_reason="tool_use",
                content=blocks,
                usage=bill.usage,
                cost=bill.cost,
                seconds=0,
                context_tokens=0,
                model=request["model"],
                split=bill.split,
            )
            answers = [
                e.CallFinished(at=at, call=block["id"], outcome="ok", content="x" * 50)
                for block in blocks
                if block["type"] == "tool_use"
            ]
            entries = [e.Asked(at=at, max_tokens=1, reserved=0), reply, *answers]
        for entry in entries:
            state.apply(entry)
    found = c.charges(state)
    assert_adds_up(found, state)
    assert len({(charge.day, charge.model, charge.item) for charge in found}) == len(found)
