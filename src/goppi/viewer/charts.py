"""The geometry of the charts. Across is in percent and up in pixels, so they fit any width without stretching text."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from goppi.core.run import Turn
from goppi.reports.cost import Part, Report, date_of
from goppi.reports.trace import Span, Trace
from goppi.reports.trace_findings import Finding
from goppi.text.display import dollars

HEIGHT = 170
TOKEN_SERIES = ("cache read", "cache write", "input", "output")
_MOST_BARS = 200
_FEWEST_SLOTS = 12  # A short run's bars are no wider than those of a run this long.
_MOST_LABELS = 15
_MOST_SERIES = 5
_MOST_LANES = 9
_SLOTS_A_LANE = 400


class Column(NamedTuple):
    key: int  # The turn or the day.
    label: str
    title: str
    values: Sequence[float]
    flag: str = ""


class Bar(NamedTuple):
    column: Column
    x: float
    pieces: list[tuple[int, float, float]]  # The series, its top and its height.
    top: float
    is_labelled: bool


class Chart(NamedTuple):
    series: Sequence[str]
    bars: list[Bar]
    slot: float
    ticks: list[tuple[float, str]]
    turns_a_bar: int = 1


class Lane(NamedTuple):
    name: str
    seconds: float
    spans: list[Span]


def stacked(series: Sequence[str], columns: Sequence[Column], unit: Callable[[float], str], fewest_slots: int) -> Chart:
    highest = max((sum(column.values) for column in columns), default=0) or 1
    step = _round_up(highest / 4)
    steps = math.ceil(highest / step)
    scale, slot = HEIGHT / (step * steps), 100 / max(len(columns), fewest_slots)
    every = _round_up(max(1, len(columns) / _MOST_LABELS))
    bars = []
    for index, column in enumerate(columns):
        pieces, top = [], float(HEIGHT)
        for number, value in enumerate(column.values):
            if value > 0:
                top -= (height := max(1, value * scale))
                pieces.append((number, round(top, 1), round(height, 1)))
        bars.append(Bar(column, round(index * slot, 3), pieces, round(top, 1), index % every == 0))
    return Chart(series, bars, round(slot, 3), [(HEIGHT - n * step * scale, unit(n * step)) for n in range(steps + 1)])


def token_chart(turns: Sequence[Turn], found: Sequence[Finding]) -> Chart:
    """In a long run a bar stands for several turns, and shows the one that matters most: a spike is never lost."""
    flags = {finding.turn: finding.kind for finding in reversed(found) if finding.kind in ("blow-up", "cache miss")}
    size, columns = math.ceil(len(turns) / _MOST_BARS) or 1, []
    for start in range(0, len(turns), size):
        turn = max(turns[start : start + size], key=lambda turn: (turn.number in flags, turn.cost))
        values = turn.usage.cache_read, turn.usage.cache_write, turn.usage.input, turn.usage.output
        counts = ", ".join(f"{value:,} {name}" for name, value in zip(TOKEN_SERIES, values, strict=True))
        title = f"Turn {turn.number}: {counts}, {dollars(turn.cost)}"
        columns.append(Column(turn.number, str(start + 1), title, values, flags.get(turn.number, "")))
    return stacked(TOKEN_SERIES, columns, _thousands, _FEWEST_SLOTS)._replace(turns_a_bar=size)


def spend_chart(report: Report, days: range) -> Chart:
    """Each day's dollars, by agent."""
    series = [name for name, _ in largest(report.by_agent, _MOST_SERIES)]
    places, sums = {name: place for place, name in enumerate(series)}, {day: [0.0] * len(series) for day in days}
    for spend in report.spends:
        if spend.day in sums:
            sums[spend.day][places.get(spend.agent, -1)] += spend.cost
    columns = [Column(day, date_of(day)[5:], f"{date_of(day)}: {dollars(sum(sums[day]))}", sums[day]) for day in days]
    return stacked(series, columns, "${:,g}".format, fewest_slots=1)


def lanes(trace: Trace) -> list[Lane]:
    """The model first, and then each tool by the time that it took. Of spans too close to tell apart, the longest."""
    by_name: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
    for span in trace.spans:
        by_name[span.kind, span.name].append(span)
    groups = [(name, spans) for (_, name), spans in by_name.items()]
    groups.sort(key=lambda group: (group[1][0].kind != "model", -_seconds(group[1])))
    if rest := groups[_MOST_LANES:]:
        groups[_MOST_LANES - 1 :] = [
            (f"{len(rest) + 1} others", [s for _, ss in groups[_MOST_LANES - 1 :] for s in ss])
        ]
    scale, found = _SLOTS_A_LANE / (trace.state.seconds or 1), []
    for name, spans in groups:
        longest = {int(span.start * scale): span for span in sorted(spans, key=lambda span: span.seconds)}
        found.append(Lane(name, _seconds(spans), list(longest.values())))
    return found


def largest(parts: Sequence[Part], most: int) -> list[tuple[str, float]]:
    """Names and costs, with the last ones summed so that no more than `most` are left."""
    ranked = [(part.name, part.cost) for part in parts]
    if len(ranked) > most:
        rest = ranked[most - 1 :]
        ranked[most - 1 :] = [(f"({len(rest):,} others)", sum(value for _, value in rest))]
    return ranked


def _seconds(spans: list[Span]) -> float:
    return sum(span.seconds for span in spans)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)


def _thousands(count: float) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e3 else f"{count:g}"
