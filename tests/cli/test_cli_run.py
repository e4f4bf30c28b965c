"""`goppi run`, `chat`, `resume` and `fork`."""

import os
from pathlib import Path

import pytest
from goppi_shell import AGENT_FILE, assert_one_line
from helpdesk import last_text

from goppi import Agent
from goppi.cli import terminal
from goppi.testing import Fault, ScriptedModel, call


def test_the_answer_alone_goes_to_stdout_and_progress_and_the_table_to_stderr(goppi):
    goppi.serve([Fault.status(529), ["Looking.", call("look", text="결제")], "답변입니다."])
    result = goppi("run", "shop.py:agent", "Hello")
    assert (result.code, result.out) == (0, "답변입니다.\n")
    for part in ("! asking again", '> look {"text":"결제"}', "< look ok: 결제", "cache read", "done, 2 turns, $0.0"):
        assert part in result.err


def test_json_is_whole_whatever_the_agent_file_and_its_tools_print(goppi):
    Path("loud.py").write_text("print('from the file')\nfrom shop import agent\n")
    goppi.serve([call("noisy"), "Done."])
    result = goppi("run", "loud.py", "Hello", "--json")
    assert result.json["text"] == "Done."
    assert result.json == goppi.last_run()
    assert all(f"from {who}" in result.err for who in ("the file", "the tool", "its child"))


@pytest.mark.parametrize(
    ("script", "code", "status"),
    [([Fault.status(401)], 1, "failed"), ([call("refund", to="A")], 3, "waiting"), ([], 4, "stopped")],
)
@pytest.mark.parametrize("json", [True, False])
def test_unfinished_work_has_its_exit_code_and_no_answer(goppi, script, code, status, json):
    goppi.serve(script)
    result = goppi("run", "shop.py", "Hello", "--usd", "1" if script else "0.000001", *["--json"] * json)
    assert (result.code, goppi.effects) == (code, [])
    assert (result.json["status"], result.json["text"]) == (status, None) if json else result.out == ""


def test_the_printed_command_continues_a_stopped_run_from_another_folder(goppi, tmp_path, monkeypatch):
    goppi.serve([call("note", text="a"), "A summary.", "Done."])
    stopped = goppi("run", "shop.py", "Hello", "--turns", "1", "--store", str(tmp_path / "my runs.db"))
    assert stopped.code == 4
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = goppi(*["9" if word == "N" else word for word in stopped.suggested("resume")])
    assert (result.code, result.out, goppi.effects) == (0, "Done.\n", ["note a"])


def test_a_run_keeps_its_agent_server_and_model_when_it_is_resumed_continued_or_forked(goppi):
    default = goppi.serve([])
    local = goppi.serve([Fault.status(401), "One.", "Two.", "Three.", "Four."], by_default=False)
    first = goppi("run", "shop.py", "Hi", "--base-url", local.url, "--model", "local-model", "--json").json["id"]
    assert goppi("resume", first).out == "One.\n"
    assert goppi("run", "--after", first, "More").out == "Two.\n"
    assert goppi("fork", first, "0").out == "Three.\n"
    assert goppi("chat", "--after", first, stdin=b"More\n").out == "Four.\n"
    assert default.requests == []
    assert {(request.body["model"], len(request.body["tools"])) for request in local.requests} == {("local-model", 6)}


def test_a_run_is_resumed_in_the_store_that_has_it_whatever_the_agent_names(goppi):
    Path("own.py").write_text("from goppi import Agent\nagent = Agent(store='own.db')\n")
    goppi.serve([Fault.status(401), "Done."])
    goppi("run", "own.py", "Hi", "--store", ".goppi/runs.db", "--run-id", "a")
    assert goppi("resume", "a").out == "Done.\n"


def test_a_run_from_python_needs_its_agent_named_and_the_hints_say_so(goppi):
    goppi.serve([call("refund", to="A"), call("refund", to="B"), "Done."])
    Agent(name="shop", tools=[_shop_tool("refund")]).run("Hi", run_id="py")
    assert_one_line(goppi("resume", "py"), 2, "started from Python")
    assert goppi("approve", "py").suggested("resume") == ["resume", "py", "FILE.py:NAME"]
    again = goppi("resume", "py", "shop.py")
    goppi("approve", "py")
    assert goppi(*again.suggested("resume")).out == "Done.\n"


def _shop_tool(name):
    variables = {"__file__": os.path.abspath("shop.py")}
    exec(Path("shop.py").read_text(), variables)
    return variables[name]


def test_a_run_id_that_exists_is_shown_and_not_paid_for_again(goppi):
    goppi.serve(["Once."])
    assert [goppi("run", "Hi", "--run-id", "job 1").out for _ in range(2)] == ["Once.\n"] * 2
    assert_one_line(goppi("run", "Other", "--run-id", "job 1"), 1, "another prompt")


def test_a_fork_does_not_repeat_an_effect_unasked(goppi):
    goppi.serve([call("note", text="a"), "Done.", call("note", text="a")])
    goppi("run", "shop.py", "Hi", "--run-id", "a")
    fork = goppi("fork", "a", "0", "--prompt", "Again")
    assert (fork.code, goppi.effects) == (3, ["note a"])
    assert "REPEAT" in fork.err
    assert "forked from a" in goppi("show", goppi.last_run()["id"]).out
    assert_one_line(goppi("fork", "a", "7"), 2, "has 2 turns")


def test_chat_carries_the_conversation_and_says_how_to_go_on(goppi):
    model = goppi.serve(["하나", "둘", "셋"])
    chat = goppi("chat", "shop.py", "--store", "chat.db", stdin="\ufeff안녕\r\n\r\n또\r\n/exit\r\nunread".encode())
    assert (chat.code, chat.out) == (0, "하나\n둘\n")
    assert goppi(*chat.suggested("chat"), stdin=b"more").out == "셋\n"
    assert [(len(r.messages), last_text(r)) for r in model.requests] == [(1, "안녕"), (3, "또"), (5, "more")]


def test_chat_goes_on_without_a_refused_message_and_exits_with_its_code(goppi):
    model = goppi.serve([Fault.status(400), "Fine."])
    chat = goppi("chat", stdin=b"bad\ngood\n")
    assert (chat.code, chat.out, model.requests[1].prompt) == (1, "Fine.\n", "good")


def test_resume_takes_another_model_and_the_run_keeps_it(goppi):
    model = goppi.serve([Fault.status(401), Fault.status(401), "Fine."])
    run_id = goppi("run", "Go", "--model", "claude-haiku-5-5", "--json").json["id"]
    goppi("resume", run_id, "--model", "claude-opus-5-6")
    assert goppi("resume", run_id).out == "Fine.\n"
    assert [request.body["model"] for request in model.requests] == ["claude-haiku-5-5", *["claude-opus-5-6"] * 2]


def test_chat_ends_where_a_call_waits(goppi):
    goppi.serve([call("refund", to="A")])
    assert goppi("chat", "shop.py", stdin=b"refund\ny\n").code == 3
    assert goppi.effects == []


@pytest.mark.parametrize("saved", ["첫 줄\n둘째 줄", "\ufeff첫 줄\r\n둘째 줄", "첫 줄\r둘째 줄\n \n"])
def test_a_prompt_on_stdin_reads_the_same_however_it_was_saved(goppi, saved):
    model = goppi.serve(["Done."])
    goppi("run", "-", stdin=saved.encode())
    assert model.requests[0].prompt == "첫 줄\n둘째 줄"


@pytest.mark.parametrize("command", [["run", "-"], ["chat"]])
def test_stdin_that_is_not_utf8_or_too_long_is_refused(goppi, command, monkeypatch):
    for encoding in ("cp949", "utf-16"):
        assert_one_line(goppi(*command, stdin="안녕".encode(encoding)), 2, "UTF-8")
    monkeypatch.setattr(terminal, "MAX_INPUT_CHARACTERS", 10)
    assert_one_line(goppi(*command, stdin=b"x" * 11), 2, "more than 10")


@pytest.mark.parametrize("command", [["run", "Hi"], ["demo", "--live"]])
def test_a_missing_key_is_one_line(goppi, command):
    del os.environ["ANTHROPIC_API_KEY"]
    assert_one_line(goppi(*command), 2, "ANTHROPIC_API_KEY")


@pytest.mark.parametrize("command", [["run", "Hi"], ["demo"]])
@pytest.mark.parametrize("store", ["shop.py/runs.db", "shop.py", "."])
def test_a_store_that_cannot_be_written_is_one_line(goppi, command, store):
    assert_one_line(goppi(*command, "--store", store), 1, str(Path(store).resolve()))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "gone.py", "Hi"], "no file"),
        (["run", "shop.py:other", "Hi"], "Its agents: agent"),
        (["run", "no.such:agent", "Hi"], "No module named"),
        (["run", "shop.py:agent"], "Give a prompt"),
        (["run", "this", "works"], "in quotes"),
        (["run", "a", "b", "c"], "in quotes"),
        (["run", " "], "prompt"),
        (["run", "Hi", "--usd", "nan"], "--usd"),
        (["run", "Hi", "--turns", "0"], "--turns"),
        (["run", "Hi", "--base-url", "http://127.0.0.1:1/?key=1"], "query"),
        (["run", "Hi", "--after", "a"], "no store"),
        (["show", "\udcbe"], "Argument 2"),
        (["audit", "--csv", "--json"], "not both"),
    ],
)
def test_bad_arguments_are_one_line(goppi, words, cause):
    assert_one_line(goppi(*words), 2, cause)


def test_limits_apply_to_a_run_id_that_exists(goppi):
    goppi.serve([call("look", text="a"), "So far", "Done"])
    assert goppi("run", "shop.py", "Go", "--run-id", "job", "--turns", "1").code == 4
    assert goppi("run", "shop.py", "Other", "--run-id", "job", "--turns", "5").code == 1
    for _ in range(2):
        assert goppi("run", "shop.py", "Go", "--run-id", "job", "--turns", "5").out == "Done\n"


def test_a_subagents_run_points_to_its_root(goppi):
    Path("team.py").write_text(f"{AGENT_FILE}\nlead = Agent(tools=[agent.as_tool()])\n", encoding="utf-8")
    goppi.serve([call("shop", task="Pay"), call("refund", to="me")])
    child = goppi("run", "team.py:lead", "Go", "--run-id", "root", "--json").json["children"][0]
    assert_one_line(goppi("resume", child), 2, "subagent's run", "resume root")
    assert_one_line(goppi("fork", child, "0"), 2, "belongs to a subagent, so you must also name its agent")


def test_a_map_is_continued_by_its_code(goppi):
    Agent(client=ScriptedModel([])).map([""], run_id="job")
    assert_one_line(goppi("resume", "job"), 2, "running the map again")
    assert_one_line(goppi("run", "--after", "job", "Go"), 2, "no conversation")
