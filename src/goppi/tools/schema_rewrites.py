"""Changes to a JSON Schema that the API needs: legal names, nullable types, required tags and inlined references.

Every function returns a copy or the unchanged schema. The declared schema must never be modified, because users' code
reads its names and stored runs identify a tool by its digest.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from goppi.core.values import Json, encode

_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
_SCHEMAS = ("items", "additionalProperties", "not", "anyOf", "oneOf", "allOf", "prefixItems")
_LEGAL_PARAMETER = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_PARAMETER_REFERENCE = re.compile(r"#/properties/([^/]*)(.*)", re.DOTALL)


def map_schemas(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Copy a schema and apply `change` to each subschema, innermost first. Data, such as a default, is skipped."""

    def visit(node: object) -> object:
        if isinstance(node, list):
            return [visit(item) for item in node]
        return map_schemas(node, change) if isinstance(node, dict) else node

    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS:
            copy[key] = {name: visit(node) for name, node in value.items()}
        elif key in _SCHEMAS:
            copy[key] = visit(value)
    return change(copy)


def without_keyword(schema: Json, keyword: str) -> Json:
    return map_schemas(schema, lambda node: {key: value for key, value in node.items() if key != keyword})


def without_titles(schema: Json) -> Json:
    """Pydantic's titles only repeat the names, and would cost tokens in every request."""
    return without_keyword(schema, "title")


def describe_rules(node: Json, rules: Json) -> None:
    """Add keywords that will not be enforced to the description, so that the model still sees them."""
    if rules:
        node["description"] = f"{node.get('description', '')} {encode(rules).decode()}".lstrip()


def legal_name(name: str, alphabet: str, length: int) -> str:
    """Make a name fit an alphabet and a length.

    A changed name ends in a digest of the original. That keeps it unique without depending on the other names.
    """
    if re.fullmatch(f"[{alphabet}]{{1,{length}}}", name):
        return name
    suffix = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(f'[^{alphabet}]+', '_', name)[: length - 9]}_{suffix}"


def wire_names(schema: Json) -> dict[str, str]:
    """Map each top-level parameter name that the API would refuse to a legal one, its wire name."""
    illegal = [name for name in schema.get("properties", ()) if not _LEGAL_PARAMETER.fullmatch(name)]
    return {name: legal_name(name, "a-zA-Z0-9_.-", 64) for name in illegal}


def with_wire_names(schema: Json) -> Json:
    """Use the wire names. Each description then begins with the real name, so the model knows what is meant."""
    if not (names := wire_names(schema)):
        return schema

    def update_reference(node: Json) -> Json:
        if pointer := _PARAMETER_REFERENCE.fullmatch(unquote(node.get("$ref", ""))):
            name = pointer[1].replace("~1", "/").replace("~0", "~")
            if name in names:
                node["$ref"] = f"#/properties/{names[name]}{pointer[2]}"
        return node

    renamed = map_schemas(schema, update_reference)
    renamed["properties"] = {
        names.get(name, name): _described_as(parameter, name) if name in names else parameter
        for name, parameter in renamed["properties"].items()
    }
    if "required" in renamed:
        renamed["required"] = [names.get(name, name) for name in renamed["required"]]
    return renamed


def _described_as(schema: Json | bool, name: str) -> Json | bool:
    if schema is False:
        return schema
    schema = {} if schema is True else schema
    return schema | {"description": f"{name}: {schema.get('description', '')}".removesuffix(": ")}


def with_nulls(schema: Json) -> Json:
    """Convert OpenAPI's `nullable: true`, which is not JSON Schema, to a type that allows null."""
    if b'"nullable"' not in encode(schema):
        return schema

    def allow_null(node: Json) -> Json:
        if node.pop("nullable", False) is not True:
            return node
        if "type" in node and not node.keys() & {"enum", "const", "$ref", "anyOf", "oneOf", "allOf"}:
            kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
            return node | {"type": list(dict.fromkeys([*kinds, "null"]))}
        outside: Json = {key: node.pop(key) for key in ("description", "default") if key in node}
        return {"anyOf": [node, {"type": "null"}], **outside}

    # The arguments as a whole are never null.
    return map_schemas({key: value for key, value in schema.items() if key != "nullable"}, allow_null)


def with_required_tags(schema: Json) -> Json:
    """Require the tag of each union, even if it has a default. Without it, the member cannot be identified."""
    if b'Of":' not in encode(schema):  # There is no `anyOf` or `oneOf`.
        return schema
    unions: list[Json] = []

    def collect(node: Json) -> Json:
        if node.keys() & {"anyOf", "oneOf"}:
            unions.append(node)
        return node

    root = map_schemas(schema, collect)  # This is a copy, so its parts can be changed below.
    for union in unions:
        members = [_resolved(member, root) for member in union.get("oneOf") or union["anyOf"]]
        members = [member for member in members if isinstance(member, dict) and "properties" in member]
        tags = _tags(union, members)
        for member in members:
            required = member.get("required", [])
            if missing := [name for name in member["properties"] if name in tags and name not in required]:
                member["required"] = [*missing, *required]
    return root


def _tags(union: Json, members: list[Json]) -> set[str]:
    """The declared tag, or else each property that has a fixed value in several members."""
    if isinstance(declared := union.get("discriminator"), dict):
        return {str(declared.get("propertyName"))}
    fixed = Counter(
        name
        for member in members
        for name, field in member["properties"].items()
        if isinstance(field, dict) and "const" in field
    )
    return {name for name, count in fixed.items() if count > 1}


def without_definitions(schema: Json) -> Json:
    """Replace each `$ref` with its definition. The schema must not be recursive."""

    def expand(node: Json) -> Json:
        if "$ref" not in node:
            return node
        other_keywords = {key: value for key, value in node.items() if key != "$ref"}
        return map_schemas(_resolved(node, schema), expand) | other_keywords

    return map_schemas({key: value for key, value in schema.items() if key not in ("$defs", "definitions")}, expand)


def _resolved(node: Any, root: Json) -> Any:
    """The definition that `node` refers to, if there is one."""
    if not (isinstance(node, dict) and "$ref" in node):
        return node
    section, _, name = node["$ref"].removeprefix("#/").partition("/")
    return root.get(section, {}).get(name) if section in ("$defs", "definitions") else None
