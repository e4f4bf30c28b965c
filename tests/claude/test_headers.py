"""Extra headers, from `headers=` and from the environment, on each transport."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from wire import CLIENTS, KEY, WAYS, gateway, play, serve

from goppi import Agent, RunError, SetupError
from goppi.claude.transports import connect
from goppi.testing import Fault, ScriptedModel

WORKSPACE = "anthropic-workspace-id"
SECRET = "gateway-secret-0123456789"
NOWHERE = "http://127.0.0.1:9"


def exchange(way, headers, script=("ok",), key=KEY, **options):
    """The run, the headers that arrived, and the scripted model."""
    seen = []

    async def main(url):
        async with AsyncExitStack() as stack:
            client = None if way == "aiohttp" else await stack.enter_async_context(CLIENTS[way](url))
            try:
                return await Agent(client=connect(client, url, key, headers), **options).arun("Hi")
            except RunError as error:
                return error.run

    with ScriptedModel(list(script)) as model, serve(gateway(model, seen)) as url:
        return asyncio.run(main(url)), seen[0].headers, model


@pytest.mark.parametrize("way", WAYS)
def test_given_headers_win_over_the_environments_and_betas_add_up(way, monkeypatch):
    lines = f"{WORKSPACE}: wrkspc_1\r\n\nno colon\n X-Team : a:b \nAnthropic-Beta: first"
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", lines)
    headers = {"Anthropic-Workspace-Id": "wrkspc_2", "anthropic-beta": "second, first"}
    _, arrived, model = exchange(way, headers, betas=["third"])
    assert (arrived.getall(WORKSPACE), arrived["x-team"]) == (["wrkspc_2"], "a:b")
    assert model.requests[0].betas == ["first", "second", "third"]


def test_a_header_can_stand_in_for_the_key():
    run, arrived, _ = exchange("aiohttp", {"x-api-key": SECRET}, key=None)
    assert (run.text, arrived["x-api-key"], "authorization" in arrived) == ("ok", SECRET, False)


@pytest.mark.parametrize("way", ["aiohttp", "sdk"])
@pytest.mark.parametrize("source", ["argument", "environment"])
@pytest.mark.parametrize(("name", "value"), [("X-LiteLLM-Api-Key", SECRET), ("x-gateway", f"Bearer {SECRET}")])
def test_a_secret_in_a_header_is_redacted_and_a_workspace_is_not(way, source, name, value, monkeypatch):
    headers = {name: value, WORKSPACE: "wrkspc_0123456789"}
    if source == "environment":
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "\n".join(map(": ".join, headers.items())))
        headers = None
    run, _, _ = exchange(way, headers, [Fault.status(403, f"{SECRET} may not use wrkspc_0123456789")])
    assert "[redacted] may not use wrkspc_0123456789" in run.detail


@pytest.mark.parametrize(
    "headers",
    [
        {"a": f"{SECRET}\r\nb: c"},
        {"a": "\0"},
        {f"key: {SECRET}": ""},
        {"": "a"},
        {"a": 1},
        {"Content-Length": "1"},
        "a",
    ],
)
def test_a_bad_header_is_refused_without_showing_its_value(headers):
    with pytest.raises(SetupError, match="headers=") as raised:
        connect(None, NOWHERE, KEY, headers)
    assert SECRET not in str(raised.value)


def test_a_bad_header_in_the_environment_names_the_variable(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "two words: a")
    with pytest.raises(SetupError, match="ANTHROPIC_CUSTOM_HEADERS"):
        connect(None, NOWHERE, KEY)


@pytest.mark.parametrize("way", ["aiohttp", "sdk"])
def test_each_workspace_has_its_own_cache_and_rate_limits(way):
    def account(workspace):
        client = None if way == "aiohttp" else CLIENTS[way](NOWHERE)
        return connect(client, NOWHERE, KEY, {WORKSPACE: workspace}).account

    assert account("a") == account("a") != account("b")


def test_a_key_without_a_workspace_is_told_what_to_set():
    detail = play("aiohttp", [Fault.status(400, f"{WORKSPACE} is required for this API key")]).run.detail
    assert f'Agent(headers={{"{WORKSPACE}"' in detail and f'ANTHROPIC_CUSTOM_HEADERS="{WORKSPACE}: ' in detail
