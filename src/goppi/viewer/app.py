"""The viewer as an ASGI app: the checks that every request passes, signing in, and the error pages."""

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
from goppi.viewer.pages import POLICY, Hint, OnDecided, Visit, render

_HEADERS = {
    "content-security-policy": f"{POLICY}; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_MAX_FORM_BYTES = 1 << 20
type _Next = Callable[[Request], Awaitable[Response]]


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
        hosts: The host names that it accepts, without ports. None accepts any.
        hint: Gives a remark for the page of a run, such as the command that continues it.
    """
    if isinstance(hosts, str):
        raise SetupError(f"hosts= takes a list of names, such as [{hosts!r}]")
    opened = open_store(store) if isinstance(store, str | os.PathLike | None) else store
    # FastAPI's own spans are off, because they would export addresses, which may have a token or a search in them.
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry={"exclude": lambda _: True})
    for pages in (run_pages, inbox_pages, report_pages):
        app.include_router(pages.router)
    for kind in (GoppiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain_error)

    async def visitor_of(request: Request) -> Visitor | None:
        found = who(request)
        return await found if inspect.isawaitable(found) else found

    @app.post("/sign-in")
    async def sign_in(request: Request, token: Annotated[str, Form()], then: Annotated[str, Form()] = "") -> Response:
        """`then` is the page to show afterwards."""
        token = token.strip()
        request.state.offered_token = token
        if not await visitor_of(request):
            return _error_page(401, "That token is not right.", sign_in_url=access.new_sign_in_url(request), then=then)
        response = RedirectResponse(f"./{then}", 303)
        access.set_cookie(request, response, token)
        return response

    @app.post("/sign-out")
    async def sign_out(request: Request) -> Response:
        response = RedirectResponse("./", 303)
        access.set_cookie(request, response, "")
        return response

    async def admit(request: Request, call_next: _Next) -> Response:
        if access.is_foreign_host(request, hosts):
            return _error_page(403, "The viewer does not accept this host name.")
        access.strip_folder(request)
        is_post = request.method == "POST"
        page = request.scope["path"].rpartition("/")[2]
        then = _return_address(request, page)
        if access.is_cross_site(request):
            return _error_page(403, "Another site sent you here, so the request was refused.", then=then)
        length = request.headers.get("content-length", "")
        if is_post and not (length.isdecimal() and int(length) <= _MAX_FORM_BYTES):
            return _error_page(413, f"A form needs a Content-Length of at most {_MAX_FORM_BYTES:,} bytes.")
        if not is_post and "token" in request.query_params:  # Move the token from the address bar into a cookie.
            token = request.query_params["token"]
            if page == "sign-in":
                return await sign_in(request, token, request.query_params.get("then", ""))
            query = urlencode({"token": token, "then": then})
            return RedirectResponse(f"{access.new_sign_in_url(request)}?{query}", 303)
        if is_post and page in ("sign-in", "sign-out"):
            return await call_next(request)
        visitor = await visitor_of(request)
        if not visitor:
            message = "Enter your token. For `goppi ui`, it is in the address that the command printed."
            return _error_page(401, message, sign_in_url=access.new_sign_in_url(request), then=then)
        request.state.visit = Visit(request=request, visitor=visitor, store=opened, on_decided=on_decided, hint=hint)
        return await call_next(request)

    @app.middleware("http")
    async def admit_and_add_headers(request: Request, call_next: _Next) -> Response:
        response = await admit(request, call_next)
        response.headers.update(_HEADERS)
        return response

    return app


def _return_address(request: Request, page: str) -> str:
    """The page to come back to after signing in, without the token. An empty address is the list of runs."""
    if request.method == "POST" or page == "sign-in":
        return ""
    query = request.url.remove_query_params("token").query
    return f"{page}?{query}" if query else page


async def _explain_error(request: Request, error: Exception) -> Response:
    visit: Visit | None = getattr(request.state, "visit", None)
    visitor = visit.visitor if visit else None
    match error:
        case NotFound():  # Its own message names the store, and would reveal that another owner's run exists.
            return _error_page(404, "There is no such run, turn or result here. It may have been pruned.", visitor)
        case Conflict():
            return _error_page(409, str(error), visitor)
        case SetupError():
            return _error_page(400, str(error), visitor)
        case HTTPException():
            return _error_page(error.status_code, f"{error.detail.rstrip('.')}.", visitor)
        case RequestValidationError():
            return _error_page(400, " ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()), visitor)
    is_staff = visitor is not None and visitor.owner is None
    return _error_page(503, str(error) if is_staff else "The store cannot be read.", visitor)


def _error_page(status: int, message: str, visitor: Visitor | None = None, **values: object) -> Response:
    title = "Sign in" if status == 401 else HTTPStatus(status).phrase.capitalize()
    page = render("error.html", title=title, message=message, visitor=visitor, has_cookie=False, **values)
    return HTMLResponse(page, status)
