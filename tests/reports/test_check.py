from datetime import UTC, datetime
from pathlib import Path

import pytest
from cli.goppi_shell import assert_one_line

from goppi.reports.check import changing_text, harmful_verb, says_when

NOW = datetime(2027, 3, 9, 22, 31, 5, tzinfo=UTC)
PRELUDE = """
from datetime import datetime
from typing import Any
from goppi import Agent, Limits, Rates, Tool, tool
LONG = "Be kind to the customer. " * 200

def make(name, description="Call it when the user asks.", schema=None, **options):
    return Tool(lambda **_: "", name=name, description=description, input_schema=schema or {
        "properties": {"id": {"type": "string", "description": "Such as T-1."}}}, **options)
"""


@pytest.fixture
def check(shell):
    def run(source, *words):
        Path("checked.py").write_text(PRELUDE + source, encoding="utf-8")
        return shell("check", "checked.py:agent", *words)

    return run


def found(result):
    return [(each["rule"], each["agent"], each["tool"]) for each in result.json["findings"]]


@pytest.mark.parametrize(
    "description",
    [
        "Look up a ticket. Call it before you answer any question about one.",
        "Use this when the user asks about the weather.",
        "Search the wiki.\n\nUse for questions about policy.",
        "Useful for arithmetic.",
        "Fetch an order before refunding it.",
        "Escalate, only if the customer asks for a manager.",
        "When a payment has failed, retry it.",
        "Returns the balance; call it once at the start.",
        "티켓을 조회합니다. 답변하기 전에 호출하세요.",
        "고객이 환불을 요청할 때 사용합니다.",
        "중복 결제가 확인된 경우 환불한다.",
        "배송 문의가 오면 운송장을 조회합니다.",
        "주문 취소 시 사용",
        "チケットを検索します。",
    ],
)
def test_a_description_that_says_when_passes(description):
    assert says_when(description)


@pytest.mark.parametrize(
    "description",
    [
        "Look up a ticket.",
        "Get the weather for a city.",
        "Returns None if you give an unknown id.",
        "Call the weather API.",
        "Count the words used in a text. Raises when parsing fails.",
        "티켓을 조회합니다.",
        "사용자 정보를 가져옵니다. 없으면 None을 반환합니다.",
        "현재 화면 이름을 가져온다.",
    ],
)
def test_a_description_that_only_says_what_does_not(description):
    assert not says_when(description)


def test_harm_is_read_from_the_verb_of_a_name():
    harmful = ["send_email", "deleteUser", "github-delete-repo", "refund", "user_remove"]
    assert [harmful_verb(name, is_read=False) for name in harmful] == ["send", "delete", "delete", "refund", "remove"]
    assert not any(
        harmful_verb(name, is_read=False) for name in ["get_refund", "sender_name", "add_note", "can_delete"]
    )
    assert harmful_verb("refund_policy", is_read=True) is None
    assert harmful_verb("send_email", is_read=True) == "send"


@pytest.mark.parametrize(
    "text",
    [
        "Now: 22:31",
        "The current time is 10:15 PM.",
        "Today is Friday, May 1, 2026.",
        "Generated 2026-05-01T22:31:05Z",
        "현재 시각: 22시 31분",
        "오늘은 2026년 5월 1일입니다.",
        "기준일 2027년 03월 10일",
        f"[{NOW.ctime()}]",
        f"nonce {NOW.timestamp()}",
        "Session 5fa4b7cd-9024-4550-b8e1-a5a024b847c2",
        "Request 9f86d081884c7d659a2feaa0c55ad015.",
    ],
)
def test_a_time_or_an_id_is_found(text):
    assert changing_text(f"Be kind.\n{text}\nBe brief.", NOW)


@pytest.mark.parametrize(
    "text",
    [
        "We are open 09:00-18:00, and now 10:00-14:00 on Saturdays.",
        "상담 시간은 현재 09:00~18:00, 현재 9시부터입니다.",
        "The policy of 2024-01-15 applies.",
        "Write times in the format 2024-01-15T09:30:00.",
        "Ids look like 123e4567-e89b-42d3-a456-426614174000.",
        "See https://example.com/9f86d081884c7d659a2feaa0c55ad015 or pay to 1234567890123456.",
    ],
)
def test_fixed_text_and_examples_are_not(text):
    assert changing_text(text, NOW) is None


def test_a_sound_agent_is_clean_and_needs_no_key_request_or_store(shell, check, monkeypatch):
    model = shell.serve([])
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    result = check('agent = Agent(system=LONG, tools=[make("send_mail", effect="irreversible")], limits=Limits(usd=2))')
    assert (result.code, result.err, model.request_count, Path(".goppi").exists()) == (0, "", 0, False)
    assert result.out.startswith("Worst case of a run: $2.00 (the cap).")
    assert result.out.endswith("agent: 0 warnings, 0 notes.\n")


def test_each_fault_of_a_tool_is_named(check):
    source = '''
def lookup(ticket_id: str, deep: bool = False) -> str:
    """Look up a ticket. `deep` adds its history."""

free = {"properties": {"data": {"type": "object", "description": "Anything."}}}
tools = [lookup, make("delete_user", effect="write"), make("save", schema=free, effect="write")]
agent = Agent(system=LONG, tools=tools)
'''
    result = check(source, "--json")
    assert result.code == 1
    assert [(rule, tool) for rule, _, tool in found(result)] == [
        ("no-approval", "delete_user"),
        ("undeclared-effect", "lookup"),
        ("when-to-call", "lookup"),
        ("undescribed-parameter", "lookup"),
        ("not-strict", "save"),
    ]
    out = check(source).out
    assert "warning [undescribed-parameter] agent.lookup: No description for ticket_id." in out
    assert "note [not-strict] agent.save: It cannot be strict: it has a free-form object." in out
    ignored = ["no-approval:delete_user", "undeclared-effect", "when-to-call", "undescribed-parameter"]
    assert check(source, *(f"--ignore={rule}" for rule in ignored)).code == 0
    assert check(source, *(f"--ignore={rule}:save" for rule in ignored)).code == 1


@pytest.mark.parametrize(
    ("options", "rule", "code"),
    [
        ('system=LONG + f"It is {datetime.now():%A %d %B %Y}."', "changing-prefix", 1),
        ('system="Be brief."', "short-prefix", 0),
        ('system=LONG, model="claude-haiku-4-5"', "short-prefix", 0),
        ("system=LONG, cache=False", "cache-off", 1),
        ('model="claude-3-5-sonnet-20241022"', "retired-model", 1),
        ('model="claude-opus-4-5"', "retired-model", 1),
        ('model="claude-sonet-5-6"', "unknown-model", 1),
        ("limits=Limits(turns=None)", "lifted-limit", 1),
        ("limits=Limits(usd=None)", "lifted-limit", 1),
        ("limits=Limits(usd=0.001)", "cap-too-low", 1),
    ],
)
def test_each_fault_of_an_agent_is_named(check, options, rule, code):
    result = check(f"agent = Agent({options})", "--json")
    assert (found(result), result.code) == ([(rule, "agent", None)], code)


def test_subagents_are_checked_once_and_under_their_parents_cap(check):
    source = """
clerk = Agent(name="clerk", system=LONG, tools=[make("send_mail", effect="write")], limits=Limits(usd=None))
when = "Call it when mail must go out."
agent = Agent(name="boss", system=LONG, tools=[clerk.as_tool("send_a", when), clerk.as_tool("b", when)])
"""
    assert found(check(source, "--json")) == [("no-approval", "clerk", "send_mail")]


def test_the_worst_case_without_a_cap_goes_by_turns_or_is_unbounded(check):
    def worst(limits):
        source = f'agent = Agent(model="claude-haiku-4-5", rates=Rates(1, 10), limits=Limits({limits}))'
        return check(source, "--json").json["worst_case"]["usd"]

    assert worst("usd=None, turns=9") == pytest.approx(10 * (0.2 * 2 + 0.064 * 10))
    assert worst("usd=None, turns=None") is None


def test_goppis_own_tools_give_no_warning(check):
    source = """
from pathlib import Path
from goppi.demo.tools import Desk
from goppi.toolsets import Files, Memory, Shell
agent = Agent(tools=[Desk(Path("desk")).tools(), Files("."), Memory("memory"), Shell(".")])
"""
    result = check(source)
    assert result.code == 0, result.out


def test_a_file_that_runs_its_agent_when_imported_spends_nothing(shell, check):
    model = shell.serve(lambda request: "Hi")
    assert_one_line(check('agent = Agent()\nagent.run("Hello")'), 2, "__main__")
    assert model.request_count == 0


def test_bad_input_is_a_usage_error(shell, check):
    assert_one_line(shell("check", "missing.py:agent"), 2, "no file")
    assert_one_line(check("agent = Agent(effort='huge')"), 2, "effort='huge'")
    assert_one_line(check("agent = Agent()", "--ignore", "strict"), 2, "no rule 'strict'")
