"""The SDK's tool runner, at its defaults."""

import asyncio
from collections.abc import Callable
from functools import wraps
from typing import Any

from anthropic import beta_async_tool, beta_tool

from bench.interface import MAX_TOKENS, MODEL, Unsupported
from bench.matrix import cells, peers
from bench.matrix.job import SYSTEM, Job, named


def _in_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    async def call(**arguments: Any) -> Any:
        return await asyncio.to_thread(function, **arguments)

    return call


def build(job: Job, *, is_child: bool = False) -> Callable[..., Any]:
    work = cells.FEATURES["child"] if is_child else job.work
    if work.hooks:
        raise Unsupported("it has no hooks")
    functions, listens = job.tools(peers.as_content, work), job.listens
    if work.result == "child":
        child = build(job, is_child=True)

        async def delegate(task: str) -> str:
            return await child([task])

        functions[0] = named(delegate)
    if job.blocks:
        tools = list(map(beta_tool, functions))
    else:
        tools = [beta_async_tool(_in_thread(each) if work.blocking else each) for each in functions]
    api = peers.client(job.base_url, blocks=job.blocks).beta.messages
    params = {"model": MODEL, "max_tokens": MAX_TOKENS, "system": SYSTEM, "tools": tools, "stream": listens}

    def on_event(event: Any) -> None:
        if event.type == "text" and not is_child:
            job.on_text(event.text)

    def talk(prompts: list[str]) -> str:
        runner = api.tool_runner(messages=[{"role": "user", "content": prompts[0]}], **params)
        for stream in runner if listens else ():
            for event in stream:
                on_event(event)
        return runner.until_done().content[-1].text

    async def atalk(prompts: list[str]) -> str:
        messages: list[Any] = []
        for prompt in prompts:
            runner = api.tool_runner(messages=[*messages, {"role": "user", "content": prompt}], **params)
            if listens:
                async for stream in runner:
                    async for event in stream:
                        on_event(event)
            text = (await runner.until_done()).content[-1].text
            messages = runner._params["messages"]
        return text

    return talk if job.blocks else atalk


open_talk = peers.peer(build)
