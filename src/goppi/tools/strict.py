"""Strict schemas: the subset of JSON Schema that the API can enforce while the model writes."""

from dataclasses import dataclass

from goppi.core.values import Json
from goppi.tools.schema_rewrites import describe_rules, map_schemas

_KEPT = {"type", "description", "properties", "required", "additionalProperties", "items", "enum", "const"}
_KEPT |= {"anyOf", "$ref", "$defs", "definitions", "default"}
_DROPPED = {"title", "$schema", "$comment", "discriminator"}
_STRUCTURAL = {"allOf", "not", "if", "prefixItems", "patternProperties", "propertyNames", "dependentSchemas", "$id"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")


class NotStrict(Exception):
    """Says why a schema has no strict form."""


@dataclass(frozen=True)
class StrictSchema:
    schema: Json
    # The API limits how many optional and union parameters all the schemas of one request have in total.
    optional: int
    unions: int


def strict_schema(schema: Json) -> StrictSchema:
    """Move constraints that the API refuses into descriptions. Local validation still enforces them."""
    strict = map_schemas(schema, _make_strict)
    optional, unions = _count(strict, strict, (), {})
    return StrictSchema(schema=strict, optional=optional, unions=unions)


def _make_strict(node: Json) -> Json:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if unsupported := node.keys() & (_STRUCTURAL | {"oneOf"}):
        raise NotStrict(f"it uses {min(unsupported)}")
    if not node.keys() & {"type", "anyOf", "$ref", "enum", "const"}:
        raise NotStrict("a value may be anything")
    if "anyOf" in node and node.keys() & {"type", "properties"}:
        raise NotStrict("it has anyOf beside a type")
    if any(isinstance(value, dict | list) for value in [*node.get("enum", ()), node.get("const")]):
        raise NotStrict("an enum holds more than scalars")
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "enum" in node and len(kinds) > 1:
        raise NotStrict("an enum has several types")
    if "array" in kinds and not isinstance(node.get("items"), dict):
        raise NotStrict("an array may hold anything")
    if "object" in kinds:
        # By default, an object that lists properties is treated as closed, and one that lists none as free-form.
        closed = node.get("additionalProperties", not node.get("properties")) is False
        if not closed or not set(node.get("required", ())) <= node.get("properties", {}).keys():
            raise NotStrict("it has a free-form object")
        node |= {"properties": node.get("properties", {}), "additionalProperties": False}

    def enforceable(key: str) -> bool:
        return key in _KEPT or (key == "format" and node[key] in _FORMATS) or (key == "minItems" and node[key] <= 1)

    kept = {key: value for key, value in node.items() if enforceable(key)}
    describe_rules(kept, {key: value for key, value in node.items() if key not in kept and key not in _DROPPED})
    return kept


def _count(node: object, root: Json, path: tuple[str, ...], known: dict[str, tuple[int, int]]) -> tuple[int, int]:
    """Count the optional and the union parameters. A definition counts once for each use."""
    if not isinstance(node, dict):
        raise NotStrict("a value may be anything")
    if ref := node.get("$ref"):
        if ref == "#" or ref in path:
            raise NotStrict("it is recursive")
        if ref not in known:
            section, _, name = ref.removeprefix("#/").partition("/")
            if section not in ("$defs", "definitions") or name not in root.get(section, {}):
                raise NotStrict(f"it refers to {ref}")
            known[ref] = _count(root[section][name], root, (*path, ref), known)
        return known[ref]
    properties = node.get("properties", {})
    children = [*properties.values(), *node.get("anyOf", ()), *([node["items"]] if "items" in node else [])]
    counts = [_count(child, root, path, known) for child in children]
    optional = len(properties.keys() - set(node.get("required", ())))
    union = "anyOf" in node or isinstance(node.get("type"), list)
    return optional + sum(count[0] for count in counts), union + sum(count[1] for count in counts)
