"""Runs that are written straight to a store."""

from goppi.core.entries import Decided, Ended, Resumed, Started, Usage
from goppi.core.values import encode
from goppi.core.waits import wait_after
from goppi.store.base import Append, Totals, fence
from goppi.store.charges import Charge

DECISION = Decided(at=5, call="call", approval_key="approval_key", verdict="approved", by="operator")
ONE_TOKEN = Usage(input=1)


class WrittenRun:
    """A run whose entries a test appends itself. It stays claimed until `end`."""

    def __init__(self, store, run_id="run", *, agent="agent", at=1, blobs=None, prompt="Hi", **facts):
        self.store = store
        self.id = run_id
        self.token = store.new_token()
        self.entries = []
        started = Started(
            at=at,
            run_id=run_id,
            agent=agent,
            model="model",
            setup="setup",
            limits={},
            prompt=[{"type": "text", "text": prompt}],
            **facts,
        )
        self.add(started, creates=(started, prompt), blobs=blobs or {})

    def next(self, *entries, **fields):
        entries = entries or [Resumed(at=2)]
        usual = {"run_id": self.id, "token": self.token, "seq": len(self.entries), "at": entries[-1].at}
        return Append(entries=[encode(entry) for entry in entries], **usual | fields)

    def add(self, *entries, **fields):
        (result,) = self.store.append([self.next(*entries, **fields)])
        if isinstance(result, Exception):
            raise result
        self.entries += entries or [Resumed(at=2)]
        return result

    def end(self, status="done", at=3, reason=None, cost=0.25, due_at=None, **fields):
        ended = Ended(at=at, status=status, reason=reason)
        if due_at is None and (wait := wait_after(ended)):
            due_at = wait.until
        totals = Totals(status=status, reason=reason, turns=2, cost=cost, due_at=due_at)
        self.add(ended, totals=totals, releases=True, **fields)
        return self


def running(turns, cost):
    return Totals(status="running", reason=None, turns=turns, cost=cost, due_at=0)


def charge(item="item", *, day=1, model="model", usage=ONE_TOKEN, cost, saved=0):
    return Charge(day=day, model=model, item=item, usage=usage, cost=cost, saved=saved)


def listed(store, **filters):
    return [run.id for run in store.runs(**filters)]


def fenced_token(store, *order):
    before = fence.set(order)
    try:
        return store.new_token()
    finally:
        fence.reset(before)
