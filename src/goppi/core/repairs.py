"""How a journalled repair changes the messages. The package `claude` decides what to repair."""

from collections.abc import Iterable

from goppi.core import model_texts
from goppi.core.entries import Extra, Repaired
from goppi.core.replies import THINKING
from goppi.core.values import Json, text_block

# Leaving out one of these changes the tools or the system prompt, which makes earlier thinking invalid.
IN_PREFIX: frozenset[Extra] = frozenset({"strict", "format", "deferred_tools"})


def changes_history(repair: Repaired) -> bool:
    return bool(repair.edits) or repair.thinking_from is not None


def is_a_change(repair: Repaired) -> bool:
    return bool(repair.without) or changes_history(repair)


def first_changed(repair: Repaired) -> float:
    """The position of the first message that the repair changes, or infinity if it changes none."""
    starts = [edit.path[0] for edit in repair.edits] + ([] if repair.thinking_from is None else [repair.thinking_from])
    return min(starts, default=float("inf"))


def block_at(messages: list[Json], path: tuple[int, ...]) -> Json | None:
    holder: Json = {"content": messages}
    for index in path:
        content = holder.get("content")
        if not (isinstance(content, list) and index < len(content)):
            return None
        holder = content[index]
    return holder


def applied(messages: list[Json], repairs: Iterable[Repaired]) -> list[Json]:
    """No message is removed, so their positions stay the same. Neither `messages` nor the repairs are changed."""
    conversation: Json = {"content": messages}
    for repair in repairs:
        for edit in repair.edits:
            conversation = _with(conversation, edit.path, edit.block)
        if (start := repair.thinking_from) is not None:
            messages = conversation["content"]
            conversation = {"content": messages[:start] + [_without_thinking(message) for message in messages[start:]]}
    first, *rest = conversation["content"]
    if first["role"] == "assistant" and first["content"][0]["type"] != "compaction":
        first = first | {"role": "user"}  # Only the API's own summary may open a conversation as a reply.
    return [first, *rest]


def _with(holder: Json, path: tuple[int, ...], block: Json) -> Json:
    index, content = path[0], holder["content"]
    if path[1:] and index == len(content):
        return holder | {"content": [*content, {"role": "user", "content": [block]}]}
    new = _with(content[index], path[1:], block) if path[1:] else block
    return holder | {"content": [*content[:index], new, *content[index + 1 :]]}


def _without_thinking(message: Json) -> Json:
    blocks = [block for block in message["content"] if block["type"] not in THINKING]
    return message | {"content": blocks or [text_block(model_texts.ONLY_THINKING)]}
