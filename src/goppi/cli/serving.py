"""The command that serves agents over HTTP."""

import logging
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from goppi.cli.options import BaseUrl, StorePath
from goppi.cli.terminal import HarmlessFormatter, warn
from goppi.core.errors import SetupError, needs_extra

if TYPE_CHECKING:
    from goppi.agent import Agent
    from goppi.service.scheduling import Scheduler
    from goppi.service.webhooks import Webhook

Sources = Annotated[list[str], typer.Argument(metavar="FILE.py:NAME...", help="The agents. Each goes by its name=.")]
DailyUsd = Annotated[float | None, typer.Option(help="A cap on what all runs spend in a UTC day, in US dollars.")]
WebhookUrl = Annotated[
    str | None,
    typer.Option("--webhook", metavar="URL", help="Announce waiting and ended runs, signed with GOPPI_WEBHOOK_SECRET."),
]
Concurrency = Annotated[int, typer.Option(min=1, help="How many runs this process advances at once.")]
MaxActiveBytes = Annotated[
    int, typer.Option(min=1, help="How many bytes of large runs this process advances at once. The rest wait.")
]
DrainSeconds = Annotated[float, typer.Option(min=0, help="How long runs may go on after SIGTERM.")]
Namespace = Annotated[str | None, typer.Option(help="The Temporal namespace.")]
_SHORT_TOKEN = 16


def serve(
    sources: Sources,
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 for every address of this machine.")] = "127.0.0.1",
    store: StorePath = None,
    base_url: BaseUrl = None,
    daily_usd: DailyUsd = None,
    webhook: WebhookUrl = None,
    concurrency: Concurrency = 1000,
    max_queue: Annotated[int, typer.Option(min=1, help="How many runs may wait for their turn; then 429.")] = 1000,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request; then 413.")] = 4 * 2**20,
    max_active_bytes: MaxActiveBytes = 128 * 2**20,
    drain_seconds: DrainSeconds = 20,
    temporal: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Leave the runs to `goppi worker`.")] = None,
    namespace: Namespace = None,
) -> None:
    """Serve agents over HTTP, with the viewer. Tokens come from GOPPI_TOKEN and GOPPI_TOKENS."""

    with needs_extra("serve", "goppi serve"):
        from goppi.service import server
        from goppi.service.access import tokens_from_environment
        from goppi.service.app import create_app

    tokens, made = tokens_from_environment()
    with server.listen(host, port) as listener:
        app = create_app(
            served_agents(sources, store, base_url),
            tokens=tokens,
            daily_usd=daily_usd,
            webhook=webhook_from(webhook),
            max_queue=max_queue,
            max_body_bytes=max_body_bytes,
            max_active_bytes=max_active_bytes,
            drain_seconds=drain_seconds,
            scheduler=_scheduler(temporal, namespace, concurrency),
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

        def on_ready() -> None:
            for name in sorted({caller.name for token, caller in tokens.items() if len(token) < _SHORT_TOKEN}):
                warn(f"The token of {name} is short enough to guess; use {_SHORT_TOKEN} random characters or more.")
            if temporal and (webhook or daily_usd):
                warn("Give every worker the same --webhook and --daily-usd: it is they that send and enforce them.")
            if made:
                warn(f"Token: {made}\n(Made for this process. Set GOPPI_TOKEN to keep one.)")
            warn(f"Viewer: {url}/ui/{f'?token={made}' if made else ''}")
            warn(f"Serving {', '.join(app.service.runner.agents)} on {url}")

        def on_draining() -> None:
            warn(f"Draining for up to {drain_seconds:g} s. Unfinished runs go on at the next start.")

        log_to_stderr()
        server.run(server.serve(app, listener, on_ready, on_draining))


def served_agents(sources: list[str], store: str | None, base_url: str | None) -> "list[Agent[Any]]":
    """Each with its origin, so that `goppi resume` can build it again."""
    from goppi.cli.choosing import choose_agent

    _allow_many_connections()
    agents = []
    for source in dict.fromkeys(sources):
        with choose_agent(source, None, base_url=base_url, store=store) as chosen:
            agents.append(chosen.agent)
    return agents


def webhook_from(url: str | None) -> "Webhook | None":
    from goppi.service.webhooks import Webhook

    if not url:
        return None
    if not (secret := os.environ.get("GOPPI_WEBHOOK_SECRET", "").strip()):
        raise SetupError("--webhook needs GOPPI_WEBHOOK_SECRET, with which its messages are signed.")
    return Webhook(url, secret)


def log_to_stderr() -> None:
    """Unless the agent's own code has set logging up."""
    (handler := logging.StreamHandler()).setFormatter(HarmlessFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])


def _allow_many_connections() -> None:
    """A streaming run takes two, and a process may often have only 1,024 unless it asks."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard < 0 else min(hard, 65_536)), hard))


def _scheduler(temporal: str | None, namespace: str | None, concurrency: int) -> "Scheduler":
    from goppi.service.local import LocalScheduler

    if not temporal:
        if namespace:
            raise SetupError("--namespace is for --temporal.")
        return LocalScheduler(concurrency)
    with needs_extra("cluster", "--temporal"):
        from goppi.cluster import TemporalScheduler

    return TemporalScheduler(temporal, namespace=namespace)
