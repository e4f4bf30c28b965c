"""The cost report shows where the money went, for one run with its children or for a whole store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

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
# The store keeps whole billionths of a dollar, so a remainder below this share of the total is only rounding.
_ROUNDING = 1e-6


class Part(Struct, frozen=True, kw_only=True):
    """What one day, agent, model or tool has cost."""

    name: str
    usage: Usage
    cost: float
    saved: float


class RunPart(Struct, frozen=True, kw_only=True):
    name: str  # The run's id.
    cost: float
    agent: str = ""
    prompt: str = ""


class Comparison(Struct, frozen=True):
    """What the same tokens would cost on another model.

    `least` and `most` differ if the model's rates depend on the size of each prompt, and the sizes are not known.
    """

    model: str
    least: float
    most: float


@dataclass(frozen=True)
class Report:
    """Each `by_` list adds up to `cost`. Days are in their order, and the other lists have the costliest first."""

    spends: list[Spend]
    by_run: list[RunPart]
    estimated: bool
    requests: list[Usage] | None = None  # The usage of each request. The store's daily sums do not have it.

    @property
    def usage(self) -> Usage:
        return sum((spend.usage for spend in self.spends), Usage())

    @property
    def cost(self) -> float:
        return sum(spend.cost for spend in self.spends)

    @property
    def saved(self) -> float:
        """What caching has saved, after the cost of cache writes and renewals."""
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
        """The default is all the current models, except one that did all of the work."""
        used = {plain_id(spend.model) for spend in self.spends}
        models = models or [model for model in CURRENT_MODELS if used != {model}]
        return [self._priced_on(model) for model in models]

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

    def _by(self, key_of: Callable[[Spend], str]) -> list[Part]:
        groups = defaultdict(list)
        for spend in self.spends:
            groups[key_of(spend)].append(spend)
        parts = [summed(key, spends) for key, spends in groups.items()]
        return sorted(parts, key=lambda part: (-part.cost, part.name))

    def _priced_on(self, model: str) -> Comparison:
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
    """Read the journals of the run and of all runs below it. In `by_run`, a run's cost leaves out its children."""
    first_day = (since or 0) // DAY
    spends: list[Spend] = []
    parts = []
    requests = []
    estimated = False
    for state in _tree(store, run_id, set()):
        started = state.started
        if agent not in (None, started.agent):
            continue
        own = [
            Spend(day=c.day, agent=started.agent, model=c.model, item=c.item, usage=c.usage, cost=c.cost, saved=c.saved)
            for c in charges(state)
            if c.day >= first_day
        ]
        if own:
            spends += own
            estimated |= state.estimated
            cost = sum(spend.cost for spend in own)
            parts.append(RunPart(name=started.run_id, cost=cost, agent=started.agent, prompt=listed_prompt(state)))
        for kind in (state.turns, state.compactions, state.renewals, state.failed_requests):
            requests += [request.usage for request in kind if request.at // DAY >= first_day]
    return Report(spends=spends, by_run=_costliest(parts, spends, runs), estimated=estimated, requests=requests)


def of_store(store: Store, *, since: float | None = None, agent: str | None = None, runs: int = LISTED_RUNS) -> Report:
    """Read the store's daily sums, so `since` means the start of its UTC day. In `by_run`, children are included."""
    since = since and since // DAY * DAY
    spends = store.spending(since=since, agent=agent)

    def part_of(run: RunRow) -> RunPart:
        # The listed cost is for the whole run. Its journals are read only if a filter may leave some of that out.
        is_whole = agent is None and run.started_at >= (since or 0)
        cost = run.cost if is_whole else of_run(store, run.id, since=since, agent=agent).cost
        return RunPart(name=run.id, cost=cost, agent=run.agent, prompt=run.prompt)

    parts = map(part_of, store.costliest(runs, since, agent))
    models = {spend.model for spend in spends}
    has_unknown_price = any(not is_claude(model) or tariff(model).estimated for model in models)
    estimated = has_unknown_price or any(spend.item == BROKEN for spend in spends)
    return Report(spends=spends, by_run=_costliest(parts, spends, runs), estimated=estimated)


def summed(name: str, parts: Sequence[Spend | Part]) -> Part:
    return Part(
        name=name,
        usage=sum((part.usage for part in parts), Usage()),
        cost=sum(part.cost for part in parts),
        saved=sum(part.saved for part in parts),
    )


def hit_rate(usage: Usage) -> float:
    """The share of prompt tokens that were read from the cache."""
    return usage.cache_read / (usage.prompt or 1)


def date_of(day: float) -> str:
    return datetime.fromtimestamp(day * DAY, UTC).date().isoformat()


def _costliest(parts: Iterable[RunPart], spends: list[Spend], count: int) -> list[RunPart]:
    """The costliest runs, and one more part for all the others, so that the list adds up to the total."""
    listed = sorted((part for part in parts if part.cost), key=lambda part: -part.cost)[:count]
    total = sum(spend.cost for spend in spends)
    rest = total - sum(part.cost for part in listed)
    return [*listed, RunPart(name=OTHER_RUNS, cost=rest)] if rest > total * _ROUNDING else listed


def _tree(store: Store, run_id: str, seen: set[str]) -> Iterator[State]:
    """The run, and then each run below it, once."""
    seen.add(run_id)
    state = store.load(run_id).state()
    yield state
    for child in state.children.tallies:
        if child not in seen:
            with suppress(NotFound):  # The process ended after it recorded the child and before it started it.
                yield from _tree(store, child, seen)
