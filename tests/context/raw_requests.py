"""Requests that go straight to the stand-in, with no agent in between."""

import asyncio
import json

from long_runs import SONNET

BETAS = "compact-2026-09-04,task-budgets-2026-03-13"
MARK = {"cache_control": {"type": "ephemeral"}}
CLOSED = {"type": "object", "additionalProperties": False}
FORMAT = {"output_config": {"format": {"type": "json_schema", "schema": CLOSED}}}
TOOL = {"name": "look", "input_schema": {"type": "object"}}
LOOK = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(content, **more):
    return {"role": "user", "content": [text(content, **more)] if isinstance(content, str) else content}


def assistant(content):
    return {"role": "assistant", "content": content}


def result(content="seen", **more):
    return {"type": "tool_result", "tool_use_id": LOOK["id"], "content": content, **more}


def answered(*blocks, calls=(LOOK,)):
    """The messages of one round of calls."""
    return [user("Hi"), assistant(list(calls)), user(list(blocks))]


def exchange(stand_in, body, headers):
    async def collect():
        return [part async for part in stand_in.respond(json.dumps(body).encode(), headers)]

    return asyncio.run(collect())


def ask(stand_in, *messages, betas=BETAS, headers=None, **fields):
    """The body of the response, with its status and headers."""
    body = {"model": SONNET, "max_tokens": 100, "messages": messages or [user("Hi")], **fields}
    head, data = exchange(stand_in, body, {"anthropic-beta": betas} | (headers or {}))
    answer = json.loads(data)
    return (answer[0] if isinstance(answer, list) else answer) | {"status": head.status, "headers": head.headers}


def said(answer):
    """The message of an error in any platform's shape, or None for a reply."""
    return answer.get("error", answer).get("message")
