"""How the viewer's pages grow with the store, the run and the map.

Each figure is one request to a `goppi ui` process, from sending it to the last byte of the page, after one request
that is not timed: the first search of a store builds its index. A browser's own time is not counted.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import count
from urllib.parse import quote, urlsplit

from bench import large_store, report
from bench.harness import Json
from goppi import Agent, Limits
from goppi.store.locations import open_store
from goppi.testing import ScriptedModel, call

SHORT, LONG = 100, 1_000
MOST_TIMES_FOR_TEN = 10
Fetch = Callable[[str, str], Json]

# The address of each page, and words that a right answer has.
LISTS = {
    "list": ("/", "Older"),
    "list by rare status": ("/?status=failed", "고삐"),
    "search, common words": ("/?q=customer+refund", "Older"),
    "search, Korean": (f"/?q={quote('환불은')}", "Older"),
    "search, rare word": (f"/?q={quote('고삐를')}", "Handle ticket 1000000"),
    "inbox": ("/inbox", "No call waits"),
    "spend": ("/spend", "get_ticket"),
}


@contextmanager
def viewer(location: str) -> Iterator[Fetch]:
    command = [sys.executable, "-m", "goppi", "ui", "--no-browser", "--store", location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        address = urlsplit(process.stdout.readline().strip())

        def fetch(path: str, expected: str) -> Json:
            connection, start = HTTPConnection(address.netloc), time.perf_counter()
            connection.request("GET", path, headers={"authorization": f"Bearer {address.query.removeprefix('token=')}"})
            page = connection.getresponse().read()
            seconds = time.perf_counter() - start
            connection.close()
            if expected not in page.decode():
                sys.exit(f"{path} does not say {expected!r}.")
            return {"ms": 1000 * seconds, "kB": len(page) / 1000}

        try:
            yield fetch
        finally:
            process.terminate()


def long_run(location: str, turns: int) -> tuple[str, str]:
    numbers = count(1)
    model = ScriptedModel(
        lambda _: call("get_ticket", ticket_id=f"T-{number}") if (number := next(numbers)) < turns else "Done.",
        keeps_requests=False,
    )
    agent = Agent(tools=[large_store.get_ticket], client=model, store=location, limits=Limits(turns=turns, usd=None))
    return f"/run?id={agent.run('Go through the tickets').id}", f"#turn-{turns}"


def wide_map(location: str, items: int) -> tuple[str, str]:
    agent = Agent(client=ScriptedModel(lambda _: "Done.", keeps_requests=False), store=location)
    agent.map((f"Ticket {number}" for number in range(items)), run_id=f"map-{items}")
    return f"/run?id=map-{items}", f"{items:,} done"


def row(name: str, pair: list[Callable[[], Json]], repeats: int, under: float) -> list[str]:
    rounds = [[fetch() for fetch in pair] for _ in range(repeats + 1)][1:]
    small, large = map(list, zip(*rounds, strict=True))
    cells = [f"{report.figure(tries, 'ms').value:.1f} ms, {tries[0]['kB']:.0f} kB" for tries in (small, large)]
    return [name, *cells, *report.verdict(name, report.ratio(large, small, "ms"), under=under)[1:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-r", "--repeats", type=int, default=9, help="rounds; the median is shown")
    parser.add_argument("--runs", type=int, default=large_store.LARGE, help="the size of the large store")
    parser.add_argument("--items", type=int, default=10_000, help="the size of the large map")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        few, many, trees = (f"{folder}/{name}.db" for name in ("few", "many", "trees"))
        large_store.build(few, large_store.SMALL).index()
        large_store.build(many, args.runs).index()
        with viewer(few) as from_few, viewer(many) as from_many:
            for name, page in LISTS.items():
                pair = [partial(from_few, *page), partial(from_many, *page)]
                sizes = f"{large_store.SMALL:,} and {args.runs:,} runs"
                rows.append(row(f"{name}: {sizes}", pair, args.repeats, large_store.MOST_TIMES))
        pages = {
            f"run: {SHORT:,} and {LONG:,} turns": [long_run(trees, turns) for turns in (SHORT, LONG)],
            f"map: {args.items // 10:,} and {args.items:,} items": [wide_map(trees, args.items // n) for n in (10, 1)],
        }
        open_store(trees).index()  # Or the viewer would do it while it is timed.
        with viewer(trees) as fetch:
            for name, both in pages.items():
                rows.append(row(name, [partial(fetch, *page) for page in both], args.repeats, MOST_TIMES_FOR_TEN))
    print("\nThe model is simulated. Medians.\n")
    print(report.table(["page", "small", "large", "ratio", "by round", "target", ""], rows))
    return int(any(each[-1] == "missed" for each in rows))


if __name__ == "__main__":
    sys.exit(main())
