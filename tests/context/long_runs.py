"""Prompts, tools and scripts of known sizes, and shorthands for reading what the stand-in saw."""

import pytest

from goppi import tool
from goppi.testing import call

SONNET, HAIKU, OLD_HAIKU = "claude-sonnet-5-6", "claude-haiku-5-5", "claude-haiku-4-5"


def filler(tokens, word="abc"):
    return f"{word} " * (4 * tokens // (len(word) + 1))


SYSTEM = "You work at a help desk. Follow the policy.\n" + filler(5_000, "policy")


@tool(effect="read")
def page(number: int, tokens: int = 1_000) -> str:
    """Read a page."""
    return f"page {number}: {filler(tokens)}"


def reading(pages, tokens=1_000):
    return [*(call("page", number=number, tokens=tokens) for number in range(pages)), "done"]


def turns_of(model):
    return [request for request in model.requests if not (request.is_renewal or request.wants_summary)]


def summaries_of(model):
    return [request for request in model.requests if request.wants_summary]


def blocks(request):
    return [block for message in request.messages for block in message["content"]]


def markers(request):
    everything = [*request.body.get("tools", ()), *request.body.get("system", ()), *blocks(request)]
    return [block for block in everything if "cache_control" in block]


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


def assert_billed(model, *runs):
    assert sum(run.cost for run in runs) == pytest.approx(model.bill, rel=1e-9)
    assert sum((run.usage for run in runs[1:]), runs[0].usage) == model.usage


def assert_written_once(run):
    """Each turn reads all that the one before it sent."""
    for before, turn in zip(run.turns, run.turns[1:], strict=False):
        assert turn.usage.cache_read == before.usage.prompt and turn.usage.input == 0
