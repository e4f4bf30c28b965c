"""Runs trials inside one library's venv. The library is imported once, and each trial is a fork of that process."""

import asyncio
import importlib
import json
import multiprocessing
import os
import signal
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.fault_cases.trial import Trial
from bench.interface import Unsupported


def attempt(library: ModuleType, trial: Trial, home: Path) -> None:
    os.chdir(home)
    os.environ["HOME"] = str(home)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Some libraries print the reply.

    async def run() -> None:
        try:
            trial.note(**(await library.run(trial))._asdict())
        except Unsupported as reason:
            trial.note(unsupported=str(reason))
        except Exception as error:
            is_ours = traceback.extract_tb(error.__traceback__)[-1].filename == library.__file__
            trial.note(**{"broken" if is_ours else "raised": f"{type(error).__name__}: {error}"[:400]})
        os._exit(0)  # How a library shuts down is not on trial.

    asyncio.run(run())


def in_a_process(library: ModuleType, trial: Trial, home: Path) -> int | None:
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(library, trial, home))
    process.start()
    process.join()
    return process.exitcode


def observe(library: ModuleType, trial: Trial) -> list[dict[str, Any]]:
    home = Path(trial.folder, "home")
    home.mkdir(parents=True)
    trial.log.touch()
    code = in_a_process(library, trial, home)
    if trial.case == "killed" and code == -signal.SIGKILL:
        trial.note(stored=(stored := any(path.is_file() for path in home.rglob("*"))))
        code = in_a_process(library, trial._replace(resumes=True), home) if stored else 0
    if code:
        trial.note(broken=f"exit code {code}")
    return [json.loads(line) for line in trial.log.read_text().splitlines()]


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    module = importlib.import_module(f"bench.fault_cases.libraries.{job['library']}")
    logs = [observe(module, Trial(*trial)) for trial in job["trials"]]
    versions = ", ".join(f"{package} {version(package)}" for package in job["packages"])
    print(json.dumps({"logs": logs, "fixes": module.FIXES, "versions": versions}))
