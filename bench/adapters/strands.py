"""Strands Agents, with history trimming off so that it sends what the others do. Option: aiohttp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from strands import Agent, tool
from strands.models.anthropic import AnthropicModel

from bench.adapters._client import sdk_client
from bench.interface import MAX_TOKENS, MODEL, SYSTEM, Config, Run, Unsupported

VENV = "strands"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    if not cfg.stream:
        raise Unsupported("its Anthropic model always streams")
    tools = [tool(function) for function in cfg.tools]

    async def run(prompt: str) -> str:
        # An Agent holds one conversation, so each run needs its own.
        agent = Agent(model, tools=list(tools), system_prompt=SYSTEM, callback_handler=None, context_manager=False)
        async for event in agent.stream_async(prompt):
            if "data" in event:
                cfg.on_text(event["data"])
        return str(agent.messages[-1]["content"][0]["text"])

    async with sdk_client(cfg) as client:
        model = AnthropicModel(client=client, model_id=MODEL, max_tokens=MAX_TOKENS)
        yield run
