"""A service on a real socket, in a thread or in a process of its own, and a client for it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import uvicorn
from helpdesk import until

from goppi.service import Caller

DESK = Path(__file__).with_name("served_desk.py")
ROLES = {"admin": ["admin"], "ann": ["start"], "bob": ["start"], "민아": ["approve"], "prom": ["read"]}
TOKEN = {name: f"{number}-a-token-that-is-long" for number, name in enumerate(ROLES)}
TOKENS = {TOKEN[name]: Caller(name, roles) for name, roles in ROLES.items()}


class HttpResponse(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Client:
    def __init__(self, port, who="ann", prefix=""):
        self.port, self.who, self.prefix = port, who, prefix

    def by(self, who):
        return Client(self.port, who, self.prefix)

    @contextmanager
    def open(self, method, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        token = {"authorization": f"Bearer {TOKEN.get(self.who, self.who)}"} if self.who else {}
        try:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, self.prefix + path, data, token | (headers or {}))
            with connection.getresponse() as response:
                yield response
        finally:
            connection.close()

    def request(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            return HttpResponse(response.status, dict(response.getheaders()), response.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def submit(self, prompt, headers=None, **fields):
        return self.post("/v1/agents/desk/runs", {"prompt": prompt, **fields}, headers)

    def start(self, prompt, **fields):
        response = self.submit(prompt, **fields)
        assert response.status == 202, response.text
        return response.json["id"]

    def result(self, run_id):
        return self.get(f"/v1/runs/{run_id}?wait=50").json

    def run(self, prompt, **fields):
        return self.result(self.start(prompt, **fields))

    def decide(self, run, verdict="approve", body=None):
        return self.post(f"/v1/runs/{run['id']}/calls/{run['pending'][0]['id']}/{verdict}", body)

    @contextmanager
    def follow(self, run_id, after=None):
        with self.open("GET", f"/v1/runs/{run_id}/events", None, {"last-event-id": after} if after else {}) as response:
            assert response.status == 200
            yield _events(response)

    def events(self, run_id, after=None):
        with self.follow(run_id, after) as events:
            return list(events)


def _events(response):
    """Each event's data, with its id as `n`."""
    number = None
    for line in response:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name == "id":
            number = int(value)
        elif name == "data":
            yield json.loads(value) | {"n": number}
            number = None
        elif value == "keep-alive":
            yield {"type": value, "n": None}


def up_to(events, kind):
    seen = []
    for event in events:
        seen.append(event)
        if event["type"] == kind:
            return seen
    raise AssertionError(f"The stream ended without {kind}: {seen}")


def numbered(events):
    return [(event["n"], event["type"]) for event in events if event["n"]]


@contextmanager
def in_thread(app):
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=30)
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        until(lambda: server.started)
        yield Client(listener.getsockname()[1])
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


def goppi(*arguments, **variables):
    command = [sys.executable, "-m", "goppi", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, encoding="utf-8", timeout=100)


class Process:
    """`goppi serve`, with the tokens of `TOKENS` unless other variables are given."""

    def __init__(self, *arguments, variables=None):
        listed = ",".join(f"{name}:{'+'.join(roles)}:{TOKEN[name]}" for name, roles in list(ROLES.items())[1:])
        variables = {"GOPPI_TOKEN": TOKEN["admin"], "GOPPI_TOKENS": listed} if variables is None else variables
        self._log = Path(f"serve-{os.urandom(4).hex()}.log")
        command = [sys.executable, "-m", "goppi", "serve", f"{DESK}:desk", f"{DESK}:judge", "--port", "0", *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | variables, stderr=log)

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def ready(self):
        until(lambda: re.search(r"Serving .*:\d+\n", self.log) or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log
        self.client = Client(int(re.search(r"Serving .*:(\d+)", self.log)[1]))
        assert self.client.get("/healthz").status == 200
        return self

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        until(lambda: "Draining" in self.log)

    def kill(self):
        self.process.kill()
        self.process.wait()
