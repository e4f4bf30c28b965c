"""What a caller sees of a healthy cluster: a service, a worker for each of two agents, Temporal and PostgreSQL."""

import asyncio
import json

import pytest
from fleet import eventually
from fleet_agents import DESK, THRIFTY, facts, plan
from temporalio.client import Client

from goppi import Agent
from goppi.cluster import feed
from goppi.cluster.temporal import WAKE, WORKFLOW, connect, task_queue
from goppi.core.errors import SetupError
from goppi.service.feed import Committed, Delta
from goppi.store.locations import open_store

ANSWER = "환불이 끝났습니다. " * 200


@pytest.fixture(scope="module")
def fleet(deploy):
    with deploy() as fleet:
        fleet.workers = {"desk": fleet.launch("worker", DESK), "thrifty": fleet.launch("worker", THRIFTY)}
        fleet.service(DESK, THRIFTY)
        for worker in fleet.workers.values():
            worker.until_it_says("Working for")
        yield fleet


def test_an_approval_in_a_child_wakes_its_parent_and_the_effect_happens_once(fleet):
    run_id = fleet.start("desk", plan(("note", "first"), ("clerk", [("pay", "refund")]), "All done."))
    (pending,) = fleet.at_rest(run_id)["pending"]
    assert (pending["name"], facts(fleet, "pay", "refund")) == ("pay", [])

    fleet.decide(run_id, pending, "approve")
    run = fleet.at_rest(run_id)
    assert (run["text"], len(run["children"])) == ("All done.", 1)
    assert run["cost"] > sum(turn["cost"] for turn in run["turns"])
    assert len(facts(fleet, "note", "first")) == len(facts(fleet, "pay", "refund")) == 1


@pytest.mark.parametrize("what", ["approve", "deny", "cancel"])
def test_the_sweep_finds_what_was_done_to_a_child_without_telling_temporal(fleet, what):
    run_id = fleet.start("desk", plan(("clerk", [("pay", key := f"{what} from elsewhere")])))
    (pending,) = fleet.at_rest(run_id)["pending"]
    arguments = [pending["run_id"]] if what == "cancel" else [run_id, pending["id"]]
    getattr(Agent(store=fleet.store), what)(*arguments)
    assert fleet.at_rest(run_id)["status"] == "done"
    assert len(facts(fleet, "pay", key)) == (what == "approve")


def test_a_worker_is_given_only_the_runs_of_its_own_agents(fleet):
    runs = {fleet.start(agent, plan("Hello.")): agent for agent in ("desk", "thrifty") * 4}
    for run_id, agent in runs.items():
        assert fleet.at_rest(run_id)["text"] == "Hello."
        assert [fact.pid for fact in facts(fleet, "took", run_id)] == [fleet.workers[agent].pid]


def test_a_large_result_is_read_in_another_process(fleet):
    run_id = fleet.start("desk", plan(("export", "주문")))
    assert fleet.at_rest(run_id)["status"] == "done"
    agent = Agent(store=fleet.store)
    whole = agent.result(agent.get(run_id).turns[0].calls[0])
    assert len(whole.encode()) > 2**21 and whole.rstrip().endswith("주문 row 199999")


def test_a_cap_counts_what_children_spend(fleet):
    child = ("clerk", [("look", f"{number} " + "words " * 300) for number in range(20)])
    run = fleet.at_rest(fleet.start("thrifty", plan(child)))
    assert (run["status"], run["reason"]) == ("stopped", "usd")
    assert run["cost"] <= 0.05


def test_a_cancel_reaches_the_worker_and_no_later_attempt_revives_the_run(fleet, temporal):
    run_id = fleet.start("desk", plan(("clerk", [("look", "slow cancel")])))
    eventually(lambda: facts(fleet, "look", "slow cancel"))
    fleet.request("POST", f"/v1/runs/{run_id}/cancel")
    assert fleet.at_rest(run_id)["reason"] == "cancelled"

    store = open_store(fleet.store)
    journal, queue = store.entries(run_id), task_queue(store, "desk")

    async def attempt_again():
        client = await Client.connect(temporal.address)
        await client.execute_workflow(WORKFLOW, run_id, id=f"{queue}.{run_id}", task_queue=queue, start_signal=WAKE)

    asyncio.run(attempt_again())
    assert store.entries(run_id) == journal

    (fleet.folder / "slow cancel").touch()
    fleet.request("POST", f"/v1/runs/{run_id}/resume")
    assert fleet.at_rest(run_id)["status"] == "done"


def followed(fleet, run_id, gate):
    """The run's events. Its first call goes on once the reader has seen it."""
    with fleet.open("GET", f"/v1/runs/{run_id}/events") as stream:
        for event in (json.loads(line[5:]) for line in stream if line.startswith(b"data:")):
            if event["type"] == "tool_call":
                (fleet.folder / gate).touch()
            yield event


def test_text_arrives_while_a_worker_streams_it(fleet):
    run_id, text = fleet.start("desk", plan(("look", "slow live"), ("never finish", ANSWER))), ""
    for event in followed(fleet, run_id, "slow live"):
        if event["type"] == "text" and (text := text + event["text"]) == ANSWER:
            fleet.request("POST", f"/v1/runs/{run_id}/cancel")
    assert (text, event["run"]["reason"]) == (ANSWER, "cancelled")


def test_live_text_and_the_stored_turn_add_up_to_the_answer_once(fleet):
    events = list(followed(fleet, fleet.start("desk", plan(("look", "slow stream"), ANSWER)), "slow stream"))
    assert "".join(event["text"] for event in events if event["type"] == "text") == ANSWER
    assert events[-1]["run"]["status"] == "done"


def test_news_of_any_size_outlasts_a_lost_connection(postgres):
    store, heard = open_store(url := postgres.new_database()), []
    text = "😀\0" * 5000

    async def relay():
        with feed.receiving(store, lambda *item: heard.append(item)), feed.sending(store) as send:
            for number in range(2):
                while ("ping", Committed(number)) not in heard:
                    send("ping", Committed(number))
                    await asyncio.sleep(0.02)
                if not number:
                    others = "datname = current_database() AND pid <> pg_backend_pid()"
                    postgres.execute(
                        f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE {others}", url
                    )
            send("😀" * 200, Delta("text", text, 1, 0))
            send("😀" * 200, Committed(2, [b"x" * 100_000], released=True))
            while heard[-1][1] != Committed(2, released=True):
                await asyncio.sleep(0.02)

    asyncio.run(relay())
    deltas = [item for _, item in heard if isinstance(item, Delta)]
    assert "".join(delta.text for delta in deltas) == text
    assert all(text[delta.offset :].startswith(delta.text) for delta in deltas)


def test_temporal_stores_ids_and_nothing_that_was_said(fleet, temporal, postgres):
    run_id = fleet.start("desk", plan(("note", "canary-input"), "canary-answer"))
    assert fleet.at_rest(run_id)["text"] == "canary-answer"
    # One read may miss the id, because SQLite moves pages between its files meanwhile.
    stored = eventually(lambda: run_id.encode() in (data := temporal.stored_bytes()) and data)
    assert b"canary" not in stored and postgres.PASSWORD.encode() not in stored


def test_a_sqlite_store_is_refused_in_one_line(fleet):
    store = ("--store", "runs.db")
    for process in (fleet.launch("worker", DESK, *store), fleet.launch("serve", DESK, *store, "--port", 0)):
        assert process.wait() == 2
        assert "is SQLite. Set GOPPI_STORE" in process.said and len(process.said.splitlines()) == 1


def test_temporals_own_client_configuration_is_used(temporal, monkeypatch):
    def connect_to(namespace=None):
        return asyncio.run(connect(temporal.address, namespace))

    monkeypatch.setenv("TEMPORAL_NAMESPACE", "absent")
    with pytest.raises(SetupError, match="absent is not found"):
        connect_to()
    monkeypatch.setenv("TEMPORAL_API_KEY", "dummy-key")  # It turns TLS on, which this server does not speak.
    with pytest.raises(SetupError, match=f"Cannot use Temporal at {temporal.address}") as refusal:
        connect_to("default")
    assert "dummy-key" not in str(refusal.value)
    monkeypatch.setenv("TEMPORAL_TLS", "false")
    assert connect_to("default").api_key == "dummy-key"
    monkeypatch.setenv("TEMPORAL_TLS", "true")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", "absent.pem")
    with pytest.raises(SetupError, match=r"configuration cannot be used.*absent\.pem"):
        connect_to("default")
