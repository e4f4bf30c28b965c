import asyncio
import logging
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import anthropic
import pytest
from aiohttp import web
from wire import KEY, WAYS, agent_for, gateway, run_at, serve

from goppi import Agent, Retries, RunError, SetupError
from goppi.claude.errors import Failure, api_failure
from goppi.runtime import requests
from goppi.testing import Fault, ScriptedModel, call


@pytest.fixture
def clock(monkeypatch):
    """The waits between attempts move this clock, and take no time."""
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(requests, "time", SimpleNamespace(**vars(time) | {"monotonic": lambda: clock.now}))
    monkeypatch.setattr(requests, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    monkeypatch.setattr(Retries, "shared_delay", lambda *_: 0)  # That wait is the pacer's, and has its own tests.
    return clock


def failed(agent):
    with pytest.raises(RunError) as raised:
        agent.run("Hi")
    assert "\n" not in str(raised.value)
    return raised.value.run


@pytest.mark.parametrize("fault", [Fault.status(529), Fault.error_event()], ids=["status", "event"])
def test_a_minute_of_overload_is_ridden_out_by_default(clock, fault):
    model = ScriptedModel(lambda _: fault if clock.now < 60 else "ok")
    assert Agent(client=model).run("Hi").text == "ok"
    assert clock.now < 76 and model.request_count < 16


def test_endless_overload_fails_and_can_be_resumed(clock):
    agent = Agent(client=ScriptedModel(lambda _: Fault.status(529) if clock.now < 150 else "ok"))
    run = failed(agent)
    assert run.reason == "overloaded_error" and "tried" in run.detail and 120 <= clock.now <= 135
    assert agent.resume(run.id).text == "ok"


def test_each_turn_has_its_own_time_for_retries(clock, desk):
    wait = Fault.status(429, retry_after=50)
    script = [wait, wait, call("get_ticket", ticket_id="T-1"), wait, wait, "ok"]
    assert Agent(client=ScriptedModel(script), tools=desk).run("Hi").text == "ok"
    assert 200 <= clock.now < 202


def test_a_very_long_retry_after_fails_at_once_and_says_how_long(scripted):
    agent, _ = scripted([Fault.status(429, retry_after=3600)])
    assert "3600 seconds" in failed(agent).detail


@pytest.mark.parametrize(("first_delay", "tries", "most"), [(0.5, 1, 0.5), (0.5, 4, 4), (0.5, 5000, 15), (40, 1, 40)])
def test_backoff_doubles_with_jitter_up_to_a_ceiling(first_delay, tries, most):
    delays = {Retries(first_delay=first_delay).delay(Failure("connection", ""), tries, 0) for _ in range(50)}
    assert len(delays) > 40 and most / 2 <= min(delays) and max(delays) <= most


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": formatdate(1_000_030, usegmt=True)}, 30),
        *[({"retry-after": value}, 0) for value in ("", "soon", "a, b", "-3", "nan", "inf")],
    ],
)
def test_retry_after_in_each_form(headers, seconds, monkeypatch):
    monkeypatch.setattr("goppi.claude.errors.time", SimpleNamespace(time=lambda: 1_000_000))
    assert api_failure(429, headers, {}).retry_after == seconds


@pytest.mark.parametrize(
    ("status", "header", "retryable"),
    [(500, "false", False), (404, "true", True), (400, "true", False), (401, "true", False)],
)
def test_x_should_retry_overrides_all_but_400_and_401(status, header, retryable):
    assert api_failure(status, {"x-should-retry": header}, {}).retryable is retryable


@pytest.mark.parametrize(
    "fault",
    [
        *(
            Fault.status(429, error_code=f"{kind}_spend_limit_reached")
            for kind in ("enforced", "contract", "linked_organization")
        ),
        Fault.status(400, "You have reached your specified workspace API usage limits."),
        Fault.status(400, "Your credit balance is too low to access the API."),
    ],
)
def test_a_spend_limit_is_never_retried(scripted, fault):
    agent, model = scripted([fault], http=True)
    run = failed(agent)
    assert (run.reason, model.request_count) == ("spend_limit", 1) and "Claude Console" in run.detail


def test_a_ramp_limit_is_retried(scripted):
    agent, _ = scripted([Fault.status(429, error_code="ramp_limit_exceeded"), "ok"])
    assert agent.run("Hi").text == "ok"


@pytest.mark.parametrize("after", [None, "Half"])
def test_a_stall_is_retried(scripted, after):
    agent, _ = scripted([Fault.stall(after=after), "ok"], retries=Retries(stall=0.2, first_delay=0.001))
    run = agent.run("Hi")
    assert run.text == "ok" and run.broken_attempts[0].error.startswith("stall")


def test_an_error_event_is_retried_and_its_text_discarded(scripted):
    agent, model = scripted([Fault.error_event(after="Partial words"), "Whole", "Again"], http=True)
    events = list(agent.stream("Hi"))
    told = [getattr(event, "text", event.type) for event in events if event.type in ("text", "retry")]
    assert told == ["Partial words", "retry", "Whole"]
    run = events[-1].run
    assert run.text == "Whole" and "overloaded_error" in run.broken_attempts[0].error
    assert run.cost > run.turns[0].cost  # The broken attempt is paid for.
    agent.run("More", after=run)
    assert not any("Partial" in str(request.messages) for request in model.requests)


def test_a_retired_model_names_a_current_one():
    run = failed(Agent(model="claude-sonnet-4-5-20250929", client=ScriptedModel([])))
    assert "is retired; use a current model such as claude-sonnet-5-6" in run.detail
    assert len(run.broken_attempts) == 1


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (None, "set ANTHROPIC_API_KEY"),
        (" \n", "No API key"),
        ("a\nb", "copy it"),
        ("키", "copy it"),
        (b"k", "takes text"),
    ],
)
def test_a_missing_or_damaged_key_says_what_to_do(key, message):
    with pytest.raises(SetupError, match=message):
        Agent(base_url="http://127.0.0.1:9", api_key=key).run("Hi")


def test_the_key_and_address_can_come_from_the_environment(monkeypatch):
    seen = []
    with serve(gateway(ScriptedModel(["ok"]), seen)) as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", f"{KEY}\r\n")
        assert Agent().run("Hi").text == "ok"
    assert seen[0].headers["authorization"] == f"Bearer {KEY}"


def chain_of(error):
    while error:
        yield error
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("way", WAYS)
def test_the_key_reaches_no_journal_log_event_exception_or_repr(way, caplog):
    def environment() -> str:
        """Show the settings."""
        return f"API_KEY={KEY}"

    script = [call("environment"), Fault.disconnect(), Fault.status(500, KEY), Fault.status(401, f"{KEY} is wrong")]
    events = []

    async def main(url):
        async with agent_for(way, url, tools=[environment], store="runs.db") as agent:
            with pytest.raises(RunError) as raised:
                await agent.arun(f"My key is {KEY}", on_event=events.append)
            return repr(agent), raised.value

    with caplog.at_level(logging.DEBUG, "goppi"), serve(gateway(ScriptedModel(script), [])) as url:
        agent, error = asyncio.run(main(url))
    stored = b"".join(path.read_bytes() for path in Path().glob("runs.db*") if path.is_file()).decode("latin-1")
    assert "[redacted] is wrong" in str(error) and "API_KEY=[redacted]" in stored
    assert KEY not in f"{stored} {caplog.text} {events} {agent} {list(chain_of(error))} {error.run.to_dict()}"


@pytest.mark.parametrize(
    "answer",
    [
        lambda: web.Response(status=400, text=f"{'x ' * 140}{KEY} more"),
        lambda: web.json_response({"error": {"message": f"{'x ' * 490}{KEY} more"}}, status=400),
        lambda: web.json_response({"error": {"type": KEY, "message": "No"}}, status=400),
    ],
    ids=["cut page", "cut message", "type"],
)
def test_no_part_of_an_echoed_key_survives(answer):
    async def handle(_):
        return answer()

    with serve(handle) as url:
        run, _ = run_at("aiohttp", url)
    assert run.reason == "invalid_request_error" and KEY[:10] not in str(run.to_dict())


def test_a_token_that_the_client_fetches_is_redacted_too():
    async def main(url):
        async with anthropic.AsyncAnthropicFoundry(base_url=url, azure_ad_token_provider=lambda: KEY) as client:
            await Agent(client=client).arun("Hi")

    with (
        serve(gateway(ScriptedModel([Fault.status(401, f"{KEY} expired")]), [])) as url,
        pytest.raises(RunError, match=r"\[redacted\] expired"),
    ):
        asyncio.run(main(url))
