"""The arguments and options that several commands take."""

import os
import re
import time
from typing import Annotated

import typer

from goppi.core.errors import SetupError
lazy from goppi.store.base import Store
lazy from goppi.store.locations import open_store

RunId = Annotated[str, typer.Argument(metavar="ID", help="The id of a run. Its first characters are enough.")]
RunIdOrAll = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="Use only this run and its children. Default: all runs.")
]
StoreLocation = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="LOCATION",
        help="Use this SQLite file or postgresql:// URL. Default: GOPPI_STORE if it is set, or .goppi/runs.db.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BaseUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Send requests to this server, which must offer the Messages API.")
]
AgentName = Annotated[str | None, typer.Option("--agent", help="Use only the runs of this agent.")]

# There is no unit "m". Someone who meant months would prune everything but the last few minutes.
_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def existing_store(location: str | os.PathLike[str] | None) -> Store:
    return open_store(location, create=False)


def time_ago(age: str) -> float:
    """The Unix time that was `age` ago, for an age such as "12h"."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|min|h|d|w)", age.strip())):
        raise SetupError(f"{age!r} is not an age such as 90min, 12h, 30d or 8w.")
    return time.time() - float(match[1]) * _SECONDS_PER_UNIT[match[2]]
