"""Whether a call that lost its run can still take effect. Until it cannot, "nothing happened" is not believed.

A thread cannot be stopped, so a function may work on after a timeout, a cancel or a takeover. It is known to have
ended only when its process says so, or when that process is certainly gone.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from goppi.core.entries import Intended, Returned
from goppi.core.errors import GoppiError
from goppi.runtime import threads
from goppi.runtime.journal import Journal
from goppi.store.base import Store

# A function that has only just ended needs a moment to say so.
_LOOKS, _SECONDS_BETWEEN_LOOKS = 10, 0.05
# A store that closed would make this process look as if it had ended.
_kept_open: list[Store] = []


@contextmanager
def watch(journal: Journal, intent: Intended) -> Iterator[Callable[[], object] | None]:
    """Make the call inside this block, and call what it gives when the function ends."""
    if not intent.holder:
        yield None
        return
    returned = Future[None]()
    try:
        yield partial(returned.set_result, None)
    except BaseException:
        _post_later(returned, journal.store, journal.run_id, intent)
        raise
    if intent.call not in journal.state.at_work:
        return
    if returned.done():
        journal.record(Returned(at=time.time(), call=intent.call, intended_at=intent.at))
    else:
        _post_later(returned, journal.store, journal.run_id, intent)


def _post_later(returned: Future[None], store: Store, run_id: str, intent: Intended) -> None:
    def post() -> None:
        with suppress(GoppiError):  # Then the outcome stays unknown, which is safe.
            store.post(
                run_id, f"returned-{intent.at}", Returned(at=time.time(), call=intent.call, intended_at=intent.at)
            )
        _kept_open.remove(store)

    _kept_open.append(store)
    returned.add_done_callback(lambda _: threads.submit(post))


async def has_ended(journal: Journal, call_id: str) -> bool:
    for _ in range(_LOOKS):
        intent = journal.state.at_work.get(call_id)
        if not intent or await threads.in_thread(journal.store.process_state, intent.holder) == "ended":
            return True
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        await journal.read_inbox()
    return call_id not in journal.state.at_work
