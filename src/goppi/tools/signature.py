"""Reads a function's parameters, hints and docstring, and builds a tool's schema, description and validator."""

import functools
import inspect
import math
import re
import sys
import typing
import unicodedata
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType, SimpleNamespace
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    TypeAliasType,
    TypedDict,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from docstring_parser import DocstringParam, DocstringStyle, ParseError, parse
lazy from pydantic import Field
lazy from pydantic.fields import FieldInfo
lazy from pydantic_core import to_jsonable_python

from goppi.core.errors import SetupError
from goppi.core.values import Json, decode, encode
from goppi.tools.context import Context
from goppi.tools.schema_rewrites import without_titles
from goppi.tools.validation import NoJsonForm, TypeValidator

Parameter = inspect.Parameter
_KOREAN_TITLES = {"Args": "인자|인수|매개 ?변수|파라미터", "Returns": "반환 ?값?|리턴 ?값?", "Raises": "예외"}
_PARAMETER_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Params):[ ]*\n(?:(?:[ ]+.*)?\n)*"  # Google
    r"|Parameters\n-{3,}\n(?:(?!.*\n-{3,}\n).*\n)*"  # NumPy
    r"|[:@](?:param|type|arg) .*\n(?:[ ]+.*\n)*)",  # reST and Epydoc
    re.MULTILINE,
)
_OTHER_STYLE = re.compile(r"^[-:@]", re.MULTILINE)
_SCALARS = (str, int, float, bool, NoneType)
_MAX_CACHED_SCHEMAS = 1_000
# The key is the hint's `repr`, because `int | str` equals `str | int` although their schemas differ in order.
_cached_schemas: dict[str, bytes] = {}


@dataclass(frozen=True)
class Signature:
    description: str
    schema: Json
    validator: TypeValidator
    context_parameter: str | None
    defaults: dict[str, Any]


def _innermost(fn: Any) -> Any:
    """The function inside any decorators and partials. It has the name, docstring and globals of `fn`."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return _innermost(fn.func)
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def name_of(fn: Any) -> str:
    if name := getattr(fn, "__name__", None):
        return str(name)
    return name_of(fn.func) if isinstance(fn, functools.partial) else type(fn).__name__


def bound_keywords(fn: Any) -> set[str]:
    """The keywords that a partial has fixed. The model may neither see nor change them."""
    fn = inspect.unwrap(fn, stop=lambda layer: isinstance(layer, functools.partial))
    return fn.keywords.keys() | bound_keywords(fn.func) if isinstance(fn, functools.partial) else set()


def parameters_of(fn: Callable[..., Any]) -> Mapping[str, Parameter]:
    """This works even if a hint names something that is defined later, or imported only for type checkers."""
    return inspect.signature(fn, annotation_format=Format.FORWARDREF).parameters


def _open_parameters(fn: Callable[..., Any]) -> list[Parameter]:
    """The parameters that no partial has fixed. Raises `ValueError` for a built-in that has no signature."""
    bound = bound_keywords(fn)
    if isinstance(fn, functools.partial):  # After `update_wrapper`, it would show the whole signature.
        fn = functools.partial(fn.func, *fn.args, **fn.keywords)
    return [parameter for parameter in parameters_of(fn).values() if parameter.name not in bound]


def needs_instance(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is a method taken from its class."""
    if not inspect.isfunction(fn):
        return False
    if not vars(fn):  # With no `__wrapped__` or `__signature__`, the code object is enough, and is much faster to read.
        return fn.__code__.co_argcount > 0 and fn.__code__.co_varnames[0] == "self"
    return next(iter(parameters_of(fn)), None) == "self"


def read_signature(fn: Callable[..., Any], name: str) -> Signature:
    try:
        parameters = _open_parameters(fn)[needs_instance(fn) :]
    except ValueError as error:
        raise SetupError(f"Tool {name}: {error}") from None
    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    context = None
    kwargs_hint = None
    inner = _innermost(fn)
    scope = _defining_scope(inner)
    for parameter in parameters:
        if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            raise SetupError(f"Tool {name}: parameter {parameter.name!r} must take a keyword argument")
        hint = _resolve_hint(parameter, fn, scope, name)
        if words := [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]:
            hint = Annotated[hint, Field(description=words[-1])]
        if get_origin(hint) is typing.Unpack:
            fields |= _unpacked(get_args(hint)[0])
        elif parameter.kind is Parameter.VAR_KEYWORD:
            kwargs_hint = hint
        elif _is_context(hint):
            context = parameter.name
        elif isinstance(parameter.default, FieldInfo):
            fields[parameter.name] = Annotated[hint, parameter.default]
        elif parameter.default is Parameter.empty:
            fields[parameter.name] = hint
        else:
            fields[parameter.name] = NotRequired[hint]
            defaults[parameter.name] = parameter.default

    validator = _validator(name, fields, kwargs_hint)
    docstring = inner.__doc__
    if not docstring and inner.__name__ == "__call__":  # A callable object may be documented on its class.
        docstring = fn.__doc__
    left_out = bound_keywords(fn) | {"self"}
    description, described = _read_docstring(docstring, [*(each.name for each in parameters), *left_out, *fields])
    schema = without_titles(validator.schema)
    for field, subschema in schema["properties"].items():
        if described.get(field):
            subschema.setdefault("description", described[field])
        subschema |= _default_keyword(defaults.get(field))
    return Signature(
        description=description, schema=schema, validator=validator, context_parameter=context, defaults=defaults
    )


def _unpacked(keywords: Any) -> dict[str, Any]:
    """The parameters that `**options: Unpack[SomeTypedDict]` stands for."""
    hints = get_type_hints(keywords, include_extras=True)
    return {key: NotRequired[hint] if key in keywords.__optional_keys__ else hint for key, hint in hints.items()}


def _validator(name: str, fields: dict[str, Any], kwargs_hint: Any) -> TypeValidator:
    """Validate the arguments as a TypedDict. A pydantic model would reserve some field names."""

    def build(hints: dict[str, Any], kwargs_hint: Any = None) -> TypeValidator:
        make_type = cast(Any, TypedDict)
        if kwargs_hint is None:
            return TypeValidator(make_type(name, hints, closed=True), plain_schema(hints))
        return TypeValidator(make_type(name, hints, extra_items=kwargs_hint))

    try:
        return build(fields, kwargs_hint)
    except (NoJsonForm, NameError) as problem:
        for field, hint in fields.items():  # Try each alone, so that the error can name the parameter.
            try:
                build({field: hint})
            except (NoJsonForm, NameError) as why:
                raise SetupError(f"Tool {name}: parameter {field!r} has no JSON form: {why}") from None
        raise SetupError(f"Tool {name}: its parameters have no JSON form: {problem}") from None


def _default_keyword(value: Any) -> Json:
    """The `default` keyword. It is left out for None, infinity and sentinels, which may be invalid as input."""
    if value is not None and not (isinstance(value, float) and not math.isfinite(value)):
        with suppress(ValueError):
            return {"default": to_jsonable_python(value)}
    return {}


def context_parameter(fn: Callable[..., Any]) -> str | None:
    """Find the `Context` parameter. Other hints may fail to resolve, since the tool brings its own schema."""
    with suppress(ValueError):  # Built-ins have no signature.
        for parameter in _open_parameters(fn):
            with suppress(SetupError):
                if _is_context(_resolve_hint(parameter, fn, _defining_scope(_innermost(fn)), "")):
                    return parameter.name
    return None


def check_accepts_schema(fn: Callable[..., Any], schema: Json, name: str) -> None:
    """Raise `SetupError` if the function cannot take the schema's properties as keyword arguments."""
    if not (properties := schema.get("properties")):
        return
    given = dict.fromkeys([*properties, *filter(None, [context_parameter(fn)])])
    try:
        with suppress(ValueError):  # Built-ins have no signature.
            inspect.Signature(_open_parameters(fn)[needs_instance(fn) :]).bind(**given)
    except TypeError as error:
        raise SetupError(f"Tool {name}: fn must take the schema's properties as keywords: {error}") from None


def _defining_scope(function: Any) -> dict[str, Any]:
    """The local variables of the functions around a nested function. Its string annotations may refer to them."""
    code = getattr(function, "__code__", None)
    frame: Any = sys._getframe()
    scope: dict[str, Any] = {}
    while code and frame and "." in function.__qualname__:
        if any(constant is code for constant in frame.f_code.co_consts):
            scope = {**frame.f_locals, **scope}
            code = frame.f_code
        frame = frame.f_back
    return scope


def _resolve_hint(parameter: Parameter, fn: Any, scope: dict[str, Any], tool: str) -> Any:
    if parameter.annotation is Parameter.empty:
        return Any
    if type(parameter.annotation) is type:  # A plain class needs no slow lookup.
        return parameter.annotation
    if _is_context(parameter.annotation):  # The type of its `deps` does not matter, so it need not be defined.
        return Context
    annotated = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(annotated, getattr(_innermost(fn), "__globals__", {}), scope, True)["hint"]
    except Exception as error:
        raise SetupError(f"Tool {tool}: cannot resolve the type of parameter {parameter.name!r}: {error}") from None


def _is_context(hint: Any) -> bool:
    origin = get_origin(hint)
    if isinstance(alias := origin or hint, TypeAliasType):
        return _is_context(call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias))
    if origin in (Union, Annotated):
        return any(map(_is_context, get_args(hint)))
    return (origin or hint) is Context


def _read_docstring(docstring: str | None, parameters: list[str]) -> tuple[str, dict[str, str]]:
    """Return the tool's description and those of its parameters.

    Only the parameter section is removed from the description. The model should see notes, examples and warnings.
    """
    text = unicodedata.normalize("NFC", inspect.cleandoc(docstring or "")) + "\n"
    for title, korean in _KOREAN_TITLES.items():
        text = re.sub(rf"^(?:{title}|{korean}) *[:：] *$", f"{title}:", text, flags=re.MULTILINE)
    sections = "".join(_PARAMETER_SECTION.findall(text))
    described: dict[str, str] = {}
    name = None
    for found in _parse_parameters(sections) if sections else ():
        words = (found.description or "").strip()
        if (label := found.arg_name.strip().lstrip("*")) in parameters:
            name = label
            described[name] = words
        elif name:  # This continues the previous parameter, like a line "예: ORD-1" with no extra indent.
            described[name] += f"\n{found.arg_name}: {words}"
    description = _PARAMETER_SECTION.sub("", text) if described else text
    return description.strip(), described


def _parse_parameters(sections: str) -> list[DocstringParam]:
    """Try the Google style first if it is likely. By default the parser tries every style, which is slower."""
    text = f"Summary.\n\n{sections}"
    if not _OTHER_STYLE.search(sections):
        with suppress(ParseError):
            return parse(text, DocstringStyle.GOOGLE).params
    return parse(text).params


def plain_schema(fields: dict[str, Any]) -> Json | None:
    """A fast path for fields that have only built-in types. Returns None if any has another type.

    Pydantic takes most of a millisecond for each tool, and a large catalogue uses the same few types many times.
    So this joins cached schemas of single types. The result equals pydantic's for a closed `TypedDict`, without titles.
    """
    required = [name for name, hint in fields.items() if get_origin(hint) is not NotRequired]
    hints = {name: hint if name in required else get_args(hint)[0] for name, hint in fields.items()}
    if not all(map(_is_plain, hints.values())):
        return None
    schema: Json = {
        "additionalProperties": False,
        "properties": {name: _cached_schema(hint) for name, hint in hints.items()},
    }
    return schema | ({"required": required} if required else {}) | {"type": "object"}


def _is_plain(hint: Any) -> bool:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Literal:
        return all(type(value) is str for value in arguments)
    return all(map(_is_plain, arguments)) if origin in (list, dict, Union) else hint in _SCALARS


def _cached_schema(hint: Any) -> Any:
    if (encoded := _cached_schemas.get(key := repr(hint))) is None:
        encoded = encode(TypeValidator(hint).schema)
        if len(_cached_schemas) < _MAX_CACHED_SCHEMAS:
            _cached_schemas[key] = encoded
    return decode(encoded)
