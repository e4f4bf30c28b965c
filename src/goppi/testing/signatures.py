"""Thinking signatures that bind a block to its text and, on newer models, to all that came before it."""

from collections.abc import Iterable

from goppi.core.values import Json
from goppi.testing.rules import Refused
from goppi.testing.tokens import Position, chain


class Signer:
    """Walks a conversation. The oldest or the newest thinking may be removed, but none from the middle."""

    def __init__(self, positions: Iterable[Position], *, binds: bool) -> None:
        self._prefix = b""
        self._last_thinking = ""
        self._setup = b""  # The prefix of the tools and the system prompt alone.
        for position in positions:
            if position.block.get("type") == "thinking":
                self._check(position.block["thinking"], position.block.get("signature", ""), binds)
            elif position.block.get("type") == "compaction" and position.block.get("signature"):
                self._resume(position.block)
            else:
                self.add(position)
            if position.section in ("tools", "system"):
                self._setup = self._prefix

    def add(self, position: Position) -> None:
        self._prefix = chain(self._prefix, position.data)

    def sign(self, text: str) -> str:
        own = chain(self._prefix, text.encode()).hex()
        signature = f"{self._prefix.hex()}.{own}.{self._last_thinking}"
        self._last_thinking = own
        return signature

    def summary(self, text: str) -> Json:
        place = f"{self._setup.hex()}.{self._prefix.hex()}"
        return {
            "type": "compaction",
            "content": text,
            "signature": f"{place}.{chain(place.encode(), text.encode()).hex()}",
        }

    def _resume(self, block: Json) -> None:
        """Turns that directly follow a summary keep their thinking, if the setup is what it was."""
        place, _, own = block["signature"].rpartition(".")
        if None in block.values() or chain(place.encode(), block["content"].encode()).hex() != own:
            raise Refused("The `compaction` block was altered")
        setup, prefix = map(bytes.fromhex, place.split("."))
        self._prefix = prefix if setup == self._setup else chain(self._prefix, prefix)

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
