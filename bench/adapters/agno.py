"""Agno, with no database. Option: aiohttp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.anthropic import Claude
from agno.run.agent import RunContentEvent

from bench.adapters._client import sdk_client
from bench.interface import API_KEY, MAX_TOKENS, Config, Run

VENV = "agno"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    async def run(prompt: str) -> str:
        if not cfg.stream:
            return str((await agent.arun(prompt, session_id=prompt)).content)
        parts = []
        async for event in agent.arun(prompt, session_id=prompt, stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                cfg.on_text(event.content)
                parts.append(event.content)
        return "".join(parts)

    caches = "cache" in cfg.options
    async with sdk_client(cfg) as client:
        model = Claude(
            id=cfg.model,
            max_tokens=MAX_TOKENS,
            api_key=API_KEY,
            client_params={"base_url": cfg.base_url},
            async_client=client,
            cache_system_prompt=caches,
            extended_cache_time="1h" in cfg.options,
            request_params={"cache_control": {"type": "ephemeral", "ttl": cfg.ttl}} if caches else None,
        )
        agent = Agent(model=model, system_message=cfg.system, tools=list(cfg.tools), telemetry=False)
        yield run
