"""Real traffic of the Claude API, from the folder that GOPPI_RECORDINGS names."""

import json
import os
import random
from pathlib import Path

import httpx2
import pytest
from anthropic.lib.streaming._beta_messages import accumulate_event
from wire import read, sse

from goppi.claude.errors import Failure
from goppi.claude.models import lookup
from goppi.claude.prices import Pricer, read_usage
from goppi.claude.stream import Reader
from goppi.core import sizes
from goppi.core.values import as_blocks, encode
from goppi.testing import rules
from goppi.testing.history import check_history
from goppi.testing.replies import stream_events
from goppi.testing.rules import Refused

FOLDER = os.environ.get("GOPPI_RECORDINGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="GOPPI_RECORDINGS is not set")


@pytest.fixture(scope="module")
def exchanges():
    found = [
        (f"{path.stem}[{number}]", exchange["request"]["body"], exchange["response"])
        for path in sorted(Path(FOLDER).glob("*.json"))
        for number, exchange in enumerate(json.loads(path.read_bytes())["exchanges"])
    ]
    assert found, f"{FOLDER} holds no recordings"
    return found


@pytest.fixture(scope="module")
def accepted(exchanges):
    """Each accepted request, with the reply as it was recorded or as the SDK assembles it, and as a stream."""
    return [
        (
            name,
            request,
            *((by_the_sdk(r["sse"]), r["sse"].encode()) if "sse" in r else (r["body"], sse(*stream_events(r["body"])))),
        )
        for name, request, r in exchanges
        if r["status"] == 200
    ]


def by_the_sdk(stream):
    message, buffers = None, {}
    for line in stream.split("\n"):
        if line.startswith("data:") and (event := json.loads(line[5:]))["type"] != "ping":
            message = accumulate_event(
                event=event, current_snapshot=message, json_bufs=buffers, request_headers=httpx2.Headers()
            )
    return message.to_dict(mode="json", warnings=False)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def splits(data, seed):
    chance = random.Random(seed)
    yield [data]
    for count in (1, 10, 100, 1000):
        cuts = sorted(chance.sample(range(len(data)), min(count, len(data))))
        yield [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_every_reply_assembles_however_its_stream_is_split(accepted):
    for name, _, expected, stream in accepted:
        for chunks in splits(stream, name):
            texts, calls = [], []
            reader = Reader(texts.append, None, lambda block, _, calls=calls: calls.append(block))
            message = read(*chunks, reader=reader)
            assert without_nulls(message) == without_nulls(expected), name
            assert "".join(texts) == "".join(b["text"] for b in expected["content"] if b["type"] == "text"), name
            assert calls == [block for block in expected["content"] if block["type"] == "tool_use"], name


def test_every_json_response_gives_its_message_or_its_error(exchanges):
    for name, _, response in exchanges:
        status, body = response["status"], response.get("body")
        for chunks in splits(json.dumps(body).encode(), name) if body else ():
            if status == 200:
                assert read(*chunks, headers=response["headers"]) == body, name
                continue
            with pytest.raises(Failure) as raised:
                read(*chunks, status=status, headers=response["headers"])
            failure = raised.value
            assert (failure.kind, failure.message) == (body["error"]["type"], body["error"]["message"]), name
            assert (failure.status, failure.retryable, failure.billable) == (status, status == 429, False), name


def test_every_reply_costs_what_the_price_library_says(accepted):
    from genai_prices import extract_usage

    for name, request, message, _ in accepted:
        if len(message["usage"].get("iterations") or ()) <= 1:  # The library leaves the others out.
            expected = extract_usage(message, provider_id="anthropic").calc_price().total_price
            bill = Pricer(request["model"]).bill(message["usage"])
            assert bill.cost == pytest.approx(float(expected)) and not bill.estimated, name


def uses_the_server(request):
    """With server tools the prompt grows during the request, and a quote reserves for that separately."""
    return request.get("mcp_servers") or any(
        tool.get("allowed_callers") or not tool.get("type", "custom").startswith(("custom", "memory"))
        for tool in request.get("tools", ())
    )


def test_no_prompt_has_more_tokens_than_its_bound(accepted):
    plain = [(name, request, message) for name, request, message, _ in accepted if not uses_the_server(request)]
    assert len(plain) > len(accepted) / 2
    for name, request, message in plain:
        blocks = [block for turn in request["messages"] for block in as_blocks(turn.get("content") or [])]
        built_in = sum(tool.get("type", "custom") != "custom" for tool in request.get("tools", ()))
        bound = sizes.token_bound(blocks, len(encode(request))) + built_in * sizes.BUILT_IN_TOOL
        assert read_usage(message["usage"]).prompt <= bound + sizes.REQUEST_OVERHEAD, name


def test_the_stand_in_accepts_the_histories_that_the_api_did(accepted):
    for name, request, *_ in accepted:
        try:
            check_history(request, lookup(request["model"]))
            rules.check_tools(request, lookup(request["model"]))
        except Refused as refusal:
            # The API let an id recur in a later reply. Users report a 400 for that, so the stand-in stays stricter.
            assert name.startswith("cross-provider-gemini") and "ids must be unique" in str(refusal), name


def test_the_stand_in_refuses_the_histories_and_efforts_that_the_api_did(exchanges):
    refused = [
        request
        for _, request, response in exchanges
        if response["status"] == 400 and "Input tag 'file'" not in response["body"]["error"]["message"]  # Needs a beta.
    ]
    assert refused
    for request in refused:
        with pytest.raises(Refused, match=r"effort|unexpected `tool_use_id`"):
            check_history(request, lookup(request["model"]))
            rules.check_parameters(request, [], lookup(request["model"]))
