import asyncio
import socket
from pathlib import Path

import pytest
from helpdesk import until
from served_desk import STORY
from servers import Postgres
from service_client import TOKEN, TOKENS, in_thread, numbered, up_to

from goppi import Agent, Retries
from goppi.agent import config_of
from goppi.service import create_app
from goppi.service.feed import MAX_BUFFERED_BYTES, Committed, Delta, Feed
from goppi.testing import Fault, Reply, ScriptedModel, call

LOOK = list(enumerate(["start", "turn", "tool_call", "tool_result", "turn", "end"], 1))


def texts(events):
    """Each turn's text, as a reader that joins the pieces and honours `retry` has it."""
    turns = {}
    for event in events:
        if event["type"] == "text":
            turns[event["turn"]] = turns.get(event["turn"], "") + event["text"]
        elif event["type"] == "retry":
            turns.pop(event["turn"], None)
    return list(turns.values())


def test_a_stream_is_the_same_live_afterwards_and_from_any_id(ann):
    run_id = ann.start("look gate")
    with ann.follow(run_id) as events:
        live = up_to(events, "tool_call")
        Path("gate").touch()
        live += events
    assert numbered(live) == LOOK
    assert texts(live) == ["Let me.", "Done: seen for <ann>"]
    assert live[-1]["run"] == ann.result(run_id)
    assert {event["run_id"] for event in live} == {run_id}
    with_ids = [event for event in live if event["n"]]
    for after in range(len(LOOK)):
        assert [event for event in ann.events(run_id, after) if event["n"]] == with_ids[after:]
    assert ann.get(f"/v1/runs/{run_id}/events", {"last-event-id": len(LOOK)}).status == 204
    assert ann.get(f"/v1/runs/{run_id}/events", {"last-event-id": "x"}).status == 422


def test_text_arrives_before_its_turn_ends_and_a_reconnection_neither_loses_nor_doubles_it(serve):
    model = ScriptedModel([Fault.stall(after=Reply(STORY, pace=0.001)), STORY])
    ann = serve([Agent(name="desk", client=model)])
    run_id = ann.start("Go")
    with ann.follow(run_id) as events:
        seen = up_to(events, "text")
    with ann.follow(run_id, 1) as events:
        while texts(seen) != [STORY] or seen[-1] is seen[1]:
            seen += up_to(events, "text")
    assert numbered(seen) == [(1, "start")]
    ann.post(f"/v1/runs/{run_id}/cancel")
    ann.result(run_id), ann.post(f"/v1/runs/{run_id}/resume")
    assert texts(seen + ann.events(run_id, 1)) == [STORY]


def test_a_retried_turn_is_taken_back(serve):
    script = [Fault.error_event(after=Reply("Wrong start", pace=0.02)), "Right"]
    ann = serve([Agent(name="desk", client=ScriptedModel(script), retries=Retries(first_delay=0.001))])
    events = ann.events(ann.start("Go"))
    assert (texts(events), [kind for _, kind in numbered(events)]) == (["Right"], ["start", "retry", "turn", "end"])


def test_each_event_has_the_documented_fields(serve, agents):
    refund = call("refund", gate=".")
    script = [Fault.status(500), Reply(refund, stop_reason="max_tokens"), ["Let me.", refund], "Done"]
    ann = serve([agents[0].replace(client=ScriptedModel(script))])
    run = ann.run("Go")
    ann.by("민아").decide(run)
    ann.result(run["id"])
    events = ann.events(run["id"])
    assert [event["turn"] for event in events if event["type"] == "retry"] == [1, 1]
    assert {(event["type"], *sorted(event.keys() - {"type", "run_id", "n"})) for event in events} == {
        ("start",),
        ("text", "text", "turn"),
        ("retry", "reason", "turn"),
        ("turn", "cost", "latency", "stop_reason", "text", "turn", "usage"),
        ("tool_call", "id", "input", "name", "turn"),
        ("tool_result", "id", "name", "outcome", "result", "seconds", "turn"),
        ("decision", "by", "id", "verdict"),
        ("pause", "reason", "status"),
        ("end", "run"),
    }


def test_a_stream_ends_when_the_run_waits_and_goes_on_from_there(ann, monkeypatch):
    monkeypatch.setattr("goppi.service.events.KEEP_ALIVE_SECONDS", 0.05)
    end = ann.events(ann.start("refund"))[-1]
    assert (end["n"], end["run"]["status"]) == (4, "waiting")
    with ann.follow(end["run"]["id"], 4) as events:
        up_to(events, "keep-alive")
        ann.by("민아").decide(end["run"])
        assert numbered(events) == list(enumerate(["decision", "tool_result", "turn", "end"], 5))
    assert numbered(ann.events(end["run"]["id"]))[3] == (4, "pause")


def test_a_run_that_another_service_advances_is_followed_through_the_store(serve, model):
    ann = serve()
    run_id = ann.start("look gate")
    until(lambda: model.request_count)
    with serve().follow(run_id) as events:
        seen = up_to(events, "tool_call")
        Path("gate").touch()
        seen += events
    assert (numbered(seen), texts(seen)) == (LOOK, ["Let me.", "Done: seen for <ann>"])


@pytest.mark.long
def test_two_services_share_postgresql(agents):
    with Postgres(fsync=False) as postgres:
        url = postgres.new_database()
        with (
            in_thread(create_app(agents, store=url, tokens=TOKENS, daily_usd=1)) as one,
            in_thread(create_app(agents, store=url, tokens=TOKENS)) as other,
        ):
            run = one.run("delegate")
            assert other.by("민아").decide(run).status == 202
            assert one.events(run["id"])[-1]["run"]["status"] == "done"
            assert numbered(one.events(run["id"])) == numbered(other.events(run["id"]))
            assert [listed["id"] for listed in other.get("/v1/runs").json["runs"]] == [run["id"]]


def test_the_stream_of_an_abandoned_run_ends(ann, agents):
    events = ann.events(agents[0].submit("hello", owner="ann").id)
    assert (events[-1]["n"], events[-1]["run"]["reason"]) == (None, "interrupted")


def test_a_reader_that_never_reads_delays_nothing(serve):
    text = "고삐 " * 1_500_000
    model = ScriptedModel([Reply(text, usage={"output_tokens": 100}, latency=0.2)])
    ann = serve([Agent(name="desk", client=model)])
    run_id = ann.start("Go")
    with socket.create_connection(("127.0.0.1", ann.port)) as deaf:
        head = f"GET /v1/runs/{run_id}/events HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN['ann']}\r\n\r\n"
        deaf.sendall(head.encode())
        assert ann.result(run_id)["text"] == text


def test_a_follower_that_falls_behind_drops_its_news_and_reads_the_store(agents):
    run, store = agents[0].run("look"), config_of(agents[0]).writer().store
    entries = store.entries(run.id)

    async def follow(news):
        with Feed(store).following(run.id) as follower:
            for each in news:
                follower.receive(each)
            return len(follower._news), await follower.next(0, is_local=True)

    flood = [Delta("text", "x" * 1000, 1, 1000 * number) for number in range(10_000)]
    kept, updates = asyncio.run(follow(flood))
    assert kept * 1000 < MAX_BUFFERED_BYTES
    assert updates == entries
    late_and_repeated = [Committed(3), Committed(0, [b"never decoded"]), Committed(1)]
    assert asyncio.run(follow(late_and_repeated))[1] == entries
