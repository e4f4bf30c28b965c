"""How the list of runs, search and spending grow with the store: 100,000 runs against 1,000.

A few runs are made by the real loop. Their journals are then written again and again through the store's own
`append`, each with its id, time and ticket number, over the same thirty days in both stores. The ten oldest runs have
an agent, an owner, a status and a word that no other has. The first search builds the index, and is timed apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from bench import report
from goppi import Agent, tool
from goppi.core.entries import Ended, Entry, Replied
from goppi.core.values import DAY, encode, text_block
from goppi.store.base import Append, Store, Stored, Totals
from goppi.store.charges import Charge, charges
from goppi.store.locations import open_store
from goppi.testing import ScriptedModel, call

SMALL, LARGE = 1_000, 100_000
MOST_TIMES = 3
DAYS, RARE, PAGE = 30, 10, 50
AGENTS = "support", "billing", "research"


@tool(effect="read")
def get_ticket(ticket_id: str) -> str:
    """Look up a ticket."""
    return f"{ticket_id}: 결제가 두 번 되어 환불을 요청합니다. The customer was charged twice for the yearly plan."


@tool
def add_note(text: str) -> str:
    """Add a note to the ticket."""
    return "Noted."


def _real_runs() -> tuple[list[tuple[Stored, list[Charge]]], dict[str, bytes]]:
    lookup, note = call("get_ticket", ticket_id="T-1"), call("add_note", text="Duplicate charge, refund is due.")
    scripts = ["How can I help?"], [lookup, "환불해 드리겠습니다."], [lookup, note, "The refund is on its way."]
    with tempfile.TemporaryDirectory() as folder:
        store, runs = open_store(Path(folder) / "real.db"), []
        for script in scripts:
            with ScriptedModel(script) as model:
                agent = Agent(system="Help.", tools=[get_ticket, add_note], client=model, store=store.location)
                runs.append(store.load(agent.run("Hi").id))
        setup = runs[0].started.setup
        return [(run, charges(run.state())) for run in runs], {setup: store.blob(setup)}


def build(path: str | os.PathLike[str], runs: int) -> Store:
    """Fill the store at a path or a URL."""
    store, (real, blobs), now = open_store(path), _real_runs(), time.time()
    token = store.new_token()

    def again(number: int) -> Append:
        (stored, charged), at = real[number // len(AGENTS) % len(real)], now - DAYS * DAY * (1 - number / runs)
        rare, run_id = number < RARE, f"run_{number * 0x9E3779B97F4A7C15 % 2**64:016x}"
        prompt = f"Handle ticket {number + 1_000_000}{' about 고삐' if rare else ''}"
        agent, owner = ("rare", "rare") if rare else (AGENTS[number % len(AGENTS)], f"customer-{number % (runs // 10)}")
        started = replace(stored.started, at=at, run_id=run_id, agent=agent, owner=owner, prompt=[text_block(prompt)])
        ended = (
            Ended(at=at, status="failed", reason="error", detail="the server failed.")
            if rare
            else Ended(at=at, status="done")
        )
        entries: list[Entry] = [started, *(replace(entry, at=at) for entry in stored.entries[1:-1]), ended]
        turns = sum(isinstance(entry, Replied) for entry in entries)
        cost = sum(charge.cost for charge in charged)
        totals = Totals(status=ended.status, reason=ended.reason, turns=turns, cost=cost, due_at=None)
        return Append(
            run_id=run_id,
            token=token,
            seq=0,
            entries=list(map(encode, entries)),
            at=at,
            totals=totals,
            creates=(started, prompt),
            blobs=blobs,
            releases=True,
            charges=[replace(charge, day=int(at // DAY)) for charge in charged],
        )

    for start in range(0, runs, 500):
        for result in store.append([again(number) for number in range(start, min(runs, start + 500))]):
            if isinstance(result, Exception):
                raise result
    store.drop_token(token)
    return store


def _measures(store: Store, location: str) -> dict[str, Callable[[], object]]:
    def page(**filters: object) -> Callable[[], object]:
        return lambda: list(islice(store.runs(**filters), PAGE))

    def command(*words: str) -> Callable[[], object]:
        line = [sys.executable, "-m", "goppi", *words]
        return partial(
            subprocess.run, line, env=os.environ | {"GOPPI_STORE": location}, capture_output=True, check=True
        )

    return {
        "list": page(),
        "list, with children": page(children=True),
        "list, far down": page(before=next(islice(store.runs(), SMALL // 2, None)).id),
        "list by agent": page(agent="support"),
        "list by rare agent": page(agent="rare"),
        "list by rare status": page(status="failed"),
        "list by rare owner": page(owner="rare"),
        "list, no match": page(agent="support", status="failed"),
        "search, common words": page(text="customer refund"),
        "search, Korean": page(text="환불은"),
        "search, rare word": page(text="고삐를"),
        "search, one run": page(text="ticket 1000500"),
        "search, no match": page(text="ticket zebra"),
        "search, rare status": page(text="ticket", status="failed"),
        "spending": store.spending,
        "spending of an owner": partial(store.spending, owner="rare"),
        "costliest": partial(store.costliest, 10),
        "goppi runs": command("runs"),
        "goppi runs --search": command("runs", "--search", "환불"),
        "goppi cost": command("cost"),
    }


def _milliseconds(work: Callable[[], object]) -> float:
    """The mean of as many calls as fill a twentieth of a second, and at least one."""
    start, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 0.05 or not calls:
        work()
        calls += 1
    return 1000 * seconds / calls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-r", "--repeats", type=int, default=7, help="rounds; the median is shown")
    parser.add_argument("--runs", type=int, default=LARGE, help="the size of the large store")
    parser.add_argument("--stores", nargs=2, metavar="URL", help="two empty PostgreSQL databases, in place of files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subjects = []
        for runs, location in zip((SMALL, args.runs), args.stores or [f"{folder}/{n}.db" for n in "ab"], strict=True):
            store = build(location, runs)
            start = time.perf_counter()
            store.index()
            print(f"Indexing {runs:,} runs, once: {time.perf_counter() - start:.2f} s")
            if args.stores:
                store.database.change("ANALYZE")  # As autovacuum does within a minute.
            subjects.append(_measures(store, location))
        rows = []
        for name in subjects[0]:
            rounds = [[{"ms": _milliseconds(measures[name])} for measures in subjects] for _ in range(args.repeats)]
            small, large = map(list, zip(*rounds, strict=True))
            times = [f"{report.figure(tries, 'ms').value:.2f}" for tries in (small, large)]
            rows.append([name, *times, *report.verdict(name, report.ratio(large, small, "ms"), under=MOST_TIMES)[1:]])
    print("\nThe model is simulated. Medians, in milliseconds.\n")
    print(report.table(["", f"{SMALL:,} runs", f"{args.runs:,} runs", "ratio", "by round", "target", ""], rows))
    return int(any(row[-1] == "missed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
