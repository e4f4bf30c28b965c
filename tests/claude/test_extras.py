"""goppi can do without every extra that it adds to a request."""

import pydantic
import pytest
from helpdesk import outcomes

from goppi import Agent, Document, RunError, Tool
from goppi.agent import config_of
from goppi.core.values import encode
from goppi.testing import Fault, ScriptedModel, call


class Verdict(pydantic.BaseModel):
    refund: bool


def refusing(field, message):
    return lambda request: Fault.status(400, message) if f'"{field}"'.encode() in encode(request.body) else None


@pytest.mark.parametrize("platform, name", [("vertex", "claude-sonnet-5-6"), ("bedrock", "claude-fable-5-2")])
def test_a_cloud_that_refuses_structured_outputs_is_asked_without_them_from_then_on(scripted, desk, platform, name):
    script = [call("add_note", text=5), '{"refund": "maybe"}', '{"refund": true}', '{"refund": false}']
    model = ScriptedModel([*script, '{"refund": true}'], platform=platform)
    agent, _ = scripted(model, tools=desk, output=Verdict, model=name)
    run = agent.run("Go")
    assert (run.output, outcomes(run), desk.done) == (Verdict(refund=True), ["invalid"], [])
    assert '"refund"' in model.requests[-1].body["system"][-1]["text"]
    refused = len(model.unforeseen)
    assert agent.run("More", after=run).output == Verdict(refund=False)
    assert agent.replace(system="Another prompt").run("Go").output == Verdict(refund=True)
    assert 1 <= refused == len(model.unforeseen) <= 3


def test_a_conversation_remembers_what_was_refused_in_another_process(scripted, desk):
    first = scripted(ScriptedModel(["Hi"], platform="vertex"), tools=desk)[0].run("Go")
    agent, model = scripted(ScriptedModel(["Hi again"], platform="vertex"), tools=desk)
    agent.run("More", after=first)
    assert model.request_count == 1 and "thinking" in repr(model.requests[0].messages)


@pytest.mark.parametrize("names_it", [True, False])
@pytest.mark.parametrize("field", ["diagnostics", "strict", "format", "cache_control", "defer_loading"])
def test_each_extra_is_dropped_whatever_the_words_of_its_refusal(scripted, field, names_it):
    path = {"format": "output_config.format", "cache_control": "system.0.cache_control"}.get(field, field)
    message = f"{path}: Extra inputs are not permitted" if names_it else "Not available to your organization"
    model = ScriptedModel(['{"refund": true}'] * 3, refuses=refusing(field, message))
    tools = [Tool(lambda: "", name=f"tool_{number}") for number in range(25)]
    agent, _ = scripted(model, tools=tools, output=Verdict)
    assert agent.run("Go").output.refund and agent.run("Go").output.refund  # A costly guess counts the second time.
    refused = len(model.unforeseen)
    assert agent.run("Again").output.refund and 1 <= refused == len(model.unforeseen) <= (1 if names_it else 6)
    if names_it:
        (repair,) = agent.get(next(config_of(agent).writer().store.runs()).id).repairs
        assert len(repair.without) == 1


def test_a_field_that_the_user_set_is_never_dropped(scripted):
    model = ScriptedModel([], refuses=refusing("diagnostics", "diagnostics: Extra inputs are not permitted"))
    agent, _ = scripted(model, request={"diagnostics": {"previous_message_id": None}})
    with pytest.raises(RunError, match="diagnostics: Extra inputs"):
        agent.run("Go")
    assert model.request_count == 1


def test_an_output_schema_with_too_large_a_grammar_moves_to_the_prompt(scripted, desk):
    large = pydantic.create_model("Large", **{f"field_{number}": (int, ...) for number in range(30)})
    answer = large(**dict.fromkeys(large.model_fields, 1))
    model = ScriptedModel([answer.model_dump_json(), '{"refund": true}'], largest_grammar=20)
    agent, _ = scripted(model, tools=desk, output=large)
    assert agent.run("Go").output == answer
    body = model.requests[-1].body
    assert "field_29" in body["system"][-1]["text"] and any(tool.get("strict") for tool in body["tools"])
    agent.replace(output=Verdict).run("Go")
    assert "format" in model.requests[-1].body["output_config"]


def test_with_citations_the_output_schema_goes_in_the_prompt():
    cited = Document(b"Refunds take 7 days.").block | {"citations": {"enabled": True}}
    with ScriptedModel(['{"refund": true}'] * 2) as model:
        agent = Agent(client=model, output=Verdict)
        assert agent.run([cited, "Can I?"]).output.refund and agent.run("Can I?").output.refund
    assert ["output_config" in request.body for request in model.requests] == [False, True]


def test_a_temporary_fault_does_not_turn_caching_off_for_later_runs(scripted):
    agent, model = scripted([*[Fault.status(400, "Provider returned error")] * 2, "One", "Two"])
    agent.run("Go")
    agent.run("Go")
    assert b"cache_control" in encode(model.requests[-1].body)


def test_a_refusal_of_the_lifetime_that_the_user_chose_is_reported(scripted):
    model = ScriptedModel([], refuses=refusing("ttl", "system.0.cache_control.ttl: Extra inputs are not permitted"))
    with pytest.raises(RunError, match="ttl"):
        scripted(model, system="Help.", cache="1h")[0].run("Go")


def test_an_attachment_is_not_blamed_for_a_word_that_only_begins_like_it(scripted):
    model = ScriptedModel(
        ["Read"], refuses=refusing("diagnostics", "Unknown field. See the documentation immediately.")
    )
    assert scripted(model)[0].run([Document(b"A contract"), "Read it"]).text == "Read"
