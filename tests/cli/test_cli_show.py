"""`goppi show` and `goppi ui`."""

import re
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from goppi_shell import assert_one_line, finished

from goppi import tool, workflow
from goppi.testing import Fault, call

TEAM = """
from goppi import Agent
from shop import agent as clerk

lead = Agent(name="lead", tools=[clerk.as_tool()])
"""


@tool(effect="irreversible")
def pay(to: str) -> str:
    """Pay someone."""
    return "paid"


def test_a_subagents_call_is_shown_with_commands_that_work(goppi):
    Path("team.py").write_text(TEAM, encoding="utf-8")
    goppi.serve([call("shop", task="환불"), call("refund", to="김"), "Refunded.", "Done."])
    goppi("run", "team.py:lead", "Hi", "--run-id", "root")
    shown = goppi("show", "root")
    (child,) = re.findall(r"handed to (\S+)", shown.out)
    assert re.search(rf"{child} +shop +waiting +1 ", shown.out)
    assert goppi("show", child).suggested("resume") == ["resume", "root"]
    assert goppi(*goppi(*shown.suggested("approve")).suggested("resume")).code == 0
    assert goppi.effects == ["refund 김"]

    def ids(*options):
        return [run["id"] for run in goppi("runs", "--json", *options).json]

    assert (ids(), ids("--all"), ids("--search", "refund 김")) == (["root"], [child, "root"], [child])


def test_a_workflow_shows_its_steps_and_a_map_its_unfinished_items_first(goppi, scripted):
    agent, _ = scripted(lambda request: call("pay", to="A") if request.prompt == "29" else "Done.", tools=[pay])
    with workflow("nightly") as flow:
        flow.step("fetch", lambda: 30)
        runs = agent.map(map(str, range(30)), run_id="items")
    assert re.search(r"nightly .* waiting .*\(workflow\)", goppi("runs").out)
    shown = goppi("show", "nightly")
    assert re.search(r"step fetch .*: 30", shown.out) and "items (+20 below)" in shown.out
    assert shown.out.endswith("Continue by running the workflow again with the id nightly.\n")
    assert shown.suggested("approve") == ["approve", runs[29].id, runs[29].pending[0].id]
    listed = re.findall(r"^(items\.\w+)", goppi("show", "items").out, re.MULTILINE)
    assert (len(listed), listed[0]) == (20, runs[29].id)
    assert all(run.id in goppi("show", "items", "--full").out for run in runs)
    agent.cancel("nightly")
    assert "goppi approve" not in goppi("show", runs[29].id).out


def test_the_rows_of_a_run_with_compactions_and_broken_attempts_add_up(goppi, scripted):
    @tool(effect="read", result_tokens=None)
    def read(page: int) -> str:
        """Read a page."""
        return f"word {page} " * (9_000 if page == 3 else 300)

    steps = iter([Fault.cut(), *(call("read", page=page) for page in range(6)), "Done."])
    script = lambda request: "So far." if request.wants_summary else next(steps)  # noqa: E731
    run = scripted(script, tools=[read], compact_at=15_000)[0].run("Go")
    out = goppi("show", run.id).out
    assert all(words in out for words in ("broken attempt at", "a summary took the place", "Blow-up in turn"))
    *rows, total = [float(cost) for cost in re.findall(r"\d +~?\$([\d.]+)", out)]
    assert len(rows) == len(run.turns) + 2 and sum(rows) == pytest.approx(total, abs=len(rows) * 0.00005)


def test_show_prints_the_request_of_a_turn(goppi):
    model = goppi.serve([call("look", text="가"), "Done."])
    goppi("run", "shop.py", "Hi", "--run-id", "a")
    assert goppi("show", "a", "--request", "2").json == model.requests[1].body
    assert_one_line(goppi("show", "a", "--request", "3"), 2, "no turn 3")


def test_html_goes_to_a_private_file_in_this_folder_whatever_the_id(goppi):
    goppi.serve(["안녕하세요."])
    goppi("run", "shop.py", "Hi", "--run-id", "../한글")
    assert goppi("show", "../", "--html").out == "Wrote _._한글.html\n"
    assert "안녕하세요." in Path("_._한글.html").read_text(encoding="utf-8")
    assert stat.S_IMODE(Path("_._한글.html").stat().st_mode) == 0o600
    assert goppi("show", "../", "-o", "run.html").code == 0 and Path("run.html").exists()
    assert_one_line(goppi("show", "../", "--html", "-o", "no/run.html"), 2, "Cannot write no/run.html")
    assert_one_line(goppi("show", "../", "--html", "--json"), 2, "--json")


def test_ui_says_why_it_cannot_start(goppi):
    assert_one_line(goppi("ui"), 2, "no store")
    goppi("demo")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(goppi("ui", "--port", str(taken.getsockname()[1])), 2, "in use", "--port")


@pytest.mark.long
def test_ui_serves_on_loopback_to_the_token_alone_until_it_is_interrupted(goppi):
    goppi("demo")
    process = goppi.start("ui")
    address, token = re.fullmatch(
        r"(http://127.0.0.1:\d+/)\?token=(\S{32})\n", process.stdout.readline().decode()
    ).groups()
    with pytest.raises(HTTPError, match="401") as refusal:
        urlopen(address)
    refusal.value.close()
    with urlopen(
        Request(f"{address}run?id={goppi.last_run()['id']}", headers={"authorization": f"Bearer {token}"})
    ) as page:
        assert "costs are simulated" in page.read().decode()
    process.send_signal(signal.SIGINT)
    result = finished(process)
    assert (result.code, result.err.count("\n")) == (130, 1) and token not in result.err


@pytest.mark.long
@pytest.mark.parametrize("words", [["ui"], ["show", "run", "--html"]])
def test_a_missing_extra_is_named(goppi, words):
    goppi("demo")
    code = "import sys; sys.modules.update(fastapi=None, uvicorn=None, jinja2=None); from goppi.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "pip install 'goppi[serve]'" in done.stderr


def test_an_eval_and_its_trials_are_not_offered_for_resuming(goppi):
    goppi.serve([Fault.status(400)])
    Path("cases.yaml").write_text("- {name: a, prompt: Hi, expect: {contains: [OK]}}", encoding="utf-8")
    goppi("eval", "shop.py:agent", "cases.yaml")
    listed = goppi("runs", "--all", "--json").json
    assert [run["status"] == "done" for run in listed] == [False, False]
    assert all("Continue" not in goppi("show", run["id"]).out for run in listed)


def test_show_gives_each_turn_and_whole_texts_on_request(goppi):
    long = "가" * 500
    goppi.serve([call("look", text=long), "Done."])
    run = goppi("run", "shop.py", "Hi", "--json").json
    shown = goppi("show", run["id"][:8]).out
    for turn in run["turns"]:
        assert turn["request_id"] in shown
        assert re.search(rf"{turn['number']} +{turn['stop_reason']} .* \${turn['cost']:.4f}", shown)
    assert long not in shown
    assert goppi("show", run["id"], "--full").out.count(long) == 2
    assert_one_line(goppi("show", "nope"), 2, "no run nope")
