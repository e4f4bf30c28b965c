"""Where the money went: for one run with its children, or for a whole store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from msgspec import Struct, structs

from goppi.claude.models import CURRENT_MODELS, is_claude, plain_id
from goppi.claude.prices import tariff
from goppi.core.entries import Usage
from goppi.core.errors import NotFound, SetupError
from goppi.core.state import State
from goppi.core.values import DAY, Json
from goppi.store.base import RunRow, Spend, Store, listed_prompt
from goppi.store.charges import BROKEN, charges

LISTED_RUNS = 10
OTHER_RUNS = "(other runs)"
_ROUNDING = 1e-6  # As a share of the total; the store keeps whole billionths of a dollar.


class Part(Struct, frozen=True):
    name: str
    usage: Usage
    cost: float
    saved: float


class RunPart(Struct, frozen=True):
    name: str  # The run's id.
    cost: float
    agent: str = ""
    prompt: str = ""


class Comparison(Struct, frozen=True):
    """The same tokens at another model's rates. The two differ if those depend on prompt sizes that are not known."""

    model: str
    least: float
    most: float


@dataclass(frozen=True)
class Report:
    """Each `by_` list adds up to `cost`. Days come in order, and the rest dearest first."""

    spends: list[Spend]
    by_run: list[RunPart]
    estimated: bool
    requests: list[Usage] | None = None  # Each by itself, where they were read from the journals.

    @cached_property
    def usage(self) -> Usage:
        return sum((spend.usage for spend in self.spends), Usage())

    @property
    def cost(self) -> float:
        return sum(spend.cost for spend in self.spends)

    @property
    def saved(self) -> float:
        """By caching, net of what writes and renewals cost."""
        return sum(spend.saved for spend in self.spends)

    @property
    def cache_hit_rate(self) -> float:
        return hit_rate(self.usage)

    @property
    def by_day(self) -> list[Part]:
        return sorted(self._by(lambda spend: date_of(spend.day)), key=lambda part: part.name)

    @property
    def by_agent(self) -> list[Part]:
        return self._by(lambda spend: spend.agent)

    @property
    def by_model(self) -> list[Part]:
        return self._by(lambda spend: spend.model)

    @property
    def by_tool(self) -> list[Part]:
        return self._by(lambda spend: spend.item)

    def compare(self, models: Sequence[str] = ()) -> list[Comparison]:
        """By default with the current models, but for one that did all the work."""
        used = {plain_id(spend.model) for spend in self.spends}
        return [self._on(model) for model in models or [model for model in CURRENT_MODELS if used != {model}]]

    def to_dict(self, models: Sequence[str] = ()) -> Json:
        def plain(parts: list[Part]) -> list[Json]:
            return [structs.asdict(part) | {"usage": structs.asdict(part.usage)} for part in parts]

        return {
            "cost": self.cost,
            "cost_is_estimate": self.estimated,
            "usage": structs.asdict(self.usage),
            "cache_hit_rate": self.cache_hit_rate,
            "saved": self.saved,
            "by_run": list(map(structs.asdict, self.by_run)),
            "by_day": plain(self.by_day),
            "by_agent": plain(self.by_agent),
            "by_model": plain(self.by_model),
            "by_tool": plain(self.by_tool),
            "on": list(map(structs.asdict, self.compare(models))),
        }

    def _by(self, name: Callable[[Spend], str]) -> list[Part]:
        groups = defaultdict(list)
        for spend in self.spends:
            groups[name(spend)].append(spend)
        return sorted((summed(*group) for group in groups.items()), key=lambda part: (-part.cost, part.name))

    def _on(self, model: str) -> Comparison:
        prices = tariff(model)
        if prices.estimated:
            raise SetupError(f"No price is known for {model!r:.80}; give a model such as {', '.join(CURRENT_MODELS)}.")
        if self.requests is None:
            costs = [rates.cost(self.usage) for _, rates in prices.tiers]
        else:
            costs = [sum(prices.rates(usage.prompt).cost(usage) for usage in self.requests)]
        return Comparison(model, min(costs), max(costs))


def of_run(
    store: Store, run_id: str, *, since: float | None = None, agent: str | None = None, runs: int = LISTED_RUNS
) -> Report:
    """From the journals of the run and of all below it. `by_run` has what each spent itself."""
    spends: list[Spend] = []
    parts, requests, estimated, first_day = [], [], False, (since or 0) // DAY
    for state in _tree(store, run_id, set()):
        started = state.started
        if agent not in (None, started.agent):
            continue
        own = [
            Spend(day=c.day, agent=started.agent, model=c.model, item=c.item, usage=c.usage, cost=c.cost, saved=c.saved)
            for c in charges(state)
        ]
        if own := [spend for spend in own if spend.day >= first_day]:
            spends += own
            estimated |= state.estimated
            prompt = listed_prompt(state)
            parts.append(RunPart(started.run_id, sum(spend.cost for spend in own), started.agent, prompt))
        for kind in (state.turns, state.compactions, state.renewals, state.failed_requests):
            requests += [request.usage for request in kind if request.at // DAY >= first_day]
    return Report(spends, _dearest(parts, spends, runs), estimated, requests)


def of_store(store: Store, *, since: float | None = None, agent: str | None = None, runs: int = LISTED_RUNS) -> Report:
    """From the store's daily sums, so `since` stands for its whole UTC day. `by_run` has each with its children."""
    since = since and since // DAY * DAY
    spends = store.spending(since=since, agent=agent)

    def within(run: RunRow) -> float:
        if agent is None and run.started_at >= (since or 0):
            return run.cost
        return of_run(store, run.id, since=since, agent=agent).cost

    parts = [RunPart(run.id, within(run), run.agent, run.prompt) for run in store.costliest(runs, since, agent)]
    models = {spend.model for spend in spends}
    estimated = any(spend.item == BROKEN for spend in spends) or any(
        not is_claude(model) or tariff(model).estimated for model in models
    )
    return Report(spends, _dearest(parts, spends, runs), estimated)


def summed(name: str, parts: Sequence[Spend | Part]) -> Part:
    usage = sum((part.usage for part in parts), Usage())
    return Part(name, usage, sum(part.cost for part in parts), sum(part.saved for part in parts))


def hit_rate(usage: Usage) -> float:
    """The share of prompt tokens that were read from the cache."""
    return usage.cache_read / (usage.prompt or 1)


def date_of(day: float) -> str:
    return datetime.fromtimestamp(day * DAY, UTC).date().isoformat()


def _dearest(parts: Iterable[RunPart], spends: list[Spend], most: int) -> list[RunPart]:
    listed = sorted((part for part in parts if part.cost), key=lambda part: -part.cost)[:most]
    total = sum(spend.cost for spend in spends)
    rest = total - sum(part.cost for part in listed)
    return [*listed, RunPart(OTHER_RUNS, rest)] if rest > total * _ROUNDING else listed


def _tree(store: Store, run_id: str, seen: set[str]) -> Iterator[State]:
    seen.add(run_id)
    yield (state := store.load(run_id).state())
    for child in state.children.tallies:
        if child not in seen:
            with suppress(NotFound):  # It was announced, and the process ended before it began.
                yield from _tree(store, child, seen)
