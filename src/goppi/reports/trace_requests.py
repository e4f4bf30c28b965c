"""The request that was sent at some point of a run. It is not stored: the journal folds into the same bytes."""

from typing import NamedTuple

from goppi.claude.request import Template
from goppi.core.entries import Asked, Setup, decode_setup
from goppi.core.errors import NotFound
from goppi.core.state import State
from goppi.reports.trace import Trace
from goppi.store.base import Store, Stored


class Sent(NamedTuple):
    body: bytes
    betas: str  # The `anthropic-beta` header.


def setup_of(store: Store, state: State) -> Setup:
    setup: Setup = decode_setup(store.blob(state.setup))
    return setup


def request_at(store: Store, stored: Stored, position: int) -> Sent:
    if not (0 <= position < len(stored.entries) and isinstance(asked := stored.entries[position], Asked)):
        raise NotFound(f"Entry {position} of run {stored.started.run_id} is not a request.")
    state = stored.fold(stored.entries[: position + 1])
    template = Template(setup_of(store, state))
    return Sent(b"".join(template.body(state, asked, diagnose=asked.first_party)), template.betas(state))


def request_of(store: Store, trace: Trace, turn: int) -> Sent:
    if turn not in trace.asked:
        raise NotFound(f"Run {trace.run.id} has no turn {turn}; it has {len(trace.asked)}.")
    return request_at(store, trace.stored, trace.asked[turn])
