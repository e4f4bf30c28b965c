"""Thinking signatures that bind a block to its text, to an account and, on newer models, to all that came before it."""

from collections.abc import Iterable

from goppi.core.values import Json
from goppi.testing.history import path_of
from goppi.testing.refusals import Refused, Unforeseen
from goppi.testing.tokens import Position, chain

_INVALID = "Invalid `signature` in `thinking` block"
_BOUND = (
    "The block is bound to a different conversation. Remove the block, or set "
    '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)


class Signer:
    """Walks a conversation. The oldest or the newest thinking may be removed, but none from the middle."""

    def __init__(self, body: Json, positions: Iterable[Position], *, binds: bool, account: str | None) -> None:
        self._body = body
        self._binds = binds
        self._account = f"@{chain(b'', account.encode()).hex()}" if account else ""
        self._prefix = b""
        self._last_thinking = ""
        self._setup = b""  # The prefix of the tools and the system prompt alone.
        self.dropped: list[Json] = []  # For a reply's `input_transformations`.
        for position in positions:
            kind = position.block.get("type")
            if kind == "thinking":
                self._check(position.block)
            elif kind == "compaction" and position.block.get("signature"):
                self._resume(position.block)
            else:
                self.add(position)
            if position.section in ("tools", "system"):
                self._setup = self._prefix

    def add(self, position: Position) -> None:
        self._prefix = chain(self._prefix, position.data)

    def sign(self, text: str, *, comes_back: bool = True) -> str:
        own = chain(self._prefix, text.encode()).hex()
        signature = f"{self._prefix.hex()}.{own}.{self._last_thinking}{self._account}"
        if comes_back:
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
            raise Refused(f"{path_of(self._body, block)}: The `compaction` block was altered")
        setup, prefix = map(bytes.fromhex, place.split("."))
        self._prefix = prefix if setup == self._setup else chain(self._prefix, prefix)

    def _check(self, block: Json) -> None:
        signature, at_sign, account = block.get("signature", "").partition("@")
        try:
            prefix, own, previous = signature.split(".")
            genuine = chain(bytes.fromhex(prefix), block["thinking"].encode()).hex() == own
        except ValueError:
            genuine = False
        if not genuine:
            raise Refused(f"{path_of(self._body, block)}: {_INVALID}")
        if at_sign + account != self._account:
            self._mismatch(block, "organization_binding_mismatch", Unforeseen, _INVALID)
        elif self._binds and (prefix != self._prefix.hex() or self._last_thinking not in ("", previous)):
            self._mismatch(block, "prefix_binding_mismatch", Refused, f"{_INVALID}. {_BOUND}")
        else:
            self._last_thinking = own

    def _mismatch(self, block: Json, reason: str, refusal: type[Refused], message: str) -> None:
        path = path_of(self._body, block)
        binding = self._body.get("thinking", {}).get("block_binding", {})
        if binding.get("prefix_mismatch_behavior") != "drop_block":
            raise refusal(f"{path}: {message}")
        self.dropped.append({"type": "thinking_dropped", "path": path, "reason": reason})
