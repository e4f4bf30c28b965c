"""`Shell`: runs commands in one folder. In a read-only sandbox a command is a read. Otherwise it needs approval."""

import asyncio
import logging
import os
import signal
import subprocess
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from goppi.core.errors import SetupError
from goppi.tools.context import OutcomeUnknown, ToolError
from goppi.tools.tool import Tool
from goppi.toolsets.folder import HIDDEN, VERSION_CONTROL, Hidden, checked_root
from goppi.toolsets.sandbox import ENVIRONMENT, NoSandbox, Sandbox

log = logging.getLogger("goppi")
MAX_COMMAND_BYTES = 100_000  # Linux limits one argument to 128 KB.
MAX_AT_ONCE = 32  # Each command uses descriptors, and a process may have as few as 256.
# A semaphore works on only one event loop, so each loop has its own. It lasts while a command uses or awaits it.
_semaphores: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakValueDictionary()
_KEPT_BYTES = 30_000  # Half is from the start and half from the end, where errors and summaries are.
MAX_OUTPUT_BYTES = 64 * 2**20
_DRAIN_SECONDS = 1


class Shell:
    """One tool, `shell`, that runs a command line in `folder`.

    Args:
        write: Let commands change the folder. Each then needs approval.
        hidden: Patterns for the names of files and folders to keep from the model.
        history: Show `.git`, so that git works. This exposes every file ever committed, and tokens in remotes' URLs.
        timeout: Seconds for one command.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        write: bool = False,
        *,
        hidden: Iterable[str] = HIDDEN,
        history: bool = False,
        timeout: float = 60,
    ) -> None:
        self._folder = checked_root(folder, "Shell")
        if not (timeout and timeout > 0):
            raise SetupError(f"Shell: timeout={timeout!r} must be seconds, above zero")
        if os.name != "posix":
            raise SetupError("Shell needs Linux or macOS; on Windows, use WSL")
        if not isinstance(hidden, str):
            hidden = list(hidden)
        Hidden(hidden)  # Refuse bad patterns now, before the first command.
        self._write = write
        self._timeout = timeout
        self._sandbox: Sandbox | None = None
        try:
            self._sandbox = Sandbox(self._folder, [*hidden, *(() if history else VERSION_CONTROL)], write=write)
        except NoSandbox as why:
            log.warning("Shell commands run with your own access, so each needs approval: %s", why)
        self._only_reads = self.sandboxed and not write

    @property
    def sandboxed(self) -> bool:
        return self._sandbox is not None

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        yield Tool(
            self._run,
            name="shell",
            description=self._description(),
            effect="read" if self._only_reads else "write",
            approval=not self._only_reads,
            timeout=None,  # `_run` applies the timeout itself, so that the model gets the output so far.
        )

    def _description(self) -> str:
        sentences = [
            "Run a command line in the folder, and get its output and errors. Call it to count, filter or compare.",
            f"Each call is a new shell with no input, and is killed after {self._timeout:g} seconds.",
        ]
        if self.sandboxed:
            sentences.append("There is no network, secret files are hidden, and /tmp lasts for one call.")
        if not self._write:
            sentences.append("The folder is read-only." if self.sandboxed else "Do not change any file.")
        if not self._only_reads:
            sentences.append("A person approves each command.")
        return " ".join(sentences)

    async def _run(self, command: Annotated[str, "One command line; pipes and && work."]) -> str:
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"Not run: a command has at most {MAX_COMMAND_BYTES:,} bytes, and no NUL.")
        async with _semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_AT_ONCE)):
            return await self._run_now(command)

    async def _run_now(self, command: str) -> str:
        if self._sandbox:
            prefix = await asyncio.to_thread(self._sandbox.prefix)
            env = ENVIRONMENT
        else:
            prefix = []
            env = ENVIRONMENT | {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        ended = await _run_process([*prefix, shell, "-c", "--", command], self._folder, env, self._timeout)
        if ended.stopped_by:
            limit = (
                f"{self._timeout:g} s" if ended.stopped_by == "time" else f"{MAX_OUTPUT_BYTES // 2**20} MB of output"
            )
            message = f"The command was killed after {limit}.\n{ended.output}".rstrip()
            raise ToolError(message) if self._only_reads else OutcomeUnknown(message)
        return f"{ended.output.rstrip()}\n[exit code {ended.code}]".lstrip("\n") if ended.code else ended.output


@dataclass(frozen=True)
class _Exit:
    output: str
    code: int | None
    stopped_by: Literal["time", "output"] | None


class _Watcher(asyncio.SubprocessProtocol):
    """Collects a process's output and notices its exit.

    `asyncio`'s own `Process.wait` would also wait for the pipes, which a background process may keep open.
    """

    def __init__(self) -> None:
        self.size = 0
        self._head = b""
        self._tail = b""
        self.over = asyncio.Event()  # The process has exited, or has written too much.
        self.finished = asyncio.Event()  # The process has exited and its pipes are closed.

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        room = _KEPT_BYTES // 2 - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_KEPT_BYTES // 2 :]
        self.size += len(data)
        if self.size > MAX_OUTPUT_BYTES:
            self.over.set()

    def process_exited(self) -> None:
        self.over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.finished.set()

    def text(self) -> str:
        gap = f"\n[{self.size - _KEPT_BYTES:,} bytes left out]\n" if self.size > _KEPT_BYTES else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


async def _run_process(argv: Sequence[str], cwd: Path, env: Mapping[str, str], seconds: float) -> _Exit:
    """Run one program with limited time and output, and leave none of its processes behind."""
    transport, watcher = await asyncio.get_running_loop().subprocess_exec(
        _Watcher, *argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        in_time = await _wait_for(seconds, watcher.over)
    finally:
        with suppress(ProcessLookupError, PermissionError):  # All have exited. macOS reports that as EPERM.
            os.killpg(transport.get_pid(), signal.SIGKILL)
        try:
            await _wait_for(_DRAIN_SECONDS, watcher.finished)
        finally:
            transport.close()
    stopped_by: Literal["time", "output"] | None = None
    if watcher.size > MAX_OUTPUT_BYTES:
        stopped_by = "output"
    elif not in_time:
        stopped_by = "time"
    return _Exit(output=watcher.text(), code=transport.get_returncode(), stopped_by=stopped_by)


async def _wait_for(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
