"""Large requests and large runs take turns, so that the service's memory is bounded."""

import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from helpdesk import until
from service_client import TOKEN, TOKENS, in_thread, up_to

from goppi import SetupError
from goppi.service import bodies, create_app
from goppi.service.runner import new_run_id

RUNS = "/v1/agents/desk/runs"
SIZE = 100_000


def large(last_line):
    return f"{'word ' * (SIZE // 5)}\n{last_line}"


def gauge(client, name):
    lines = client.by("prom").get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"goppi_{name} "))


def until_counts(client, active, queued):
    until(lambda: (gauge(client, "runs_active"), gauge(client, "queue_length")) == (active, queued))


def test_large_runs_wait_in_the_store_for_room_and_small_ones_pass_them(serve):
    ann = serve(max_active_bytes=int(2.5 * SIZE), max_queue=4)
    ids = [ann.start(large("look gate")) for _ in range(5)]
    until_counts(ann, 2, 3)
    assert ann.run("hello")["status"] == "done"

    ids.append(ann.start(large("look gate")))
    until_counts(ann, 2, 4)
    refused = ann.submit(large("look gate"))
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")

    assert ann.post(f"/v1/runs/{ids.pop()}/cancel").json["status"] == "stopped"
    Path("gate").touch()
    assert [ann.result(run_id)["status"] for run_id in ids] == ["done"] * 5


def test_stored_runs_count_with_their_history_and_one_above_the_bound_goes_alone(serve, agents):
    first = agents[0].run(large("hello"), owner="ann")
    ids = [agents[0].submit("look gate", run_id=new_run_id("ann", None), after=first.id).id for _ in range(2)]
    ids.append(agents[0].submit(large("look gate"), run_id=new_run_id("ann", None), owner="ann").id)
    with ExitStack() as stack:
        # Their first turn has no call, so it is the function for deps that keeps them in memory.
        stack.callback(Path("gate").touch)
        waiting = agents[0].replace(deps=lambda owner: until(Path("gate").exists))
        app = create_app(waiting, tokens=TOKENS, drain_seconds=0, max_active_bytes=SIZE // 2)
        ann = stack.enter_context(in_thread(app))
        until(lambda: gauge(ann, "queue_length") == 2)
        Path("gate").touch()
        assert [ann.result(run_id)["status"] for run_id in ids] == ["done"] * 3


def test_requests_that_wait_for_queued_runs_keep_no_prompt_in_memory(serve):
    def blocks_as_large_as_a_prompt():
        not_the_clients = tracemalloc.Filter(False, socket.__file__)  # Each of their read buffers is as large.
        return sum(trace.size >= SIZE for trace in tracemalloc.take_snapshot().filter_traces([not_the_clients]).traces)

    ann = serve(max_active_bytes=1)
    ann.start(large("look gate"))
    until_counts(ann, 1, 0)
    with ThreadPoolExecutor(8) as pool, ExitStack() as stack:
        stack.callback(Path("gate").touch)
        body = json.dumps({"prompt": large("hello")}).encode()
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        responses = [pool.submit(ann.post, f"{RUNS}?wait=50", body) for _ in range(8)]
        until_counts(ann, 1, 8)
        for run in ann.get("/v1/runs").json["runs"]:
            up_to(stack.enter_context(ann.follow(run["id"])), "start")
        until(lambda: blocks_as_large_as_a_prompt() < 4)
    assert [response.result().json["status"] for response in responses] == ["done"] * 8


@contextmanager
def half_sent(client):
    """A large request that lacks its last byte. Gives a function that may send that, and reads the status."""
    body = json.dumps({"prompt": large("hello")}).encode()
    head = f"POST {RUNS} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN['ann']}\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", client.port), timeout=50) as connection:

        def status(finish):
            connection.sendall(body[-1:] if finish else b"")
            return int(connection.recv(1024).split()[1])

        connection.sendall(f"{head}\r\n\r\n".encode() + body[:-1])
        yield status


def test_large_bodies_take_turns_and_too_many_get_429_while_small_ones_pass(agents, monkeypatch):
    monkeypatch.setattr(bodies, "BYTES_AT_ONCE", SIZE)
    monkeypatch.setattr(bodies, "MAX_WAITING", 1)
    app = create_app(agents, tokens=TOKENS, drain_seconds=0)
    with in_thread(app) as ann, ThreadPoolExecutor() as pool, half_sent(ann) as status:
        memory = app.service.bodies._memory
        until(lambda: not memory._free)
        second = pool.submit(ann.submit, large("hello"))
        until(lambda: memory.waiting)
        for body in (data := json.dumps({"prompt": large("hello")}).encode()), iter([data]):
            refused = ann.post(RUNS, body)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert ann.submit("hello").status == 202 and not second.done()
        assert (status(finish=True), second.result().status) == (202, 202)


def test_a_sender_that_stalls_or_leaves_gives_up_its_room(serve, monkeypatch):
    monkeypatch.setattr(bodies, "BYTES_AT_ONCE", SIZE)
    ann = serve()
    with monkeypatch.context() as patch:
        patch.setattr(bodies, "READ_SECONDS", 0.1)
        with half_sent(ann) as status:
            assert status(finish=False) == 408
    with half_sent(ann):
        pass
    assert ann.submit(large("hello")).status == 202


def test_a_bound_that_is_not_a_count_is_refused(agents):
    with pytest.raises(SetupError, match="max_active_bytes=0"):
        create_app(agents, tokens=TOKENS, max_active_bytes=0)
