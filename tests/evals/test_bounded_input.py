"""No case file, baseline or recording can make an eval hang, or fill the memory or the stack."""

import signal
from pathlib import Path

import pytest
from cli.goppi_shell import finished
from helpdesk import until

from goppi import SetupError
from goppi.evals import expectations
from goppi.evals.cases import load_suite, recording_path
from goppi.evals.evaluation import evaluate
from goppi.evals.gate import load_baseline

ANSWER = "Your refund has been sent to the card that you used and it will arrive within three working days!"
CASES = """\
- name: slow one
  prompt: Help
  expect:
    regex: '^(\\w+\\s?)+$'
- {name: quick one, prompt: Help, expect: {regex: '(?i)^your REFUND'}}
"""


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def test_a_regex_that_backtracks_fails_its_own_case_with_the_line(scripted):
    agent, _ = scripted(lambda request: ANSWER)
    slow, quick = evaluate(agent, write("cases.yaml", CASES), repeat=2).settings[0].cases
    assert quick.passed and not slow.passed
    assert "the case 'slow one' could not be judged: cases.yaml, line 4: the regex" in slow.problems[0]


def test_a_regex_that_was_too_slow_once_is_not_waited_for_again(monkeypatch):
    monkeypatch.setattr(expectations, "REGEX_SECONDS", 0.1)
    (regex,) = load_suite(write("cases.yaml", CASES))[0].expect.regex
    for text in (ANSWER, "quick"):
        with pytest.raises(SetupError, match="did not finish"):
            regex.is_in(text)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_obeys_a_signal_while_a_regex_backtracks(goppi, number):
    goppi.serve(lambda request: ANSWER)
    write("cases.yaml", CASES)
    process = goppi.start("eval", "shop.py", "cases.yaml")
    until(lambda: b"quick one" in process.stderr.readline())
    process.send_signal(number)
    assert finished(process).code == 128 + number


CASE = "- {name: a, prompt: Help, expect: {output: {a: %s}}}\n"
HOSTILE = {
    "a long text": ("[&a " + "x" * 100_000 + ", *a" * 2000 + "]", "aliases"),
    "a long key": ("[&a {? " + "x" * 100_000 + ": 1}" + ", *a" * 2000 + "]", "aliases"),
    "a chain": ("[&a0 [x]" + "".join(f", &a{n + 1} [*a{n}]" for n in range(1200)) + "]", "nested too deeply"),
    "merges": (
        "[&a0 {x: 1}" + "".join(f", &a{n + 1} {{<<: *a{n}, k{n}: *a{n}}}" for n in range(40)) + "]",
        "aliases",
    ),
    "brackets": ("[" * 100_000, "nest"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_what_grows_past_the_limits_is_refused_at_its_line(kind):
    value, problem = HOSTILE[kind]
    with pytest.raises(SetupError, match=f"cases.yaml, line 2: .*{problem}"):
        load_suite(write("cases.yaml", "# Cases\n" + CASE % value))
    with pytest.raises(SetupError, match=f"baseline.json, line 1: .*{problem}"):
        load_baseline(write("baseline.json", f"{{cases: {value}}}"))


@pytest.mark.parametrize("depth", [150, 100_000])
def test_json_lines_have_the_same_limit_of_depth(depth):
    line = '{"name": "a", "prompt": "Help", "expect": {"output": ' + "[" * depth + "]" * depth + "}}"
    with pytest.raises(SetupError, match="line 1: it is nested too deeply"):
        load_suite(write("cases.jsonl", line))


def test_a_regex_that_is_nested_too_deeply_is_refused_at_its_line():
    with pytest.raises(SetupError, match="line 1: the regex is not valid"):
        load_suite(write("cases.yaml", "- {name: a, prompt: Help, expect: {regex: '" + "(" * 5000 + ")" * 5000 + "'}}"))


def test_a_recording_that_is_nested_too_deeply_is_damaged(scripted, try_case):
    agent, _ = scripted(["OK"])
    try_case(agent, "expect: {status: done}", record=True)
    path = recording_path(Path("cases.yaml"), "a")
    deep = '"text":' + "[" * 100_000 + "]" * 100_000
    write(path, path.read_text(encoding="utf-8").replace('"text":"OK"', deep))
    with pytest.raises(SetupError, match="the recording is damaged"):
        try_case(agent, "expect: {status: done}", replay=True)
