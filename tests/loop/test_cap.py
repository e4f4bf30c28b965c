import asyncio

import pytest
from media import png

from goppi import Image, Limits, RunError
from goppi.claude.quotes import Quote
from goppi.runtime.caps import Cap
from goppi.testing import Fault, Reply, call

PNG = png(550, 550, noise=True)


def out_of_money(action, *args, **options):
    with pytest.raises(RunError, match=r"limits=Limits\(usd=") as caught:
        action(*args, **options)
    return caught.value.run


def spendthrift(request):
    return Reply(call("get_ticket", ticket_id=str(request.turn)), usage={"output_tokens": 20_000})


@pytest.mark.parametrize("cap", [0.001, 0.05, 0.21, 0.5, 1.0])
def test_the_bill_never_passes_the_cap(scripted, desk, cap):
    agent, model = scripted(spendthrift, tools=desk, limits=Limits(usd=cap))
    run = out_of_money(agent.run, "Go")
    assert cap - 0.06 < model.bill <= cap
    assert run.cost == pytest.approx(model.bill)


def test_max_tokens_is_lowered_to_fit_what_is_left(scripted):
    agent, model = scripted(["Short"], limits=Limits(usd=0.05))
    assert agent.run("Go").text == "Short"
    assert 4000 < model.requests[0].body["max_tokens"] < 5000


def test_a_higher_cap_continues_the_run(scripted, desk):
    agent, model = scripted(lambda r: "Done" if r.turn > 4 else spendthrift(r), tools=desk, limits=Limits(usd=0.5))
    run = out_of_money(agent.run, "Go")
    assert agent.resume(run.id, limits=Limits(usd=2)).cost == pytest.approx(model.bill)


def test_broken_attempts_count(scripted):
    agent, model = scripted(lambda _: Fault.error_event(after="한" * 9000), limits=Limits(usd=0.5))
    run = out_of_money(agent.run, "Go")
    assert 0.1 < model.bill <= 0.5
    assert run.cost > 0 and run.cost_is_estimate


def test_refused_requests_cost_nothing(scripted):
    agent, model = scripted([Fault.status(529)] * 4 + ["Done"], limits=Limits(usd=0.4))
    assert agent.run("Go").cost == pytest.approx(model.bill)
    assert model.requests[-1].body["max_tokens"] == 32_000


def test_a_prompt_that_alone_might_pass_the_cap_is_not_sent(scripted):
    agent, model = scripted([], limits=Limits(usd=0.1))
    out_of_money(agent.run, "가" * 50_000)
    assert model.requests == []


def test_an_image_counts_at_its_allowance_and_not_its_bytes(scripted):
    assert scripted(["A cat"], limits=Limits(usd=0.05))[0].run([Image(PNG), "What is it?"]).text == "A cat"


def test_each_permitted_server_tool_use_is_reserved(scripted):
    def with_uses(uses, script):
        search = {"type": "web_search_20260318", "name": "web_search", "max_uses": uses}
        return scripted(script, tools=[search], limits=Limits(usd=0.5))[0]

    assert with_uses(1, ["Done"]).run("Go").text == "Done"
    out_of_money(with_uses(8, []).run, "Go")


def test_a_request_waits_for_open_reservations_before_it_shrinks():
    async def scenario():
        cap, quote = Cap(1.0), Quote(fixed=0.1, per_token=0.0005, least=10)
        assert await cap.reserve(quote, 1000) == 1000
        second = asyncio.create_task(cap.reserve(quote, 1000))
        await asyncio.sleep(0)
        assert not second.done()
        cap.end_reservation(quote.total(1000), 0.2)
        assert await second == 1000
        cap.end_reservation(quote.total(1000), 0.4)
        assert await cap.reserve(quote, 1000) in (599, 600)

    asyncio.run(scenario())
