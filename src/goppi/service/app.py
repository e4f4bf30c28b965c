"""`create_app`: puts the service's parts together as an ASGI app, and turns errors into responses."""

import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from goppi.agent import Agent
from goppi.core.errors import Conflict, GoppiError, NotFound
from goppi.service import runs
from goppi.service.auth import Auth, Authenticator, Caller
from goppi.service.bodies import Problem, json_response
from goppi.service.lifecycle import Service
from goppi.service.limits import DRAIN_SECONDS, MAX_ACTIVE_BYTES, MAX_BODY_BYTES, MAX_QUEUE
from goppi.service.routes import add_routes
from goppi.service.runner import Runner
from goppi.service.scheduler import LocalScheduler, Scheduler
from goppi.service.webhooks import Webhook
from goppi.viewer import Visitor, create_viewer

log = logging.getLogger("goppi")


class App(FastAPI):
    def __init__(self, service: Service) -> None:
        super().__init__(title="goppi", version="1", openapi_url=None, lifespan=self.lifespan)
        self.service = service

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Give this to the app that mounts this one. Stored runs then resume at its start, and drain at its end."""
        self.service.reset()
        await self.service.start()
        try:
            yield
        finally:
            await self.service.drain()


def create_app(
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    auth: Auth | None = None,
    tokens: Mapping[str, Caller] | None = None,
    store: str | os.PathLike[str] | None = None,
    daily_usd: float | None = None,
    webhook: Webhook | None = None,
    max_queue: int = MAX_QUEUE,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_active_bytes: int = MAX_ACTIVE_BYTES,
    drain_seconds: float = DRAIN_SECONDS,
    scheduler: Scheduler | None = None,
) -> App:
    """An app to run or to mount. See docs/service.md.

    Args:
        auth: Gives the `Caller` of a request, or None for 401. It may also raise `HTTPException`.
        tokens: The caller of each bearer token. Without this or `auth`, tokens come from the environment.
        store: The store to use in place of the agents' own.
    """
    authenticator = Authenticator(auth, tokens)
    agents = [agents] if isinstance(agents, Agent) else list(agents)
    if store:
        agents = [agent.replace(store=store) for agent in agents]
    service = Service(
        Runner(agents, daily_usd=daily_usd, webhook=webhook, max_active_bytes=max_active_bytes),
        scheduler or LocalScheduler(),
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
    )

    async def visitor(request: Request) -> Visitor | None:
        if not (caller := await authenticator.viewer_caller(request)):
            return None
        await service.start()
        return Visitor(caller.name, None if caller.sees_all else caller.name, caller.may("approve"))

    app = App(service)
    add_routes(app, service, authenticator)
    app.mount("/ui", create_viewer(service.store, who=visitor, on_decided=partial(runs.wake, service), hosts=None))
    for kind in (GoppiError, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return json_response(Problem(f"{first['loc'][-1]} in the {first['loc'][0]}: {first['msg']}."), 422)
    if isinstance(error, Conflict):
        return json_response(Problem(str(error)), 409)
    # Callers do not get the messages of other errors, because those say where the store is.
    if isinstance(error, NotFound):
        return json_response(Problem("The run has been deleted."), 404)
    log.error("%s", error)
    return json_response(Problem("The service cannot work just now; its log says why."), 503, {"retry-after": "5"})
