"""From a response's bytes, split anywhere, to one whole message or a `Failure`."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from goppi.claude.errors import Failure, api_failure, shorten
from goppi.core.replies import SERVER_CALLS
from goppi.core.values import Json, decode, encode

DEEPEST = 100  # Levels of JSON. Far more would overflow the stack of some later reader.
_Count = Annotated[int, Meta(ge=0, le=10**9)] | None
_Name = Annotated[str, Meta(max_length=2048)]  # The longest id of a model on Bedrock.


class _CacheCreation(Struct, gc=False):
    ephemeral_1h_input_tokens: _Count = None


class _ServerToolUse(Struct, gc=False):
    web_search_requests: _Count = None


class _Usage(Struct, gc=False):
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_creation: _CacheCreation | None = None
    server_tool_use: _ServerToolUse | None = None
    model: _Name | None = None
    iterations: "list[_Usage] | None" = None


class _Block(Struct, gc=False):
    type: str
    id: str | None = None
    name: str | None = None
    tool_use_id: str | None = None
    caller: Json | None = None


class _Text(_Block):
    text: str = ""
    citations: list[Json] | None = None


class _Thinking(_Block):
    thinking: str = ""


class _Call(_Block, kw_only=True):
    id: str
    name: str
    input: Json


class _Compaction(_Block):
    content: str | None = None


class _FoundTools(_Block, kw_only=True):
    content: Json


class _Fallback(_Block):
    trigger: Json | None = None


class _Source(Struct, gc=False):
    data: str = ""


class _Media(_Block, kw_only=True):
    source: _Source


_BLOCKS: dict[str, type[_Block]] = {
    "text": _Text,
    "thinking": _Thinking,
    "compaction": _Compaction,
    "tool_search_tool_result": _FoundTools,
    "fallback": _Fallback,
    **dict.fromkeys(("tool_use", *SERVER_CALLS), _Call),
    **dict.fromkeys(("image", "document"), _Media),
}


class _Resumption(Struct, gc=False):
    token: str | None = None


class _StopDetails(Struct, gc=False):
    category: str | None = None
    resumption: _Resumption | None = None


class _Container(Struct, gc=False):
    id: str | None = None


class _Diagnostics(Struct, gc=False):
    cache_miss_reason: Json | None = None


class _Ending(Struct, gc=False):
    stop_reason: _Name | None = None


class _OptionalFields(Struct, gc=False):
    id: str | None = None
    model: _Name | None = None
    stop_details: _StopDetails | None = None
    container: _Container | None = None
    diagnostics: _Diagnostics | None = None
    context_management: Json | None = None


def checked_usage(usage: Json) -> Json:
    """Counts become money, so one that is negative, absurd or no number must not get that far."""
    msgspec.convert(usage, _Usage)
    return usage


def check_block(block: Json) -> None:
    kind = block["type"]
    if kind == "tool_result":
        raise ValueError("a reply holds a tool_result block, which only a request may")
    if kind in ("text", "thinking") and block.get(kind) is None:
        block[kind] = ""
    msgspec.convert(block, _BLOCKS.get(kind, _Block))


def check_message(message: Json) -> None:
    """For a message whose stream has ended. It is changed in place."""
    msgspec.convert(message, _Ending)
    for block in message["content"]:
        check_block(block)
    ids = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
    if len(ids) != len(set(ids)):
        raise ValueError("two tool calls share an id")
    spell_out_id(message)
    for name in _OptionalFields.__struct_fields__:
        if (value := message.get(name)) is not None:
            try:
                msgspec.convert({name: value}, _OptionalFields)
            except msgspec.ValidationError:
                del message[name]


def spell_out_id(part: Json) -> None:
    """Some compatible servers number their messages and calls."""
    if isinstance(part.get("id"), int):
        part["id"] = str(part["id"])


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(DEEPEST):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in nested for inner in items]):
            return
    raise ValueError(f"its JSON is nested more than {DEEPEST} levels deep")


MAX_RESPONSE_BYTES = 256 * 2**20
_SHALLOW_BYTES = 2 * DEEPEST  # JSON that is no longer than this cannot be too deep.


def _ignore(*_: object) -> None:
    pass


class Reader:
    """A transport calls `begin` and then `feed`; `finish` gives the message.

    Blocks are kept by index, since some servers overlap them. `on_call` gets each `tool_use` block,
    in order, once it has stopped, with whether its arguments are surely whole.
    """

    def __init__(
        self,
        on_text: Callable[[str], None] | None = None,
        on_thinking: Callable[[str], None] | None = None,
        on_call: Callable[[Json, bool], None] = _ignore,
    ) -> None:
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.message: Json = {}
        self.first_usage: Json = {}  # As the stream opened.
        self.malformed: dict[str, str] = {}  # By call id, arguments that are not a JSON object.
        self.complete = False
        self.received = 0  # Bytes.
        self.on_start: list[Callable[[], None]] = []  # The prompt has been read, and so is cached.
        self._on_text, self._on_thinking, self._on_call = on_text, on_thinking, on_call
        self._streaming = False
        self._buffer = bytearray()
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, dict[str, list[str]]] = {}  # Of each open block, by field.
        # Calls; None until the block stops. A plain dict would be slow to give its first item after many removals.
        self._unannounced: OrderedDict[int, bool | None] = OrderedDict()

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        if not headers.get("request-id", "").isprintable():  # Bytes that are not UTF-8 could not be stored.
            headers = {name.lower(): value for name, value in headers.items() if name.lower() != "request-id"}
        self.status, self.headers = status, headers
        self._streaming = status == 200 and "event-stream" in headers.get("content-type", "event-stream")

    def feed(self, chunk: bytes) -> None:
        if self.complete:
            return
        self.received += len(chunk)
        if self.received > MAX_RESPONSE_BYTES:
            raise Failure("broken_stream", "the response is over 256 MB", retryable=False)
        if not self._streaming:
            self._buffer += chunk
            return
        chunk = chunk.replace(b"\r", b"")  # JSON has no raw CR, so any is part of a line end.
        if self._buffer:
            searched = len(self._buffer) - 1  # No byte is searched twice, however long a frame grows.
            self._buffer += chunk
            if self._buffer.find(b"\n\n", searched) < 0:
                return
            chunk, self._buffer = bytes(self._buffer), bytearray()
        frames = chunk.split(b"\n\n")
        self._buffer += frames.pop()
        self._read(frames)

    def finish(self) -> Json:
        rest = bytes(self._buffer)
        if not self._streaming:
            self._read_whole(rest)
        elif not self.complete:
            if b"message_stop" not in rest and b'"error"' not in rest:
                raise Failure("broken_stream", "the stream ended before message_stop")
            self._read([rest])  # A server may leave out the last blank line.
        if not self.is_whole:
            raise Failure("broken_stream", "the stream ended without a stop reason")
        return self.message

    @property
    def is_whole(self) -> bool:
        return self.complete and bool(self.message.get("stop_reason"))

    @property
    def generated(self) -> int:
        """The bytes of content seen so far."""
        return len(msgspec.json.encode([self._blocks, self._pieces])) if self._blocks else 0

    def _read_whole(self, body: bytes) -> None:
        try:
            value = msgspec.json.decode(body, type=dict[str, Any] | list[Any])
            check_depth(value)
        except (msgspec.DecodeError, ValueError, RecursionError):
            value = {"message": shorten(body[:10_000].decode(errors="replace").strip(), 300) or "no details"}
        if self.status != 200 or isinstance(value, list) or value.get("type") == "error" or value.get("error"):
            raise api_failure(self.status, self.headers, value)
        if value.get("type") != "message":
            raise Failure("api_error", "the server's answer is not a message; check the base URL", retryable=False)
        self._read(b"data:" + encode(event) for event in _as_events(value))  # The server ignored `stream`.

    def _read(self, frames: Iterable[bytes]) -> None:
        try:
            for frame in frames:
                try:
                    event = decode(frame.partition(b"data:")[2])
                except msgspec.DecodeError:  # Comments, or data over several lines.
                    data = b"\n".join(line[5:] for line in frame.split(b"\n") if line.startswith(b"data:"))
                    if not data.strip():
                        continue
                    event = decode(data)
                if len(frame) > _SHALLOW_BYTES and frame.count(b"{") + frame.count(b"[") > DEEPEST:
                    check_depth(event)
                if event["type"] == "content_block_delta":
                    self._add(event["index"], event["delta"])
                else:
                    self._handle(event)
                    if self.complete:
                        return
        except (ValueError, msgspec.DecodeError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Failure("broken_stream", f"a malformed event ({type(error).__name__}: {error})") from None

    def _add(self, index: int, delta: Json) -> None:
        match delta["type"]:
            case "text_delta":
                self._pieces[index]["text"].append(text := _text(delta["text"]))
                if self._on_text:
                    self._on_text(text)
            case "input_json_delta":
                self._pieces[index]["input"].append(delta["partial_json"])
            case "thinking_delta":
                self._pieces[index]["thinking"].append(text := _text(delta["thinking"]))
                if self._on_thinking:
                    self._on_thinking(text)
            case "citations_delta":
                block = self._blocks[index]
                block["citations"] = block.get("citations") or []
                block["citations"].append(delta["citation"])
            case "signature_delta" | "compaction_delta":
                self._blocks[index] |= {name: value for name, value in delta.items() if name != "type"}
            case _:  # New to goppi. Every delta so far extends its text fields, and sets the rest.
                for name, value in delta.items():
                    if not isinstance(value, str):
                        self._blocks[index][name] = value
                    elif name != "type":
                        self._pieces[index][name].append(value)

    def _handle(self, event: Json) -> None:
        match event["type"]:
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_stop":
                self._stop(event["index"], incomplete=bool(event.get("incomplete")))
            case "message_start":
                message = event["message"]
                message["usage"] = checked_usage(message.get("usage") or {})
                self.message, self.first_usage = message, message["usage"].copy()
                for started in self.on_start:
                    started()
            case "message_delta":
                # Counts are cumulative: replace, never add.
                usage = checked_usage(event.pop("usage", None) or {})
                self.message["usage"] |= {name: count for name, count in usage.items() if count is not None}
                del event["type"]
                for name, value in (event.pop("delta") | event).items():
                    if value is not None and name != "usage":
                        self.message[name] = value
            case "message_stop":
                for index in list(self._pieces):
                    self._stop(index, incomplete=False)
                self.message["content"] = [self._blocks[index] for index in sorted(self._blocks)]
                check_message(self.message)
                self.complete = True
            case "error":
                raise api_failure(200, self.headers, event)

    def _start(self, index: int, block: Json) -> None:
        if not self.message or type(index) is not int:
            raise ValueError("a block has no index, or comes before message_start")
        self._blocks[index], self._pieces[index] = block, defaultdict(list)
        spell_out_id(block)
        if block["type"] == "tool_use":
            self._unannounced[index] = None
        elif block["type"] == "text" and block.get("text") and self._on_text:
            self._on_text(_text(block["text"]))
        elif block["type"] == "fallback":  # Another model has taken over.
            self.message["model"] = block["to"]["model"]

    def _stop(self, index: int, *, incomplete: bool) -> None:
        block, whole = self._blocks[index], False
        fields = self._pieces.pop(index)
        if block["type"] in ("tool_use", *SERVER_CALLS) and not isinstance(given := block.get("input"), dict):
            block["input"] = {}
            if given and not fields["input"]:  # Arguments that came whole, but not as an object.
                fields["input"].append(given if isinstance(given, str) else encode(given).decode())
        for name, pieces in fields.items():
            text = "".join(pieces)
            if name != "input":
                block[name] = (block.get(name) or "") + text
            elif text.strip():
                whole = self._parse_input(block, text)
        if incomplete:
            del self._blocks[index]
            self._unannounced.pop(index, None)
            self.malformed.pop(block.get("id", ""), None)
        elif index in self._unannounced:
            self._unannounced[index] = whole  # No arguments at all is also how a call looks when it is cut early.
        while self._unannounced:
            first = next(iter(self._unannounced))
            if (is_whole := self._unannounced[first]) is None:
                break
            del self._unannounced[first]
            check_block(self._blocks[first])  # The call may start to run before the message is checked.
            self._on_call(self._blocks[first], is_whole)

    def _parse_input(self, block: Json, text: str) -> bool:
        try:
            arguments = _decode_object(text)
            if len(text) > _SHALLOW_BYTES:
                check_depth(arguments)
        except (msgspec.DecodeError, ValueError, RecursionError):
            self.malformed[_text(block["id"])] = text
            return False
        block["input"] = arguments
        return True


def _as_events(message: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(message.get("content") or ()):
        yield {"type": "content_block_start", "index": index, "content_block": block}
    yield {"type": "message_stop"}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, got {type(value).__name__}")
    return value


_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
