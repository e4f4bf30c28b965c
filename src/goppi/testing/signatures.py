"""Thinking signatures that bind a block to its text and, on newer models, to all that came before it."""

from collections.abc import Iterable

from goppi.testing.rules import Refused
from goppi.testing.tokens import Position, chain


class Signer:
    """Walks a conversation. The oldest or the newest thinking may be removed, but none from the middle."""

    def __init__(self, positions: Iterable[Position], *, binds: bool) -> None:
        self._prefix = b""
        self._last_thinking = ""
        for position in positions:
            if position.block.get("type") == "thinking":
                self._check(position.block["thinking"], position.block.get("signature", ""), binds)
            else:
                self.add(position)

    def add(self, position: Position) -> None:
        self._prefix = chain(self._prefix, position.data)

    def sign(self, text: str) -> str:
        own = chain(self._prefix, text.encode()).hex()
        signature = f"{self._prefix.hex()}.{own}.{self._last_thinking}"
        self._last_thinking = own
        return signature

    def _check(self, text: str, signature: str, binds: bool) -> None:
        try:
            prefix, own, previous = signature.split(".")
            genuine = chain(bytes.fromhex(prefix), text.encode()).hex() == own
        except ValueError:
            genuine = False
        if not genuine:
            raise Refused("Invalid `signature` in `thinking` block")
        if binds and (prefix != self._prefix.hex() or self._last_thinking not in ("", previous)):
            raise Refused("A `thinking` block is bound to a different conversation")
        self._last_thinking = own
