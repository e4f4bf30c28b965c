from pathlib import Path

from goppi_shell import AGENT_FILE, assert_one_line

from goppi import Agent
from goppi.testing import ScriptedModel, call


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
