"""What the calls of one trial get in place of running, and how its approvals are answered."""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.evals.patterns import CallPattern, brief, without_prose
from goppi.evals.replay import Player
from goppi.evals.suite import Approval, Case, Result

T = TypeVar("T")
_PLACEHOLDER = Result("Done.")
_REFUSAL = Result("Not run: this call is not available.", is_error=True, recorded=True)


@dataclass
class _Stated:
    call: CallPattern
    result: Result


class Stubs:
    """Of the entries that fit a call, the first that has not been used answers it; after them all, the last again."""

    def __init__(self, case: Case, perform: Collection[str], player: Player | None) -> None:
        self.failures: list[str] = []
        self.notes: list[str] = []
        self._case, self.perform, self._player = case, perform, player
        self._stated: list[_Stated] = []
        self._recorded: defaultdict[str, deque[Result]] = defaultdict(deque)
        self._alike: defaultdict[str, deque[Result]] = defaultdict(deque)
        self._used: set[int] = set()
        for pattern, result in case.stubs or ():
            if result.recorded:
                input = pattern.source.mapping()["with"].data() if pattern.arguments else {}
                self._recorded[call_key(pattern.tool, input)].append(result)
                self._alike[call_key(pattern.tool, without_prose(input))].append(result)
            else:
                self._stated.append(_Stated(pattern, result))

    def result(self, run_id: str, call: Call) -> Result | None:
        """None if the tool itself is to run."""
        if call.name in self.perform:
            return None
        exact = self._recorded.get(call_key(call.name, call.input))
        if not exact and (stated := self._choose([stub for stub in self._stated if stub.call.matches(call)])):
            return stated.result
        if result := self._player.result(run_id, call.id) if self._player else None:
            return result
        if call.effect == "read" and not exact and not self._player:
            return None
        if results := exact or self._alike.get(call_key(call.name, without_prose(call.input))):
            return results.popleft() if len(results) > 1 else results[0]
        if self._case.stubs is None:
            self.notes.append(f'{call.name} was not run, and gave "Done."; state its result under tools')
            return _PLACEHOLDER
        self.failures.append(f"{call.name} was called with {brief(call.input)}, for which the case has no result")
        return _REFUSAL

    def approval(self, call: Call) -> Approval | None:
        return self._choose([approval for approval in self._case.approvals if approval.call.matches(call)])

    def _choose(self, entries: list[T]) -> T | None:
        entry = next((entry for entry in entries if id(entry) not in self._used), entries[-1] if entries else None)
        self._used.add(id(entry))
        return entry
