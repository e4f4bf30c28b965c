"""Who is looking, and which requests are refused before anyone is asked.

A browser sends a cookie to every port of a host, but only below the cookie's path. So each sign-in gets a folder with
a random name, which holds all the pages and to which the cookie is kept. The server names it, never a link.
"""

import hmac
import re
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias
from urllib.parse import quote, unquote

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_FOLDER = re.compile(r"/(~[0-9a-f]{24})(?=/[^/]*\Z)")


@dataclass(frozen=True)
class Visitor:
    name: str | None = None  # Recorded with each decision. Default: the user that the server runs as.
    owner: str | None = None  # Sees only this owner's runs. None sees all, and the eval reports too.
    may_decide: bool = True

    def may_see(self, owner: str | None) -> bool:
        return self.owner in (None, owner)


Who: TypeAlias = Callable[[Request], Visitor | Awaitable[Visitor | None] | None]


def token_of(request: Request) -> str | None:
    """The token that is being signed in with, or else that of the `Authorization` header or the viewer's cookie."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered: str | None = getattr(request.state, "offered_token", None)
    if offered is not None:
        return offered or None
    return bearer.strip() if scheme.lower() == "bearer" else _token_in_cookie(request) or None


def with_token(token: str, visitor: Visitor | None = None) -> Who:
    """A `who` that lets in whoever has this one token."""

    def who(request: Request) -> Visitor | None:
        offered = token_of(request)
        return (visitor or Visitor()) if offered and hmac.compare_digest(offered.encode(), token.encode()) else None

    return who


def with_ticket(app: ASGIApp, ticket: str, token: str) -> ASGIApp:
    """`/TICKET` signs in, once. It is for a browser's command line, which every user of the machine can read."""
    unused = {f"/{ticket}"}

    async def entrance(scope: Scope, receive: Receive, send: Send) -> None:
        is_ticket = scope.get("path") in unused
        if is_ticket:
            unused.clear()
        await (RedirectResponse(f"./?token={token}", 303) if is_ticket else app)(scope, receive, send)

    return entrance


def leave_folder(request: Request) -> None:
    """Note the folder that the path has, if any, and route the request as if it had none."""
    if found := _FOLDER.search(request.scope["path"]):
        request.state.folder, request.scope["path"] = found[1], _FOLDER.sub("", request.scope["path"])


def new_entrance(request: Request) -> str:
    """Where to sign in next."""
    return f"{'..' if _cookie(request) else '.'}/~{secrets.token_hex(12)}/sign-in"


def remember(request: Request, response: Response, token: str) -> None:
    """An empty token signs out."""
    # With no path, the browser keeps the cookie to the request's folder, even behind a proxy that renames the rest.
    if name := _cookie(request):
        secure = request.url.scheme == "https"
        response.set_cookie(name, quote(token, safe=""), path=None, secure=secure, httponly=True, samesite="strict")


def has_cookie(request: Request) -> bool:
    return bool(_token_in_cookie(request))


def is_foreign_host(request: Request, hosts: Collection[str] | None) -> bool:
    """A site can point its own name at this machine, and the browser would then let it read the answers."""
    host = request.headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return hosts is not None and name not in map(str.lower, hosts)


def is_cross_site(request: Request) -> bool:
    """Another port of this host counts too, though `SameSite` lets its requests carry our cookie."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _token_in_cookie(request: Request) -> str:
    return unquote(request.cookies.get(name, "")) if (name := _cookie(request)) else ""


def _cookie(request: Request) -> str | None:
    """It has the folder's name, so that another port cannot set one in its place. Outside a folder there is none."""
    return getattr(request.state, "folder", None)
