"""The viewer as an ASGI app."""

from collections.abc import Awaitable, Callable, Collection

from fastapi import FastAPI

from goppi.store.base import Store
from goppi.viewer.access import LOOPBACK, Who


def create_viewer(
    store: Store,
    *,
    who: Who,
    on_decided: Callable[[str], Awaitable[None]] | None = None,
    hosts: Collection[str] | None = LOOPBACK,
) -> FastAPI:
    return FastAPI(openapi_url=None)
