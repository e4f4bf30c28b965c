import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from goppi.tools.context import InvalidArguments
from goppi.tools.toolbox import Toolbox
from goppi.toolsets.mcp.tools import ServerTool

TEXT = {"type": "string"}
ORDER = {"type": "object", "properties": {"id": TEXT}, "required": ["id"]}


def tool_of(schema):
    return ServerTool(lambda **_: None, schema, name="t")


def test_a_good_schema_is_unchanged():
    schema = {"type": "object", "properties": {"order": {"$ref": "#/$defs/Order"}}, "$defs": {"Order": ORDER}}
    assert tool_of(schema).definition()["input_schema"] == schema


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#/definitions/Order", "definitions": {"Order": ORDER}}, {"id": "1"}, {}),
        ({"allOf": [ORDER, {"properties": {"n": TEXT}, "required": ["n"]}]}, {"id": "1", "n": "2"}, {"id": "1"}),
        ({"anyOf": [ORDER, {"properties": {"id": {"type": "integer"}}, "required": ["id"]}]}, {"id": 1}, {}),
        ({"properties": {"n": {"type": "number", "exclusiveMinimum": True}}}, {"n": 1}, {"n": "1"}),
        ({"properties": {"pair": {"type": "array", "items": [TEXT, TEXT]}}}, {"pair": ["a", "b"]}, {"pair": 1}),
        ({"properties": {"name": TEXT | {"pattern": r"^\p{L}+$"}}}, {"name": "한"}, {"name": 1}),
        ({"properties": {"a": {"$ref": "https://example.invalid/a"}, "b": TEXT}}, {"a": 1}, {"b": 1}),
        ({"properties": {"a": {"$ref": "#/required/x"}}, "required": ["a"]}, {"a": 1}, {}),
        ({"$ref": "#/shape", "shape": {"properties": [], "required": ["a"]}}, {"a": 1}, {}),
        ({"properties": {"id": TEXT | {"format": "uuid"}}}, {"id": "0123456789abcdef" * 2}, {"id": 1}),
        ({"properties": {"a": TEXT | {"pattern": "^(a+)+$"}}}, {"a": "a" * 100 + "!"}, {"a": 1}),
        ({"properties": {"a": TEXT | {"nullable": True}}, "nullable": True}, {"a": None}, {"a": 1}),
        ({"properties": {"a": TEXT | {"nullable": False}}}, {"a": ""}, {"a": None}),
        ({"properties": {"a": TEXT | {"enum": ["x"], "nullable": True}}}, {"a": None}, {"a": "y"}),
        ({"properties": {"a": {"allOf": [ORDER], "nullable": True}}}, {"a": None}, {"a": {}}),
        ({"properties": {"a": "string"}, "required": ["a"]}, {"a": 1}, {}),
    ],
)
def test_a_mended_schema_keeps_the_rules_that_it_can(schema, good, bad):
    tool = tool_of(schema)
    assert tool.validate(good) == good
    with pytest.raises(InvalidArguments):
        tool.validate(bad)


def test_the_model_is_told_of_formats_and_nulls():
    schema = {"properties": {"id": TEXT | {"format": "uuid", "nullable": True, "description": "A page."}}}
    (sent,) = Toolbox([tool_of(schema)]).definitions(tools=20, optional=24, unions=16)
    assert sent["input_schema"]["properties"] == {
        "id": {"type": ["string", "null"], "description": 'A page. {"format":"uuid"}'}
    }


def test_a_run_that_an_earlier_release_stored_still_knows_the_tool():
    schema = {"properties": {"주문": TEXT | {"format": "uuid", "nullable": True}}, "required": ["주문"]}
    assert tool_of(schema).schema_digest == "0f51777b69c67b10854c268c7b670b4c"


KEYWORDS = ["type", "properties", "required", "items", "anyOf", "oneOf", "allOf", "$ref", "$defs", "enum", "a", "값"]
KEYWORDS += ["nullable", "discriminator", "const", "format"]
LEAVES = st.sampled_from(
    [None, True, 1, "string", "object", "a", "#/properties/a", "#/$defs/a", "#/anyOf/0", "#/type/x"]
)
NODES = st.recursive(LEAVES, lambda n: st.lists(n, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), n))


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(KEYWORDS), NODES))
def test_any_schema_becomes_one_that_the_api_accepts(schema):
    (definition,) = Toolbox([tool_of(schema)]).definitions(tools=20, optional=24, unions=16)
    sent = definition["input_schema"]
    Draft202012Validator.check_schema(sent)
    assert sent["type"] == "object" and not sent.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in sent["properties"])
