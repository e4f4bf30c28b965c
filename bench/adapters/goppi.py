"""goppi at its defaults, journal on. Only the limits are raised, to fit the workloads."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from bench.interface import API_KEY, MAX_TOKENS, MODEL, SYSTEM, Config, Run, Unsupported
from goppi import Agent, Limits, tool

VENV = "goppi"


def make_agent(cfg: Config) -> Agent[str]:
    return Agent(
        model=MODEL,
        system=SYSTEM,
        max_tokens=MAX_TOKENS,
        tools=[tool(effect="read")(function) for function in cfg.tools],
        limits=Limits(turns=1000, usd=1000),
        store=f"{cfg.workdir}/runs.db",
        base_url=cfg.base_url,
        api_key=API_KEY,
    )


def text_listener(cfg: Config) -> Callable[[Any], None]:
    def on_event(event: Any) -> None:
        if event.type == "text":
            cfg.on_text(event.text)

    return on_event


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    if not cfg.stream:
        raise Unsupported("goppi always streams")
    on_event = text_listener(cfg)

    async def run(prompt: str) -> str:
        return str((await agent.arun(prompt, on_event=on_event)).text)

    async with make_agent(cfg) as agent:
        yield run
