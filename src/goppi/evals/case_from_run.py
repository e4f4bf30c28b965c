"""How `goppi case` writes a case from a stored run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from goppi.core.entries import Resumed, Started
from goppi.core.errors import Conflict, SetupError
from goppi.core.run import Call
from goppi.core.state import State
from goppi.core.values import Json
from goppi.evals.cases import cases_by_name, is_json_lines
from goppi.evals.expectations import Expect, without_prose
from goppi.evals.replay import TOOL_OUTCOMES, Recording
from goppi.evals.syntax import as_yaml, normalized, read_yaml
from goppi.runtime.builtin_tools import reader, searcher
from goppi.store.base import Store
from goppi.text import files
from goppi.text.display import CONTROLS


class CaseFromRun:
    """A new case, with its recording.

    Args:
        expect: The case's `expect` as YAML. By default it expects the run's status and the tools that it called.
        folder: The suite's folder, where the paths of checks start.
    """

    def __init__(self, store: Store, run_id: str, name: str | None, expect: str | None, folder: Path) -> None:
        stored = store.load(run_id)
        if stored.started.kind != "agent":
            raise SetupError(f"{run_id} is a {stored.started.kind}; give one of its runs.")
        if stored.is_claimed:
            raise Conflict(f"Run {run_id} is still running; wait for it, or cancel it.")
        state = stored.state()
        if state.started.withheld:
            raise SetupError(f"A hook denied the prompt of run {run_id}, so it was not stored; write the case by hand.")
        recording = Recording.of(store, run_id)
        journal = recording.journals[run_id]
        # A fork begins in the middle of another run. No case can do that, so a fork cannot be replayed.
        has_fork = any(isinstance(entry, Started) and entry.base and entry.base.fork for entry in journal)
        self.recording = None if has_fork else recording
        self.name = normalized((name or run_id).strip())

        *earlier, last = [_prompt(entry) for entry in journal if isinstance(entry, Started | Resumed) and entry.prompt]
        calls = list(_calls(recording, run_id))
        self.case: Json = {"name": self.name}
        if earlier:
            self.case["earlier"] = earlier
        self.case |= last
        if state.started.owner:
            self.case["owner"] = state.started.owner
        self.case["expect"] = _default_expect(state) if expect is None else _read_expect(expect, folder)
        if approvals := [approval for call in calls for approval in _approvals(call)]:
            self.case["approvals"] = approvals
        self.case["tools"] = [_stub(recording, call) for call in calls if _needs_stub(call)]

    def text(self, *, json_lines: bool, inline: bool, ascii: bool = False, indent: int = 0) -> str:
        """With `inline`, the recording is inside the case."""
        case = dict(self.case)
        if inline and self.recording:
            case["recording"] = self.recording.to_json()
        if json_lines:
            return CONTROLS.sub(lambda match: json.dumps(match[0])[1:-1], json.dumps(case, ensure_ascii=ascii)) + "\n"
        return re.sub(r"^(?=.)", " " * indent, as_yaml([case], ascii=ascii), flags=re.MULTILINE)

    def add_to(self, path: Path) -> None:
        suite = files.read_text(path) if path.exists() else ""
        if same_name := cases_by_name(suite, path).get(self.name):
            raise same_name.error(f"a case is named {self.name!r} already; give another --name")
        first_item = re.search(r"^( *)-(?!--)", suite, re.MULTILINE)
        text = self.text(json_lines=is_json_lines(path), inline=False, indent=len(first_item[1]) if first_item else 0)
        if suite and not suite.endswith("\n"):
            text = "\n" + text
        try:
            cases_by_name(suite + text, path)
        except SetupError as error:
            raise SetupError(f"The case was not added, since the file would not be valid with it: {error}") from None
        files.check_writable(path)
        if self.recording:
            self.recording.save(path, self.name)
        files.append_private(path, text)


def _prompt(entry: Started | Resumed) -> Json:
    is_text = len(entry.prompt) == 1 and entry.prompt[0].keys() == {"type", "text"}
    prompt = entry.prompt[0]["text"] if is_text else entry.prompt
    return {"prompt": prompt} | ({"context": entry.context} if entry.context else {})


def _calls(recording: Recording, run_id: str) -> Iterator[Call]:
    """The calls of every run in the conversation. A subagent's calls follow the call that started it."""
    state = State()
    turns_of_runs = []
    for entry in recording.journals.get(run_id, []):
        state.apply(entry)
        if isinstance(entry, Started):
            turns_of_runs.append(state.turns)  # Each run gets a new list, which the later entries fill.
    for call in (call for turns in turns_of_runs for turn in turns for call in turn.calls):
        yield call
        if call.child:
            yield from _calls(recording, call.child)


def _read_expect(expect: str, folder: Path) -> Any:
    if len(documents := read_yaml(expect, folder / "--expect")) != 1:
        raise SetupError("--expect takes YAML, such as '{contains: [refunded], max_turns: 5}'.")
    Expect.read(documents[0], {})  # This raises if it is not valid.
    return documents[0].data()


def _default_expect(state: State) -> Json:
    if state.status not in ("done", "waiting"):  # The run went wrong, so the case must fail until the agent is fixed.
        return {"status": "done"}
    names = [call.name for turn in state.turns for call in turn.calls if call.outcome in TOOL_OUTCOMES or call.needs]
    return {"status": state.status} | ({"calls": list(dict.fromkeys(names))} if names else {})


def _call_pattern(tool: str, arguments: Json) -> Json:
    return {"tool": tool} | ({"with": arguments} if arguments else {})


def _needs_stub(call: Call) -> bool:
    return call.outcome in TOOL_OUTCOMES and not call.child and call.name not in (reader().name, searcher().name)


def _stub(recording: Recording, call: Call) -> Json:
    result = recording.result(call.outcome or "", call.result or "", call.stored)
    key = "error" if result.is_error else "result"
    return _call_pattern(call.name, call.input) | {key: result.value, "recorded": True}


def _approvals(call: Call) -> Iterator[Json]:
    pattern = _call_pattern(call.name, without_prose(call.input))
    for decision in call.decisions:
        if decision.verdict == "approved":
            yield pattern | {"answer": "approve"}
        elif decision.verdict == "denied":
            yield pattern | {"answer": "deny"} | ({"reason": decision.reason} if decision.reason else {})
    if call.needs == "approval":
        yield pattern | {"answer": "wait"}
