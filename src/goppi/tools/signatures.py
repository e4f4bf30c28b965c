"""A function's parameters as a schema, a validator and a place for the `Context`."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired, cast

from typing_extensions import TypedDict

from goppi.core.errors import SetupError
from goppi.core.values import Json
from goppi.tools.context import Context
from goppi.tools.docstrings import read_docstring
from goppi.tools.strict import map_schemas
from goppi.tools.validation import TypeValidator

Parameter = inspect.Parameter


@dataclass(frozen=True)
class Signature:
    description: str
    schema: Json
    validator: TypeValidator
    context_parameter: str | None
    defaults: dict[str, Any]


def innermost(fn: Any) -> Any:
    """The function that holds the name, docstring and globals of `fn`."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return innermost(fn.func)
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def read_signature(fn: Callable[..., Any], name: str) -> Signature:
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter
    from pydantic.fields import FieldInfo
    from pydantic_core import to_jsonable_python

    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    context, takes_any = None, False
    bound = fn.keywords if isinstance(fn, functools.partial) else {}  # Not the model's to see or to change.
    scope = _defining_scope(innermost(fn))
    for position, parameter in enumerate(inspect.signature(fn).parameters.values()):
        if parameter.name in bound or (position == 0 and parameter.name == "self"):
            continue
        if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            raise SetupError(f"Tool {name}: parameter {parameter.name!r} must take a keyword argument")
        if parameter.kind is Parameter.VAR_KEYWORD:
            takes_any = True
        elif _is_context(hint := _resolve(parameter, fn, scope, name)):
            context = parameter.name
        elif isinstance(parameter.default, FieldInfo):
            fields[parameter.name] = Annotated[hint, parameter.default]
        elif parameter.default is Parameter.empty:
            fields[parameter.name] = hint
        else:
            fields[parameter.name], defaults[parameter.name] = NotRequired[hint], parameter.default

    def validator_of(hints: dict[str, Any]) -> TypeValidator:
        arguments = cast(Any, TypedDict)(name, hints)
        arguments.__pydantic_config__ = ConfigDict(extra="allow" if takes_any else "forbid")
        return TypeValidator(TypeAdapter(arguments))

    try:
        validator = validator_of(fields)
    except PydanticUserError:
        for culprit, hint in fields.items():
            try:
                validator_of({culprit: hint})
            except PydanticUserError as error:
                why = error.message.splitlines()[0].split(". ")[0]
                raise SetupError(f"Tool {name}: parameter {culprit!r} has no JSON form: {why}") from None
        raise
    inner = innermost(fn)
    docstring = inner.__doc__ if inner.__name__ != "__call__" else inner.__doc__ or fn.__doc__
    description, described = read_docstring(docstring, [*inspect.signature(fn).parameters])
    schema = without_titles(validator.schema)
    for field, subschema in schema["properties"].items():
        if described.get(field):
            subschema.setdefault("description", described[field])
        if field in defaults:
            with suppress(ValueError):  # A sentinel is no use to the model.
                subschema["default"] = to_jsonable_python(defaults[field])
    return Signature(description, schema, validator, context, defaults)


def context_parameter(fn: Callable[..., Any]) -> str | None:
    """For a function with a schema of its own, whose other hints need not resolve."""
    with suppress(ValueError):  # Built-ins have no signature.
        for parameter in inspect.signature(fn).parameters.values():
            with suppress(SetupError):
                if _is_context(_resolve(parameter, fn, {}, "")):
                    return parameter.name
    return None


def without_titles(schema: Json) -> Json:
    """Pydantic's titles repeat the names, at a price on every request."""
    return map_schemas(schema, lambda node: {key: value for key, value in node.items() if key != "title"})


def _defining_scope(function: Any) -> dict[str, Any]:
    """The local names around a nested function, which postponed annotations may use."""
    code = getattr(function, "__code__", None)
    frame: Any = sys._getframe()
    scope: dict[str, Any] = {}
    while code and frame and "." in function.__qualname__:
        if any(constant is code for constant in frame.f_code.co_consts):
            scope, code = {**frame.f_locals, **scope}, frame.f_code
        frame = frame.f_back
    return scope


def _resolve(parameter: Parameter, fn: Any, scope: dict[str, Any], tool: str) -> Any:
    if parameter.annotation is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(holder, getattr(innermost(fn), "__globals__", {}), scope, True)["hint"]
    except Exception as error:
        raise SetupError(f"Tool {tool}: cannot resolve the type of parameter {parameter.name!r}: {error}") from None


def _is_context(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, UnionType, Annotated):
        return any(map(_is_context, typing.get_args(hint)))
    return (origin or hint) is Context
