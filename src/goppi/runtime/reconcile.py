"""Finding out what became of a call whose outcome is unknown.

A thread cannot be stopped, so a function may keep working after a timeout, a cancel or a takeover. While it may, we do
not believe a `reconcile` function that says "nothing happened". A function is known to have ended only when its
process says so, or when that process is certainly gone.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self

from goppi.core.calls import Result
from goppi.core.entries import Intended, Returned
from goppi.core.errors import GoppiError
from goppi.core.run import Call
from goppi.runtime import threads, tool_functions
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.journal import Journal
from goppi.runtime.tool_functions import ReadyCall
from goppi.store.base import Store
from goppi.tools.context import OutcomeUnknown, ToolError

log = logging.getLogger("goppi")
# A function that has only just ended needs a moment to say so.
_CHECKS = 10
_SECONDS_BETWEEN_CHECKS = 0.05
# If its store were closed, this process would look to others as if it had ended.
_kept_open: list[Store] = []


async def ask_tool(run: ActiveRun, call: Call, ready: ReadyCall) -> Result | None:
    """Call the tool's `reconcile` function. None if there is none, or if it cannot tell."""
    tool = ready.tool
    if (reconcile := tool.reconcile) is None:
        return None

    async def ask() -> Any:
        context = run.context(ready.idempotency_key)
        return await threads.call_user(reconcile, **tool.arguments_for(reconcile, ready.arguments, context))

    value, error = await threads.call_with_timeout(ask, {}, is_async=True, seconds=tool.timeout) or (None, None)
    if isinstance(error, OutcomeUnknown) or (error is None and value is None):
        return None
    if error and not isinstance(error, ToolError):
        log.error("The reconcile function of %s raised", tool.name, exc_info=error)
        return None
    return await tool_functions.result_of(run, call, ready, value, error, seconds=0)


async def has_ended(journal: Journal, call_id: str) -> bool:
    """Whether the call's function is certain to have ended, in whichever process it ran."""
    for _ in range(_CHECKS):
        intent = journal.state.running_functions.get(call_id)
        if not intent or await threads.in_thread(journal.store.process_state, intent.holder) == "ended":
            return True
        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        await journal.read_inbox()
    return call_id not in journal.state.running_functions


class FunctionWatch:
    """Run a tool's function inside this block. If the call gets no result, the journal learns when it has ended."""

    def __init__(self, journal: Journal, intent: Intended) -> None:
        self._store = journal.store
        self._journal = journal
        self._intent = intent
        self._returned = Future[None]() if intent.holder else None  # Only a tool with `reconcile` needs watching.
        self.on_return: Callable[[], object] | None = (
            partial(self._returned.set_result, None) if self._returned else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        has_no_result = error or self._intent.call in self._journal.state.running_functions
        if self._returned is None or not has_no_result:
            return
        if self._returned.done() and not error:
            self._journal.record(_returned_now(self._intent))
            return
        # By the time that the function ends, another process may be the run's holder. So the news goes to the inbox.
        _kept_open.append(self._store)
        post = partial(_post_returned, self._store, self._journal.run_id, self._intent)
        self._returned.add_done_callback(lambda _: threads.submit(post))


def _returned_now(intent: Intended) -> Returned:
    return Returned(at=time.time(), call=intent.call, intended_at=intent.at)


def _post_returned(store: Store, run_id: str, intent: Intended) -> None:
    with suppress(GoppiError):  # Then the outcome stays unknown, which is safe.
        store.post(run_id, f"returned-{intent.at}", _returned_now(intent))
    _kept_open.remove(store)
