import asyncio
import re
import time
from types import SimpleNamespace

import pytest
from helpdesk import until
from service_client import TOKENS, in_thread

from goppi import Agent, SetupError
from goppi.agent import config_of
from goppi.core.values import DAY
from goppi.service import create_app, daily_cap
from goppi.service.runner import Runner
from goppi.testing import Reply, ScriptedModel, call

CAP = 0.1


def spender():
    """Each reply costs nearly all that is reserved for it."""

    def script(request):
        content = call("clerk", task="Write") if request.prompt == "delegate" and not request.results else "OK"
        return Reply(content, usage={"output_tokens": request.body["max_tokens"]}, latency=0.05)

    model = ScriptedModel(script)
    clerk = Agent(name="clerk", client=model, max_tokens=1000)
    return Agent(name="desk", client=model, max_tokens=1000, tools=[clerk.as_tool()]), model


def metric(client, name):
    return float(re.search(rf"\n{re.escape(name)} (.+)", client.by("prom").get("/metrics").text)[1])


def test_the_cap_holds_for_concurrent_runs_their_children_and_the_next_start():
    def service(usd):
        """Only one service runs at a time. Otherwise one with the low cap could claim the run that is resumed."""
        return in_thread(create_app(agent, tokens=TOKENS, daily_usd=usd))

    agent, model = spender()
    with service(CAP) as ann:
        responses = [ann.submit(prompt) for prompt in ["hello", "delegate"] * 12]
        runs = [ann.result(response.json["id"]) for response in responses if response.status == 202]
        assert CAP / 2 < model.bill <= CAP
        stopped = [run for run in runs if run["status"] != "done"]
        assert {run["reason"] for run in stopped} == {"daily_usd"}
        until(lambda: metric(ann, "goppi_runs_active") == 0)
        for refused in (ann.submit("hello"), ann.post(f"/v1/runs/{stopped[0]['id']}/resume")):
            assert refused.status == 429
            assert 0 < int(refused.headers["retry-after"]) <= DAY
    with service(CAP) as ann:
        assert ann.submit("hello").status == 429
    with service(1) as ann:
        assert ann.post(f"/v1/runs/{stopped[0]['id']}/resume").status == 202
        assert ann.result(stopped[0]["id"])["status"] == "done"


def test_processes_that_have_not_yet_seen_each_other_spend_at_most_the_cap_each(monkeypatch):
    async def spend():
        runners = [Runner([agent], daily_usd=CAP) for _ in range(3)]
        for runner in runners:
            await runner.open()
        runs = [await agent.asubmit("hello") for _ in range(60)]
        await asyncio.gather(*(runners[n % 3].advance(run.id, "desk") for n, run in enumerate(runs)))
        for runner in runners:
            await runner.cap.refresh()
            await runner.close()
        return [runner.cap.spent for runner in runners]

    monkeypatch.setattr(daily_cap.DailyCap, "keep_fresh", lambda _: asyncio.sleep(0))
    agent, model = spender()
    assert asyncio.run(spend()) == [pytest.approx(model.bill)] * 3
    assert 2 * CAP < model.bill <= 3 * CAP


def test_one_huge_prompt_does_not_close_the_day(serve):
    ann = serve([spender()[0]], daily_usd=0.2)
    assert ann.run("word " * 100_000)["reason"] == "daily_usd"
    assert ann.run("hello")["status"] == "done"


def test_what_other_processes_spend_counts_too(serve, monkeypatch):
    monkeypatch.setattr(daily_cap, "REFRESH_SECONDS", 0.01)
    agent, model = spender()
    ann = serve([agent], daily_usd=0.02)
    agent.map(["hello"] * 4)
    until(lambda: metric(ann, "goppi_daily_spent_dollars") > 0.02)
    assert (ann.submit("hello").status, model.request_count) == (429, 4)


def test_the_cap_resets_each_day(monkeypatch):
    agent, model = spender()
    agent.run("hello")
    cap = daily_cap.DailyCap(config_of(agent).writer().store, model.bill / 2)
    asyncio.run(cap.refresh())
    assert (cap.spent, cap.is_reached) == (pytest.approx(model.bill), True)
    cap.has_stopped_a_run = True
    monkeypatch.setattr(daily_cap, "time", SimpleNamespace(time=lambda: time.time() + DAY))
    asyncio.run(cap.refresh())
    assert (cap.spent, cap.is_reached) == (0, False)


@pytest.mark.parametrize("usd", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_cap_is_a_number_above_zero(serve, usd):
    with pytest.raises(SetupError, match="above zero"):
        serve(daily_usd=usd)
