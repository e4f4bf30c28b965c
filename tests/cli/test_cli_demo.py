import email
import email.policy
import os
import shutil
import socket
import sqlite3
import ssl
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from goppi_shell import assert_one_line

from goppi import demo
from goppi.demo.script import support_script
from goppi.testing import ScriptedModel


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(demo, "ScriptedModel", lambda script, **_: ScriptedModel(script))


def parse(data):
    return email.message_from_bytes(data, policy=email.policy.default)


def mails():
    return [parse(file.read_bytes()) for file in Path(".goppi/demo/mail/new").glob("*")]


def refunded():
    with closing(sqlite3.connect(".goppi/demo/tickets.db")) as db:
        return [payment for (payment,) in db.execute("SELECT id FROM payments WHERE refund_key IS NOT NULL")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_demo_needs_no_key_says_what_is_scripted_and_can_be_run_twice(goppi):
    del os.environ["ANTHROPIC_API_KEY"]
    first, second = goppi("demo"), goppi("demo", "--json")
    assert (first.code, second.code, second.json["status"]) == (0, 0, "done")
    assert "The model is scripted" in first.err
    assert first.err.count("approves its own call") == 2
    assert "TICKET-1235 is resolved" in second.err
    assert refunded() == ["PAY-1234B", "PAY-1235B"]
    assert [("39,000원" in mail.get_content(), "카드가" in mail["Subject"]) for mail in mails()] == [(True, True)] * 2
    shown = goppi(*first.suggested("show")).out
    assert all(part in shown for part in ("done, 5 turns", "simulated", "approved by goppi demo"))


def test_beside_another_store_the_demo_uses_a_folder_of_its_own(goppi):
    assert goppi("demo", "--store", "runs.db").code == 0
    assert (Path("goppi-demo/tickets.db").exists(), Path("demo").exists()) == (True, False)


def test_the_scripted_demo_uses_no_proxy(goppi):
    proxy = goppi.serve([], by_default=False)
    os.environ["http_proxy"] = proxy.url
    assert (goppi("demo").code, proxy.request_count) == (0, 0)


def test_at_a_terminal_the_person_decides_and_can_come_back_later(goppi):
    terminal = goppi.terminal("demo")
    terminal.expect('payment_id: "PAY-1234B"')
    terminal.answer("Approve?", "y")
    terminal.expect("고객님, 안녕하세요")
    terminal.answer("Approve?", "")
    waiting = terminal.finish()
    assert (waiting.code, refunded(), mails()) == (3, ["PAY-1234B"], [])
    goppi(*waiting.suggested("approve"))
    resumed = goppi(*waiting.suggested("resume"))
    assert (resumed.code, len(mails())) == (0, 1)
    assert "simulated" in resumed.err


def test_a_fork_of_the_demo_asks_before_a_second_refund_and_accepts_a_denial(goppi):
    fork = goppi("fork", goppi("demo", "--json").json["id"], "1", "--json")
    assert (fork.code, fork.json["pending"][0]["repeat"]) == (3, True)
    goppi("deny", fork.json["id"], "--reason", "done before")
    assert "done before" in goppi("resume", fork.json["id"]).out
    assert len(mails()) == 1


def test_only_live_sends_the_users_key(goppi):
    model = goppi.serve(support_script)
    goppi("demo", "--base-url", model.url, "--model", "local-model")
    goppi("demo", "--live")
    sent = [(request.headers["authorization"], request.body["model"] == "local-model") for request in model.requests]
    assert sent == [("Bearer no-key", True)] * 5 + [("Bearer dummy", False)] * 5


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(envelope)
        return "250 OK"


@contextmanager
def smtp_server(**options):
    options |= {"hostname": "127.0.0.1", "port": free_port(), "server_hostname": "localhost", "ready_timeout": 30}
    server = Controller(Inbox(), **options)
    server.start()
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture
def smtp():
    with smtp_server() as server:
        yield server


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_a_login_goes_over_tls_and_only_to_a_trusted_server(goppi, scheme):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=mail -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{make} {names}".split(), check=True, capture_output=True)
    tls, logins = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    tls.load_cert_chain("cert.pem", "key.pem")

    def authenticate(server, session, envelope, mechanism, login):
        logins.append(tuple(login))
        return AuthResult(success=True)

    options = {"tls_context": tls} if scheme == "smtp" else {"ssl_context": tls, "auth_require_tls": False}
    with smtp_server(authenticator=authenticate, **options) as server:
        os.environ["GOPPI_DEMO_SMTP"] = f"{scheme}://user:p%40ss@127.0.0.1:{server.port}"
        assert "CERTIFICATE_VERIFY_FAILED" in goppi("demo").out
        os.environ["SSL_CERT_FILE"] = "cert.pem"
        assert "is resolved" in goppi("demo").err
    assert (logins, len(server.handler)) == ([(b"user", b"p@ss")], 1)


def test_mail_goes_to_a_configured_smtp_server(goppi, smtp):
    os.environ.update(GOPPI_DEMO_SMTP=f"smtp://127.0.0.1:{smtp.port}", GOPPI_DEMO_TO="buyer@example.org")
    assert goppi("demo").code == 0
    (envelope,) = smtp.handler
    assert (envelope.rcpt_tos, mails()) == (["buyer@example.org"], [])
    assert "39,000원을 환불했습니다" in parse(envelope.content).get_content()


def test_a_password_is_not_sent_without_tls_and_the_ticket_stays_open(goppi, smtp):
    os.environ["GOPPI_DEMO_SMTP"] = f"smtp://user:hunter2@127.0.0.1:{smtp.port}"
    result = goppi("demo", "--json")
    assert "STARTTLS" in result.json["text"]
    assert "TICKET-1234 is open" in result.err
    assert "hunter2" not in result.out + result.err
    assert smtp.handler == []


@pytest.mark.parametrize("url", ["localhost:25", "smtp://localhost:port", "smtp://[", "http://localhost"])
def test_a_bad_smtp_address_is_refused_before_any_refund(goppi, url):
    os.environ["GOPPI_DEMO_SMTP"] = url
    assert_one_line(goppi("demo"), 2, "GOPPI_DEMO_SMTP")
