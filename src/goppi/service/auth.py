"""Who is calling, and what they may do: tokens, `auth=` and roles."""

import hashlib
import hmac
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from fastapi import HTTPException, Request

from goppi.core.errors import SetupError
from goppi.runtime.threads import call_user
from goppi.viewer import token_of
from goppi.viewer.access import is_cross_site

log = logging.getLogger("goppi")
# start:   may start runs, and see, cancel and resume its own.
# read:    may see all runs, and the metrics.
# approve: may see all runs, and decide their calls.
# admin:   may do all of these, to anyone's runs.
type Role = Literal["start", "read", "approve", "admin"]
ROLES: tuple[Role, ...] = get_args(Role.__value__)


@dataclass(frozen=True)
class Caller:
    """`name` becomes the owner of the runs that the caller starts, and is recorded with each decision."""

    name: str
    roles: Collection[str] = ("start",)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise SetupError(f"A caller's name must be printable text, not {self.name!r:.80}.")
        if not self.roles or not set(self.roles) <= set(ROLES):
            raise SetupError(f"The roles of {self.name} must be a list of one or more of: {', '.join(ROLES)}.")

    def may(self, role: Role) -> bool:
        return role in self.roles or "admin" in self.roles

    @property
    def sees_all(self) -> bool:
        return self.may("read") or self.may("approve")

    def sees(self, owner: str | None) -> bool:
        return owner == self.name or self.sees_all

    def controls(self, owner: str | None) -> bool:
        """Whether the caller may cancel and resume the runs of this owner."""
        return self.may("admin") or (owner == self.name and self.may("start"))


ADMIN = Caller("admin", ["admin"])
type Auth = Callable[[Request], Awaitable[Caller | None] | Caller | None]


class Authenticator:
    """Finds the caller of a request, with the user's `auth` function or else by a token."""

    def __init__(self, auth: Auth | None, tokens: Mapping[str, Caller] | None) -> None:
        if auth is not None and tokens is not None:
            raise SetupError("Give auth= or tokens=, not both.")
        if auth is None and tokens is None:
            tokens, new_token = tokens_from_environment()
            if new_token:
                log.warning("GOPPI_TOKEN is not set, so this process has made a token: %s", new_token)
        self._auth = auth
        self._callers: list[tuple[bytes, Caller]] = []
        for token, caller in (tokens or {}).items():
            if not (token and token.isascii() and token.isprintable() and " " not in token):
                raise SetupError(f"The token of {caller.name} must be ASCII text without spaces.")
            self._callers.append((_hash(token), caller))

    async def api_caller(self, request: Request) -> Caller:
        """Raises 401 or 403. The API takes a token only from the `Authorization` header."""
        scheme, space, token = request.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer" and bool(space)
        caller = await self._identify(request, token.strip() if is_bearer else None)
        if not caller:
            raise HTTPException(401, "Give a valid token, as Authorization: Bearer.", {"www-authenticate": "Bearer"})
        # A browser adds cookies and passwords to a request that another site makes, but never a bearer token.
        if request.method != "GET" and not is_bearer and is_cross_site(request):
            raise HTTPException(403, "A request from another site needs a bearer token.")
        return caller

    async def viewer_caller(self, request: Request) -> Caller | None:
        """The viewer also takes a token from its cookie."""
        return await self._identify(request, token_of(request))

    async def _identify(self, request: Request, token: str | None) -> Caller | None:
        if self._auth:
            caller = await call_user(self._auth, request) or None
            if not isinstance(caller, Caller | None):
                raise TypeError(f"auth= must give a Caller or None, not {type(caller).__name__}")
            return caller
        # Every token is compared in full, so the time does not show how much of a token was right.
        offered = _hash(token or "")
        found = [caller for known, caller in self._callers if hmac.compare_digest(known, offered)]
        return found[0] if found else None


def tokens_from_environment() -> tuple[dict[str, Caller], str | None]:
    """The callers in `GOPPI_TOKEN` and `GOPPI_TOKENS`, by token.

    If neither is set, this makes a token for an admin, and also returns it as the second value.
    """
    callers: dict[str, Caller] = {}
    if token := os.environ.get("GOPPI_TOKEN", "").strip():
        callers[token] = ADMIN
    items = [item.strip() for line in os.environ.get("GOPPI_TOKENS", "").splitlines() for item in line.split(",")]
    for number, item in enumerate(filter(None, items), 1):
        token, caller = _parse_item(item, number)
        if token in callers:
            raise SetupError(f"{callers[token].name} and {caller.name} have the same token; give each its own.")
        if caller.name == ADMIN.name and caller != ADMIN:
            raise SetupError("In GOPPI_TOKENS, the name admin is only for the role admin: it owns GOPPI_TOKEN's runs.")
        callers[token] = caller
    if callers:
        return callers, None
    token = secrets.token_urlsafe(24)
    return {token: ADMIN}, token


def _parse_item(item: str, number: int) -> tuple[str, Caller]:
    name, _, rest = item.partition(":")
    roles, _, token = rest.partition(":")
    given = roles.strip().split("+")
    known = [role for role in ROLES if role in given]
    if not name.strip() or not token.strip() or len(known) != len(given):
        # The error quotes nothing, because any part of the item may be a secret in the wrong place.
        raise SetupError(
            f"Item {number} of GOPPI_TOKENS is not NAME:ROLE[+ROLE]:TOKEN. The roles are {', '.join(ROLES)}."
        )
    return token.strip(), Caller(name.strip(), known)


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
