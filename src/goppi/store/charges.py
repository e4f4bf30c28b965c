"""Where one run's money went. What enters the conversation is charged in every request that carries it.

The API reports how large each prompt was and how much of it was read from the cache. So the growth from one turn to
the next is what the last reply and its results weigh, and the cached part is the oldest. Sizes are estimated only to
share that growth between the results of one turn, and to tell the task from the system prompt.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import Struct

from goppi.core import sizes
from goppi.core.entries import Compacted, Usage
from goppi.core.replies import SERVER_CALLS
from goppi.core.run import Turn
from goppi.core.state import State
from goppi.core.values import DAY, Content

SETUP = "(system and tools)"
EARLIER = "(earlier runs)"  # The conversation that a run continues, with the system prompt and tools before it.
PROMPT = "(prompt)"
REPLIES = "(replies)"
COMPACTION = "(compaction)"
RENEWALS = "(cache renewals)"
BROKEN = "(broken attempts)"
_WEB_SEARCH = "web_search"
_RESULT_FRAME, _OTHER_BLOCK = 10, 1_500  # Typical tokens.


class Charge(Struct, frozen=True):
    day: int  # UTC days since the epoch.
    model: str
    item: str  # A tool's name, or one of the names in brackets above.
    usage: Usage
    cost: float
    saved: float  # By caching, net of what writes and renewals cost.


def charges(state: State) -> list[Charge]:
    """One for each day, model and item. They add up to the run's own usage and cost, without its children's."""
    model = state.turns[0].model if state.turns else state.started.model
    found = [Charge(int(e.at // DAY), model, COMPACTION, e.usage, e.cost, e.split.saved) for e in state.compactions]
    found += [Charge(int(e.at // DAY), model, RENEWALS, e.usage, e.cost, -e.cost) for e in state.renewals]
    found += [Charge(int(e.at // DAY), model, BROKEN, e.usage, e.cost, 0) for e in state.broken if e.usage != Usage()]
    prompt = _Prompt(state)
    for (day, model), group in groupby(state.turns, lambda turn: (turn.at // DAY, turn.model)):
        turns = list(group)
        found += _priced(int(day), model, turns, prompt.carry(turns))
    return merged(found)


def merged(parts: Iterable[Charge]) -> list[Charge]:
    found: dict[tuple[int, str, str], Charge] = {}
    for part in parts:
        old = found.get(key := (part.day, part.model, part.item))
        found[key] = Charge(*key, old.usage + part.usage, old.cost + part.cost, old.saved + part.saved) if old else part
    return list(found.values())


class _Prompt:
    """What the prompt is made of as it grows.

    A count of tokens is a complex number: the real part was sent, and the imaginary part of those was read from the
    cache. `_each` is the count so far for one token that has been there all along, so a turn touches only what is new.
    """

    def __init__(self, state: State) -> None:
        started = state.started
        self._task = _weigh(started.prompt) + sizes.estimate(started.context or "")
        self._head_item = EARLIER if started.base else SETUP
        self._compactions = state.compactions[::-1]
        self._last: Turn | None = None
        self._size = self._head = 0
        self._served = ""  # The server tool that the last reply used.
        self._held: defaultdict[str, float] = defaultdict(float)  # Tokens behind the head.
        self._counts: defaultdict[str, complex] = defaultdict(complex)  # Each is short of `_held * _each`.
        self._each = 0j

    def carry(self, turns: list[Turn]) -> dict[str, complex]:
        """By item, the tokens that these turns sent."""
        held, counts, head_count = self._held, self._counts, 0j
        for turn in turns:
            usage = turn.usage
            read = usage.cache_read
            size = usage.input + read + usage.cache_write
            added = self._additions(turn, size)
            head, old = self._head, self._size
            head_count += complex(head, min(read, head))
            if old > head:
                self._each += complex(1, min(1, max(0, read - head) / (old - head)))
            if size > old:
                each = complex(1, max(0, read - old) / (size - old)) - self._each
                for item, tokens in added:
                    held[item] += tokens
                    counts[item] += tokens * each
            self._size, self._last = size, turn
        self._settle()
        counts[self._head_item] += head_count
        self._counts = defaultdict(complex)
        return counts

    def _additions(self, turn: Turn, size: int) -> list[tuple[str, float]]:
        """What this prompt has that the last had not. Leaves `_size` at what is left of that one."""
        last, compactions, served = self._last, self._compactions, ""
        for block in turn.content:
            if block["type"] in SERVER_CALLS:
                served = block.get("name") or block["type"]
        was_served, self._served = self._served, served
        compacted = None
        while compactions and compactions[-1].at <= turn.at:
            compacted = compactions.pop()
        if last is None:
            # A server tool's passes over the prompt are all in the usage, and only the cache shows the size of one.
            head = (served and turn.usage.cache_read) or size - self._task
            self._size = self._head = max(0, head)
            task = min(self._task, size - self._head)
            return [(PROMPT, task), (served or PROMPT, size - self._head - task)]
        calls, reply = last.calls, last.usage.output
        growth = size - self._size
        if growth > 0 and not (compacted or served or was_served):
            if not calls:
                return [(REPLIES, growth)]
            reply = min(reply, growth - min(growth, _RESULT_FRAME))
            if len(calls) == 1:
                return [(REPLIES, reply), (calls[0].name, growth - reply)]
            return [(REPLIES, reply), *_scaled(_results(last), growth - reply)]
        return self._reshaped(size, last, compacted, served or was_served)

    def _reshaped(self, size: int, last: Turn, compacted: Compacted | None, served: str) -> list[tuple[str, float]]:
        """Where growth says nothing, since something was dropped or the server added its own: go by estimates."""
        self._settle()
        held, added, reply = self._held, _results(last), {REPLIES: float(last.usage.output)}
        self._head = min(self._head, size)
        if compacted:
            held.clear()
            summary = sizes.estimate(compacted.summary.get("text") or compacted.summary.get("content") or "")
            added += [(PROMPT, self._task), (COMPACTION, summary + 1)]
            if self._head_item == EARLIER:  # All but the system prompt and tools is gone, and their size is unknown.
                self._head = min(self._head, max(0, int(size - _total(added) - reply[REPLIES])))
        room = size - self._head
        excess = sum(held.values()) + _total(added) + reply[REPLIES] - room
        if excess < 0 and served:
            added.append((served, -excess))
        # The first to go are a server tool's extra passes, a reply that was not kept, and thinking.
        for pool, item in ((held, served), (reply, REPLIES), (held, REPLIES)):
            if excess > 0 and item in pool:
                pool[item] -= (dropped := min(excess, pool[item]))
                excess -= dropped
        added += reply.items()
        left = max(0, min(sum(held.values()), room - _total(added)))
        held.update(_scaled(list(held.items()), left))
        self._size = self._head + round(left)
        return _scaled(added, size - self._size)

    def _settle(self) -> None:
        for item, tokens in self._held.items():
            self._counts[item] += tokens * self._each
        self._each = 0j


def _priced(day: int, model: str, turns: list[Turn], counts: dict[str, complex]) -> Iterator[Charge]:
    """Share out what these turns used and cost. The replies take the output, and what rounding leaves."""
    plain = output = read = written = for_an_hour = searches = 0
    cost = read_cost = output_cost = search_cost = saved = 0.0
    for turn in turns:
        usage, split = turn.usage, turn.split
        plain += usage.input
        output += usage.output
        read += usage.cache_read
        written += usage.cache_write
        for_an_hour += usage.cache_write_1h
        searches += usage.web_searches
        cost += turn.cost
        read_cost += split.cache_read
        output_cost += split.output
        search_cost += split.web_searches
        saved += split.saved
    prompt_cost, fresh = cost - output_cost - search_cost, plain + written
    uncached_rate = (prompt_cost + saved) / (read + fresh or 1)
    read_rate, fresh_rate = read_cost / (read or 1), (prompt_cost - read_cost) / (fresh or 1)
    counts.pop(REPLIES, None)
    for item, count in counts.items():
        if count.real < 0.5:
            continue
        # Shares of what is left, so that rounding never hands out more than there is.
        its_read = min(read, round(count.imag))
        its_fresh = min(plain + written, max(0, round(count.real - count.imag)))
        its_written = round(its_fresh * written / (plain + written or 1))
        its_hour = round(its_written * for_an_hour / (written or 1))
        its_cost = its_read * read_rate + its_fresh * fresh_rate
        its_saving = (its_read + its_fresh) * uncached_rate - its_cost
        yield Charge(
            day,
            model,
            item,
            Usage(
                input=its_fresh - its_written,
                output=0,
                cache_read=its_read,
                cache_write=its_written,
                cache_write_1h=its_hour,
            ),
            its_cost,
            its_saving,
        )
        plain, read, written = plain - its_fresh + its_written, read - its_read, written - its_written
        for_an_hour, cost, saved = for_an_hour - its_hour, cost - its_cost, saved - its_saving
    if searches:
        yield Charge(day, model, _WEB_SEARCH, Usage(web_searches=searches), search_cost, 0)
    yield Charge(
        day,
        model,
        REPLIES,
        Usage(input=plain, output=output, cache_read=read, cache_write=written, cache_write_1h=for_an_hour),
        cost - search_cost,
        saved,
    )


def _results(turn: Turn) -> list[tuple[str, float]]:
    return [(call.name, _RESULT_FRAME + _weigh(call.result or "")) for call in turn.calls]


def _weigh(content: Content) -> int:
    if isinstance(content, str):
        return sizes.estimate(content)
    return sum(sizes.estimate(block["text"]) if block["type"] == "text" else _OTHER_BLOCK for block in content)


def _scaled(weights: list[tuple[str, float]], total: float) -> list[tuple[str, float]]:
    scale = total / (_total(weights) or 1)
    return [(item, weight * scale) for item, weight in weights]


def _total(weights: list[tuple[str, float]]) -> float:
    return sum(weight for _, weight in weights)
