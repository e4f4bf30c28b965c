"""The ASGI app: who gets in, how errors are answered, and where the parts are mounted."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from goppi.agent import Agent
from goppi.core.errors import Conflict, GoppiError, NotFound, SetupError
from goppi.runtime.threads import call_user, in_thread
from goppi.service import routes
from goppi.service.access import Caller, Tokens, tokens_from_environment
from goppi.service.bodies import MAX_BODY_BYTES
from goppi.service.local import LocalScheduler
from goppi.service.openapi import described
from goppi.service.runner import MAX_ACTIVE_BYTES, Runner
from goppi.service.scheduling import Scheduler
from goppi.service.schemas import Health, Problem
from goppi.service.service import DRAIN_SECONDS, MAX_QUEUE, Service
from goppi.service.webhooks import Webhook
from goppi.viewer import Visitor, create_viewer, token_of
from goppi.viewer.access import is_cross_site

log = logging.getLogger("goppi")
_HEALTH_SECONDS = 5
Auth: TypeAlias = Callable[[Request], Awaitable[Caller | None] | Caller | None]
Handler: TypeAlias = Callable[[Request], Coroutine[Any, Any, Response]]


class App(FastAPI):
    def __init__(self, service: Service, drain_seconds: float) -> None:
        super().__init__(title="goppi", version="1", openapi_url=None, lifespan=self.lifespan)
        self.service, self.drain_seconds = service, drain_seconds

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Give it to the app that this one is mounted in, to resume runs at once and to drain them at the end."""
        self.service.reset()
        await self.service.start()
        try:
            yield
        finally:
            await self.service.drain(self.drain_seconds)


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
        auth: Gives the `Caller` of a request, or None for 401; it may also raise `HTTPException`.
        tokens: Whose each bearer token is. Without this or `auth`, they come from the environment.
        store: In place of the agents' own.
    """
    if auth is not None and tokens is not None:
        raise SetupError("Give auth= or tokens=, not both.")
    agents = [agents] if isinstance(agents, Agent) else list(agents)
    agents = [agent.replace(store=store) for agent in agents] if store else agents
    runner = Runner(agents, daily_usd=daily_usd, webhook=webhook, max_active_bytes=max_active_bytes)
    service = Service(runner, scheduler or LocalScheduler(), max_queue=max_queue, max_body_bytes=max_body_bytes)
    of_api, of_viewer = (_checked(auth),) * 2 if auth else _by_token(tokens)
    app = App(service, drain_seconds)

    @app.get("/healthz", **described({200: Health}, 503))
    async def health() -> Response:
        """Needs no token."""
        await service.start()
        if service.draining:
            raise HTTPException(503, "The service is shutting down.")
        try:
            await asyncio.wait_for(in_thread(service.store.cancelled_runs), _HEALTH_SECONDS)
        except TimeoutError:
            raise HTTPException(503, "The store does not answer.") from None
        return routes.answer(Health("ok"))

    async def visitor(request: Request) -> Visitor | None:
        if not (caller := await of_viewer(request)):
            return None
        await service.start()
        return Visitor(caller.name, None if caller.sees_all else caller.name, caller.may("approve"))

    app.router.route_class = _guarded_route(service, of_api)
    routes.add_run_routes(app, service)
    routes.add_steering_routes(app, service)
    routes.add_operating_routes(app, service)
    app.mount("/ui", create_viewer(service.store, who=visitor, on_decided=service.wake, hosts=None))
    for kind in (GoppiError, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


Identify: TypeAlias = Callable[[Request], Awaitable[Caller | None]]


def _checked(auth: Auth) -> Identify:
    async def identify(request: Request) -> Caller | None:
        if not isinstance(caller := await call_user(auth, request) or None, Caller | None):
            raise TypeError(f"auth= must give a Caller or None, not {type(caller).__name__}")
        return caller

    return identify


def _by_token(callers: Mapping[str, Caller] | None) -> tuple[Identify, Identify]:
    """The API takes a token from the header alone, and the viewer from its cookie too."""
    if callers is None:
        callers, made = tokens_from_environment()
        if made:
            log.warning("GOPPI_TOKEN is not set, so this process has made a token: %s", made)
    tokens = Tokens(callers)

    async def of_api(request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return tokens.caller_of(token.strip()) if scheme.lower() == "bearer" else None

    async def of_viewer(request: Request) -> Caller | None:
        return tokens.caller_of(token_of(request))

    return of_api, of_viewer


def _guarded_route(service: Service, identify: Identify) -> type[APIRoute]:
    class GuardedRoute(APIRoute):
        """The caller is known before anything else of a request is looked at."""

        def get_route_handler(self) -> Handler:
            handle = super().get_route_handler()

            async def guard(request: Request) -> Response:
                if not (caller := await identify(request)):
                    raise HTTPException(
                        401, "Give a valid token, as Authorization: Bearer.", {"www-authenticate": "Bearer"}
                    )
                # A browser adds cookies and passwords to a request that another site makes, but never a bearer token.
                is_bearer = request.headers.get("authorization", "").lower().startswith("bearer ")
                if request.method != "GET" and not is_bearer and is_cross_site(request):
                    raise HTTPException(403, "A request from another site needs a bearer token.")
                request.scope["goppi.caller"] = caller
                await service.start()
                return await handle(request)

            return guard

    return GuardedRoute


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return routes.answer(Problem(f"{first['loc'][-1]} in the {first['loc'][0]}: {first['msg']}."), 422)
    if isinstance(error, Conflict):
        return routes.answer(Problem(str(error)), 409)
    # The messages of the others say where the store is.
    if isinstance(error, NotFound):
        return routes.answer(Problem("The run has been deleted."), 404)
    log.error("%s", error)
    return routes.answer(Problem("The service cannot work just now; its log says why."), 503, {"retry-after": "5"})
