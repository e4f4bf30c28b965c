"""A quick proof that a schema of the usual kind is valid. The real metaschema takes milliseconds for each tool."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from goppi.core.values import Json, decode, encode

_Type = Literal["string", "integer", "number", "boolean", "array", "object", "null"]
_Draft = Literal["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"]
_Count = Annotated[int, Meta(ge=0)]


class _Usual(Struct, forbid_unknown_fields=True, rename="camel"):
    draft: _Draft | UnsetType = field(default=UNSET, name="$schema")
    type: _Type | Annotated[list[_Type], Meta(min_length=1)] = "object"
    title: str = ""
    description: str = ""
    format: str = ""
    default: Any = None
    enum: Annotated[list[str], Meta(min_length=1)] = []
    properties: "dict[str, _Usual]" = {}
    required: list[str] = []
    additional_properties: "bool | _Usual" = True
    items: "bool | _Usual" = True
    any_of: "Annotated[list[_Usual], Meta(min_length=1)]" = []
    minimum: float = 0
    maximum: float = 0
    min_length: _Count = 0
    max_length: _Count = 0
    min_items: _Count = 0
    max_items: _Count = 0

    def __post_init__(self) -> None:
        for names in (self.type, self.required, self.enum):
            if isinstance(names, list) and len(set(names)) < len(names):
                raise ValueError("a name is repeated")


def is_surely_valid(schema: Json) -> bool:
    """False says only that the metaschema has to be asked."""
    try:
        msgspec.convert(schema, _Usual)
        return bool(decode(encode(schema)) == schema)  # `convert` takes a tuple or a set for a list.
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return False
