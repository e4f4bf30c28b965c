import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpdesk import until

from goppi.testing import Reply, ScriptedModel, call

JOB = """
import signal, sys
from goppi import Agent, Limits, workflow

def note(text: str) -> None:
    with open("effects.txt", "a") as file:
        print(text, file=file)

signal.signal(signal.SIGINT, signal.default_int_handler)
lead = Agent(tools=[Agent(name="clerk", tools=[note]).as_tool()], base_url=sys.argv[1], api_key="dummy")
with workflow("job", limits=Limits(usd=50)) as flow:
    flow.step("first", note, "first")
    assert all(run.text for run in lead.map([f"lead {n}" for n in range(20)], concurrency=4))
    flow.step("last", note, "last")
"""


def script(request):
    if request.turn > 1:
        return Reply("Done", latency=0.02)
    if request.prompt.startswith("lead"):
        return call("clerk", task=request.prompt.removeprefix("lead "))
    return call("note", text=request.prompt)


def effects():
    return path.read_text().split() if (path := Path("effects.txt")).exists() else []


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_workflow_that_is_ended_again_and_again_repeats_no_effect(ending):
    with ScriptedModel(script) as model, model.serve() as url:
        command = [sys.executable, "-c", JOB, url]
        for count in (3, 8, 13):
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                until(lambda count=count: len(effects()) >= count)
                process.send_signal(ending)
        subprocess.run(command, check=True, timeout=120)
    done = effects()
    assert len(done) == len(set(done)) and (done[0], done[-1]) == ("first", "last")
