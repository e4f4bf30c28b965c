"""The tuned hand-written loop: raw events, history as dicts, and aiohttp where it is async. It keeps no record."""

import asyncio
import inspect
import json
from collections.abc import Callable
from typing import Any

from pydantic import validate_call

from bench.interface import MAX_TOKENS, MODEL, Unsupported
from bench.matrix import cells, peers
from bench.matrix.inputs import Json
from bench.matrix.job import SYSTEM, Job


class Reply:
    def __init__(self, on_text: Callable[[str], object]) -> None:
        self.id, self.blocks, self._parts, self._on_text = "", [], [], on_text

    def take_whole(self, message: Any) -> None:
        self.id, self.blocks = message.id, [block.to_dict() for block in message.content]

    def take(self, event: Any) -> None:
        if event.type == "content_block_delta":
            delta = event.delta
            if delta.type == "text_delta":
                self._on_text(delta.text)
                self._parts.append(delta.text)
            elif delta.type == "signature_delta":
                self.blocks[-1]["signature"] = delta.signature
            else:
                self._parts.append(delta.thinking if delta.type == "thinking_delta" else delta.partial_json)
        elif event.type == "content_block_start":
            self.blocks.append(event.content_block.to_dict())
            self._parts.clear()
        elif event.type == "content_block_stop":
            whole, block = "".join(self._parts), self.blocks[-1]
            block |= {"input": json.loads(whole)} if block["type"] == "tool_use" else {block["type"]: whole}
        elif event.type == "message_start":
            self.id = event.message.id

    def followed_by(self, content: Any) -> Json:
        thread = {"type": "continue", "previous_message_id": self.id}
        return {"thread": thread, "messages": [{"role": "user", "content": content}]}

    def answered(self, result: Any) -> Json:
        return self.followed_by([{"type": "tool_result", "tool_use_id": self.blocks[-1]["id"], "content": result}])


def _declared(function: Callable[..., Any]) -> Json:
    """As one would have written it by hand, off the clock."""
    properties = {name: {"description": name} for name in inspect.signature(function).parameters}
    schema = {"type": "object", "properties": properties}
    return {"name": function.__name__, "description": function.__doc__, "input_schema": schema}


def build(job: Job, *, is_child: bool = False) -> Callable[..., Any]:
    work = cells.FEATURES["child"] if is_child else job.work
    if work.defines or work.hooks:
        raise Unsupported("it derives no schemas, and has no hooks")
    functions, on_text = job.tools(peers.as_content, work), len if is_child else job.on_text
    function = validate_call(functions[0]) if work.items else functions[0]
    child = work.result == "child" and build(job, is_child=True)
    api = peers.client(job.base_url, blocks=job.blocks, aiohttp=True).beta.messages
    setup = {"system": SYSTEM, "tools": list(map(_declared, functions)), "thread": {"type": "create"}}
    common = {"model": MODEL, "max_tokens": MAX_TOKENS, "betas": ["message-threads-2026-08-12"], "stream": job.listens}

    def talk(prompts: list[str]) -> str:
        params = {**setup, "messages": [{"role": "user", "content": prompts[0]}]}
        while True:
            reply, response = Reply(on_text), api.create(**common, **params)
            if job.listens:
                for event in response:
                    reply.take(event)
            else:
                reply.take_whole(response)
            if (last := reply.blocks[-1])["type"] != "tool_use":
                return last["text"]
            params = reply.answered(function(**last["input"]))

    async def atalk(prompts: list[str]) -> str:
        params, later = {**setup, "messages": [{"role": "user", "content": prompts[0]}]}, iter(prompts[1:])
        while True:
            reply, response = Reply(on_text), await api.create(**common, **params)
            if job.listens:
                async for event in response:
                    reply.take(event)
            else:
                reply.take_whole(response)
            if (last := reply.blocks[-1])["type"] == "tool_use":
                params = reply.answered(await call(last["input"]))
            elif prompt := next(later, None):
                params = reply.followed_by(prompt)
            else:
                return last["text"]

    def call(given: Json) -> Any:
        if child:
            return child([given["task"]])
        return asyncio.to_thread(function, **given) if work.blocking else function(**given)

    return talk if job.blocks else atalk


open_talk = peers.peer(build)
