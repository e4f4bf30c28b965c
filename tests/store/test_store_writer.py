"""The writer in front of a store that is slow, or that another program has locked."""

import asyncio
import gc
import sqlite3
import sys
import time
from contextlib import closing
from types import ModuleType

from helpdesk import until

from goppi import Limits, tool
from goppi.core.state import State
from goppi.runtime.writer import writer_for
from goppi.store.locations import open_store
from goppi.testing import ScriptedModel, call


def slowed(store, monkeypatch, wait):
    """Every write goes through `wait`, on the writer's thread."""
    append = store.append
    monkeypatch.setattr(store, "append_now", lambda _: None)
    monkeypatch.setattr(store, "append", lambda batch: wait(batch) or append(batch))


def reachable_bytes(*roots):
    """Of the data that they hold, and not of the code."""
    seen, stack, size = set(), list(roots), 0
    while stack:
        item = stack.pop()
        if id(item) not in seen and not callable(item) and not isinstance(item, ModuleType):
            seen.add(id(item))
            size += sys.getsizeof(item)
            stack += gc.get_referents(item)
    return size


def test_a_slow_store_holds_a_run_back_and_no_state_piles_up(scripted, monkeypatch):
    store, batches, memory, unstored = open_store("runs.db"), [], {}, set()
    slowed(store, monkeypatch, lambda batch: batches.append(sum(len(a.entries) for a in batch)) or time.sleep(0.001))

    @tool(effect="read")
    async def page(number: int) -> str:
        """Read a page."""
        return f"{number:200}"

    def script(request):
        unstored.add(request.turn - 1 - next(store.runs()).turns)
        if request.turn in (125, 250):
            gc.collect()
            states = [item for item in gc.get_objects() if type(item) is State and hasattr(item, "started")]
            (state,) = [state for state in states if state.started.run_id == "slow"]
            memory[request.turn] = reachable_bytes(state, writer_for(store))
        return "Done" if request.turn == 250 else call("page", number=request.turn)

    model = ScriptedModel(script, keeps_requests=False)
    agent, _ = scripted(model, store="runs.db", tools=[page], limits=Limits(turns=250, usd=None))
    assert agent.run("Read", run_id="slow").text == "Done"
    assert unstored == {0} and max(batches) <= 3
    assert memory[250] < 2.2 * memory[125]


def test_runs_that_wait_for_the_store_share_a_commit(scripted, monkeypatch):
    store, batches = open_store("runs.db"), []
    agent, _ = scripted(lambda request: "Hello", store="runs.db")

    def wait(batch):
        batches.append(len(batch))
        if len(batches) == 1:
            until(lambda: len(batch) + len(writer_for(store)._queue) == 20)

    async def main():
        return await asyncio.gather(*(agent.arun("Hi") for _ in range(20)))

    slowed(store, monkeypatch, wait)
    assert [run.text for run in asyncio.run(main())] == ["Hello"] * 20
    assert sum(batches[:2]) >= 20 and max(batches) <= 20


def test_many_runs_on_one_loop_share_commits_and_lose_nothing(scripted, monkeypatch, desk):
    store, batches = open_store("runs.db"), []
    append_now, begun, go = store.append_now, [], asyncio.Event()

    class Together:
        async def before_run(self, ctx, run):
            begun.append(run.id)
            if len(begun) == 100:
                await asyncio.to_thread(until, lambda: not writer_for(store)._draining)
                go.set()
            await go.wait()

    def script(request):
        return call("add_note", text=request.prompt) if request.turn == 1 else "Done"

    monkeypatch.setattr(store, "append_now", lambda batch: batches.append(len(batch)) or append_now(batch))
    agent, _ = scripted(script, store="runs.db", tools=desk, hooks=Together())
    runs = agent.map([str(n) for n in range(100)], concurrency=100)
    assert max(batches) > 1 and len(desk.done) == 100
    assert [agent.get(run.id).turns for run in runs] == [run.turns for run in runs]


def test_a_gathered_write_is_made_before_a_cancelled_run_lets_go(scripted, monkeypatch):
    monkeypatch.setattr("goppi.runtime.writer._MANY_RUNS", 0)
    monkeypatch.setattr("goppi.runtime.writer._GATHER_SECONDS", 3600)
    store = open_store("runs.db")
    agent, _ = scripted([], store="runs.db")

    async def main():
        task = asyncio.create_task(agent.arun("Hi", run_id="cut"))
        while not task.done():
            if writer_for(store)._gathered:
                task.cancel()
            await asyncio.sleep(0.001)

    asyncio.run(main())
    assert [type(entry).__name__ for entry in store.entries("cut")] == ["Started", "Ended"]


def test_a_locked_store_delays_a_run_but_not_the_event_loop(scripted):
    store = open_store("runs.db")
    agent, model = scripted(["Hello"], store="runs.db")

    async def main():
        with closing(sqlite3.connect("runs.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            task = asyncio.create_task(agent.arun("Hi"))
            while not (task.done() or writer_for(store)._draining):
                await asyncio.sleep(0.001)
            assert not task.done() and model.request_count == 0
        return await task

    assert asyncio.run(main()).text == "Hello"
