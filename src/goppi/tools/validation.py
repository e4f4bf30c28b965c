"""Checks a model's JSON against a type or a schema, with errors that the model can act on."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from goppi.core.errors import SetupError
from goppi.core.values import Json, decode
from goppi.tools.context import InvalidArguments
from goppi.tools.metaschema import is_surely_valid
from goppi.tools.typeddicts import with_usable_typeddicts

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_MOST_PROBLEMS = 10
_LONGEST_PROBLEM = 300


class NoJsonForm(Exception):
    """Says why a type cannot be read from JSON."""


def _invalid(problems: list[tuple[Any, str]]) -> InvalidArguments:
    lines = [f"{'.'.join(map(str, path))}: {text}".removeprefix(": ")[:_LONGEST_PROBLEM] for path, text in problems]
    return InvalidArguments("; ".join(lines[:_MOST_PROBLEMS]))


class SchemaValidator:
    def __init__(self, schema: Json) -> None:
        self.schema = schema

    @cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        kind = jsonschema.validators.validator_for(self.schema, default=jsonschema.Draft202012Validator)
        # Without a registry of our own, a remote `$ref` would be fetched.
        return kind(self.schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)

    def check_schema(self, owner: str) -> None:
        if is_surely_valid(self.schema):
            return
        import jsonschema

        try:
            self._validator.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise SetupError(f"{owner} has an invalid schema at {error.json_path}: {error.message}") from None

    def validate(self, data: bytes) -> Any:
        value = decode(data)
        if problems := [(error.absolute_path, error.message) for error in self._validator.iter_errors(value)]:
            raise _invalid(problems)
        return value


class TypeValidator:
    """Given the type's schema, it builds nothing until it is used."""

    def __init__(self, kind: Any, schema: Json | None = None) -> None:
        self._kind = kind
        self.schema = schema or self._derived_schema()
        self._by_schema = SchemaValidator(self.schema)

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any]":
        from pydantic import TypeAdapter

        return TypeAdapter(with_usable_typeddicts(self._kind))

    def _derived_schema(self) -> Json:
        from pydantic import PydanticUserError
        from pydantic_core import SchemaError

        try:
            self._adapter.rebuild(raise_errors=True)  # Names what is undefined.
            return self._adapter.json_schema()
        except SchemaError as error:  # Such as a pattern with a look-ahead.
            raise NoJsonForm(str(error).splitlines()[-1].strip()) from None
        except (PydanticUserError, NameError, TypeError) as error:
            raise NoJsonForm(str(error).splitlines()[0].split(". ")[0]) from None

    def validate(self, data: bytes) -> Any:
        try:
            return self._adapter.validate_json(data, strict=True)
        except ValueError:
            pass
        # Strict mode refuses some of what the schema allows (2.0 for an integer), and lax mode
        # allows some of what it refuses (true for an integer). So the two must both agree.
        from pydantic import ValidationError

        try:
            value = self._adapter.validate_json(data)
        except ValidationError as error:
            raise _invalid([(problem["loc"], problem["msg"]) for problem in error.errors()]) from None
        self._by_schema.validate(data)
        return value
