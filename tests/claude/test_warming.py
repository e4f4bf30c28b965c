"""Runs that share a cold prefix let one request go first."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from goppi import Agent, Retries
from goppi.testing import Clock, Fault, Reply, ScriptedModel

LONG = "rule " * 4_000  # 5,000 tokens.
PROMPTS = [f"Task {n}" for n in range(8)]


def agent_on(model, **options):
    return Agent(client=model, store=":memory:", **{"system": LONG, **options})


def writers(runs):
    return sum(run.usage.cache_write >= 5_000 for run in runs)


def first_then(first, rest="OK"):
    steps = iter([first])
    return lambda _: next(steps, rest)


@pytest.mark.parametrize("shared", ["system", "context"])
def test_a_shared_prefix_is_written_once(shared):
    agent = agent_on(ScriptedModel(lambda _: "OK", latency=0.05), system=LONG if shared == "system" else "Be brief.")
    assert writers(agent.map(PROMPTS, context=LONG if shared == "context" else None)) == 1


def test_it_is_written_once_across_threads_and_loops():
    agent = agent_on(ScriptedModel(lambda _: "OK", latency=0.05))
    with ThreadPoolExecutor(8) as pool:
        assert writers(pool.map(lambda prompt: asyncio.run(agent.arun(prompt)), PROMPTS)) == 1


def test_a_prefix_that_has_expired_is_cold_again():
    agent = agent_on(ScriptedModel(lambda _: "OK", latency=0.05))
    with Clock() as clock:
        agent.run("First")
        clock.advance(400)
        assert writers(agent.map(PROMPTS)) == 1


@pytest.mark.parametrize("fault", [Fault.status(400), Fault.status(500), Fault.disconnect()], ids=["400", "500", "cut"])
def test_when_the_first_fails_another_leads(fault):
    model = ScriptedModel(first_then(fault), latency=0.05)
    with Clock() as clock, clock.running():
        began, runs = time.monotonic(), agent_on(model).map(PROMPTS)
        assert time.monotonic() - began < 50  # They did not wait for their time limit.
    assert sum(run.status == "done" for run in runs) == 8 - (fault.code == 400) and writers(runs) == 1


@pytest.mark.parametrize(
    ("first", "cancelled", "options"),
    [
        (Fault.stall(), True, {}),
        (Fault.stall(after="The response has begun"), False, {}),
        (Fault.stall(), False, {"system": "Too short to cache."}),
        (Fault.stall(), False, {"cache": False}),
    ],
    ids=["cancelled", "begun", "short", "cache off"],
)
def test_the_others_do_not_wait_for_the_first_to_finish(first, cancelled, options):
    model = ScriptedModel(first_then(first))
    agent = agent_on(model, **options)

    async def race():
        leader = asyncio.create_task(agent.arun("First"))
        while not model.requests:
            await asyncio.sleep(0.005)
        others = asyncio.create_task(agent.amap(PROMPTS))
        if cancelled:
            await asyncio.sleep(0.1)
            assert model.request_count == 1
            leader.cancel()
        runs = await asyncio.wait_for(others, 30)
        leader.cancel()
        await asyncio.wait([leader])
        return runs

    assert {run.status for run in asyncio.run(race())} == {"done"}


def test_a_follower_that_is_cancelled_leaves_the_rest_waiting():
    model = ScriptedModel(first_then(Reply("OK", latency=0.3)))
    agent = agent_on(model)

    async def race():
        tasks = [asyncio.create_task(agent.arun(prompt)) for prompt in PROMPTS]
        while not model.requests:
            await asyncio.sleep(0.005)
        tasks.pop(PROMPTS.index(model.requests[0].prompt) - 1).cancel()
        return await asyncio.gather(*tasks)

    assert writers(asyncio.run(race())) == 1


def test_a_first_request_that_hangs_is_not_waited_for_to_the_end():
    model = ScriptedModel(first_then(Fault.stall()))
    with Clock() as clock, clock.running():
        agent_on(model, retries=Retries(stall=300)).map(PROMPTS)
    assert model.requests[-1].prompt == model.requests[0].prompt  # Its retry came after all the others.
