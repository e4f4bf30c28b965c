"""What the peers share. Each streams only where the interface hands over text, and uses message threads.

As a program, this is the script that a peer's user would write in place of `goppi run`.
"""

import base64
import importlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from anthropic import Anthropic, AsyncAnthropic, DefaultAioHttpClient

from bench.interface import API_KEY, Unsupported
from bench.matrix.job import Job
from bench.matrix.worker import command


@cache
def client(base_url: str, *, blocks: bool = False, aiohttp: bool = False) -> Any:
    options: dict[str, Any] = {"api_key": API_KEY, "base_url": base_url, "max_retries": 0, "open_telemetry": False}
    if blocks:
        return Anthropic(**options)
    return AsyncAnthropic(**options, http_client=DefaultAioHttpClient() if aiohttp else None)


def as_content(value: Any) -> Any:
    if isinstance(value, bytes):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(value).decode()}
        return [{"type": "image", "source": source}]
    return json.dumps(value, ensure_ascii=False, default=str)


def peer(build: Callable[[Job], Callable[..., Any]]) -> Callable[[Job], Any]:
    """A subject's `open_talk`, from a function that defines its agent."""

    @contextmanager
    def open_talk(job: Job) -> Iterator[Callable[..., Any]]:
        if job.interface == "http" or job.work.replays:
            raise Unsupported("it has no service and no replay")
        if job.interface == "cli":
            yield command(job, [__name__, build.__module__, job.feature, str(job.times), job.base_url])
        else:
            yield (lambda prompts: build(job)(prompts)) if job.work.defines else build(job)

    return open_talk


if __name__ == "__main__":
    module, feature, times, base_url, prompt = sys.argv[1:]
    print(importlib.import_module(module).build(Job(feature, int(times), "run", base_url))([prompt]))
