"""Structured output: the schema for the model, and the parsing of its answer into the user's type."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.context import InvalidArguments
from goppi.tools.results import error_content
from goppi.tools.schema_rewrites import with_required_tags, without_definitions, without_titles
from goppi.tools.strict import NotStrict, StrictSchema, strict_schema
from goppi.tools.validation import NoJsonForm, TypeValidator

_FENCED = re.compile(r"\s*```\w*\r?\n(.*)```\s*", re.DOTALL)


class OutputType:
    def __init__(self, kind: Any) -> None:
        if isinstance(kind, dict | list | str):
            raise SetupError(f"output={kind!r:.80}: give a type, such as a pydantic model, a dataclass or list[str]")
        try:
            self._validator = TypeValidator(kind)
        except NoJsonForm as why:
            raise SetupError(f"output={kind!r} has no JSON form: {why}") from None
        self.schema: Json = with_required_tags(without_titles(self._validator.schema))
        self.strict: StrictSchema | None = None
        with suppress(NotStrict):  # If it cannot be strict, the schema goes in the system prompt.
            self.strict = strict_schema(self.schema)
        if self.strict and self.schema.get("type") != "object":
            # The API refuses `$defs` beside `anyOf`, and is only known to accept them in an object.
            self.strict = replace(self.strict, schema=without_definitions(self.strict.schema))

    def parse(self, text: str) -> Any:
        fenced = _FENCED.fullmatch(text)
        data = (fenced[1] if fenced else text).encode()
        msgspec.json.decode(data, type=msgspec.Raw)  # Pydantic would take NaN and Infinity, which are not JSON.
        return self._validator.validate(data)

    def problem(self, text: str) -> str | None:
        """Why the answer is invalid, or None if it is valid."""
        try:
            self.parse(text)
        except (InvalidArguments, msgspec.DecodeError) as error:
            return str(error)
        except Exception as error:  # A user's own validator raised it.
            return error_content(error)
        return None
