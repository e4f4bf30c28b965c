"""A draft of a request's messages, and the edits that replace parts of it and keep the conversation valid."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from goppi.core import model_texts, repairs
from goppi.core.entries import Edit, Extra, Repaired
from goppi.core.replies import LONGEST_TOOL_NAME, SERVER_CALLS, THINKING
from goppi.core.values import ONLY_AMONG_THEIR_KIND, Json, describe, text_block, uncited

MEDIA = ("image", "document")
_LEGAL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_NOTE = re.compile(r"\[The [\w ]+ has been removed: ")


class Part(NamedTuple):
    """A block of a message, or a block inside a result."""

    path: tuple[int, ...]
    block: Json

    @property
    def kind(self) -> str:
        return str(self.block["type"])


@dataclass(frozen=True, kw_only=True)
class Draft:
    """The messages of a request, as they are or would be sent."""

    messages: list[Json]
    accepted: int  # The API has accepted this many of the first messages before.
    prompt: frozenset[tuple[int, ...]]  # The paths of the blocks of the run's own prompt. They are never removed.

    @cached_property
    def blocks(self) -> list[Part]:
        return [
            Part((number, index), block)
            for number, message in enumerate(self.messages)
            for index, block in enumerate(message["content"])
        ]

    @cached_property
    def parts(self) -> list[Part]:
        """Every block except thinking. A result that is made of blocks is replaced by those blocks."""
        return [part for block in self.blocks if block.kind not in THINKING for part in inside(block) or [block]]

    @cached_property
    def removable(self) -> list[Part]:
        return [part for part in self.parts if part.path not in self.prompt]

    def is_new(self, part: Part) -> bool:
        """Whether the API has yet to accept a request with this part."""
        return part.path[0] >= self.accepted

    def has_thinking(self, start: int = 0) -> bool:
        return any(block.kind in THINKING and block.path[0] >= start for block in self.blocks)

    def without_thinking(self, why: str) -> Repaired:
        return Repaired(at=0, why=why, thinking_from=0)

    def without_extras(self, extras: list[Extra], why: str) -> Repaired:
        editor = Editor(self)
        if "container" in extras:
            editor.drop_container(why)
        repair = editor.repair(why) or Repaired(at=0, why=why)
        # Thinking is bound to the prefix, so it must go if the prefix changes.
        drops_thinking = not repairs.IN_PREFIX.isdisjoint(extras) and self.has_thinking()
        return replace(repair, without=extras, thinking_from=0 if drops_thinking else repair.thinking_from)

    def without_parts(self, parts: Iterable[Part], why: str) -> Repaired | None:
        editor = Editor(self)
        for part in parts:
            editor.remove(part, why)
        return editor.repair(why)


def inside(part: Part) -> list[Part]:
    """The blocks inside a result. Any other part has none."""
    if part.kind != "tool_result" or not isinstance(content := part.block.get("content"), list):
        return []
    return [Part((*part.path, index), block) for index, block in enumerate(content)]


class Editor:
    """Collects the edits of one repair."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._edits: dict[tuple[int, ...], Json] = {}
        self._first_lost_source: tuple[int, ...] | None = None

    def put(self, path: tuple[int, ...], block: Json) -> None:
        self._edits[path] = block

    def edits(self) -> list[Edit]:
        return [Edit(path=path, block=block) for path, block in sorted(self._edits.items())]

    def repair(self, why: str) -> Repaired | None:
        if self._first_lost_source:  # Citations name sources by their order, so all later ones would be wrong.
            self.drop_citations(after=self._first_lost_source)
        if not (edits := self.edits()):
            return None
        start = edits[0].path[0]
        return Repaired(at=0, why=why, edits=edits, thinking_from=start if self._draft.has_thinking(start) else None)

    def remove(self, part: Part, why: str) -> None:
        """Replace the part with a note. A call and its result both stay, so the model still knows what it has done."""
        block = self._edits.get(part.path, part.block)
        if _is_note(block):  # The note quotes the API's reason, which may itself be what is refused.
            why = "the API refused it"
        if part.kind == "tool_use":
            self.put(part.path, _plain_call(block) | {"input": model_texts.REMOVED_ARGUMENTS})
        elif part.kind == "tool_result":
            kept = {name: block[name] for name in ("type", "tool_use_id", "is_error") if name in block}
            self.put(part.path, kept | {"content": model_texts.REMOVED_RESULT.format(why=why)})
        elif part.kind in SERVER_CALLS or "tool_use_id" in block:
            self._remove_server_call(block.get("tool_use_id") or block["id"], why)
        else:
            if len(part.path) == 3 and part.kind in ONLY_AMONG_THEIR_KIND:
                self._as_text(self._result_around(part))
            self.put(part.path, _note(part.kind.replace("_", " "), why))
        if part.kind not in ("text", "image", "tool_use"):
            self._lose_source(part.path)

    def drop_citations(self, after: tuple[int, ...] = ()) -> None:
        for part in self._draft.blocks:
            if part.kind == "text" and part.path > after and part.block.get("citations"):
                self._edits.setdefault(part.path, uncited(part.block))

    def summary_as_text(self) -> None:
        """Turn the server's summary into plain text, which needs no signature."""
        first = self._draft.blocks[0]
        if first.kind == "compaction":
            self.put(first.path, text_block(model_texts.SUMMARY_OPENING + (first.block.get("content") or "")))

    def drop_container(self, why: str) -> None:
        """Tell the model that its files are gone. Remove any server call that still waits for a result."""
        blocks = self._draft.blocks
        answered = {part.block.get("tool_use_id") for part in blocks}
        for part in blocks:
            if part.kind in SERVER_CALLS and part.block["id"] not in answered:
                self.remove(part, why)
        self.put(self._end(), text_block(model_texts.NEW_CONTAINER))

    def fix_results(self) -> None:
        """Turn search results and tool references into text if a result mixes them with other blocks."""
        for block in self._draft.blocks:
            kinds = {part.kind for part in inside(block)}
            if len(kinds) > 1 and not kinds.isdisjoint(ONLY_AMONG_THEIR_KIND):
                self._as_text(block)

    def fix_calls(self) -> None:
        """Replace the ids and names that the Claude API refuses. Another maker's model may have written them."""
        seen: set[str] = set()
        new_ids: dict[str, str] = {}
        server_calls = {part.block["id"] for part in self._draft.blocks if part.kind in SERVER_CALLS}
        for path, block in self._draft.blocks:
            if block["type"] == "tool_result" and block["tool_use_id"] in new_ids:
                self.put(path, block | {"tool_use_id": new_ids.pop(block["tool_use_id"])})
            if block["type"] != "tool_use":
                continue
            fixed = block
            if not 0 < len(block["name"]) <= LONGEST_TOOL_NAME or _caller(block) not in (None, *server_calls):
                fixed = _plain_call(block)
            if block["id"] in seen or not _LEGAL_ID.fullmatch(block["id"]):
                new_ids[block["id"]] = f"toolu_{path[0]}_{path[1]}"
                fixed = fixed | {"id": new_ids[block["id"]]}
            seen.add(block["id"])
            if fixed is not block:
                self.put(path, fixed)

    def _remove_server_call(self, call_id: str, why: str) -> None:
        for path, block in self._draft.blocks:
            if block["type"] == "tool_use":
                if _caller(block) == call_id:
                    self.put(path, _plain_call(self._edits.get(path, block)))
            elif block["type"] != "tool_result" and call_id in (block.get("id"), block.get("tool_use_id")):
                self.put(path, _note(block["type"].replace("_", " "), why))
        if self._draft.messages[-1]["role"] == "assistant":  # Without its server call, a paused reply cannot go on.
            self.put(self._end(), text_block(model_texts.GO_ON))

    def _end(self) -> tuple[int, int]:
        """Where a note can be added: at the end of the last user message, or in a new one after a paused reply."""
        messages = self._draft.messages
        if messages[-1]["role"] == "user":
            return len(messages) - 1, len(messages[-1]["content"])
        return len(messages), 0

    def _result_around(self, part: Part) -> Part:
        number, index, _ = part.path
        return Part((number, index), self._draft.messages[number]["content"][index])

    def _as_text(self, result: Part) -> None:
        for part in inside(result):
            if part.kind in ONLY_AMONG_THEIR_KIND:
                self._edits.setdefault(part.path, text_block(_text_of(part.block)))
                self._lose_source(part.path)

    def _lose_source(self, path: tuple[int, ...]) -> None:
        self._first_lost_source = min(path, self._first_lost_source or path)


def _text_of(block: Json) -> str:
    if block["type"] == "tool_reference":
        return model_texts.UNLOADED
    return f"{block['title']} ({block['source']})\n{describe(block['content'])}"


def _caller(call: Json) -> str | None:
    """The server call whose code made this call, if one did."""
    return (call.get("caller") or {}).get("tool_id")


def _plain_call(call: Json) -> Json:
    name = call["name"][:LONGEST_TOOL_NAME] or "unnamed"
    return {"type": "tool_use", "id": call["id"], "name": name, "input": call["input"]}


def _note(what: str, why: str) -> Json:
    return text_block(model_texts.REMOVED.format(what=what, why=why))


def _is_note(block: Json) -> bool:
    text = block.get("text") or block.get("content")
    return isinstance(text, str) and bool(_NOTE.match(text))
