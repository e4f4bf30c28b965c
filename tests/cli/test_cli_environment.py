"""What `.env` may do: fill in variables within bounds, and add headers without redirecting the user's own key."""

import os
from pathlib import Path

import pytest
from goppi_shell import assert_one_line

from goppi.demo.script import support_script

HEADERS, WORKSPACE = "ANTHROPIC_CUSTOM_HEADERS", "anthropic-workspace-id"


def write(text):
    Path(".env").write_text(text, encoding="utf-8")


def doubling(first):
    # Too few to fill the memory if the bound were lost.
    return f"V0={first}\n" + "".join(f"V{n + 1}=${{V{n}}}${{V{n}}}\n" for n in range(22))


@pytest.mark.parametrize("first", ["12345678", "${SEED}"])
def test_variables_that_double_each_other_are_refused_at_their_line(goppi, first):
    os.environ["SEED"] = "12345678"
    write(doubling(first))
    assert_one_line(goppi("runs"), 2, ".env, line 18:", "1 MB")


def test_so_are_those_that_grow_only_from_the_shells_value_for_an_agent_file(goppi):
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
