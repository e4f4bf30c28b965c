import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli.goppi_shell import assert_one_line, finished
from helpdesk import results, until

from goppi import demo
from goppi.testing import Reply, ScriptedModel, call

CASES = "- {name: 인사, prompt: Hello, expect: {contains: [OK]}}\n"


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")


def clerk(request):
    """Unless it is told not to, it looks at the same large page again and again before it refunds."""
    looks = 1 if "Look once" in str(request.body["system"]) else 4
    if request.turn <= looks:
        return call("look", text=f"page {request.turn} " + "결제 내역 " * 200)
    return call("refund", to="kim") if request.turn == looks + 1 else f"환불 완료: {results(request)[0]}"


def instruct(text):
    source = Path("shop.py").read_text(encoding="utf-8").split("\n# Changed")[0]
    write("shop.py", f"{source}\n# Changed\nagent = agent.replace(system={text!r})\n")


def test_from_a_bad_run_to_a_case_a_failing_gate_and_a_passing_one(goppi):
    model = goppi.serve(clerk)
    bad = goppi("run", "shop.py:agent", "김 고객 환불", "--json").json["id"]
    goppi("approve", bad)
    assert len(goppi("resume", bad, "--json").json["turns"]) == 6 and goppi.effects == ["refund kim"]

    expect = "{contains: [refunded], calls: [{tool: refund, with: {to: kim}}], max_turns: 4}"
    assert goppi("case", bad[:12], "cases.yaml", "--name", "중복 조회", "--expect", expect).code == 0
    gate = ("eval", "shop.py:agent", "cases.yaml", "--baseline", "baseline.json")
    requests = model.request_count
    for failing in (goppi(*gate[:3], "--replay"), goppi(*gate, "--update")):
        assert failing.code == 1 and "FAIL 중복 조회\n  turns: 6 is over max_turns, 4" in failing.out
    assert model.request_count == requests + 6 and not Path("baseline.json").exists()

    instruct("Look once.")
    stale = goppi(*gate[:3], "--replay")
    assert stale.code == 1 and '+    "text": "Look once."' in stale.out
    assert goppi(*gate, "--update", "--record").code == 0
    assert [goppi(*gate).code, goppi(*gate, "--replay").code] == [0, 0]

    instruct("Be thorough.")
    back = goppi(*gate)
    assert back.code == 1 and "turns grew from 3 to 6" in back.out and "tokens grew" in back.out
    assert goppi.effects == ["refund kim"]


@pytest.mark.parametrize(("suite", "options"), [("cases.yaml", ()), ("cases.jsonl", ("--json",))])
def test_a_printed_case_is_whole_and_replays_with_no_key(goppi, suite, options):
    goppi.serve([call("note", text="\x1b[2J\u202e\x85 줄\r\n끝 😀\n"), "OK"])
    run_id = goppi("run", "shop.py", "메모", "--json").json["id"]
    printed = goppi("case", run_id, *options)
    assert "\x1b" not in printed.out and "메모" in printed.out and "add what a right answer is" in printed.err
    write(suite, printed.out)
    del os.environ["ANTHROPIC_API_KEY"]
    assert goppi("eval", "shop.py", suite, "--replay").code == 0
    assert_one_line(goppi("eval", "shop.py", suite), 2, "No API key")


@pytest.mark.parametrize("before", [f"\ufeff# 메모\r\n{CASES[:-1]}", f"---\n  {CASES}", ""])
def test_a_case_is_added_below_what_a_suite_has(goppi, before):
    goppi.serve(lambda _: "OK")
    run_id = goppi("run", "shop.py", "One\n\n  two", "--json").json["id"]
    Path("cases.yaml").write_bytes(before.encode())
    assert goppi("case", run_id, "cases.yaml").code == 0
    added = Path("cases.yaml").read_bytes()
    assert added.startswith(before.encode()) and added.count(b"\r\n") in (0, added.count(b"\n"))
    assert goppi("eval", "shop.py", "cases.yaml", "--replay", "--only", run_id).code == 0
    assert_one_line(goppi("case", run_id, "cases.yaml"), 2, "cases.yaml, line", "another --name")
    assert_one_line(goppi("case", run_id, "cases.yaml", "--name", "b", "--expect", "contain: x"), 2, "'contains'")
    assert_one_line(goppi("case", run_id, "shop.py"), 2, "shop.py, line")
    assert Path("cases.yaml").read_bytes() == added


def test_settings_are_compared_and_the_cheapest_that_passes_is_named(goppi):
    def script(request):
        effort = request.body["output_config"]["effort"]
        wrong = effort == "low" and "haiku" in request.body["model"]
        return Reply("no" if wrong else "OK", usage={"output_tokens": 100 if effort == "low" else 200})

    goppi.serve(script)
    write("cases.yaml", CASES)
    sweep = ("--model", "claude-opus-5-6, claude-haiku-5-5", "--effort", "low", "--effort", "high", "--repeat", "5")
    result = goppi("eval", "shop.py", "cases.yaml", *sweep)
    assert result.code == 1 and result.out.endswith("The cheapest setting that passes: claude-haiku-5-5, high\n")
    rows = [line.split() for line in result.out.split("PASSED\n")[1].splitlines()[:2]]
    assert [row[1:4] + row[5:] for row in rows] == [["low", "0/5", "0%-43%", "no"], ["high", "5/5", "57%-100%", "yes"]]
    assert "[20/20]" in result.err


def test_json_and_junit_can_contain_any_text_and_nothing_that_tools_print(goppi):
    answer = "<a>&]]>\x00\x1b[31m\ufffe 한글"
    goppi.serve(lambda request: answer if request.results else call("noisy"))
    write("cases.yaml", CASES + '- {name: "<\\"b\\e\\">", prompt: Hi, expect: {contains: 한글, not_calls: refund}}')
    result = goppi("eval", "shop.py", "cases.yaml", "--json", "--junit", "out/junit.xml", "--perform", "noisy")
    cases = result.json["settings"][0]["cases"]
    assert (result.code, [case["passed"] for case in cases]) == (1, [False, True])
    assert cases[0]["trials"][0]["answer"] == answer and "\x1b" not in result.out + result.err
    root = ElementTree.parse("out/junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert [test.get("name") for test in root.iter("testcase")] == ["인사", '<"b\\x1b">']
    assert root.find(".//failure").get("message") == 'the answer lacks "OK"'
    assert "\x1b" not in goppi("eval", "shop.py", "cases.yaml").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "FILE.py:NAME CASES"),
        (("none.yaml",), "Cannot read none.yaml"),
        ((".",), "Cannot read ."),
        (("cases.yaml", "--update"), "--update needs --baseline"),
        (("cases.yaml", "--baseline", "none.json"), "no baseline none.json"),
        (("cases.yaml", "--baseline", "shop.py/b.json", "--update"), "Cannot write"),
        (("cases.yaml", "--baseline", "b.json", "--update", "--effort", "low,high"), "one setting"),
        (("cases.yaml", "--junit", "."), "Cannot write"),
        (("cases.yaml", "--junit", "cases.yaml"), "would write over"),
        (("cases.yaml", "--repeat", "0"), "--repeat"),
        (("cases.yaml", "--tolerance", "nan"), "--tolerance"),
        (("cases.yaml", "--effort", "low,hard"), "'hard'"),
        (("cases.yaml", "--model", "a,,b"), "empty item"),
        (("cases.yaml", "--only", "인자"), "no case"),
    ],
)
def test_wrong_options_are_refused_before_any_request(goppi, words, cause):
    write("cases.yaml", CASES)
    assert_one_line(goppi("eval", "shop.py", *words), 2, cause)


@pytest.fixture
def _no_pauses(monkeypatch):
    monkeypatch.setattr(demo, "ScriptedModel", lambda script, **_: ScriptedModel(script))


@pytest.mark.usefixtures("_no_pauses")
def test_the_demos_ten_cases_pass_with_no_key_and_say_what_they_are(goppi):
    del os.environ["ANTHROPIC_API_KEY"]
    result = goppi("eval", "demo")
    assert result.code == 0 and result.out.endswith("10 cases passed.\n")
    assert "scripted" in result.err and "model-written" in result.err and not Path(".goppi/demo/mail").exists()
    goppi("case", goppi("demo", "--json").json["id"], "mine.yaml")
    assert [goppi("eval", "demo", "mine.yaml", *options).code for options in ((), ("--replay",))] == [0, 0]


def test_the_demos_cases_catch_a_model_that_refunds_regardless(goppi):
    def careless(request):
        steps = [call("refund", payment_id="PAY-A"), call("update_ticket", ticket_id="TICKET-1", status="resolved")]
        return [*steps, "Done"][request.turn - 1]

    report = goppi("eval", "demo", "--base-url", goppi.serve(careless, by_default=False).url, "--json").json
    assert [case["name"] for case in report["settings"][0]["cases"] if case["passed"]] == ["refund-waits-for-a-person"]


@pytest.mark.long
def test_an_interrupted_eval_writes_no_baseline_and_leaves_nothing_running(goppi):
    model = goppi.serve(lambda _: Reply("OK", latency=600))
    write("cases.yaml", CASES)
    process = goppi.start("eval", "shop.py", "cases.yaml", "--baseline", "b.json", "--update")
    until(lambda: model.request_count)
    process.terminate()
    result = finished(process)
    assert result.code == 143 and "Traceback" not in result.err and not Path("b.json").exists()
    assert [run["status"] for run in goppi("runs", "--json").json] == ["stopped"]


USERS_TESTS = """
import sys
import pytest

def test_unrelated():
    assert not {"yaml", "msgspec", "goppi.agent"} & sys.modules.keys()
"""
USERS_CASES = """
import pytest
from goppi import Agent

@pytest.mark.goppi_cases("../cases.yaml", baseline="../baseline.json")
def test_agent(goppi_case):
    assert goppi_case.check(Agent()).measures["turns"] == 1
"""


@pytest.mark.long
def test_the_pytest_plugin_makes_each_case_a_test_and_costs_other_tests_nothing(goppi):
    def pytest_on(file, *options):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "goppi.evals.pytest_plugin",
            "--strict-markers",
            file,
            *options,
        ]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment).stdout

    goppi.serve(lambda _: "OK")
    Path("tests").mkdir()
    write("tests/test_plain.py", USERS_TESTS)
    write("tests/test_agent.py", USERS_CASES)
    write("plain.py", "from goppi import Agent\nagent = Agent()")
    write("cases.yaml", CASES)
    assert goppi("eval", "plain.py", "cases.yaml", "--baseline", "baseline.json", "--update", "--record").code == 0
    assert "1 passed" in pytest_on("tests/test_plain.py")
    write("cases.yaml", CASES + "- {name: b, prompt: p, expect: {contains: x}}")
    assert "1 passed, 1 deselected" in pytest_on("tests/test_agent.py", "-k", "인사")
    output = pytest_on("tests/test_agent.py")
    assert "1 failed, 1 passed" in output and 'the answer lacks "x"' in output and "test_agent[b]" in output
    del os.environ["ANTHROPIC_API_KEY"]
    write("cases.yaml", CASES)
    assert "1 passed" in pytest_on("tests/test_agent.py", "--goppi-replay")
    write("cases.yaml", "")
    output = pytest_on("tests/test_agent.py")
    assert "1 error" in output and "line 1: there are no cases" in output
