import asyncio
import fcntl
import os
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpdesk import outcomes, results, until

from goppi import SetupError, ToolError
from goppi.testing import call
from goppi.tools.context import OutcomeUnknown
from goppi.toolsets import Shell, sandbox

PROGRAMS = Path(__file__).parents[2] / "scripts" / "programs.sh"
# Every process of these commands inherits a lock, which is free only when the last of them has ended.
LOCK = "exec 9<notes.txt; flock 9; "
TREE = "(sleep 600 & sleep 600) & nohup sleep 600 >/dev/null 2>&1 & "


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "자료 folder").mkdir()
    (folder / "notes.txt").write_text("결제 오류\n", encoding="utf-8")
    return folder


@pytest.fixture
def sandboxed(folder, caplog):
    if not Shell(folder).sandboxed:
        pytest.skip(f"THE SANDBOX IS NOT TESTED. {caplog.text}")
    return lambda **options: Shell(folder, **options)


@pytest.fixture
def bare(folder, monkeypatch):
    def make(**options):
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            return Shell(folder, **options)

    return make


@pytest.fixture(params=["sandboxed", "bare"])
def either(request):
    return request.getfixturevalue(request.param)


def start(shell, command):
    (tool,) = shell
    return tool(command)


def run(shell, command):
    return asyncio.run(start(shell, command))


def is_locked(folder):
    with open(folder / "notes.txt", "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_sandboxed_command_is_a_read_that_needs_no_approval(scripted, sandboxed):
    agent, model = scripted([call("shell", command="awk '{print $2}' notes.txt"), "Done"], tools=[sandboxed()])
    done = agent.run("Go")
    assert (done.text, done.turns[0].calls[0].effect, results(model.requests[1])) == ("Done", "read", ["오류\n"])


@pytest.mark.parametrize(("kind", "write"), [("sandboxed", True), ("bare", True), ("bare", False)])
def test_any_other_command_waits_for_approval(scripted, request, folder, kind, write):
    shell = request.getfixturevalue(kind)(write=write)
    agent, _ = scripted([call("shell", command="touch made"), "Done"], tools=[shell])
    waiting = agent.run("Go")
    assert waiting.status == "waiting" and not (folder / "made").exists()
    agent.approve(waiting.id, waiting.pending[0].id)
    assert outcomes(agent.resume(waiting.id)) == ["ok"] and (folder / "made").exists()


def test_a_crowd_of_commands_does_not_run_out_of_descriptors(bare):
    async def crowd(shell):
        return await asyncio.gather(*(start(shell, f"sleep 0.1; echo {n}") for n in range(150)))

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 140, limits[1]))
    try:
        assert asyncio.run(crowd(bare())) == [f"{n}\n" for n in range(150)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_waiting_for_a_place_does_not_count_towards_the_timeout(bare, monkeypatch):
    monkeypatch.setattr("goppi.toolsets.shell.MAX_AT_ONCE", 1)

    async def queue(slow, quick):
        return await asyncio.gather(start(slow, "sleep 1.1; touch first"), start(quick, "ls first"))

    assert asyncio.run(queue(bare(), bare(timeout=1))) == ["", "first\n"]


def test_a_sandboxed_command_reads_a_template_but_not_the_secret(sandboxed, folder):
    for name in ("secrets.yaml", "secrets.yaml.example"):
        (folder / name).write_text(f"in {name}\n")
    output = run(sandboxed(), "cat secrets.*")
    assert "in secrets.yaml.example" in output and "in secrets.yaml\n" not in output


def test_a_bubblewrap_that_is_refused_counts_as_none(folder, tmp_path, monkeypatch, caplog):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tool,) = Shell(folder)
    assert (tool.effect, tool.approval) == ("write", True) and "No permissions" in caplog.text


def test_only_scratch_space_can_be_written(sandboxed, folder):
    shell = sandboxed()
    output = run(shell, "echo x >> notes.txt; rm notes.txt; touch made /made; echo kept > /tmp/a; cat /tmp/a")
    assert output.count("Read-only file system") == 4 and output.endswith("kept\n")
    assert os.listdir(folder) == ["notes.txt"] and "No such file" in run(shell, "cat /tmp/a")


@pytest.mark.parametrize("write", [False, True])
def test_secrets_and_what_is_outside_cannot_be_read(scripted, sandboxed, folder, tmp_path, write):
    shell = sandboxed(write=write)  # Before the files exist: each command looks afresh.
    for name in [".env", "app/.ENV.local", "app/--x y.pem", ".ssh/config", ".git/config", "../outside"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("SECRET")
    (folder / "link").symlink_to(".env")
    (folder / "way-out").symlink_to(tmp_path / "outside")
    scripted(["Done"], store=folder / "journal")[0].run("SECRET")
    output = run(shell, "umount .env .ssh; chmod 700 .ssh; cp .env copy; cat ../outside; grep -Ra -e SECRET -e 결제 .")
    assert "SECRET" not in output and "notes.txt:결제" in output and ".env: Permission denied" in output


def test_the_user_can_hide_more_and_show_history(sandboxed, folder):
    (folder / ".git").mkdir()
    (folder / ".git" / "HEAD").write_text("main\n")
    output = run(sandboxed(hidden=iter(["*.txt"]), history=True), "cat .git/HEAD notes.txt")
    assert output.startswith("main\n") and "notes.txt: Permission denied" in output


def test_loopback_is_out_of_reach(sandboxed, bare):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo reached"
        assert run(bare(), command) == "reached\n"
        assert "Connection refused" in run(sandboxed(), command)


def test_sockets_and_pipes_in_the_folder_lead_nowhere(sandboxed, bare, folder, monkeypatch):
    monkeypatch.chdir(folder)  # A socket's path is short.
    os.mkfifo("pipe")
    connect = """perl -MIO::Socket::UNIX -e 'print IO::Socket::UNIX->new(Peer => "socket") ? "reached\n" : "no\n"'"""
    with socket.socket(socket.AF_UNIX) as server, open("pipe", "r+b", buffering=0):
        server.bind("socket")
        server.listen()
        command = f"{connect}; echo x 2>/dev/null >pipe && echo reached"
        assert run(bare(), command) == "reached\nreached\n"
        assert run(sandboxed(), command) == "no\n[exit code 1]"


def test_the_environment_is_clean(either, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    shell = either()
    output = run(shell, "env; cat /proc/1/environ" if shell.sandboxed else "env")
    assert "PATH=" in output and "dummy" not in output


def test_errors_exit_codes_and_odd_bytes_reach_the_model(either):
    assert run(either(), r"cat; echo 한; printf '\377' >&2; exit 3") == "한\n\ufffd\n[exit code 3]"


def test_long_output_keeps_both_ends(either):
    output = run(either(), "seq 1000000")
    assert output.startswith("1\n2\n") and output.endswith("\n1000000\n") and len(output) < 30_100
    assert "[6,858,896 bytes left out]" in output


def test_endless_output_is_cut_off(either):
    with pytest.raises(ToolError, match="killed after 64 MB"):
        run(either(), "yes")


def test_a_timeout_ends_the_whole_tree_and_keeps_the_output(either, folder):
    shell = either(timeout=1)
    escape = "setsid sleep 600 & " if shell.sandboxed else ""
    with pytest.raises(ToolError, match=r"killed after 1 s\.\nbegun") as error:
        run(shell, f"{LOCK}{TREE}{escape}trap '' TERM; echo begun; wait")
    assert isinstance(error.value, OutcomeUnknown) == (not shell.sandboxed)
    until(lambda: not is_locked(folder))


def test_a_cancel_ends_the_whole_tree(either, folder):
    async def main():
        task = asyncio.create_task(start(either(), f"{LOCK}{TREE}wait"))
        await asyncio.to_thread(until, lambda: is_locked(folder))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    until(lambda: not is_locked(folder))


def test_background_processes_end_with_their_command(either, folder):
    assert run(either(), f"{LOCK}{TREE}echo done") == "done\n"
    until(lambda: not is_locked(folder))


def test_a_sandbox_ends_with_a_program_that_is_killed(sandboxed, folder):
    program = f"import asyncio, goppi.toolsets as t; (s,) = t.Shell('.'); asyncio.run(s({LOCK + TREE + 'wait'!r}))"
    with subprocess.Popen([sys.executable, "-c", program], cwd=folder) as process:
        try:
            until(lambda: is_locked(folder))
        finally:
            process.kill()
    until(lambda: not is_locked(folder))


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_COVERED"])
def test_a_folder_too_large_to_cover_is_refused(sandboxed, folder, monkeypatch, limit):
    monkeypatch.setattr(sandbox, limit, 2)
    for name in "abc":
        (folder / f"{name}.key").touch()
    with pytest.raises(ToolError, match="too many for the sandbox"):
        run(sandboxed(), "true")


@pytest.mark.parametrize("command", ["echo \0", "x" * 200_000], ids=["nul", "long"])
def test_a_command_that_cannot_be_passed_is_refused(bare, command):
    with pytest.raises(ToolError, match="Not run"):
        run(bare(), command)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": "missing"}, "not a folder"),
        ({"folder": "/"}, "whole machine"),
        ({"folder": ".", "timeout": 0}, "above zero"),
        ({"folder": ".", "hidden": "*.txt"}, "list of patterns"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(SetupError, match=message):
        Shell(**options)


def test_the_installer_names_only_what_is_missing_and_does_not_fail(tmp_path):
    (path := tmp_path / "path").mkdir()
    (path / "mkdir").symlink_to(shutil.which("mkdir"))
    command = [PROGRAMS, "programs", "coreutils:mkdir", "bubblewrap"]
    done = subprocess.run(command, env={"PATH": str(path)}, capture_output=True, text=True, check=True)
    assert "bwrap (bubblewrap) IS MISSING" in done.stderr and "coreutils" not in done.stderr
