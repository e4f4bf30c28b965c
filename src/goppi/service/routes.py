"""The HTTP routes and their OpenAPI document. A route checks the role and parses the body; `runs.py` does the work."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.openapi.utils import get_openapi as generate_openapi
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute

from goppi.core.entries import Started, Status
from goppi.core.values import Json, decode, encode
from goppi.runtime.threads import in_thread
from goppi.service import metrics, runs
from goppi.service.auth import Authenticator, Caller, Role
from goppi.service.bodies import (
    Accepted,
    Decision,
    Health,
    NewRun,
    Page,
    Problem,
    Resumption,
    RunBody,
    Settlement,
    json_response,
    parse,
)
from goppi.service.events import EventStream
from goppi.service.lifecycle import Service

MAX_WAIT_SECONDS = 600
_HEALTH_SECONDS = 5
_STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait while the run is running.")]
Key = Annotated[str | None, Header(min_length=1, max_length=255, description="A repeat gives the same run.")]
Name = Annotated[str | None, Query(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]

# The error statuses that each kind of route can give.
_AUTH_ERRORS = (401, 403, 503)
_RUN_ERRORS = (*_AUTH_ERRORS, 404, 422)
_CHANGE_ERRORS = (*_RUN_ERRORS, 400, 408, 409, 413, 429)


def add_routes(app: FastAPI, service: Service, authenticator: Authenticator) -> None:
    @app.get("/healthz", **_documented({200: Health}, 503))
    async def health() -> Response:
        """Needs no token."""
        await service.start()
        if service.draining:
            raise HTTPException(503, "The service is shutting down.")
        try:
            await asyncio.wait_for(in_thread(service.store.cancelled_runs), _HEALTH_SECONDS)  # Any cheap query will do.
        except TimeoutError:
            raise HTTPException(503, "The store does not answer.") from None
        return json_response(Health("ok"))

    class AuthenticatedRoute(APIRoute):
        """Finds the caller before anything else in the request is read or validated."""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def authenticate_and_handle(request: Request) -> Response:
                request.scope["goppi.caller"] = await authenticator.api_caller(request)
                await service.start()
                return await handle(request)

            return authenticate_and_handle

    app.router.route_class = AuthenticatedRoute  # This applies to every route that is added from here on.
    _add_run_routes(app, service)
    _add_control_routes(app, service)
    _add_operator_routes(app, service)


def _caller(request: Request, role: Role | None = None) -> Caller:
    caller: Caller = request.scope["goppi.caller"]
    if role and not caller.may(role):
        raise HTTPException(403, f"That needs the role {role}.")
    return caller


def _add_run_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/agents/{name}/runs", **_documented({202: Accepted, 200: RunBody}, *_CHANGE_ERRORS, body=NewRun))
    async def start_run(request: Request, name: str, wait: Wait = 0, idempotency_key: Key = None) -> Response:
        """202 once the run is stored. With `wait`, 200 and the whole run if it stops running in that time."""
        caller = _caller(request, "start")
        async with service.bodies.reading(request) as data:
            # No variable keeps the parsed body, so that the prompt is not in memory while the request waits.
            accepted = await runs.start(service, caller, name, parse(data, NewRun), idempotency_key)
        headers = {"location": f"../../runs/{accepted.id}"}  # A relative path is right under any prefix.
        if wait:
            run = await runs.wait_for(service, await runs.find(service, caller, accepted.id), wait)
            if run.status != "running":
                return json_response(runs.as_json(run), 200, headers)
            accepted = Accepted(run.id, run.status)
        return json_response(accepted, 202, headers)

    @app.get("/v1/runs/{id}/events", **_documented({200: "text/event-stream", 204: None}, *_RUN_ERRORS))
    async def follow_run(request: Request, id: str, last_event_id: Annotated[int, Header(ge=0)] = 0) -> Response:
        """Server-sent events, up to `end`. 204 if the run has ended and `Last-Event-ID` is its last."""
        started, entries = await runs.read_journal(service, _caller(request), id)
        stream = EventStream(service, started, last_event_id)
        if await stream.is_over(entries):
            return Response(status_code=204)
        return StreamingResponse(stream.frames(entries), headers=_STREAM_HEADERS, media_type="text/event-stream")

    @app.get("/v1/runs/{id}", **_documented({200: RunBody}, *_RUN_ERRORS))
    async def get_run(request: Request, id: str, wait: Wait = 0) -> Response:
        started = await runs.find(service, _caller(request), id)
        return json_response(runs.as_json(await runs.wait_for(service, started, wait)))

    @app.get("/v1/runs", **_documented({200: Page}, *_RUN_ERRORS))
    async def list_runs(
        request: Request,
        agent: Name = None,
        owner: Name = None,
        status: Status | None = None,
        before: Name = None,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
    ) -> Response:
        caller = _caller(request)
        page = await runs.page(service, caller, agent=agent, owner=owner, status=status, before=before, limit=limit)
        return json_response(page)


def _add_control_routes(app: FastAPI, service: Service) -> None:
    async def accepted(started: Started) -> Response:
        run = await runs.load(service, started)
        return json_response(Accepted(run.id, run.status), 202)

    async def decide(request: Request, id: str, call: str, verdict: runs.Verdict) -> Response:
        caller = _caller(request, "approve")
        async with service.bodies.reading(request) as data:
            body = parse(data, Settlement) if verdict == "settled" else parse(data, Decision)
            return await accepted(await runs.decide(service, caller, id, call, verdict, body))

    @app.post("/v1/runs/{id}/calls/{call}/approve", **_documented({202: Accepted}, *_CHANGE_ERRORS, body=Decision))
    async def approve_call(request: Request, id: str, call: str) -> Response:
        """Allow a pending call, once and with exactly these arguments. The run goes on by itself."""
        return await decide(request, id, call, "approved")

    @app.post("/v1/runs/{id}/calls/{call}/deny", **_documented({202: Accepted}, *_CHANGE_ERRORS, body=Decision))
    async def deny_call(request: Request, id: str, call: str) -> Response:
        """Refuse a pending call. The model is given the reason."""
        return await decide(request, id, call, "denied")

    @app.post("/v1/runs/{id}/calls/{call}/settle", **_documented({202: Accepted}, *_CHANGE_ERRORS, body=Settlement))
    async def settle_call(request: Request, id: str, call: str) -> Response:
        return await decide(request, id, call, "settled")

    @app.post("/v1/runs/{id}/cancel", **_documented({202: Accepted}, *_RUN_ERRORS))
    async def cancel_run(request: Request, id: str) -> Response:
        """A run that has ended is left as it is."""
        return await accepted(await runs.cancel(service, _caller(request), id))

    @app.post("/v1/runs/{id}/resume", **_documented({202: Accepted}, *_CHANGE_ERRORS, body=Resumption))
    async def resume_run(request: Request, id: str) -> Response:
        """Continue a run that stopped or failed. If someone else cancelled it, only an admin may."""
        async with service.bodies.reading(request) as data:
            body = parse(data, Resumption)
        return await accepted(await runs.resume(service, _caller(request), id, body.limits))


def _add_operator_routes(app: FastAPI, service: Service) -> None:
    collector = metrics.Metrics(service.runner, service.scheduler)

    @app.get("/metrics", response_class=Response, **_documented({200: "text/plain"}, *_AUTH_ERRORS))
    async def get_metrics(request: Request) -> Response:
        _caller(request, "read")
        return Response(await collector.text(), media_type=metrics.CONTENT_TYPE)

    @app.get("/openapi.json", **_documented({200: "application/json"}, *_AUTH_ERRORS))
    async def get_openapi(request: Request) -> Response:
        return json_response(_openapi_document(app, request.scope.get("root_path", "")))


# The OpenAPI document. FastAPI describes the paths and parameters, and msgspec describes the bodies.

_REFERENCE = "#/components/schemas/{name}"
_BODIES = (NewRun, Resumption, Decision, Settlement, Accepted, RunBody, Page, Health, Problem)
# Users generate clients from the document, so a schema keeps its published name when its class is renamed.
_PUBLISHED_NAMES = {"RunRow": "Summary", "RequestFailed": "Broke"}
_ERROR_DESCRIPTIONS = {
    400: "The body is not JSON.",
    401: "The token is missing or unknown.",
    403: "The caller's roles do not allow it.",
    404: "There is no such agent, run or call that the caller may see.",
    408: "The body arrived too slowly.",
    409: "The run's state does not allow it.",
    413: "The body is too large.",
    422: "A parameter or the body is not valid.",
    429: "The queue is full, too many large requests are arriving, or the daily cap is reached. See Retry-After.",
    503: "The service is shutting down, or cannot reach its store.",
}


def _documented(successes: dict[int, type | str | None], *errors: int, body: type | None = None) -> Json:
    """FastAPI's options for documenting a route. Each success has a schema, a media type, or None for no content."""
    responses: dict[int, Json] = {}
    for status, content in successes.items():
        responses[status] = {"content": _content(content)} if content else {}
    for status in errors:
        responses[status] = {"description": _ERROR_DESCRIPTIONS[status], "content": _content(Problem)}
    extra: Json = {}
    if body:
        required = any(field.required for field in msgspec.structs.fields(body))
        extra["requestBody"] = {"required": required, "content": _content(body)}
    if 401 in errors:
        extra["security"] = [{"bearer": []}]
    return {"status_code": next(iter(successes)), "responses": responses, "openapi_extra": extra}


def _content(schema_or_media_type: type | str) -> Json:
    if isinstance(schema_or_media_type, str):
        return {schema_or_media_type: {}}
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(name=schema_or_media_type.__name__)}}}


def _openapi_document(app: FastAPI, prefix: str) -> Json:
    _, schemas = msgspec.json.schema_components(_BODIES, ref_template=_REFERENCE)
    # A `Split` is stored as an array, but `Run.to_dict` gives that of a turn as an object.
    schemas["Split"] = {"anyOf": [schemas["Split"], {"type": "object"}]}
    text = encode(schemas).decode()
    for name, published in _PUBLISHED_NAMES.items():
        text = text.replace(f'"{name}"', f'"{published}"').replace(f'/{name}"', f'/{published}"')
    servers = [{"url": prefix or "/"}]
    document = generate_openapi(title=app.title, version=app.version, routes=app.routes, servers=servers)
    security = {"bearer": {"type": "http", "scheme": "bearer"}}
    document["components"] = {"schemas": decode(text), "securitySchemes": security}
    return document
