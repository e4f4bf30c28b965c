"""The syntax of suites and baselines: YAML and JSON Lines, read into values that know their file and line.

A word or number without quotes stays the text that was written. An ordinary YAML loader would read `no` as false,
`010` as 8 and `1.10` as 1.1, and would keep only the last of two equal keys.
"""

import difflib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from goppi.core.errors import SetupError
from goppi.core.values import Json, well_formed

_MAX_DEPTH = 100
_MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 100  # A long text counts as several values, since each alias of it becomes a copy.
_TOO_DEEP = "it is nested too deeply"
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.I | re.ASCII)
_ESCAPE = re.compile(r"(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\.", re.I)
_PASTED_SPACE = re.compile("[\xa0\u3000]")
_THOUSANDS = re.compile(r"[0-9],[0-9]{3}(?![0-9])")
_NUMBER_SIGN = re.compile(r" #[0-9]")
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_DUMPER = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper


class Bare(str):
    """Text that was written without quotes, so it may also mean a number, true, false or null."""

    def meaning(self) -> Any:
        return json.loads(self.lower()) if _JSON_SCALAR.fullmatch(self) else str(self)


@dataclass(slots=True)
class Field:
    """One value in a file. Each method that reads it raises a `SetupError` that names the file and the line."""

    value: str | list[Field] | dict[str, Field]
    file: Path
    line: int
    name: str = "the value"  # Errors call it this. It is usually the value's key.
    size: int = 1  # How many values it has once all aliases are expanded.
    height: int = 0  # How many levels it has below it once all aliases are expanded.
    cut_at: str | None = None  # Names the sign at which YAML has probably ended the text too early.

    def error(self, problem: str) -> SetupError:
        return error_at(self.file, self.line, problem)

    @property
    def is_null(self) -> bool:
        return isinstance(self.value, Bare) and self.value in ("", "null", "~")

    def not_null(self) -> Field:
        if self.is_null:
            raise self.error(f"{self.name} is empty")
        return self

    def check_not_cut(self) -> None:
        if self.cut_at:
            advice = "put it all in quotes, or put a space after that sign"
            raise self.error(f"{self.value!r:.60} ends at {self.cut_at}; {advice}")

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{self.name} must be text; put it in quotes if it has a colon or brackets")
        self.check_not_cut()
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

    def items(self) -> list[Field]:
        """A value that is not a list counts as a list of one item."""
        if self.is_null or self.value == []:
            raise self.error(f"{self.name} is empty")
        return self.value if isinstance(self.value, list) else [self]

    def mapping(self) -> dict[str, Field]:
        self.not_null()
        if not isinstance(self.value, dict):
            raise self.error(f"{self.name} must have keys and values")
        return self.value

    def keys(self, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Field]:
        """A mapping that has all the `required` keys and no unknown one. Errors call it `what`."""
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
        """The value as JSON data. Bare text becomes a number only if JSON writes that number in the same way."""
        if isinstance(self.value, list):
            return [item.data(keep_bare=keep_bare) for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.data(keep_bare=keep_bare) for key, item in self.value.items()}
        if not isinstance(self.value, Bare):
            return self.value
        bare = Bare("null") if self.is_null else self.value
        if keep_bare:
            return bare
        return bare.meaning() if json.dumps(bare.meaning()) == bare.lower() else str(bare)


def error_at(file: Path, line: int, problem: str) -> SetupError:
    return SetupError(f"{file}, line {line}: {problem}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The advice to give when `word` is not one of the known names."""
    names = list(known)
    if close := difflib.get_close_matches(word[:100].lower(), names, 1):
        return f"did you mean {close[0]!r}? If not, choose from {', '.join(names[:30])}"
    return f"choose from {', '.join(names[:30])}" if names else "there is none to choose from"


def normalized(text: str) -> str:
    """Use this before comparing texts. Hangul that was pasted from a Mac looks the same, but has other code points."""
    return unicodedata.normalize("NFC", text)


# Reading.


def read_json_lines(text: str, path: Path) -> list[Field]:
    def to_field(value: Any, name: str = "the value", depth: int = 0) -> Field:
        field = Field("", path, number, name=name)
        if depth > _MAX_DEPTH:
            raise field.error(_TOO_DEEP)
        if isinstance(value, tuple):
            field.value = {}
            for key, item in value:
                _add_key(field.value, well_formed(key), to_field(item, key, depth + 1))
        elif isinstance(value, list):
            field.value = [to_field(item, name, depth + 1) for item in value]
        elif isinstance(value, str):
            field.value = value if isinstance(value, Bare) else well_formed(value)
        else:
            field.value = Bare(json.dumps(value))
        return field

    fields = []
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also split at U+2028 inside a string.
        try:
            if line.strip():
                fields.append(to_field(json.loads(line, object_pairs_hook=tuple, parse_int=Bare, parse_float=Bare)))
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}; each line must be one whole JSON object"
            raise error_at(path, number, problem) from None
        except RecursionError:
            raise error_at(path, number, _TOO_DEEP) from None
    return fields


def read_yaml(text: str, path: Path) -> list[Field]:
    """One field for each document that is not empty."""
    if path.suffix.lower() == ".json":  # JSON escapes an emoji as a surrogate pair, which YAML refuses.
        text = _ESCAPE.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text)
    try:
        return _YamlReader(text, path).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        advice = "indent with spaces, and put text that has any of : # [ { * & in quotes"
        for number, nearby in list(enumerate(text.split("\n", line)[:line], 1))[-2:]:
            if space := _PASTED_SPACE.search(nearby):
                advice = f"line {number} has U+{ord(space[0]):04X}, which only looks like a space; otherwise {advice}"
        raise error_at(path, line, f"{error.problem}{context}; {advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise error_at(path, line, f"YAML does not allow the character U+{error.character:04X}") from None


class _YamlReader:
    """Builds fields from the parser's events, so that it can stop at a limit before the memory or the stack is full."""

    def __init__(self, text: str, path: Path) -> None:
        self._text = text
        self._path = path
        self._events: Any = yaml.parse(text, _LOADER)
        self._anchors: dict[str, Field] = {}
        self._aliased_values = 0

    def documents(self) -> list[Field]:
        fields = [self._node(event, "the value", 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        return [field for field in fields if not field.is_null]

    def _node(self, event: Any, name: str, depth: int) -> Field:
        field = Field("", self._path, event.start_mark.line + 1, name=name)
        if isinstance(event, yaml.AliasEvent):
            if not (original := self._anchors.get(str(event.anchor))):
                raise field.error(f"*{event.anchor} refers to nothing; put text that begins with * in quotes")
            self._aliased_values += original.size
            if self._aliased_values > _MAX_ALIASED_VALUES:
                raise field.error(f"aliases repeat more than {_MAX_ALIASED_VALUES:,} values, or as much text")
            if depth + original.height > _MAX_DEPTH:
                raise field.error(_TOO_DEEP)
            return replace(original, line=field.line, name=name)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise field.error("tags have no meaning here; put text that begins with ! in quotes")
        if depth > _MAX_DEPTH:
            raise field.error(_TOO_DEEP)
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(field, event)
            field.size += len(field.value) // _CHARACTERS_PER_VALUE
        elif isinstance(event, yaml.SequenceStartEvent):
            field.value = [self._node(item, name, depth + 1) for item in self._events_until_end()]
            _count_items(field, field.value)
        else:
            field.value = self._mapping(depth + 1)
            field.size += sum(map(len, field.value)) // _CHARACTERS_PER_VALUE
            _count_items(field, field.value.values())
        if event.anchor:
            self._anchors[event.anchor] = field
        return field

    def _scalar(self, field: Field, event: Any) -> None:
        if event.style or event.tag:
            field.value = event.value
            return
        field.value = Bare(event.value.strip())  # YAML itself does not strip a pasted no-break space.
        end = event.end_mark.index
        if _NUMBER_SIGN.match(self._text, end):
            field.cut_at = "a #, which begins a comment"
        elif _THOUSANDS.match(self._text, end - 1):
            field.cut_at = "a comma, which separates items"

    def _mapping(self, depth: int) -> dict[str, Field]:
        own: dict[str, Field] = {}
        merged: dict[str, Field] = {}
        for event in self._events_until_end():
            key = self._node(event, "a key", depth)
            name = str(key.value) if isinstance(key.value, str) else key.text()
            value = self._node(next(self._events), name, depth)
            value.line = key.line
            value.check_not_cut()
            if name == "<<" and isinstance(key.value, Bare):
                for source in value.items():
                    merged = source.mapping() | merged
            else:
                _add_key(own, name, value)
        return merged | own

    def _events_until_end(self) -> Iterable[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _count_items(field: Field, items: Collection[Field]) -> None:
    field.size += sum(item.size for item in items)
    field.height = 1 + max((item.height for item in items), default=0)


def _add_key(mapping: dict[str, Field], key: str, value: Field) -> None:
    if key in mapping:
        raise value.error(f"the key {key!r:.60} is given twice; it is also on line {mapping[key].line}")
    mapping[key] = value


# Writing.


def as_yaml(value: list[Json], *, ascii: bool) -> str:
    """YAML from which `read_yaml` and `Field.data` give the same value back."""
    return yaml.dump(value, Dumper=_YamlWriter, allow_unicode=not ascii, sort_keys=False, width=2**30)


class _YamlWriter(_DUMPER):  # type: ignore[valid-type,misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, text: str) -> Any:
        if not text.replace("\n", "").isprintable() or text.endswith("\n"):
            style = '"'
        elif "\n" in text:
            style = "|"
        else:
            style = "'" if Bare(text).meaning() != text else ""
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_float(self, number: float) -> Any:
        """Write it as JSON does. To PyYAML 1e-07 is text, so it would write a tag if we called that a float."""
        text = json.dumps(number)
        return yaml.ScalarNode(f"tag:yaml.org,2002:{'float' if '.' in text else 'str'}", text)


_YamlWriter.add_representer(str, _YamlWriter.represent_str)
_YamlWriter.add_representer(float, _YamlWriter.represent_float)
