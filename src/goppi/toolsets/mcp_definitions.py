"""An MCP tool's name and schema, in a form that the API accepts. The server still checks its own rules."""

import copy
import re
from collections.abc import Callable
from typing import Any

from goppi.core.values import Json, digest, encode
from goppi.tools.strict import map_schemas
from goppi.tools.tool import Tool, shape_of
from goppi.tools.wire import legal_name, with_wire_names

LEGAL_PREFIX = re.compile(r"[a-zA-Z0-9_-]{0,32}")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")


def tool_name(prefix: str, name: str) -> str:
    return legal_name(prefix + name, "a-zA-Z0-9_-", 128)


class ServerTool(Tool[..., Any]):
    """The server judges its own formats and patterns. It is often more lenient than they say, as Notion is with ids."""

    def __init__(self, fn: Callable[..., Any], listed_schema: Json, **options: Any) -> None:
        self._listed_schema = acceptable_schema(listed_schema)
        super().__init__(fn, input_schema=map_schemas(self._listed_schema, _with_text_rules_as_advice), **options)

    @property
    def schema_digest(self) -> str:
        """With the formats and patterns, since a change to one may change what a waiting call means."""
        return digest(shape_of(with_wire_names(self._listed_schema)))


def _with_text_rules_as_advice(node: Json) -> Json:
    if rules := {key: node.pop(key) for key in ("format", "pattern") if key in node}:
        node["description"] = f"{node.get('description', '')} {encode(rules).decode()}".lstrip()
    return node


def mend_listing(result: Json) -> None:
    """The `mcp` package refuses a whole list of tools for one sloppy schema, so this comes before it."""
    for tool in result["tools"] if isinstance(result.get("tools"), list) else ():
        if isinstance(tool, dict):
            tool.pop("outputSchema", None)
            tool["inputSchema"] = _without_invalid_keywords(tool.get("inputSchema") or {}) | {"type": "object"}


def acceptable_schema(original: Json) -> Json:
    valid = _without_invalid_keywords(original)
    valid = map_schemas(valid, lambda node: _without_lost_reference(node, valid))
    schema: Json = _flattened(valid, valid, ()) | {"type": "object"}
    schema.setdefault("properties", {})
    # Flattening may have moved what a reference points to.
    return map_schemas(schema, lambda node: _without_lost_reference(node, schema))


def _without_invalid_keywords(original: Json) -> Json:
    """The API takes draft 2020-12 alone. Servers also send older drafts, and patterns that Python cannot read."""
    from jsonschema import Draft202012Validator as Draft

    schema = copy.deepcopy({key: value for key, value in original.items() if key not in ("$schema", "$id")})
    judge = Draft(Draft.META_SCHEMA, format_checker=Draft.FORMAT_CHECKER)
    while error := next(judge.iter_errors(schema), None):
        path = list(error.absolute_path)
        while isinstance(path[-1], int):
            path.pop()
        holder: Any = schema
        for step in path[:-1]:
            holder = holder[step]
        if path[-2:-1] == ["properties"] and holder[path[-1]] != {}:
            holder[path[-1]] = {}  # The parameter stays, and may be anything.
        else:
            del holder[path[-1]]
    return schema


def _target(reference: str, root: Json) -> Json | None:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        found = Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):  # A pointer into a list or a scalar gives the last two.
        return None
    return found if isinstance(found, dict) else None


def _without_lost_reference(node: Json, root: Json) -> Json:
    if "$ref" in node and _target(node["$ref"], root) is None:
        del node["$ref"]
    return node


def _flattened(node: Json, root: Json, followed: tuple[str, ...]) -> Json:
    """The API refuses references and combinations at the top, so their parameters join in one object."""
    flat = {key: value for key, value in node.items() if key not in (*_COMBINATIONS, "$ref")}
    if (reference := node.get("$ref")) and reference not in followed:
        target = _without_invalid_keywords(_target(reference, root) or {})
        flat = _flattened(target, root, (*followed, reference)) | flat
    for kind in _COMBINATIONS:
        if not (branches := [_flattened(b, root, followed) for b in node.get(kind, ()) if isinstance(b, dict)]):
            continue
        forms: dict[str, list[Any]] = {}
        for branch in branches:
            for key, form in branch.get("properties", {}).items():
                if form not in forms.setdefault(key, []):
                    forms[key].append(form)
        joiner = "allOf" if kind == "allOf" else "anyOf"
        joined = {key: found[0] if len(found) == 1 else {joiner: found} for key, found in forms.items()}
        flat["properties"] = flat.get("properties", {}) | joined
        needs = [branch.get("required", []) for branch in branches]
        needed = [key for keys in needs for key in keys if kind == "allOf" or all(key in other for other in needs)]
        flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *needed]))
        if kind != "allOf" and any(set(keys) - set(needed) for keys in needs):
            choice = f"Give one of these sets of parameters: {encode(needs).decode()}"
            flat["description"] = f"{flat.get('description', '')} {choice}".lstrip()
    return flat
