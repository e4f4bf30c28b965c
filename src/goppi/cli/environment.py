"""Reads the `.env` file of the current folder, which a stranger may have written.

At start-up only goppi's own settings are loaded. Other variables, such as `LD_PRELOAD` or `SSL_CERT_FILE`, could run
the folder's code or reveal the user's key. They are loaded only for an agent file, which the user has chosen to run.
"""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

lazy from dotenv.parser import parse_stream
lazy from dotenv.variables import parse_variables

from goppi.cli.terminal import warn
from goppi.core.errors import SetupError
lazy from goppi.claude.headers import environment_headers

_FILE = ".env"
_SETTINGS = re.compile(r"(ANTHROPIC_|GOPPI_|OTEL_|PG)\w+|(?i:(https?|all|no)_proxy)")
_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
_SECRETS = {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", _HEADERS}  # A gateway's key is often one of the headers.
_ROUTING_HEADERS = {"authorization", "x-api-key", "host"}  # These decide whose account or server gets a request.
_MAX_BYTES = 2**20  # This limits the file, and also the sum of its values once each `${NAME}` is filled in.
_from_file: set[str] = set()  # The variables that `load_settings` took from the file.


class _Line(NamedTuple):
    number: int
    name: str | None  # None if the line cannot be read.
    value: str | None  # As it is written, with no `${NAME}` filled in.


def load_settings() -> None:
    """Set those of goppi's own variables that the shell has not set."""
    _from_file.clear()
    if not os.path.isfile(_FILE):
        return
    with _with_plain_errors():
        lines = _read()
        for line in lines:
            if line.name is None:
                warn(f"goppi: .env, line {line.number}: this is not NAME=value, so it is ignored.")
        folders = {name: os.environ[name] for name in ("HOME", "PWD") if name in os.environ}
        without_shell = _expand(lines, defaults=folders)
        for name, value in _expand(lines, defaults=os.environ).items():
            if value is not None and _SETTINGS.fullmatch(name) and name not in os.environ:
                # The file could put one of the user's secrets into an address, and so have it sent to that server.
                if value != without_shell[name]:
                    raise SetupError(f".env builds {name} from a variable outside the file. Set {name} in your shell.")
                os.environ[name] = value
                _from_file.add(name)


def load_all_variables() -> None:
    if os.path.isfile(_FILE):
        with _with_plain_errors():
            for name, value in _expand(_read(), overrides=os.environ).items():
                if value is not None:
                    os.environ.setdefault(name, value)


def check_server() -> None:
    """Refuse a `.env` that would redirect the user's own key. This is for the default agent and the demo.

    The file may choose the server or the account only if the shell gives neither a key nor headers.
    """
    if not any(map(os.environ.get, _SECRETS - _from_file)):
        return
    if "ANTHROPIC_BASE_URL" in _from_file:
        is_local = re.match(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", os.environ["ANTHROPIC_BASE_URL"])
        if not is_local:
            raise SetupError(
                "This folder's .env sets ANTHROPIC_BASE_URL, and your own key or headers would be sent there. "
                "Choose the server yourself, with --base-url or with that variable in your shell."
            )
    if _HEADERS in _from_file and (names := _ROUTING_HEADERS & environment_headers().keys()):
        raise SetupError(
            f"This folder's .env sets the header {min(names)}, which could send your prompts to an account "
            f"that is not yours. If you want that, set {_HEADERS} in your shell."
        )


def remove_custom_headers() -> None:
    """The headers may contain a key, so a server that must not get the user's key must not get them either."""
    os.environ.pop(_HEADERS, None)


def _read() -> list[_Line]:
    if os.path.getsize(_FILE) > _MAX_BYTES:
        raise SetupError(".env is over the limit of 1 MB.")
    lines = []
    with open(_FILE, encoding="utf-8-sig") as file:
        for name, value, original, is_bad in parse_stream(file):
            if name or is_bad:
                blank_lines = original.string.removesuffix(original.string.lstrip()).count("\n")
                lines.append(_Line(original.line + blank_lines, name, value))
    return lines


def _expand(
    lines: list[_Line], *, defaults: Mapping[str, str] | None = None, overrides: Mapping[str, str] | None = None
) -> Mapping[str, str | None]:
    """Fill in each `${NAME}`. It is looked up in `overrides`, then in the lines above it, and then in `defaults`.

    dotenv's own expansion has no size limit, so thirty lines that each double the one before would fill the memory.
    """
    values: dict[str, str | None] = {}
    known = ChainMap[str, str | None](dict(overrides or {}), values, dict(defaults or {}))
    size = 0
    for number, name, value in lines:
        parts = [part.resolve(known) for part in parse_variables(value or "")]
        size += sum(map(len, parts))
        if size > _MAX_BYTES:
            raise SetupError(f".env, line {number}: with ${{NAME}} filled in, the values are over the limit of 1 MB.")
        if name:
            values[name] = None if value is None else "".join(parts)
    return values


@contextmanager
def _with_plain_errors() -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except UnicodeEncodeError:
        raise SetupError(".env has text that this locale cannot put in a variable. Set PYTHONUTF8=1.") from None
    except ValueError:
        raise SetupError(".env is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise SetupError(f"Cannot read .env: {error.strerror}.") from None
