"""Converts whatever a tool returns or raises to content that the API accepts.

Data becomes JSON text: plain values, models, database rows, data frames and arrays. pandas, NumPy and SQLAlchemy are
never imported here. If a value comes from one of them, that library is already in `sys.modules`.
"""

import inspect
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec
lazy from pydantic import TypeAdapter
lazy from pydantic_core import PydanticSerializationError, to_json

from goppi.core import model_texts
from goppi.core.values import Content, Json, encode, sendable, text_block, well_formed
from goppi.tools.content import Document, Image, Media, image_type, is_block
from goppi.tools.context import ToolError

MAX_TEXT_CHARACTERS = 100_000_000
MAX_ERROR_CHARACTERS = 20_000
MAX_ITEMS = 1_000_000  # This limits a lazy result, which may be endless.
_JSON_START = re.compile(r"\s*[{[]")
_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")
_SCALARS = {str, int, float, bool, type(None), date, datetime, Decimal, UUID}
_TO_LIST = ("tolist", "to_dicts", "to_pylist", "to_list")  # Arrays, and Polars and Arrow tables, have these.
_ORM_DEPTH = 4  # How deep in lists and dicts `load_orm_objects` looks.


def read_lazy(value: Any) -> Any:
    """Read a file, a cursor or a generator to its end. Any other value is returned unchanged."""
    if isinstance(value, str):  # Most results are text, and the checks below are slow.
        return value
    if isinstance(value, io.BytesIO | io.StringIO):  # It was just written, so `read` would start at the end.
        return value.getvalue()
    if isinstance(value, io.RawIOBase | io.BufferedIOBase | io.TextIOBase):
        with value:
            return value.read(MAX_TEXT_CHARACTERS + 1)  # One over the limit, so a longer file is refused, not cut.
    return _read_items(value) if isinstance(value, Iterator) else value


async def aread_lazy(value: Any) -> Any:
    if inspect.isawaitable(value):
        value = await value
    if not inspect.isasyncgen(value):
        return load_orm_objects(read_lazy(value))
    items = []
    async for item in value:
        items.append(item)
        _check_item_count(items)
    return items


def _read_items(source: Iterable[Any]) -> list[Any]:
    items = list(itertools.islice(source, MAX_ITEMS + 1))
    _check_item_count(items)
    return items


def _check_item_count(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise ToolError(f"The call ran, but its result has over {MAX_ITEMS:,} items; ask for less")


def result_content(value: Any) -> Content:
    """Convert what a tool returned. Raises `ToolError` if it cannot be sent."""
    value = read_lazy(value)
    if isinstance(value, bytes | bytearray | memoryview):
        value = _from_bytes(bytes(value))
    if isinstance(value, str):
        return _text(value)
    if value is None:
        return model_texts.NO_OUTPUT
    is_sequence = isinstance(value, list | tuple)
    parts = value if is_sequence else [value]
    if _has_media(parts) or (is_sequence and parts and all(map(is_block, parts))):
        return _blocks(parts) or model_texts.NO_OUTPUT
    return _text(_as_json(value))


def _from_bytes(data: bytes) -> Image | Document | str:
    if len(data) > MAX_TEXT_CHARACTERS:
        raise ToolError(f"it is over the limit of {MAX_TEXT_CHARACTERS:,} bytes; ask for less")
    if image_type(data):
        return Image(data)
    if data.startswith(b"%PDF-"):
        return Document(data)
    return data.decode("utf-8-sig", "replace")


def _has_media(parts: Iterable[Any]) -> bool:
    """Whether any part is a block other than text."""
    candidates = (part for part in parts if type(part) is not dict or "type" in part)  # Skip plain rows cheaply.
    return any(isinstance(part, Media) or (is_block(part) and part["type"] != "text") for part in candidates)


def _blocks(parts: Sequence[Any]) -> list[Json]:
    blocks = sendable([_block(part) for part in parts])
    if len({block["type"] == "tool_reference" for block in blocks}) > 1:
        raise ToolError("tool references cannot be mixed with other content")
    if not all(isinstance(part, Image | str) for part in parts):
        encode(blocks)  # If a block is not JSON, fail here. Later it would fail the run, not just this call.
    return blocks


def error_content(error: BaseException) -> str:
    """The error as text that is never empty. The API refuses any other kind of error result."""
    if isinstance(error, BaseExceptionGroup):  # Its own message only counts the errors.
        return "\n".join(map(error_content, error.exceptions))[:MAX_ERROR_CHARACTERS]
    for_the_model = isinstance(error, ToolError) or type(error).__name__ == "ToolError"  # The SDK has one too.
    is_data = len(error.args) == 1 and isinstance(error.args[0], dict | list)
    message = str(error)
    if is_data:
        with suppress(Exception):  # The error itself must reach the model, whatever it contains.
            message = _as_json(error.args[0])
    message = well_formed(_unescape_json(message)[:MAX_ERROR_CHARACTERS]).strip()
    return message if for_the_model and message else f"{type(error).__name__}: {message}".removesuffix(": ")


def _block(part: Any) -> Json:
    if isinstance(part, Media):
        return part.block
    if not is_block(part):
        return text_block(_text(part if isinstance(part, str) else _as_json(part)))
    block: Json = part
    return block | {"text": _text(block["text"])} if block["type"] == "text" and block["text"].strip() else block


def _text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ToolError(f"its {len(text):,} characters are over the limit of {MAX_TEXT_CHARACTERS:,}; ask for less")
    return model_texts.NO_OUTPUT if not text or text.isspace() else well_formed(_unescape_json(text))


def _as_json(value: Any) -> str:
    """Raises `ToolError` if a part of the value has no useful form."""
    refusals: list[ToolError] = []  # Keep them here, because pydantic wraps them in its own error.

    def fallback(unknown: Any) -> Any:
        try:
            return _normalize(_convert_unknown(unknown))
        except ToolError as refusal:
            refusals.append(refusal)
            raise

    try:
        # This is a fast path. Most data needs no conversion, unless one of its strings contains escaped JSON.
        with suppress(PydanticSerializationError):
            if _is_plain(value) and "\\\\u" not in (text := to_json(value).decode()):
                return text
        normalized = _normalize(value)
        try:
            return to_json(normalized, fallback=fallback).decode()
        except PydanticSerializationError:  # A model or a dataclass contains ill-formed text or a missing date.
            return to_json(_normalize(TypeAdapter(Any).dump_python(normalized)), fallback=fallback).decode()
    except PydanticSerializationError as error:
        raise (refusals[0] if refusals else error) from None
    except RecursionError:
        raise ToolError("it contains itself, or is nested too deeply") from None


def _unescape_json(text: str) -> str:
    """Replace Unicode escapes in JSON text with the characters, which cost far fewer tokens.

    Nothing else changes, so numbers and layout stay exact.
    """
    if not ("\\" in text and _JSON_START.match(text) and "\\u" in text):
        return text
    try:
        json.loads(text, parse_int=str)
    except ValueError, RecursionError:
        return text
    return _ESCAPES.sub(lambda run: json.dumps(json.loads(f'"{run[0]}"'), ensure_ascii=False)[1:-1], text)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_plain(value: Any) -> bool:
    """Whether the value has only dicts, lists, tuples and scalars. Named tuples and iterators do not qualify."""
    if type(value) not in (dict, list, tuple):
        return False
    for item in value.values() if type(value) is dict else value:
        if type(item) not in _SCALARS and not _is_plain(item):
            return False
    return True


def _normalize(value: Any) -> Any:
    """Convert what pydantic would refuse (ill-formed text, a missing date) or lose (a named tuple's field names)."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return well_formed(_unescape_json(value))
    if type(value) in _SCALARS:
        return value
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NaT or value is pandas.NA):
        return None
    if _is_orm_object(value) and not hasattr(value, "model_dump"):  # A pydantic model may exclude some of its fields.
        value = _orm_fields(value, ())
    elif hasattr(type(value), "_asdict"):
        value = _record(value._fields, value) if hasattr(value, "_fields") else value._asdict()
    if isinstance(value, dict):
        return {_normalize_key(key): _normalize(item) for key, item in value.items()}
    if isinstance(value, Iterator):  # Read it now, because `_as_json` may need a second attempt.
        value = _read_items(value)
    return [_normalize(item) for item in value] if isinstance(value, list | tuple | set | frozenset) else value


def _normalize_key(key: Any) -> Any:
    return tuple(map(_normalize_key, key)) if isinstance(key, tuple | frozenset) else _normalize(key)


def _convert_unknown(unknown: Any) -> Any:
    """Convert a value that pydantic has no JSON form for."""
    kind = type(unknown)
    if (normalized := _normalize(unknown)) is not unknown:  # It was inside a model or a dataclass.
        return normalized
    if isinstance(unknown, Media):
        raise ToolError(f"return the {kind.__name__} alone or in a flat list, not inside other data")
    if isinstance(unknown, msgspec.Struct):
        return msgspec.structs.asdict(unknown)
    if _is_a(unknown, "pandas", "DataFrame"):
        return _frame_records(unknown)
    if _is_a(unknown, "pandas", "Series"):
        if not unknown.index.is_unique:  # As keys, equal labels would replace each other.
            return _frame_records(unknown.to_frame("value" if unknown.name is None else unknown.name))
        return dict(zip(unknown.index, _cells(unknown), strict=True))
    if _is_a(unknown, "numpy", "ndarray") or _is_a(unknown, "numpy", "generic"):
        return _array_items(unknown)
    if _is_a(unknown, "sqlite3", "Row"):
        return _record(unknown.keys(), unknown)
    if _is_a(unknown, "xml.etree.ElementTree", "Element"):  # Its keys are only its attributes.
        return sys.modules["xml.etree.ElementTree"].tostring(unknown, "unicode")
    if hasattr(kind, "keys"):
        return dict(unknown)
    for method in _TO_LIST:  # `str()` of such an object would leave items out.
        if hasattr(kind, method):
            return getattr(unknown, method)()
    if isinstance(unknown, Iterable) and not _defines(unknown, "__str__"):
        return _read_items(unknown)
    return _text_or_attributes(unknown)


def _text_or_attributes(unknown: Any) -> Any:
    """An object's own text, or else its attributes if it is a simple record."""
    if hasattr(type(unknown), "__attrs_attrs__"):
        return {field.name: getattr(unknown, field.name) for field in unknown.__attrs_attrs__ if field.repr}
    if isinstance(unknown, SimpleNamespace):
        return vars(unknown)
    text = str(unknown)
    if _defines(unknown, "__str__") or not text.startswith("<"):  # Text such as `<Response [200]>` says too little.
        return text
    slots = [name for kind in type(unknown).__mro__ for name in vars(kind).get("__slots__", ())]
    fields = {name: getattr(unknown, name) for name in slots if hasattr(unknown, name)}
    fields |= getattr(unknown, "__dict__", {})
    # Private attributes or a custom `repr` suggest an object such as a client, which may contain a password.
    if fields and not _defines(unknown, "__repr__") and not any(name.startswith("_") for name in fields):
        return fields
    raise ToolError(f"a {type(unknown).__name__} has no useful form; return a dict, a dataclass or text in its place")


def _defines(value: Any, method: str) -> bool:
    return getattr(type(value), method) is not getattr(object, method)


def _record(names: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    """A join may give two columns one name. The later ones are numbered, so that no value is lost."""
    record: dict[str, Any] = {}
    for name, value in zip(map(str, names), values, strict=True):
        key = name
        count = 1
        while key in record:
            count += 1
            key = f"{name}_{count}"
        record[key] = value
    return record


def _frame_records(frame: Any) -> list[dict[str, Any]]:
    """One dict for each row. The index is included unless it only counts the rows."""
    if frame.index.names != [None] or not frame.index.equals(sys.modules["pandas"].RangeIndex(len(frame))):
        frame = frame.reset_index(allow_duplicates=True)
    names = [".".join(map(str, name)).strip(".") if isinstance(name, tuple) else name for name in frame.columns]
    keys = list(_record(names, names))
    columns = [_cells(column) for _, column in frame.items()]
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


def _cells(column: Any) -> list[Any]:
    """The column's values, with None for missing ones. In pandas, NaN also means missing."""
    return [None if missing else cell for cell, missing in zip(column.tolist(), column.isna().tolist(), strict=True)]


def _array_items(array: Any) -> Any:
    if array.dtype.kind in "Mm":  # `tolist` would give times in nanoseconds as bare integers.
        if array.ndim:
            return [_array_items(item) for item in array]
        return None if array != array else str(array)  # Only NaT differs from itself.
    if array.dtype.names:
        return [_array_items(row) for row in array] if array.ndim else _record(array.dtype.names, array)
    return array.tolist()


def load_orm_objects(value: Any) -> Any:
    """Run an ORM query, and reload objects that a commit has expired. Call this in the tool's thread."""
    if "sqlalchemy.orm" not in sys.modules:
        return value
    if _is_a(value, "sqlalchemy.orm", "Query"):
        value = _read_items(value)
    _refresh(value, _ORM_DEPTH)
    return value


def _refresh(value: Any, depth: int) -> None:
    if _is_orm_object(value):
        # Reading one expired column loads them all. If the session is closed, `_orm_fields` reports it.
        with suppress(Exception):
            for name in _expired_columns(value)[:1]:
                getattr(value, name)
    elif depth and isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _SCALARS:
                _refresh(item, depth - 1)


def _is_orm_object(value: Any) -> bool:
    """Whether it is an object of SQLAlchemy's ORM."""
    return hasattr(type(value), "_sa_class_manager")


def _expired_columns(row: Any) -> list[str]:
    state = row._sa_instance_state
    columns = state.mapper.column_attrs
    return [column.key for column in columns if column.key in state.expired_attributes and not column.deferred]


def _orm_fields(row: Any, ancestors: tuple[int, ...]) -> dict[str, Any]:
    """The columns and the loaded related objects. It makes no query, since this may not be the session's thread."""
    if _expired_columns(row):
        raise ToolError(
            f"a {type(row).__name__} was expired by a commit, and its session cannot load it again; "
            "refresh it before the session closes, or use expire_on_commit=False"
        )
    state = row._sa_instance_state
    columns = state.mapper.column_attrs.keys()
    fields = {name: state.dict.get(name) for name in columns if name in state.dict or not state.has_identity}
    ancestors = (*ancestors, id(row))
    for name, relationship in state.mapper.relationships.items():
        if (related := state.dict.get(name)) is None:
            continue
        if not relationship.uselist:
            if id(related) not in ancestors:
                fields[name] = _orm_fields(related, ancestors)
            continue
        others = related.values() if isinstance(related, Mapping) else related
        if not any(id(other) in ancestors for other in others):  # Skip a relationship that leads back.
            fields[name] = [_orm_fields(other, ancestors) for other in others]
    return fields
