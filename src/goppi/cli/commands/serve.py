"""`goppi serve` serves agents over HTTP, and `goppi worker` advances their runs on other machines."""

import logging
import os
import signal
from contextlib import suppress
from typing import Annotated, Any
lazy import asyncio

import typer

from goppi.cli.options import BaseUrl, StoreLocation
from goppi.cli.terminal import EscapingFormatter, warn
from goppi.core.errors import SetupError, needs_extra
lazy from goppi.agent import Agent
lazy from goppi.cli.agents import choose_agent
lazy from goppi.cluster import work
lazy from goppi.service.runner import Runner
lazy from goppi.service.scheduler import LocalScheduler, Scheduler
lazy from goppi.service.webhooks import Webhook

Sources = Annotated[
    list[str], typer.Argument(metavar="FILE.py:NAME...", help="The agents. Clients address each one by its name=.")
]
DailyUsd = Annotated[
    float | None, typer.Option(help="Spend at most this many US dollars on all runs in one day (UTC).")
]
WebhookUrl = Annotated[
    str | None,
    typer.Option(
        "--webhook",
        metavar="URL",
        help="Notify this URL when a run waits or ends. Messages are signed with GOPPI_WEBHOOK_SECRET.",
    ),
]
MaxActiveBytes = Annotated[
    int, typer.Option(min=1, help="Advance at most this many bytes of large runs at once. Other large runs wait.")
]
DrainSeconds = Annotated[float, typer.Option(min=0, help="After SIGTERM, let runs go on for this many seconds.")]
Namespace = Annotated[str | None, typer.Option(help="Use this Temporal namespace.")]
_MIN_TOKEN_LENGTH = 16
_MAX_OPEN_FILES = 65_536


def serve(
    sources: Sources,
    port: Annotated[int, typer.Option(min=0, max=65_535, help="Listen on this port. 0 means any free port.")] = 8000,
    host: Annotated[
        str, typer.Option(help="Listen on this address. 0.0.0.0 means every address of this machine.")
    ] = "127.0.0.1",
    store: StoreLocation = None,
    base_url: BaseUrl = None,
    daily_usd: DailyUsd = None,
    webhook: WebhookUrl = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Advance at most this many runs at once.")] = 1000,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Queue at most this many runs. Further requests get status 429.")
    ] = 1000,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="Accept requests of up to this size. Larger ones get status 413.")
    ] = 4 * 2**20,
    max_active_bytes: MaxActiveBytes = 128 * 2**20,
    drain_seconds: DrainSeconds = 20,
    temporal: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Pass runs to `goppi worker` through the Temporal server at HOST:PORT."),
    ] = None,
    namespace: Namespace = None,
) -> None:
    """Serve agents over HTTP, with the viewer.

    The tokens that clients may use come from GOPPI_TOKEN and GOPPI_TOKENS.
    """
    with needs_extra("serve", "goppi serve"):
        from goppi.service import standalone
        from goppi.service.app import create_app
        from goppi.service.auth import tokens_from_environment

    tokens, new_token = tokens_from_environment()
    with standalone.listen(host, port) as listener:
        app = create_app(
            _load_agents(sources, store, base_url),
            tokens=tokens,
            daily_usd=daily_usd,
            webhook=_webhook(webhook),
            max_queue=max_queue,
            max_body_bytes=max_body_bytes,
            max_active_bytes=max_active_bytes,
            drain_seconds=drain_seconds,
            scheduler=_scheduler(temporal, namespace, concurrency),
        )
        host_in_url = f"[{host}]" if ":" in host else host
        url = f"http://{host_in_url}:{listener.getsockname()[1]}"

        def on_ready() -> None:
            for name in sorted({caller.name for token, caller in tokens.items() if len(token) < _MIN_TOKEN_LENGTH}):
                warn(
                    f"The token of {name} is short enough to guess. Use {_MIN_TOKEN_LENGTH} or more random characters."
                )
            if temporal and (webhook or daily_usd):
                warn("Give every worker the same --webhook and --daily-usd, because the workers apply these options.")
            if new_token:
                warn(f"Token: {new_token}\n(It works only for this process. Set GOPPI_TOKEN to have a lasting one.)")
            query = f"?token={new_token}" if new_token else ""
            warn(f"Viewer: {url}/ui/{query}")
            warn(f"Serving {', '.join(app.service.runner.agents)} on {url}")

        def on_draining() -> None:
            warn(f"Draining for up to {drain_seconds:g} s. Unfinished runs go on at the next start.")

        _log_to_stderr()
        standalone.run(standalone.serve(app, listener, on_ready, on_draining))


def worker(
    sources: Sources,
    temporal: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="Use the Temporal server at HOST:PORT. TLS settings and the API key come from TEMPORAL_* variables.",
        ),
    ],
    namespace: Namespace = None,
    store: StoreLocation = None,
    base_url: BaseUrl = None,
    daily_usd: DailyUsd = None,
    webhook: WebhookUrl = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="Advance at most this many runs of each agent at once.")
    ] = 200,
    max_active_bytes: MaxActiveBytes = 128 * 2**20,
    drain_seconds: DrainSeconds = 20,
) -> None:
    """Advance the runs that `goppi serve --temporal` accepts.

    After SIGTERM, the worker hands its runs over to other workers.
    """
    agents = _load_agents(sources, store, base_url)
    runner = Runner(agents, daily_usd=daily_usd, webhook=_webhook(webhook), max_active_bytes=max_active_bytes)

    async def main() -> None:
        loop = asyncio.get_running_loop()
        stop = asyncio.Event()

        def drain(*_: object) -> None:
            signal.signal(signal.SIGTERM, lambda *_: None)  # Supervisors often send SIGTERM more than once.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            loop.call_soon_threadsafe(warn, f"Handing runs over at their next step, within {drain_seconds:g} s.")
            loop.call_soon_threadsafe(stop.set)

        def on_ready() -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, drain)
            warn(f"Working for {', '.join(runner.agents)} on {temporal}")

        await work(
            runner,
            temporal,
            namespace=namespace,
            concurrency=concurrency,
            drain_seconds=drain_seconds,
            on_ready=on_ready,
            stop=stop,
        )

    _log_to_stderr()
    asyncio.run(main())


def _load_agents(sources: list[str], store: str | None, base_url: str | None) -> list[Agent[Any]]:
    """`choose_agent` makes their runs record an origin, so that `goppi resume` can load the agent again."""
    _raise_open_file_limit()
    agents = []
    for source in dict.fromkeys(sources):
        with choose_agent(source, base_url=base_url, store=store) as chosen:
            agents.append(chosen.agent)
    return agents


def _webhook(url: str | None) -> Webhook | None:
    if not url:
        return None
    if not (secret := os.environ.get("GOPPI_WEBHOOK_SECRET", "").strip()):
        raise SetupError("--webhook needs GOPPI_WEBHOOK_SECRET to sign its messages.")
    return Webhook(url, secret)


def _scheduler(temporal: str | None, namespace: str | None, concurrency: int) -> Scheduler:
    if not temporal:
        if namespace:
            raise SetupError("--namespace can be used only with --temporal.")
        return LocalScheduler(concurrency)
    with needs_extra("cluster", "--temporal"):
        from goppi.cluster import TemporalScheduler

    return TemporalScheduler(temporal, namespace=namespace)


def _log_to_stderr() -> None:
    """This does nothing if the agent's own code has set up logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])


def _raise_open_file_limit() -> None:
    """A streamed run uses two connections, and a process may often open only 1,024 files unless it asks for more."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MAX_OPEN_FILES if hard < 0 else min(hard, _MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
