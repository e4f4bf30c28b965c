"""The command that advances the runs of a service on other machines."""

import signal
from typing import Annotated

import typer

from goppi.cli import serving
from goppi.cli.options import BaseUrl, StorePath
from goppi.cli.terminal import warn


def worker(
    sources: serving.Sources,
    temporal: Annotated[
        str, typer.Option(metavar="ADDRESS", help="HOST:PORT. TLS and the API key come from TEMPORAL_* variables.")
    ],
    namespace: serving.Namespace = None,
    store: StorePath = None,
    base_url: BaseUrl = None,
    daily_usd: serving.DailyUsd = None,
    webhook: serving.WebhookUrl = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many runs of each agent it advances at once.")] = 200,
    max_active_bytes: serving.MaxActiveBytes = 128 * 2**20,
    drain_seconds: serving.DrainSeconds = 20,
) -> None:
    """Advance the runs that `goppi serve --temporal` accepts. SIGTERM hands them over to other workers."""
    import asyncio

    from goppi.cluster import work
    from goppi.service.runner import Runner

    agents = serving.served_agents(sources, store, base_url)
    runner = Runner(
        agents, daily_usd=daily_usd, webhook=serving.webhook_from(webhook), max_active_bytes=max_active_bytes
    )

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def drain(*_: object) -> None:
            signal.signal(signal.SIGTERM, lambda *_: None)  # Supervisors repeat it.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            loop.call_soon_threadsafe(warn, f"Handing runs over at their next step, within {drain_seconds:g} s.")
            loop.call_soon_threadsafe(stop.set)

        def on_ready() -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, drain)
            warn(f"Working for {', '.join(runner.agents)} on {temporal}")

        await work(
            runner, temporal, namespace=namespace, concurrency=concurrency, drain_seconds=drain_seconds,
            on_ready=on_ready, stop=stop,
        )  # fmt: skip

    serving.log_to_stderr()
    asyncio.run(main())
