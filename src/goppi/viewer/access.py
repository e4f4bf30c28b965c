"""Who the visitor is, and which requests are refused whoever sends them.

A browser sends a cookie to every port of a host, so another server on that host could read it. But a cookie is sent
only to addresses below its path. So each sign-in gets a folder with a random name. All pages are served in that
folder, and it is the cookie's path. Only the server chooses the name, so a link cannot make it a known one.
"""

import hmac
import re
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from urllib.parse import quote, unquote

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_FOLDER = re.compile(r"/(~[0-9a-f]{24})(?=/[^/]*\Z)")


@dataclass(frozen=True)
class Visitor:
    name: str | None = None  # It is recorded with each decision. The default is the user that the server runs as.
    owner: str | None = None  # The visitor sees only this owner's runs. With None, they see all runs and the evals.
    may_decide: bool = True

    def may_see(self, owner: str | None) -> bool:
        return self.owner in (None, owner)


type Who = Callable[[Request], Visitor | Awaitable[Visitor | None] | None]


def token_of(request: Request) -> str | None:
    """The token from the sign-in form, or else from the `Authorization` header, or else from the viewer's cookie."""
    offered: str | None = getattr(request.state, "offered_token", None)
    if offered is not None:
        return offered or None
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else _token_in_cookie(request) or None


def with_token(token: str, visitor: Visitor | None = None) -> Who:
    """A `who` that lets in whoever has this one token."""

    def who(request: Request) -> Visitor | None:
        offered = token_of(request)
        return (visitor or Visitor()) if offered and hmac.compare_digest(offered.encode(), token.encode()) else None

    return who


def with_ticket(app: ASGIApp, ticket: str, token: str) -> ASGIApp:
    """Let the address `/TICKET` sign in, but only once.

    Every user of a machine can read the command line that opens a browser, so the token itself must not be in it.
    """
    is_used = False

    async def app_with_ticket(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal is_used
        if is_used or scope.get("path") != f"/{ticket}":
            await app(scope, receive, send)
            return
        is_used = True
        await RedirectResponse(f"./?token={token}", 303)(scope, receive, send)

    return app_with_ticket


def strip_folder(request: Request) -> None:
    """If the path has a folder, remember it and remove it, so that the request is routed as if it had none."""
    if found := _FOLDER.search(request.scope["path"]):
        request.state.folder = found[1]
        request.scope["path"] = _FOLDER.sub("", request.scope["path"])


def new_sign_in_url(request: Request) -> str:
    """The address for signing in, inside a new folder."""
    return f"{'..' if _folder(request) else '.'}/~{secrets.token_hex(12)}/sign-in"


def set_cookie(request: Request, response: Response, token: str) -> None:
    """An empty token signs out."""
    # The cookie has the folder's name, so a server on another port cannot set one that replaces it.
    # With no path given, the browser uses the request's folder. That also works behind a proxy that changes the prefix.
    if name := _folder(request):
        secure = request.url.scheme == "https"
        response.set_cookie(name, quote(token, safe=""), path=None, secure=secure, httponly=True, samesite="strict")


def has_cookie(request: Request) -> bool:
    return bool(_token_in_cookie(request))


def is_foreign_host(request: Request, hosts: Collection[str] | None) -> bool:
    """A site can point its own name at this machine (DNS rebinding). The browser would then let it read the pages."""
    host = request.headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return hosts is not None and name not in map(str.lower, hosts)


def is_cross_site(request: Request) -> bool:
    """Another port of this host counts as another site here, because `SameSite` does not keep our cookie from it."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _token_in_cookie(request: Request) -> str:
    name = _folder(request)
    return unquote(request.cookies.get(name, "")) if name else ""


def _folder(request: Request) -> str | None:
    """A request outside a folder has no cookie."""
    return getattr(request.state, "folder", None)
