"""Serves `goppi.testing`'s stand-in over loopback HTTP while one adapter does one task, and prints what it saw."""

import asyncio
import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from aiohttp import web

from bench import client, harness, script
from bench.interface import tool_schema
from bench.tasks import MODEL, OUTPUT_TOKENS, Task
from bench.threads import Threads
from goppi.claude.prices import Pricer
from goppi.core.values import Json
from goppi.testing import Clock, RateLimits, Reply, Request, ScriptedModel
from goppi.testing.server import messages_handler, serve_handler
from goppi.testing.usage import chain, positions_of

_SLOW_SECONDS = 12 * 60


def host(job: Json) -> Json:
    task, limits, clock, accepted = Task(**job["task"]), job.get("limits"), Clock(), []

    def answer(request: Request) -> Reply:
        accepted.append(time.monotonic())
        return script.reply(task, request)

    model = ScriptedModel(answer, rate_limits=RateLimits(**limits) if limits else None, keeps_requests=False)
    messages = messages_handler(Threads(model).respond)

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.path != "/wait":
            return await messages(request)
        await clock.asleep(_SLOW_SECONDS)
        return web.Response()

    with ExitStack() as stack:
        if task.slow_tools:
            stack.enter_context(clock)
        job = job | {"base_url": stack.enter_context(serve_handler(handle, "/{path:v1/messages|wait}"))}
        if task.slow_tools and job["adapter"] == "goppi":  # It alone acts during a wait, so it needs the same clock.
            result = asyncio.run(client.main(job))
        else:
            result = harness.work(Path(job["python"]), job["module"], job, job["timeout"], os.environ)
    model.verify()
    return result | {
        "usd": model.bill,
        "requests": model.request_count,
        "refused": model.rate_limited,
        "input_tokens": model.usage.prompt - model.usage.cache_read,
        "output_tokens": model.usage.output,
        "busy_s": accepted[-1] - accepted[0],
    }


def ideal(task: Task) -> float:
    """The plain conversations, with each token written to the cache once and read ever after."""
    pricer, cached, dollars = Pricer(MODEL), set(), 0.0
    setup = {"system": task.system(), "tools": list(map(tool_schema, task.tools([])))}
    for run in range(task.runs):
        messages: list[Json] = [{"role": "user", "content": client.opening(task, run)}]
        for _ in range(len(task.calls) + 1):
            body, prefix = setup | {"messages": messages}, b""
            usage = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0, "output_tokens": OUTPUT_TOKENS}
            for position in positions_of(body):
                prefix = chain(prefix, position.data)
                usage["cache_read_input_tokens" if prefix in cached else "cache_creation_input_tokens"] += (
                    position.tokens
                )
                cached.add(prefix)
            dollars += pricer.bill(usage).cost
            content = script.reply(task, Request(body, {})).content
            results = [{"type": "tool_result", "content": task.result(b["input"]["key"])} for b in content[1:]]
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    return dollars


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps({"usd": ideal(Task(**given["task"]))} if given["adapter"] == "ideal" else host(given)))
