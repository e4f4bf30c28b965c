"""YAML and JSON Lines as values that know their line. A bare word or number stays the text that was written.

YAML itself would read `no` as false, `010` as 8 and `1.10` as 1.1, and keep only the last of two equal keys.
"""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from goppi.core.errors import SetupError
from goppi.core.values import well_formed

MAX_BYTES = 256 * 2**20
_MAX_DEPTH = 100
_MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 100  # A long text counts as several values, since each alias of it becomes a copy.
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.I | re.ASCII)
_ESCAPE = re.compile(r"(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\.", re.I)
_PASTED_SPACE = re.compile("[\xa0\u3000]")
_THOUSANDS, _NUMBER_SIGN = re.compile(r"[0-9],[0-9]{3}(?![0-9])"), re.compile(r" #[0-9]")
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class Bare(str):
    """Written without quotes, so it may also mean a number, true, false or null."""

    def meaning(self) -> Any:
        return json.loads(self.lower()) if _JSON_SCALAR.fullmatch(self) else str(self)


@dataclass(slots=True)
class Field:
    value: "str | list[Field] | dict[str, Field]"
    file: Path
    line: int
    name: str = "the value"
    size: int = 1  # With all the values in it, however many are aliases.
    cut: str | None = None  # How YAML has probably cut its text short.
    height: int = 0  # How many levels of values it has below it, aliases included.

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.file}, line {self.line}: {problem}.")

    @property
    def is_null(self) -> bool:
        return isinstance(self.value, Bare) and self.value in ("", "null", "~")

    def check_whole(self) -> None:
        if self.cut:
            raise self.error(f"{self.value!r:.60} ends at {self.cut}; put it all in quotes, or a space after that sign")

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{self.name} must be text; put it in quotes if it has a colon or brackets")
        self.check_whole()
        if not self.value.strip():
            raise self.error(f"{self.name} is empty")
        return str(self.value)

    def choice(self, allowed: Collection[str]) -> str:
        if (text := self.text()) not in allowed:
            raise self.error(f"{self.name} cannot be {text!r:.60}; {suggestion(text, allowed)}")
        return text

    def number(self, *, whole: bool = False) -> float:
        try:
            number = float(self.text())
        except ValueError:
            number = math.nan
        if not 0 <= number < math.inf or (whole and not number.is_integer()):
            kind = "a whole number such as 5000" if whole else "a number such as 0.05"
            raise self.error(f"{self.name} must be {kind}, not {self.value!r:.60}")
        return number

    def items(self) -> "list[Field]":
        """One item may stand for a list of one."""
        items = self.value if isinstance(self.value, list) else [self]
        if not items or self.is_null:
            raise self.error(f"{self.name} is empty")
        return items

    def mapping(self) -> "dict[str, Field]":
        if not isinstance(self.value, dict):
            raise self.error(f"{self.name} is empty" if self.is_null else f"{self.name} must have keys and values")
        return self.value

    def keys(self, what: str, required: Collection[str], optional: Collection[str] = ()) -> "dict[str, Field]":
        known = [*required, *optional]
        if not isinstance(self.value, dict):
            problem = "is empty" if self.is_null else "must have keys and values"
            raise self.error(f"{what} {problem}; its keys are {', '.join(known)}")
        for key, field in self.value.items():
            if key not in known:
                raise field.error(f"{what} has no key {key!r:.60}; {suggestion(key, known)}")
        if missing := [key for key in required if key not in self.value]:
            raise self.error(f"{what} needs {' and '.join(missing)}")
        return self.value

    def data(self, *, keep_bare: bool = False) -> Any:
        """As JSON values. A bare number becomes one only if that loses nothing of how it was written."""
        if isinstance(self.value, list):
            return [item.data(keep_bare=keep_bare) for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.data(keep_bare=keep_bare) for key, item in self.value.items()}
        if not isinstance(self.value, Bare):
            return self.value
        bare = self.value if self.value not in ("", "~") else Bare("null")
        if keep_bare:
            return bare
        return bare.meaning() if json.dumps(bare.meaning()) == bare.lower() else str(bare)


def suggestion(word: str, known: Iterable[str]) -> str:
    names = list(known)
    if close := difflib.get_close_matches(word[:100].lower(), names, 1):
        return f"did you mean {close[0]!r}? If not, choose from {', '.join(names[:30])}"
    return f"choose from {', '.join(names[:30])}" if names else "there is none to choose from"


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SetupError(f"{path} is over the limit of {MAX_BYTES // 2**20} MB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


def json_lines(text: str, path: Path) -> list[Field]:
    def wrap(value: Any, name: str = "the value", depth: int = 0) -> Field:
        field = Field("", path, number, name)
        if depth > _MAX_DEPTH:
            raise field.error("it is nested too deeply")
        if isinstance(value, tuple):
            field.value = {}
            for key, item in value:
                _put(field.value, well_formed(key), wrap(item, key, depth + 1))
        elif isinstance(value, list):
            field.value = [wrap(item, name, depth + 1) for item in value]
        elif isinstance(value, str):
            field.value = value if isinstance(value, Bare) else well_formed(value)
        else:
            field.value = Bare(json.dumps(value))
        return field

    fields = []
    for number, line in enumerate(text.split("\n"), 1):  # Not `splitlines`, which also splits inside JSON's strings.
        try:
            if line.strip():
                fields.append(wrap(json.loads(line, object_pairs_hook=tuple, parse_int=Bare, parse_float=Bare)))
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}; each line must be one whole JSON object"
            raise Field("", path, number).error(problem) from None
        except RecursionError:
            raise Field("", path, number).error("it is nested too deeply") from None
    return fields


def yaml_documents(text: str, path: Path) -> list[Field]:
    if path.suffix.lower() == ".json":  # JSON escapes an emoji as two halves, which YAML refuses.
        text = _ESCAPE.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text)
    try:
        return _Composer(text, path).documents()
    except yaml.MarkedYAMLError as error:
        line, began = error.problem_mark.line + 1 if error.problem_mark else 1, error.context_mark
        context = f" {error.context} from line {began.line + 1}" if began else ""
        hint = "indent with spaces, and put text that has any of : # [ { * & in quotes"
        for number, near in list(enumerate(text.split("\n", line)[:line], 1))[-2:]:
            if space := _PASTED_SPACE.search(near):
                hint = f"line {number} has U+{ord(space[0]):04X}, which only looks like a space; else {hint}"
        raise Field("", path, line).error(f"{error.problem}{context}; {hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise Field("", path, line).error(f"YAML cannot hold the character U+{error.character:04X}") from None


class _Composer:
    def __init__(self, text: str, path: Path) -> None:
        self._text, self._path = text, path
        self._events: Any = yaml.parse(text, _LOADER)
        self._anchors: dict[str, Field] = {}
        self._aliased = 0

    def documents(self) -> list[Field]:
        nodes = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        return [field for event in nodes if not (field := self._node(event, "the value", 0)).is_null]

    def _node(self, event: Any, name: str, depth: int) -> Field:
        field = Field("", self._path, event.start_mark.line + 1, name)
        if isinstance(event, yaml.AliasEvent):
            if not (found := self._anchors.get(str(event.anchor))):
                raise field.error(f"*{event.anchor} refers to nothing; put text that begins with * in quotes")
            self._aliased += found.size
            if self._aliased > _MAX_ALIASED_VALUES:
                raise field.error(f"aliases repeat more than {_MAX_ALIASED_VALUES:,} values, or as much text")
            if depth + found.height > _MAX_DEPTH:
                raise field.error("it is nested too deeply")
            return replace(found, line=field.line, name=name)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise field.error("tags have no meaning here; put text that begins with ! in quotes")
        if depth > _MAX_DEPTH:
            raise field.error("it is nested too deeply")
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(field, event)
            field.size += len(field.value) // _CHARACTERS_PER_VALUE
        elif isinstance(event, yaml.SequenceStartEvent):
            field.value = [self._node(item, name, depth + 1) for item in self._until_end()]
            _measure(field, field.value)
        else:
            field.value = self._mapping(depth + 1)
            field.size += sum(map(len, field.value)) // _CHARACTERS_PER_VALUE
            _measure(field, field.value.values())
        if event.anchor:
            self._anchors[event.anchor] = field
        return field

    def _scalar(self, field: Field, event: Any) -> None:
        if event.style or event.tag:
            field.value = event.value
            return
        field.value, end = Bare(event.value.strip()), event.end_mark.index  # YAML keeps a pasted no-break space.
        if _NUMBER_SIGN.match(self._text, end):
            field.cut = "a #, which begins a comment"
        elif _THOUSANDS.match(self._text, end - 1):
            field.cut = "a comma, which parts items"

    def _mapping(self, depth: int) -> dict[str, Field]:
        own: dict[str, Field] = {}
        merged: dict[str, Field] = {}
        for event in self._until_end():
            key = self._node(event, "a key", depth)
            name = str(key.value) if isinstance(key.value, str) else key.text()
            value = self._node(next(self._events), name, depth)
            value.line = key.line
            value.check_whole()
            if name == "<<" and isinstance(key.value, Bare):
                for source in value.items():
                    merged = source.mapping() | merged
            else:
                _put(own, name, value)
        return merged | own

    def _until_end(self) -> Iterable[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _measure(field: Field, items: Collection[Field]) -> None:
    field.size += sum(item.size for item in items)
    field.height = 1 + max((item.height for item in items), default=0)


def _put(mapping: dict[str, Field], key: str, value: Field) -> None:
    if key in mapping:
        raise value.error(f"the key {key!r:.60} is given twice; it is also on line {mapping[key].line}")
    mapping[key] = value
