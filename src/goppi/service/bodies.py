"""The JSON bodies of requests and responses: their schemas, and how a request's body is read within limits.

FastAPI does not read them. It would read a body of any size, keep it in memory for as long as its request waits, and
refuse what `curl -d` sends.
"""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from fastapi import HTTPException, Request, Response
from msgspec import Meta, Struct, defstruct
from starlette.requests import ClientDisconnect

from goppi.core.entries import Status
from goppi.core.limits import MIN_TASK_BUDGET
from goppi.core.run import MAX_ID_LENGTH, Run
from goppi.core.values import decode, encode
from goppi.service.limits import SMALL_BYTES, ByteLimit
from goppi.store.base import RunRow

BYTES_AT_ONCE = 32 * 2**20  # How many bytes of large bodies are read at the same time.
MAX_WAITING = 200  # The server buffers a few hundred kilobytes of each body that waits.
READ_SECONDS: float = 120  # Without a timeout, a sender that stalls would keep its room for ever.
MAX_DEPTH = 64
MAX_VALUES = 100_000
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} deep."

# Requests. /openapi.json publishes the names and docstrings of these classes, and users generate clients from it.

_LARGEST = 10**12
NonBlank = Annotated[str, Meta(pattern=r"\S")]
Base64 = Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]
Amount = Annotated[float, Meta(gt=0, le=_LARGEST)]


class _Body(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ImageSource(_Body, tag="base64", tag_field="type"):
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    data: Base64


class PdfSource(_Body, tag="base64", tag_field="type"):
    media_type: Literal["application/pdf"]
    data: Base64


class UrlSource(_Body, tag="url", tag_field="type"):
    url: Annotated[str, Meta(pattern=r"^https?://\S")]


class TextSource(_Body, tag="text", tag_field="type"):
    media_type: Literal["text/plain"]
    data: NonBlank


# A prompt may have only what a user could say. With other blocks a caller could forge a tool's result, or read the
# account's uploaded files by their ids.
class TextBlock(_Body, tag="text", tag_field="type"):
    text: NonBlank


class ImageBlock(_Body, tag="image", tag_field="type"):
    source: ImageSource | UrlSource


class DocumentBlock(_Body, tag="document", tag_field="type"):
    source: PdfSource | UrlSource | TextSource
    title: NonBlank | None = None


class RunLimits(_Body):
    """A request may lower the agent's limits, but not raise them."""

    turns: Annotated[int, Meta(gt=0, le=_LARGEST)] | None = None
    usd: Amount | None = None
    seconds: Amount | None = None
    tokens: Annotated[int, Meta(ge=MIN_TASK_BUDGET, le=_LARGEST)] | None = None


class NewRun(_Body):
    """`context` is for text that changes, such as the time. `after` continues one of the caller's own runs."""

    prompt: NonBlank | Annotated[list[TextBlock | ImageBlock | DocumentBlock], Meta(min_length=1, max_length=200)]
    context: str | None = None
    after: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | None = None
    limits: RunLimits | None = None


class Resumption(_Body):
    limits: RunLimits | None = None


class Decision(_Body):
    reason: str | None = None


class Settlement(_Body):
    """What became of a call whose outcome is unknown. `is_error` says that it did not take effect."""

    result: Any
    is_error: bool = False
    reason: str | None = None


# Responses.


class Accepted(Struct):
    id: str
    status: Status


class Page(Struct):
    """Newest first. Give `next` as `before` for the page after this."""

    runs: list[RunRow]
    next: str | None


class Health(Struct):
    status: Literal["ok"]


class Problem(Struct):
    detail: str


_RUN_FIELDS = get_type_hints(Run) | {"limits": RunLimits, "text": str | None, "output": Any}
RunBody = defstruct("Run", [(name, kind) for name, kind in _RUN_FIELDS.items() if not name.startswith("_")])


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, {"cache-control": "no-store", **(headers or {})}, "application/json")


class BodyReader:
    """Only a few large bodies are read at once. One that waits is left unread, so its sender waits too."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._memory = ByteLimit(BYTES_AT_ONCE)

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts against the limit on memory until the block ends. Then the array is emptied."""
        header = request.headers.get("content-length", "")
        declared_size = int(header[:30]) if header.isdecimal() else 0
        self._check_size(declared_size)
        data = bytearray()
        is_counted = False
        async with AsyncExitStack() as stack:
            stack.callback(data.clear)
            try:
                async with aclosing(request.stream()) as chunks, asyncio.timeout(READ_SECONDS) as deadline:
                    async for chunk in chunks:
                        self._check_size(len(data) + len(chunk))
                        data += chunk
                        # A body counts only once this much has arrived, so that a header alone takes no room.
                        if len(data) > SMALL_BYTES and not is_counted:
                            self._check_waiting()
                            deadline.reschedule(None)
                            await stack.enter_async_context(self._memory.using(declared_size or self._max_bytes))
                            deadline.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)
                            is_counted = True
            except ClientDisconnect:
                raise HTTPException(400, "The body was cut off.") from None
            except TimeoutError:
                raise HTTPException(408, f"The body did not arrive within {READ_SECONDS:g} s.") from None
            yield data

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(413, f"The body is over the limit of {self._max_bytes:,} bytes.")

    def _check_waiting(self) -> None:
        if self._memory.waiting >= MAX_WAITING:
            raise HTTPException(429, "Too many large requests are arriving at once.", {"retry-after": "1"})


def parse[T](data: bytearray, schema: type[T]) -> T:
    """The content type is ignored, because `curl -d` calls everything a form. An empty body counts as `{}`."""
    if data.startswith(codecs.BOM_UTF8):
        data = data.removeprefix(codecs.BOM_UTF8)
    try:
        value = decode(data) if data and not data.isspace() else None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise HTTPException(422, _TOO_DEEP) from None
    _check_values(value)
    try:
        return msgspec.convert({} if value is None else value, schema)
    except msgspec.ValidationError as error:
        message = str(error).replace(r"`str` matching regex '\\S'", "text that is not blank")
        raise HTTPException(422, message[:300]) from None


def _check_values(value: Any) -> None:
    """Refuse JSON that is too deep, has too many values, or has a NUL character in a string."""
    level = [value]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        count += len(level)
        if count > MAX_VALUES:
            raise HTTPException(422, f"The body has over {MAX_VALUES:,} values.")
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, str) and "\0" in item:
                raise HTTPException(422, "The body has a NUL character, which is not text.")
            if isinstance(item, list | dict):
                next_level += item
            if isinstance(item, dict):
                next_level += item.values()
        if not next_level:
            return
        level = next_level
    raise HTTPException(422, _TOO_DEEP)
