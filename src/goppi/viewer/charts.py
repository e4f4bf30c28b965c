"""The geometry of the charts.

Positions across are in percent and heights are in pixels, so a chart fits any width without stretching its text.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from goppi.core.run import Turn
from goppi.reports.cost import Part, Report, date_of
from goppi.reports.trace import Interval, Trace, TurnFinding
from goppi.text.display import dollars

HEIGHT = 170
_TOKEN_SERIES = ("cache read", "cache write", "input", "output")
_MAX_BARS = 200
_MIN_TURN_SLOTS = 12  # This keeps the bars of a short run from being very wide.
_MAX_LABELS = 15
_MAX_SERIES = 5
_MAX_LANES = 9
_SLOTS_IN_A_LANE = 400


class Column(Struct, frozen=True, kw_only=True):
    """The data of one bar."""

    key: int  # The turn or the day.
    label: str
    title: str
    values: Sequence[float]  # One value for each series.
    flag: str = ""


class Piece(NamedTuple):
    series: int
    top: float
    height: float


class Bar(Struct, frozen=True, kw_only=True):
    column: Column
    x: float
    top: float
    pieces: list[Piece]
    is_labelled: bool


class Chart(Struct, frozen=True, kw_only=True):
    series: Sequence[str]
    bars: list[Bar]
    slot: float  # The width that each bar has, with the gaps beside it.
    ticks: list[tuple[float, str]]  # The position and the label of each horizontal line.
    turns_a_bar: int = 1


class Lane(NamedTuple):
    """One row of the timeline."""

    name: str
    seconds: float
    intervals: list[Interval]


def token_chart(turns: Sequence[Turn], findings: Sequence[TurnFinding]) -> Chart:
    """In a long run, a bar stands for several turns. It shows the most notable one, so that no spike is lost."""
    flags = {finding.turn: finding.kind for finding in reversed(findings) if finding.kind in ("blow-up", "cache miss")}
    turns_a_bar = math.ceil(len(turns) / _MAX_BARS) or 1
    columns = []
    for start in range(0, len(turns), turns_a_bar):
        turn = max(turns[start : start + turns_a_bar], key=lambda turn: (turn.number in flags, turn.cost))
        values = turn.usage.cache_read, turn.usage.cache_write, turn.usage.input, turn.usage.output
        counts = ", ".join(f"{value:,} {name}" for name, value in zip(_TOKEN_SERIES, values, strict=True))
        title = f"Turn {turn.number}: {counts}, {dollars(turn.cost)}"
        flag = flags.get(turn.number, "")
        columns.append(Column(key=turn.number, label=str(start + 1), title=title, values=values, flag=flag))
    chart = _stacked(_TOKEN_SERIES, columns, _abbreviated, min_slots=_MIN_TURN_SLOTS)
    return structs.replace(chart, turns_a_bar=turns_a_bar)


def spend_chart(report: Report, days: range) -> Chart:
    """Each day's dollars, by agent."""
    series = [name for name, _ in largest(report.by_agent, _MAX_SERIES)]
    indexes = {name: index for index, name in enumerate(series)}
    sums = {day: [0.0] * len(series) for day in days}
    for spend in report.spends:
        if spend.day in sums:
            sums[spend.day][indexes.get(spend.agent, -1)] += spend.cost  # The last series is for all other agents.
    columns = [
        Column(key=day, label=date_of(day)[5:], title=f"{date_of(day)}: {dollars(sum(values))}", values=values)
        for day, values in sums.items()
    ]
    return _stacked(series, columns, "${:,g}".format, min_slots=1)


def _stacked(
    series: Sequence[str], columns: Sequence[Column], tick_label: Callable[[float], str], *, min_slots: int
) -> Chart:
    highest = max((sum(column.values) for column in columns), default=0) or 1
    step = _round_up(highest / 4)
    steps = math.ceil(highest / step)
    scale = HEIGHT / (step * steps)
    slot = 100 / max(len(columns), min_slots)
    label_every = _round_up(max(1, len(columns) / _MAX_LABELS))
    bars = []
    for index, column in enumerate(columns):
        pieces = []
        top = float(HEIGHT)
        for number, value in enumerate(column.values):
            if value > 0:
                height = max(1, value * scale)
                top -= height
                pieces.append(Piece(number, round(top, 1), round(height, 1)))
        x = round(index * slot, 3)
        bars.append(Bar(column=column, x=x, top=round(top, 1), pieces=pieces, is_labelled=index % label_every == 0))
    ticks = [(HEIGHT - n * step * scale, tick_label(n * step)) for n in range(steps + 1)]
    return Chart(series=series, bars=bars, slot=round(slot, 3), ticks=ticks)


def lanes(trace: Trace) -> list[Lane]:
    """The model's lane is first. The others follow by the time that they took, and the smallest share one lane."""
    by_name: defaultdict[tuple[str, str], list[Interval]] = defaultdict(list)
    for interval in trace.intervals:
        by_name[interval.kind, interval.name].append(interval)
    found = [_lane(name, intervals) for (_, name), intervals in by_name.items()]
    found.sort(key=lambda lane: (lane.intervals[0].kind != "model", -lane.seconds))
    if len(found) > _MAX_LANES:
        rest = found[_MAX_LANES - 1 :]
        found[_MAX_LANES - 1 :] = [_lane(f"{len(rest)} others", [each for lane in rest for each in lane.intervals])]
    return [lane._replace(intervals=_visible(lane.intervals, trace.state.seconds)) for lane in found]


def _lane(name: str, intervals: list[Interval]) -> Lane:
    return Lane(name, sum(interval.seconds for interval in intervals), intervals)


def _visible(intervals: list[Interval], total_seconds: float) -> list[Interval]:
    """If intervals start too close together to be told apart, only the longest is drawn."""
    scale = _SLOTS_IN_A_LANE / (total_seconds or 1)
    by_slot = {int(each.start * scale): each for each in sorted(intervals, key=lambda each: each.seconds)}
    return list(by_slot.values())


def largest(parts: Sequence[Part], count: int) -> list[tuple[str, float]]:
    """At most `count` names with their costs. If there are more parts, the last item is the sum of the rest."""
    ranked = [(part.name, part.cost) for part in parts]
    if len(ranked) > count:
        rest = ranked[count - 1 :]
        ranked[count - 1 :] = [(f"({len(rest):,} others)", sum(cost for _, cost in rest))]
    return ranked


def _round_up(value: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)


def _abbreviated(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:g}M"
    return f"{count / 1e3:g}k" if count >= 1e3 else f"{count:g}"
