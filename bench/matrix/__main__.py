"""CPU a turn for every feature through every interface, at its usual size and at ten times that, beside the peers.

The interfaces are `run`, `arun`, `stream`, `astream`, `client=` (the SDK's client on aiohttp, through `astream`),
`goppi run` (the whole process, beside a script with each peer) and `goppi serve`. `cells.py` has the features, and
which of a feature's sizes grows. Growth is the CPU of the whole conversation, large over small, for ten times the work.
"""

import compileall
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import harness, report, venvs
from bench.harness import Json
from bench.matrix import model
from bench.matrix.cells import CELLS, REASONS, TIMES, Cell, sized

PEERS = {"sdk_loop": "floor", "sdk_runner": "sdk", "pydantic_ai": "pydantic_ai"}  # With their venvs.
MOST_GROWTH = 1.3 * TIMES
HEAD = ["cell", "grows", *("goppi ms", "best peer ms", "peer / goppi"), *("10x: goppi", "peer", "ratio"), "growth", ""]


def measure(python: Path, subject: str, cells: list[Cell], timeout: float, least_seconds: float = 0.15) -> Json:
    """One fresh process for all the cells. By cell and size: the figure, or what went wrong."""
    sizes = [(*cell, times) for cell in cells for times in (1, TIMES)]
    with tempfile.TemporaryDirectory() as workdir, model.serve() as url:
        job = {"subject": subject, "cells": sizes, "base_url": url, "workdir": workdir, "least_seconds": least_seconds}
        return harness.work(python, "bench.matrix.worker", job, timeout)


def contends(subject: str, cell: Cell, first: dict[str, list[Json]]) -> bool:
    """A peer that took over twice as long as the best, at both sizes, is not measured again."""
    for name in (f"{cell} x{times}" for times in (1, TIMES)):
        figures = {peer: found[name]["cpu_ms"] for peer, (found,) in first.items() if "cpu_ms" in found.get(name, ())}
        figures.pop("goppi", None)
        if subject == "goppi" or (subject in figures and figures[subject] <= 2 * min(figures.values())):
            return True
    return False


def row(cell: Cell, results: dict[str, list[Json]]) -> list[str]:
    """`results` has each subject's rounds. The last column says whether the cell meets its targets."""
    columns, totals, ahead = [str(cell), sized(cell.feature, 1).grows], [], False
    for times in (1, TIMES):
        name, figures = f"{cell} x{times}", {}
        for subject, rounds in results.items():
            tries = [each if "error" in each else each[name] for each in rounds if each.keys() & {"error", name}]
            if errors := [each["error"] for each in tries if "error" in each]:
                print(f"{name}, {subject}: {errors[0]}", file=sys.stderr)
                return [*columns[:2], *[""] * (len(HEAD) - 3), f"missed: {subject} failed"]
            if found := report.figure(tries, "cpu_ms"):
                figures[subject] = found.value
        own, best = figures.pop("goppi"), min(figures, key=figures.__getitem__, default=None)
        columns += [f"{own:.2f}", *([f"{figures[best]:.2f} {best}", f"{figures[best] / own:.1f}"] if best else "--")]
        totals.append(own * sized(cell.feature, times).requests)
        ahead |= bool(best and figures[best] < own)
    more_requests = sized(cell.feature, TIMES).requests / sized(cell.feature, 1).requests
    growth = totals[1] / totals[0] * TIMES / max(TIMES, more_requests)
    verdict = "met" if not ahead else "see below" if cell in REASONS else "missed: a peer is ahead"
    return [*columns, f"{growth:.1f}", "missed: growth" if growth > MOST_GROWTH else verdict]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("-k", "--only", nargs="+", default=[""], metavar="WORD", help="the cells with one of these")
    parser.add_argument("-p", "--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.set_defaults(timeout=900)
    args = parser.parse_args()
    cells = [cell for cell in CELLS if any(word in str(cell) for word in args.only)]
    if not cells:
        parser.error(f"no cell has such a word; they are: {'; '.join(map(str, CELLS))}")
    compileall.compile_dir(venvs.ROOT / "src", quiet=1)  # Workers write no bytecode.
    compileall.compile_dir(venvs.ROOT / "bench" / "matrix", quiet=1)
    pythons = {"goppi": Path(sys.executable)} | {peer: venvs.ready(PEERS[peer]) for peer in args.peers}

    def rounds(label: str, chosen: Callable[[str], list[Cell]], count: int) -> dict[str, list[Json]]:
        subjects = {name: partial(measure, pythons[name], name, chosen(name), args.timeout) for name in pythons}
        return harness.interleave(label, subjects, count)

    first = rounds("all cells", lambda _: cells, 1)
    later = rounds("again", lambda name: [cell for cell in cells if contends(name, cell, first)], args.repeats - 1)
    results = {name: first[name] + later[name] for name in pythons}
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    rows = [row(cell, results) for cell in cells]
    print(f"\nThe model is simulated. Medians of CPU a turn. Growth may be {MOST_GROWTH:g} at most.\n")
    print(report.table(HEAD, rows), end="\n\n")
    for cell, columns in zip(cells, rows, strict=True):
        if columns[-1] == "see below":
            print(f"- {cell}: {REASONS[cell]}")
    return int(any(columns[-1].startswith("missed") for columns in rows))


if __name__ == "__main__":
    sys.exit(main())
