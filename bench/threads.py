"""Message threads in front of the stand-in, since the SDK's runner uses them by default.

A thread saves the upload and nothing else: the whole conversation is billed, and is cached only if the request asks.
"""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

from goppi.claude.errors import Failure
from goppi.claude.stream import Reader
from goppi.core.values import Json, decode, encode
from goppi.testing import Fault, ScriptedModel
from goppi.testing.script import Head

_IDLE_SECONDS = 300
_KEPT = ("system", "tools")


class Threads:
    def __init__(self, model: ScriptedModel) -> None:
        self._model = model
        self._threads: dict[str, tuple[float, Json]] = {}  # By the id of the last reply.

    async def respond(self, data: bytes, headers: Mapping[str, str]) -> AsyncGenerator[Head | bytes]:
        body = decode(data)
        thread, reader = body.pop("thread", None), Reader()
        if thread and thread["type"] == "continue":
            used_at, held = self._threads.get(thread["previous_message_id"], (0, {}))
            if time.time() > used_at + _IDLE_SECONDS:
                yield Head(404, {"content-type": "application/json"})
                yield encode({"type": "error", "error": Fault.status(404, error_code="thread_not_found").error})
                return
            body = held | body | {"messages": held["messages"] + body["messages"]}
        async with aclosing(self._model.respond(encode(body) if thread else data, headers)) as parts:
            async for part in parts:
                if thread and isinstance(part, Head):
                    reader.begin(part.status, part.headers)
                elif thread:
                    with suppress(Failure):  # An error event is for the client.
                        reader.feed(part)
                    self._keep(body, reader)
                yield part

    def _keep(self, body: Json, reader: Reader) -> None:
        if reader.is_whole:
            messages = [*body["messages"], {"role": "assistant", "content": reader.message["content"]}]
            held = {name: body[name] for name in _KEPT if name in body} | {"messages": messages}
            self._threads[reader.message["id"]] = time.time(), held
