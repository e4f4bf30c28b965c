"""A hand-written loop over `messages.create`, with history as dicts. Options: aiohttp, threads."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from bench.adapters._client import sdk_client
from bench.interface import MAX_TOKENS, Config, Run, tool_schema

VENV = "sdk"
Json = dict[str, Any]


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    tools = {tool.__name__: tool for tool in cfg.tools}
    setup: Json = {"system": cfg.system, "tools": [tool_schema(tool) for tool in cfg.tools]}
    threads = "threads" in cfg.options
    common: Json = {"model": cfg.model, "max_tokens": MAX_TOKENS}
    if threads:
        setup["thread"] = {"type": "create"}
        common["betas"] = ["message-threads-2026-08-12"]

    async def ask(params: Json) -> tuple[str, list[Json]]:
        api: Any = client.beta.messages if threads else client.messages
        if not cfg.stream:
            message = await api.create(**common, **params)
            return message.id, [block.to_dict() for block in message.content]
        message_id, blocks, parts = "", [], []
        async for event in await api.create(**common, **params, stream=True):
            if event.type == "content_block_delta":
                if event.delta.type == "text_delta":
                    cfg.on_text(event.delta.text)
                    parts.append(event.delta.text)
                else:
                    parts.append(event.delta.partial_json)
            elif event.type == "content_block_start":
                blocks.append(event.content_block.to_dict())
                parts.clear()
            elif event.type == "content_block_stop":
                whole = "".join(parts)
                blocks[-1] |= {"text": whole} if blocks[-1]["type"] == "text" else {"input": json.loads(whole)}
            elif event.type == "message_start":
                message_id = event.message.id
        return message_id, blocks

    async def call(use: Json) -> Json:
        return {"type": "tool_result", "tool_use_id": use["id"], "content": await tools[use["name"]](**use["input"])}

    async def run(prompt: str) -> str:
        messages: list[Json] = [{"role": "user", "content": prompt}]
        params = {**setup, "messages": messages}
        while True:
            message_id, blocks = await ask(params)
            if not (uses := [block for block in blocks if block["type"] == "tool_use"]):
                return str(blocks[0]["text"])
            results = await asyncio.gather(*map(call, uses))
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
            if threads:
                params = {"thread": {"type": "continue", "previous_message_id": message_id}, "messages": messages[-1:]}

    async with sdk_client(cfg) as client:
        yield run
