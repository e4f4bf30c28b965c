"""`client.beta.messages.tool_runner`. Options: threads (the runner's own default), eager, aiohttp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from anthropic import beta_async_tool

from bench.adapters._client import sdk_client
from bench.interface import MAX_TOKENS, Config, Run

VENV = "sdk"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    params: dict[str, Any] = {
        "model": cfg.model,
        "max_tokens": MAX_TOKENS,
        "system": cfg.system,
        "tools": [beta_async_tool(tool, defer_loading="search" in cfg.options or None) for tool in cfg.tools],
        "stream": cfg.stream,
        "run_tools_eagerly": cfg.stream and "eager" in cfg.options,
    }
    if "cache" in cfg.options:
        params["cache_control"] = marker = {"type": "ephemeral", "ttl": cfg.ttl}
        params["system"] = [{"type": "text", "text": cfg.system, "cache_control": marker}]
    if "search" in cfg.options:
        params["tools"].append({"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"})
    if "threads" not in cfg.options:
        params["thread"] = False

    async def run(prompt: str) -> str:
        runner = client.beta.messages.tool_runner(messages=[{"role": "user", "content": prompt}], **params)
        if cfg.stream:
            async for stream in runner:
                async for event in stream:
                    if event.type == "text":
                        cfg.on_text(event.text)
        return str((await runner.until_done()).content[-1].text)

    async with sdk_client(cfg) as client:
        yield run
