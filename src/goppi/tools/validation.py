"""Validates the model's JSON against a type or a schema. The errors are written for the model to act on."""

from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field
lazy import jsonschema
lazy import referencing
lazy from pydantic import PydanticUserError, TypeAdapter, ValidationError
lazy from pydantic_core import SchemaError

from goppi.core.errors import SetupError
from goppi.core.values import Json, decode, encode
from goppi.tools.context import InvalidArguments

_MAX_PROBLEMS = 10
_MAX_PROBLEM_LENGTH = 300
_Type = Literal["string", "integer", "number", "boolean", "array", "object", "null"]
_Draft = Literal["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"]
_Count = Annotated[int, Meta(ge=0)]


class NoJsonForm(Exception):
    """Says why a type cannot be read from JSON."""


def _invalid(problems: list[tuple[Any, str]]) -> InvalidArguments:
    lines = [f"{'.'.join(map(str, path))}: {text}".removeprefix(": ")[:_MAX_PROBLEM_LENGTH] for path, text in problems]
    return InvalidArguments("; ".join(lines[:_MAX_PROBLEMS]))


class SchemaValidator:
    """Validates against a JSON Schema. It imports `jsonschema` on first use, because that import is slow."""

    def __init__(self, schema: Json) -> None:
        self.schema = schema

    @cached_property
    def _validator(self) -> Any:
        kind = jsonschema.validators.validator_for(self.schema, default=jsonschema.Draft202012Validator)
        # Without a registry of our own, a remote `$ref` would be fetched.
        return kind(self.schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)

    def check_schema(self, label: str) -> None:
        if is_surely_valid(self.schema):
            return
        try:
            self._validator.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise SetupError(f"{label} has an invalid schema at {error.json_path}: {error.message}") from None

    def validate(self, data: bytes) -> Any:
        value = decode(data)
        if problems := [(error.absolute_path, error.message) for error in self._validator.iter_errors(value)]:
            raise _invalid(problems)
        return value


class TypeValidator:
    """Validates against a Python type. If it is given the type's schema, it builds nothing until first use."""

    def __init__(self, kind: Any, schema: Json | None = None) -> None:
        self._kind = kind
        self.schema = schema or self._derived_schema()
        self._by_schema = SchemaValidator(self.schema)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._kind)

    def _derived_schema(self) -> Json:
        try:
            self._adapter.rebuild(raise_errors=True)  # Its error names any undefined type.
            return self._adapter.json_schema()
        except SchemaError as error:  # For example, a pattern has a look-ahead.
            raise NoJsonForm(str(error).splitlines()[-1].strip()) from None
        except (PydanticUserError, NameError, TypeError) as error:
            raise NoJsonForm(str(error).splitlines()[0].split(". ")[0]) from None

    def validate(self, data: bytes) -> Any:
        try:
            return self._adapter.validate_json(data, strict=True)
        except ValueError:
            pass
        # Strict mode refuses some input that the schema allows (2.0 for an integer). Lax mode allows some that
        # the schema refuses (true for an integer). So the input must now pass both lax mode and the schema.
        try:
            value = self._adapter.validate_json(data)
        except ValidationError as error:
            raise _invalid([(problem["loc"], problem["msg"]) for problem in error.errors()]) from None
        self._by_schema.validate(data)
        return value


class _CommonSchema(Struct, forbid_unknown_fields=True, rename="camel"):
    """The keywords that most tool schemas use, each with the values that the metaschema allows for it."""

    draft: _Draft | UnsetType = field(default=UNSET, name="$schema")
    type: _Type | Annotated[list[_Type], Meta(min_length=1)] = "object"
    title: str = ""
    description: str = ""
    format: str = ""
    default: Any = None
    enum: Annotated[list[str], Meta(min_length=1)] = []
    properties: dict[str, _CommonSchema] = {}
    required: list[str] = []
    additional_properties: bool | _CommonSchema = True
    items: bool | _CommonSchema = True
    any_of: Annotated[list[_CommonSchema], Meta(min_length=1)] = []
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
    """A fast check for common schemas. False only means that the schema needs the full check.

    The full check, against the metaschema, takes milliseconds for each tool.
    """
    try:
        msgspec.convert(schema, _CommonSchema)
        return bool(decode(encode(schema)) == schema)  # `convert` also accepts a tuple or a set as a list.
    except msgspec.MsgspecError, ValueError, TypeError, RecursionError:
        return False
