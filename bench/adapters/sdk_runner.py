"""`client.beta.messages.tool_runner`. Options: threads (the runner's own default), eager, aiohttp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from anthropic import beta_async_tool

from bench.adapters._client import sdk_client
from bench.interface import MAX_TOKENS, MODEL, SYSTEM, Config, Run

VENV = "sdk"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    params: dict[str, Any] = {
        "model": MODEL,
        "max_tokens": MAX_TOKENS,
        "system": SYSTEM,
        "tools": [beta_async_tool(tool) for tool in cfg.tools],
        "stream": cfg.stream,
        "run_tools_eagerly": cfg.stream and "eager" in cfg.options,
    }
    if "threads" not in cfg.options:
        params["thread"] = False

    async def run(prompt: str) -> str:
        runner = client.beta.messages.tool_runner(messages=[{"role": "user", "content": prompt}], **params)
        if cfg.stream:
            async for stream in runner:
                async for event in stream:
                    if event.type == "text":
                        cfg.on_text(event.text)
        return str((await runner.until_done()).content[0].text)

    async with sdk_client(cfg) as client:
        yield run
