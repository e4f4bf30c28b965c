"""Who is calling, and what they may do."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from goppi.core.errors import SetupError

# start: start runs, and see, cancel and resume one's own. read: see all runs, and the metrics.
# approve: see all runs, and decide their calls. admin: all of these, on anyone's runs.
Role: TypeAlias = Literal["start", "read", "approve", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Caller:
    """`name` becomes the owner of the runs that the caller starts, and is recorded with each decision."""

    name: str
    roles: Collection[str] = ("start",)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and self.name.isprintable()):
            raise SetupError(f"A caller's name is printable text, not {self.name!r:.80}.")
        if not self.roles or not set(self.roles) <= set(ROLES):
            raise SetupError(f"The roles of {self.name} must be a list of one or more of: {', '.join(ROLES)}.")

    def may(self, role: Role) -> bool:
        return role in self.roles or "admin" in self.roles

    @property
    def sees_all(self) -> bool:
        return self.may("read") or self.may("approve")

    def sees(self, owner: str | None) -> bool:
        return owner == self.name or self.sees_all

    def steers(self, owner: str | None) -> bool:
        return self.may("admin") or (owner == self.name and self.may("start"))


ADMIN = Caller("admin", ["admin"])


class Tokens:
    """Bearer tokens, and whose each is."""

    def __init__(self, callers: Mapping[str, Caller]) -> None:
        for token, caller in callers.items():
            if not (token and token.isascii() and token.isprintable() and " " not in token):
                raise SetupError(f"The token of {caller.name} must be ASCII text without spaces.")
        self._callers = [(_hashed(token), caller) for token, caller in callers.items()]

    def caller_of(self, token: str | None) -> Caller | None:
        """It takes the same time however much of a token is right."""
        offered = _hashed(token or "")
        found = [caller for known, caller in self._callers if hmac.compare_digest(known, offered)]
        return found[0] if found else None


def tokens_from_environment() -> tuple[dict[str, Caller], str | None]:
    """`GOPPI_TOKEN` and `GOPPI_TOKENS`. Without either, a new token with every role, which is also returned."""
    callers = {token: ADMIN} if (token := os.environ.get("GOPPI_TOKEN", "").strip()) else {}
    listed = [item.strip() for line in os.environ.get("GOPPI_TOKENS", "").splitlines() for item in line.split(",")]
    for number, item in enumerate(filter(None, listed), 1):
        name, roles, token = (part.strip() for part in [*item.split(":", 2), "", ""][:3])
        chosen = [role for role in ROLES if role in roles.split("+")]
        if not (name and token) or len(chosen) != len(roles.split("+")):  # Any part may be a secret out of place.
            raise SetupError(
                f"Item {number} of GOPPI_TOKENS is not NAME:ROLE[+ROLE]:TOKEN. The roles are {', '.join(ROLES)}."
            )
        if token in callers:
            raise SetupError(f"{callers[token].name} and {name} have the same token; give each its own.")
        if name == ADMIN.name and chosen != ["admin"]:
            raise SetupError("In GOPPI_TOKENS, the name admin is only for the role admin: it owns GOPPI_TOKEN's runs.")
        callers[token] = Caller(name, chosen)
    made = None if callers else secrets.token_urlsafe(24)
    return {made: ADMIN} if made else callers, made


def _hashed(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
