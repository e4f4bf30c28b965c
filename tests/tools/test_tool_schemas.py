import enum
import math
import select
import socket
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field

from goppi import Agent, SetupError, Tool, tool
from goppi.testing import call

LIMITED = "claude-haiku-4-5"  # 20 strict tools, 24 optional and 16 union parameters.


class Status(enum.Enum):
    OPEN = "열림"
    CLOSED = "닫힘"


@dataclass
class Point:
    x: int
    y: int = 0


class Address(TypedDict):
    city: str
    zip: NotRequired[str]


class Folder(TypedDict):
    children: list[Folder]


class Order(BaseModel):
    count: int = Field(ge=1)
    status: Status = Status.OPEN


class Tree(BaseModel):
    children: list[Tree] = []


def taking(hint):
    def take(value):
        return repr(value)

    take.__annotations__ = {"value": hint}
    return take


@pytest.mark.parametrize(
    ("hint", "good", "received", "bad", "strict"),
    [
        (int, 2.0, 2, True, True),
        (float, 2, 2.0, "nan", True),
        (bool, False, False, "no", True),
        (str | None, None, None, 1, True),
        (Status, "닫힘", Status.CLOSED, "CLOSED", True),
        (Literal["a", "b"], "a", "a", "A", True),
        (date, "2024-02-29", date(2024, 2, 29), "2023-02-29", True),
        (Point, {"x": 1}, Point(1), {"y": 1}, True),
        (Address, {"city": "서울"}, {"city": "서울"}, {"zip": "1"}, True),
        (list[Address] | None, [{"city": "a"}], [{"city": "a"}], [{"city": 1}], True),
        (Order, {"count": 1}, Order(count=1), {"count": 0}, True),
        (Annotated[str, Field(max_length=2, pattern="^a")], "ab", "ab", "abc", True),
        (Annotated[list[int], Field(min_length=2)], [1, 2], [1, 2], [1], True),
        (tuple[int, str], [1, "a"], (1, "a"), [1, 2], False),
        (dict[str, int], {"a": 1}, {"a": 1}, {"a": "x"}, False),
        (dict[str, Any], {"a": [1]}, {"a": [1]}, [], False),
        (Tree, {"children": [{}]}, Tree(children=[Tree()]), {"children": [1]}, False),
        (Folder, {"children": [{"children": []}]}, {"children": [{"children": []}]}, {"children": [{}]}, False),
    ],
)
def test_a_hint_decides_what_arrives_what_is_refused_and_strictness(use, sent, hint, good, received, bad, strict):
    assert use(taking(hint), value=good)["content"] == repr(received)
    assert use(taking(hint), value=bad)["content"].startswith("Not run: invalid arguments. value")
    assert sent(taking(hint))["take"].get("strict", False) is strict


def test_defaults_and_descriptions_reach_the_model(use, sent):
    def search(
        words: Annotated[str, "What to find"],
        limit: int = Field(5, le=9, description="How many"),
        page: int = 1,
        budget: float = math.inf,
        tag: str = None,  # noqa: RUF013
    ):
        return [words, limit, page, tag]

    schema = sent(search)["search"]["input_schema"]
    assert schema["required"] == ["words"]
    assert schema["properties"] == {
        "words": {"type": "string", "description": "What to find"},
        "limit": {"type": "integer", "default": 5, "description": 'How many {"maximum":9}'},
        "page": {"type": "integer", "default": 1},
        "budget": {"type": "number"},
        "tag": {"type": "string"},
    }
    assert use(search, words="a")["content"] == '["a",5,1,null]'
    assert "wrods: Extra inputs" in use(search, wrods="a")["content"]


@pytest.mark.parametrize(
    "name", ["title", "type", "properties", "default", "description", "model_config", "schema", "_id", "fn"]
)
def test_any_parameter_name_works(use, sent, name):
    space = {}
    exec(f"def echo({name}: str): return {name}", space)
    assert sent(space["echo"])["echo"]["input_schema"]["properties"] == {name: {"type": "string"}}
    assert use(space["echo"], **{name: "x"})["content"] == "x"


def test_keyword_arguments_keep_their_types(use, sent):
    def scores(**points: int):
        return points

    def ship(**address: Unpack[Address]):
        return address

    assert use(scores, a=1)["content"] == '{"a":1}'
    assert use(scores, a="x")["is_error"]
    assert use(ship, city="서울")["content"] == '{"city":"서울"}'
    assert use(ship, zip="1")["is_error"]
    assert [definition.get("strict") for definition in sent(scores, ship).values()] == [None, True]


MODULE = """
from pathlib import Path
from typing import Literal
from pydantic import BaseModel
from goppi import Context, tool

def make():
    class User(BaseModel):
        name: str

    @tool
    def save(user: User, mode: Literal["a", "w"], path: Path, ctx: Context):
        return [user.name, mode, path.suffix, type(ctx).__name__]

    return save
"""


def test_postponed_annotations_change_nothing(use):
    tools = []
    for header in ("", "from __future__ import annotations"):
        exec(header + MODULE, space := {"__name__": __name__})
        tools.append(space["make"]())
        assert use(tools[-1], user={"name": "김"}, mode="a", path="a.txt")["content"] == '["김","a",".txt","Context"]'
    assert tools[0].input_schema == tools[1].input_schema


class Unfinished(BaseModel):
    part: Missing  # noqa: F821


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        ("Missing", "Missing"),
        (Unfinished, "Missing"),
        (socket.socket, "socket"),
        (Annotated[str, Field(pattern="(?!x)")], "look-around"),
    ],
)
def test_an_unusable_type_fails_at_definition_and_names_the_parameter(hint, cause):
    with pytest.raises(SetupError, match=f"parameter 'value'.*{cause}"):
        tool(taking(hint))


def numbered(count, schema):
    return [Tool(lambda **input: "ran", name=f"t{n:02}", input_schema=schema) for n in range(count)]


@pytest.mark.parametrize(
    ("count", "properties", "required", "strict"),
    [
        (21, {"a": {"type": "integer"}}, ["a"], 20),
        (5, {name: {"type": "integer"} for name in "abcde"}, [], 4),
        (17, {"a": {"type": ["integer", "null"]}}, ["a"], 16),
    ],
)
def test_tools_past_the_limits_are_relaxed_stably_named_and_still_checked(
    scripted, sent, caplog, count, properties, required, strict
):
    tools = numbered(count, {"properties": properties, "required": required})
    definitions = sent(*tools, model=LIMITED)
    assert ["strict" in each for each in definitions.values()] == [True] * strict + [False]
    assert caplog.messages[-1].endswith(f"locally: {tools[-1].name}")
    assert sent(*reversed(tools), model=LIMITED) == definitions
    assert all("strict" in each for each in sent(*tools).values())
    agent, model = scripted([call(tools[-1].name, a="x"), "Done"], tools=tools, model=LIMITED)
    agent.run("Go")
    assert model.requests[1].results[0]["content"].startswith("Not run: invalid arguments")


def test_the_riskiest_tool_keeps_its_strict_place(sent):
    wipe = tool(taking(int), name="wipe", effect="irreversible")
    assert sent(*numbered(20, {"additionalProperties": False}), wipe, model=LIMITED)["wipe"]["strict"]


def test_strict_can_be_refused_or_demanded(sent):
    assert "strict" not in sent(tool(taking(int), strict=False))["take"]
    with pytest.raises(SetupError, match="cannot be strict: it has a free-form object"):
        Agent(tools=[tool(taking(dict[str, int]), strict=True)])


def test_a_raw_schema_is_enforced_in_full_and_left_unchanged(use):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    assert "less than the minimum" in use(numbered(1, schema)[0], n=0)["content"]
    assert schema == {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}


def test_a_remote_ref_is_never_fetched(use):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        result = use(numbered(1, {"properties": {"a": {"$ref": url}}})[0], a=1)
        assert select.select([server], [], [], 0)[0] == []
    assert result["content"].startswith("Not run")
    assert url in result["content"]


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    order_id: 주문번호.\n        예: ORD-0042\n    n (int): 수량",
        "Args:\n    order_id: 주문번호.\n    예: ORD-0042\n    n: 수량\n    **rest: 나머지",
        "매개변수:\n    order_id: 주문번호.\n        예: ORD-0042\n    n: 수량",
        "Parameters\n----------\norder_id : str\n    주문번호.\n    예: ORD-0042\nn : int\n    수량",
        ":param order_id: 주문번호.\n    예: ORD-0042\n:param int n: 수량",
    ],
)
def test_a_parameter_keeps_its_whole_description(sent, section):
    def order(order_id: str, n: int, **rest): ...

    order.__doc__ = f"주문을 찾습니다.\n\n주의: 한 번만.\n\n{section}\n"
    definition = sent(order)["order"]
    assert definition["description"] == "주문을 찾습니다.\n\n주의: 한 번만."
    described = {name: each["description"] for name, each in definition["input_schema"]["properties"].items()}
    assert described == {"order_id": "주문번호.\n예: ORD-0042", "n": "수량"}


def test_a_docstring_in_no_known_style_loses_nothing(sent):
    take = taking(int)
    take.__doc__ = "Take it.\n\nArgs:\n    value - how many"
    assert "value - how many" in sent(take)["take"]["description"]


def test_the_model_is_told_to_write_literally_and_approvers_see_the_decoded_text(scripted):
    send = tool(taking(str), effect="irreversible")
    agent, model = scripted([call("take", '{"value": "\\ud658\\ubd88"}')], tools=[send])
    assert agent.run("Go").pending[0].input == {"value": "환불"}
    assert "never as \\u escapes" in model.requests[0].body["system"][-1]["text"]
