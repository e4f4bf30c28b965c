"""The stand-in's rules against real traffic of the Claude API, from the folder that GOPPI_RECORDINGS names."""

import json
import os
from pathlib import Path
from typing import get_args

import pytest
from anthropic.types import AnthropicBetaParam
from raw_requests import ask, assistant, said, user

from goppi.claude.models import is_retired
from goppi.claude.stream import Reader
from goppi.testing import ScriptedModel

FOLDER = os.environ.get("GOPPI_RECORDINGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="GOPPI_RECORDINGS is not set")

EVERY_BETA = ",".join(get_args(get_args(AnthropicBetaParam)[1]))  # Most recordings have lost their headers.
OF_THE_OLD_VERSION = ("temperature", "top_p", "top_k")


@pytest.fixture(scope="module")
def exchanges():
    return [
        (f"{path.stem}[{number}]", exchange["request"]["body"], exchange["response"])
        for path in sorted(Path(FOLDER).glob("*.json"))
        for number, exchange in enumerate(json.loads(path.read_bytes())["exchanges"])
    ]


def verdict(request):
    """What the stand-in says to a recorded request, without the parts that it cannot judge or that are outdated."""
    fields = {name: value for name, value in request.items() if name not in (*OF_THE_OLD_VERSION, "stream")}
    fields["messages"] = list(map(unsigned, request["messages"]))
    if is_retired(request["model"]):
        fields["model"] = "claude-haiku-4-5"  # The last model of their kind.
    return said(ask(ScriptedModel(lambda _: "ok"), betas=EVERY_BETA, **fields))


def unsigned(message):
    """The stand-in cannot check the API's signatures, but it accepts any redacted thinking."""
    if not isinstance(message.get("content"), list):
        return message
    redacted = {"type": "redacted_thinking", "data": "x"}
    return message | {"content": [redacted if block["type"] == "thinking" else block for block in message["content"]]}


def reply_in(response):
    if "body" in response:
        return response["body"]
    reader = Reader()
    reader.begin(200, {"content-type": "text/event-stream"})
    reader.feed(response["sse"].encode())
    return reader.finish()


def test_no_request_that_the_api_accepted_is_refused(exchanges):
    verdicts = {name: verdict(request) for name, request, response in exchanges if response["status"] == 200}
    assert verdicts
    assert {name: words for name, words in verdicts.items() if words} == {}


def test_each_finished_reply_can_be_sent_back_with_its_citations(exchanges):
    verdicts, citations = {}, 0
    for name, request, response in exchanges:
        if response["status"] == 200 and (reply := reply_in(response))["stop_reason"] == "end_turn":
            citations += sum(len(block.get("citations") or ()) for block in reply["content"])
            messages = [*request["messages"], assistant(reply["content"]), user("Thanks")]
            verdicts[name] = verdict(request | {"messages": messages})
    assert citations
    assert {name: words for name, words in verdicts.items() if words} == {}


def test_a_request_that_the_api_refused_gets_the_same_words(exchanges):
    refused = [(request, said(response["body"])) for _, request, response in exchanges if response["status"] == 400]
    assert refused
    for request, words in refused:
        if "Input tag 'file'" in words:  # The Claude API has since learnt to take files, and the clouds have not.
            on_a_cloud = said(ask(ScriptedModel([], platform="bedrock"), **request))
            assert on_a_cloud == words.removesuffix(", 'url'")
        else:
            assert verdict(request) == words
