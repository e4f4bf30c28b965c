"""The viewer, on this machine."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from goppi.cli.options import StorePath, existing_store
from goppi.cli.terminal import is_interactive, say, warn
from goppi.core.errors import SetupError, StoreError, needs_extra

if TYPE_CHECKING:
    from goppi.store.base import Store, Stored


def ui(
    port: Annotated[int, typer.Option(min=0, max=65_535, show_default=False, help="Default: any that is free.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open it in your browser, if this is a terminal.")] = True,
    store: StorePath = None,
) -> None:
    """Look at runs, and decide for them, in a browser."""
    import secrets
    import socket
    import threading
    import webbrowser
    from contextlib import suppress

    from goppi.cli import views

    with needs_extra("serve", "goppi ui"):
        import uvicorn

    from goppi.viewer import create_viewer, with_token
    from goppi.viewer.access import with_ticket

    opened, token, ticket = existing_store(store), secrets.token_urlsafe(24), secrets.token_urlsafe(24)

    def hint(stored: "Stored") -> str:
        return f"{views.script_notice(stored)} {views.continuation(opened, stored, store)}".strip()

    app = create_viewer(opened, who=with_token(token), hint=hint)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise SetupError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None

    def index() -> None:
        with suppress(StoreError):  # A search will say what is wrong.
            opened.index()

    address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    say(f"{address}?token={token}")
    warn(f"Showing {opened.location}. Stop with Ctrl-C.")
    threading.Thread(target=index, daemon=True).start()
    if browser and is_interactive():
        threading.Thread(target=webbrowser.open, args=[address + ticket], daemon=True).start()
    config = uvicorn.Config(with_ticket(app, ticket, token), log_level="warning", lifespan="off", proxy_headers=False)
    with listener:
        uvicorn.Server(config).run([listener])


def write_html(store: "Store", run_id: str, path: str | None) -> None:
    from goppi.cli.views import script_notice
    from goppi.evals import files
    from goppi.viewer.run_view import as_file

    page = as_file(store, run_id, script_notice(store.load(run_id)))
    target = Path(path or re.sub(r"^\.|[^\w.-]", "_", run_id)[:60] + ".html")
    if not target.parent.exists():
        raise SetupError(f"Cannot write {target}: there is no folder {target.parent}.")
    files.check_writable(target)
    files.write(target, page, private=True)
    say(f"Wrote {target}")
