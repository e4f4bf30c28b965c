"""A file of cases."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goppi.core.errors import SetupError
from goppi.core.values import Json, digest
from goppi.evals.expectations import Expect, Modules
from goppi.evals.fields import Field, json_lines, read_text, yaml_documents
from goppi.evals.patterns import CallPattern, composed
from goppi.tools.prompt import prompt_blocks

MAX_NAME_LENGTH = 200
_OPTIONAL = ("context", "owner", "earlier", "tools", "approvals", "recording")


@dataclass(frozen=True)
class Message:
    prompt: list[Json]
    context: str | None


@dataclass(frozen=True)
class Result:
    """What a call gets in place of running."""

    value: Any
    is_error: bool = False
    recorded: bool = False  # It is what the model once saw, so `after_tool` hooks have had their turn.


@dataclass(frozen=True)
class Approval:
    call: CallPattern
    answer: str
    reason: str | None


@dataclass(frozen=True)
class Case:
    name: str
    messages: list[Message]  # The last is its prompt.
    owner: str | None
    stubs: list[tuple[CallPattern, Result]] | None  # None if it has no `tools`.
    approvals: list[Approval]
    expect: Expect
    recording: Field | None
    source: Field

    @property
    def patterns(self) -> list[CallPattern]:
        stubbed = [pattern for pattern, _ in self.stubs or ()]
        return [*stubbed, *(approval.call for approval in self.approvals), *self.expect.patterns]


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def recording_path(suite: Path, name: str) -> Path:
    """The digest keeps names apart, also where the file system ignores case."""
    hint = "-".join(re.findall(r"\w+", name))[:50]
    return suite.with_name(f"{suite.stem}.recordings") / f"{hint}-{digest(name)[:8]}.json".lstrip("-")


def load_suite(location: str | os.PathLike[str]) -> list[Case]:
    path, modules = Path(location), Modules()
    if not (cases := [_case(field, modules) for field in case_fields(read_text(path), path).values()]):
        raise SetupError(f"{path}, line 1: there are no cases; each needs a name, a prompt and expect.")
    return cases


def case_fields(text: str, path: Path) -> dict[str, Field]:
    """By name."""
    fields = json_lines(text, path) if is_json_lines(path) else []
    for document in () if is_json_lines(path) else yaml_documents(text, path):
        if not isinstance(document.value, list):
            raise document.error("a suite is a list: begin each case with `- name:`, or name JSON Lines *.jsonl")
        fields += document.value
    named: dict[str, Field] = {}
    for field in fields:
        given = field.keys("a case", ["name", "prompt", "expect"], _OPTIONAL)["name"]
        name = composed(_stated(given).text().strip())
        if len(name) > MAX_NAME_LENGTH or "\n" in name:
            raise given.error(f"a name is one line of up to {MAX_NAME_LENGTH} characters")
        if name in named:
            raise given.error(f"the case on line {named[name].line} is also named {name!r}")
        given.value, named[name] = name, field
    return named


def _case(source: Field, modules: Modules) -> Case:
    keys = source.mapping()
    optional = {key: keys[key] for key in _OPTIONAL if key in keys and not keys[key].is_null}
    listed = {key: value.items() for key, value in optional.items() if value.value != []}
    earlier = [_earlier(item) for item in listed.get("earlier", ())]
    return Case(
        name=keys["name"].text(),
        messages=[*earlier, _message(keys)],
        owner=optional["owner"].text() if "owner" in optional else None,
        stubs=[_stub(item) for item in listed.get("tools", ())] if "tools" in keys else None,
        approvals=[_approval(item) for item in listed.get("approvals", ())],
        expect=Expect.read(keys["expect"], modules),
        recording=optional.get("recording"),
        source=source,
    )


def _stated(field: Field) -> Field:
    if field.is_null:
        raise field.error(f"{field.name} is empty")
    return field


def _earlier(field: Field) -> Message:
    is_text = isinstance(field.value, str)
    return _message({"prompt": field} if is_text else field.keys("an item of earlier", ["prompt"], ["context"]))


def _message(keys: dict[str, Field]) -> Message:
    prompt, context = _stated(keys["prompt"]), keys.get("context")
    content = prompt.data() if isinstance(prompt.value, list) else prompt.text()
    try:
        blocks = prompt_blocks(content)
    except SetupError as error:
        raise prompt.error(str(error)) from None
    return Message(blocks, context.text() if context and not context.is_null else None)


def _stub(field: Field) -> tuple[CallPattern, Result]:
    pattern, keys = CallPattern.read(field, "an item of tools", ["result", "error", "recorded"])
    if ("result" in keys) == ("error" in keys):
        raise field.error(f"{pattern.tool} needs either a result or an error")
    given = keys.get("result") or keys["error"]
    is_text = "error" in keys or (isinstance(given.value, str) and given.value.strip())
    recorded = "recorded" in keys and keys["recorded"].choice(("true", "false")) == "true"
    return pattern, Result(given.text() if is_text else given.data(), "error" in keys, recorded)


def _approval(field: Field) -> Approval:
    pattern, keys = CallPattern.read(field, "an item of approvals", ["answer", "reason"])
    if "answer" not in keys:
        raise field.error(f"{pattern.tool} needs an answer: approve, deny or wait")
    reason = keys["reason"].text() if "reason" in keys else None
    return Approval(pattern, keys["answer"].choice(("approve", "deny", "wait")), reason)
