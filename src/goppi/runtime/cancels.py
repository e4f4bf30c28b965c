"""Noticing that another process has cancelled a run while the run waits for the model or for a tool."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from goppi.core.errors import StoreError
from goppi.runtime import threads
from goppi.store.base import Store

POLL_SECONDS = 0.1


class CancelPoller:
    """One thread polls the store for all the runs that this process advances. It ends when there are none."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._is_polling = False
        self.watched: dict[str, Callable[[], object]] = {}  # By run id.

    def watch(self, run_id: str, on_cancel: Callable[[], object]) -> None:
        """Call `on_cancel`, from another thread, for as long as a cancel is in the run's inbox."""
        with self._lock:
            self.watched[run_id] = on_cancel
        self.ensure_polling()

    def unwatch(self, run_id: str, on_cancel: Callable[[], object]) -> None:
        with self._lock:
            if self.watched.get(run_id) is on_cancel:
                del self.watched[run_id]

    def ensure_polling(self) -> None:
        """If no thread can start, each commit tries again. Until then, a run sees a cancel at its own next commit."""
        if self._is_polling or not self.watched:
            return
        with self._lock, suppress(threads.NoThread):
            if not self._is_polling:
                threads.submit(self._poll)
                self._is_polling = True

    def _poll(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with self._lock:
                if not self.watched:
                    self._is_polling = False
                    return
            with suppress(StoreError):  # If the store is broken, each run's own next commit reports that.
                for run_id in self._store.cancelled_runs():
                    if on_cancel := self.watched.get(run_id):
                        with suppress(RuntimeError):  # The run's event loop has closed.
                            on_cancel()
