"""Requests that go to the API just as they are written."""

import asyncio
import base64

from goppi.claude.errors import Failure
from goppi.claude.stream import Reader
from goppi.claude.transports import connect
from goppi.core.values import encode

CHEAP, DEFAULT = "claude-haiku-5-5", "claude-sonnet-5-6"
HELLO = {"role": "user", "content": "Hello"}


def send(*, client=None, api_key=None, betas="", **fields):
    """One request: its message, or the `Failure`."""

    async def exchange():
        reader = Reader()
        body = {"model": CHEAP, "max_tokens": 16, "messages": [HELLO]} | fields
        await connect(client, None, api_key).send([encode(body)], betas, reader)
        return reader.finish()

    try:
        return asyncio.run(exchange())
    except Failure as failure:
        return failure


def picture(data, media_type="image/png"):
    return {"type": "image", "source": _source(data, media_type)}


def document(data):
    return {"type": "document", "source": _source(data, "application/pdf")}


def _source(data, media_type):
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
