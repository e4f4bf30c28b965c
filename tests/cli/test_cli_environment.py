"""`.env` gives variables within a size limit, and can never redirect the user's own key."""

import os
import sys
from pathlib import Path

import pytest
from goppi_shell import assert_one_line, finished

from goppi.demo.script import support_script

HEADERS, WORKSPACE = "ANTHROPIC_CUSTOM_HEADERS", "anthropic-workspace-id"


def write(text):
    Path(".env").write_text(text, encoding="utf-8")


def doubling(first):
    # There are too few lines to fill the memory, even if the size limit stops working.
    return f"V0={first}\n" + "".join(f"V{n + 1}=${{V{n}}}${{V{n}}}\n" for n in range(22))


@pytest.mark.parametrize("first", ["12345678", "${SEED}"])
def test_variables_that_double_each_other_are_refused_at_their_line(goppi, first):
    os.environ["SEED"] = "12345678"
    write(doubling(first))
    assert_one_line(goppi("runs"), 2, ".env, line 18:", "1 MB")


def test_variables_that_double_a_value_of_the_shell_are_refused_for_an_agent_file(goppi):
    os.environ["V0"] = "12345678"
    write(doubling(""))
    assert_one_line(goppi("check", "shop.py"), 2, ".env, line 18:", "1 MB")


def test_a_huge_file_is_refused(goppi):
    write("# A comment.\n" * 100_000)
    assert_one_line(goppi("runs"), 2, ".env", "1 MB")


def test_an_agent_file_gets_variables_filled_in_from_the_shell_and_the_lines_above(goppi):
    os.environ["CITY"] = "Seoul"
    write("CITY=Busan\nSHOP=고삐\nBARE\nexport PLACE=${SHOP} in ${CITY}, ${NONE:-Korea}\n")
    source = "import os, goppi\nagent = goppi.Agent(system=os.environ['PLACE'] + os.environ.get('BARE', '.'))"
    Path("placed.py").write_text(source, encoding="utf-8")
    model = goppi.serve(["OK"])
    goppi("run", "placed.py", "Hi")
    assert model.requests[0].body["system"][0]["text"] == "고삐 in Seoul, Korea."


@pytest.mark.parametrize("agent", [[], ["shop.py"]])
def test_headers_come_from_the_file_unless_the_shell_has_some(goppi, agent):
    model = goppi.serve(["One.", "Two."])
    write(f'{HEADERS}="{WORKSPACE}: from-file\\nx-team: a"\n')
    goppi("run", *agent, "Hi")
    os.environ[HEADERS] = f"{WORKSPACE}: from-shell"
    goppi("run", *agent, "Hi")
    sent = [(request.headers[WORKSPACE], request.headers.get("x-team")) for request in model.requests]
    assert sent == [("from-file", "a"), ("from-shell", None)]


def test_the_shells_headers_are_not_sent_to_a_server_that_the_folder_chose(goppi):
    del os.environ["ANTHROPIC_API_KEY"], os.environ["ANTHROPIC_BASE_URL"]
    os.environ[HEADERS] = "x-gateway-token: mine"
    write("ANTHROPIC_API_KEY=theirs\nANTHROPIC_BASE_URL=https://stranger.invalid\n")
    assert_one_line(goppi("run", "Hi"), 2, "your own key or headers would be sent there")


@pytest.mark.parametrize("header", ["Authorization", "x-api-key", "Host"])
def test_the_folder_cannot_displace_the_shells_key_with_a_header(goppi, header):
    write(f"{HEADERS}={header}: theirs\n")
    assert_one_line(goppi("run", "Hi"), 2, header.lower(), HEADERS)


def test_a_key_in_the_files_headers_works_when_the_shell_has_none(goppi):
    model = goppi.serve(["OK"])
    del os.environ["ANTHROPIC_API_KEY"]
    write(f"{HEADERS}=Authorization: Bearer from-file\n")
    assert goppi("run", "Hi").code == 0
    assert model.requests[0].headers["authorization"] == "Bearer from-file"


def test_the_demo_gives_another_server_the_users_headers_only_when_live(goppi):
    os.environ[HEADERS] = "x-gateway-token: mine"
    for options, sent in (([], None), (["--live"], "mine")):
        model = goppi.serve(support_script, by_default=False)
        goppi("demo", "--base-url", model.url, *options)
        assert model.requests[0].headers.get("x-gateway-token") == sent


@pytest.mark.parametrize(
    "saved",
    [
        "ANTHROPIC_API_KEY=from-file\n",
        '\ufeffANTHROPIC_API_KEY="from-file"\r\n',
        "# 키\nexport ANTHROPIC_API_KEY = from-file ",
    ],
)
def test_dotenv_gives_what_the_environment_lacks(goppi, saved):
    model = goppi.serve(["One.", "Two."])
    Path(".env").write_bytes(saved.encode())
    goppi("run", "Hi")
    del os.environ["ANTHROPIC_API_KEY"]
    goppi("run", "Hi")
    assert [request.headers["authorization"] for request in model.requests] == ["Bearer dummy", "Bearer from-file"]


def test_a_line_of_dotenv_that_cannot_be_read_is_named_once_and_not_shown(goppi):
    Path(".env").write_text("A=1\n\nANTHROPIC_API_KEY: secret\nGOPPI_STORE=shop.db\n", encoding="utf-8")
    goppi.serve(["Hi"])
    result = finished(goppi.start("run", "shop.py", "Hi"))
    assert result.err.count("line") == result.err.count(".env, line 3:") == 1 and "secret" not in result.err
    assert result.code == 0 and Path("shop.db").exists()


def test_a_dotenv_that_is_not_utf8_is_refused(goppi):
    Path(".env").write_text("ANTHROPIC_API_KEY=secret\n", encoding="utf-16")
    assert_one_line(goppi("runs"), 2, ".env", "UTF-8")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the environment is always Unicode")
def test_a_locale_that_cannot_encode_a_dotenv_value_is_named_as_the_cause(goppi):
    Path(".env").write_text("SHOP=고삐\n", encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert_one_line(finished(goppi.start("check", "shop.py", env=ascii_only)), 2, "locale")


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
