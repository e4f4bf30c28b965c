"""Install goppi as its users would, outside the checkout, and use it. Run with `make test-packaging`."""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv"]
_OUTSIDE = re.compile(r"AWS_|GOOGLE_|CLOUD_ML_|\w+_PROXY$", re.IGNORECASE)
AGENT = 'from goppi import Agent\nagent = Agent(api_key="dummy", base_url="http://127.0.0.1:9")\n'
# For each extra: a program that needs it and ends by itself.
USES = {
    "sdk": "import goppi.claude.transports.sdk",
    "mcp": "from goppi.toolsets import MCP; MCP(command=['true']); import goppi.toolsets.mcp.connection",
    "otel": "from goppi.otel import OpenTelemetry; OpenTelemetry()",
    "serve": "from a import agent; from goppi.service import create_app; create_app([agent]).openapi()",
    "cluster": "import goppi.store.postgres; from goppi.cluster import TemporalScheduler",
}
# For each cloud's extra: a request through its client to a local mock, with credentials that need its package.
CLOUD = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests/claude")!r})
from aiohttp import web
from anthropic import AsyncAnthropicBedrock, AsyncAnthropicVertex
from wire import gateway, serve
from goppi import Agent
from goppi.testing import ScriptedModel

async def give_token(request):
    return web.json_response({{"access_token": "dummy", "expires_in": 3600}})

def bedrock():
    return AsyncAnthropicBedrock(base_url=url, aws_region="us-east-1", aws_access_key="DUMMY", aws_secret_key="dummy")

def vertex():
    try:
        from google.oauth2.credentials import Credentials
    except ImportError:  # The client then fails as it starts to look for credentials.
        expired = None
    else:
        expired = Credentials(None, refresh_token="dummy", token_uri=token_url, client_id="a", client_secret="b")
    return AsyncAnthropicVertex(base_url=url, region="global", project_id="dummy", credentials=expired)

with serve(gateway(ScriptedModel(["Hello"]), [])) as url, serve(give_token) as token_url:
    client = {{"bedrock": bedrock, "vertex": vertex}}[sys.argv[1]]()
    assert Agent(client=client, store=":memory:").run("Hi").text == "Hello"
"""
CLOUDS = ("bedrock", "vertex")
TYPED = """
from typing import assert_type
from pydantic import BaseModel
from goppi import Agent, Context, Run, tool

class Triage(BaseModel):
    team: str

@tool(effect="read")
def look(ticket: str, ctx: Context[dict[str, int]]) -> int:
    return ctx.deps[ticket]

async def main() -> None:
    agent = Agent(tools=[look], output=Triage)
    assert_type(agent.run("x").output, Triage)
    assert_type((await agent.arun("x")).output.team, str)
    assert_type(agent.map(["x"]), list[Run[Triage]])
    assert_type(Agent().run("x").output, str)
    for event in agent.stream("x"):
        if event.type == "text":
            assert_type(event.text, str)
"""


def run(*command, cwd, offline=False, fails=False):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ANTHROPIC_", "GOPPI_"))}
    env |= {"UV_PYTHON_DOWNLOADS": "never"} | ({"PYTHONPATH": str(ROOT / "tests/offline")} if offline else {})
    if offline:  # It reaches only its own mocks, with no proxy and with none of this machine's cloud settings.
        env = {name: value for name, value in env.items() if not _OUTSIDE.match(name)}
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if bool(done.returncode) != fails:
        sys.exit(f"{done.stdout}{done.stderr}Exit code {done.returncode}: {' '.join(map(str, command))}")
    return done.stdout + done.stderr


def installed(folder, *what, pip=False):
    """A new folder with a virtual environment that has just this. Returns its programs' folder."""
    venv = Path(tempfile.mkdtemp(dir=folder))
    if pip:
        run(sys.executable, "-m", "venv", venv, cwd=folder)
        run(venv / "bin/pip", "install", "--quiet", *what, cwd=folder)
    else:
        run(*UV, "venv", "--python", sys.executable, venv, cwd=folder)
        run(*UV, "pip", "install", "--python", venv, *what, cwd=folder)
    return venv / "bin"


def check_clouds(folder, wheel, sdk_alone):
    for extra in CLOUDS:
        said = run(sdk_alone / "python", "-c", CLOUD, extra, cwd=folder, offline=True, fails=True)
        assert f"pip install 'goppi[{extra}]'" in said, said
        alone = installed(folder, f"{wheel}[{extra}]")
        run(alone / "python", "-c", CLOUD, extra, cwd=folder, offline=True)
        print(f"ok: the extra {extra} alone gets a reply from a mock, and is named where it is missing")


def main(folder):
    run(*UV, "build", "--out-dir", folder, ROOT, cwd=folder)  # The wheel is built from the source archive.
    (wheel,) = folder.glob("*.whl")
    (folder / "a.py").write_text(AGENT, encoding="utf-8")
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        core = installed(folder, source, pip=True)
        run(core / "goppi", "demo", cwd=folder, offline=True)
        print(f"ok: the demo, from {'the wheel' if source is wheel else 'git'}")

    core, extras = installed(folder, wheel), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert {*USES, *CLOUDS} == extras["project"]["optional-dependencies"].keys() - {"dev"}
    alone = {extra: installed(folder, f"{wheel}[{extra}]") for extra in USES}
    for extra, program in USES.items():
        assert f"goppi[{extra}]" in run(core / "python", "-c", program, cwd=folder, offline=True, fails=True), extra
        run(alone[extra] / "python", "-c", program, cwd=folder, offline=True)
        print(f"ok: the extra {extra} works alone, and is named where it is missing")
    check_clouds(folder, wheel, alone["sdk"])
    commands = {"serve": [["ui"], ["serve", "a.py"]], "cluster": [["worker", "a.py", "--temporal", "localhost:7233"]]}
    for extra, each in commands.items():
        for words in each:
            said = run(core / "goppi", *words, cwd=folder, offline=True, fails=True)
            assert f"goppi[{extra}]" in said and "Traceback" not in said, said

    (folder / "typed.py").write_text(TYPED, encoding="utf-8")
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", core / "python", "typed.py", cwd=folder)
    print("ok: a user's program type-checks")

    # The tests themselves, with each of goppi's own dependencies at its lower bound.
    tests = [ROOT / "tests", "-n", "2", "-q", "-m", "not long", "-p", "no:cacheprovider"]
    lowest = installed(folder, "--resolution", "lowest-direct", "--editable", f"{ROOT}[{','.join([*USES, *CLOUDS])}]")
    (folder / "lowest.txt").write_text(
        run(*UV, "pip", "freeze", "--quiet", "--exclude-editable", "--python", lowest.parent, cwd=folder)
    )
    run(*UV, "pip", "install", "--python", lowest.parent, "-c", "lowest.txt", "--editable", f"{ROOT}[dev]", cwd=folder)
    print("ok: at the lower bounds,", run(lowest / "pytest", *tests, cwd=ROOT).splitlines()[-1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
