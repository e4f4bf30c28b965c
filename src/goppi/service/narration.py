"""A journal told as server-sent events.

An event that comes from an entry is numbered by its place in the telling, so an id means the same in every process
and after every restart. Text has no id; joined, and begun again at each `retry`, it is the text of the next `turn`.
"""

from collections.abc import Iterable

from msgspec.structs import asdict

from goppi.core import entries as e
from goppi.core.values import Json, encode, text_of
from goppi.service.following import Step
from goppi.service.scheduling import Delta

_REDONE = ("cut", "off_schema", "answer")  # A request after one of these is for a reply in its place.


class Narrator:
    def __init__(self, run_id: str, after: int) -> None:
        self._run_id, self._after = run_id, after
        self._count = self._turns = 0
        self._frames: list[bytes] = []
        self._names: dict[str, str] = {}
        self._verdict: e.Verdict | None = None
        self._told = {"text": 0, "thinking": 0}
        self._unsent: list[Delta] = []
        self._may_have_text = after > 0  # From before the reader lost its connection.
        self.ended: e.Ended | None = None  # The last entry, if it is one. It is told once we know what follows.

    @property
    def has_told_the_end(self) -> bool:
        return self._count + bool(self.ended) <= self._after

    def tell(self, steps: Iterable[Step]) -> bytes:
        for step in steps:
            if isinstance(step, Delta):
                if step.offset == self._told[step.kind]:
                    self._told[step.kind] += len(step.text)
                    if self._unsent and self._unsent[0].kind != step.kind:
                        self._send_deltas()
                    self._unsent.append(step)
            else:
                self._send_deltas()
                self._entry(step)
        self._send_deltas()
        return self._flush()

    def end(self, run: Json) -> bytes:
        """A run whose process died has no entry for its end, so that gets no id."""
        if self.ended:
            self._numbered("end", {"run": run})
        else:
            self._frames.append(_frame("end", {"run": run}))
        return self._flush()

    def _entry(self, entry: e.Entry) -> None:
        if self.ended:
            self._numbered("pause", {"status": self.ended.status, "reason": self.ended.reason})
        self.ended, turn = None, self._turns
        match entry:
            case e.Asked():
                if self._verdict in _REDONE:
                    self._numbered("retry", {"turn": turn, "reason": "the reply is asked for again"})
                self._verdict = None
            case e.Replied():
                self._replied(entry)
            case e.CallFinished():
                result = {"id": entry.call, "name": self._names.get(entry.call), "result": entry.content}
                self._numbered(
                    "tool_result", result | {"outcome": entry.outcome, "seconds": entry.seconds, "turn": turn}
                )
            case e.Started():
                self._numbered("start", {"run_id": self._run_id})
            case e.RequestFailed():
                self._told = {"text": 0, "thinking": 0}
                self._numbered("retry", {"turn": turn + 1, "reason": entry.error})
            case e.Decided():
                self._numbered("decision", {"id": entry.call, "verdict": entry.verdict, "by": entry.by})
            case e.Compacted():
                self._numbered("compaction", {"cost": entry.cost})
            case e.Ended():
                self.ended = entry

    def _replied(self, entry: e.Replied) -> None:
        text = text_of(entry.content)
        if rest := text[self._told["text"] :]:
            self._text("text", rest)
        self._told, self._verdict = {"text": 0, "thinking": 0}, entry.verdict
        self._turns = turn = self._turns + 1
        bill = {"usage": asdict(entry.usage), "cost": entry.cost, "latency": entry.seconds}
        self._numbered("turn", {"turn": turn, "stop_reason": entry.stop_reason, "text": text, **bill})
        for block in entry.content if entry.verdict == "calls" else ():
            if block["type"] == "tool_use":
                self._names[block["id"]] = block["name"]
                call = {"id": block["id"], "name": block["name"], "input": block["input"], "turn": turn}
                self._numbered("tool_call", call)

    def _send_deltas(self) -> None:
        if self._unsent:
            self._text(self._unsent[0].kind, "".join([delta.text for delta in self._unsent]))
            self._unsent.clear()

    def _text(self, kind: str, text: str) -> None:
        if self._count < self._after:
            return
        if self._may_have_text:
            self._may_have_text = False
            self._frames.append(_frame("retry", {"turn": self._turns + 1, "reason": "reconnected"}))
        self._frames.append(_frame(kind, {"text": text, "turn": self._turns + 1}))

    def _numbered(self, kind: str, fields: Json) -> None:
        self._count += 1
        if self._count > self._after:
            self._may_have_text = False
            self._frames.append(b"id: %d\n" % self._count + _frame(kind, fields))

    def _flush(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)


def _frame(kind: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
