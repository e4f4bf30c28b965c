"""When a summary replaces the older part of a conversation, and how many messages it replaces."""

from collections.abc import Iterable
from itertools import accumulate

from msgspec import Struct

from goppi.core.replies import SERVER_CALLS
from goppi.core.state import State
from goppi.core.values import Json, encode

_MOST_FAILURES = 3
_MOST_HALVINGS = 6


class ContextSizes(Struct, frozen=True, kw_only=True):
    """The sizes that a run's setup and model fix, in tokens."""

    max_tokens: int
    max_output: int
    setup: int  # An estimate of the tools and the system prompt.
    largest_deferred_tool: int
    triggers: tuple[int, ...]  # The prompt sizes at which to compact.


class Compact(Struct, frozen=True, kw_only=True):
    """Ask for a summary of the first `messages` messages."""

    messages: int
    failures: int  # How many requests for this summary have given none.


def triggers(window: int, max_tokens: int, price_tiers: Iterable[int], chosen: int | None) -> tuple[int, ...]:
    """Compact before the window is full. Also compact at the user's size, or else before the price per token rises."""
    full = max(window // 2, min(int(window * 0.85), window - max_tokens))
    if chosen:
        return full, chosen
    return full, *(int(tier * 0.95) for tier in price_tiers if 0 < tier < full)


def is_due(state: State, context: ContextSizes) -> bool:
    """A compaction is due only if it would help. It cannot shrink the tools, the task or the newest results."""
    conversation = state.conversation
    if conversation.size is None or conversation.first_size is None:
        return False
    likely = conversation.likely_size(context.largest_deferred_tool)
    if likely <= min(context.triggers):
        return False
    floor = conversation.floor(context.setup)
    return any(floor < at < likely and conversation.size - floor >= at // 4 for at in context.triggers)


def plan(state: State) -> Compact | None:
    """Summarise all that comes before the last reply. Each time that this is too long, summarise half as much."""
    failures = state.failed_summaries["no_summary"]
    halvings = state.failed_summaries["too_long"]
    if failures >= _MOST_FAILURES or halvings > _MOST_HALVINGS or state.resumption_token:
        return None
    conversation = state.conversation
    messages = conversation.history.messages()
    # Nothing is gained by summarising only an earlier summary, or only the task.
    fixed_messages = conversation.summarised or int(conversation.task_position == 0)
    cuts = [cut for cut in cut_points(messages) if cut > fixed_messages]
    if not cuts:
        return None
    lengths = [len(encode(message)) for message in messages]
    for _ in range(halvings):
        if len(cuts) == 1:
            return None
        half = sum(lengths[: cuts[-1]]) / 2
        fitting = sum(total <= half for total in accumulate(lengths))
        cuts = [cut for cut in cuts if cut <= fitting] or cuts[:1]
    return Compact(messages=cuts[-1], failures=failures)


def cut_points(messages: list[Json]) -> list[int]:
    """The positions just before a reply at which no call would be separated from its result."""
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
