"""What is particular to each client of the SDK."""

import asyncio
import sys

import anthropic
import pytest
from aiohttp import web
from anthropic.lib.credentials import AccessToken
from test_stream import STOP, ending, start, text
from wire import CLIENTS, KEY, gateway, play, run_at, serve

from goppi import Agent, Retries, RunError, SetupError
from goppi.claude.models import BEDROCK, CLAUDE, FOUNDRY, VERTEX
from goppi.claude.transports import connect
from goppi.claude.transports.base import is_cloud
from goppi.testing import Fault, ScriptedModel
from goppi.testing.server import aws_frame

NOWHERE = "http://127.0.0.1:9"
OPTIONS = {
    "AsyncAnthropic": (CLAUDE, {"api_key": KEY}),
    "AsyncAnthropicAWS": (CLAUDE, {"api_key": KEY, "aws_region": "us-east-1", "workspace_id": "w"}),
    "AsyncAnthropicGoogleCloud": (CLAUDE, {"token_provider": lambda: KEY, "workspace_id": "w"}),
    "AsyncAnthropicBedrock": (BEDROCK, {"api_key": KEY, "aws_region": "us-east-1"}),
    "AsyncAnthropicBedrockMantle": (BEDROCK, {"api_key": KEY, "aws_region": "us-east-1"}),
    "AsyncAnthropicVertex": (VERTEX, {"access_token": KEY, "region": "global", "project_id": "dummy"}),
    "AsyncAnthropicFoundry": (FOUNDRY, {"api_key": KEY}),
}


def run_with(make_client, script):
    """The run, however it ended, and the requests that the server saw."""
    seen = []

    async def main(url):
        async with make_client(url) as client:
            try:
                return await Agent(client=client).arun("Hi")
            except RunError as error:
                return error.run

    with ScriptedModel(script) as model, serve(gateway(model, seen)) as url:
        return asyncio.run(main(url)), seen


@pytest.mark.parametrize("name", OPTIONS)
def test_each_client_and_its_subclasses_know_their_platform_and_get_a_reply(name):
    platform, options = OPTIONS[name]
    for kind in (getattr(anthropic, name), type("Ours", (getattr(anthropic, name),), {})):
        client = kind(base_url=NOWHERE, **options)
        transport = connect(client, None, None)
        assert transport.platform is platform
        assert is_cloud(client) == is_cloud(transport) == (platform is not CLAUDE)
    assert run_with(lambda url: kind(base_url=url, **options), ["ok"])[0].text == "ok"


@pytest.mark.parametrize(("region", "regional"), [("global", False), ("us-east5", True), ("eu", True)])
def test_a_vertex_client_says_whether_it_pays_a_regions_rates(region, regional):
    client = anthropic.AsyncAnthropicVertex(base_url=NOWHERE, region=region, project_id="dummy", access_token=KEY)
    assert connect(client, None, None).regional is regional


@pytest.mark.parametrize(("refusals", "status"), [(1, "done"), (2, "failed")])
def test_a_refused_federation_token_is_replaced_once(refusals, status):
    tokens = (f"token-number-{number}" for number in range(9))

    def make_client(url):
        return anthropic.AsyncAnthropic(base_url=url, credentials=lambda **_: AccessToken(next(tokens)))

    run, seen = run_with(make_client, [*[Fault.status(401)] * refusals, "ok"][:2])
    assert run.status == status
    assert [request.headers["authorization"] for request in seen] == ["Bearer token-number-0", "Bearer token-number-1"]


def test_pings_keep_a_quiet_reply_on_bedrock_from_looking_stalled():
    async def handle(request):
        response = web.StreamResponse(headers={"content-type": "application/vnd.amazon.eventstream"})
        await response.prepare(request)
        await response.write(aws_frame(start()))
        for _ in range(30):
            await asyncio.sleep(0.05)
            await response.write(aws_frame({"type": "ping"}))
        await response.write(b"".join(map(aws_frame, [*text("ok"), ending(), STOP])))
        return response

    play("bedrock", ["ok"])  # The first request loads botocore, which can take as long as the stall below.
    with serve(handle) as url:
        run, _ = run_at("bedrock", url, retries=Retries(seconds=0, stall=1))
    assert run.text == "ok"


def test_a_bedrock_client_without_botocore_names_the_extra_before_it_sends(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(SetupError, match=r"needs botocore: pip install 'goppi\[bedrock\]'"):
        run_with(CLIENTS["bedrock"], [])


@pytest.mark.parametrize(
    ("name", "options", "missing", "extra"),
    [
        ("Vertex", {"region": "global", "project_id": "dummy"}, "google.auth", "vertex"),
        (
            "BedrockMantle",
            {"aws_region": "r", "aws_access_key": "A", "aws_secret_key": "s"},
            "botocore.auth",
            "bedrock",
        ),
    ],
)
def test_a_package_that_a_client_needs_to_sign_in_names_the_extra(name, options, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    run, seen = run_with(lambda url: getattr(anthropic, f"AsyncAnthropic{name}")(base_url=url, **options), [])
    assert f"pip install 'goppi[{extra}]'" in run.detail and len(run.broken_attempts) == 1 and not seen
