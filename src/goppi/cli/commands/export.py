"""`goppi export` sends stored runs to an OpenTelemetry receiver."""

from typing import Annotated

import typer

from goppi.cli.options import AgentName, AsJson, RunIdOrAll, StoreLocation, existing_store, time_ago
from goppi.cli.terminal import print_json, say
from goppi.core.errors import SetupError
from goppi.text.display import counted
lazy from goppi import otel


def export(
    run_id: RunIdOrAll = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Send to this receiver. Default: OTEL_EXPORTER_OTLP_ENDPOINT if it is set, or http://localhost:4318.",
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="AGE", help="Send only what ended in this period, such as 12h or 30d.")
    ] = None,
    agent: AgentName = None,
    content: Annotated[
        bool, typer.Option("--content", help="Also send prompts, replies, arguments and results.")
    ] = False,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Send stored runs as OpenTelemetry spans, over OTLP/HTTP."""
    if run_id and agent:
        raise SetupError("Give an ID or --agent, not both.")
    opened = existing_store(store)
    start = time_ago(since) if since else 0
    if run_id:
        ids = [opened.resolve(run_id)]
    else:
        ids = [run.id for run in opened.runs(agent=agent) if run.updated_at >= start]
    sent = otel.export(opened, reversed(ids), endpoint, since=start, content=content)
    if json:
        print_json({"spans": sent})
    else:
        say(f"Sent {counted(sent, 'span')}.")
