"""The same error, as each cloud and gateway wraps and words it."""

import json

import pytest
from wire import read

from goppi.claude.errors import Failure

WORDS = "messages.2.content.0.image.source.base64: image exceeds 5 MB maximum"
OWN = {"type": "error", "error": {"type": "invalid_request_error", "message": WORDS}}
LITELLM = "litellm.BadRequestError: {}Exception - {}. Received Model Group=claude\nAvailable Model Group Fallbacks=None"
WRAPPED = {
    "claude": OWN,
    "vertex list": [OWN],
    "google": [{"error": {"code": 400, "message": WORDS, "status": "INVALID_ARGUMENT", "details": [{"@type": "x"}]}}],
    "google quoting": {"error": {"code": 400, "message": json.dumps(OWN), "status": "FAILED_PRECONDITION"}},
    "bedrock": {"message": WORDS},
    "bedrock prefix": {"Message": f"The model returned the following errors: {WORDS}"},
    "openrouter": {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": json.dumps(OWN)}}},
    "litellm": {"error": {"message": LITELLM.format("Anthropic", json.dumps(OWN)), "type": None, "code": "400"}},
    "litellm on bedrock": {"error": {"message": LITELLM.format("Bedrock", json.dumps({"message": WORDS}))}},
    "vllm": {"object": "error", "message": WORDS, "type": "BadRequestError", "code": 400},
    "ollama": {"error": WORDS},
    "fastapi": {"detail": WORDS},
    "fastify": {"statusCode": 400, "error": "Bad Request", "message": WORDS},
}


def failure_of(body, status=400):
    with pytest.raises(Failure) as raised:
        read(json.dumps(body).encode(), status=status, headers={"content-type": "application/json"})
    return raised.value


@pytest.mark.parametrize("shape", WRAPPED)
def test_a_wrapped_error_gives_the_apis_kind_and_the_inner_message(shape):
    failure = failure_of(WRAPPED[shape])
    assert (failure.kind, failure.message, failure.retryable) == ("invalid_request_error", WORDS, False)


@pytest.mark.parametrize(
    ("error", "kind", "retryable"),
    [
        ({"type": "validationException"}, "invalid_request_error", False),
        ({"type": "throttlingException"}, "rate_limit_error", True),
        ({"code": 400}, "invalid_request_error", False),
        ({"code": 502}, "api_error", True),
        ({"type": "overloaded_error"}, "overloaded_error", True),
    ],
)
def test_an_error_under_status_200_is_told_by_its_name_or_code(error, kind, retryable):
    failure = failure_of({"error": error | {"message": "No"}}, 200)
    assert (failure.kind, failure.retryable) == (kind, retryable)


def test_json_that_a_message_only_mentions_is_not_unwrapped():
    words = 'tools.0.input_schema: {"message": "hello"} is not valid'
    assert failure_of({"error": {"message": words}}).message == words


@pytest.mark.parametrize("body", [[], [[[]]], {"error": []}, {"error": {"type": [], "message": 7}}, {"message": "[1"}])
def test_an_error_of_no_known_shape_is_shown_as_it_is(body):
    failure = failure_of(body)
    assert failure.kind == "invalid_request_error" and failure.message in str(body)


@pytest.mark.parametrize(
    "error",
    [
        {"message": "prompt is too long: 213462 tokens > 200000 maximum"},
        {"message": "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"},
        {"message": "Input is too long for requested model."},
        {"message": "too many total text bytes: 9100000 > 9000000"},
        {"message": "This endpoint's maximum context length is 200000 tokens. However, you requested about 250000."},
        {"message": "litellm.ContextWindowExceededError: the prompt does not fit"},
        {"message": "The decoder prompt (length 9000) is longer than the maximum model length of 8192."},
        {"message": "The input (9000 tokens) is longer than the model's context length (8192 tokens)."},
        {"message": "the request exceeds the available context size, try increasing it"},
        {"message": "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)"},
        {"message": "Request payload size exceeds the limit: 31457280 bytes."},
        {"message": "입력이 너무 깁니다", "code": "context_length_exceeded"},
        {"message": "No", "type": "exceed_context_size_error", "code": 400},
        {"message": "litellm.ContextWindowExceededError: AnthropicError - " + json.dumps({"message": "Too much"})},
    ],
)
def test_an_overflow_is_known_in_any_servers_words(error):
    assert failure_of({"error": error}).is_too_long


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (429, "Too many tokens, please wait before trying again."),
        (429, "This would exceed your rate limit. Reduce the prompt, or it is the maximum prompt length a minute."),
        (400, "tools.3.custom.name: String should have at most 128 characters"),
        (400, "Invalid 'tools[0].name': string too long. Expected a string with maximum length 64."),
        (400, "messages.1.content.0.tool_use.name: input is too long"),
        (400, "max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens"),
    ],
)
def test_a_rate_limit_or_one_long_field_is_no_overflow(status, words):
    assert not failure_of({"error": {"message": words}}, status).is_too_long
