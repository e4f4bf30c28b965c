"""The default agent, and loading an agent from a file."""

from pathlib import Path

import pytest
from goppi_shell import assert_one_line
from helpdesk import results

from goppi.testing import Fault, call


def test_the_default_agent_reads_the_current_folder_but_not_its_secrets(goppi, monkeypatch):
    Path("work").mkdir()
    monkeypatch.chdir("work")
    Path("메모.txt").write_text("환불은 3일", encoding="utf-8")
    Path(".env").write_text("SECRET=hunter2", encoding="utf-8")
    reads = [call("read_file", path="메모.txt"), call("read_file", path=".env"), call("grep_files", pattern="hunter")]
    model = goppi.serve([reads, "3일입니다"])
    result = goppi("run", "환불은 며칠?")
    assert (result.code, result.out) == (0, "3일입니다\n")
    assert "shell" in [tool["name"] for tool in model.requests[0].body["tools"]]
    assert "환불은 3일" in results(model.requests[1])[0] and "hunter2" not in str(model.requests[1].body)


def test_a_resume_from_elsewhere_reads_the_same_folder(goppi, monkeypatch):
    store = str(Path("runs.db").resolve())
    model = goppi.serve([Fault.status(400), call("list_files"), "Done"])
    assert goppi("run", "Look", "--run-id", "r", "--store", store).code == 1
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert goppi("resume", "r", "--store", store).code == 0
    assert "shop.py" in results(model.requests[-1])[0]


def test_in_a_home_folder_dot_files_are_hidden(goppi):
    Path(".bash_history").write_text("mysql -phunter2", encoding="utf-8")
    model = goppi.serve([call("read_file", path=".bash_history"), "Done"])
    goppi("run", "Look")
    assert model.requests[1].results[0]["is_error"]


def test_in_the_root_folder_the_default_agent_has_no_tools(goppi, monkeypatch, tmp_path):
    monkeypatch.chdir("/")
    model = goppi.serve(["Hi"])
    assert "no tools here" in goppi("run", "Hello", "--store", str(tmp_path / "runs.db")).err
    assert "tools" not in model.requests[0].body


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def broken(:", "SyntaxError"),
        ("\nimport no_such_package", "line 2: ModuleNotFoundError"),
        ("raise ValueError('two\\nlines')", "line 1: ValueError: two lines"),
        ("raise SystemExit", "SystemExit"),
        ("from goppi import Agent\nagent = Agent(max_tokens=0)", "line 2: SetupError: max_tokens"),
        ("agent = 1", "no Agent"),
        ("from goppi import Agent\na, b = Agent(), Agent()", "several agents (a, b)"),
    ],
)
def test_a_bad_agent_file_is_one_line(goppi, code, cause):
    Path("bad.py").write_text(code)
    assert_one_line(goppi("run", "bad.py", "Hi"), 2, "bad.py", cause)


def test_an_agent_file_may_have_a_bom_hangul_and_an_alias(goppi):
    Path("상담 봇.py").write_bytes("\ufefffrom goppi import Agent\r\n봇 = alias = Agent(system='친절')\r\n".encode())
    model = goppi.serve(["Done."])
    assert goppi("run", "상담 봇.py", "Hi").code == 0
    assert model.requests[0].body["system"][0]["text"] == "친절"
