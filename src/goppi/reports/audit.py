"""Every call that was not a read: who allowed it, and what became of it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from goppi.core.run import Run
from goppi.core.values import Effect, Json, encode

# Where a spreadsheet splits on semicolons or tabs, a cell also begins after one, or on a new line.
_FORMULA = re.compile(r'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|")*[=+\-@＝＋－＠])')


class AuditRow(msgspec.Struct, frozen=True):
    at: str
    run_id: str
    agent: str
    turn: int
    call_id: str
    tool: str
    effect: Effect
    input: Json
    repeat: bool
    decision: str | None
    decided_by: str | None
    decided_at: str | None
    reason: str | None
    settled_by: str | None
    outcome: str
    result: str
    parent: str | None  # The run above the one that made the call.
    child: str | None  # The subagent's run that the call started. Its own calls have rows of their own.


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")


def audit_rows(run: Run[Any]) -> Iterator[AuditRow]:
    for turn in run.turns:
        for call in turn.calls:
            # A subagent's effect is recorded only with its answer, but one that waits for a person belongs here.
            waits_below = call.child and any((below.run_id or "").startswith(call.child) for below in run.pending)
            effect = call.effect or ("write" if waits_below else "read")
            if effect == "read":
                continue
            decision = next((d for d in reversed(call.decisions) if d.verdict != "settled"), None)
            settlement = next((d for d in call.decisions if d.verdict == "settled"), None)
            if call.outcome:
                outcome: str = "stubbed" if call.stubbed else call.outcome
            elif settlement:
                outcome = "error" if settlement.is_error else "ok"
            elif waits_below and run.status == "waiting":
                outcome = "waiting"
            elif call.started_at or call.child:
                outcome = "running" if run.status == "running" and not call.needs else "unknown"
            else:
                outcome = "waiting" if call.needs and run.status == "waiting" else "not run"
            yield AuditRow(
                timestamp(call.started_at or turn.at),
                run.id,
                run.agent,
                turn.number,
                call.id,
                call.name,
                effect,
                call.input,
                call.repeat,
                decision.verdict if decision else None,
                decision.by if decision else None,
                timestamp(decision.at) if decision else None,
                "; ".join(d.reason for d in call.decisions if d.reason) or None,
                settlement.by if settlement else None,
                outcome,
                call.text,
                run.parent,
                call.child,
            )


def csv_lines(rows: Iterable[AuditRow], escape: Callable[[str], str] = str) -> Iterator[str]:
    """With an apostrophe before anything that a spreadsheet would take for a formula."""
    for values in itertools.chain([AuditRow.__struct_fields__], map(msgspec.structs.astuple, rows)):
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(_FORMULA.sub("'", escape(_text(value))) for value in values)
        yield line.getvalue()


def _text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else encode(value).decode()
