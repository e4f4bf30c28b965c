"""What a store can tell about the process that made a token."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from handwritten import DECISION
from helpdesk import outcomes, until

from goppi import Agent, Tool, ToolError
from goppi.store import holders
from goppi.store.locations import open_store
from goppi.testing import ScriptedModel

OTHER = """
import sys
from handwritten import DECISION, WrittenRun
from goppi.store.locations import open_store
store = open_store(sys.argv[1])
run = WrittenRun(store).end("waiting")
store.drop_token(run.token)
print(run.token, flush=True)
for key in sys.stdin:
    store.post("run", key.strip(), DECISION)
    print(store.process_state(run.token), flush=True)
"""


@contextmanager
def other_process(location):
    """Gives the process and a token that it has dropped. The process posts each key that it is sent."""
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", OTHER, location], env=os.environ | {"PYTHONPATH": path}, **pipes
    ) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_this_process_is_alive_after_it_drops_a_token(store):
    token = store.new_token()
    store.drop_token(token)
    assert store.process_state(token) == "alive"


def test_this_process_is_alive_after_it_opens_the_store_afresh():
    token = open_store("runs.db").new_token()
    gc.collect()
    assert open_store("runs.db").process_state(token) == "alive"


def test_on_sqlite_a_killed_process_has_certainly_ended():
    with other_process("runs.db") as (process, token):
        store = open_store("runs.db")
        assert store.process_state(token) == "alive"
        process.kill()
        process.wait()
        assert store.process_state(token) == "ended"


def test_on_postgres_an_absent_process_is_only_unreachable_and_is_alive_once_it_reconnects(postgres, monkeypatch):
    url = postgres.empty_store()
    with other_process(f"{url}&application_name=other") as (process, token):
        store = open_store(url)
        assert store.process_state(token) == "alive"
        postgres.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'other'", url)
        until(lambda: store.process_state(token) == "unreachable")

        print("late", file=process.stdin, flush=True)
        assert process.stdout.readline() == "alive\n"
        assert store.process_state(token) == "alive"
        assert store.inbox("run") == {"late": DECISION}

        process.kill()
        process.wait()
        until(lambda: store.process_state(token) == "ended")  # This can be known only on the process's machine.
        monkeypatch.setattr(holders, "_machine", lambda: "another")
        assert store.process_state(token) == "unreachable"


SENDER = """
import sys
from goppi import Agent, ToolError, tool
from goppi.testing import ScriptedModel, call

@tool(reconcile=lambda: None)
def send():
    print("began", flush=True)
    sys.stdin.readline()

Agent(tools=[send], client=ScriptedModel([call("send")]), store=sys.argv[1]).run("Go", run_id="r")
"""


@pytest.mark.parametrize("is_killed, outcome", [(False, "unknown"), (True, "error")])
def test_nothing_happened_is_not_believed_of_a_process_that_has_only_lost_postgres(postgres, is_killed, outcome):
    def nothing_yet():
        raise ToolError("Nothing was sent.")

    url = postgres.empty_store()
    send = Tool(lambda: "Sent", name="send", reconcile=nothing_yet)
    agent = Agent(tools=[send], client=ScriptedModel(["Done"]), store=url)
    command = [sys.executable, "-c", SENDER, f"{url}&application_name=other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "began\n"
            # A stopped process cannot reconnect.
            process.send_signal(signal.SIGKILL if is_killed else signal.SIGSTOP)
            postgres.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'other'", url
            )
            until(lambda: agent.get("r").status == "stopped" and (process.poll() is not None) == is_killed)
            assert outcomes(agent.resume("r")) == [outcome]
        finally:
            process.kill()
