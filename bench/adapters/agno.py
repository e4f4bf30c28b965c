"""Agno, with no database. Option: aiohttp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.anthropic import Claude
from agno.run.agent import RunContentEvent

from bench.adapters._client import sdk_client
from bench.interface import API_KEY, MAX_TOKENS, MODEL, SYSTEM, Config, Run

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

    async with sdk_client(cfg) as client:
        model = Claude(
            id=MODEL,
            max_tokens=MAX_TOKENS,
            api_key=API_KEY,
            client_params={"base_url": cfg.base_url},
            async_client=client,
        )
        agent = Agent(model=model, system_message=SYSTEM, tools=list(cfg.tools), telemetry=False)
        yield run
