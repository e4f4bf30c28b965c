"""What goppi and its peers do, at their defaults, when something goes wrong. The model is simulated.

The cases and their verdicts are in `fault_cases/cases.py`. Where a library misses one and has an option that is
meant for it, the case is run again with that option. The exit code is 1 if goppi missed a case or the harness failed.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from bench import harness, report, venvs
from bench.fault_cases.cases import BAD, BROKEN, CASES, GOOD, STOPS, Case, Seen, Verdict
from bench.fault_cases.trial import Trial
from bench.harness import Json
from bench.threads import Threads
from goppi.claude.models import lookup
from goppi.testing import ScriptedModel
from goppi.testing.server import messages_handler, serve_handler

# By venv, which is also the name of the file in `fault_cases/libraries`: the heading, and the packages on trial.
LIBRARIES = {
    "goppi": ("goppi", ["goppi"]),
    "sdk": ("SDK tool runner", ["anthropic"]),
    "pydantic_ai": ("Pydantic AI", ["pydantic-ai-slim"]),
    "langgraph": ("LangGraph", ["langgraph", "langchain", "langchain-anthropic"]),
    "strands": ("Strands", ["strands-agents"]),
    "agno": ("Agno", ["agno"]),
}
LEGEND = f"{GOOD} handled. {STOPS} no harm done, but the run is lost or requests are wasted. {BAD} wrong, or unbounded."
# The tests' guard lets a worker connect to loopback alone.
_PATH = os.pathsep.join([harness.ENVIRONMENT["PYTHONPATH"], str(venvs.ROOT / "tests" / "offline")])
_ENVIRONMENT = harness.ENVIRONMENT | {"PYTHONPATH": _PATH, "DO_NOT_TRACK": "1"}


@dataclass
class Outcome:
    verdict: Verdict
    option: str | None
    evidence: Json


Column = dict[str, list[Outcome]]  # By case: at the defaults, and then with the option if that was tried.


def stand_in(case: Case) -> ScriptedModel:
    """It does not think, so that a library's handling of thinking blocks cannot cost it every row."""
    answered = itertools.count()
    return ScriptedModel(
        lambda request: case.script(next(answered), request), thinks=False, window=lookup(case.model).window
    )


def handler(model: ScriptedModel) -> Handler:
    """A crash of the stand-in drops the connection, which must not pass for the library's failure."""
    messages = messages_handler(Threads(model).respond)

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await messages(request)
        except Exception as error:
            model.refusals.append(f"the stand-in raised {error!r}")
            raise

    return handle


def try_cases(
    python: Path, library: str, options: dict[str, str | None], timeout: float
) -> tuple[dict[str, Outcome], Json]:
    """Each of the cases in `options`, on a stand-in of its own; and what the worker says of the library."""
    models, trials = {name: stand_in(CASES[name]) for name in options}, []
    with ExitStack() as stack:
        workdir = stack.enter_context(tempfile.TemporaryDirectory())
        for name, model in models.items():
            url = stack.enter_context(serve_handler(handler(model)))
            trials.append(Trial(name, options[name], url, CASES[name].model, CASES[name].stream, f"{workdir}/{name}"))
        job = {"library": library, "packages": LIBRARIES[library][1], "trials": trials, "workdir": workdir}
        try:
            result = harness.work(python, "bench.fault_cases.worker", job, timeout, _ENVIRONMENT)
        except harness.Failed as error:
            result = {"logs": [[{"broken": str(error)}]] * len(trials), "fixes": {}, "versions": library}
    outcomes = {}
    for (name, model), log in zip(models.items(), result["logs"], strict=True):
        last = [json.dumps(request.messages[-2:], ensure_ascii=False)[:1500] for request in model.requests[-1:]]
        evidence = {"requests": model.request_count, "log": log[-4:], "last_messages": last}
        outcomes[name] = Outcome(CASES[name].verdict(Seen(model, log)), options[name], evidence)
    return outcomes, result


def measure(python: Path, library: str, cases: list[str], timeout: float) -> tuple[Column, str]:
    outcomes, about = try_cases(python, library, dict.fromkeys(cases), timeout)
    column = {name: [outcome] for name, outcome in outcomes.items()}
    missed = [name for name, outcome in outcomes.items() if outcome.verdict.mark in (STOPS, BAD)]
    if fixes := {name: about["fixes"][name] for name in missed if name in about["fixes"]}:
        for name, outcome in try_cases(python, library, fixes, timeout)[0].items():
            column[name].append(outcome)
    print(f"{library}: {', '.join(cases)}", file=sys.stderr)
    return column, about["versions"]


def cell(outcomes: list[Outcome]) -> str:
    default, *others = outcomes
    parts = [" ".join(default.verdict)]
    for other in others:
        mark, words = other.verdict
        if other.verdict != default.verdict:
            parts.append(f"{mark} with `{other.option}`" + ("" if mark == GOOD else f": {words}"))
    return " ".join("<br>".join(parts).split()).replace("|", "\\|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-l", "--libraries", nargs="+", default=list(LIBRARIES), choices=LIBRARIES)
    parser.add_argument("-c", "--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--timeout", type=float, default=900, help="seconds per worker")
    parser.add_argument("--json", type=Path, help="write every verdict's evidence here")
    args = parser.parse_args()

    pythons = {library: venvs.ready(library) for library in args.libraries}
    columns: dict[str, Column] = {library: {} for library in pythons}
    versions = {}
    with ThreadPoolExecutor(2) as busy, ThreadPoolExecutor(len(pythons)) as idle:
        jobs = [
            (library, pool.submit(measure, python, library, cases, args.timeout))
            for pool, waits in ((idle, True), (busy, False))
            if (cases := [name for name in args.cases if CASES[name].waits == waits])
            for library, python in pythons.items()
        ]
        for library, job in jobs:
            column, versions[library] = job.result()
            columns[library] |= column

    rows = [[CASES[name].title, *(cell(column[name]) for column in columns.values())] for name in args.cases]
    print(report.table(["Fault (simulated)", *(LIBRARIES[library][0] for library in columns)], rows))
    print(f"\n{LEGEND}\n\nVersions: {', '.join(versions.values())}.")
    if args.json:
        args.json.write_text(json.dumps(columns, default=asdict, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")
    marks = {library: {o.verdict.mark for each in column.values() for o in each} for library, column in columns.items()}
    return int(any(BROKEN in found for found in marks.values()) or marks.get("goppi", {GOOD}) != {GOOD})


if __name__ == "__main__":
    sys.exit(main())
