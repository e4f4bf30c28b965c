"""Arguments and options that several commands take."""

import os
import re
import time
from typing import TYPE_CHECKING, Annotated

import typer

from goppi.core.errors import SetupError

if TYPE_CHECKING:
    from goppi.store.base import Store

RunId = Annotated[str, typer.Argument(metavar="ID", help="A run's id, or enough of its start.")]
StorePath = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="LOCATION", help="A file or a postgresql:// URL. Default: GOPPI_STORE, else .goppi/runs.db."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="A server that speaks the Messages API.")]
Model = Annotated[str | None, typer.Option(help="Use this model in place of the agent's.")]
Turns = Annotated[int | None, typer.Option(help="The limit on turns.")]
Usd = Annotated[float | None, typer.Option(help="The cap in US dollars.")]
Seconds = Annotated[float | None, typer.Option(help="The limit on running time.")]
AgentName = Annotated[str | None, typer.Option("--agent", help="Only the runs of this agent.")]

# No "m": someone who meant months would prune all but the last minutes.
_UNITS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def existing_store(location: "str | os.PathLike[str] | None") -> "Store":
    from goppi.store.locations import open_store

    return open_store(location, create=False)


def time_ago(age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|min|h|d|w)", age.strip())):
        raise SetupError(f"{age!r} is not an age such as 90min, 12h, 30d or 8w.")
    return time.time() - float(match[1]) * _UNITS[match[2]]
