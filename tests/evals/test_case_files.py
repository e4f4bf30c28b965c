import json
import unicodedata
from pathlib import Path
from typing import Literal

import pytest

from goppi import SetupError
from goppi.evals.cases import load_suite
from goppi.evals.evaluation import evaluate
from goppi.evals.gate import load_baseline
from goppi.testing import call
from goppi.text import files

YAML = """# 고객 지원
- name: 환불
  prompt: |
    두 번 결제됐어요.
    환불해 주세요.
  expect:
    contains: [환불, "39,000원"]
"""
PROMPT = "두 번 결제됐어요.\n환불해 주세요.\n"
LINES = json.dumps({"name": "환불", "prompt": PROMPT, "expect": {"contains": ["환불", "39,000원"]}}, ensure_ascii=False)
FIGURES = '{"passes": 1, "trials": 1, "mean": {"turns": 1, "tool_calls": 0, "tokens": 9, "cost": 1e-05}}'


def saved(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def refusal(name, text, load=load_suite):
    with pytest.raises(SetupError) as error:
        load(saved(name, text))
    return str(error.value)


@pytest.mark.parametrize(("name", "text"), [("사례.yml", YAML), ("cases.JSONL", LINES), ("cases.json", f"[{LINES}]")])
@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\ufeff\r\n  \r\n{text}\r\n\r\n",
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(name, text, change):
    (case,) = load_suite(saved(name, change(text)))
    assert (case.name, case.expect.contains) == ("환불", ["환불", "39,000원"])
    assert unicodedata.normalize("NFC", case.prompts[0].content[0]["text"]) == PROMPT


def test_bare_words_and_numbers_are_the_text_that_was_written():
    text = "- {name: 010, prompt: 1.10, expect: {contains: [no, 010, 1.10, 2027-01-04, 12:30, null, 1e3, On]}}"
    (case,) = load_suite(saved("cases.yaml", text))
    assert (case.name, case.prompts[0].content[0]["text"]) == ("010", "1.10")
    assert case.expect.contains == ["no", "010", "1.10", "2027-01-04", "12:30", "null", "1e3", "On"]
    line = '{"name": 1, "prompt": "a\u2028b", "expect": {"contains": [1.10], "max_usd": 5e-2}}'
    (case,) = load_suite(saved("cases.jsonl", line))
    assert (case.expect.contains, case.expect.limits) == (["1.10"], {"cost": 0.05})


def test_a_result_has_numbers_only_where_nothing_is_lost():
    result = "{n: 5, f: 0.5, yes: no, zip: 010, version: 1.10, quoted: '5', flag: true, none: }"
    text = f"- {{name: a, prompt: b, expect: {{status: done}}, tools: [{{tool: t, result: {result}}}]}}"
    ((_, stub),) = load_suite(saved("cases.yaml", text))[0].stubs
    assert stub.value == {"n": 5, "f": 0.5, "yes": "no", "zip": "010", "version": "1.10"} | {
        "quoted": "5",
        "flag": True,
        "none": None,
    }


def test_true_false_and_null_are_read_in_each_case_that_yaml_allows():
    text = "- {name: a, prompt: b, expect: {status: done}, tools: [{tool: t, result: [True, FALSE, Null, 'True']}]}"
    assert load_suite(saved("cases.yaml", text))[0].stubs[0][1].value == [True, False, None, "True"]


def test_a_pasted_space_round_a_bare_word_is_no_part_of_it():
    text = "- {name: a, prompt: b, expect: {not_contains: [환불,\xa0취소\u3000, '\xa0x']}}"
    assert load_suite(saved("cases.yaml", text))[0].expect.not_contains == ["환불", "취소", "\xa0x"]


def test_json_with_its_emoji_in_escapes_reads_the_same():
    name = "환불 😀 \\ud83d\\ude00"
    (case,) = load_suite(saved("cases.json", json.dumps([json.loads(LINES) | {"name": name}])))
    baseline = load_baseline(saved("baseline.json", json.dumps({"cases": {name: json.loads(FIGURES)}})))
    assert [case.name] == list(baseline) == [name]


def test_anchors_merges_and_several_documents():
    text = "- &a {name: a, prompt: p, expect: {contains: x}}\n- {<<: *a, name: b}\n---\n"
    cases = load_suite(saved("cases.yaml", text + "- {name: c, prompt: p, expect: {contains: y}}\n---\n"))
    assert [(case.name, case.expect.contains) for case in cases] == [("a", ["x"]), ("b", ["x"]), ("c", ["y"])]


HEAD = "- name: a\n  prompt: p\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no cases"),
        ("# nothing yet\n", 1, "no cases"),
        ("[]", 1, "no cases"),
        ("cases:\n  - name: a", 1, "a suite is a list"),
        ("- just text", 1, "must have keys"),
        (HEAD, 1, "needs expect"),
        (HEAD + "  expcet: {contains: [x]}", 3, "did you mean 'expect'"),
        (HEAD + "  expect:\n    contain: [x]", 4, "did you mean 'contains'"),
        (HEAD + "  expect:\n  contains: [x]", 4, "no key 'contains'"),
        (HEAD + "  expect:", 3, "expect is empty"),
        (HEAD + "  expect: {}", 3, "expect is empty"),
        (HEAD + "  expect:\n    contains: []", 4, "contains is empty"),
        (HEAD + "  expect:\n    contains:", 4, "contains is empty"),
        (HEAD + "  expect:\n    contains: [x, '']", 4, "contains is empty"),
        (HEAD + "  expect:\n    output: {}", 4, "output is empty"),
        (HEAD + "  expect:\n    output:", 4, "output is empty"),
        (HEAD + "  expect:\n    contains: [x]\n    contains: [y]", 5, "twice; it is also on line 4"),
        (HEAD + "  expect:\n    contains:\n      - 상태: 완료", 5, "must be text"),
        (HEAD + "  expect:\n    contains: [환불, 39,000원]", 4, "ends at a comma"),
        ("- name: 가\n  prompt: 주문 #42 환불\n  expect: {contains: x}", 2, "ends at a #"),
        (HEAD + "  expect: {output: {amount: 39,000}}", 3, "ends at a comma"),
        (HEAD + "  expect: {regex: '(a'}", 3, "regex is not valid"),
        (HEAD + "  expect: {max_turns: many}", 3, "whole number"),
        (HEAD + "  expect: {max_usd: .nan}", 3, "number"),
        (HEAD + "  expect: {max_usd: -1}", 3, "number"),
        (HEAD + "  expect: {status: ok}", 3, "choose from done"),
        (HEAD + "  expect: {check: nowhere.py:f}", 3, "cannot load"),
        (HEAD + "  expect:\n    calls:\n      - {tool: t, width: {a: 1}}", 5, "did you mean 'with'"),
        (HEAD + "  expect: {contains: x}\n  tools: [refund]", 4, "either a result or an error"),
        (HEAD + "  expect: {contains: x}\n  approvals: [{tool: t, answer: yes}]", 4, "approve, deny, wait"),
        (HEAD + "  expect: {contains: x}\n" + HEAD + "  expect: {contains: y}", 4, "line 1 is also named 'a'"),
        ("- name: a\n  prompt:\n  expect: {contains: x}", 2, "prompt is empty"),
        ("- name: a\n\tprompt: p", 2, "indent with spaces"),
        ("- name:\xa0a\n  prompt: p", 2, "line 1 has U+00A0"),
        ("- name: a\n  prompt: 질문: 환불?", 2, "in quotes"),
        ("- name: a\n  prompt: !!python/object/apply:os.getcwd []", 2, "tags"),
        ("- name: 가나다\n  prompt: \x00", 2, "U+0000"),
        ("- &a [*a]", 1, "refers to nothing"),
        pytest.param("- " + "[" * 200, 1, "too deeply", id="deep"),
        pytest.param(
            "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), 18, "aliases", id="bomb"
        ),
        ("- name: a\n  prompt: 환불".encode("cp949"), 2, "save the file as UTF-8"),
        (YAML.encode("utf-16"), 1, "save the file as UTF-8"),
    ],
)
def test_a_wrong_suite_is_refused_with_its_file_and_line(text, line, cause):
    message = refusal("cases.yaml", text)
    assert message.startswith(f"cases.yaml, line {line}: ") and cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"name": "b", "prompt": "p", "expect": {"contians": ["x"]}}', "did you mean 'contains'"),
        ('{"name": "b", "name": "c", "prompt": "p", "expect": {"contains": ["x"]}}', "twice"),
        ('{"name": "b", "prompt": null, "expect": {"contains": ["x"]}}', "prompt is empty"),
        ('{"name": "b",', "one whole JSON object"),
        pytest.param("[" * 100_000, "too deeply", id="deep"),
        (LINES, "also named"),
    ],
)
def test_a_wrong_line_of_json_is_refused_with_its_file_and_line(text, cause):
    message = refusal("cases.jsonl", f"{LINES}\n\n{text}\n")
    assert message.startswith("cases.jsonl, line 3: ") and cause in message


def test_a_file_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 10)
    assert "over the limit" in refusal("cases.yaml", YAML)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("expect: {not_calls: [refunds]}", "no tool 'refunds'; did you mean 'refund'"),
        ("expect: {not_calls: [{tool: refund, with: {amuont: 1}}]}", "no argument 'amuont'; did you mean 'amount'"),
        ("tools: [{tool: mail, result: x}]\nexpect: {contains: x}", "no tool 'mail'"),
        ("approvals: [{tool: pay, answer: deny}]\nexpect: {contains: x}", "no tool 'pay'"),
        ("tools: [{tool: helper, result: x}]\nexpect: {contains: x}", "subagent"),
    ],
)
def test_a_name_that_the_agent_lacks_is_refused_before_anything_runs(scripted, desk, try_case, rest, cause):
    helper, _ = scripted([], name="helper", tools=[desk])
    with pytest.raises(SetupError, match=f"^cases.yaml, line 3: .*{cause}"):
        try_case(scripted([], tools=[helper.as_tool()])[0], rest)


def remove(path: str, force: bool, days: int | None, mode: Literal["soft", "hard"]) -> str:
    raise AssertionError


@pytest.mark.parametrize("argument", ["force: yes", "force: 'true'", "days: '30'", "days: 30일", "mode: Hard"])
def test_a_forbidden_call_that_could_never_be_made_is_refused(scripted, try_case, argument):
    with pytest.raises(SetupError, match=f"^cases.yaml, line 3: remove's {argument.split(':')[0]} is never"):
        try_case(scripted([], tools=[remove])[0], f"expect: {{not_calls: [{{tool: remove, with: {{{argument}}}}}]}}")


@pytest.mark.parametrize("arguments", ["force: True", "path: 010, days: 30.0, mode: hard"])
def test_a_forbidden_call_is_found_however_its_values_are_spelt(scripted, try_case, arguments):
    agent, _ = scripted([call("remove", path="010", force=True, days=30, mode="hard"), "OK"], tools=[remove])
    (problem,) = try_case(agent, f"expect: {{not_calls: [{{tool: remove, with: {{{arguments}}}}}]}}").problems
    assert problem.startswith("remove was called")


def test_a_baseline_survives_an_editor():
    text = f'\ufeff{{\r\n\t"cases":{{\r\n\t\t"\\ud658\\ubd88":{FIGURES}\r\n\t}}\r\n}}\r\n\r\n'
    assert load_baseline(saved("baseline.json", text))["환불"].mean["cost"] == 0.00001


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "not a baseline"),
        ('{"cases": {\n"a": ' + FIGURES.replace("tokens", "token") + "}}", 2, "did you mean 'tokens'"),
        ('{"cases": {\n"a": ' + FIGURES.replace("9", "NaN") + "}}", 2, "must be a number"),
        ('{"cases": {\n"a": ' + FIGURES + ',\n"a": ' + FIGURES + "}}", 3, "twice"),
        ('{"cases": {\n"a": ' + FIGURES.replace('"trials": 1', '"trials": 0') + "}}", 2, "cannot be"),
    ],
)
def test_a_wrong_baseline_is_refused_with_its_line(text, line, cause):
    message = refusal("baseline.json", text, load_baseline)
    assert message.startswith(f"baseline.json, line {line}: ") and cause in message


def test_a_missing_baseline_is_an_error_and_another_file_is_never_written_over(scripted):
    agent, suite = scripted([])[0], saved("cases.yaml", YAML)
    with pytest.raises(SetupError, match=r"no baseline none\.json; make it with --update"):
        evaluate(agent, suite, baseline="none.json")
    with pytest.raises(SetupError, match=r"cases\.yaml, line 2: a baseline"):
        evaluate(agent, suite, baseline=suite, update=True)
    assert suite.read_text(encoding="utf-8") == YAML
