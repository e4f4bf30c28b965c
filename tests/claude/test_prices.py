import re
from dataclasses import astuple
from datetime import UTC, datetime

import pytest
from pytest import approx

from goppi import Rates, SetupError
from goppi.claude.models import MODELS
from goppi.claude.prices import Pricer, tariff
from goppi.testing import Reply

M = 1_000_000
JANUARY_2027 = datetime(2027, 1, 2, tzinfo=UTC).timestamp()
PUBLISHED = {  # Input, output, cache read, and cache write for five minutes and for an hour.
    "fable-5-2 mythos-5-2": (8, 40, 0.2, 10, 16),
    "fable-5-1": (10, 50, 0.25, 12.5, 20),
    "fable-5": (10, 50, 1, 12.5, 20),
    "opus-5-6 opus-5-5": (4, 20, 0.2, 5, 8),
    "opus-5 opus-4-8 opus-4-7 opus-4-6 opus-4-5": (5, 25, 0.5, 6.25, 10),
    "sonnet-5-6 sonnet-5-5": (2, 10, 0.1, 2.5, 4),
    "sonnet-5": (2, 10, 0.2, 2.5, 4),
    "sonnet-4-6": (3, 15, 0.3, 3.75, 6),
    "haiku-5-5": (0.1, 0.5, 0.01, 0.125, 0.2),
    "haiku-4-5": (1, 5, 0.1, 1.25, 2),
}


def cost(model, own=None, **usage):
    return Pricer(model, own).bill(usage).cost


def test_every_model_has_its_published_rates():
    expected = {f"claude-{name}": (*rates, 0.01) for names, rates in PUBLISHED.items() for name in names.split()}
    assert {model: astuple(tariff(model, at=JANUARY_2027).rates(0)) for model in MODELS} == expected


def test_cache_writes_are_priced_by_their_lifetime(scripted):
    split = {"ephemeral_5m_input_tokens": 600_000, "ephemeral_1h_input_tokens": 400_000}
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": M, "cache_creation": split}
    agent, _ = scripted([Reply("ok", usage=usage)], model="claude-opus-5", http=True)
    assert agent.run("Hi").cost == approx(7.75)


def test_cached_tokens_count_toward_the_tier_that_reprices_everything():
    usage = {"cache_read_input_tokens": 99_000, "output_tokens": 1000}
    assert cost("claude-haiku-5-5", input_tokens=1000, **usage) == approx((100 + 990 + 500) / M)
    assert cost("claude-haiku-5-5", input_tokens=1001, **usage) == approx((500.5 + 4950 + 2500) / M)


def test_the_price_is_that_of_the_day():
    days = [datetime(2026, 3, day, 12, tzinfo=UTC).timestamp() for day in (12, 13)]
    assert [tariff("claude-opus-4-6", at=day).rates(300_000).input for day in days] == [10, 5]


def test_iterations_are_priced_each_at_its_own_model():
    iterations = [
        {"type": "compaction", "input_tokens": M},
        {"type": "message", "input_tokens": 1000, "output_tokens": 100},
        {"type": "advisor_message", "model": "claude-opus-5", "output_tokens": M},
    ]
    usage = {"input_tokens": 1000, "iterations": iterations, "server_tool_use": {"web_search_requests": 3}}
    bill = Pricer("claude-sonnet-5-6").bill(usage)
    assert bill.cost == approx(2 + 0.003 + 25 + 0.03)
    assert (bill.usage.input, bill.usage.web_searches, bill.context_tokens) == (M + 1000, 3, 1100)


@pytest.mark.parametrize(("model", "dollars"), [("fable-5-2", 96), ("opus-5-5", 48), ("opus-5", 60)])
def test_fast_mode_doubles_the_price(model, dollars):
    assert cost(f"claude-{model}", input_tokens=M, output_tokens=M, speed="fast") == approx(dollars)


def test_us_only_inference_adds_a_tenth_to_tokens_alone():
    searches = {"web_search_requests": 100}
    assert cost("claude-opus-5", input_tokens=M, inference_geo="us", server_tool_use=searches) == approx(5.5 + 1)


@pytest.mark.parametrize("speed", ["standard", "fast"])
@pytest.mark.parametrize("model", ["claude-sonnet-5-7", "claude-mythos-5", "local.gguf", "us.anthropic.claude-new-9"])
def test_an_unknown_model_is_estimated_at_no_less_than_any_known_one(model, speed):
    for count in ("input_tokens", "output_tokens", "cache_creation_input_tokens"):
        usage = {count: M, "speed": speed}
        bill = Pricer(model).bill(usage)
        assert bill.estimated and bill.cost >= max(cost(known, **usage) for known in MODELS)


@pytest.mark.parametrize(
    ("model", "dollars"),
    [
        ("claude-haiku-4-5-20251001", 1),
        ("claude-haiku-4-5@20251001", 1),
        ("global.anthropic.claude-sonnet-5-6", 2),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", 1.1),
        ("arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-sonnet-5-6", 2.2),
    ],
)
def test_dated_and_cloud_ids_have_their_rates(model, dollars):
    assert cost(model, input_tokens=M) == approx(dollars)


@pytest.mark.parametrize("model", MODELS)
def test_openrouters_spelling_has_the_models_own_rates(model):
    dotted = re.sub(r"(\d)-(\d)", r"\1.\2", model)
    assert tariff(f"anthropic/{dotted}") == tariff(f"openrouter/anthropic/{dotted}:thinking") == tariff(model)


@pytest.mark.parametrize(
    ("model", "dollars"),
    [
        ("anthropic/claude-4.5-sonnet-20250929", 3),
        ("anthropic/claude-opus-5-fast", 10),
        ("~anthropic/claude-opus-latest", 4),
        ("vertex_ai/claude-sonnet-4-5@20250929", 3),
        ("bedrock/eu.anthropic.claude-sonnet-4-5-20250929-v1:0", 3.3),
        ("databricks-claude-sonnet-4-6", 3),
        ("Claude-Sonnet-5.6[1m]", 2),
        ("claude-sonnet-4-0", 3),
        ("claude-opus-4@20250514", 15),
        ("claude-3-5-sonnet-v2@20241022", 3),
        ("anthropic/claude-3.5-haiku", 0.8),
    ],
)
def test_gateways_spellings_and_older_models_have_their_rates(model, dollars):
    prices = tariff(model, at=JANUARY_2027)
    assert (prices.rates(0).input, prices.estimated) == (approx(dollars), False)


@pytest.mark.parametrize(("model", "factor"), [("claude-sonnet-5-6", 1.1), ("claude-opus-4-1@20250805", 1)])
def test_a_region_of_vertex_adds_a_tenth_to_the_tokens_of_newer_models(model, factor):
    tokens = {"input_tokens": 1000, "output_tokens": 1000, "cache_read_input_tokens": 1000}
    bill = Pricer(model, regional=True).bill(tokens | {"server_tool_use": {"web_search_requests": 1}})
    assert bill.cost == approx(cost(model, **tokens) * factor + 0.01)


def reply(model="claude-sonnet-5-6", stop_reason="end_turn", content=(), category=None, **usage):
    usage = {"input_tokens": M, "output_tokens": 0} | usage
    details = {"type": "refusal", "category": category}
    return {"model": model, "stop_reason": stop_reason, "stop_details": details, "content": content, "usage": usage}


@pytest.mark.parametrize(
    ("asked", "own", "replied", "dollars", "estimated"),
    [
        ("claude-sonnet-5-6", None, "claude-opus-5-6", 4, False),
        ("claude-opus-5-6", None, "anthropic/claude-haiku-4.5", 1, False),
        ("claude-sonnet-5-6", Rates(7, 7), "claude-opus-5-6", 4, False),
        ("claude-sonnet-5-6", Rates(7, 7), "claude-sonnet-5-6-20261201", 7, False),
        ("us.anthropic.claude-sonnet-5-6", None, "claude-sonnet-5-6", 2.2, False),
        ("my-deployment", None, "claude-sonnet-5-6", 2, False),
        ("claude-production", Rates(7, 7), "claude-sonnet-5-6", 7, False),
        ("claude-sonnet-5-6", None, "claude-production", 2, True),
    ],
)
def test_a_reply_is_billed_at_the_rates_of_the_model_that_gave_it(asked, own, replied, dollars, estimated):
    iterations = [{"type": "message", "model": replied, "input_tokens": M}]
    for message in (reply(replied), reply(replied, iterations=iterations)):
        bill = Pricer(asked, own).bill_reply(message)
        assert (bill.cost, bill.estimated) == (approx(dollars), estimated)


@pytest.mark.parametrize(
    ("fields", "is_free"),
    [
        ({}, True),
        ({"category": "cyber", "output_tokens": 1}, True),
        ({"input_tokens": 0}, True),
        *(({"category": category}, False) for category in ("bio", "frontier_llm", "reasoning_extraction")),
        ({"category": "cyber", "content": [{"type": "text", "text": "First"}]}, False),
        ({"category": "cyber", "output_tokens": 50}, False),
    ],
)
def test_a_refusal_before_any_output_is_free_but_for_three_categories(fields, is_free):
    bill = Pricer("claude-sonnet-5-6").bill_reply(reply(stop_reason="refusal", **fields))
    assert (bill.unbilled, bill.cost == 0) == (is_free, is_free)


@pytest.mark.parametrize(("category", "output", "dollars"), [("cyber", 0, 5), ("bio", 0, 13), ("cyber", M, 53)])
def test_an_attempt_that_a_fallback_replaced_is_billed_like_any_refusal(category, output, dollars):
    iterations = [
        {"type": "message", "model": "claude-fable-5-2", "input_tokens": M, "output_tokens": output},
        {"type": "fallback_message", "model": "claude-opus-5", "input_tokens": M},
    ]
    content = [{"type": "fallback", "trigger": {"type": "refusal", "category": category}}]
    bill = Pricer("claude-fable-5-2").bill_reply(reply("claude-opus-5", content=content, iterations=iterations))
    assert bill.cost == approx(dollars)


def test_own_rates_replace_the_estimate(scripted):
    reply = Reply("ok", usage={"input_tokens": M, "output_tokens": 1000, "cache_read_input_tokens": M})
    agent, _ = scripted([reply], model="local.gguf", rates=Rates(1, 3))
    run = agent.run("Hi")
    assert run.cost == approx(1.103) and not run.cost_is_estimate


def test_an_iteration_under_another_id_of_the_same_model_keeps_its_rates():
    iterations = [{"type": "message", "model": "claude-haiku-4-5-20251001", "input_tokens": M}]
    assert cost("claude-haiku-4-5", Rates(7, 7), iterations=iterations) == approx(7)
    assert cost("us.anthropic.claude-haiku-4-5-20251001-v1:0", iterations=iterations) == approx(1.1)


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), None, "3"])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(SetupError, match="output="):
        Rates(1, rate)
