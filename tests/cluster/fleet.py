"""Temporal, services and workers as real processes on loopback, for the tests and for bench/cluster.py."""

import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from servers import free_port, require

TOKEN = "a-token-for-these-tests-alone"
PATIENCE = 100  # In seconds. Only a failing test waits this long.


def eventually(condition, what="the condition", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def environment(home):
    """A process inherits no variable that could contain a credential or name another server."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return kept | {"HOME": str(home), "TEMPORAL_VERSION_CHECK_DISABLED": "1", "OTEL_SDK_DISABLED": "true"}


class Process(subprocess.Popen):
    """It is killed at the end of its `with` block."""

    def __init__(self, command, log, env):
        self.log = log
        with log.open("wb") as file:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, cwd=log.parent)

    def __exit__(self, *error):
        self.kill()
        self.wait()

    @property
    def said(self):
        return self.log.read_text(errors="replace")

    def until_it_says(self, pattern):
        eventually(lambda: self.poll() is not None or re.search(pattern, self.said), f"{self.log} to say {pattern}")
        match = re.search(pattern, self.said)
        assert match, self.said
        return match


class Temporal:
    def __init__(self, folder):
        require("temporal")
        self.folder, self.port = Path(folder), free_port()
        self.address, self.database = f"127.0.0.1:{self.port}", self.folder / "temporal.db"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        command = [
            *("temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(self.port)),
            *("--db-filename", self.database, "--sqlite-pragma", "journal_mode=WAL"),
            *("--sqlite-pragma", "synchronous=NORMAL"),
            *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
        ]
        with ExitStack() as stack:
            process = stack.enter_context(Process(command, self.folder / "temporal.log", environment(self.folder)))
            process.until_it_says(f"Server: +\\S+:{self.port}")
            self.stop = stack.pop_all().close

    def stored_bytes(self):
        return b"".join(path.read_bytes() for path in self.folder.glob("temporal.db*"))


class Fleet(ExitStack):
    """The processes of one deployment. Without `temporal`, a service advances its own runs."""

    def __init__(self, folder, store, temporal, **variables):
        super().__init__()
        self.folder, self.store, self.port = Path(folder), store, 0
        self._env = environment(folder) | {"GOPPI_STORE": str(store), "GOPPI_TOKEN": TOKEN} | variables
        self._temporal = ["--temporal", temporal.address] if temporal else []
        self._numbers = itertools.count(1)

    def launch(self, command, *arguments, **variables):
        log = self.folder / f"{command}-{next(self._numbers)}.log"
        words = [sys.executable, "-m", "goppi", command, *self._temporal, *map(str, arguments)]
        return self.enter_context(Process(words, log, self._env | variables))

    def worker(self, *arguments, **variables):
        (worker := self.launch("worker", *arguments, **variables)).until_it_says("Working for")
        return worker

    def service(self, *arguments):
        service = self.launch("serve", *arguments, "--port", 0)
        self.port = int(service.until_it_says(r"Serving .* on http://127\.0\.0\.1:(\d+)")[1])
        return service

    @contextmanager
    def open(self, method, path, body=None, **headers):
        headers |= {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            with connection.getresponse() as response:
                yield response

    def request(self, method, path, body=None, **headers):
        with self.open(method, path, body, **headers) as response:
            data = response.read()
        if response.status >= 400:
            raise Refused(response.status, data)
        return json.loads(data)

    def start(self, agent, prompt, **headers):
        return self.request("POST", f"/v1/agents/{agent}/runs", {"prompt": prompt}, **headers)["id"]

    def get(self, run_id):
        return self.request("GET", f"/v1/runs/{run_id}")

    def at_rest(self, run_id):
        return eventually(lambda: (run := self.get(run_id))["status"] != "running" and run, f"run {run_id}")

    def decide(self, run_id, call, verdict, **body):
        return self.request("POST", f"/v1/runs/{run_id}/calls/{call['id']}/{verdict}", body)


class Refused(Exception):
    """An error response. Its arguments are the status and the body."""
