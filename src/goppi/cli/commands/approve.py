"""`goppi approve`, `deny`, `settle` and `cancel`. They change a run from outside, without its agent's code or a key."""

from typing import Annotated, Any, Literal

import typer

from goppi.cli.options import RunId, StoreLocation, existing_store
from goppi.cli.terminal import as_json, exact, say
from goppi.core.errors import Conflict, SetupError
from goppi.text.display import counted
lazy from goppi.cli.format import how_to_continue
lazy from goppi.runtime import control, sync
lazy from goppi.runtime.writer import writer_for
lazy from goppi.store.trees import load_run

CallId = Annotated[
    str | None, typer.Argument(metavar="[CALL]", help="The id of the call. Give it if several calls are pending.")
]
Reason = Annotated[
    str | None, typer.Option(help="Record this reason. If you deny the call, the model is also told the reason.")
]
By = Annotated[str | None, typer.Option(help="Record this name as the person who decided. Default: your user name.")]


def approve(
    run_id: RunId, call_id: CallId = None, reason: Reason = None, by: By = None, store: StoreLocation = None
) -> None:
    """Allow a pending call.

    The call runs when the run is resumed.
    """
    _decide(store, run_id, call_id, "approved", reason=reason, by=by)


def deny(
    run_id: RunId, call_id: CallId = None, reason: Reason = None, by: By = None, store: StoreLocation = None
) -> None:
    """Refuse a pending call."""
    _decide(store, run_id, call_id, "denied", reason=reason, by=by)


def settle(
    run_id: RunId,
    result: Annotated[str, typer.Option(help="Give the model this text as the result of the call.")],
    call_id: CallId = None,
    error: Annotated[bool, typer.Option("--error", help="Say that the call did not take effect.")] = False,
    reason: Reason = None,
    by: By = None,
    store: StoreLocation = None,
) -> None:
    """Say what happened to a call whose outcome is unknown."""
    _decide(store, run_id, call_id, "settled", reason=reason, by=by, result=result, is_error=error)


def cancel(run_id: RunId, by: By = None, store: StoreLocation = None) -> None:
    """Stop a run, even if another process is running it."""
    opened = existing_store(store)
    run_id = opened.resolve(run_id)
    sync.wait_for(control.cancel(writer_for(opened), run_id, by))
    run = load_run(opened, run_id)
    status = "being cancelled" if run.status == "running" else run.status
    say(f"{run_id} is {status}. {run.detail or ''}".rstrip())


def _decide(
    location: str | None,
    run_id: str,
    call_id: str | None,
    verdict: Literal["approved", "denied", "settled"],
    **details: Any,
) -> None:
    store = existing_store(location)
    run_id = store.resolve(run_id)
    stored = store.load(run_id)
    pending = load_run(store, run_id).pending
    if call_id is None:
        if not pending:
            raise Conflict(f"Run {run_id} has no call that waits for a decision.")
        if len(pending) > 1:
            calls = ", ".join(f"{call.id} ({call.name})" for call in pending)
            raise SetupError(f"Run {run_id} has several pending calls. Name one of them: {calls}.")
        call_id = pending[0].id
    control.decide(store, run_id, call_id, verdict, **details)
    for call in pending:
        if call.id == call_id:
            say(f"{verdict.capitalize()}: {exact(call.name)} {exact(as_json(call.input))}")
    more = f"{counted(len(pending) - 1, 'more call')} to decide. " if len(pending) > 1 else ""
    say(f"{more}{how_to_continue(store, stored, location)}".rstrip())
