"""Each fast path gives the same result as the plain one."""

import datetime
import json
from collections import namedtuple
from typing import Literal, Optional

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goppi import SetupError, Tool
from goppi.core.values import encode
from goppi.tools import results, signature
from goppi.tools.context import InvalidArguments
from goppi.tools.validation import is_surely_valid

HINTS = [str, int, float, bool, None, int | str, str | int, Optional[float], list[str], dict[str, list[int | None]]]  # noqa: UP045
HINTS += [Literal["b", "a"], Literal["a", "b"], Literal["하나"], Literal["a", "b"] | None, dict[Literal["k"], bool]]


@pytest.mark.parametrize("hint", HINTS, ids=str)
def test_a_plain_signature_has_the_very_schema_that_pydantic_gives(hint, monkeypatch):
    def some(value: hint, title: hint = None, count: int = 3): ...
    def optional(value: hint = None): ...
    def nothing(): ...

    quick = [encode(Tool(function).input_schema) for function in (some, optional, nothing)]
    monkeypatch.setattr(signature, "plain_schema", lambda _: None)
    assert quick == [encode(Tool(function).input_schema) for function in (some, optional, nothing)]


def test_plain_tools_share_no_description_and_still_check_their_arguments():
    def first(city: str): ...
    def second(city: str): ...

    Tool(first).input_schema["properties"]["city"]["description"] = "Here."
    assert Tool(second).input_schema["properties"] == {"city": {"type": "string"}}
    with pytest.raises(InvalidArguments, match="city"):
        Tool(second).validate({"city": 1})


_KEYWORDS = "$schema type title description format default enum properties required additionalProperties items anyOf"
_KEYS = st.sampled_from([*_KEYWORDS.split(), "minimum", "minLength", "maxItems"])
_LEAVES = st.sampled_from(["string", "object", "x", "http://json-schema.org/draft-07/schema#", -1, 2, 1.5, True, None])
_VALUES = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(_KEYS, inner, max_size=2)
)


@settings(max_examples=300, deadline=None)
@given(st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_the_quick_proof_passes_no_schema_that_the_metaschema_refuses(schema):
    if is_surely_valid(schema):
        jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator).check_schema(schema)


def test_a_usual_schema_is_proved_quickly_and_a_repeated_name_is_still_refused():
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": ["x"]}}}, "required": ["a"]}
    assert is_surely_valid(schema)
    with pytest.raises(SetupError, match="invalid schema"):
        Tool(lambda a: a, name="t", input_schema=schema | {"required": ["a", "a"]})


ODD = [1.5, datetime.date(2031, 5, 4), namedtuple("P", "x")(1), "\ud800", {"\ud800": 1}, json.dumps(["한"]), b"\xff"]


@pytest.mark.parametrize("odd", ODD, ids=ascii)
def test_rows_read_the_same_whatever_one_of_them_holds(odd, monkeypatch):
    rows = [{"note": "고객", "tags": ("a",)}, {"deep": [odd]}]
    quick = results.result_content(rows)
    monkeypatch.setattr(results, "_is_plain", lambda _: False)
    assert quick == results.result_content(rows)
