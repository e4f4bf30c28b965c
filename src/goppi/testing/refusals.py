"""How the stand-in says no."""

from collections.abc import Mapping


class Refused(Exception):
    """A request that a correct client would not have sent. It fails the test."""

    def __init__(self, message: str, status: int = 400, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, dict(headers or {})


class TooLong(Refused):
    pass


class Unforeseen(Refused):
    """A refusal that no client could have known of beforehand. It fails no test, as the client should recover."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refused(message)
