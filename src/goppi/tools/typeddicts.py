"""Pydantic refuses `typing.TypedDict` before Python 3.12, so it is given twins from `typing_extensions`."""

import sys
import typing
from types import GenericAlias, UnionType
from typing import Any, cast

import typing_extensions


def with_usable_typeddicts(hint: Any) -> Any:
    return hint if sys.version_info >= (3, 12) else _replace(hint, {})


def _replace(hint: Any, twins: dict[type, Any]) -> Any:
    if typing.is_typeddict(hint):
        if hint not in twins:
            # Registered before its fields are read, since they may refer back to it.
            twin = twins[hint] = cast(Any, typing_extensions.TypedDict)(hint.__name__, {})
            fields = typing.get_type_hints(hint, include_extras=True)
            twin.__annotations__ = {name: _replace(field, twins) for name, field in fields.items()}
            for name in ("__doc__", "__module__", "__required_keys__", "__optional_keys__", "__pydantic_config__"):
                if hasattr(hint, name):
                    setattr(twin, name, getattr(hint, name))
        return twins[hint]
    if typing.get_origin(hint) is None:
        return hint
    old = getattr(hint, "__args__", ())
    if (new := tuple(_replace(argument, twins) for argument in old)) == old:
        return hint
    if isinstance(hint, UnionType):
        return cast(Any, typing.Union)[new]
    return cast(Any, hint.__origin__)[new] if isinstance(hint, GenericAlias) else hint.copy_with(new)
