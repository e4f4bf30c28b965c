"""Structured output: the schema that the model is given, and the way back to the user's type."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.context import InvalidArguments
from goppi.tools.signatures import without_titles
from goppi.tools.strict import NotStrict, StrictSchema, strict_schema
from goppi.tools.validation import TypeValidator

_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)


class OutputType:
    def __init__(self, kind: Any) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            self._validator = TypeValidator(TypeAdapter(kind))
        except (PydanticUserError, TypeError) as error:
            raise SetupError(f"output={kind!r} has no JSON form: {str(error).splitlines()[0]}") from None
        self.schema: Json = without_titles(self._validator.schema)
        self.strict: StrictSchema | None = None
        with suppress(NotStrict):  # Then the system prompt carries the schema.
            self.strict = strict_schema(self.schema)

    def parse(self, text: str) -> Any:
        fenced = _FENCED.fullmatch(text)
        return self._validator.validate((fenced[1] if fenced else text).encode())

    def problem(self, text: str) -> str | None:
        try:
            self.parse(text)
        except (InvalidArguments, msgspec.DecodeError) as error:
            return str(error)
        return None
