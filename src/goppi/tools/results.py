"""Whatever a tool returns or raises, as content that makes a valid request."""

import inspect
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec

from goppi.core import notes
from goppi.core.values import Content, Json, encode, sendable, text_block, well_formed
from goppi.tools.content import Document, Image, Media, image_type, is_block
from goppi.tools.context import ToolError

MAX_TEXT_CHARACTERS = 100_000_000
MAX_ERROR_CHARACTERS = 20_000
MAX_ITEMS = 1_000_000  # Of a lazy result, which may have no end.
_OPENS_JSON = re.compile(r"\s*[{[]")
_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")
_SCALARS = {str, int, float, bool, type(None), date, datetime, Decimal, UUID}
_TO_LIST = ("tolist", "to_dicts", "to_pylist", "to_list")  # Arrays, and the tables of Polars and Arrow.
_ROW_DEPTH = 4  # How deep in lists and dicts `load_rows` looks.


def drained(value: Any) -> Any:
    """The contents of a file, a cursor or a generator; any other value as it is."""
    if isinstance(value, io.BytesIO | io.StringIO):  # Just written, so its position is at the end.
        return value.getvalue()
    if isinstance(value, io.RawIOBase | io.BufferedIOBase | io.TextIOBase):
        with value:
            return value.read(MAX_TEXT_CHARACTERS + 1)  # Past every limit, so a cut one is refused.
    return listed(value) if isinstance(value, Iterator) else value


async def adrained(value: Any) -> Any:
    if inspect.isawaitable(value):
        value = await value
    if not inspect.isasyncgen(value):
        return load_rows(drained(value))
    items = []
    async for item in value:
        items.append(item)
        few_enough(items)
    return items


def listed(items: Iterable[Any]) -> list[Any]:
    return few_enough(list(itertools.islice(items, MAX_ITEMS + 1)))


def few_enough(items: list[Any]) -> list[Any]:
    if len(items) > MAX_ITEMS:
        raise ToolError(f"The call ran, but its result has over {MAX_ITEMS:,} items; ask for less")
    return items


def result_content(value: Any) -> Content:
    """Raises `ToolError` if the value cannot be sent."""
    value = drained(value)
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        if len(data) > MAX_TEXT_CHARACTERS:
            raise ToolError(f"it is over the limit of {MAX_TEXT_CHARACTERS:,} bytes; ask for less")
        is_pdf = data.startswith(b"%PDF-")
        value = Image(data) if image_type(data) else Document(data) if is_pdf else data.decode("utf-8-sig", "replace")
    if isinstance(value, str):
        return _text(value)
    parts = value if isinstance(value, list | tuple) else [value]
    suspects = (part for part in parts if type(part) is not dict or "type" in part)
    has_media = any(isinstance(part, Media) or (is_block(part) and part["type"] != "text") for part in suspects)
    if has_media or (parts is value and parts and all(map(is_block, parts))):
        blocks = sendable([_block(part) for part in parts])
        if len({block["type"] == "tool_reference" for block in blocks}) > 1:
            raise ToolError("tool references cannot be mixed with other content")
        if not all(isinstance(part, Image | str) for part in parts):
            encode(blocks)  # Raises here, where it costs one result and not the run.
        return blocks or notes.NO_OUTPUT
    return notes.NO_OUTPUT if value is None else _text(as_json(value))


def error_content(error: BaseException) -> str:
    """Text alone, and never empty: the API refuses other error results."""
    if isinstance(error, BaseExceptionGroup):  # Its own message only counts the errors.
        return "\n".join(map(error_content, error.exceptions))[:MAX_ERROR_CHARACTERS]
    for_the_model = isinstance(error, ToolError) or type(error).__name__ == "ToolError"  # Or the SDK's.
    is_data = len(error.args) == 1 and isinstance(error.args[0], dict | list)
    message = str(error)
    if is_data:
        with suppress(Exception):  # The error itself must reach the model, whatever it holds.
            message = as_json(error.args[0])
    message = well_formed(unescape_json(message)[:MAX_ERROR_CHARACTERS]).strip()
    return message if for_the_model and message else f"{type(error).__name__}: {message}".removesuffix(": ")


def _block(part: Any) -> Json:
    if isinstance(part, Media):
        return part.block
    if not is_block(part):
        return text_block(_text(part if isinstance(part, str) else as_json(part)))
    block: Json = part
    return block | {"text": _text(block["text"])} if block["type"] == "text" and block["text"].strip() else block


def _text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ToolError(f"its {len(text):,} characters are over the limit of {MAX_TEXT_CHARACTERS:,}; ask for less")
    return notes.NO_OUTPUT if not text or text.isspace() else well_formed(unescape_json(text))


def as_json(value: Any) -> str:
    """Raises `ToolError` if a part of the value has no useful form."""
    from pydantic_core import PydanticSerializationError, to_json

    refusals: list[ToolError] = []  # Pydantic would wrap them in an error of its own.

    def stand_in(unknown: Any) -> Any:
        try:
            return _plain(_stand_in(unknown))
        except ToolError as refusal:
            refusals.append(refusal)
            raise

    try:
        with suppress(PydanticSerializationError):  # Most data is fit as it is, unless a string holds escaped JSON.
            if _is_ordinary(value) and "\\\\u" not in (text := to_json(value).decode()):
                return text
        plain = _plain(value)
        try:
            return to_json(plain, fallback=stand_in).decode()
        except PydanticSerializationError:  # Ill-formed text or a missing date, inside a model or a dataclass.
            from pydantic import TypeAdapter

            return to_json(_plain(TypeAdapter(Any).dump_python(plain)), fallback=stand_in).decode()
    except PydanticSerializationError as error:
        raise (refusals[0] if refusals else error) from None
    except RecursionError:
        raise ToolError("it contains itself, or is nested too deeply") from None


def unescape_json(text: str) -> str:
    """Escapes cost several times the tokens. Only they change, so numbers and layout stay exact."""
    if not ("\\" in text and _OPENS_JSON.match(text) and "\\u" in text):
        return text
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return text
    return _ESCAPES.sub(lambda run: json.dumps(json.loads(f'"{run[0]}"'), ensure_ascii=False)[1:-1], text)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_ordinary(value: Any) -> bool:
    """Whether it is only dicts, lists and tuples of scalars: no named tuple, and nothing that can be read only once."""
    if type(value) not in (dict, list, tuple):
        return False
    for item in value.values() if type(value) is dict else value:
        if type(item) not in _SCALARS and not _is_ordinary(item):
            return False
    return True


def _plain(value: Any) -> Any:
    """Without what pydantic would refuse (ill-formed text, a missing date) or lose (a named tuple's names)."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return well_formed(unescape_json(value))
    if type(value) in _SCALARS:
        return value
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NaT or value is pandas.NA):
        return None
    if _is_mapped(value) and not hasattr(value, "model_dump"):  # A pydantic model may exclude some of its fields.
        value = _mapped_fields(value, ())
    elif hasattr(type(value), "_asdict"):
        value = _record(value._fields, value) if hasattr(value, "_fields") else value._asdict()
    if isinstance(value, dict):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterator):  # Now, because `as_json` may need a second attempt.
        value = listed(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple | set | frozenset) else value


def _plain_key(key: Any) -> Any:
    return tuple(map(_plain_key, key)) if isinstance(key, tuple | frozenset) else _plain(key)


def _stand_in(unknown: Any) -> Any:
    """For a value that pydantic has no JSON form for."""
    kind = type(unknown)
    if (plain := _plain(unknown)) is not unknown:  # It was inside a model or a dataclass.
        return plain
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
    for method in _TO_LIST:  # The text of these leaves items out.
        if hasattr(kind, method):
            return getattr(unknown, method)()
    if isinstance(unknown, Iterable) and not _defines(unknown, "__str__"):
        return listed(unknown)
    return _described(unknown)


def _described(unknown: Any) -> Any:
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
    # Private attributes, or a `repr` of its own, mark an object such as a client, whose insides may hold a password.
    if fields and not _defines(unknown, "__repr__") and not any(name.startswith("_") for name in fields):
        return fields
    raise ToolError(f"a {type(unknown).__name__} has no useful form; return a dict, a dataclass or text in its place")


def _defines(value: Any, method: str) -> bool:
    return getattr(type(value), method) is not getattr(object, method)


def _record(names: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    """A join may give two columns one name. The later ones are numbered, so that no value is lost."""
    record: dict[str, Any] = {}
    for name, value in zip(map(str, names), values, strict=True):
        key, count = name, 1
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
    """In pandas, NaN too means that the value is missing."""
    return [None if missing else cell for cell, missing in zip(column.tolist(), column.isna().tolist(), strict=True)]


def _array_items(array: Any) -> Any:
    if array.dtype.kind in "Mm":  # `tolist` would give times in nanoseconds as bare integers.
        return [_array_items(item) for item in array] if array.ndim else None if array != array else str(array)
    if array.dtype.names:
        return [_array_items(row) for row in array] if array.ndim else _record(array.dtype.names, array)
    return array.tolist()


def load_rows(value: Any) -> Any:
    """Run an ORM query, and load again the objects that a commit expired. Call it in the tool's own thread."""
    if "sqlalchemy.orm" not in sys.modules:
        return value
    if _is_a(value, "sqlalchemy.orm", "Query"):
        value = listed(value)
    _refresh(value, _ROW_DEPTH)
    return value


def _refresh(value: Any, depth: int) -> None:
    if _is_mapped(value):
        # To read one expired column loads them all. If the session is closed, `_mapped_fields` reports it.
        with suppress(Exception):
            for name in _expired_columns(value)[:1]:
                getattr(value, name)
    elif depth and isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _SCALARS:
                _refresh(item, depth - 1)


def _is_mapped(value: Any) -> bool:
    """Whether it is an object of SQLAlchemy's ORM."""
    return hasattr(type(value), "_sa_class_manager")


def _expired_columns(row: Any) -> list[str]:
    state = row._sa_instance_state
    columns = state.mapper.column_attrs
    return [column.key for column in columns if column.key in state.expired_attributes and not column.deferred]


def _mapped_fields(row: Any, above: tuple[int, ...]) -> dict[str, Any]:
    """Its columns, and the related objects that are loaded. No query is made: this may be another thread."""
    if _expired_columns(row):
        raise ToolError(
            f"a {type(row).__name__} was expired by a commit, and its session cannot load it again; "
            "refresh it before the session closes, or use expire_on_commit=False"
        )
    state = row._sa_instance_state
    columns = state.mapper.column_attrs.keys()
    fields = {name: state.dict.get(name) for name in columns if name in state.dict or not state.has_identity}
    above = (*above, id(row))
    for name, relationship in state.mapper.relationships.items():
        if (related := state.dict.get(name)) is None:
            continue
        if not relationship.uselist:
            if id(related) not in above:
                fields[name] = _mapped_fields(related, above)
            continue
        others = related.values() if isinstance(related, Mapping) else related
        if not any(id(other) in above for other in others):  # That would be the way back to where we came from.
            fields[name] = [_mapped_fields(other, above) for other in others]
    return fields
