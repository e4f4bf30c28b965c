"""When the older part of a conversation is replaced by a summary, and where the cut falls."""

from collections.abc import Iterable

from msgspec import Struct

from goppi.core.replies import SERVER_CALLS
from goppi.core.state import State
from goppi.core.values import Json, encode

_MOST_FAILURES = 3
_MOST_HALVINGS = 6


class Room(Struct, frozen=True):
    """The sizes, in tokens, within which a run's requests must stay."""

    max_tokens: int
    max_output: int
    setup: int  # An estimate of the tools and the system prompt.
    largest_deferred_tool: int
    triggers: tuple[int, ...]  # Prompt sizes at which to compact.


class Compact(Struct, frozen=True):
    messages: int
    failures: int  # Requests for this summary that gave none.


def triggers(window: int, max_tokens: int, dearer_past: Iterable[int], chosen: int | None) -> tuple[int, ...]:
    full = max(window // 2, min(int(window * 0.85), window - max_tokens))
    return (full, chosen) if chosen else (full, *(int(tier * 0.95) for tier in dearer_past if 0 < tier < full))


def is_due(state: State, room: Room) -> bool:
    """Only where it would help: a summary cannot shrink the tools, the task or the newest results."""
    conversation = state.conversation
    if conversation.size is None or conversation.first_size is None:
        return False
    likely = conversation.likely_size(room.largest_deferred_tool)
    if likely <= min(room.triggers):
        return False
    floor = conversation.floor(room.setup)
    return any(floor < at < likely and conversation.size - floor >= at // 4 for at in room.triggers)


def plan(state: State) -> Compact | None:
    """All but the last reply and what follows it; or less, if that was too long to summarise."""
    failures, halvings = state.failed_summaries["no_summary"], state.failed_summaries["too_long"]
    if failures >= _MOST_FAILURES or halvings > _MOST_HALVINGS or state.resumption_token:
        return None
    conversation = state.conversation
    messages = conversation.history.messages()
    pointless = conversation.summarised or int(conversation.task_position == 0)
    cuts = [cut for cut in cut_points(messages) if cut > pointless]
    lengths = [len(encode(message)) for message in messages]
    for _ in range(halvings if cuts else 0):
        half, total, fitting = sum(lengths[: cuts[-1]]) / 2, 0, 0
        while (total := total + lengths[fitting]) <= half:
            fitting += 1
        if len(cuts) == 1:
            return None
        cuts = [cut for cut in cuts if cut <= fitting] or cuts[:1]
    return Compact(cuts[-1], failures) if cuts else None


def cut_points(messages: list[Json]) -> list[int]:
    """Just before a reply, where no call is parted from its result."""
    cuts: list[int] = []
    unresolved: set[str] = set()
    for position, message in enumerate(messages):
        if position and message["role"] == "assistant" and messages[position - 1]["role"] == "user" and not unresolved:
            cuts.append(position)
        for block in message["content"]:
            if block["type"] in SERVER_CALLS:
                unresolved.add(block["id"])
            unresolved.discard(block.get("tool_use_id", ""))
    return cuts
