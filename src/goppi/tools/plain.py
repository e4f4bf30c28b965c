"""The schema of parameters that have only built-in types, from what pydantic has already said of each type.

Pydantic takes most of a millisecond for a tool, and a large catalogue uses the same few types over and over.
"""

from types import NoneType, UnionType
from typing import Any, Literal, NotRequired, Union, get_args, get_origin

from goppi.core.values import Json, decode, encode
from goppi.tools.validation import TypeValidator

_SCALARS = (str, int, float, bool, NoneType)
_MOST_KNOWN = 1_000
_known: dict[str, bytes] = {}  # By `repr`: two unions are equal even if their members come in another order.


def plain_schema(fields: dict[str, Any]) -> Json | None:
    """What pydantic would give for a closed `TypedDict` of these fields, but for titles. None unless all are plain."""
    required = [name for name, hint in fields.items() if get_origin(hint) is not NotRequired]
    hints = {name: hint if name in required else get_args(hint)[0] for name, hint in fields.items()}
    if not all(map(_is_plain, hints.values())):
        return None
    schema: Json = {"additionalProperties": False, "properties": {name: _schema(hint) for name, hint in hints.items()}}
    return schema | ({"required": required} if required else {}) | {"type": "object"}


def _is_plain(hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return all(type(value) is str for value in arguments)
    return all(map(_is_plain, arguments)) if origin in (list, dict, Union, UnionType) else hint in _SCALARS


def _schema(hint: Any) -> Any:
    if (encoded := _known.get(key := repr(hint))) is None:
        encoded = encode(TypeValidator(hint).schema)
        if len(_known) < _MOST_KNOWN:
            _known[key] = encoded
    return decode(encoded)
