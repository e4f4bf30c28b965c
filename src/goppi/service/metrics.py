"""Figures for Prometheus. Money and tokens are read from the store, so they include what workers spend."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from goppi.runtime.threads import in_thread
from goppi.service.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_KINDS = ("input", "output", "cache_read", "cache_write")


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    """Counters start from zero when it is made."""

    def __init__(self, service: Service) -> None:
        self._service, self._since = service, time.time()
        self._before = self._spending()

    async def text(self) -> bytes:
        return generate_latest(_Collected(list(self._families(await in_thread(self._spending)))))

    def _spending(self) -> dict[tuple[str, str], float]:
        sums = {(agent, what): 0.0 for agent in self._service.runner.agents for what in ("usd", *_KINDS)}
        for spend in self._service.store.spending(since=self._since):
            for what, amount in {"usd": spend.cost, **{kind: getattr(spend.usage, kind) for kind in _KINDS}}.items():
                sums[spend.agent, what] = sums.get((spend.agent, what), 0) + amount
        return sums

    def _families(self, spending: dict[tuple[str, str], float]) -> Iterator[Metric]:
        runner = self._service.runner
        spent = {key: max(0, amount - self._before.get(key, 0)) for key, amount in spending.items()}
        runs = CounterMetricFamily("goppi_runs", "Runs that ended or began to wait here.", labels=["agent", "status"])
        never = {(agent, status): 0 for agent in runner.agents for status in ("done", "waiting", "stopped", "failed")}
        for labels, count in (never | dict(runner.endings)).items():
            runs.add_metric(labels, count)
        dollars = CounterMetricFamily("goppi_cost_dollars", "US dollars spent.", labels=["agent"])
        tokens = CounterMetricFamily("goppi_tokens", "Tokens billed.", labels=["agent", "kind"])
        totals: Counter[str] = Counter()
        for (agent, what), amount in spent.items():
            if what == "usd":
                dollars.add_metric([agent], amount)
            else:
                tokens.add_metric([agent, what], amount)
                totals[what] += int(amount)
        yield from (runs, dollars, tokens)
        prompt = totals.total() - totals["output"]
        yield GaugeMetricFamily(
            "goppi_cache_hit_ratio",
            "The share of prompt tokens read from the cache.",
            totals["cache_read"] / (prompt or 1),
        )
        yield GaugeMetricFamily("goppi_runs_active", "Runs being advanced in this process.", len(runner.nodes))
        yield GaugeMetricFamily(
            "goppi_queue_length", "Runs waiting for their turn.", self._service.scheduler.queue_length()
        )
        if runner.cap:
            yield GaugeMetricFamily("goppi_daily_cap_dollars", "The daily cap.", runner.cap.usd)
            yield GaugeMetricFamily("goppi_daily_spent_dollars", "What counts against it today.", runner.cap.spent)
        if runner.courier:
            yield CounterMetricFamily("goppi_webhooks_lost", "Messages that were given up.", runner.courier.given_up)
