"""The command as a real process: signals, a terminal, pipes, code pages and start-up."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
from goppi_shell import COMMAND, assert_one_line, finished
from helpdesk import last_text, results, until

from goppi.cli.main import interruptible
from goppi.testing import Fault, call

APPROVE = "Approve? [y]es"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_a_run_that_the_printed_command_finishes(goppi, number):
    model = goppi.serve([call("note", text="a"), Fault.stall(), "Done."])
    process = goppi.start("run", "shop.py", "Hi", "--store", "my runs.db")
    until(lambda: model.request_count == 2)
    assert b"is running" in process.stderr.readline(), "progress comes while the run is under way"
    process.send_signal(number)
    interrupted = finished(process)
    assert interrupted.code == 128 + number
    assert "Traceback" not in interrupted.err
    assert (goppi(*interrupted.suggested("resume")).out, goppi.effects) == ("Done.\n", ["note a"])


def test_a_signal_that_is_repeated_at_once_is_ignored_but_a_later_one_is_not():
    handlers = {}
    with mock.patch("signal.signal", handlers.__setitem__), interruptible():
        pass
    interrupts = []
    for now in (100.0, 100.1, 105.0):
        try:
            with mock.patch("time.monotonic", return_value=now):
                handlers[signal.SIGTERM](signal.SIGTERM, None)
        except KeyboardInterrupt:
            interrupts.append(now)
    assert interrupts == [100.0, 105.0]


def test_a_signal_before_the_run_has_its_exit_code_and_no_traceback(goppi):
    Path("slow.py").write_text("import time\nprint('loading', flush=True)\nwhile True: time.sleep(0.01)")
    process = goppi.start("run", "slow.py", "Hi")
    assert process.stderr.readline() == b"loading\n"
    process.terminate()
    result = finished(process)
    assert (result.code, result.err.strip()) == (143, "")


def test_an_interrupted_irreversible_call_waits_to_be_settled(goppi):
    model = goppi.serve([call("wire"), "Done."])
    process = goppi.start("run", "shop.py", "Hi")
    until(lambda: goppi.effects)
    process.terminate()
    waiting = goppi(*finished(process).suggested("resume"))
    assert waiting.code == 3
    assert goppi("audit", "--json").json[0]["outcome"] == "unknown"
    settled = goppi(*[word for word in waiting.suggested("settle") if word != "--error"], "--by", "lead")
    assert (goppi(*settled.suggested("resume")).code, goppi.effects) == (0, ["wire"])
    assert "TEXT" in results(model.requests[1])[0]
    assert [(row["settled_by"], row["outcome"]) for row in goppi("audit", "--json").json] == [("lead", "ok")]


def test_another_process_cannot_resume_or_prune_a_running_run_but_can_cancel_it(goppi):
    model = goppi.serve([Fault.stall()])
    process = goppi.start("run", "Hi", "--run-id", "a", "--json")
    until(lambda: model.request_count)
    assert_one_line(goppi("resume", "a"), 1, f"process {process.pid}")
    assert_one_line(goppi("prune", "a"), 1, "running")
    assert goppi("cancel", "a").code == 0
    result = finished(process)
    assert (result.code, result.json["reason"]) == (4, "cancelled")


def test_a_terminal_is_asked_and_shown_every_character(goppi):
    hidden = "김\x1b[2K\r\n\u202e\u200b\u3164\ufe0f\U000e0041[red]"
    model = goppi.serve([["\x1b]0;title\x07", call("refund", to=hidden)], call("refund", to="B"), "All done."])
    terminal = goppi.terminal("run", "shop.py", "Hi")
    terminal.expect(r'to: "김\u001b[2K\r\n\u202e\u200b\u3164\ufe0f\U000e0041[red]"')
    terminal.answer(APPROVE, "maybe")
    terminal.answer(APPROVE, "n")
    terminal.answer("Why?", "수상함")
    terminal.answer(APPROVE, "ㅛ")
    result = terminal.finish()
    assert (result.code, goppi.effects, result.out.count("All done.")) == (0, ["refund B"], 1)
    assert not set(result.out) & set("\x1b\x07\r\u202e")
    assert "수상함" in results(model.requests[1])[0]


def test_what_was_typed_before_the_question_approves_nothing(goppi):
    typed = threading.Event()
    goppi.serve([lambda _: typed.wait(30) and call("refund", to="A")])
    terminal = goppi.terminal("run", "shop.py", "Hi")
    terminal.type("y\n")
    terminal.expect("y\r\n")  # The echo proves that the keys are in the terminal's queue.
    typed.set()
    terminal.answer(APPROVE, "")
    assert (terminal.finish().code, goppi.effects) == (3, [])


@pytest.mark.parametrize(("elsewhere", "code"), [("cancel", 4), ("deny", 1)])
def test_a_late_yes_does_not_undo_what_someone_else_decided(goppi, elsewhere, code):
    goppi.serve([call("refund", to="A")])
    terminal = goppi.terminal("run", "shop.py", "Hi", "--run-id", "a")
    terminal.expect(APPROVE)
    goppi(elsewhere, "a")
    terminal.type("y\n")
    assert (terminal.finish().code, goppi.effects) == (code, [])


def test_a_terminal_settles_an_unknown_outcome(goppi):
    model = goppi.serve([call("wire"), "Done."])
    process = goppi.start("run", "shop.py", "Hi", "--run-id", "a")
    until(lambda: goppi.effects)
    process.kill()
    process.wait()
    terminal = goppi.terminal("resume", "a")
    terminal.answer("Did it take effect?", "n")
    terminal.answer("be told?", "The bank has no record.")
    assert (terminal.finish().code, goppi.effects) == (0, ["wire"])
    assert model.requests[1].results[0]["is_error"]
    assert "The bank has no record." in results(model.requests[1])[0]


def test_a_terminal_is_shown_the_answer_of_a_run_that_was_done_already(goppi):
    goppi.serve(["The answer."])
    goppi("run", "Hi", "--run-id", "a")
    assert goppi.terminal("resume", "a").finish().out.count("The answer.") == 1


def test_chat_at_a_terminal_says_how_to_go_on_after_ctrl_c(goppi):
    model = goppi.serve(["반갑습니다"])
    terminal = goppi.terminal("chat")
    terminal.answer("> ", "안녕")
    terminal.expect("done, 1 turn,")
    terminal.expect("> ")
    terminal.interrupt()
    result = terminal.finish()
    assert (result.out.count("반갑습니다"), last_text(model.requests[0])) == (1, "안녕")
    assert result.suggested("chat") == ["chat", "--after", goppi.last_run()["id"]]


def test_a_legacy_code_page_degrades_and_changes_no_exit_code(goppi):
    text = "완료 🎉 — 끝"
    goppi.serve([call("refund", to=text), text])

    def run(*words, encoding="cp949"):
        return finished(goppi.start(*words, env=os.environ | {"PYTHONIOENCODING": "cp949"}), encoding)

    waiting = run("run", "shop.py", text, "--run-id", "a")
    assert waiting.code == 3
    assert r"완료 \U0001f389 \u2014 끝" in waiting.err
    goppi("approve", "a")
    done = run("resume", "a")
    assert (done.code, done.out, goppi.effects) == (0, "완료 ? ? 끝\n", [f"refund {text}"])
    assert run("show", "a", "--json").json["text"] == text
    assert text in run("audit", "--csv", encoding="utf-8").out


def test_a_closed_pipe_changes_neither_the_run_nor_its_exit_code(goppi):
    goppi.serve([call("note", text="a"), call("refund", to="A")])
    reader, writer = os.pipe()
    os.close(reader)
    assert goppi.start("run", "shop.py", "Hi", "--json", stdout=writer, stderr=writer).wait() == 3
    assert goppi.effects == ["note a"]
    for words in (["runs"], ["audit", "--csv"]):
        result = finished(goppi.start(*words, stdout=writer))
        assert (result.code, result.err) == (0, "")
    os.close(writer)


def test_a_run_needs_no_standard_streams(goppi):
    goppi.serve(["Done."])
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *COMMAND, "run", "Hi"]).returncode == 0
    assert goppi.last_run()["text"] == "Done."


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_a_full_disk_lost_is_an_error(goppi):
    with open("/dev/full", "w") as full:
        assert_one_line(finished(goppi.start("runs", "--json", stdout=full)), 1, "No space left")


def test_help_and_runs_import_nothing_slow(goppi):
    goppi.serve(["Done."])
    goppi("run", "Hi")
    for command in ("--help", "runs"):
        result = finished(goppi.start(command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}))
        imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
        assert result.code == 0
        assert "typer" in imported
        assert not imported & {"aiohttp", "anthropic", "asyncio", "genai_prices", "goppi.agent", "rich.console"}


def test_a_logged_exception_that_quotes_the_model_is_harmless(goppi):
    picky = "def picky(to):\n    raise ValueError(to)\n\n@tool(approval=picky)\ndef refund"
    source = Path("shop.py").read_text().replace('@tool(effect="irreversible")\ndef refund', picky)
    Path("shop.py").write_text(source)
    goppi.serve([call("refund", to="\x1b[2J")])
    result = finished(goppi.start("run", "shop.py", "Hi"))
    assert r"ValueError: \x1b[2J" in result.err
    assert "\x1b" not in result.err


def test_a_printed_command_can_be_pasted_when_goppi_is_not_on_the_path(goppi):
    goppi.serve([Fault.status(401), "Done."])
    no_path = os.environ | {"PATH": os.getcwd()}
    failed = finished(goppi.start("run", "Hi", "--run-id", "it's $mine", env=no_path))
    pasted = subprocess.run(failed.err.partition("Continue with: ")[2], shell=True, env=no_path, capture_output=True)
    assert pasted.stdout == b"Done.\n"


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        (["--help"], {"goppi.agent", "goppi.store.sql", "aiohttp", "pydantic"}),
        (["run", "shop.py", "Hi"], {"goppi.demo", "goppi.testing", "goppi.evals", "anthropic", "fastapi", "PIL"}),
    ],
)
def test_a_command_imports_only_what_it_uses(goppi, words, unused):
    goppi.serve(lambda _: "Hello")
    list_modules = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    code = f"{list_modules}; from goppi.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, *words], stdin=subprocess.DEVNULL, text=True)
    imported = set(printed.splitlines()[-1].split())
    assert "goppi.cli" in imported and not imported & unused
