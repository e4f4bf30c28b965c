"""goppi at its defaults, journal on. Without the option `defaults`, the limits are raised to fit long runs."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from bench.interface import API_KEY, MAX_TOKENS, Config, Run, Unsupported
from goppi import Agent, Limits, tool

VENV = "goppi"


def make_agent(cfg: Config) -> Agent[str]:
    raised: dict[str, Any] = {"max_tokens": MAX_TOKENS, "limits": Limits(turns=1000, usd=1000)}
    timeout: dict[str, Any] = {"timeout": 3600} if "defaults" in cfg.options else {}  # One task has slow tools.
    return Agent(
        model=cfg.model,
        system=cfg.system,
        tools=[tool(effect="read", **timeout)(function) for function in cfg.tools],
        store=f"{cfg.workdir}/runs.db",
        base_url=cfg.base_url,
        api_key=API_KEY,
        **({} if "defaults" in cfg.options else raised),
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

    async def run(prompt: str, context: str | None = None) -> str:
        return str((await agent.arun(prompt, context=context, on_event=on_event)).text)

    async with make_agent(cfg) as agent:
        yield run
