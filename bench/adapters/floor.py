"""The least an agent loop can do, over aiohttp alone. A yardstick, not a product.

History is kept as encoded bytes, every event is decoded, and each tool starts as soon as its call
is complete. There are no retries, hooks, argument validation or other block types.

Each step (prompt, reply, tool result) is committed to a SQLite WAL journal with `synchronous=FULL`
in a writer thread, and waited for.
"""

import asyncio
import sqlite3
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from queue import SimpleQueue
from typing import Any

import aiohttp
import msgspec

from bench.interface import API_KEY, MAX_TOKENS, MODEL, SYSTEM, Config, Run, tool_schema

VENV = "floor"
HEADERS = {"x-api-key": API_KEY, "anthropic-version": "2026-10-21", "content-type": "application/json"}
Json = dict[str, Any]
Entry = tuple[tuple[str, bytes], asyncio.Future[None]]
encode = msgspec.json.Encoder().encode


class Delta(msgspec.Struct):
    text: str | None = None
    partial_json: str = ""
    stop_reason: str | None = None


class Message(msgspec.Struct):
    id: str
    content: list[Json]
    usage: Json


class Event(msgspec.Struct):
    type: str
    delta: Delta | None = None
    content_block: Json | None = None
    message: Message | None = None
    usage: Json | None = None


decode_event = msgspec.json.Decoder(Event).decode
decode_message = msgspec.json.Decoder(Message).decode


class Journal:
    """Group commit: whatever arrives during one commit shares the next."""

    def __init__(self, path: str) -> None:
        self.db = sqlite3.connect(path, check_same_thread=False)
        self.db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            "CREATE TABLE steps (seq INTEGER PRIMARY KEY, run TEXT, data BLOB);"
            "CREATE INDEX by_run ON steps (run);"
        )
        self.loop = asyncio.get_running_loop()
        self.pending: list[Entry] = []
        self.appended = 0
        self.queue: SimpleQueue[list[Entry]] = SimpleQueue()
        self.writer = threading.Thread(target=self.write, daemon=True)
        self.writer.start()
        self.busy = False

    def append(self, run: str, data: bytes) -> asyncio.Future[None]:
        future = self.loop.create_future()
        self.pending.append(((run, data), future))
        self.appended += 1
        if not self.busy:
            self.busy = True
            self.loop.call_soon(self.flush)
        return future

    def flush(self) -> None:
        batch, self.pending = self.pending, []
        self.queue.put(batch)

    def write(self) -> None:
        while batch := self.queue.get():
            self.commit(batch)
            self.loop.call_soon_threadsafe(self.committed, batch)

    def commit(self, batch: list[Entry]) -> None:
        # One statement is one release of the GIL; `executemany` would give it up once a row.
        with self.db:
            values = ",".join(["(?,?)"] * len(batch))
            self.db.execute(f"INSERT INTO steps (run, data) VALUES {values}", [v for row, _ in batch for v in row])

    def committed(self, batch: list[Entry]) -> None:
        for _, future in batch:
            future.set_result(None)
        self.busy = bool(self.pending)
        if self.busy:
            self.flush()

    def close(self) -> None:
        self.queue.put([])
        self.writer.join()
        (stored,) = self.db.execute("SELECT count(*) FROM steps").fetchone()
        self.db.close()
        if stored != self.appended:
            raise RuntimeError(f"the journal holds {stored} of {self.appended} steps")


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    tools = {tool.__name__: tool for tool in cfg.tools}
    common = encode({"model": MODEL, "max_tokens": MAX_TOKENS, "stream": cfg.stream})[:-1]
    setup = encode({"system": SYSTEM, "tools": [tool_schema(tool) for tool in cfg.tools]})[1:-1]
    opening = b'%b,%b,"messages":[' % (common, setup)
    journal = Journal(f"{cfg.workdir}/journal.db")

    async def post(body: bytes) -> AsyncIterator[bytes]:
        async with session.post("/v1/messages", data=body, raise_for_status=True) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    async def ask(body: bytes, start: Callable[[Json], None]) -> Message:
        if not cfg.stream:
            message = decode_message(b"".join([chunk async for chunk in post(body)]))
            for block in message.content:
                if block["type"] == "tool_use":
                    start(block)
            return message
        rest = b""
        parts: list[str] = []
        async for chunk in post(body):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if not line.startswith(b"data:"):
                    continue
                event = decode_event(line[5:])
                if event.type == "content_block_delta" and event.delta:
                    if event.delta.text is not None:
                        cfg.on_text(event.delta.text)
                    parts.append(event.delta.text or event.delta.partial_json)
                elif event.content_block:
                    message.content.append(event.content_block)
                    parts.clear()
                elif event.type == "content_block_stop":
                    block = message.content[-1]
                    if block["type"] == "tool_use":
                        block["input"] = msgspec.json.decode("".join(parts))
                        start(block)
                    else:
                        block["text"] = "".join(parts)
                elif event.message:
                    message = event.message
        return message

    async def run(prompt: str) -> str:
        calls: list[asyncio.Task[bytes]] = []

        async def record(step: object) -> bytes:
            data = encode(step)
            await journal.append(prompt, data)
            return data

        async def call(use: Json) -> bytes:
            content = await tools[use["name"]](**use["input"])
            return await record({"type": "tool_result", "tool_use_id": use["id"], "content": content})

        history = [opening, await record({"role": "user", "content": prompt})]
        body = b"".join([*history, b"]}"])
        while True:
            calls.clear()
            message = await ask(body, lambda use: calls.append(asyncio.create_task(call(use))))
            reply = await record({"role": "assistant", "content": message.content})
            if not calls:
                return str(message.content[0]["text"])
            results = b'{"role":"user","content":[%b]}' % b",".join([await task for task in calls])
            history.append(b",%b,%b" % (reply, results))
            body = b"".join([*history, b"]}"])

    connector = aiohttp.TCPConnector(limit=1000)
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=300)
    try:
        async with aiohttp.ClientSession(
            cfg.base_url, connector=connector, headers=HEADERS, timeout=timeout
        ) as session:
            yield run
    finally:
        journal.close()
