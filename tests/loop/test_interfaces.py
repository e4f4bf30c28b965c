import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from goppi import Agent, NotFound, SetupError, tool
from goppi.testing import Reply, call, thinking

SCRIPT = [[thinking("hm"), "Looking.", call("add_note", text="x")], "다 했어요."]
EVENTS = ["start", "thinking", "text", "turn", "tool_call", "tool_result", "text", "turn", "end"]


def with_on_event(agent):
    agent.run("Go", on_event=(events := []).append)
    return events


def with_arun(agent):
    asyncio.run(agent.arun("Go", on_event=(events := []).append))
    return events


def with_astream(agent):
    async def collect():
        async with agent:
            return [event async for event in agent.astream("Go")]

    return asyncio.run(collect())


@pytest.mark.parametrize("http", [False, True])
@pytest.mark.parametrize("drive", [with_on_event, with_arun, with_astream, lambda agent: list(agent.stream("Go"))])
def test_every_interface_gives_the_same_events(scripted, desk, drive, http):
    events = drive(scripted(SCRIPT, tools=desk, http=http)[0])
    assert [event.type for event in events] == EVENTS
    assert events[-1].run.text == events[-3].text == "다 했어요."


def test_the_blocking_call_works_inside_a_running_loop(scripted, desk):
    agent, _ = scripted(SCRIPT, tools=desk, http=True)

    async def notebook_cell():
        return agent.run("Go")

    assert asyncio.run(notebook_cell()).text == "다 했어요."


def test_a_blocking_tool_may_run_another_agent(scripted):
    inner, _ = scripted(["inner answer"])
    outer, _ = scripted([call("ask"), "Done"], tools=[tool(lambda: inner.run("Hi").text, name="ask")])
    assert outer.run("Go").turns[0].calls[0].text == "inner answer"


def test_one_agent_serves_many_threads(scripted):
    agent, _ = scripted(lambda request: request.prompt.upper(), http=True)
    prompts = [f"p{n}" for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert [run.text for run in pool.map(agent.run, prompts)] == [prompt.upper() for prompt in prompts]


def test_leaving_a_stream_leaves_a_run_that_resumes(scripted):
    agent, _ = scripted([Reply("word " * 2000, pace=0.05), "Whole"])
    events = agent.stream("Go")
    run_id = next(events).run_id
    next(event for event in events if event.type == "text")
    events.close()
    assert (agent.get(run_id).status, agent.get(run_id).reason) == ("stopped", "interrupted")
    assert agent.resume(run_id).text == "Whole"


def test_a_listener_that_raises_does_not_end_the_run(scripted):
    assert scripted(["Done"])[0].run("Go", on_event=lambda event: 1 / 0).text == "Done"


def test_every_turn_is_recorded_for_another_agent_to_read(scripted, desk):
    usage = {"input_tokens": 1000, "output_tokens": 200, "cache_read_input_tokens": 30_000}
    usage |= {"cache_creation_input_tokens": 4000}
    agent, model = scripted([Reply(call("add_note", text="메모"), usage=usage), "Done"], tools=desk)
    run = agent.run("Go")
    stored = Agent().get(run.id)
    assert stored == run and stored.cost == pytest.approx(model.bill)
    turn = stored.turns[0]
    assert (turn.number, turn.stop_reason, turn.request_id[:4]) == (1, "tool_use", "req_")
    assert (turn.usage.input, turn.usage.output, turn.usage.cache_read, turn.usage.cache_write) == (
        1000, 200, 30_000, 4000,
    )  # fmt: skip
    assert turn.cost == pytest.approx(0.002 + 0.002 + 0.003 + 0.01)
    assert (turn.calls[0].input, turn.calls[0].result) == ({"text": "메모"}, "noted")
    assert json.loads(json.dumps(stored.to_dict()))["text"] == "Done"


def test_caching_is_requested_by_default(scripted, desk):
    agent, _ = scripted(SCRIPT, tools=desk, system="Be kind. " * 400)
    first, second = agent.run("Go").turns
    assert second.usage.cache_read == first.usage.cache_write > 900


def test_an_unknown_run_is_named(scripted):
    with pytest.raises(NotFound, match="run_nope"):
        scripted([])[0].get("run_nope")


@pytest.mark.parametrize("prompt", ["", " \n", [], None, 5, [{"text": "no type"}]])
def test_a_prompt_that_cannot_be_sent_is_refused(scripted, prompt):
    with pytest.raises(SetupError, match="prompt"):
        scripted([])[0].run(prompt)


def test_importing_and_defining_an_agent_touch_nothing(tmp_path):
    code = "import sys, goppi; goppi.Agent(); print({'aiohttp', 'anthropic', 'rich', 'dotenv'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert list(tmp_path.iterdir()) == []
