"""Runs one program with bounded time and output, and leaves none of its processes behind."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

KEPT_BYTES = 30_000  # Half from each end: errors and summaries come last.
MOST_BYTES = 64 * 2**20
_DRAIN_SECONDS = 1


@dataclass(frozen=True)
class Ending:
    output: str
    code: int | None
    stopped_by: Literal["time", "output"] | None


class _Watcher(asyncio.SubprocessProtocol):
    """`asyncio`'s own `Process.wait` also waits for the pipes, which a background process may hold open."""

    def __init__(self) -> None:
        self.size, self._head, self._tail = 0, b"", b""
        self.over, self.finished = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        room = KEPT_BYTES // 2 - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-KEPT_BYTES // 2 :]
        self.size += len(data)
        if self.size > MOST_BYTES:
            self.over.set()

    def process_exited(self) -> None:
        self.over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.finished.set()

    def text(self) -> str:
        gap = f"\n[{self.size - KEPT_BYTES:,} bytes left out]\n" if self.size > KEPT_BYTES else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


async def run_bounded(words: Sequence[str], cwd: Path, env: Mapping[str, str], seconds: float) -> Ending:
    transport, watcher = await asyncio.get_running_loop().subprocess_exec(
        _Watcher, *words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        in_time = await _within(seconds, watcher.over)
    finally:
        with suppress(ProcessLookupError, PermissionError):  # All gone; macOS says so with the second.
            os.killpg(transport.get_pid(), signal.SIGKILL)
        try:
            await _within(_DRAIN_SECONDS, watcher.finished)
        finally:
            transport.close()
    flooded = watcher.size > MOST_BYTES
    return Ending(watcher.text(), transport.get_returncode(), "output" if flooded else None if in_time else "time")


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
