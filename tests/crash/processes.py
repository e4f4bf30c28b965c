"""Real processes that start quickly, and a record of what they did that outlives them."""

import json
import multiprocessing
import os
import signal
from contextlib import contextmanager
from pathlib import Path

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "pytest",
        "goppi.agent",
        "goppi.claude.transports.http",
        "goppi.testing",
        "genai_prices.data",
        "pydantic.main",
        "jsonschema",
    ]
)


@contextmanager
def started(target, *args):
    process = context.Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        if process.is_alive():
            process.kill()
        process.join()


def exit_code(process, seconds=100):
    process.join(seconds)
    assert process.exitcode is not None, "the process hangs"
    return process.exitcode


def run_to_end(target, *args):
    with started(target, *args) as process:
        return exit_code(process)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Ledger:
    """The world outside the store. Each fact is one atomic append, in the order that things happened."""

    def __init__(self, folder):
        self.path = Path(folder) / "ledger"
        self.path.touch()

    def add(self, *fact):
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(fact).encode() + b"\n")

    def facts(self):
        return [tuple(json.loads(line)) for line in self.path.read_bytes().split(b"\n")[:-1]]

    def of(self, kind):
        return [fact[1] if len(fact) == 2 else fact[1:] for fact in self.facts() if fact[0] == kind]
