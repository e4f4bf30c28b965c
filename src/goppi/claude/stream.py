"""Reading a response: from its bytes, split anywhere, to one whole and checked message, or a `Failure`."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from goppi.claude.errors import Failure, api_failure, shorten
from goppi.core.replies import SERVER_CALLS
from goppi.core.values import Json, decode, encode

MAX_RESPONSE_BYTES = 256 * 2**20
_MAX_DEPTH = 100  # JSON that is nested much deeper would overflow the stack of whatever reads it later.
_SHALLOW_BYTES = 2 * _MAX_DEPTH  # Each level takes two brackets, so JSON of this length cannot be too deep.
_CALLS = ("tool_use", *SERVER_CALLS)

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def _ignore(*_: object) -> None:
    pass


class Reader:
    """Reads one response. A transport calls `begin` and then `feed`, and `finish` gives the message.

    Blocks are kept by index, because some servers interleave them. `on_call` gets each `tool_use` block in order,
    once the block has stopped. Its second argument says whether the call's arguments are certainly whole.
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
        self.first_usage: Json = {}  # The usage that the stream began with.
        self.malformed: dict[str, str] = {}  # The arguments that are not a JSON object, by call id.
        self.complete = False
        self.received = 0  # In bytes.
        self.on_start: list[Callable[[], None]] = []  # Called when the reply begins, so the prompt is in the cache.
        self._on_text = on_text
        self._on_thinking = on_thinking
        self._on_call = on_call
        self._streaming = False
        self._buffer = bytearray()
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, dict[str, list[str]]] = {}  # The deltas of each open block, by field.
        # The calls that `on_call` has yet to get, and whether each is whole. That is None until its block stops.
        # A plain dict would be slow to give its first item after many removals.
        self._unannounced: OrderedDict[int, bool | None] = OrderedDict()

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        if not headers.get("request-id", "").isprintable():  # Bytes that are not UTF-8 could not be stored.
            headers = {name.lower(): value for name, value in headers.items() if name.lower() != "request-id"}
        self.status = status
        self.headers = headers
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
        chunk = chunk.replace(b"\r", b"")  # JSON has no raw CR, so every CR is part of a line ending.
        if self._buffer:
            searched = len(self._buffer) - 1  # No byte is searched twice, however long a frame grows.
            self._buffer += chunk
            if self._buffer.find(b"\n\n", searched) < 0:
                return
            chunk = bytes(self._buffer)
            self._buffer.clear()
        frames = chunk.split(b"\n\n")
        if unfinished := frames.pop():
            self._buffer += unfinished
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
            _check_depth(value, body)
        except msgspec.DecodeError, ValueError, RecursionError:
            value = {"message": shorten(body[:10_000].decode(errors="replace").strip(), 300) or "no details"}
        if self.status != 200 or isinstance(value, list) or value.get("type") == "error" or value.get("error"):
            raise api_failure(self.status, self.headers, value)
        if value.get("type") != "message":
            raise Failure("api_error", "the server's response is not a message; check the base URL", retryable=False)
        self._read(b"data:" + encode(event) for event in _as_events(value))  # The server ignored `stream`.

    def _read(self, frames: Iterable[bytes]) -> None:
        try:
            for frame in frames:
                try:
                    event = decode(frame.partition(b"data:")[2])
                except msgspec.DecodeError:  # The frame has comments, or its data spans several lines.
                    data = b"\n".join(line[5:] for line in frame.split(b"\n") if line.startswith(b"data:"))
                    if not data.strip():
                        continue
                    event = decode(data)
                if len(frame) > _SHALLOW_BYTES:
                    _check_depth(event, frame)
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
                if type(text := delta["text"]) is not str:
                    raise _not_text(text)
                self._pieces[index]["text"].append(text)
                if self._on_text:
                    self._on_text(text)
            case "input_json_delta":
                self._pieces[index]["input"].append(delta["partial_json"])
            case "thinking_delta":
                if type(text := delta["thinking"]) is not str:
                    raise _not_text(text)
                self._pieces[index]["thinking"].append(text)
                if self._on_thinking:
                    self._on_thinking(text)
            case "citations_delta":
                block = self._blocks[index]
                block["citations"] = block.get("citations") or []
                block["citations"].append(delta["citation"])
            case "signature_delta" | "compaction_delta":
                del delta["type"]
                self._blocks[index] |= delta
            case _:  # Treat an unknown delta like the known ones: append its text fields, and set the others.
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
                message["usage"] = message.get("usage") or {}
                _check_usage(message["usage"])
                self.message = message
                self.first_usage = message["usage"].copy()
                for started in self.on_start:
                    started()
            case "message_delta":
                usage = event.pop("usage", None) or {}
                _check_usage(usage)
                # The counts are totals so far, so they replace the earlier ones.
                self.message["usage"] |= {name: count for name, count in usage.items() if count is not None}
                del event["type"]
                for name, value in (event.pop("delta") | event).items():
                    if value is not None and name != "usage":
                        self.message[name] = value
            case "message_stop":
                for index in list(self._pieces):
                    self._stop(index, incomplete=False)
                self.message["content"] = [self._blocks[index] for index in sorted(self._blocks)]
                _check_message(self.message)
                self.complete = True
            case "error":
                raise api_failure(200, self.headers, event)

    def _start(self, index: int, block: Json) -> None:
        if not self.message or type(index) is not int:
            raise ValueError("a block has no index, or comes before message_start")
        self._blocks[index] = block
        self._pieces[index] = defaultdict(list)
        _make_id_text(block)
        if block["type"] == "tool_use":
            self._unannounced[index] = None
        elif block["type"] == "text" and block.get("text") and self._on_text:
            _check_block(block)
            self._on_text(block["text"])
        elif block["type"] == "fallback":  # Another model has taken over.
            self.message["model"] = block["to"]["model"]

    def _stop(self, index: int, *, incomplete: bool) -> None:
        block = self._blocks[index]
        fields = self._pieces.pop(index)
        is_whole = False  # A call that was cut off early looks the same as one with no arguments.
        if block["type"] in _CALLS and not isinstance(given := block.get("input"), dict):
            block["input"] = {}
            if given and not fields["input"]:  # The arguments came in one piece, but not as an object.
                fields["input"].append(given if isinstance(given, str) else encode(given).decode())
        for name, pieces in fields.items():
            text = "".join(pieces)
            if name != "input":
                block[name] = (block.get(name) or "") + text
            elif text.strip():
                is_whole = self._parse_input(block, text)
        if incomplete:
            del self._blocks[index]
            self._unannounced.pop(index, None)
            self.malformed.pop(block.get("id", ""), None)
        elif index in self._unannounced:
            self._unannounced[index] = is_whole
        self._announce_calls()

    def _announce_calls(self) -> None:
        while self._unannounced:
            first = next(iter(self._unannounced))
            if (is_whole := self._unannounced[first]) is None:
                break
            del self._unannounced[first]
            _check_block(self._blocks[first])  # The call may start to run before the message is checked.
            self._on_call(self._blocks[first], is_whole)

    def _parse_input(self, block: Json, text: str) -> bool:
        try:
            source = text.encode()
            arguments = _decode_object(source)
            _check_depth(arguments, source)
        except msgspec.DecodeError, ValueError, RecursionError:
            if type(block["id"]) is not str:
                raise _not_text(block["id"]) from None
            self.malformed[block["id"]] = text
            return False
        block["input"] = arguments
        return True


def _as_events(message: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(message.get("content") or ()):
        yield {"type": "content_block_start", "index": index, "content_block": block}
    yield {"type": "message_stop"}


# What the parts of a reply must look like before goppi bills or stores them.
#
# A run is lost if its journal cannot be read again, so every field that goppi reads from a reply is checked here.
# A wrong field is left out if the reply can do without it. Any other wrong part raises `ValueError`.

_Count = Annotated[int, Meta(ge=0, le=10**9)] | None
_Name = Annotated[str, Meta(max_length=2048)]  # A model's id on Bedrock can be this long.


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
    iterations: list[_Usage] | None = None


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
    **dict.fromkeys(_CALLS, _Call),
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


class _Message(Struct, gc=False):
    """A reply can do without any of these but `stop_reason`."""

    stop_reason: _Name | None = None
    id: str | None = None
    model: _Name | None = None
    stop_details: _StopDetails | None = None
    container: _Container | None = None
    diagnostics: _Diagnostics | None = None
    context_management: Json | None = None


def _check_usage(usage: Json) -> None:
    """Counts become money, so a count that is negative, huge or not a number must be stopped here."""
    msgspec.convert(usage, _Usage)


def _check_block(block: Json) -> None:
    kind = block["type"]
    if kind == "tool_result":
        raise ValueError("a reply has a tool_result block, which only a request may have")
    if kind in ("text", "thinking") and block.get(kind) is None:
        block[kind] = ""
    msgspec.convert(block, _BLOCKS.get(kind, _Block))


def _check_message(message: Json) -> None:
    """Check a message whose stream has ended, and remove its optional fields that are wrong."""
    call_ids = set()
    for block in message["content"]:
        _check_block(block)
        if block["type"] == "tool_use":
            if block["id"] in call_ids:
                raise ValueError("two tool calls share an id")
            call_ids.add(block["id"])
    _make_id_text(message)
    try:
        msgspec.convert(message, _Message)
    except msgspec.ValidationError:
        _remove_wrong_fields(message)


def _remove_wrong_fields(message: Json) -> None:
    for name in _Message.__struct_fields__:
        try:
            msgspec.convert({name: message.get(name)}, _Message)
        except msgspec.ValidationError:
            if name == "stop_reason":
                raise
            del message[name]


def _make_id_text(message_or_block: Json) -> None:
    """Some compatible servers give numbers as the ids of their messages and calls."""
    if isinstance(message_or_block.get("id"), int):
        message_or_block["id"] = str(message_or_block["id"])


def _check_depth(value: Any, source: bytes) -> None:
    """`source` is the JSON that `value` was decoded from. Counting its brackets is much quicker than a walk."""
    if source.count(b"{") + source.count(b"[") < _MAX_DEPTH:
        return
    level = [value]
    for _ in range(_MAX_DEPTH):
        containers = [item for item in level if type(item) is dict or type(item) is list]
        level = [inner for item in containers for inner in (item.values() if type(item) is dict else item)]
        if not level:
            return
    raise ValueError(f"its JSON is nested more than {_MAX_DEPTH} levels deep")


def _not_text(value: object) -> TypeError:
    return TypeError(f"expected text, got {type(value).__name__}")
