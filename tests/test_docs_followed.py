"""The manual's shell commands, and the samples that need a server (fenced `py`), run as a reader would run them.

Only addresses are changed, for those of the test's own servers.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from aiohttp import web
from cluster.fleet import Process, Temporal, environment
from helpdesk import results
from manual import PAGES, ROOT, blocks
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from servers import Postgres

from goppi.testing import ScriptedModel, call
from goppi.testing.server import serve_handler

pytestmark = pytest.mark.long
SETTING_UP = ("pip ", "make ", "temporal ")  # CI, the packaging checks and `Temporal` do these.
READY = {"goppi ui": r"\?token=", "goppi worker": "Working for", "goppi serve": r"Serving .* on http://(\S+)"}
SUPPORT = '''
from goppi import Agent, tool

@tool(effect="read")
def get_payments(page: int) -> str:
    """List the customer's payments, a page at a time. Call it before you refund one.

    Args:
        page: From 0.
    """
    return f"Page {page}: PAY-A and PAY-B are for the same order."

@tool(effect="irreversible", approval=lambda arguments: False)
def refund(payment_id: str) -> str:
    """Refund a payment. Call it when a customer was charged twice.

    Args:
        payment_id: Such as PAY-A.
    """
    return f"{payment_id} is refunded."

@tool(effect="irreversible")
def send_reply(message: str) -> str:
    """E-mail the customer. Call it once, when the answer is final.

    Args:
        message: The whole text.
    """
    return "Sent."

@tool(effect="irreversible")
def send_typing() -> str:
    """Show the customer that an answer is coming. Call it before a long task."""
    return "Shown."

agent = Agent(name="support", system="Handle tickets.", tools=[get_payments, refund, send_reply, send_typing])
'''


class Reader(ExitStack):
    """Someone with a shell, `support.py`, a ticket, the cases of docs/evals.md and a key."""

    def __enter__(self):
        self.looks, self.addresses, self.logs = 1, {"--port 8000": "--port 0"}, 0
        self.model = self.enter_context(ScriptedModel(lambda request: self.script(request)))
        self.env = environment(Path.cwd()) | {"ANTHROPIC_API_KEY": "dummy", "GOPPI_TOKEN": "t" * 24, "PYTHONUTF8": "1"}
        self.env["ANTHROPIC_BASE_URL"] = self.enter_context(self.model.serve())
        self.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), self.env["PATH"]])
        cases = blocks(ROOT / "docs/evals.md", "yaml")[0]
        for name, text in {"support.py": SUPPORT, "ticket.txt": "두 번 결제됐어요.", "cases.yaml": cases}.items():
            Path(name).write_text(text, encoding="utf-8")
        return self

    def script(self, request):
        steps = [*(call("get_payments", page=page) for page in range(self.looks)), call("refund", payment_id="PAY-B")]
        return [*steps, "환불했습니다."][request.turn - 1]

    def with_servers_for(self, text):
        if found := re.search(r"postgresql://\S+", text):
            postgres = self.enter_context(Postgres())
            self.addresses[found[0]] = postgres.url("goppi") if "createdb" in text else postgres.new_database()
            self.env |= {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port)}
            self.env |= {"PGUSER": "goppi", "PGPASSWORD": postgres.PASSWORD}
            programs = Path(shutil.which("initdb")).resolve().parent  # Only some of them are on PATH.
            self.env["PATH"] = self.env["PATH"].replace(os.pathsep, f"{os.pathsep}{programs}{os.pathsep}", 1)
        if "localhost:7233" in text:
            self.addresses["localhost:7233"] = self.enter_context(Temporal(Path.cwd())).address

    def here(self, text):
        for theirs, ours in self.addresses.items():
            text = text.replace(theirs, ours)
        # Programs in C and Rust get past the suite's guard, so an address that is not ours must never reach one.
        assert not re.search(r"localhost|\.internal|\.com\b|https://", re.sub(r" # .*", "", text)), text
        return text

    def run(self, command, code=0):
        options = {"env": self.env, "stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8"}
        done = subprocess.run(["sh", "-c", command], **options)
        assert done.returncode == code, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def types(self, line):
        """A command must succeed, unless its comment says that it fails. A server is left running."""
        line = self.here(line)
        if variable := re.match(r"(?:export )?(\w+)=", line):
            self.env[variable[1]] = self.run(f'{line}\nprintf %s "${variable[1]}"')
        elif ready := next((said for start, said in READY.items() if line.startswith(start)), None):
            self.logs += 1
            server = Process(["sh", "-c", f"exec {line}"], Path(f"{self.logs}.log").absolute(), self.env)
            if address := self.enter_context(server).until_it_says(ready).groups():
                self.addresses["localhost:8000"] = address[0]
        else:
            return self.run(line, 1 if "# fails" in line else 0)
        return None

    def runs_sample(self, page, before="", after=""):
        sample = self.here("\n".join(blocks(page, "py")))
        Path("sample.py").write_text(f"{before}\n{sample}\n{after}\n", encoding="utf-8")
        return self.run("python sample.py")

    def asks_the_service(self, token):
        url = f"http://{self.addresses['localhost:8000']}/v1/agents/support/runs?wait=90"
        with urlopen(Request(url, b'{"prompt": "Hello"}', {"Authorization": f"Bearer {token}"})) as response:
            return json.load(response)["text"]


@pytest.fixture
def reader(_own_folder):
    with Reader() as reader:
        yield reader


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.strip() and not line.startswith(SETTING_UP)]


def follow(reader, page):
    """What each command printed. The runs that the page names are there, and went round in circles."""
    text = "\n".join(commands(page))
    if missing := [program for program in ("curl", "openssl") if program in text and not shutil.which(program)]:
        pytest.skip(f"{missing} is not on PATH")
    reader.with_servers_for(text)
    reader.looks = 4
    for run_id in set(re.findall(r"\brun_\w+|\bID\b", text)):
        reader.run(f"goppi run support.py 'Handle TICKET-1234.' --run-id {run_id}")
    reader.looks = 1
    return [reader.types(line) for line in commands(page)]


SERVICE, CLUSTER, EVALS, TOOLSETS, TRACES = (
    ROOT / f"docs/{name}.md" for name in ("service", "cluster", "evals", "toolsets", "traces")
)


def test_no_sample_that_needs_a_server_lacks_its_test_below():
    assert [(page, len(found)) for page in PAGES if (found := blocks(page, "py"))] == [
        (page, 1) for page in (CLUSTER, EVALS, TOOLSETS, TRACES)
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page not in (SERVICE, CLUSTER)], ids=lambda page: page.name
)
def test_the_commands_work_in_their_order(reader, page):
    assert any(follow(reader, page))


def test_the_service_answers_curl_and_then_takes_named_tokens(reader):
    (answer,) = filter(None, follow(reader, SERVICE))
    assert json.loads(answer)["text"] == "환불했습니다."
    reader.types(next(line for line in commands(SERVICE) if line.startswith("goppi serve")))
    assert reader.asks_the_service("SECRET1") == "환불했습니다."


OWN_APP = """
import os
from fastapi.testclient import TestClient

with TestClient(agents, "http://127.0.0.1", headers={"Authorization": "Bearer " + os.environ["GOPPI_TOKEN"]}) as client:
    print(client.post("/v1/agents/support/runs?wait=90", json={"prompt": "Hello"}).json()["text"])
"""


def test_a_worker_advances_the_runs_of_goppi_serve_and_of_ones_own_app(reader):
    follow(reader, CLUSTER)
    assert reader.asks_the_service(reader.env["GOPPI_TOKEN"]) == "환불했습니다."
    unasked = reader.enter_context(ScriptedModel([]))  # So only the worker can get the answer.
    reader.env["ANTHROPIC_BASE_URL"] = reader.enter_context(unasked.serve())
    assert reader.runs_sample(CLUSTER, "from support import agent", OWN_APP) == "환불했습니다.\n"


def test_the_pytest_sample_passes_and_fails_with_the_gate(reader):
    reader.types(next(line for line in commands(EVALS) if "--update" in line))
    Path("test_support.py").write_text(blocks(EVALS, "py")[0], encoding="utf-8")
    command = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -p goppi.evals.pytest_plugin test_support.py"
    assert "1 passed" in reader.run(command)
    reader.looks = 4
    assert "turns grew from 3 to 6" in reader.run(command, 1)


def test_the_mcp_sample_reaches_both_of_its_servers(reader):
    calls = [call("clock_get_current_time", timezone="Asia/Seoul"), call("get_ticket", ticket_id="T-1")]
    reader.script = lambda request: " ".join(results(request)) if request.results else calls
    listener = reader.enter_context(socket.create_server(("127.0.0.1", 0)))
    command = [sys.executable, ROOT / "tests/toolsets/servers/sdk_mcp.py", str(listener.fileno())]
    reader.callback(reader.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()])).kill)
    reader.addresses["https://mcp.example.com"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    answer = reader.runs_sample(TOOLSETS, after="print(agent.run('Go').text)")
    assert "+09:00" in answer and "결제 오류" in answer


def test_the_opentelemetry_sample_sends_its_spans_by_the_time_it_exits(reader):
    names = set()

    async def receive(request):
        for group in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            names.update(span.name for scope in group.scope_spans for span in scope.spans)
        return web.Response(content_type="application/x-protobuf")

    reader.script = lambda _: "OK"
    reader.addresses["http://localhost:4318"] = reader.enter_context(serve_handler(receive, "/v1/traces"))
    del reader.env["OTEL_SDK_DISABLED"]
    reader.runs_sample(TRACES, after="agent.run('Go')")
    assert names == {"invoke_agent support", "chat claude-sonnet-5-6"}
