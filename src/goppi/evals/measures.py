"""How much a trial took."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from goppi.claude.prices import Pricer, Rates
from goppi.core.entries import Usage
from goppi.core.replies import SERVER_CALLS
from goppi.core.run import Call, Run
from goppi.evals.report import Measure, Measures
from goppi.text.display import dollars

NOUNS: dict[Measure, str] = {"turns": "turns", "tool_calls": "tool calls", "tokens": "tokens", "cost": "cost"}
Tree = Mapping[str, Run[Any]]  # By id, runs and all that are below them.


def figure(measure: Measure, value: float) -> str:
    return dollars(value) if measure == "cost" else f"{value:,.0f}" if value >= 100 else f"{round(value, 1):g}"


def calls_in(run: Run[Any], tree: Tree) -> Iterator[Call]:
    """In order, with a subagent's calls after the call that started it, and with those that the API ran itself."""
    for turn in run.turns:
        served = (block for block in turn.content if block["type"] in SERVER_CALLS)
        yield from (Call(block["id"], block["name"], block["input"], outcome="ok") for block in served)
        for call in turn.calls:
            yield call
            if call.child and call.child in tree:
                yield from calls_in(tree[call.child], tree)


def calls_with_inner(run: Run[Any], tree: Tree, inner: Mapping[str, str | None]) -> list[Call]:
    """With the calls of the `inner` runs too: after the call that started each, or at the end if no call did."""
    left = dict(inner)

    def of_runs_started_by(call_id: str | None) -> Iterator[Call]:
        for run_id in [run_id for run_id, starter in left.items() if starter == call_id]:
            left.pop(run_id, None)
            yield from of_run(tree[run_id])

    def of_run(run: Run[Any]) -> Iterator[Call]:
        for call in calls_in(run, tree):
            yield call
            yield from of_runs_started_by(call.id)

    return [*of_run(run), *of_runs_started_by(None)]


def measure(runs: list[Run[Any]], tree: Tree, rates_of: Callable[[str], Rates | None]) -> Measures:
    """Without what the agent has no say in: attempts that broke, and how warm the clock left the cache."""
    aside = [entry for run in tree.values() for entries in (run.broken_attempts, run.renewals) for entry in entries]
    usage = sum((run.usage for run in runs), Usage()) - sum((entry.usage for entry in aside), Usage())
    cost = sum(run.cost for run in runs) - sum(entry.cost for entry in aside)
    return {
        "turns": sum(len(run.turns) for run in tree.values()),
        "tool_calls": sum(1 for run in runs for _ in calls_in(run, tree)),
        "tokens": usage.prompt + usage.output,
        "cost": max(0, cost + sum(_warmth(run, rates_of(run.agent)) for run in tree.values())),
    }


def _warmth(run: Run[Any], own: Rates | None) -> float:
    """What a run saved by reading from the cache what it had not written itself, less what it had to write again."""
    pricer, saved, written, last = Pricer(run.model, own), 0.0, 0, 0
    for turn in run.turns:
        usage = turn.usage
        rates = pricer.tariff().rates(usage.prompt)
        rate = rates.write_rate(one_hour=usage.cache_write_1h > 0) - rates.read_rate
        again = min(usage.cache_write, max(0, last - usage.cache_read)) if turn.cache_miss else 0
        saved += (max(0, usage.cache_read - written) - again) * rate / 1e6
        written = max(written, last := usage.cache_read + usage.cache_write)
    return saved
