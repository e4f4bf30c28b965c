"""The conversation as the bytes that are sent, so that a turn encodes only what is new."""

from collections.abc import Callable, Iterable

from goppi.core.replies import is_from_code
from goppi.core.values import Json, decode, encode

_SEGMENT_BYTES = 96 * 1024
_MESSAGE_END = b"}]}"  # Closes the last block, the content and the message.


class History:
    """Old messages are joined into segments that are never copied again.

    The newest messages stay in separate pieces, so that a cache marker can be put at their end.
    """

    def __init__(self, messages: Iterable[Json] = ()) -> None:
        self._segments: list[bytes] = []
        self._pieces: list[bytes] = []  # Two for each message: all but its end, and then its end.
        self._user_ends: list[int] = []  # The positions in `_pieces` at which the two newest markers can go.
        self._last_user_end = 0
        self._next_is_for_code = False  # The next user message goes to code on the server, and takes no cache marker.
        self._loose_bytes = 0  # The size of `_pieces`.
        self.last_role: str | None = None
        self.count = 0
        for message in messages:
            if message["content"]:
                self.add(message["role"], message["content"])

    def add(self, role: str, blocks: list[Json]) -> int:
        """Append a message and return its size in bytes."""
        opening = b'%b{"role":"%b","content":' % (b"," if self.last_role else b"", role.encode())
        message = b"".join([opening, memoryview(encode(blocks))[:-2]])
        self._pieces += message, _MESSAGE_END
        if role == "user":
            self._last_user_end = len(self._pieces) - 1
            if not self._next_is_for_code:
                self._user_ends = [*self._user_ends[-1:], self._last_user_end]
        has_a_caller = role == "assistant" and b'"caller"' in message
        self._next_is_for_code = has_a_caller and any(map(_is_call_from_code, blocks))
        size = len(message) + len(_MESSAGE_END)
        self._loose_bytes += size
        self.last_role = role
        self.count += 1
        if self._loose_bytes > _SEGMENT_BYTES and self._user_ends and (count := self._user_ends[0] - 1):
            self._segments.append(b"".join(self._pieces[:count]))
            self._loose_bytes -= len(self._segments[-1])
            self._user_ends = [position - count for position in self._user_ends]
            self._last_user_end -= count
            del self._pieces[:count]
        return size

    def last_message(self) -> Json:
        message: Json = decode(b"".join(self._pieces[-2:]).removeprefix(b","))
        return message

    def replace_last(self, blocks: list[Json]) -> None:
        old = self._pieces[-2]
        self._pieces[-2] = old[: old.index(b"[")] + encode(blocks)[:-2]
        self._loose_bytes += len(self._pieces[-2]) - len(old)

    def parts(
        self, marker: Json | None = None, markers: int = 0, *, as_last_sent: bool = False, marks_newest: bool = True
    ) -> list[bytes]:
        """The inside of the `messages` array, with a cache marker at the end of each of the newest user messages."""
        pieces = self._pieces[: self._last_user_end + 1 if as_last_sent else None]
        if markers:
            ending = b',"cache_control":%b%b' % (encode(marker), _MESSAGE_END)
            for position in (self._user_ends if marks_newest else self._user_ends[:-1])[-markers:]:
                pieces[position] = ending
        return self._segments + (pieces if self._loose_bytes > _SEGMENT_BYTES else [b"".join(pieces)])

    def messages(self) -> list[Json]:
        messages: list[Json] = decode(b"".join([b"[", *self.parts(), b"]"]))
        return messages

    def without(self, unwanted: Callable[[Json], bool]) -> History:
        return History(
            message | {"content": [block for block in message["content"] if not unwanted(block)]}
            for message in self.messages()
        )


def _is_call_from_code(block: Json) -> bool:
    return block["type"] == "tool_use" and is_from_code(block)
