import base64
from collections.abc import Iterator
from typing import Literal

import pydantic
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from media import png

from goppi import Agent, Limits, RunError, SetupError
from goppi.claude.models import MODELS, is_retired, lookup, plain_id
from goppi.testing import call

ADAPTIVE = {"type": "adaptive", "display": "summarized"}
BUDGET = {"type": "enabled", "budget_tokens": 16_000}
OFF = {"type": "disabled"}
SENT = {  # Effort for "xhigh"; thinking for True, for False, and for False at "xhigh"; a task budget; a forced choice.
    "opus-5-6 sonnet-5-6 fable-5-2 mythos-5-2 fable-5-1 opus-5-5": ("xhigh", ADAPTIVE, None, None, True, False),
    "sonnet-5-5": ("xhigh", ADAPTIVE, {"type": "between_tools"}, None, True, False),
    "haiku-5-5 opus-5": ("xhigh", ADAPTIVE, OFF, None, True, True),
    "fable-5": ("xhigh", ADAPTIVE, None, None, True, True),
    "sonnet-5": ("xhigh", ADAPTIVE, OFF, OFF, False, True),
    "opus-4-8 opus-4-7 future-9": ("xhigh", ADAPTIVE, OFF, OFF, True, True),
    "opus-4-6 sonnet-4-6": ("high", ADAPTIVE, OFF, OFF, False, True),
    "opus-4-5": ("high", BUDGET, OFF, OFF, False, True),
    "haiku-4-5": (None, BUDGET, OFF, OFF, False, True),
}
EXPECTED = {f"claude-{name}": row for names, row in SENT.items() for name in names.split()}


@pytest.mark.parametrize("model", [*MODELS, "claude-future-9"])
def test_a_model_is_sent_only_what_it_accepts(scripted, desk, model):
    def body(**options):
        agent, stand_in = scripted(["ok"], model=model, store=":memory:", **options)
        agent.run("Hi")
        return stand_in.requests[0].body

    assert body().keys() == {"model", "stream", "messages", "max_tokens", "diagnostics"}
    rich = body(effort="xhigh", thinking=True, limits=Limits(tokens=30_000))
    config = rich.get("output_config", {})
    try:
        forced = bool(Agent(model=model, tools=desk, request={"tool_choice": {"type": "any"}}))
    except SetupError:
        forced = False
    off, off_when_high = body(thinking=False).get("thinking"), body(thinking=False, effort="xhigh").get("thinking")
    assert (config.get("effort"), rich["thinking"], off, off_when_high, "task_budget" in config, forced) == EXPECTED[
        model
    ]


@pytest.mark.parametrize(("model", "most"), [("haiku-4-5", 64_000), ("sonnet-5-6", 128_000), ("future-9", 200_000)])
def test_max_tokens_is_lowered_to_what_a_known_model_has(scripted, model, most):
    agent, stand_in = scripted(["ok"], model=f"claude-{model}", max_tokens=200_000, limits=Limits(usd=100))
    agent.run("Hi")
    assert stand_in.requests[0].body["max_tokens"] == most


@pytest.mark.parametrize(
    "form", ["{}-20251001", "{}@20251001", "{}-latest", "us.anthropic.{}-20251001-v1:0", "anthropic.{}-v1"]
)
def test_dated_and_cloud_ids_find_their_model(form):
    assert lookup(form.format("claude-haiku-4-5")) == MODELS["claude-haiku-4-5"]
    assert not lookup(form.format("claude-opus-5-9")).known


@pytest.mark.parametrize(
    "model",
    ["claude-sonnet-4-5@20250929", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "anthropic/claude-sonnet-4.5"],
)
def test_a_retired_model_that_a_cloud_still_lists_is_not_taken_for_a_future_one(model):
    row = lookup(model)
    assert (row.known, row.window, row.max_output, row.thinking) == (True, 200_000, 64_000, "budget")
    assert not (row.efforts or row.task_budget or row.compacts or row.system_role)


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ("anthropic/claude-sonnet-5.6", "claude-sonnet-5-6"),
        ("anthropic/claude-4.5-haiku-20251001", "claude-haiku-4-5"),
        ("anthropic/claude-opus-4.8-fast", "claude-opus-4-8"),
        ("anthropic/claude-3.7-sonnet:thinking", "claude-3-7-sonnet"),
        ("claude-opus-4-0", "claude-opus-4"),
        ("Qwen2.5-7B.gguf", "Qwen2.5-7B.gguf"),
    ],
)
def test_a_gateways_spelling_names_the_same_model(spelling, plain):
    assert plain_id(spelling) == plain and lookup(spelling).known == plain.startswith("claude")


def test_bedrock_has_the_narrower_strict_limits():
    assert [lookup(f"{prefix}claude-sonnet-5-6").strict.tools for prefix in ("", "us.anthropic.")] == [256, 20]


def test_retired_models_are_told_from_current_ones():
    retired = ["sonnet-4-5", "opus-4-1-20250805", "opus-4-20250514", "sonnet-4-0", "3-5-haiku-latest"]
    assert all(is_retired(f"claude-{name}") for name in retired)
    assert not any(map(is_retired, MODELS))


class Verdict(pydantic.BaseModel):
    status: Literal["open", "closed"]


def walked(value):
    """pydantic checks an `Iterable` only as it is read, and drops the keywords of a schema."""
    if isinstance(value, dict):
        return {key: walked(item) for key, item in value.items() if key != "input_schema"}
    return [walked(item) for item in value] if isinstance(value, list | Iterator) else value


def test_request_bodies_hold_against_the_sdks_types(scripted, desk):
    def screenshot() -> dict:
        """Show the screen."""
        data = base64.b64encode(png()).decode()
        return [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}]

    calls = ["Looking.", call("get_ticket", ticket_id="T-1"), call("screenshot"), call("missing")]
    agent, model = scripted(
        [calls, call("add_note", text="메모"), '{"status": "open"}'],
        system="Be brief.",
        tools=[*desk, screenshot, {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}],
        output=Verdict,
        effort="high",
        thinking=True,
        cache="1h",
        limits=Limits(turns=2, tokens=30_000),
    )
    with pytest.raises(RunError):  # The last request is the summary's, with `tool_choice`.
        agent.run("Hi", context="It is Monday.")
    adapter = pydantic.TypeAdapter(MessageCreateParamsStreaming)
    assert len(model.requests) == 3
    for request in model.requests:
        assert walked(adapter.validate_python(request.body)) == walked(request.body)  # Unknown fields drop out.
