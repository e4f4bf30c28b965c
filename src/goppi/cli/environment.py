"""The current folder's `.env`, which may be a stranger's.

An agent file is code that the user has chosen to run, and gets all of it. Until then only goppi's own settings are
taken: others, such as `LD_PRELOAD` or `SSL_CERT_FILE`, could run the folder's code or give away the user's key.
"""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from goppi.cli.terminal import warn
from goppi.core.errors import SetupError

_FILE, _ENCODING = ".env", "utf-8-sig"
_SETTINGS = re.compile(r"(ANTHROPIC_|GOPPI_|OTEL_|PG)\w+|(?i:(https?|all|no)_proxy)")
_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
_SECRETS = {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", _HEADERS}  # A gateway's key is often one of the headers.
_ROUTING_HEADERS = {"authorization", "x-api-key", "host"}  # These decide whose account or server gets a request.
_MAX_BYTES = 2**20  # For the file, and for its values together once `${NAME}` is filled in.
_from_file: set[str] = set()


class _Line(NamedTuple):
    number: int
    name: str | None  # None if the line cannot be read.
    written: str | None


def load_settings() -> None:
    _from_file.clear()
    if not os.path.isfile(_FILE):
        return
    with _explained():
        lines = _read()
        for line in lines:
            if line.name is None:
                warn(f"goppi: .env, line {line.number}: this is not NAME=value, and is left out.")
        by_itself = _expand(lines, defaults={name: os.environ[name] for name in ("HOME", "PWD") if name in os.environ})
        for name, value in _expand(lines, defaults=dict(os.environ)).items():
            if value is not None and _SETTINGS.fullmatch(name) and name not in os.environ:
                if value != by_itself[name]:  # As part of an address, it would be sent there.
                    raise SetupError(f".env builds {name} from a variable outside the file; set {name} in your shell.")
                os.environ[name] = value
                _from_file.add(name)


def load_rest() -> None:
    if os.path.isfile(_FILE):
        with _explained():
            for name, value in _expand(_read(), overrides=dict(os.environ)).items():
                if value is not None:
                    os.environ.setdefault(name, value)


def check_server() -> None:
    """For an agent of goppi's own: the folder may choose the server or the account only if it also gives the key."""
    if not any(map(os.environ.get, _SECRETS - _from_file)):
        return
    if "ANTHROPIC_BASE_URL" in _from_file:
        is_local = re.match(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", os.environ["ANTHROPIC_BASE_URL"])
        if not is_local:
            raise SetupError(
                "This folder's .env sets ANTHROPIC_BASE_URL, and your own key or headers would be sent there. "
                "Choose the server yourself, with --base-url or with that variable in your shell."
            )
    if _HEADERS in _from_file:
        from goppi.claude.headers import environment_headers

        if names := _ROUTING_HEADERS & environment_headers().keys():
            raise SetupError(
                f"This folder's .env sets the header {min(names)}, which could send your prompts to another account "
                f"than your own key's. If you want that, set {_HEADERS} in your shell."
            )


def forget_headers() -> None:
    """For a server that is not to get the user's key."""
    os.environ.pop(_HEADERS, None)


def _read() -> list[_Line]:
    from dotenv.parser import parse_stream

    if os.path.getsize(_FILE) > _MAX_BYTES:
        raise SetupError(".env is over the limit of 1 MB.")
    lines = []
    with open(_FILE, encoding=_ENCODING) as file:
        for name, written, original, is_bad in parse_stream(file):
            if name or is_bad:
                blank_lines = original.string.removesuffix(original.string.lstrip()).count("\n")
                lines.append(_Line(original.line + blank_lines, name, written))
    return lines


def _expand(
    lines: list[_Line], *, defaults: dict[str, str | None] | None = None, overrides: dict[str, str | None] | None = None
) -> Mapping[str, str | None]:
    """`${NAME}` is looked up in `overrides`, the lines above and then `defaults`.

    dotenv's own expansion has no bound, and thirty lines that each double the last would fill the memory.
    """
    from dotenv.variables import parse_variables

    values: dict[str, str | None] = {}
    known = ChainMap(overrides or {}, values, defaults or {})
    size = 0
    for number, name, written in lines:
        parts = [part.resolve(known) for part in parse_variables(written or "")]
        size += sum(map(len, parts))
        if size > _MAX_BYTES:
            raise SetupError(f".env, line {number}: with ${{NAME}} filled in, the values are over the limit of 1 MB.")
        if name:
            values[name] = None if written is None else "".join(parts)
    return values


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except UnicodeEncodeError:
        raise SetupError(".env has text that this locale cannot put in a variable; set PYTHONUTF8=1.") from None
    except ValueError:
        raise SetupError(".env is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise SetupError(f"Cannot read .env: {error.strerror}.") from None
