"""A case from a real run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from goppi.core.entries import Entry, Resumed, Started
from goppi.core.errors import Conflict, SetupError
from goppi.core.run import Call
from goppi.core.state import State
from goppi.core.values import Json
from goppi.evals import files
from goppi.evals.expectations import Expect
from goppi.evals.fields import Bare, read_text, yaml_documents
from goppi.evals.patterns import composed, without_prose
from goppi.evals.recording import RAN, Recording
from goppi.evals.suite import case_fields, is_json_lines, recording_path
from goppi.runtime.builtin_tools import reader, searcher
from goppi.store.base import Store
from goppi.text.display import CONTROLS

_DUMPER = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper


class Draft:
    """Unless it is told what to `expect`, it expects what the run did; of a run that did not finish, that it does."""

    def __init__(self, store: Store, run_id: str, name: str | None, expect: str | None, folder: Path) -> None:
        stored = store.load(run_id)
        if stored.started.kind != "agent":
            raise SetupError(f"{run_id} is a {stored.started.kind}; give one of its runs.")
        if stored.is_claimed:
            raise Conflict(f"Run {run_id} is still running; wait for it, or cancel it.")
        recording, state = Recording.of(store, run_id), stored.state()
        starts = [entry for entry in recording.journals[run_id] if isinstance(entry, Started)]
        if state.started.withheld:
            raise SetupError(f"A hook denied the prompt of run {run_id}, so it was not stored; write the case by hand.")
        entries = recording.journals[run_id]
        *earlier, last = [_message(each) for each in entries if isinstance(each, Started | Resumed) and each.prompt]
        calls = list(_calls(recording, run_id))
        self.name = composed((name or run_id).strip())
        # A fork went on from the middle of another run, which no case does.
        self.recording = None if any(start.base and start.base.fork for start in starts) else recording
        self.case: Json = {"name": self.name} | ({"earlier": earlier} if earlier else {}) | last
        self.case |= {"owner": state.started.owner} if state.started.owner else {}
        self.case["expect"] = _as_given(expect, folder) if expect is not None else _as_it_went(state)
        if approvals := [approval for call in calls for approval in _approvals(call)]:
            self.case["approvals"] = approvals
        own = (reader().name, searcher().name)
        ran = [call for call in calls if call.outcome in RAN and not call.child and call.name not in own]
        self.case["tools"] = [_stub(recording, call) for call in ran]

    def text(self, *, json_lines: bool, inline: bool, ascii: bool = False, indent: int = 0) -> str:
        case = self.case | ({"recording": self.recording.to_json()} if inline and self.recording else {})
        if json_lines:
            return CONTROLS.sub(lambda match: json.dumps(match[0])[1:-1], json.dumps(case, ensure_ascii=ascii)) + "\n"
        return re.sub(r"^(?=.)", " " * indent, as_yaml([case], ascii=ascii), flags=re.MULTILINE)

    def add_to(self, path: Path) -> None:
        before = read_text(path) if path.exists() else ""
        names = case_fields(before, path)
        if self.name in names:
            raise names[self.name].error(f"a case is named {self.name!r} already; give another --name")
        first_item = re.search(r"^( *)-(?!--)", before, re.MULTILINE)
        text = self.text(json_lines=is_json_lines(path), inline=False, indent=len(first_item[1]) if first_item else 0)
        text = "\n" * (bool(before) and not before.endswith("\n")) + text
        try:
            case_fields(before + text, path)
        except SetupError as error:
            raise SetupError(f"The case was not added, since the file would not read back: {error}") from None
        files.check_writable(path)
        if self.recording:
            files.write(recording_path(path, self.name), self.recording.to_json() + "\n", private=True)
        files.append_private(path, text)


def _message(start: Started | Resumed) -> Json:
    is_text = len(start.prompt) == 1 and start.prompt[0].keys() == {"type", "text"}
    prompt = start.prompt[0]["text"] if is_text else start.prompt
    return {"prompt": prompt} | ({"context": start.context} if start.context else {})


def _calls(recording: Recording, run_id: str) -> Iterator[Call]:
    state, runs = State(), []
    entries: list[Entry] = recording.journals.get(run_id, [])
    for entry in entries:
        state.apply(entry)
        if isinstance(entry, Started):
            runs.append(state.turns)
    for call in (call for turns in runs for turn in turns for call in turn.calls):
        yield call
        if call.child:
            yield from _calls(recording, call.child)


def _as_given(expect: str, folder: Path) -> Any:
    if len(documents := yaml_documents(expect, folder / "--expect")) != 1:
        raise SetupError("--expect takes YAML, such as '{contains: [refunded], max_turns: 5}'.")
    Expect.read(documents[0], {})
    return documents[0].data()


def _as_it_went(state: State) -> Json:
    if state.status not in ("done", "waiting"):
        return {"status": "done"}
    made = [call for turn in state.turns for call in turn.calls if call.outcome in RAN or call.needs]
    return {"status": state.status} | ({"calls": list(dict.fromkeys(call.name for call in made))} if made else {})


def _pattern(call: Call) -> Json:
    return {"tool": call.name} | ({"with": call.input} if call.input else {})


def _stub(recording: Recording, call: Call) -> Json:
    result = recording.result(call.outcome or "", call.result or "", call.stored)
    return _pattern(call) | {"error" if result.is_error else "result": result.value, "recorded": True}


def _approvals(call: Call) -> Iterator[Json]:
    pattern = {"tool": call.name} | ({"with": ids} if (ids := without_prose(call.input)) else {})
    for decision in call.decisions:
        if decision.verdict == "approved":
            yield pattern | {"answer": "approve"}
        elif decision.verdict == "denied":
            yield pattern | {"answer": "deny"} | ({"reason": decision.reason} if decision.reason else {})
    if call.needs == "approval":
        yield pattern | {"answer": "wait"}


def as_yaml(value: list[Json], *, ascii: bool) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=not ascii, sort_keys=False, width=2**30)


class _Dumper(_DUMPER):  # type: ignore[valid-type,misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, text: str) -> Any:
        if not text.replace("\n", "").isprintable():
            style = '"'
        elif "\n" in text:
            style = "|" if not text.endswith("\n") else '"'
        else:
            style = "'" if Bare(text).meaning() != text else ""
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_float(self, number: float) -> Any:
        """As JSON writes it. YAML takes 1e-07 for text, and would tag it if told that it is a number."""
        text = json.dumps(number)
        return yaml.ScalarNode(f"tag:yaml.org,2002:{'float' if '.' in text else 'str'}", text)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(float, _Dumper.represent_float)
