"""The viewer as an ASGI app: the gate that every request passes, and its refusals."""

import inspect
import os
from collections.abc import Awaitable, Callable, Collection
from http import HTTPStatus
from typing import Annotated
from urllib.parse import urlencode

from fastapi import FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.exceptions import HTTPException

from goppi.core.errors import Conflict, GoppiError, NotFound, SetupError
from goppi.store.base import Store
from goppi.store.locations import open_store
from goppi.viewer import access, inbox_pages, report_pages, run_pages
from goppi.viewer.access import LOOPBACK, Visitor, Who
from goppi.viewer.rendering import POLICY, render
from goppi.viewer.visit import Hint, OnDecided, Visit

_HEADERS = {
    "content-security-policy": f"{POLICY}; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_MOST_FORM_BYTES = 1 << 20
_Next = Callable[[Request], Awaitable[Response]]


def create_viewer(
    store: Store | str | os.PathLike[str] | None = None,
    *,
    who: Who,
    on_decided: OnDecided | None = None,
    hosts: Collection[str] | None = LOOPBACK,
    hint: Hint = lambda _: None,
) -> FastAPI:
    """An app to serve, or to mount under any prefix.

    Args:
        who: Gives the `Visitor` of a request, or None to ask for a token. It may be async, and must not block.
        on_decided: Awaited with the id of the root run, once a decision has been stored.
        hosts: The names that it answers to, without ports. None is any.
        hint: Gives a remark for the page of a run, such as the command that continues it.
    """
    if isinstance(hosts, str):
        raise SetupError(f"hosts= takes a list of names, such as [{hosts!r}]")
    opened = open_store(store) if isinstance(store, str | os.PathLike | None) else store
    # An address may hold a token or what was searched for, which FastAPI's own spans would carry off.
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry={"exclude": lambda _: True})
    for pages in (run_pages, inbox_pages, report_pages):
        app.include_router(pages.router)
    for kind in (GoppiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)

    async def visitor_of(request: Request) -> Visitor | None:
        found = who(request)
        return await found if inspect.isawaitable(found) else found

    @app.post("/sign-in")
    async def sign_in(request: Request, token: Annotated[str, Form()], then: Annotated[str, Form()] = "") -> Response:
        request.state.offered_token = token = token.strip()
        if not await visitor_of(request):
            return _refusal(401, "That token is not right.", entrance=access.new_entrance(request), then=then)
        access.remember(request, response := RedirectResponse(f"./{then}", 303), token)
        return response

    @app.post("/sign-out")
    async def sign_out(request: Request) -> Response:
        access.remember(request, response := RedirectResponse("./", 303), "")
        return response

    async def admit(request: Request, call_next: _Next) -> Response:
        if access.is_foreign_host(request, hosts):
            return _refusal(403, "The viewer does not answer to this host name.")
        access.leave_folder(request)
        is_post, page = request.method == "POST", request.scope["path"].rpartition("/")[2]
        query = request.url.remove_query_params("token").query
        here = "" if is_post or page == "sign-in" else f"{page}?{query}" if query else page
        if access.is_cross_site(request):
            return _refusal(403, "Another site sent you here, so the request was refused.", then=here)
        length = request.headers.get("content-length", "")
        if is_post and not (length.isdecimal() and int(length) <= _MOST_FORM_BYTES):
            return _refusal(413, f"A form must state its length, of at most {_MOST_FORM_BYTES:,} bytes.")
        if not is_post and "token" in request.query_params:  # Into the cookie, and out of the address bar.
            token = request.query_params["token"]
            if page == "sign-in":
                return await sign_in(request, token, request.query_params.get("then", ""))
            return RedirectResponse(f"{access.new_entrance(request)}?{urlencode({'token': token, 'then': here})}", 303)
        if not (is_post and page in ("sign-in", "sign-out")):
            if not (visitor := await visitor_of(request)):
                message = "Give your token. That of `goppi ui` is in the address that it printed."
                return _refusal(401, message, entrance=access.new_entrance(request), then=here)
            request.state.visit = Visit(request, visitor, opened, on_decided, hint)
        return await call_next(request)

    @app.middleware("http")
    async def gate(request: Request, call_next: _Next) -> Response:
        response = await admit(request, call_next)
        response.headers.update(_HEADERS)
        return response

    return app


async def _explain(request: Request, error: Exception) -> Response:
    visit: Visit | None = getattr(request.state, "visit", None)
    match error:
        case NotFound():  # Its own words name the store, and would tell a missing run from someone else's.
            status, message = 404, "There is no such run, turn or result here. It may have been pruned."
        case Conflict() | SetupError():
            status, message = 409 if isinstance(error, Conflict) else 400, str(error)
        case HTTPException():
            status, message = error.status_code, f"{error.detail.rstrip('.')}."
        case RequestValidationError():
            status, message = 400, " ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors())
        case _:
            status, message = 503, str(error) if visit and visit.visitor.owner is None else "The store cannot be read."
    return _refusal(status, message, visit.visitor if visit else None)


def _refusal(status: int, message: str, visitor: Visitor | None = None, **values: object) -> Response:
    title = "Sign in" if status == 401 else HTTPStatus(status).phrase.capitalize()
    page = render("refusal.html", title=title, message=message, visitor=visitor, has_cookie=False, **values)
    return HTMLResponse(page, status)
