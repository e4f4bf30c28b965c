"""The current folder's `.env`, which may be a stranger's.

An agent file is code that the user has chosen to run, and gets all of it. Until then only goppi's own settings are
taken: others, such as `LD_PRELOAD` or `SSL_CERT_FILE`, could run the folder's code or give away the user's key.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from goppi.cli.terminal import warn
from goppi.core.errors import SetupError

_FILE, _ENCODING = ".env", "utf-8-sig"
_SETTINGS = re.compile(r"(ANTHROPIC_|GOPPI_|OTEL_|PG)\w+|(?i:(https?|all|no)_proxy)")
_KEYS = {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"}
_from_file: set[str] = set()


def load_settings() -> None:
    _from_file.clear()
    if not os.path.isfile(_FILE):
        return
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    logging.getLogger("dotenv.main").disabled = True  # It would name no file, and speak up at each reading.
    with _explained(), open(_FILE, encoding=_ENCODING) as file:
        own = {name: os.environ[name] for name in ("HOME", "PWD") if name in os.environ}
        for name, written, original, is_bad in parse_stream(file):
            if is_bad:
                blank_lines = original.string.removesuffix(original.string.lstrip()).count("\n")
                warn(f"goppi: .env, line {original.line + blank_lines}: this is not NAME=value, and is left out.")
            elif name:
                own[name] = "".join(part.resolve(own) for part in parse_variables(written or ""))
        for name, value in dotenv_values(_FILE, encoding=_ENCODING).items():
            if value is not None and _SETTINGS.fullmatch(name) and name not in os.environ:
                if value != own[name]:  # As part of an address, it would be sent there.
                    raise SetupError(f".env builds {name} from a variable outside the file; set {name} in your shell.")
                os.environ[name] = value
                _from_file.add(name)


def load_rest() -> None:
    if os.path.isfile(_FILE):
        from dotenv import load_dotenv

        with _explained():
            load_dotenv(_FILE, encoding=_ENCODING)


def check_server() -> None:
    """For an agent of goppi's own: the folder may choose the server only for a key that it also gives."""
    if "ANTHROPIC_BASE_URL" in _from_file and any(map(os.environ.get, _KEYS - _from_file)):
        is_local = re.match(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", os.environ["ANTHROPIC_BASE_URL"])
        if not is_local:
            raise SetupError(
                "This folder's .env sets ANTHROPIC_BASE_URL, and your own key would be sent there. "
                "Choose the server yourself, with --base-url or with that variable in your shell."
            )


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
