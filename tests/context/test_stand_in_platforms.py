"""What the stand-in refuses on each platform, for each account and on a test's own orders."""

import asyncio
import json

import anthropic
import pytest
from long_runs import OLD_HAIKU, SONNET, filler
from raw_requests import FORMAT, LOOK, MARK, TOOL, ask, assistant, exchange, result, said, text, user

from goppi import Agent, Retries, RunError
from goppi.claude.errors import Failure
from goppi.claude.stream import Reader
from goppi.claude.transports import connect
from goppi.core.values import encode
from goppi.testing import Fault, Reply, ScriptedModel, call, fallback, thinking

STRICT_TOOL = TOOL | {"strict": True, "input_schema": FORMAT["output_config"]["format"]["schema"]}
STRICT = {"tools": [STRICT_TOOL]}
HELLO = {"model": SONNET, "max_tokens": 100, "stream": True, "messages": [user("Hi")]}
CLIENTS = {
    "claude": lambda url: anthropic.AsyncAnthropic(base_url=url, api_key="dummy"),
    "bedrock": lambda url: anthropic.AsyncAnthropicBedrock(base_url=url, aws_region="us-east-1", api_key="dummy"),
    "vertex": lambda url: anthropic.AsyncAnthropicVertex(
        base_url=url, region="us-east5", project_id="dummy", access_token="dummy"
    ),
    "foundry": lambda url: anthropic.AsyncAnthropicFoundry(base_url=url, api_key="dummy"),
}


def agreeable(**options):
    return ScriptedModel(lambda _: "ok", **options)


@pytest.mark.parametrize("platform", CLIENTS)
def test_the_sdks_client_for_each_platform_can_use_the_server(platform):
    script = ["Whole", "안녕하세요", Fault.status(400, "No"), Fault.error_event()]
    fields = {"model": SONNET, "max_tokens": 100, "messages": [user("Hi")], "betas": ["a-beta"]}

    async def streamed(client):
        async with client.beta.messages.stream(**fields) as stream:
            return await stream.get_final_text()

    async def main(url):
        async with CLIENTS[platform](url) as patient:
            client = patient.with_options(max_retries=0)
            real = connect(client, None, None)
            assert (model.platform, model.first_party) == (real.platform, real.first_party)
            assert (await client.beta.messages.create(**fields)).content[-1].text == "Whole"
            assert await streamed(client) == "안녕하세요"
            with pytest.raises(anthropic.BadRequestError, match="No"):
                await streamed(client)
            with pytest.raises(anthropic.APIStatusError, match="Scripted error"):
                await streamed(client)

    with ScriptedModel(script, platform=platform) as model, model.serve() as url:
        asyncio.run(main(url))
    assert {(request.body["model"], *request.betas) for request in model.requests} == {(SONNET, "a-beta")}


@pytest.mark.parametrize("platform", CLIENTS)
def test_an_agent_runs_on_each_platform_with_nothing_refused(platform):
    with ScriptedModel(["Hello"], platform=platform) as model:
        assert Agent(client=model).run("Hi").text == "Hello"
    assert model.unforeseen == []


def test_an_unknown_platform_is_an_error_that_lists_the_known_ones():
    with pytest.raises(ValueError, match="claude, bedrock, vertex, foundry"):
        ScriptedModel([], platform="aws")


@pytest.mark.parametrize(
    ("platform", "body"),
    [
        ("bedrock", {"message": "Slow down"}),
        ("vertex", [{"error": {"code": 429, "message": "Slow down", "status": "RESOURCE_EXHAUSTED"}}]),
    ],
)
def test_an_error_has_its_platforms_shape(platform, body):
    head, data = exchange(ScriptedModel([Fault.status(429, "Slow down")], platform=platform), HELLO, {})
    assert (head.status, json.loads(data)) == (429, body)


def test_a_request_past_the_platforms_size_gets_a_413():
    large = {"metadata": {"padding": "x" * 20 * 2**20}}
    on_bedrock = agreeable(platform="bedrock")
    assert ask(on_bedrock, **large)["status"] == 413 and len(on_bedrock.refusals) == 1
    assert ask(agreeable(platform="vertex"), **large)["status"] == 200


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "document", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "container_upload", "file_id": "file_1"},
    ],
)
def test_bedrock_and_vertex_take_no_links(block):
    statuses = {platform: ask(agreeable(platform=platform), user([block]))["status"] for platform in CLIENTS}
    assert statuses == {"claude": 200, "bedrock": 400, "vertex": 400, "foundry": 200}


@pytest.mark.parametrize(
    ("options", "fields", "words"),
    [
        ({"platform": "vertex"}, STRICT, "disallowed feature structured_outputs"),
        ({"platform": "vertex"}, FORMAT, "disallowed feature structured_outputs"),
        ({"platform": "vertex"}, {"tools": [TOOL]}, None),
        ({"platform": "vertex", "structured_outputs": True}, STRICT | FORMAT, None),
        ({"platform": "bedrock"}, STRICT | {"model": "us.anthropic.claude-fable-5-2"}, "tools.0.custom.strict: Extra"),
        ({"platform": "bedrock"}, FORMAT | {"model": "claude-fable-5"}, "output_config.format: Extra"),
        ({"platform": "bedrock"}, STRICT | FORMAT, None),
        ({"platform": "bedrock", "structured_outputs": False}, STRICT, "tools.0.custom.strict: Extra"),
        ({"platform": "bedrock"}, {"diagnostics": {}}, "diagnostics: Extra"),
        ({}, {"diagnostics": {}, "model": "claude-fable-5-2"} | STRICT, None),
        ({"largest_grammar": 1}, STRICT | FORMAT, "The compiled grammar is too large"),
        ({"largest_grammar": 2}, STRICT | FORMAT, None),
        ({"needs_workspace": True}, {}, "anthropic-workspace-id is required"),
        ({"needs_workspace": True}, {"headers": {"anthropic-workspace-id": "wrkspc_1"}}, None),
    ],
)
def test_a_policy_refuses_a_valid_request_and_fails_no_test(options, fields, words):
    with ScriptedModel([] if words else ["ok"], **options) as model:
        answer = ask(model, **fields)
    if words:
        assert answer["status"] == 400 and words in said(answer) and model.unforeseen == [said(answer)]
    else:
        assert answer["status"] == 200 and model.unforeseen == []


def test_only_the_claude_api_has_the_wider_strict_limits():
    tools = [STRICT_TOOL | {"name": f"t{number}"} for number in range(21)]
    assert said(ask(agreeable(), tools=tools)) is None
    assert said(ask(agreeable(platform="vertex", structured_outputs=True), tools=tools)) == "Too many strict tools (21)"


def test_a_cloud_still_lists_a_model_that_the_claude_api_has_retired():
    assert ask(agreeable(), model="claude-sonnet-4-5")["status"] == 404
    assert ask(agreeable(platform="vertex"), model="claude-sonnet-4-5@20250929")["status"] == 200
    assert ask(agreeable(platform="vertex"), model="claude-3-opus@20240229")["status"] == 404


@pytest.mark.parametrize(("platform", "read"), [("claude", 600), ("bedrock", 0)])
def test_bedrock_looks_back_over_each_call_and_result(platform, read):
    model = agreeable(platform=platform)
    calls = [LOOK | {"id": f"toolu_{number}"} for number in range(18)]
    results = [result(tool_use_id=each["id"]) for each in calls]
    ask(model, user(filler(600), **MARK))
    later = ask(model, user(filler(600)), assistant(calls), user([*results, text("On", **MARK)]))
    assert later["usage"]["cache_read_input_tokens"] == read


def test_thinking_is_bound_to_the_account_that_signed_it():
    history = [user("Hi"), assistant(ask(agreeable(account="ours"))["content"]), user("On")]
    assert said(ask(agreeable(account="ours"), *history)) is None
    for account in ("other", None):
        with ScriptedModel([], account=account) as model:
            ask(model, *history)
        assert model.unforeseen == ["messages.1.content.0: Invalid `signature` in `thinking` block"]


def test_altered_or_moved_thinking_is_the_clients_fault():
    model = ScriptedModel([[thinking("Hm"), "ok"]])
    thought, answer = ask(model)["content"]
    ask(model, user("Hi"), assistant([thought | {"thinking": "Aha"}, answer]), user("On"))
    ask(model, user("Hello"), user("there"), assistant([thought, answer]), user("On"))
    altered, moved = model.refusals
    assert altered == "messages.1.content.0: Invalid `signature` in `thinking` block"
    assert moved.startswith("messages.2.content.0: Invalid `signature` in `thinking` block. The block is bound to a")


def test_stale_thinking_is_dropped_and_reported_if_the_request_asks_for_that():
    drops = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    fields = {"thinking": drops, "betas": "thinking-binding-controls-2026-08-01"}
    dropped = [{"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}]
    with agreeable() as model:
        history = [user("Edited"), assistant(ask(model)["content"]), user("On")]
        reply = ask(model, *history, **fields)
        later = ask(model, *history, assistant(reply["content"]), user("More"), **fields)
    assert reply["input_transformations"] == later["input_transformations"] == dropped


def test_a_container_is_good_until_it_expires():
    with ScriptedModel([Reply("Ran", container="one"), "ok", Reply("Ran", container="two"), "ok"]) as model:
        assert ask(model)["container"]["id"] == "one"
        assert ask(model, container="one")["status"] == 200
        model.expire_containers()
        assert ask(model, container="one")["status"] == ask(model, container={"id": "one"})["status"] == 404
        assert ask(model)["container"]["id"] == "two"
        assert ask(model, container="two")["status"] == 200
    assert model.unforeseen == ["Container not found: one"] * 2


def test_a_container_lasts_thirty_days_however_often_it_is_used(clock):
    model = ScriptedModel(lambda _: Reply("Ran", container="one"))
    ask(model)
    statuses = []
    for days in (29, 2):
        clock.advance(days * 86_400)
        statuses.append(ask(model, container="one")["status"])
    assert statuses == [200, 404]


def test_a_container_with_skills_is_asked_for_with_them():
    skills = [{"type": "anthropic", "skill_id": "xlsx"}]
    model = ScriptedModel([Reply("Ran", container="one"), "ok"])
    assert ask(model, container={"skills": skills})["container"]["skills"] == skills
    assert said(ask(model, container="one")).startswith("container.skills: ")
    assert said(ask(model, container={"id": "one", "skills": skills})) is None


def test_a_reply_with_a_fallback_goes_back_without_what_was_declined():
    handed_on = [thinking("Well"), "I will", call("look"), fallback("claude-opus-5"), thinking("Hm"), "Done"]
    model = ScriptedModel(["First", handed_on, "ok"])
    history = [user("Hi"), assistant(ask(model)["content"]), user("On")]
    reply = ask(model, *history)
    _, begun, _, handed_over, thought, done = reply["content"]
    assert (reply["stop_reason"], reply["model"]) == ("end_turn", "claude-opus-5")
    assert handed_over["from"] == {"model": SONNET}
    assert "before the final `fallback`" in said(ask(model, *history, assistant(reply["content"]), user("Thanks")))
    assert said(ask(model, *history, assistant([begun, handed_over, thought, done]), user("Thanks"))) is None


@pytest.mark.parametrize(
    ("reply", "millionths"),
    [
        (Reply(stop_reason="refusal"), 0),
        (Reply(stop_reason="refusal", stop_details={"category": "cyber"}), 0),
        (Reply(stop_reason="refusal", stop_details={"category": "bio"}), 100 * 2),
        (Reply(filler(10), stop_reason="refusal"), 100 * 2 + 10 * 10),
        (Reply(filler(10), model=OLD_HAIKU), 100 * 1 + 10 * 5),
        (Reply(filler(10), fallback("claude-opus-5"), filler(20)), 100 * 2 + 10 * 10 + 100 * 5 + 20 * 25),
    ],
)
def test_the_bill_follows_who_answered_and_whether_a_refusal_is_charged(reply, millionths):
    model = ScriptedModel([reply])
    ask(model, user(filler(100)))
    assert model.bill == pytest.approx(millionths / 1e6)


def test_a_whole_call_can_come_with_end_turn():
    reply = ask(ScriptedModel([Reply("I will save that now.", call("save"), stop_reason="end_turn")]))
    assert (reply["content"][-1]["name"], reply["stop_reason"]) == ("save", "end_turn")


def test_a_tests_own_refusal_takes_no_step_and_costs_nothing():
    def refuses(request):
        return Fault.status(400, "Not that") if "poison" in request.prompt else None

    with ScriptedModel(["ok"], refuses=refuses) as model:
        assert said(ask(model, user("poison"))) == "Not that" and model.bill == 0
        assert ask(model)["content"][-1]["text"] == "ok"
    assert model.unforeseen == ["Not that"]


def test_a_tests_own_refusal_can_come_inside_the_stream():
    model = ScriptedModel([], refuses=lambda _: Fault.error_event("invalid_request_error"))
    with pytest.raises(RunError, match="Scripted error"):
        Agent(client=model, retries=Retries(seconds=0)).run("Hi")
    assert model.unforeseen and not model.refusals


@pytest.mark.parametrize(("refuses", "words"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: "No", "not str")])
def test_a_mistake_in_refuses_fails_the_test(refuses, words):
    with pytest.raises(AssertionError, match=words), ScriptedModel([], refuses=refuses) as model:
        ask(model)


@pytest.mark.parametrize("after", [None, "Let me"])
@pytest.mark.parametrize(("platform", "pings_arrive"), [("claude", True), ("bedrock", False)])
def test_a_stream_of_pings_never_ends_and_on_bedrock_is_silent(clock, platform, pings_arrive, after):
    fed = []

    class Listening(Reader):
        def feed(self, data):
            fed.append(data)
            super().feed(data)

    async def main():
        model, reader = ScriptedModel([Fault.pings(every=10, after=after)], platform=platform), Listening()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.send([encode(HELLO)], "", reader), 95)
        with pytest.raises(Failure):
            reader.finish()

    with clock.running():
        asyncio.run(main())
    assert fed.count(b'event: ping\ndata: {"type":"ping"}\n\n') == (10 if pings_arrive else 0)
