"""The audit lists every call that was not a read: who allowed it, and what became of it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from goppi.core.run import Call, Run, Turn
from goppi.core.values import Effect, Json, encode

# The places where a spreadsheet may see the start of a formula. Some spreadsheets split cells at semicolons or tabs,
# so a cell can also begin after one of those, or on a new line.
_FORMULA = re.compile(r'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|")*[=+\-@＝＋－＠])')


class AuditRow(msgspec.Struct, frozen=True, kw_only=True):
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
    parent: str | None  # The parent of the run that made the call.
    child: str | None  # The subagent's run that the call started. Its own calls have rows of their own.


def audit_rows(run: Run[Any]) -> Iterator[AuditRow]:
    for turn in run.turns:
        for call in turn.calls:
            # A subagent's effect is recorded only with its result, but one that waits for a person must be listed.
            effect = call.effect or ("write" if _subagent_waits(run, call) else "read")
            if effect != "read":
                yield _row(run, turn, call, effect)


def _row(run: Run[Any], turn: Turn, call: Call, effect: Effect) -> AuditRow:
    decision = next((each for each in reversed(call.decisions) if each.verdict != "settled"), None)
    settlement = next((each for each in call.decisions if each.verdict == "settled"), None)
    return AuditRow(
        at=timestamp(call.started_at or turn.at),
        run_id=run.id,
        agent=run.agent,
        turn=turn.number,
        call_id=call.id,
        tool=call.name,
        effect=effect,
        input=call.input,
        repeat=call.repeat,
        decision=decision.verdict if decision else None,
        decided_by=decision.by if decision else None,
        decided_at=timestamp(decision.at) if decision else None,
        reason="; ".join(each.reason for each in call.decisions if each.reason) or None,
        settled_by=settlement.by if settlement else None,
        outcome=_outcome(run, call),
        result=call.text,
        parent=run.parent,
        child=call.child,
    )


def _outcome(run: Run[Any], call: Call) -> str:
    match call.phase:
        case "finished":
            return "stubbed" if call.stubbed else str(call.outcome)
        case "decided" if call.decisions[-1].verdict == "settled":
            return "error" if call.decisions[-1].is_error else "ok"
        case "awaiting_approval" if run.status == "waiting":
            return "waiting"
        case "delegated" if run.status == "waiting" and _subagent_waits(run, call):
            return "waiting"
        case "started" | "delegated" if run.status == "running":
            return "running"
        case "started" | "delegated" | "awaiting_settlement":
            return "unknown"
    return "not run"


def _subagent_waits(run: Run[Any], call: Call) -> bool:
    """Whether the call's subagent, or a run below it, has a pending call. A subagent's id begins with its parent's."""
    return call.child is not None and any((pending.run_id or "").startswith(call.child) for pending in run.pending)


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")


def csv_lines(rows: Iterable[AuditRow], escape: Callable[[str], str] = str) -> Iterator[str]:
    """The header and the rows. An apostrophe is put before anything that a spreadsheet would run as a formula."""
    for values in itertools.chain([AuditRow.__struct_fields__], map(msgspec.structs.astuple, rows)):
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(_FORMULA.sub("'", escape(_cell(value))) for value in values)
        yield line.getvalue()


def _cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else encode(value).decode()
