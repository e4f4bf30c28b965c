import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpdesk import until
from served_desk import effects
from service_client import DESK, TOKEN, goppi, numbered, up_to


def test_after_sigkill_every_accepted_run_goes_on_and_no_effect_is_repeated(process, agents):
    first = process("--concurrency", "2")
    ann, key = first.client, {"idempotency-key": "once"}
    paying, decided = ann.run("refund paid"), ann.run("refund")
    ann.by("민아").decide(paying)
    until(effects)
    reading = ann.start("look gate")
    queued = ann.submit("hello", key).json["id"]
    with ann.follow(reading) as events:
        seen = up_to(events, "tool_call")
        first.kill()
    agents[0].deny(decided["id"], decided["pending"][0]["id"])
    Path("gate").touch()

    ann = process().client
    assert ann.submit("hello", key).json["id"] == queued
    assert [ann.result(run_id)["status"] for run_id in (reading, queued, decided["id"])] == ["done"] * 3
    assert numbered(seen + ann.events(reading, seen[-1]["n"])) == numbered(ann.events(reading))
    paying = ann.result(paying["id"])
    assert paying["pending"][0]["needs"] == "settlement"
    assert ann.by("민아").decide(paying, "settle", {"result": {"paid": True}}).status == 202
    assert ann.result(paying["id"])["text"] == 'Done: {"paid":true}'
    assert effects() == [f"refund {paying['id']}"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.long
def test_sigterm_lets_runs_finish_refuses_new_ones_and_leaves_the_queue_for_the_next_start(process, agents):
    first = process("--concurrency", "1", "--drain-seconds", "100")
    ann = first.client
    waiting, paying = ann.run("refund"), ann.run("refund paid")
    ann.by("민아").decide(paying)
    until(effects)
    queued = ann.start("hello")
    with ann.follow(waiting["id"], 4) as idle:
        first.terminate()
        until(lambda: ann.get("/healthz").status == 503)
        assert ann.submit("hello").status == 503
        Path("paid").touch()
        assert not numbered(idle)
    assert first.process.wait(60) == 0
    assert "Traceback" not in first.log
    assert (agents[0].get(paying["id"]).status, agents[0].get(queued).turns) == ("done", [])
    assert process().client.result(queued)["status"] == "done"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.long
def test_a_run_that_outlasts_the_drain_goes_on_at_the_next_start(process, model):
    first = process("--drain-seconds", "0.2")
    run_id = first.client.start("look gate")
    with first.client.follow(run_id) as events:
        up_to(events, "tool_call")
        first.terminate()
        assert "end" not in [event["type"] for event in events]
    assert first.process.wait(60) == 0
    Path("gate").touch()
    assert process().client.result(run_id)["status"] == "done"
    assert model.request_count == 2


@pytest.mark.long
def test_the_cli_decides_and_resumes_served_runs(process):
    served = process()
    ann = served.client
    waiting, stopped = ann.run("refund"), ann.run("look", limits={"usd": 0.000001})
    assert goppi("approve", waiting["id"], waiting["pending"][0]["id"]).returncode == 0
    assert ann.result(waiting["id"])["status"] == "done"
    denied, parent = ann.run("delegate"), ann.run("delegate")
    assert goppi("deny", denied["id"]).returncode == goppi("cancel", parent["children"][0]).returncode == 0
    assert "denied" in ann.result(denied["id"])["text"] and "cancelled" in ann.result(parent["id"])["text"]
    resumed = goppi("resume", stopped["id"], "--usd", "1")
    assert (resumed.returncode, resumed.stdout) == (0, "Done: seen for <ann>\n")


@pytest.mark.long
def test_the_cli_settles_a_childs_call_that_a_crash_cut_off(process):
    first = process()
    run = first.client.run("delegate never")
    first.client.by("민아").decide(run)
    until(effects)
    first.kill()
    ann = process().client
    assert until(lambda: ann.result(run["id"])["pending"])[0]["needs"] == "settlement"
    assert goppi("settle", run["id"], "--result", "paid").returncode == 0
    until(lambda: ann.result(run["id"])["text"] == "Done: Done: paid")


@pytest.mark.long
def test_without_a_token_one_is_made_and_printed(process):
    served = process(variables={})
    assert served.client.get("/v1/runs").status == 401
    assert served.client.by(re.search(r"Token: (\S+)", served.log)[1]).run("hello")["owner"] == "admin"


@pytest.mark.long
def test_what_stops_the_service_from_starting_is_said_in_one_line():
    Path("keyless.py").write_text("from goppi import Agent\nagent = Agent()\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in {
            (f"{DESK}:desk", "--port", str(taken.getsockname()[1])): "Cannot listen",
            (f"{DESK}:desk", "--port", "0", "--webhook", "http://127.0.0.1:9"): "GOPPI_WEBHOOK_SECRET",
            ("keyless.py", "--port", "0"): "ANTHROPIC_API_KEY",
        }.items():
            result = goppi("serve", *arguments)
            assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
            assert words in result.stderr


@pytest.mark.long
@pytest.mark.timeout(400)
def test_schemathesis_finds_no_500_no_open_route_and_no_response_off_its_schema(process):
    served = process()
    admin = served.client.by("admin")
    runs = [admin.run(prompt) for prompt in ("refund", "delegate", "look", "fail")]
    known = {"name": ["desk", "judge"], "id": [run["id"] for run in runs], "call": [runs[0]["pending"][0]["id"]]}
    lines = [f"[dictionaries.{name}]\nvalues = {values!r}" for name, values in known.items()]
    lines += ["[parameters]", *(f'"path.{name}" = {{ dictionary = "{name}", probability = 0.7 }}' for name in known)]
    Path("schemathesis.toml").write_text("\n".join(lines))
    checks = (
        "not_a_server_error ignored_auth status_code_conformance content_type_conformance response_schema_conformance"
    )
    url = f"http://127.0.0.1:{admin.port}"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{url}/openapi.json",
        "--url",
        url,
        "--seed",
        "7",
    ]
    command += ["-H", f"Authorization: Bearer {TOKEN['admin']}", "--checks", checks.replace(" ", ","), "-n", "25"]
    command += ["--suppress-health-check", "too_slow"]  # That check measures only this machine.
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "Tested: 11" in result.stdout  # That is every route except /openapi.json.
    assert "Traceback" not in served.log
