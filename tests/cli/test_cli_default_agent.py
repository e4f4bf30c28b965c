import os
from pathlib import Path

import pytest
from goppi_shell import assert_one_line
from helpdesk import results

from goppi.testing import Fault, call


def test_it_reads_the_current_folder_but_not_its_secrets(goppi, monkeypatch):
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


def test_in_the_root_folder_it_has_no_tools(goppi, monkeypatch, tmp_path):
    monkeypatch.chdir("/")
    model = goppi.serve(["Hi"])
    assert "no tools here" in goppi("run", "Hello", "--store", str(tmp_path / "runs.db")).err
    assert "tools" not in model.requests[0].body


@pytest.mark.parametrize("command", [["run", "Hi"], ["chat"], ["demo", "--live"]])
@pytest.mark.parametrize("also", ["", "ANTHROPIC_API_KEY=theirs\n"])
@pytest.mark.parametrize("server", ["https://gateway.invalid", "http://localhost@gateway.invalid"])
def test_a_folder_cannot_choose_where_the_users_key_goes(goppi, command, also, server):
    del os.environ["ANTHROPIC_BASE_URL"]
    Path(".env").write_text(f"{also}ANTHROPIC_BASE_URL={server}\n", encoding="utf-8")
    assert_one_line(goppi(*command), 2, ".env", "ANTHROPIC_BASE_URL", "--base-url")


def test_a_folder_may_choose_a_server_on_this_machine(goppi):
    model = goppi.serve(["Hi"])
    Path(".env").write_text(f"ANTHROPIC_BASE_URL={os.environ.pop('ANTHROPIC_BASE_URL')}\n", encoding="utf-8")
    assert goppi("run", "Hello").code == 0 and len(model.requests) == 1


@pytest.mark.parametrize(
    "lines", ["GOPPI_STORE=${ANTHROPIC_API_KEY}.db", "A=${ANTHROPIC_API_KEY}\nGOPPI_STORE=${A}.db"]
)
def test_a_folder_cannot_put_the_users_variables_into_an_address(goppi, lines):
    Path(".env").write_text(lines, encoding="utf-8")
    assert_one_line(goppi("run", "Hi"), 2, ".env", "GOPPI_STORE")


def test_a_setting_may_be_built_from_the_file_and_the_home_folder(goppi):
    goppi.serve(["Hi"])
    Path(".env").write_text("NAME=shop\nGOPPI_STORE=${HOME}/${NAME}.db", encoding="utf-8")
    assert goppi("run", "Hello").code == 0 and Path("shop.db").exists()


def test_only_an_agent_file_gets_variables_that_are_not_goppis(goppi):
    goppi.serve([lambda _: os.environ.get("SHOP_NAME", "unset")] * 2)
    Path(".env").write_text("SHOP_NAME=고삐", encoding="utf-8")
    assert [goppi("run", *agent, "Hi").out for agent in ([], ["shop.py"])] == ["unset\n", "고삐\n"]
