"""Reading a request's JSON, within limits."""

import codecs
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from goppi.core.values import decode

T = TypeVar("T")
MAX_BODY_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} deep."


async def read_body(request: Request, kind: type[T], limit: int) -> T:
    """Whatever the content type says, since `curl -d` calls everything a form. No body is an empty object."""
    data = (await _read(request, limit)).removeprefix(codecs.BOM_UTF8)
    try:
        value = decode(data.strip() or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise HTTPException(422, _TOO_DEEP) from None
    _check_plain(value)
    try:
        return msgspec.convert({} if value is None else value, kind)
    except msgspec.ValidationError as error:
        raise HTTPException(
            422, str(error).replace(r"`str` matching regex '\\S'", "text that is not blank")[:300]
        ) from None


async def _read(request: Request, limit: int) -> bytearray:
    too_large = HTTPException(413, f"The body is over the limit of {limit:,} bytes.")
    if (declared := request.headers.get("content-length", "")).isdecimal() and int(declared[:30]) > limit:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            if len(data) + len(chunk) > limit:
                raise too_large
            data += chunk
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off.") from None
    return data


def _check_plain(value: Any) -> None:
    level, seen = [value], 0
    for _ in range(MAX_DEPTH + 1):
        if (seen := seen + len(level)) > MAX_VALUES:
            raise HTTPException(422, f"The body has over {MAX_VALUES:,} values.")
        below: list[Any] = []
        for item in level:
            if isinstance(item, str) and "\0" in item:
                raise HTTPException(422, "The body has a NUL character, which is not text.")
            if isinstance(item, list | dict):
                below += [*item, *item.values()] if isinstance(item, dict) else item
        if not (level := below):
            return
    raise HTTPException(422, _TOO_DEEP)
