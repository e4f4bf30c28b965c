"""Schemas that the API would refuse or misread as they are declared."""

import json
import re
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from goppi import Agent, Deny, Hooks, SetupError, Tool, tool
from goppi.testing import call
from goppi.tools.context import InvalidArguments, OutcomeUnknown


class Item(BaseModel):
    sku: str


class Refund(BaseModel):
    kind: Literal["refund"] = "refund"
    item: Item = Field(description="What came back.")


class Exchange(BaseModel):
    kind: Literal["exchange"] = "exchange"
    item: Item


Tagged = Annotated[Refund | Exchange, Field(discriminator="kind")]
EXCHANGE = {"kind": "exchange", "item": {"sku": "A"}}
UNTAGGED = {"item": {"sku": "A"}}


def find_order(주문번호: str, 수량: int = 1, note: str = "") -> list:
    """Find an order.

    Args:
        주문번호: Such as A-1.
    """
    return [주문번호, 수량]


def test_a_korean_parameter_has_a_legal_name_on_the_wire_and_its_own_in_the_function(sent, use):
    schema = sent(find_order)["find_order"]["input_schema"]
    number, count, note = schema["properties"]
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in (number, count)) and note == "note"
    assert schema["required"] == [number]
    assert [schema["properties"][name]["description"] for name in (number, count)] == ["주문번호: Such as A-1.", "수량"]
    assert use(find_order, **{number: "A-1", count: 2})["content"] == '["A-1",2]'
    assert use(find_order, 주문번호="A-1")["content"] == '["A-1",1]'


def test_any_illegal_name_in_a_raw_schema_works(sent, use):
    names = ["$top", "$skip", "filter[id]", "a b", "a/b", "x" * 65, "x" * 66, ""]
    properties = {name: {"type": "string"} for name in names} | {"same": {"$ref": "#/properties/a~1b"}}
    raw = Tool(lambda **given: given, name="raw", input_schema={"properties": properties})
    schema = sent(raw)["raw"]["input_schema"]
    given = dict(zip(schema["properties"], properties, strict=True))
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in given)
    Draft202012Validator(schema).validate(given)
    assert json.loads(use(raw, **given)["content"]) == {name: name for name in properties}
    with pytest.raises(InvalidArguments, match="give it once"):
        raw.validate(given | {"$top": "other"})


def test_approval_and_reconcile_get_the_real_names(scripted):
    @tool(approval=lambda 금액: 금액 > 100, reconcile=lambda 금액: f"paid {금액}")
    def pay(금액: int):
        raise OutcomeUnknown("The line dropped.")

    (amount,) = pay.wire_schema["properties"]
    agent, model = scripted([call("pay", {amount: 5}), call("pay", {amount: 500})], tools=[pay])
    assert agent.run("Go").status == "waiting"
    assert model.requests[1].results[0]["content"] == "paid 5"


def test_guards_and_approvers_see_the_real_names(scripted):
    paid = []

    @tool(effect="irreversible")
    def pay(금액: int):
        paid.append(금액)

    def guard(ctx, call):
        if call.input.get("금액", 0) > 100:
            raise Deny("Too much.")

    (amount,) = pay.wire_schema["properties"]
    script = [call("pay", {amount: 500}), call("pay", {amount: 5}), call("pay", {amount: 5})]
    agent, model = scripted(script, tools=[pay], hooks=Hooks(before_tool=guard))
    run = agent.run("Go")
    assert [pending.input for pending in run.pending] == [{"금액": 5}]
    assert "Too much." in model.requests[1].results[0]["content"]
    agent.approve(run.id, run.pending[0].id)
    assert agent.resume(run.id).pending[0].repeat and paid == [5]


@pytest.mark.parametrize("union", [Tagged, Refund | Exchange, Tagged | None])
@pytest.mark.parametrize("strict", [True, False])
def test_the_tag_of_a_union_is_required_though_it_has_a_default(sent, use, union, strict):
    @tool(strict=strict)
    def handle(requests: list[union]):
        return type(requests[0]).__name__

    allowed = Draft202012Validator(sent(handle)["handle"]["input_schema"]).is_valid
    assert allowed({"requests": [EXCHANGE]}) and not allowed({"requests": [UNTAGGED]})
    assert use(handle, requests=[EXCHANGE])["content"] == "Exchange"


def test_a_run_that_an_earlier_release_stored_still_knows_the_tool():
    def handle(요청: Tagged): ...

    assert Tool(handle).schema_digest == "e24b1c6b8a6bc26779cd0ce587cb62b9"


def test_a_raw_schema_may_say_nullable(sent, use):
    schema = {"properties": {"note": {"type": "string", "nullable": True}}}
    raw = Tool(lambda note: [note], name="raw", input_schema=schema)
    assert sent(raw)["raw"]["input_schema"]["properties"] == {"note": {"type": ["string", "null"]}}
    assert use(raw, note=None)["content"] == "[null]"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Refund | Exchange, EXCHANGE, UNTAGGED),
        (Tagged, EXCHANGE, UNTAGGED),
        (Exchange | None, EXCHANGE, {}),
        (list[Tagged], [EXCHANGE], [UNTAGGED]),
    ],
)
def test_an_output_that_is_not_one_object_is_sent_without_definitions(scripted, kind, good, bad):
    agent, model = scripted([json.dumps(good)], output=kind)
    assert agent.run("Go").output in (Exchange(**EXCHANGE), [Exchange(**EXCHANGE)])
    schema = model.requests[0].body["output_config"]["format"]["schema"]
    assert "$defs" not in schema and "$ref" not in str(schema)
    assert Draft202012Validator(schema).is_valid(good) and not Draft202012Validator(schema).is_valid(bad)


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "computer_20251124", "name": "computer", "display_width_px": 800, "display_height_px": 600},
        {"type": "wait_20261101", "name": "wait"},
        {"type": "browser_toolset_20260801"},
        {"type": "function", "function": {"name": "get"}},
        {"type": None, "name": "get", "input_schema": {}},
    ],
    ids=lambda definition: str(definition["type"]),
)
def test_a_bare_dict_of_a_tool_that_the_api_does_not_run_is_refused(definition):
    with pytest.raises(SetupError, match=r"from_definitions|as functions"):
        Agent(tools=[definition])


def test_a_tool_that_the_api_defines_runs_once_it_has_a_function(use):
    (bash,) = Tool.from_definitions([{"type": "bash_20250124", "name": "bash"}], lambda _, input: input["command"])
    assert use(bash, command="ls")["content"] == "ls"
