import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from goppi import Agent, Limits, Retries, RunError, tool, workflow
from goppi.agent import config_of
from goppi.claude.rate_limits import RateLimit, pacer_for
from goppi.claude.transports import connect
from goppi.testing import Clock, Fault, RateLimits, Reply, ScriptedModel, call
from goppi.testing.rules import Refused


@tool(effect="read")
async def look(page: int) -> str:
    """Give a page."""
    return "word " * 800


def two_turns(request):
    return Reply(call("look", page=1) if request.turn == 1 else "Done", usage={"output_tokens": 300})


@pytest.fixture
def skipping():
    with Clock() as clock, clock.running():
        yield clock


def agent_on(model, /, **options):
    return Agent(client=model, store=":memory:", **{"tools": [look], **options})


def pacer_of(agent, model):
    return pacer_for(model.account, agent.model)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


class Arrivals(list):
    """Rate limits that refuse everything for a time from the first request, and note each arrival."""

    def __init__(self, seconds):
        self.seconds, self.refused = seconds, 0

    def __bool__(self):
        return True

    def admit(self, body, usage, now):
        self.append(now)
        if (left := self[0] + self.seconds - now) > 0:
            self.refused += 1
            raise Refused("Slow down", 429, {"retry-after": f"{left:.3f}"})
        return {}

    def spent(self, output_tokens, now):
        pass


@pytest.mark.parametrize(
    ("limit", "used"),
    [
        ({"requests": 10}, lambda model: model.request_count),
        ({"input_tokens": 10_000}, lambda model: model.usage.prompt - model.usage.cache_read),
        ({"output_tokens": 5_000}, lambda model: model.usage.output),
    ],
    ids=["requests", "input", "output"],
)
def test_each_limit_is_used_up_and_never_hit(skipping, limit, used):
    model, (per_minute,) = ScriptedModel(two_turns, rate_limits=RateLimits(**limit)), limit.values()
    began = time.monotonic()
    runs = agent_on(model).map([f"Task {n}" for n in range(30)], concurrency=8)
    assert {run.status for run in runs} == {"done"} and not any(run.broken_attempts for run in runs)
    shortest = 60 * (used(model) / per_minute - 1)  # The first minute's share is there from the start.
    assert model.rate_limited == 0 and time.monotonic() - began < 1.25 * shortest  # This is the test clock's time.


def test_cache_reads_do_not_count(skipping):
    model = ScriptedModel(two_turns, rate_limits=RateLimits(input_tokens=60_000))
    began = time.monotonic()
    agent_on(model, system="rule " * 16_000).map([f"Task {n}" for n in range(20)])
    assert model.usage.cache_read > 700_000 and model.rate_limited == 0
    assert time.monotonic() - began < 120  # If the reads counted, this would take twelve minutes.


def test_a_limit_that_is_enforced_by_the_second_is_learnt_from_the_first_refusals(skipping):
    model = ScriptedModel(two_turns, rate_limits=RateLimits(requests=30, per_second=True))
    runs = agent_on(model).map([f"Task {n}" for n in range(40)], concurrency=40)
    assert {run.status for run in runs} == {"done"}
    assert not any(len(run.broken_attempts) > 2 for run in runs) and model.rate_limited < 40


def test_what_another_process_uses_is_allowed_for(skipping):
    model = ScriptedModel(lambda _: "OK", rate_limits=(limits := RateLimits(requests=10)))
    agent = agent_on(model)
    agent.run("First")
    for _ in range(8):
        limits.admit({}, {"input_tokens": 0, "cache_creation_input_tokens": 0}, time.time())
    agent.run("This one brings the news")
    agent.map(["Next"] * 5)
    assert (model.request_count, model.rate_limited) == (7, 0)


def test_a_process_that_shares_a_limit_slows_down_as_it_is_refused(skipping):
    class HalfLeft(RateLimits):
        def _headers(self, now):
            return super()._headers(now) | {"anthropic-ratelimit-requests-limit": "60"}

    model = ScriptedModel(lambda _: "OK", rate_limits=HalfLeft(requests=30, per_second=True))
    assert {run.status for run in agent_on(model).map(["Go"] * 100)} == {"done"}
    assert model.rate_limited < 40  # At the stated rate it would be over 100.


def test_a_request_larger_than_the_whole_limit_goes_when_the_bucket_is_full(skipping):
    model = ScriptedModel(lambda _: "OK", rate_limits=RateLimits(input_tokens=10_000))
    agent = agent_on(model)
    assert [agent.run(prompt).text for prompt in ("Small", "word " * 20_000)] == ["OK", "OK"]


def test_runs_that_have_begun_go_before_new_ones(skipping):
    model = ScriptedModel(two_turns, rate_limits=RateLimits(requests=8))
    agent_on(model).map([f"Task {n}" for n in range(24)])
    turns = [request.turn for request in model.requests]
    assert turns[-16:].count(1) >= 7  # First come, first served would leave only second turns.


@pytest.mark.parametrize("status", [429, 529])
def test_sixteen_children_share_one_wait_and_a_failure_keeps_its_siblings(skipping, status):
    arrivals = []

    def script(request):
        if request.prompt == "Research":
            return [call("reader", task=f"Part {n}") for n in range(16)] if request.turn == 1 else "Report"
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return Fault.status(status, retry_after=300)
        return Fault.status(400) if request.prompt == "Part 5" else f"Read {request.prompt}"

    # The shared prefix lets one go first, so no sibling is already in flight.
    reader = Agent(name="reader", model="claude-haiku-5-5", system="rule " * 2_000)
    run = agent_on(ScriptedModel(script), tools=[reader.as_tool()]).run("Research")
    assert len(arrivals) == 17  # One request was refused, and sent again once.
    assert min(arrivals[1:]) >= arrivals[0] + 300
    assert [c.outcome for c in run.turns[0].calls] == ["ok"] * 5 + ["error"] + ["ok"] * 10


def test_those_that_were_refused_together_do_not_come_back_together(skipping):
    model = ScriptedModel(lambda _: "OK", rate_limits=(arrivals := Arrivals(300)))
    runs = agent_on(model, tools=[]).map(["Go"] * 16)
    assert {run.status for run in runs} == {"done"} and len(arrivals) == 16 + arrivals.refused
    assert max(len(run.broken_attempts) for run in runs) == 1
    assert arrivals[-1] - arrivals[arrivals.refused] > 0.05


def test_an_outage_fails_a_whole_queue_in_minutes(skipping):
    model, began = ScriptedModel(lambda _: Fault.status(529)), time.monotonic()
    runs = agent_on(model, retries=Retries(seconds=1)).map(["Go"] * 20)
    assert {run.reason for run in runs} == {"overloaded_error"} and time.monotonic() - began < 300


@pytest.mark.parametrize(
    "fault",
    [Fault.status(429, retry_after=3600), Fault.status(429, error_code="enforced_spend_limit_reached")],
    ids=["an hour", "spend limit"],
)
def test_a_refusal_that_is_not_waited_for_delays_nobody(scripted, fault):
    agent, _ = scripted([fault, "OK"], limits=Limits(seconds=30))
    with pytest.raises(RunError):
        agent.run("First")
    assert agent.run("Second").text == "OK"


def test_a_wait_is_for_one_account_and_one_model(scripted):
    agent, model = scripted(["Other model"], limits=Limits(seconds=30))
    pacer_of(agent, model).pause(500)
    assert agent.replace(model="claude-haiku-5-5").run("Hi").text == "Other model"
    assert agent.replace(client=ScriptedModel(["Other account"])).run("Hi").text == "Other account"


def test_clients_with_the_same_key_are_one_account():
    def account(key):
        return connect(anthropic.AsyncAnthropic(api_key=key, base_url="http://127.0.0.1:9"), None, None).account

    assert account("one") == account("one") != account("two")


def test_waiting_is_no_stall_and_no_attempt(skipping):
    model = ScriptedModel(["OK"])
    agent, began = agent_on(model, retries=Retries(stall=60)), time.time()
    pacer_of(agent, model).pause(500)
    run = agent.run("Hi")
    assert time.time() > began + 500 and run.turns[0].latency < 60 and not run.broken_attempts


@pytest.mark.parametrize("how", ["cancel", "deadline", "task"])
def test_a_waiting_run_gives_way_and_has_cost_nothing(how):
    model = ScriptedModel([])
    agent = agent_on(model, limits=Limits(seconds=0.3 if how == "deadline" else None))
    (pacer := pacer_of(agent, model)).pause(500)

    async def wait_and_leave():
        task = asyncio.create_task(agent.arun("Hi", run_id="delayed"))
        await until(lambda: pacer._queue or task.done())
        store = (await config_of(agent).awriter()).store
        assert store.load("delayed").state().asked is None  # So a crash here leaves no money unconfirmed.
        if how == "cancel":
            await agent.acancel("delayed")
        elif how == "task":
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or isinstance(task.exception(), RunError)
        await until(lambda: not pacer._queue)

    asyncio.run(wait_and_leave())
    run = agent.get("delayed")
    assert run.status == "stopped" and not run.broken_attempts and (run.cost, model.request_count) == (0, 0)


def test_money_set_aside_by_a_run_that_left_the_queue_comes_back():
    model = ScriptedModel(["Sibling"])
    slow, quick = agent_on(model, limits=Limits(seconds=0.2)), agent_on(model, model="claude-sonnet-5-5")
    pacer_of(slow, model).pause(500)
    with workflow("both", limits=Limits(usd=0.4), store=":memory:"):
        with pytest.raises(RunError):
            slow.run("Delayed")
        assert quick.run("Go").text == "Sibling"
    assert model.requests[0].body["max_tokens"] == 32_000


def test_a_summary_is_paced_too(skipping):
    script = [*(call("look", page=n) for n in range(8)), "Done"]
    model = ScriptedModel(script, rate_limits=RateLimits(requests=2))
    assert agent_on(model, compact_at=3_000).run("Go").text == "Done"
    assert any(request.wants_summary for request in model.requests) and model.rate_limited == 0


def test_threads_with_their_own_loops_share_one_pacer(skipping):
    model = ScriptedModel(lambda _: "OK", rate_limits=RateLimits(requests=10))
    with model.serve() as url, ThreadPoolExecutor(4) as pool:

        def work(_):
            agent = Agent(base_url=url, api_key="dummy", store=":memory:")
            return [run.status for run in asyncio.run(agent.amap(["Go"] * 6, concurrency=2))]

        assert list(pool.map(work, range(4))) == [["done"] * 6] * 4
    assert model.rate_limited == 0


def test_a_blocked_loop_at_the_head_of_the_queue_delays_nobody():
    model = ScriptedModel(lambda _: "OK")
    agent, other = agent_on(model), agent_on(model)
    pacer = pacer_of(agent, model)

    async def block():
        pacer.pause(0.5)
        first = asyncio.create_task(agent.arun("First"))
        await until(lambda: pacer._queue or first.done())
        second = threading.Thread(target=other.run, args=["Second"], daemon=True)
        second.start()
        second.join(30)
        assert not second.is_alive()
        await first

    asyncio.run(block())


def test_a_server_that_names_no_limits_is_not_paced():
    everyone = asyncio.Barrier(200)

    @tool(effect="read")
    async def look(page: int) -> str:
        """Wait for all the others."""
        await everyone.wait()
        return "Page"

    model = ScriptedModel(two_turns)
    agent = agent_on(model, tools=[look])
    assert {run.status for run in agent.map(["Go"] * 200, concurrency=200)} == {"done"}
    assert not pacer_of(agent, model).is_needed


@pytest.mark.parametrize("values", [("", ""), ("many", "1"), ("0", "0"), ("-5", "1"), ("1e3", "1"), ("9" * 400, "1")])
def test_headers_that_make_no_sense_are_ignored(values):
    names = ("anthropic-ratelimit-requests-limit", "anthropic-ratelimit-requests-remaining")
    assert RateLimit("requests").read(dict(zip(names, values, strict=True))) is None


def test_the_stand_in_refuses_as_the_api_does():
    limits, usage = (
        RateLimits(requests=60, input_tokens=6_000),
        {"input_tokens": 400, "cache_creation_input_tokens": 5_000},
    )
    headers = limits.admit({}, usage, 1_000_000)
    assert headers["anthropic-ratelimit-input-tokens-remaining"] == "1000"
    assert headers["anthropic-ratelimit-requests-reset"] == "1970-01-12T13:46:41Z"
    with pytest.raises(Refused, match="6,000 input tokens per minute") as refusal:
        limits.admit({}, usage, 1_000_000)
    assert refusal.value.headers["retry-after"] == "48"
    assert limits.admit({}, usage, 1_000_048)
    with pytest.raises(ValueError, match="above zero"):
        RateLimits(requests=0)
