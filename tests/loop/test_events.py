"""A live run and its stored journal give the same events, because one reader derives both."""

import asyncio

import pytest
from pydantic import BaseModel

from goppi import Limits, RunError
from goppi.agent import config_of
from goppi.core.entries import Replied, RequestFailed
from goppi.core.events import EventReader
from goppi.testing import Fault, Reply, call


class Verdict(BaseModel):
    ok: bool


def stored_events(agent, run_id):
    reader = EventReader(run_id)
    entries = config_of(agent).writer().store.entries(run_id)
    return [event for entry in entries for event in reader.events_of(entry)]


def of_types(events, *types):
    return [event for event in events if event.type in types]


@pytest.mark.parametrize(
    ("script", "options", "retries"),
    [
        ([[call("get_ticket", ticket_id="T-1"), call("add_note", text="hi"), call("missing")], "Done"], {}, []),
        ([Reply(call("add_note", '{"te'), stop_reason="max_tokens"), "Done"], {}, ["the reply was cut off"]),
        (['{"ok": 7}', '{"ok": true}'], {"output": Verdict}, ["the answer did not match its type"]),
    ],
    ids=["calls", "cut", "wrong type"],
)
def test_the_journal_gives_the_events_that_the_live_run_gave(scripted, desk, script, options, retries):
    agent, _ = scripted(script, tools=desk, **options)
    live = []
    run = agent.run("Go", on_event=live.append)
    shared = "start", "turn", "tool_result", "retry"
    assert of_types(stored_events(agent, run.id), *shared) == of_types(live, *shared)
    assert [event.reason for event in of_types(live, "retry")] == retries
    assert {event.run_id for event in live} == {run.id}
    assert [event.text for event in of_types(live, "turn")] == [turn.text for turn in run.turns]


def test_a_resumed_run_goes_on_with_its_turns_and_knows_its_calls(scripted, desk):
    agent, _ = scripted([call("refund", amount=5), "Done"], tools=desk)
    live = []
    run = agent.run("Refund", on_event=live.append)
    agent.approve(run.id, run.pending[0].id, by="kim")
    agent.resume(run.id, on_event=live.append)
    stored = stored_events(agent, run.id)
    shared = "turn", "tool_call", "tool_result"
    assert of_types(stored, *shared) == of_types(live, *shared)
    assert [(event.type, event.turn) for event in of_types(live, *shared)] == [
        ("turn", 1),
        ("tool_call", 1),
        ("tool_result", 1),
        ("turn", 2),
    ]
    assert [(event.verdict, event.by) for event in of_types(stored, "decision")] == [("approved", "kim")]


def test_each_request_is_paired_with_its_end(scripted):
    agent, _ = scripted([Fault.status(529), "Done"])
    run = agent.run("Go")
    entries = config_of(agent).writer().store.entries(run.id)
    requests = of_types(stored_events(agent, run.id), "request")
    assert [(type(request.end), request.turn) for request in requests] == [(RequestFailed, 1), (Replied, 1)]
    for request in requests:
        assert entries[request.position : request.position + 2] == [request.start, request.end]


def test_the_summary_at_the_turn_limit_is_not_taken_back_by_a_resume(scripted, desk):
    agent, _ = scripted([call("add_note", text="hi"), "So far, so good", "Done"], tools=desk, limits=Limits(turns=1))
    with pytest.raises(RunError) as stop:
        agent.run("Go")
    live = []
    run = agent.resume(stop.value.run.id, limits=Limits(turns=5), on_event=live.append)
    assert run.text == "Done"
    assert not of_types(live, "retry") and not of_types(stored_events(agent, run.id), "retry")


def test_a_turn_is_stored_before_a_listener_hears_of_it(scripted):
    agent, _ = scripted(["Done"])
    store = config_of(agent).writer().store
    stored_turns = []

    async def run():
        def listen(event):
            if event.type == "turn":
                stored_turns.append(len(store.load(event.run_id).state().turns))

        await agent.arun("Go", on_event=listen)

    asyncio.run(run())
    assert stored_turns == [1]


def test_a_summary_at_the_turn_limit_that_fills_the_window_is_taken_back(scripted, desk):
    reads = [call("get_ticket", ticket_id="T" * 2_000 + str(number)) for number in range(2)]
    script = [*reads, Reply("So f", stop_reason="model_context_window_exceeded"), "So far, so good"]
    agent, _ = scripted(script, tools=desk, limits=Limits(turns=2))
    live = []
    with pytest.raises(RunError):
        agent.run("Go", on_event=live.append)
    assert [(event.turn, event.reason) for event in of_types(live, "retry")] == [
        (3, "the reply filled the context window")
    ]
