"""Each way of reaching the API, pointed at a loopback server that speaks its dialect."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, suppress
from types import SimpleNamespace

import anthropic
from aiohttp import web

from goppi import Agent, Retries, RunError
from goppi.claude.stream import Reader
from goppi.testing import ScriptedModel
from goppi.testing.script import Disconnect, Head
from goppi.testing.server import aws_frame, serve_handler

KEY = "dummy-key-0123456789-abcdefghij"
QUICK = Retries(seconds=20, first_delay=0.001)
CLIENTS = {
    "sdk": lambda url, **more: anthropic.AsyncAnthropic(base_url=url, api_key=KEY, **more),
    "bedrock": lambda url, **more: anthropic.AsyncAnthropicBedrock(
        base_url=url,
        aws_region="us-east-1",
        aws_access_key="DUMMY",
        aws_secret_key="dummy",
        aws_session_token=KEY,
        **more,
    ),
    "vertex": lambda url, **more: anthropic.AsyncAnthropicVertex(
        base_url=url, region="us-east5", project_id="dummy", access_token=KEY, **more
    ),
    "foundry": lambda url, **more: anthropic.AsyncAnthropicFoundry(base_url=url, api_key=KEY, **more),
}
WAYS = ["aiohttp", *CLIENTS]


def sse(*events):
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events).encode()


def read(*chunks, status=200, headers=None, reader=None):
    reader = reader or Reader()
    reader.begin(status, headers or {"content-type": "text/event-stream"})
    for chunk in chunks:
        reader.feed(chunk)
    return reader.finish()


def gateway(model, seen, *, hold_open=False, tamper=bytes):
    """The scripted model behind the paths, bodies and framing of the Claude API, Bedrock and Vertex."""

    async def handle(request):
        body, betas = await request.json(), request.headers.get("anthropic-beta", "")
        seen.append(
            SimpleNamespace(
                path=request.path, headers=request.headers, peer=request.transport.get_extra_info("peername")
            )
        )
        if aws := request.path.endswith("/invoke-with-response-stream"):
            body |= {"model": request.path.split("/")[2], "stream": True}
            betas = ",".join(body.pop("anthropic_beta", ()))
        elif request.path.endswith(":streamRawPredict"):
            body["model"] = request.path.rpartition("/")[2].partition(":")[0]
        response = web.StreamResponse()
        try:
            async with aclosing(model.respond(json.dumps(body).encode(), {"anthropic-beta": betas})) as parts:
                async for part in parts:
                    if isinstance(part, Head):
                        response = web.StreamResponse(
                            status=part.status, headers=_aws_headers(part) if aws else part.headers
                        )
                        await response.prepare(request)
                    else:
                        await response.write(tamper(_aws_body(response.status, part) if aws else part))
            if hold_open:
                await asyncio.Event().wait()
        except Disconnect, ConnectionError:
            if request.transport:
                request.transport.close()
        return response

    return handle


def _aws_headers(head):
    headers = dict(head.headers)
    headers["x-amzn-requestid"] = headers.pop("request-id")
    return headers | ({"content-type": "application/vnd.amazon.eventstream"} if head.status == 200 else {})


def _aws_body(status, data):
    if status != 200:
        return json.dumps({"message": json.loads(data)["error"]["message"]}).encode()
    return b"".join(aws_frame(json.loads(line[5:])) for line in data.split(b"\n") if line.startswith(b"data:"))


def serve(handler):
    return serve_handler(handler, "/{path:.*}")


@asynccontextmanager
async def agent_for(way, url, client_options=None, **options):
    options = {"retries": QUICK, "store": ":memory:", **options}
    if way == "aiohttp":
        yield Agent(base_url=url, api_key=KEY, **options)
    else:
        async with CLIENTS[way](url, **client_options or {}) as client:
            yield Agent(client=client, **options)


def run_at(way, url, client_options=None, **options):
    """The run, however it ended, and its events."""
    events = []

    async def main():
        async with agent_for(way, url, client_options, **options) as agent:
            with suppress(RunError):
                await agent.arun("환불해 주세요", on_event=events.append)

    asyncio.run(main())
    return events[-1].run, events


def play(way, script, *, server=None, **options):
    seen = []
    with ScriptedModel(script) as model, serve(gateway(model, seen, **server or {})) as url:
        run, events = run_at(way, url, **options)
    return SimpleNamespace(run=run, events=events, model=model, seen=seen)
