import asyncio
import base64
import http.server
import socket
import ssl
import threading
import traceback
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import anthropic
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from wire import KEY, WAYS, gateway, play, run_at, serve
from yarl import URL

from goppi import Agent, Limits, Retries, RunError, SetupError, tool
from goppi.claude.transports.http import proxy_for
from goppi.testing import Fault, ScriptedModel, call

every_way = pytest.mark.parametrize("way", WAYS)
both_stacks = pytest.mark.parametrize("way", ["aiohttp", "sdk"])
ANSWER = "환불이 끝났습니다 🎉 and this is long enough for several deltas."


@every_way
def test_a_tool_loop_streams_and_is_billed(way, desk):
    played = play(way, [call("get_ticket", ticket_id="티켓-1"), ANSWER], tools=desk)
    texts = [event.text for event in played.events if event.type == "text"]
    assert played.run.text == "".join(texts) == ANSWER and len(texts) > 1
    assert desk.done == [("get_ticket", "티켓-1")]
    regional = 1.1 if way == "vertex" else 1  # The stand-in does not know the region.
    assert played.run.usage == played.model.usage and played.run.cost == pytest.approx(played.model.bill * regional)
    assert all(turn.request_id.startswith("req_") for turn in played.run.turns)
    assert any(KEY in value for value in played.seen[0].headers.values())
    assert played.seen[0].peer == played.seen[1].peer  # One connection serves both turns.


@every_way
def test_betas_arrive_with_those_that_goppi_needs(way):
    played = play(way, ["ok"], betas=["mine-2027"], limits=Limits(tokens=30_000))
    assert played.model.requests[0].betas == ["mine-2027", "task-budgets-2026-03-13"]


@pytest.mark.parametrize("header", ["anthropic-beta", "Anthropic-Beta"])
@pytest.mark.parametrize("way", ["sdk", "bedrock"])
def test_a_clients_own_betas_are_kept(way, header):
    played = play(way, ["ok"], betas=["mine"], client_options={"default_headers": {header: "theirs"}})
    assert played.model.requests[0].betas == ["theirs", "mine"]


@every_way
def test_every_temporary_failure_is_retried_by_goppi_alone(way, desk):
    faults = [
        Fault.status(429, retry_after=0.02),
        *map(Fault.status, (408, 500, 503, 529)),
        Fault.disconnect(),
        Fault.disconnect(after="Half"),
        Fault.error_event(),
        Fault.cut(after=call("add_note", text="never")),
    ]
    played = play(way, [*faults, ANSWER], tools=desk, retries=Retries(first_delay=1e-5))
    retries = [event for event in played.events if event.type == "retry"]
    assert played.run.text == ANSWER and not desk.done
    assert len(retries) == len(played.run.broken_attempts) == len(faults) == len(played.seen) - 1
    assert retries[0].delay >= 0.02
    assert "rate_limit_error" in retries[0].reason and played.run.broken_attempts[0].request_id


@every_way
def test_with_retries_off_one_request_is_sent(way):
    played = play(way, [Fault.status(529)], retries=Retries(seconds=0))
    assert (played.run.status, len(played.seen)) == ("failed", 1)


@every_way
@pytest.mark.parametrize(
    ("status", "reason"), [(400, "invalid_request_error"), (401, "authentication_error"), (403, "permission_error")]
)
def test_a_refusal_is_final_and_free(way, status, reason):
    played = play(way, [Fault.status(status, "max_tokens: Not so")])
    assert (played.run.status, played.run.reason, played.run.cost, len(played.seen)) == ("failed", reason, 0, 1)
    assert f"HTTP {status} {reason}: max_tokens: Not so" in played.run.detail


@every_way
def test_an_invalid_request_inside_a_stream_is_final(way):
    played = play(way, [Fault.error_event("invalid_request_error")])
    assert (played.run.status, len(played.seen)) == ("failed", 1) and "Scripted error" in played.run.detail


@every_way
def test_a_stream_that_goes_silent_is_given_up(way):
    with ScriptedModel(lambda _: Fault.stall(after="Half")) as model, serve(gateway(model, [])) as url:
        run, _ = run_at(way, url, retries=Retries(seconds=0, stall=0.2))
    assert (run.status, run.reason) == ("failed", "stall")


@pytest.mark.parametrize("way", ["aiohttp", "sdk", "bedrock"])
def test_a_body_left_open_after_message_stop_does_not_delay_the_run(way, monkeypatch):
    monkeypatch.setattr("goppi.claude.transports.http.LINGER_SECONDS", 0.01)
    monkeypatch.setattr("goppi.claude.transports.sdk.LINGER_SECONDS", 0.01)
    assert play(way, ["ok"], server={"hold_open": True}, limits=Limits(seconds=60)).run.text == "ok"


def test_a_corrupt_bedrock_frame_is_retried():
    damage = [lambda data: data[:-1] + bytes([data[-1] ^ 1])]
    played = play("bedrock", ["lost", "ok"], server={"tamper": lambda data: damage.pop()(data) if damage else data})
    assert played.run.text == "ok" and "Checksum" in played.run.broken_attempts[0].error


def test_bedrock_works_under_middleware():
    async def through(request, call_next):
        return await call_next(request)

    played = play("bedrock", [Fault.error_event(), "ok"], client_options={"middleware": [through]})
    assert played.run.text == "ok" and played.run.turns[0].request_id


@both_stacks
def test_a_long_history_arrives_whole(way):
    def export(page: int) -> str:
        """Give a page."""
        return "가나다 " * 4000

    played = play(
        way, [*(call("export", page=page) for page in range(5)), "ok"], tools=[tool(result_tokens=None)(export)]
    )
    assert played.run.text == "ok" and int(played.seen[-1].headers["content-length"]) > 150_000


@both_stacks
def test_a_closed_port_costs_nothing(way):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        run, _ = run_at(way, f"http://127.0.0.1:{unheard.getsockname()[1]}", retries=Retries(1e-9, 0.001))
    assert run.reason == "connection"
    assert [(attempt.cost, attempt.unconfirmed) for attempt in run.broken_attempts] == [(0, 0)] * 3


@every_way
def test_no_redirect_is_followed(way):
    with ScriptedModel([]) as elsewhere, elsewhere.serve() as target:

        async def redirect(_):
            return web.Response(status=307, headers={"location": f"{target}/v1/messages"})

        with serve(redirect) as url:
            run, _ = run_at(way, url)
    assert (run.status, elsewhere.request_count) == ("failed", 0) and "final address" in run.detail


@both_stacks
def test_a_web_page_in_place_of_the_api_says_so(way):
    async def page(_):
        return web.Response(text="<html>Sign in</html>", content_type="text/html")

    with serve(page) as url:
        run, _ = run_at(way, url)
    assert len(run.broken_attempts) == 1 and "check the base URL" in run.detail


@pytest.mark.parametrize("suffix", ["/api", "/api/", "/api/v1", "/api/v1/ \n"])
def test_a_base_url_keeps_its_path(suffix):
    seen = []
    with serve(gateway(ScriptedModel(["ok"]), seen)) as url:
        run_at("aiohttp", url + suffix)
    assert [request.path for request in seen] == ["/api/v1/messages"]


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:9",
        "ftp://127.0.0.1",
        "http://",
        "http://127.0.0.1:x",
        "http://a:pw@127.0.0.1",
        "http://:pw@127.0.0.1",
    ],
)
def test_a_bad_base_url_is_refused(url):
    with pytest.raises(SetupError, match="base URL must look like"):
        Agent(base_url=url, api_key=KEY).run("Hi")


def test_a_blocking_client_is_refused():
    with (
        anthropic.Anthropic(api_key=KEY, base_url="http://127.0.0.1:9") as client,
        pytest.raises(SetupError, match="async client"),
    ):
        Agent(client=client).run("Hi")


def test_one_agent_serves_blocking_calls_and_one_event_loop_after_another():
    with ScriptedModel(["a", "b", "c", "d"]) as model, model.serve() as url:
        agent = Agent(base_url=url, api_key=KEY, retries=Retries(seconds=0))
        runs = [agent.run("Hi"), asyncio.run(agent.arun("Hi")), asyncio.run(agent.arun("Hi")), agent.run("Hi")]
    assert [run.text for run in runs] == ["a", "b", "c", "d"]


@both_stacks
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_proxy_variables_are_honoured(way, variable, monkeypatch):
    seen = []
    with ScriptedModel([]) as direct, direct.serve() as url, serve(gateway(ScriptedModel(["ok"]), seen)) as proxy:
        monkeypatch.setenv(variable, proxy.replace("//", "//user:p%40ss@"))
        run, _ = run_at(way, url)
    assert run.text == "ok" and url.endswith(seen[0].headers["host"])
    assert seen[0].headers["proxy-authorization"] == "Basic " + base64.b64encode(b"user:p@ss").decode()


@both_stacks
def test_no_proxy_is_honoured(way, monkeypatch):
    with ScriptedModel([]) as unused, unused.serve() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert play(way, ["ok"]).run.text == "ok"


def test_a_server_on_this_machine_is_not_sought_through_a_proxy_on_another(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.invalid:3128")  # Only the choice is made here: nothing connects.
    assert [proxy_for(URL(f"http://{host}:8080")) for host in ("localhost", "127.0.0.1", "[::1]")] == [None] * 3
    assert proxy_for(URL("http://api.invalid")) == URL("http://proxy.invalid:3128")


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield
    finally:
        server.shutdown()


class _RefusingProxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.heads.append(str(self.headers))
        self.send_error(407)

    def log_message(self, *_):
        pass


@both_stacks
def test_a_proxy_that_refuses_the_tunnel_is_final_and_sees_no_key(way, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), _RefusingProxy) as proxy, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        proxy.heads = []
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:hunter2@127.0.0.1:{proxy.server_port}")
        with running(proxy):
            run, _ = run_at(way, f"https://127.0.0.1:{unheard.getsockname()[1]}")
    assert "407" in run.detail and "hunter2" not in run.detail
    assert len(proxy.heads) == 1 and KEY not in proxy.heads[0] and run.broken_attempts[0].unconfirmed == 0


@pytest.mark.parametrize("proxy", ["http://user:hunter2@127.0.0.1:x", "socks5://user:hunter2@127.0.0.1:9", "http://"])
def test_an_unusable_proxy_is_named_without_its_password(proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy)
    with pytest.raises(SetupError, match="PROXY") as raised:
        Agent(base_url="http://127.0.0.1:9", api_key=KEY).run("Hi")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@both_stacks
def test_an_untrusted_certificate_is_final(way):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=127.0.0.1")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2099, 1, 1))
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    Path("own.pem").write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("own.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        with running(server):
            run, _ = run_at(way, f"https://127.0.0.1:{server.server_port}")
    assert len(run.broken_attempts) == 1 and "certificate" in run.detail


def test_a_client_that_cannot_get_a_token_fails_at_once():
    def no_token():
        raise RuntimeError("Sign in first")

    async def main():
        async with anthropic.AsyncAnthropicFoundry(
            base_url="http://127.0.0.1:9", azure_ad_token_provider=no_token
        ) as client:
            await Agent(client=client).arun("Hi")

    with pytest.raises(RunError, match="client: RuntimeError: Sign in first") as raised:
        asyncio.run(main())
    assert [attempt.unconfirmed for attempt in raised.value.run.broken_attempts] == [0]
