"""What a case says of a value or a call, and whether a real one fits."""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from goppi.core.run import Call
from goppi.core.values import Json, encode
from goppi.evals.fields import Bare, Field

_SCALARS: dict[str, list[type]] = {
    "boolean": [bool],
    "integer": [int, float],
    "number": [int, float],
    "null": [type(None)],
}


def composed(text: str) -> str:
    """Hangul that was pasted from a Mac looks the same, and is spelt in other code points."""
    return unicodedata.normalize("NFC", text)


def fits(wanted: Any, found: Any) -> bool:
    """Keys that `wanted` leaves out may have any value. A list must fit item for item."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(key in found and fits(item, found[key]) for key, item in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(wanted) == len(found) and all(map(fits, wanted, found))
    if isinstance(found, str):
        return composed(wanted) == composed(found)
    meaning = wanted.meaning() if isinstance(wanted, Bare) else wanted
    return bool(meaning == found) and isinstance(meaning, bool) == isinstance(found, bool)


def could_fit(wanted: Any, schema: Json | bool) -> bool:
    """False only if the schema takes nothing but choices, numbers, flags or null, of which `wanted` is none."""
    if not isinstance(schema, dict):
        return True
    if "enum" in schema:
        return any(fits(wanted, choice) for choice in schema["enum"])
    if "anyOf" in schema:
        return any(could_fit(wanted, option) for option in schema["anyOf"])
    kinds = _SCALARS.get(str(schema.get("type")))
    return not kinds or type(wanted.meaning() if isinstance(wanted, Bare) else wanted) in kinds


def without_prose(input: Json) -> Json:
    """A model never words a message the same way twice, but ids and amounts have to be the same."""

    def is_prose(value: Any) -> bool:
        return isinstance(value, str) and len(value.split(maxsplit=1)) > 1

    nested = {key: without_prose(value) for key, value in input.items() if isinstance(value, dict)}
    return {key: value for key, value in input.items() if not is_prose(value)} | nested


def brief(value: Any, length: int = 200) -> str:
    text = encode(value).decode()
    return text if len(text) <= length else f"{text[:length]}..."


@dataclass(frozen=True)
class CallPattern:
    tool: str
    arguments: Json
    source: Field

    @classmethod
    def read(cls, field: Field, what: str, optional: Collection[str] = ()) -> "tuple[CallPattern, dict[str, Field]]":
        """From a tool's name, or from `tool` and `with`. Also gives all the keys that stand there."""
        keys = {"tool": field} if isinstance(field.value, str) else field.keys(what, ["tool"], ["with", *optional])
        given = keys["with"].mapping() if "with" in keys else {}
        return cls(keys["tool"].text(), {name: item.data(keep_bare=True) for name, item in given.items()}, field), keys

    def matches(self, call: Call) -> bool:
        return call.name == self.tool and fits(self.arguments, call.input)

    def __str__(self) -> str:
        return f"{self.tool} with {brief(self.source.mapping()['with'].data())}" if self.arguments else self.tool
