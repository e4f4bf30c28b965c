import enum
from dataclasses import dataclass
from typing import Literal, TypedDict

import pytest
from helpdesk import last_text
from pydantic import BaseModel, Field, field_validator

from goppi import Agent, SetupError


class Verdict(BaseModel):
    score: int = Field(le=5)


@dataclass
class Point:
    x: int


class Address(TypedDict):
    city: str


class Tree(BaseModel):
    children: list[Tree]


class Mood(enum.Enum):
    GOOD = "좋음"


class Code(BaseModel):
    code: str

    @field_validator("code")
    @classmethod
    def known(cls, code):
        return {"a": "A"}[code]


@pytest.mark.parametrize(
    ("kind", "bad", "good", "value", "strict"),
    [
        (Verdict, '{"score": 6}', '{"score": 5}', Verdict(score=5), True),
        (Verdict | None, "Sure!", "null", None, True),
        (list[Point], '[{"x": "1"}]', '[{"x": 1}]', [Point(1)], True),
        (Address, "{}", '{"city": "서울"}', {"city": "서울"}, True),
        (Mood, '"GOOD"', '"좋음"', Mood.GOOD, True),
        (Literal["yes", "no"], '"Yes"', '"yes"', "yes", True),
        (bool, "1", "false", False, True),
        (float, "NaN", "1.5", 1.5, True),
        (Code, '{"code": "b"}', '{"code": "a"}', Code(code="a"), True),
        (Tree, '{"children": [1]}', '```json\n{"children": []}\n```', Tree(children=[]), False),
        (dict[str, int], "[]", '{"a": 1}', {"a": 1}, False),
    ],
)
def test_output_is_corrected_and_arrives_as_its_type(scripted, kind, bad, good, value, strict):
    agent, model = scripted([bad, good], output=kind)
    run = agent.run("Go")
    assert run.output == agent.get(run.id).output == value
    assert "does not match the required schema" in last_text(model.requests[1])
    body = model.requests[0].body
    assert ("output_config" in body, "matches this schema" in str(body.get("system"))) == (strict, not strict)


@pytest.mark.parametrize("kind", [{"type": "object"}, "json", Verdict(score=1), Agent])
def test_what_is_not_an_output_type_is_refused(kind):
    with pytest.raises(SetupError, match="output="):
        Agent(output=kind)
