"""`goppi ui` serves the viewer on this machine."""

import os
from contextlib import suppress
from typing import Annotated
lazy import secrets
lazy import socket
lazy import threading
lazy import webbrowser

import typer

from goppi.cli.options import StoreLocation, existing_store
from goppi.cli.terminal import is_interactive, say, warn
from goppi.core.errors import SetupError, StoreError, needs_extra
lazy from goppi.cli.format import how_to_continue, script_notice
lazy from goppi.store.base import Stored
lazy from goppi.viewer import create_viewer, with_token
lazy from goppi.viewer.access import with_ticket


def ui(
    port: Annotated[
        int, typer.Option(min=0, max=65_535, show_default=False, help="Listen on this port. Default: any free port.")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open your browser, if the command runs in a terminal.")] = True,
    store: StoreLocation = None,
) -> None:
    """See runs and decide their pending calls in a browser."""
    with needs_extra("serve", "goppi ui"):
        import uvicorn

    opened = existing_store(store)
    token = secrets.token_urlsafe(24)
    ticket = secrets.token_urlsafe(24)

    def hint(stored: Stored) -> str:
        return f"{script_notice(stored)} {how_to_continue(opened, stored, store)}".strip()

    def build_search_index() -> None:
        with suppress(StoreError):  # The first search will report the same error.
            opened.index()

    app = create_viewer(opened, who=with_token(token), hint=hint)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SetupError(f"Cannot listen on port {port}: {cause}. Give another --port.") from None

    address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    say(f"{address}?token={token}")
    warn(f"Showing {opened.location}. Stop with Ctrl-C.")
    threading.Thread(target=build_search_index, daemon=True).start()
    if browser and is_interactive():
        threading.Thread(target=webbrowser.open, args=[address + ticket], daemon=True).start()
    config = uvicorn.Config(with_ticket(app, ticket, token), log_level="warning", lifespan="off", proxy_headers=False)
    with listener:
        uvicorn.Server(config).run([listener])
