import asyncio
import base64
import hashlib
import hmac
import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from helpdesk import until
from service_client import TOKENS, in_thread

from goppi import SetupError
from goppi.service import Webhook, create_app, webhooks
from goppi.testing.server import serve_handler


@contextmanager
def receiver(*answers):
    """Gives these answers, and then 204. None is no answer at all."""
    received, answers = [], list(answers)

    async def handle(request):
        received.append(SimpleNamespace(path=request.path, headers=request.headers, body=await request.read()))
        if (status := answers.pop(0) if answers else 204) is None:
            await asyncio.Event().wait()
        return web.Response(status=status, headers={"location": "/elsewhere"})

    with serve_handler(handle, "/{path}") as url:
        yield Webhook(f"{url}/hook", "a secret", retry_seconds=[0.01, 0.01]), received


def test_waiting_and_ended_runs_are_announced_once_and_signed(serve):
    with receiver() as (webhook, received):
        ann = serve(webhook=webhook)
        approved = ann.run("delegate")
        ann.by("민아").decide(approved)
        ann.result(approved["id"])
        cancelled, failed = ann.run("refund"), ann.run("fail")
        for _ in range(2):
            ann.post(f"/v1/runs/{cancelled['id']}/cancel")
        last = ann.run("hello")
        until(lambda: len(received) >= 6 and any(last["id"].encode() in message.body for message in received))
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


def test_a_message_is_tried_again_but_never_redirected_and_at_last_given_up(serve):
    with receiver(500, 307, 503) as (webhook, received):
        ann = serve(webhook=webhook)
        ann.run("hello")
        until(lambda: "goppi_webhooks_lost_total 1.0" in ann.by("prom").get("/metrics").text)
    assert [message.path for message in received] == ["/hook"] * 3
    assert len({(message.headers["webhook-id"], message.body) for message in received}) == 1


@pytest.mark.parametrize(("answer", "lost"), [(204, False), (500, True), (None, True)])
def test_at_shutdown_a_message_gets_a_last_try_and_a_lost_one_is_named(agents, caplog, answer, lost):
    with receiver(500, answer) as (webhook, received):
        webhook.retry_seconds = [1000, 1000]
        with in_thread(create_app(agents, tokens=TOKENS, webhook=webhook)) as ann:
            run = ann.run("hello")
            until(lambda: received)
    assert len(received) == 2 and (f"not told of run {run['id']}" in caplog.text) == lost


def test_a_receiver_that_hangs_holds_up_no_run(serve):
    with receiver(None, None) as (webhook, received):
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
