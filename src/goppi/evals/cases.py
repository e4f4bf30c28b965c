"""A case, and how a suite of them is read from a file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from goppi.core.errors import SetupError
from goppi.core.values import Json, digest
from goppi.evals.expectations import CallPattern, CheckFiles, Expect
from goppi.evals.syntax import Field, error_at, normalized, read_json_lines, read_yaml
from goppi.text.files import read_text
from goppi.tools.prompt import prompt_blocks

_MAX_NAME_LENGTH = 200
_REQUIRED_KEYS = ("name", "prompt", "expect")
_OPTIONAL_KEYS = ("context", "owner", "earlier", "tools", "approvals", "recording")


class Prompt(NamedTuple):
    content: list[Json]
    context: str | None


class StubResult(NamedTuple):
    """What a call gets when its tool does not run."""

    value: Any
    is_error: bool = False
    recorded: bool = False  # The model once saw this value, so it has already passed the `after_tool` hooks.


class Stub(NamedTuple):
    """An item of `tools`."""

    call: CallPattern
    result: StubResult


class Approval(NamedTuple):
    """An item of `approvals`."""

    call: CallPattern
    answer: str
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    prompts: list[Prompt]  # Those of `earlier` come first, and the case's own `prompt` is the last.
    owner: str | None
    stubs: list[Stub] | None  # None if the case has no `tools` key.
    approvals: list[Approval]
    expect: Expect
    recording: Field | None
    source: Field

    @property
    def call_patterns(self) -> list[CallPattern]:
        return [
            *(stub.call for stub in self.stubs or ()),
            *(approval.call for approval in self.approvals),
            *self.expect.call_patterns,
        ]


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def recording_path(suite: Path, name: str) -> Path:
    """The digest gives each name its own file, even on a file system that ignores upper and lower case."""
    words = "-".join(re.findall(r"\w+", name))[:50]
    return suite.with_name(f"{suite.stem}.recordings") / f"{words}-{digest(name)[:8]}.json".lstrip("-")


def load_suite(location: str | os.PathLike[str]) -> list[Case]:
    path = Path(location)
    fields = cases_by_name(read_text(path), path)
    if not fields:
        raise error_at(path, 1, "there are no cases; each needs a name, a prompt and expect")
    check_files: CheckFiles = {}
    return [_read_case(name, field, check_files) for name, field in fields.items()]


def cases_by_name(text: str, path: Path) -> dict[str, Field]:
    """Only the name and the top keys of each case are checked, so no file of checks is run."""
    if is_json_lines(path):
        fields = read_json_lines(text, path)
    else:
        fields = []
        for document in read_yaml(text, path):
            if not isinstance(document.value, list):
                raise document.error("a suite is a list: begin each case with `- name:`, or name JSON Lines *.jsonl")
            fields += document.value
    cases: dict[str, Field] = {}
    for field in fields:
        given = field.keys("a case", _REQUIRED_KEYS, _OPTIONAL_KEYS)["name"]
        name = normalized(given.not_null().text().strip())
        if len(name) > _MAX_NAME_LENGTH or "\n" in name:
            raise given.error(f"a name is one line of up to {_MAX_NAME_LENGTH} characters")
        if name in cases:
            raise given.error(f"the case on line {cases[name].line} is also named {name!r}")
        cases[name] = field
    return cases


def _read_case(name: str, source: Field, check_files: CheckFiles) -> Case:
    keys = source.mapping()
    not_null = {key: field for key, field in keys.items() if not field.is_null}

    def items(key: str) -> list[Field]:
        return not_null[key].items() if key in not_null and not_null[key].value != [] else []

    return Case(
        name=name,
        prompts=[*map(_read_earlier_prompt, items("earlier")), _read_prompt(keys)],
        owner=not_null["owner"].text() if "owner" in not_null else None,
        stubs=[_read_stub(item) for item in items("tools")] if "tools" in keys else None,
        approvals=[_read_approval(item) for item in items("approvals")],
        expect=Expect.read(keys["expect"], check_files),
        recording=not_null.get("recording"),
        source=source,
    )


def _read_earlier_prompt(field: Field) -> Prompt:
    if isinstance(field.value, str):
        return _read_prompt({"prompt": field})
    return _read_prompt(field.keys("an item of earlier", ["prompt"], ["context"]))


def _read_prompt(keys: dict[str, Field]) -> Prompt:
    prompt = keys["prompt"].not_null()
    content = prompt.data() if isinstance(prompt.value, list) else prompt.text()
    try:
        blocks = prompt_blocks(content)
    except SetupError as error:
        raise prompt.error(str(error)) from None
    context = keys.get("context")
    return Prompt(blocks, context.text() if context and not context.is_null else None)


def _read_stub(field: Field) -> Stub:
    call, keys = CallPattern.read(field, "an item of tools", ["result", "error", "recorded"])
    is_error = "error" in keys
    if is_error == ("result" in keys):
        raise field.error(f"{call.tool} needs either a result or an error")
    recorded = "recorded" in keys and keys["recorded"].choice(("true", "false")) == "true"
    given = keys["error" if is_error else "result"]
    is_text = is_error or (isinstance(given.value, str) and given.value.strip())
    value = given.text() if is_text else given.data()
    return Stub(call, StubResult(value, is_error=is_error, recorded=recorded))


def _read_approval(field: Field) -> Approval:
    call, keys = CallPattern.read(field, "an item of approvals", ["answer", "reason"])
    if "answer" not in keys:
        raise field.error(f"{call.tool} needs an answer: approve, deny or wait")
    reason = keys["reason"].text() if "reason" in keys else None
    return Approval(call=call, answer=keys["answer"].choice(("approve", "deny", "wait")), reason=reason)
