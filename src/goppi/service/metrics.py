"""Metrics for Prometheus. Dollars and tokens are read from the store, so they include what workers spend."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from goppi.runtime.threads import in_thread
from goppi.service.runner import Runner
from goppi.service.scheduler import Scheduler

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")
_STATUSES = ("done", "waiting", "stopped", "failed")
type _Spending = dict[tuple[str, str], float]  # The key is an agent with "usd" or with a kind of token.


class Metrics:
    """A collector for `prometheus_client`. Its counters start from zero when it is made."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._since = time.time()
        self._at_start = self._read_spending()  # The store sums whole days, so this is subtracted from later sums.
        self._latest = self._at_start

    async def text(self) -> bytes:
        self._latest = await in_thread(self._read_spending)
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        runner = self._runner
        runs = CounterMetricFamily("goppi_runs", "Runs that ended or began to wait here.", labels=["agent", "status"])
        zeros = {(agent, status): 0 for agent in runner.agents for status in _STATUSES}
        for labels, count in (zeros | dict(runner.endings)).items():
            runs.add_metric(labels, count)
        yield runs
        yield from self._spending_metrics()
        yield GaugeMetricFamily("goppi_runs_active", "Runs being advanced in this process.", len(runner.active))
        yield GaugeMetricFamily("goppi_queue_length", "Runs in the queue.", self._scheduler.queue_length())
        if cap := runner.cap:
            yield GaugeMetricFamily("goppi_daily_cap_dollars", "The daily cap.", cap.usd)
            yield GaugeMetricFamily("goppi_daily_spent_dollars", "What counts against the cap today.", cap.spent)
        if sender := runner.webhook_sender:
            yield CounterMetricFamily("goppi_webhooks_lost", "Messages dropped after their last try.", sender.lost)

    def _spending_metrics(self) -> Iterator[Metric]:
        dollars = CounterMetricFamily("goppi_cost_dollars", "US dollars spent.", labels=["agent"])
        tokens = CounterMetricFamily("goppi_tokens", "Tokens billed.", labels=["agent", "kind"])
        totals: Counter[str] = Counter()
        for (agent, unit), stored in self._latest.items():
            amount = max(0, stored - self._at_start.get((agent, unit), 0))
            if unit == "usd":
                dollars.add_metric([agent], amount)
            else:
                tokens.add_metric([agent, unit], amount)
                totals[unit] += int(amount)
        yield dollars
        yield tokens
        prompt_tokens = totals.total() - totals["output"]
        hit_ratio = totals["cache_read"] / (prompt_tokens or 1)
        yield GaugeMetricFamily("goppi_cache_hit_ratio", "The share of prompt tokens read from the cache.", hit_ratio)

    def _read_spending(self) -> _Spending:
        sums = {(agent, unit): 0.0 for agent in self._runner.agents for unit in ("usd", *_TOKEN_KINDS)}
        for spend in self._runner.store.spending(since=self._since):
            amounts = {"usd": spend.cost} | {kind: getattr(spend.usage, kind) for kind in _TOKEN_KINDS}
            for unit, amount in amounts.items():
                sums[spend.agent, unit] = sums.get((spend.agent, unit), 0) + amount
        return sums
