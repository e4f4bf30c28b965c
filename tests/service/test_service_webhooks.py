import asyncio
import base64
import hashlib
import hmac
import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from helpdesk import until
from service_client import TOKENS, in_thread

from goppi import SetupError
from goppi.agent import config_of
from goppi.service import Webhook, create_app, webhooks
from goppi.service.runner import Runner, new_run_id
from goppi.testing.server import serve_handler


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(webhooks, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(webhooks, "_CLOSE_SECONDS", 0.05)


@pytest.fixture
def receiver():
    """`receiver(*statuses)` gives these statuses, and then 204. None sends no response."""
    with ExitStack() as stack:

        def start(*statuses):
            received, statuses = [], list(statuses)

            async def handle(request):
                received.append(SimpleNamespace(path=request.path, headers=request.headers, body=await request.read()))
                if (status := statuses.pop(0) if statuses else 204) is None:
                    await asyncio.Event().wait()
                return web.Response(status=status, headers={"location": "/elsewhere"})

            url = stack.enter_context(serve_handler(handle, "/{path}"))
            return Webhook(f"{url}/hook", "a secret", retry_seconds=[0.01, 0.01]), received

        yield start


def undelivered(agents):
    return config_of(agents[0]).writer().store.database.query("SELECT * FROM outbox")


def test_waiting_and_ended_runs_are_announced_once_and_signed(receiver, serve, agents):
    webhook, received = receiver()
    ann = serve(webhook=webhook)
    approved = ann.run("delegate")
    ann.by("민아").decide(approved)
    ann.result(approved["id"])
    cancelled, failed = ann.run("refund"), ann.run("fail")
    for _ in range(2):
        ann.post(f"/v1/runs/{cancelled['id']}/cancel")
    last = ann.run("hello")
    until(lambda: not undelivered(agents))
    bodies = [json.loads(message.body) for message in received]
    expected = [(approved, "waiting"), (approved, "done"), (cancelled, "waiting"), (cancelled, "stopped")]
    expected += [(failed, "failed"), (last, "done")]
    assert sorted((body["data"]["id"], body["type"]) for body in bodies) == sorted(
        (run["id"], f"run.{status}") for run, status in expected
    )
    assert {call["name"] for body in bodies for call in body["data"]["pending"]} == {"refund"}
    assert len({message.headers["webhook-id"] for message in received}) == 6
    for message in received:
        signed = "{webhook-id}.{webhook-timestamp}.".format_map(message.headers).encode() + message.body
        signature = base64.b64encode(hmac.new(b"a secret", signed, hashlib.sha256).digest()).decode()
        assert message.headers["webhook-signature"] == f"v1,{signature}"


def test_the_signature_is_that_of_the_standards_own_example(monkeypatch):
    monkeypatch.setattr(webhooks, "time", SimpleNamespace(time=lambda: 1614265330))
    webhook = Webhook("http://127.0.0.1/", "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    headers = webhook.headers("msg_p5jXN8AQM9LWM0D4loKWxJek", b'{"test": 2432232314}')
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_a_message_is_tried_again_but_never_redirected_and_at_last_given_up(receiver, serve):
    webhook, received = receiver(500, 307, 503)
    ann = serve(webhook=webhook)
    ann.run("hello")
    until(lambda: "goppi_webhooks_lost_total 1.0" in ann.by("prom").get("/metrics").text)
    assert [message.path for message in received] == ["/hook"] * 3
    assert len({(message.headers["webhook-id"], message.body) for message in received}) == 1


@pytest.mark.parametrize("status", [500, None])
def test_a_message_that_is_undelivered_at_shutdown_is_sent_after_the_next_start(receiver, agents, monkeypatch, status):
    webhook, received = receiver(status)
    webhook.retry_seconds = [1000]
    with in_thread(create_app(agents, tokens=TOKENS, webhook=webhook)) as ann:
        run = ann.run("refund")
        until(lambda: received)
    agents[0].cancel(run["id"])
    monkeypatch.setattr(webhooks, "time", SimpleNamespace(time=lambda: time.time() + 2000))
    with in_thread(create_app(agents, tokens=TOKENS, webhook=webhook)):
        until(lambda: not undelivered(agents))
    assert len(received) == 2 and len({(message.headers["webhook-id"], message.body) for message in received}) == 1
    assert json.loads(received[1].body)["data"]["pending"][0]["name"] == "refund"


def test_an_ending_is_announced_though_its_process_did_nothing_after_the_commit(receiver, agents, serve):
    async def advance_without_a_sender():
        crashing = Runner(agents, webhook=webhook)
        await crashing.open()
        await crashing.close()
        await crashing.advance(run.id, "desk")

    run = agents[0].submit("hello", run_id=new_run_id("ann", None))
    webhook, received = receiver()
    asyncio.run(advance_without_a_sender())
    assert not received
    serve(webhook=webhook), serve(webhook=webhook)
    until(lambda: not undelivered(agents))
    assert [json.loads(message.body)["data"]["id"] for message in received] == [run.id]


@pytest.mark.long
def test_a_message_outlasts_sigkill(receiver, process, agents, monkeypatch):
    monkeypatch.setenv("GOPPI_WEBHOOK_SECRET", "a secret")
    (refusing, refused), (accepting, accepted) = receiver(*[500] * 9), receiver()
    first = process("--webhook", str(refusing.url))
    first.client.run("hello")
    until(lambda: refused and undelivered(agents)[0][1] < time.time() + 10)  # It is between two tries.
    first.kill()
    process("--webhook", str(accepting.url))
    (message,) = until(lambda: accepted, 60)
    assert (message.headers["webhook-id"], message.body) == (refused[0].headers["webhook-id"], refused[0].body)


def test_without_a_webhook_nothing_is_kept_for_one(ann, agents):
    assert ann.run("hello")["status"] == "done" and not undelivered(agents)


def test_a_receiver_that_hangs_delays_no_run(receiver, serve):
    webhook, received = receiver(None, None)
    ann = serve(webhook=webhook)
    run = ann.run("refund")
    until(lambda: received)
    ann.by("민아").decide(run)
    assert ann.result(run["id"])["status"] == "done"


@pytest.mark.parametrize(
    ("url", "secret"), [("ftp://a/", "s"), ("hook", "s"), ("http://a/", ""), ("http://a/", "whsec_!")]
)
def test_a_webhook_that_cannot_work_is_refused(url, secret):
    with pytest.raises(SetupError, match="webhook's"):
        Webhook(url, secret)
