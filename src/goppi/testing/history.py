"""The API's rules for `messages`, including the signatures of thinking.

Paths in errors count messages and blocks as they were sent.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from goppi.claude.models import Model
from goppi.core.values import Json, as_blocks
from goppi.testing.rules import THINKING, Refused, Unforeseen, container_id, path_of, require
from goppi.testing.usage import Position, chain

_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_SOURCES = ("image", "document", "search_result", "container_upload")
_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_LONGEST_NAME = 200
_MOST_MESSAGES = 100_000
_INVALID_SIGNATURE = "Invalid `signature` in `thinking` block"
_BOUND_ELSEWHERE = (
    "The block is bound to a different conversation. Remove the block, or set "
    '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)

type Place = tuple[int, int]  # The index of a message, and of a block in it.
type Source = tuple[str, Json]  # The path and the block of an image, a document, a search result or an upload.


@dataclass(slots=True)
class _Turn:
    """Consecutive messages of one role, which the API merges."""

    role: str
    first: int  # The index of its first message.
    blocks: list[tuple[Place, Json]] = field(default_factory=list)


def check_history(body: Json, model: Model) -> list[Source]:
    """Raise `Refused` at the first rule that the messages break. Returns the sources, for the rules in `media`."""
    require(body["messages"], "messages: at least one message is required")
    require(len(body["messages"]) <= _MOST_MESSAGES, f"messages: List should have at most {_MOST_MESSAGES} items")
    turns = _merged(body["messages"])
    check = _HistoryCheck(body)
    for number, turn in enumerate(turns):
        _check_texts(turn)
        if turn.role == "assistant":
            check.reply(turn)
        elif turn.role == "user":
            check.user(turn, number)
        else:
            check.system(turn)
            _check_system_place(turns, number, model)
    check.check_citations()
    check.check_end(turns[-1], model)
    return check.sources


def declined(content: list[Json]) -> set[int]:
    """The indexes of a reply's blocks that may not be sent back, because they precede its last `fallback` block."""
    last = max((index for index, block in enumerate(content) if block["type"] == "fallback"), default=0)
    paired = {block.get("tool_use_id") for block in content[:last]}
    return {
        index
        for index, block in enumerate(content[:last])
        if block["type"] in (*THINKING, "tool_use") or (block["type"] in _SERVER_CALLS and block["id"] not in paired)
    }


def _path(place: Place) -> str:
    return f"messages.{place[0]}.content.{place[1]}"


def _merged(messages: list[Json]) -> list[_Turn]:
    turns: list[_Turn] = []
    for number, message in enumerate(messages):
        role = message["role"]
        content = message.get("content")
        if role not in ("user", "assistant", "system"):
            raise Refused(f"messages.{number}.role: Input should be 'user', 'assistant' or 'system'")
        if not (content or (role == "system" and message.get("output_config"))):
            raise Refused(f"messages.{number}: all messages must have non-empty content")
        if role != "system" and (extra := message.keys() & {"clear_at", "output_config"}):
            raise Refused(f"messages.{number}.{min(extra)}: Extra inputs are not permitted")
        if not content:  # A system message that only changes the effort may stand anywhere.
            continue
        if not turns or turns[-1].role != role:
            turns.append(_Turn(role, number))
        turns[-1].blocks += [((number, index), block) for index, block in enumerate(as_blocks(content))]
    return turns


def _check_texts(turn: _Turn) -> None:
    if texts := [block["text"] for _, block in turn.blocks if block["type"] == "text"]:
        require(all(texts), "messages: text content blocks must be non-empty")
        require(not all(map(str.isspace, texts)), "messages: text content blocks must contain non-whitespace text")


def _check_system_place(turns: list[_Turn], number: int, model: Model) -> None:
    at = f"messages.{turns[number].first}"
    precedes_user = number + 1 < len(turns) and turns[number + 1].role == "user"
    require(model.system_role, f"{at}: role 'system' is not supported on this model")
    require(number > 0 and turns[number - 1].role == "user", f"{at}: role 'system' must follow a 'user' message")
    require(not precedes_user, f"{at}: role 'system' must precede an 'assistant' message or end the array")


def _is_from_code(call: Json) -> bool:
    return bool(call.get("caller")) and call["caller"]["type"] != "direct"


class _HistoryCheck:
    """Goes through the turns in order, and remembers which calls are open and what can be cited."""

    def __init__(self, body: Json) -> None:
        self._body = body
        self._tools: dict[str | None, Json] = {tool.get("name"): tool for tool in body.get("tools", ())}
        self._open_calls: dict[str, Json] = {}  # The calls of the last reply, by id.
        self._last_reply = 0  # The index of the last reply's message.
        self._claude_ids: set[str] = set()
        self._running: dict[str, Json] = {}  # Calls in the background, which later messages may answer again.
        self._server_calls: set[str] = set()  # The ids of the server's calls that have no result yet.
        self._code_waits = False  # The last user turn has results of calls that a program on the server made.
        self._cited: list[tuple[Place, Json]] = []
        self._searched_urls: set[str] = set()
        self._fetched_documents = 0
        self.sources: list[Source] = []

    def reply(self, turn: _Turn) -> None:
        self._require_results()
        self._last_reply = turn.first
        self._code_waits = False
        if turn.blocks[-1][1]["type"] in THINKING:
            raise Refused(f"messages.{turn.first}: The final block in an assistant message cannot be `thinking`.")
        for place, block in turn.blocks:
            kind = block["type"]
            if kind == "text":
                if block.get("citations"):
                    self._cited.append((place, block))
            elif kind in ("tool_use", "server_tool_use"):
                self._call(place, block)
            elif kind in ("document", "image", "tool_result"):
                raise Refused(f"{_path(place)}: '{kind}' blocks are not permitted within assistant turns.")
            elif kind == "fallback":
                self._check_fallback(place[0])
            elif "tool_use_id" in block:
                self._server_result(block)

    def _call(self, place: Place, call: Json) -> None:
        kind = call["type"]
        if call["id"] in self._open_calls or call["id"] in self._claude_ids:
            raise Refused(f"{_path(place)}: `tool_use` ids must be unique")
        # In recorded traffic, another maker's id recurs in a later reply. For Claude's own ids, users report a 400.
        if call["id"].startswith(("toolu_", "srvtoolu_")):
            self._claude_ids.add(call["id"])
        if not isinstance(call["input"], dict):
            raise Refused(f"{_path(place)}.{kind}.input: Input should be a valid dictionary")
        if kind == "server_tool_use":
            self._server_calls.add(call["id"])
            return
        if not _CALL_ID.fullmatch(call["id"]):
            raise Refused(f"{_path(place)}.tool_use.id: String should match pattern '^{_CALL_ID.pattern}$'")
        if not call["name"]:
            raise Refused(f"{_path(place)}.tool_use.name: String should have at least 1 character")
        if len(call["name"]) > _LONGEST_NAME:
            raise Refused(f"{_path(place)}.tool_use.name: String should have at most {_LONGEST_NAME} characters")
        if call.get("cache_control") and _is_from_code(call):
            raise Refused(f"{_path(place)}.cache_control: not allowed on a `tool_use` from code execution")
        self._open_calls[call["id"]] = call

    def _check_fallback(self, number: int) -> None:
        content = self._body["messages"][number]["content"]
        if indexes := declined(content):
            index = min(indexes)
            raise Refused(
                f"{_path((number, index))}: `{content[index]['type']}` blocks before the final `fallback` block "
                "must be left out"
            )

    def _server_result(self, block: Json) -> None:
        self._server_calls.discard(block["tool_use_id"])
        match block:
            case {"type": "tool_search_tool_result", "content": {"tool_references": references}}:
                for reference in references:
                    self._require_tool(reference["tool_name"])
            case {"type": "web_search_tool_result", "content": list(found)}:
                self._searched_urls.update(result.get("url", "") for result in found)
            case {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result"}}:
                self._fetched_documents += 1

    def user(self, turn: _Turn, number: int) -> None:
        self._code_waits = any(map(_is_from_code, self._open_calls.values()))
        with_result: set[str] = set()
        for merged_index, (place, block) in enumerate(turn.blocks):
            if block["type"] != "tool_result":
                self._require_results()  # Results must come first.
                self._user_block(place, block)
                continue
            call_id = block["tool_use_id"]
            if call_id in with_result:
                raise Refused(
                    f"{_path(place)}: each tool_use must have a single result. "
                    f"Found multiple `tool_result` blocks with id: {call_id}"
                )
            with_result.add(call_id)
            call = self._open_calls.pop(call_id, None) or self._running.pop(call_id, None)
            if call is None:
                # Recorded traffic shows that this error counts the messages after they were merged.
                raise Refused(
                    f"{_path((number, merged_index))}: unexpected `tool_use_id` found in `tool_result` blocks: "
                    f"{call_id}. Each `tool_result` block must have a corresponding `tool_use` block in the "
                    "previous message."
                )
            self._result(place, block, call)
        self._require_results()

    def _user_block(self, place: Place, block: Json) -> None:
        kind = block["type"]
        if self._code_waits:
            raise Refused(f"{_path(place)}: only `tool_result` blocks may answer calls from code execution")
        if self._server_calls:
            raise Refused(f"{_path(place)}: only `tool_result` blocks may follow an unresolved server tool call")
        if kind == "text" and block.get("citations"):
            raise Refused(f"{_path(place)}.text.citations: Extra inputs are not permitted")
        if kind in _SOURCES:
            self.sources += _sources_in(_path(place), block)

    def _result(self, place: Place, result: Json, call: Json) -> None:
        content = result.get("content")
        if "status" in result:
            self._background_result(place, result, call)
        if result.get("cache_control") and _is_from_code(call):
            raise Refused(f"{_path(place)}.cache_control: not allowed on the result of a call from code execution")
        failed = result.get("is_error") or result.get("status") == "failed"
        if failed and not content:
            raise Refused(f"{_path(place)}.tool_result: content cannot be empty if `is_error` is true")
        if not content or isinstance(content, str):
            return
        at = f"{_path(place)}.tool_result"
        kinds = {block["type"] for block in content}
        if kinds != {"text"}:
            require(not failed, f"{at}: all content must be type `text` if `is_error` is true")
            require(not _is_from_code(call), f"{at}: the result of a call from code execution must be text")
        for kind in ("tool_reference", "search_result"):
            if kind in kinds and len(kinds) > 1:
                raise Refused(f"{at}: if any blocks in a tool result are of type `{kind}`, all must be of that type")
        for index, block in enumerate(content):
            if block["type"] == "text":
                require(block["text"], "messages: text content blocks must be non-empty")
            elif block["type"] == "tool_reference":
                self._require_tool(block["tool_name"])
            elif block["type"] in _SOURCES:
                self.sources += _sources_in(f"{at}.content.{index}", block)

    def _background_result(self, place: Place, result: Json, call: Json) -> None:
        at = f"{_path(place)}.tool_result"
        require("is_error" not in result, f"{at}: `status` and `is_error` cannot be sent together")
        if result["status"] == "running":
            can_wait = any(tool.get("type") == "wait_20261101" for tool in self._tools.values())
            require(can_wait, f"{at}.status: 'running' requires the `wait_20261101` tool")
            require(not _is_from_code(call), f"{at}.status: a call from code execution cannot be 'running'")
            self._running[call["id"]] = call

    def system(self, turn: _Turn) -> None:
        self._require_results()
        for place, block in turn.blocks:
            is_cleared = self._body["messages"][place[0]].get("clear_at") == "next_user_message"
            if is_cleared and block.get("cache_control"):
                raise Refused(f"{_path(place)}.cache_control: not allowed in a message with `clear_at`")
            match block:
                case {"tool": {"type": "tool_reference", "name": name}}:
                    self._require_tool(name)
                case {"tool": {"type": "tool_definition", "definition": definition}}:
                    self._tools[definition.get("name")] = definition

    def _require_tool(self, name: str) -> None:
        require(name in self._tools, f"Tool reference '{name}' not found in available tools")

    def _require_results(self) -> None:
        if self._open_calls:
            raise Refused(
                f"messages.{self._last_reply}: `tool_use` ids were found without `tool_result` blocks immediately "
                f"after: {', '.join(self._open_calls)}. Each `tool_use` block must have a corresponding "
                "`tool_result` block in the next message."
            )

    def check_citations(self) -> None:
        kinds = [block["type"] for _, block in self.sources]
        documents = kinds.count("document") + self._fetched_documents
        search_results = kinds.count("search_result")
        for place, block in self._cited:
            for index, citation in enumerate(block["citations"]):
                at = f"{_path(place)}.citations.{index}"
                missing = f"{at}: Could not find search result for citation index"
                match citation:
                    case {"type": "web_search_result_location", "url": url}:
                        require(url in self._searched_urls, missing)
                    case {"search_result_index": cited}:
                        require(cited < search_results, missing)
                    case {"document_index": cited}:
                        require(cited < documents, f"{at}: Could not find document for citation index {cited}")

    def check_end(self, turn: _Turn, model: Model) -> None:
        body = self._body
        if self._code_waits and not container_id(body):
            raise Refused(
                "container_id is required when there are pending tool uses generated by code execution with tools."
            )
        if turn.role != "assistant":
            return
        resumes = (body.get("resumption") or {}).get("token")
        if not resumes:
            self._require_results()
        last = turn.blocks[-1][1]
        if last["type"] == "text" and last["text"][-1].isspace():
            raise Refused("messages: final assistant content cannot end with trailing whitespace")
        paused = any(block["type"] in (*_SERVER_CALLS, "compaction") for _, block in turn.blocks)
        require(
            paused or resumes or "compaction" in body or model.thinking == "budget",
            "This model does not support assistant message prefill. The conversation must end with a user message.",
        )


def _sources_in(at: str, block: Json) -> Iterator[Source]:
    """The block itself and, if it is a document that is made of blocks, the images in it."""
    yield at, block
    match block:
        case {"type": "document", "source": {"type": "content", "content": list(parts)}}:
            for index, part in enumerate(parts):
                if part["type"] == "image":
                    yield f"{at}.document.source.content.content.{index}", part


class Signer:
    """Checks the signatures in a request, and signs the thinking of its reply.

    A signature binds a block to its text and to an account. On newer models it also binds the block to all that came
    before it. The oldest or the newest thinking may be removed, but none from the middle.
    """

    def __init__(self, body: Json, positions: Iterable[Position], *, binds: bool, account: str | None) -> None:
        self._body = body
        self._binds = binds
        self._account = f"@{chain(b'', account.encode()).hex()}" if account else ""
        self._prefix = b""
        self._last_thinking = ""
        self._setup = b""  # The prefix of the tools and the system prompt alone.
        self.dropped: list[Json] = []  # The reply reports these in `input_transformations`.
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
        """Turns that directly follow a summary keep their thinking, if the setup has not changed."""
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
            raise Refused(f"{path_of(self._body, block)}: {_INVALID_SIGNATURE}")
        if at_sign + account != self._account:
            self._mismatch(block, "organization_binding_mismatch", Unforeseen, _INVALID_SIGNATURE)
        elif self._binds and (prefix != self._prefix.hex() or self._last_thinking not in ("", previous)):
            self._mismatch(block, "prefix_binding_mismatch", Refused, f"{_INVALID_SIGNATURE}. {_BOUND_ELSEWHERE}")
        else:
            self._last_thinking = own

    def _mismatch(self, block: Json, reason: str, refusal: type[Refused], message: str) -> None:
        path = path_of(self._body, block)
        binding = self._body.get("thinking", {}).get("block_binding", {})
        if binding.get("prefix_mismatch_behavior") != "drop_block":
            raise refusal(f"{path}: {message}")
        self.dropped.append({"type": "thinking_dropped", "path": path, "reason": reason})
