"""How quickly goppi starts, beside `import anthropic`, and what each command costs on a small and a large store.

Every figure is the CPU time of a whole process. The two stores are those of `large_store.py`. A command that names
one run must not grow with the store; one that reads every run may grow as the store does.
"""

import compileall
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from bench import harness, large_store, report, venvs
from bench.harness import Failed, Json
from goppi import Agent, tool
from goppi.testing import Request, ScriptedModel, call

SMALL, LARGE = 2_000, 20_000
SDK, LEAST_TIMES = "import anthropic", 5
MOST_GROWTH = 1.5
STARTS = "import goppi", "goppi --help", "goppi runs"
IMPORTS = SDK, "import goppi", "from goppi import Agent"
# {done} and {waiting} are new runs, and {old} is one of the oldest.
COMMANDS = [
    *("--help", "runs", "runs --json", "runs --search 환불", "show {old}", "show {done} --html -o page.html"),
    *("audit {done}", "cost", "cost {done}", "case {done}", "export {done} --endpoint {receiver}"),
    *("approve {waiting}", "deny {waiting}", "cancel {waiting}", "prune --older-than 90d"),
    *("run {agent} Hello", "fork {done} 1 {agent}", "resume {done} {agent}", "check {agent} --json"),
]
OF_EVERY_RUN = [
    *("audit", "audit --csv", "audit --since 1d", "export --since 1d --endpoint {receiver}"),
    "prune {done}",  # It rewrites the search index and the file, so that no deleted byte stays.
]
_AGENT = '''
from goppi import Agent, tool

@tool(effect="irreversible")
def refund() -> str:
    """Pay the money back. Call it once, when the customer has asked for it and the charge is confirmed."""

agent = Agent(tools=[refund], base_url={url!r}, api_key="dummy")
'''


@tool(effect="irreversible")
def refund() -> str:
    return "Refunded."


def _script(request: Request) -> str | Json:
    return call("refund") if "Refund" in str(request.messages[0]) else "Done."


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-length: 0\r\n\r\n")


def cpu(words: list[str], folder: Path) -> Json:
    before, env = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), harness.ENVIRONMENT | {"HOME": str(folder)}
    del env["OTEL_SDK_DISABLED"]  # `export` sends to the receiver here.
    done = subprocess.run([sys.executable, *words], env=env, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise Failed((done.stderr or done.stdout).strip()[-300:])
    return {"cpu_ms": 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)}


@contextmanager
def project(runs: int) -> Iterator[Callable[[str], Json]]:
    """A folder with an agent and a store of so many runs. Gives a function that times a line there."""
    with (
        tempfile.TemporaryDirectory() as name,
        ScriptedModel(_script) as model,
        model.serve() as url,
        HTTPServer(("127.0.0.1", 0), _Receiver) as receiver,
    ):
        folder = Path(name)
        (folder / "desk.py").write_text(_AGENT.format(url=url))
        store = large_store.build(folder / ".goppi" / "runs.db", runs)
        store.index()
        agent, old = Agent(tools=[refund], client=model, store=store.location), next(store.runs(agent="rare")).id
        known = {"agent": "desk.py:agent", "old": old, "receiver": f"http://127.0.0.1:{receiver.server_port}"}

        def measure(line: str) -> Json:
            if not line.startswith("goppi"):
                return cpu(["-c", line], folder)
            fresh = {"done": agent.run("Hello").id, "waiting": agent.run("Refund me").id}
            return cpu(["-m", *line.format(**known, **fresh).split()], folder)

        threading.Thread(target=receiver.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield measure
        finally:
            receiver.shutdown()


def main() -> int:
    parser = harness.parser(__doc__, repeats=5)
    parser.add_argument("--runs", type=int, default=LARGE, help="the size of the large store")
    parser.add_argument("--starts", action="store_true", help="only the imports and the first commands")
    args = parser.parse_args()
    compileall.compile_dir(venvs.ROOT / "src", quiet=1)  # As an installer does.
    lines = [f"goppi {words}" for words in COMMANDS + OF_EVERY_RUN]
    lines = [line for line in lines if line in STARTS or not args.starts]
    sizes, results = {"small": SMALL} | ({} if args.starts else {"large": args.runs}), {}
    for size, runs in sizes.items():
        with project(runs) as measure:
            subjects = {line: partial(measure, line) for line in (*(IMPORTS if size == "small" else ()), *lines)}
            results[size] = harness.interleave(size, subjects, args.repeats)
    small, verdicts = results["small"], []
    for line in STARTS:
        found = report.ratio(small[SDK], small[line], "cpu_ms")
        verdicts.append(report.verdict(f"{SDK} / {line}", found, at_least=LEAST_TIMES))
    for line, tries in results.get("large", {}).items():
        most = MOST_GROWTH * (args.runs / SMALL if line.removeprefix("goppi ") in OF_EVERY_RUN else 1)
        verdicts.append(report.verdict(f"{line}: growth", report.ratio(tries, small[line], "cpu_ms"), under=most))
    print(f"\nThe small store has {SMALL:,} runs, and the large one {args.runs:,}.")
    return report.show(results, [(size, "cpu_ms") for size in results], verdicts, args.json)


if __name__ == "__main__":
    sys.exit(main())
