"""The extra HTTP headers that a user gives, with `headers=` or in `ANTHROPIC_CUSTOM_HEADERS`."""

import os
import re
from collections.abc import Mapping

from goppi.core.errors import SetupError

BETA = "anthropic-beta"
WORKSPACE = "anthropic-workspace-id"
_VARIABLE = "ANTHROPIC_CUSTOM_HEADERS"
_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_FRAMING = ("content-length", "transfer-encoding")
_SECRET_NAME = re.compile(r"(key|token|secret|auth|authorization|password|cookie|signature|credentials?)$")
_SCHEME = re.compile(r"^(bearer|basic) +", re.IGNORECASE)


def checked_headers(headers: object, source: str = "headers=") -> dict[str, str]:
    """The headers with names in lower case. Errors never show a value or a bad name, which may contain a secret."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise SetupError(f"{source} takes a dict of names and values, not {type(headers).__name__}.")
    checked = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise SetupError(f"{source} has a name that no header can have; use letters, digits and hyphens.")
        if not (isinstance(value, str) and value.strip().isprintable()):
            raise SetupError(f"In {source}, the value of {name} must be one line of text.")
        if name.lower() in _FRAMING:
            raise SetupError(f"{source} cannot set {name}, which depends on each request's body.")
        checked[name.lower()] = value.strip()
    return checked


def environment_headers() -> dict[str, str]:
    """The variable has one `Name: value` on each line. As in the SDK, a line without a colon is skipped."""
    lines = (line.partition(":") for line in os.environ.get(_VARIABLE, "").split("\n"))
    return checked_headers({name.strip(): value for name, colon, value in lines if colon}, _VARIABLE)


def merged(earlier: dict[str, str], later: dict[str, str]) -> dict[str, str]:
    """A later header replaces an earlier one of the same name, except that lists of betas are joined."""
    headers = earlier | later
    if BETA in earlier and BETA in later:
        betas = (beta.strip() for beta in f"{earlier[BETA]},{later[BETA]}".split(","))
        headers[BETA] = ",".join(dict.fromkeys(filter(None, betas)))
    return headers


def secrets_in(headers: Mapping[str, str]) -> tuple[str, ...]:
    """The values that look like credentials, without a scheme such as `Bearer`."""
    return tuple(
        _SCHEME.sub("", value)
        for name, value in headers.items()
        if _SECRET_NAME.search(name) or _SCHEME.match(value) or value.startswith("sk-")
    )
