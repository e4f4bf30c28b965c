"""Strands Agents, with history trimming off so that it sends what the others do. Option: aiohttp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from strands import Agent, tool
from strands.models import CacheConfig
from strands.models.anthropic import AnthropicModel

from bench.adapters._client import sdk_client
from bench.interface import MAX_TOKENS, Config, Run, Unsupported

VENV = "strands"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    if not cfg.stream:
        raise Unsupported("its Anthropic model always streams")
    tools = [tool(function) for function in cfg.tools]
    manager = "auto" if "offload" in cfg.options else False
    caching = {"cache_config": CacheConfig(ttl=cfg.ttl)} if "cache" in cfg.options else {}

    async def run(prompt: str) -> str:
        # An Agent holds one conversation, so each run needs its own.
        agent = Agent(
            model, tools=list(tools), system_prompt=cfg.system, callback_handler=None, context_manager=manager
        )
        async for event in agent.stream_async(prompt):
            if "data" in event:
                cfg.on_text(event["data"])
        return str(agent.messages[-1]["content"][-1]["text"])

    async with sdk_client(cfg) as client:
        model = AnthropicModel(client=client, model_id=cfg.model, max_tokens=MAX_TOKENS, **caching)
        yield run
