"""Three ways to run `goppi`: in this process (the quickest), as a child process, and at a terminal."""

import io
import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from helpdesk import until

from goppi.cli import main
from goppi.testing import ScriptedModel

COMMAND = [sys.executable, "-m", "goppi"]
AGENT_FILE = '''
import os, subprocess, time
from pathlib import Path
from goppi import Agent, Retries, tool

def record(line):
    with open(Path(__file__).with_name("effects.txt"), "a", encoding="utf-8") as file:
        print(line, file=file)

@tool(effect="read")
def look(text: str) -> str:
    """Look something up."""
    return text

@tool
def note(text: str) -> str:
    """Add a note."""
    record(f"note {text}")
    return text

@tool
def noisy() -> str:
    """Print."""
    print("from the tool")
    subprocess.run(["echo", "from its child"])
    return "printed"

@tool(effect="irreversible")
def refund(to: str) -> str:
    """Pay money back."""
    record(f"refund {to}")
    return "refunded"

@tool(effect="irreversible", approval=False)
def wire() -> str:
    """Take effect, and then hang."""
    record("wire")
    time.sleep(600)

agent = Agent(name="shop", tools=[look, note, noisy, refund, wire], retries=Retries(seconds=2, first_delay=0.001))
'''


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def suggested(self, verb):
        """The arguments of the last `goppi VERB ...` command that was printed."""
        return shlex.split(re.findall(rf"goppi ({verb} .*)", self.out + self.err)[-1])


class Terminal:
    """A process whose three streams are one pseudo-terminal."""

    def __init__(self, start, words):
        self.fd, other = os.openpty()
        self.process = start(*words, stdin=other, stdout=other, stderr=other)
        os.close(other)
        self._data = b""
        self._seen = 0

    @property
    def screen(self):
        return self._data.decode(errors="replace").replace("\r\n", "\n")

    def _read(self):
        """False once the process has closed the terminal."""
        try:
            while select.select([self.fd], [], [], 0)[0]:
                if not (data := os.read(self.fd, 65536)):
                    return False
                self._data += data
        except OSError:
            return False
        return True

    def expect(self, text):
        until(lambda: not self._read() or text.encode() in self._data[self._seen :])
        assert text.encode() in self._data[self._seen :], self.screen
        self._seen = self._data.index(text.encode(), self._seen) + len(text.encode())

    def interrupt(self):
        """Send Ctrl-C. readline misses one that comes before it begins to wait, so a second may be needed."""
        self.process.send_signal(signal.SIGINT)
        if not select.select([self.fd], [], [], 10)[0]:
            self.process.send_signal(signal.SIGINT)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def answer(self, question, line):
        self.expect(question)
        self.type(line + "\n")

    def finish(self):
        until(lambda: not self._read())
        return Result(self.process.wait(), self.screen, "")


class Shell:
    """A folder with `shop.py` in it. Calling it runs a command in this process."""

    def __init__(self, stack: ExitStack, capfd):
        self._stack = stack
        self._capfd = capfd
        stack.enter_context(mock.patch.dict(os.environ, ANTHROPIC_API_KEY="dummy", TERM="dumb"))
        Path("shop.py").write_text(AGENT_FILE, encoding="utf-8")
        stack.callback(sys.modules.pop, "shop", None)  # The next test must import its own `shop`.
        self._effects = Path("effects.txt").resolve()
        self.serve([])  # The default server must always be a stand-in.

    @property
    def effects(self):
        return self._effects.read_text(encoding="utf-8").splitlines() if self._effects.exists() else []

    def serve(self, script, *, by_default=True):
        model = self._stack.enter_context(ScriptedModel(script))
        model.url = self._stack.enter_context(model.serve())
        if by_default:
            os.environ["ANTHROPIC_BASE_URL"] = model.url
        return model

    def __call__(self, *words, stdin=b""):
        with ExitStack() as stack:
            # The command gets its own streams, because it reconfigures them.
            streams = {
                name: stack.enter_context(open(os.dup(number), "w", encoding="utf-8"))
                for name, number in (("stdout", 1), ("stderr", 2))
            }
            streams["stdin"] = io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8")
            stack.enter_context(mock.patch.multiple(sys, argv=["goppi", *words], path=sys.path.copy(), **streams))
            stack.enter_context(mock.patch.dict(os.environ))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.getsignal(number))
            try:
                main()
            except SystemExit as exit:
                return Result(exit.code, *self._flushed(streams))
        raise AssertionError("the command gave no exit code")

    def _flushed(self, streams):
        streams["stdout"].flush()
        streams["stderr"].flush()
        return self._capfd.readouterr()

    def start(self, *words, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # In the background or under nohup the suite ignores these signals, and the child would inherit that.
        handlers = {
            number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGHUP)
        }
        process = self._stack.enter_context(subprocess.Popen([*COMMAND, *words], **pipes | options))
        for number, handler in handlers.items():
            signal.signal(number, handler)
        self._stack.callback(process.kill)
        return process

    def terminal(self, *words):
        terminal = Terminal(self.start, words)
        self._stack.callback(os.close, terminal.fd)
        return terminal

    def last_run(self):
        return self("show", self("runs", "--json").json[0]["id"], "--json").json


def finished(process, encoding="utf-8"):
    out, err = process.communicate(timeout=60)
    return Result(process.returncode, (out or b"").decode(encoding), (err or b"").decode(encoding))


def assert_one_line(result, code, *causes):
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1), result
    assert result.err.startswith("goppi: ")
    for cause in causes:
        assert cause in result.err
