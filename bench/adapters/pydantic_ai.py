"""Pydantic AI. Options: threads, aiohttp."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.capabilities import ToolSearch
from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
from pydantic_ai.providers.anthropic import AnthropicProvider

from bench.adapters._client import sdk_client
from bench.interface import MAX_TOKENS, Config, Run

VENV = "pydantic_ai"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    async def on_events(_: object, events: AsyncIterable[object]) -> None:
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                cfg.on_text(event.delta.content_delta)
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                cfg.on_text(event.part.content)

    async def run(prompt: str) -> str:
        handler = on_events if cfg.stream else None
        result = await agent.run(prompt, usage_limits=UsageLimits(request_limit=1000), event_stream_handler=handler)
        return str(result.output)

    settings = AnthropicModelSettings(max_tokens=MAX_TOKENS)
    if "threads" in cfg.options:
        settings["anthropic_previous_message_id"] = "auto"
    if "cache" in cfg.options:
        settings["cache"] = cfg.ttl
    capabilities = [ToolSearch(tools="all")] if "search" in cfg.options else []
    async with sdk_client(cfg) as client:
        model = AnthropicModel(cfg.model, provider=AnthropicProvider(anthropic_client=client))
        agent = Agent(
            model,
            name="bench",
            instructions=cfg.system,
            tools=cfg.tools,
            model_settings=settings,
            capabilities=capabilities,
        )
        yield run
