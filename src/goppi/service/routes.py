"""The routes. Each parses, checks the caller's role, calls on and answers."""

from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from goppi.core.entries import Started, Status
from goppi.core.values import encode
from goppi.service import looking, metrics, steering, watching
from goppi.service.access import Caller, Role
from goppi.service.bodies import parse
from goppi.service.openapi import described, document
from goppi.service.schemas import Accepted, Decision, NewRun, Page, Resumption, RunBody, Settlement
from goppi.service.service import Service

MAX_WAIT_SECONDS = 600
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait while the run is running.")]
Key = Annotated[str | None, Header(min_length=1, max_length=255, description="A repeat gives the same run.")]
Name = Annotated[str | None, Query(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]
_ANY = (401, 403, 503)
_OF_A_RUN = (*_ANY, 404, 422)
_CHANGING = (*_OF_A_RUN, 400, 408, 409, 413, 429)
_STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


def answer(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, {"cache-control": "no-store", **(headers or {})}, "application/json")


def _caller(request: Request, role: Role | None = None) -> Caller:
    caller: Caller = request.scope["goppi.caller"]
    if role and not caller.may(role):
        raise HTTPException(403, f"That needs the role {role}.")
    return caller


def add_run_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/agents/{name}/runs", **described({202: Accepted, 200: RunBody}, *_CHANGING, body=NewRun))
    async def start_run(request: Request, name: str, wait: Wait = 0, idempotency_key: Key = None) -> Response:
        """202 once the run is stored. With `wait`, 200 and the whole run if it stops running in that time."""
        caller = _caller(request, "start")
        async with service.bodies.reading(request) as data:
            accepted = await steering.start(service, caller, name, parse(data, NewRun), idempotency_key)
        where = {"location": f"../../runs/{accepted.id}"}  # Relative, so that it holds under any prefix.
        if wait:
            run = await watching.wait_for(service, (await looking.journal_of(service, caller, accepted.id))[0], wait)
            if run.status != "running":
                return answer(looking.as_json(run), 200, where)
            accepted = Accepted(run.id, run.status)
        return answer(accepted, 202, where)

    @app.get("/v1/runs/{id}/events", **described({200: "text/event-stream", 204: None}, *_OF_A_RUN))
    async def follow_run(request: Request, id: str, last_event_id: Annotated[int, Header(ge=0)] = 0) -> Response:
        """Server-sent events, up to `end`. 204 if the run has ended and `Last-Event-ID` is its last."""
        started, entries = await looking.journal_of(service, _caller(request), id)
        if await (stream := watching.Stream(service, started, last_event_id)).is_over(entries):
            return Response(status_code=204)
        return StreamingResponse(stream.frames(entries), headers=_STREAM_HEADERS, media_type="text/event-stream")

    @app.get("/v1/runs/{id}", **described({200: RunBody}, *_OF_A_RUN))
    async def get_run(request: Request, id: str, wait: Wait = 0) -> Response:
        started, _ = await looking.journal_of(service, _caller(request), id)
        return answer(looking.as_json(await watching.wait_for(service, started, wait)))

    @app.get("/v1/runs", **described({200: Page}, *_OF_A_RUN))
    async def list_runs(
        request: Request,
        agent: Name = None,
        owner: Name = None,
        status: Status | None = None,
        before: Name = None,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
    ) -> Response:
        filters = {"agent": agent, "owner": owner, "before": before}
        return answer(await looking.page(service, _caller(request), limit, status, **filters))


def add_steering_routes(app: FastAPI, service: Service) -> None:
    async def accepted(started: Started) -> Response:
        return answer(Accepted(started.run_id, (await looking.shown(service, started)).status), 202)

    async def decide(request: Request, id: str, call: str, verdict: str, kind: type[Decision | Settlement]) -> Response:
        caller = _caller(request, "approve")
        async with service.bodies.reading(request) as data:
            body = parse(data, kind)
            details: dict[str, Any] = {field: getattr(body, field) for field in kind.__struct_fields__}
            return await accepted(await steering.decide(service, caller, id, call, verdict, **details))

    @app.post("/v1/runs/{id}/calls/{call}/approve", **described({202: Accepted}, *_CHANGING, body=Decision))
    async def approve_call(request: Request, id: str, call: str) -> Response:
        """Allow a pending call, once and with these very arguments. The run goes on by itself."""
        return await decide(request, id, call, "approved", Decision)

    @app.post("/v1/runs/{id}/calls/{call}/deny", **described({202: Accepted}, *_CHANGING, body=Decision))
    async def deny_call(request: Request, id: str, call: str) -> Response:
        """Refuse a pending call. The model is given the reason."""
        return await decide(request, id, call, "denied", Decision)

    @app.post("/v1/runs/{id}/calls/{call}/settle", **described({202: Accepted}, *_CHANGING, body=Settlement))
    async def settle_call(request: Request, id: str, call: str) -> Response:
        return await decide(request, id, call, "settled", Settlement)

    @app.post("/v1/runs/{id}/cancel", **described({202: Accepted}, *_OF_A_RUN))
    async def cancel_run(request: Request, id: str) -> Response:
        """A run that has ended is left as it is."""
        return await accepted(await steering.cancel(service, _caller(request), id))

    @app.post("/v1/runs/{id}/resume", **described({202: Accepted}, *_CHANGING, body=Resumption))
    async def resume_run(request: Request, id: str) -> Response:
        """Continue a run that stopped or failed. If someone else cancelled it, that takes an admin."""
        async with service.bodies.reading(request) as data:
            body = parse(data, Resumption)
        return await accepted(await steering.resume(service, _caller(request), id, body.limits))


def add_operating_routes(app: FastAPI, service: Service) -> None:
    figures = metrics.Metrics(service)

    @app.get("/metrics", response_class=Response, **described({200: "text/plain"}, *_ANY))
    async def get_metrics(request: Request) -> Response:
        _caller(request, "read")
        return Response(await figures.text(), media_type=metrics.CONTENT_TYPE)

    @app.get("/openapi.json", **described({200: "application/json"}, *_ANY))
    async def get_openapi(request: Request) -> Response:
        return answer(document(app, request.scope.get("root_path", "")))
