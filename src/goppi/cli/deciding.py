"""Commands that change a run without running it. None needs the agent's code or a key."""

from typing import Annotated, Any

import typer

from goppi.cli.options import AsJson, RunId, StorePath, existing_store, time_ago
from goppi.cli.terminal import as_json, exact, print_json, say
from goppi.core.errors import Conflict, SetupError
from goppi.text.display import counted

CallId = Annotated[str | None, typer.Argument(metavar="[CALL]", help="Needed if several calls are pending.")]
Reason = Annotated[str | None, typer.Option(help="Why. Recorded; the reason for a denial also reaches the model.")]
By = Annotated[str | None, typer.Option(help="Who decides. Default: your user name.")]


def approve(
    run_id: RunId, call_id: CallId = None, reason: Reason = None, by: By = None, store: StorePath = None
) -> None:
    """Allow a pending call. It runs when the run is resumed."""
    _decide(store, run_id, call_id, "approved", reason=reason, by=by)


def deny(run_id: RunId, call_id: CallId = None, reason: Reason = None, by: By = None, store: StorePath = None) -> None:
    """Refuse a pending call."""
    _decide(store, run_id, call_id, "denied", reason=reason, by=by)


def settle(
    run_id: RunId,
    result: Annotated[str, typer.Option(help="What the model is told that the call returned.")],
    call_id: CallId = None,
    error: Annotated[bool, typer.Option("--error", help="The call did not take effect.")] = False,
    reason: Reason = None,
    by: By = None,
    store: StorePath = None,
) -> None:
    """Say what became of a call whose outcome is unknown."""
    _decide(store, run_id, call_id, "settled", reason=reason, by=by, result=result, is_error=error)


def _decide(location: str | None, run_id: str, call_id: str | None, verdict: Any, **details: Any) -> None:
    from goppi.cli import views
    from goppi.runtime import control
    from goppi.store.trees import load_run

    store = existing_store(location)
    stored = store.load(run_id := store.resolve(run_id))
    run = load_run(store, run_id)
    if call_id is None:
        if not run.pending:
            raise Conflict(f"Run {run_id} has no call that waits for a decision.")
        if len(run.pending) > 1:
            raise SetupError(f"Name one of its pending calls: {', '.join(f'{c.id} ({c.name})' for c in run.pending)}.")
        call_id = run.pending[0].id
    control.decide(store, run_id, call_id, verdict, **details)
    for call in run.pending:
        if call.id == call_id:
            say(f"{verdict.capitalize()}: {exact(call.name)} {exact(as_json(call.input))}")
    more = f"{counted(len(run.pending) - 1, 'more call')} to decide. " if len(run.pending) > 1 else ""
    say(f"{more}{views.continuation(store, stored, location)}".rstrip())


def cancel(run_id: RunId, by: By = None, store: StorePath = None) -> None:
    """Stop a run, in whichever process it is."""
    from goppi.runtime import control, sync
    from goppi.runtime.writer import writer_for
    from goppi.store.trees import load_run

    opened = existing_store(store)
    run_id = opened.resolve(run_id)
    sync.wait_for(control.cancel(writer_for(opened), run_id, by))
    run = load_run(opened, run_id)
    status = "being cancelled" if run.status == "running" else run.status
    say(f"{run_id} is {status}. {run.detail or ''}".rstrip())


def prune(
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Whole ids.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Runs last active before 12h, 30d...")] = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Delete runs for good. By age, those that are running or waiting, or that a kept run builds on, stay."""
    if not run_ids and not older_than:
        raise SetupError("Say which runs to delete: their ids, or --older-than 30d.")
    deleted = existing_store(store).prune(run_ids=run_ids or (), before=time_ago(older_than) if older_than else None)
    if json:
        print_json({"deleted": deleted})
    else:
        say(f"Deleted {counted(len(deleted), 'run')}.")
