"""The turns of a run that deserve a look first."""

from itertools import pairwise
from statistics import median_low
from typing import Literal, NamedTuple

from goppi.core.run import Turn
from goppi.reports.trace import Trace
from goppi.text.display import counted, dollars

_LEAST_BLOW_UP = 2_000  # Tokens.
_TIMES_THE_USUAL = 5
_MOST_OF_A_KIND = 3


class Finding(NamedTuple):
    kind: Literal["blow-up", "costliest", "cache miss", "failed call", "broken attempt", "repair", "compaction"]
    turn: int
    text: str


def findings(trace: Trace) -> list[Finding]:
    turns = trace.run.turns
    if not turns:
        return []
    misses = [Finding("cache miss", turn.number, turn.cache_miss) for turn in turns if turn.cache_miss]
    failures = [
        Finding("failed call", turn.number, f"{call.name}: {call.outcome}")
        for turn in turns
        for call in turn.calls
        if call.outcome in ("error", "invalid", "unknown", "held")
    ]
    found = [*_blow_ups(turns), *_costliest(turns), *_first(misses), *_first(failures)]
    for kind in ("broken attempt", "repair", "compaction"):
        incidents = [incident for incident in trace.incidents if incident.kind == kind]
        found += _first([Finding(kind, min(each.after_turn + 1, len(turns)), each.text) for each in incidents])
    return found


def _blow_ups(turns: list[Turn]) -> list[Finding]:
    """Where the prompt doubled, or grew by far more than it usually does."""
    steps = [(after.usage.prompt - before.usage.prompt, before, after) for before, after in pairwise(turns)]
    usual = median_low([growth for growth, *_ in steps] or [0])
    found = []
    for growth, before, after in sorted(steps, key=lambda step: -step[0])[:_MOST_OF_A_KIND]:
        if growth >= max(_LEAST_BLOW_UP, min(before.usage.prompt, usual * _TIMES_THE_USUAL)):
            cause = "the reply"
            if before.calls and before.usage.output < growth / 2:
                cause = f"the result of {max(before.calls, key=lambda call: len(str(call.result))).name}"
            sizes = f"{before.usage.prompt:,} to {after.usage.prompt:,} tokens"
            text = f"the prompt grew from {sizes}, after {cause} in turn {before.number}"
            found.append(Finding("blow-up", after.number, text))
    return found


def _costliest(turns: list[Turn]) -> list[Finding]:
    dearest, total = max(turns, key=lambda turn: turn.cost), sum(turn.cost for turn in turns)
    if len(turns) < 2 or not total:
        return []
    text = f"{dollars(dearest.cost)}, {dearest.cost / total:.0%} of what the {counted(len(turns), 'turn')} cost"
    return [Finding("costliest", dearest.number, text)]


def _first(found: list[Finding]) -> list[Finding]:
    """An early fault tends to cause the later ones."""
    kept = found[:_MOST_OF_A_KIND]
    if more := len(found) - len(kept):
        kept[-1] = kept[-1]._replace(text=f"{kept[-1].text} (and {more:,} more later)")
    return kept
