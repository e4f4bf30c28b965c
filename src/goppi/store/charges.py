"""Where one run's money went. Whatever enters the conversation is charged for every request that includes it.

The API reports the size of each prompt, and how much of it was read from the cache. So the growth of the prompt from
one turn to the next is the size of the last reply and its results, and the cached tokens are the oldest ones. Estimates
are needed to divide that growth among the results of one turn, and to tell the task from the system prompt.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from goppi.core import sizes
from goppi.core.entries import Compacted, Renewed, RequestFailed, Usage
from goppi.core.replies import SERVER_CALLS
from goppi.core.run import Turn
from goppi.core.state import State
from goppi.core.values import DAY, Content

SETUP = "(system and tools)"
EARLIER = "(earlier runs)"  # The conversation that a run continues, including the system prompt and tools.
PROMPT = "(prompt)"
REPLIES = "(replies)"
COMPACTION = "(compaction)"
RENEWALS = "(cache renewals)"
BROKEN = "(broken attempts)"
_WEB_SEARCH = "web_search"

_RESULT_FRAME_TOKENS = 10  # A result typically has this many tokens besides its content.
_OTHER_BLOCK_TOKENS = 1_500  # An image or a document typically has this many.

type _Sizes = list[tuple[str, float]]  # Each pair is an item and its number of tokens.


class Charge(Struct, frozen=True, kw_only=True):
    day: int  # UTC days since the epoch.
    model: str
    item: str  # A tool's name, or one of the names in brackets above.
    usage: Usage
    cost: float
    saved: float  # What caching saved, after the cost of cache writes and renewals.


class _Tokens(Struct):
    """The tokens of one item, summed over some requests."""

    sent: float = 0
    cached: float = 0  # The part of `sent` that was read from the cache.


def charges(state: State) -> list[Charge]:
    """One charge for each day, model and item. They add up to the run's own usage and cost, without its children's."""
    first_model = state.turns[0].model if state.turns else state.started.model

    def whole(entry: Compacted | Renewed | RequestFailed, item: str, saved: float) -> Charge:
        day = int(entry.at // DAY)
        return Charge(day=day, model=first_model, item=item, usage=entry.usage, cost=entry.cost, saved=saved)

    found = [whole(entry, COMPACTION, entry.split.saved) for entry in state.compactions]
    found += [whole(entry, RENEWALS, -entry.cost) for entry in state.renewals]
    found += [whole(entry, BROKEN, 0) for entry in state.failed_requests if entry.usage != Usage()]
    prompt = _Prompt(state)
    for (day, model), group in groupby(state.turns, lambda turn: (turn.at // DAY, turn.model)):
        turns = list(group)
        found += _divide_cost(int(day), model, turns, prompt.tokens_sent(turns))
    return _merged(found)


def _merged(parts: Iterable[Charge]) -> list[Charge]:
    found: dict[tuple[int, str, str], Charge] = {}
    for part in parts:
        key = part.day, part.model, part.item
        if old := found.get(key):
            found[key] = replace(
                old, usage=old.usage + part.usage, cost=old.cost + part.cost, saved=old.saved + part.saved
            )
        else:
            found[key] = part
    return list(found.values())


class _Prompt:
    """Follows what the prompt consists of, turn by turn.

    The prompt has a head, which was there before the run's task, and a body, which has all that the run added.
    """

    def __init__(self, state: State) -> None:
        started = state.started
        self._task_size = _estimate(started.prompt) + sizes.estimate(started.context or "")
        self._head_item = EARLIER if started.base else SETUP
        self._later_compactions = state.compactions[::-1]  # The next one is at the end.
        self._last_turn: Turn | None = None
        self._last_server_tool = ""
        self._size = 0  # The tokens of the head and the body together.
        self._head = 0
        self._body: defaultdict[str, float] = defaultdict(float)  # The tokens of each item.

    def tokens_sent(self, turns: list[Turn]) -> dict[str, _Tokens]:
        """The tokens that these turns sent for each item. The turns must follow those of the previous call."""
        totals: defaultdict[str, _Tokens] = defaultdict(_Tokens)
        head = _Tokens()
        for turn in turns:
            cached = turn.usage.cache_read
            size = turn.usage.prompt
            added = self._additions(turn, size)
            old_size = self._size
            # The cached tokens cover the head first, then the old body, and then the additions.
            head.sent += self._head
            head.cached += min(cached, self._head)
            if old_size > self._head:
                cached_share = min(1, max(0, cached - self._head) / (old_size - self._head))
                for item, tokens in self._body.items():
                    total = totals[item]
                    total.sent += tokens
                    total.cached += tokens * cached_share
            if size > old_size:
                cached_share = max(0, cached - old_size) / (size - old_size)
                for item, tokens in added:
                    self._body[item] += tokens
                    total = totals[item]
                    total.sent += tokens
                    total.cached += tokens * cached_share
            self._size = size
            self._last_turn = turn
        return totals | {self._head_item: head}

    def _additions(self, turn: Turn, size: int) -> _Sizes:
        """What this turn's prompt has that the last one did not have.

        Afterwards `_size` is the size of the part that remains from the last prompt.
        """
        server_tool = _server_tool(turn)
        recent_server_tool = server_tool or self._last_server_tool
        self._last_server_tool = server_tool
        compacted = None
        while self._later_compactions and self._later_compactions[-1].at <= turn.at:
            compacted = self._later_compactions.pop()
        last = self._last_turn
        if last is None:
            return self._first_additions(turn, size, server_tool)
        growth = size - self._size
        if growth <= 0 or compacted or recent_server_tool:
            return self._estimated_additions(size, last, compacted, recent_server_tool)
        if not last.calls:
            return [(REPLIES, growth)]
        reply = min(last.usage.output, max(0, growth - _RESULT_FRAME_TOKENS))
        return [(REPLIES, reply), *_scaled(_result_sizes(last), growth - reply)]

    def _first_additions(self, turn: Turn, size: int, server_tool: str) -> _Sizes:
        # With a server tool, the usage counts several passes over the prompt. Only the cache shows the size of one.
        if server_tool and turn.usage.cache_read:
            self._head = turn.usage.cache_read
        else:
            self._head = max(0, size - self._task_size)
        self._size = self._head
        task = min(self._task_size, size - self._head)
        return [(PROMPT, task), (server_tool or PROMPT, size - self._head - task)]

    def _estimated_additions(self, size: int, last: Turn, compacted: Compacted | None, server_tool: str) -> _Sizes:
        """Use estimates where the growth is misleading, because something was dropped or the server added tokens."""
        body = self._body
        added = _result_sizes(last)
        reply = {REPLIES: float(last.usage.output)}
        self._head = min(self._head, size)
        if compacted:
            body.clear()
            summary = sizes.estimate(compacted.summary.get("text") or compacted.summary.get("content") or "")
            added += [(PROMPT, self._task_size), (COMPACTION, summary + 1)]
            if self._head_item == EARLIER:
                # Only the system prompt and tools remain of the head, and their size is unknown.
                self._head = min(self._head, max(0, int(size - _total(added) - reply[REPLIES])))
        room = size - self._head
        excess = sum(body.values()) + _total(added) + reply[REPLIES] - room
        if excess < 0 and server_tool:
            added.append((server_tool, -excess))
        # If the estimates exceed the prompt, assume that these were dropped, in this order: a server tool's extra
        # passes, a reply that was not kept, and the thinking in earlier replies.
        for part, item in ((body, server_tool), (reply, REPLIES), (body, REPLIES)):
            if excess > 0 and item in part:
                dropped = min(excess, part[item])
                part[item] -= dropped
                excess -= dropped
        added += reply.items()
        remaining = max(0, min(sum(body.values()), room - _total(added)))
        body.update(_scaled(list(body.items()), remaining))
        self._size = self._head + round(remaining)
        return _scaled(added, size - self._size)


def _divide_cost(day: int, model: str, turns: list[Turn], tokens_of: dict[str, _Tokens]) -> Iterator[Charge]:
    """Divide the usage and cost of these turns among the items. `REPLIES` gets the output and all that is left over."""
    left = sum((turn.usage for turn in turns), Usage())
    cost = sum(turn.cost for turn in turns)
    saved = sum(turn.split.saved for turn in turns)
    cached_cost = sum(turn.split.cache_read for turn in turns)
    search_cost = sum(turn.split.web_searches for turn in turns)
    prompt_cost = cost - sum(turn.split.output for turn in turns) - search_cost

    # These are dollars for one token. A fresh token is one that was not read from the cache.
    cached_rate = cached_cost / (left.cache_read or 1)
    fresh_rate = (prompt_cost - cached_cost) / (left.input + left.cache_write or 1)
    rate_without_caching = (prompt_cost + saved) / (left.prompt or 1)

    for item, tokens in tokens_of.items():
        if item == REPLIES or tokens.sent < 0.5:
            continue
        usage = _share(left, tokens)
        item_cost = usage.cache_read * cached_rate + (usage.input + usage.cache_write) * fresh_rate
        item_saved = usage.prompt * rate_without_caching - item_cost
        yield Charge(day=day, model=model, item=item, usage=usage, cost=item_cost, saved=item_saved)
        left -= usage
        cost -= item_cost
        saved -= item_saved
    if left.web_searches:
        searches = Usage(web_searches=left.web_searches)
        yield Charge(day=day, model=model, item=_WEB_SEARCH, usage=searches, cost=search_cost, saved=0)
        left -= searches
    yield Charge(day=day, model=model, item=REPLIES, usage=left, cost=cost - search_cost, saved=saved)


def _share(left: Usage, tokens: _Tokens) -> Usage:
    """An item's share of the usage. It comes from what is left, so rounding never gives out more than there is."""
    fresh_left = left.input + left.cache_write
    fresh = min(fresh_left, max(0, round(tokens.sent - tokens.cached)))
    written = round(fresh * left.cache_write / (fresh_left or 1))
    return Usage(
        input=fresh - written,
        cache_read=min(left.cache_read, round(tokens.cached)),
        cache_write=written,
        cache_write_1h=round(written * left.cache_write_1h / (left.cache_write or 1)),
    )


def _server_tool(turn: Turn) -> str:
    """The name of the last server tool that the turn used, or an empty string."""
    name = ""
    for block in turn.content:
        if block["type"] in SERVER_CALLS:
            name = block.get("name") or block["type"]
    return name


def _result_sizes(turn: Turn) -> _Sizes:
    return [(call.name, _RESULT_FRAME_TOKENS + _estimate(call.result or "")) for call in turn.calls]


def _estimate(content: Content) -> int:
    if isinstance(content, str):
        return sizes.estimate(content)
    return sum(sizes.estimate(block["text"]) if block["type"] == "text" else _OTHER_BLOCK_TOKENS for block in content)


def _scaled(items: _Sizes, total: float) -> _Sizes:
    """The same items in the same proportions, adding up to `total`."""
    scale = total / (_total(items) or 1)
    return [(item, tokens * scale) for item, tokens in items]


def _total(items: _Sizes) -> float:
    return sum(tokens for _, tokens in items)
