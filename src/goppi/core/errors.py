"""The errors that goppi raises on purpose. Each message is one line that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class GoppiError(Exception):
    """The base class of all of goppi's errors."""


class SetupError(GoppiError, ValueError):
    """An agent, a tool or an argument cannot work as given."""


class StoreError(GoppiError):
    """The store cannot be opened, read or written."""


class NotFound(GoppiError, LookupError):
    """No such run or call."""


class Conflict(GoppiError):
    """Someone else advances the run or made the decision, or the run's state forbids the action."""


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Put this around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(f"{what} needs {error.name}: pip install 'goppi[{extra}]'") from None
