"""Converts an MCP tool's name, schema and results to forms that the API accepts."""

import base64
import copy
import json
from collections.abc import Callable
from typing import Any

import mcp_types as types
lazy from jsonschema import Draft202012Validator as Draft
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import DRAFT202012

from goppi.core.values import Json, digest, encode, text_block
from goppi.tools.content import Document, Image
from goppi.tools.context import ToolError
from goppi.tools.schema_rewrites import describe_rules, legal_name, map_schemas, with_wire_names, without_keyword
from goppi.tools.tool import Tool

_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_ATTACHED = "(attached)"
_MIN_MEDIA_LENGTH = 64  # Shorter base64 text could occur in other text by chance.


def tool_name(prefix: str, name: str) -> str:
    return legal_name(prefix + name, "a-zA-Z0-9_-", 128)


class ServerTool(Tool[..., Any]):
    """An MCP tool. The model sees its `format` and `pattern` rules, but only the server checks them.

    Servers often accept more than those rules say, as Notion does for ids.
    """

    def __init__(self, fn: Callable[..., Any], listed_schema: Json, **options: Any) -> None:
        self._listed_schema = acceptable_schema(listed_schema)
        super().__init__(fn, input_schema=map_schemas(self._listed_schema, _describe_text_rules), **options)

    @property
    def schema_digest(self) -> str:
        """This includes formats and patterns, since a change to one may change what a pending call means."""
        return digest(without_keyword(with_wire_names(self._listed_schema), "description"))


def _describe_text_rules(node: Json) -> Json:
    describe_rules(node, {key: node.pop(key) for key in ("format", "pattern") if key in node})
    return node


def fix_tool_list(result: Json) -> None:
    """Fix a list of tools before the `mcp` package sees it. It would refuse the whole list for one bad schema."""
    for tool in result["tools"] if isinstance(result.get("tools"), list) else ():
        if isinstance(tool, dict):
            tool.pop("outputSchema", None)
            tool["inputSchema"] = _without_invalid_keywords(tool.get("inputSchema") or {}) | {"type": "object"}


def acceptable_schema(original: Json) -> Json:
    valid = _without_invalid_keywords(original)
    valid = map_schemas(valid, lambda node: _without_broken_reference(node, valid))
    schema: Json = _flattened(valid, valid, ()) | {"type": "object"}
    schema.setdefault("properties", {})
    # Flattening may have moved what a reference points to.
    return map_schemas(schema, lambda node: _without_broken_reference(node, schema))


def _without_invalid_keywords(original: Json) -> Json:
    """The API accepts only draft 2020-12. Servers also send older drafts, and patterns that Python cannot read."""
    schema = copy.deepcopy({key: value for key, value in original.items() if key not in ("$schema", "$id")})
    validator = Draft(Draft.META_SCHEMA, format_checker=Draft.FORMAT_CHECKER)
    while error := next(validator.iter_errors(schema), None):
        path = list(error.absolute_path)
        while isinstance(path[-1], int):
            path.pop()
        parent: Any = schema
        for step in path[:-1]:
            parent = parent[step]
        if path[-2:-1] == ["properties"] and parent[path[-1]] != {}:
            parent[path[-1]] = {}  # The parameter stays, and may be anything.
        else:
            del parent[path[-1]]
    return schema


def _target(reference: str, root: Json) -> Json | None:
    try:
        found = Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except Unresolvable, ValueError, TypeError:  # A pointer into a list or a scalar gives the last two.
        return None
    return found if isinstance(found, dict) else None


def _without_broken_reference(node: Json, root: Json) -> Json:
    if "$ref" in node and _target(node["$ref"], root) is None:
        del node["$ref"]
    return node


def _flattened(node: Json, root: Json, followed: tuple[str, ...]) -> Json:
    """The API refuses references and combinations at the top, so merge their parameters into one object."""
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
        keyword = "allOf" if kind == "allOf" else "anyOf"
        joined = {key: found[0] if len(found) == 1 else {keyword: found} for key, found in forms.items()}
        flat["properties"] = flat.get("properties", {}) | joined
        required_sets = [branch.get("required", []) for branch in branches]
        required = [
            key
            for keys in required_sets
            for key in keys
            if kind == "allOf" or all(key in other for other in required_sets)
        ]
        flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *required]))
        if kind != "allOf" and any(set(keys) - set(required) for keys in required_sets):
            choice = f"Give one of these sets of parameters: {encode(required_sets).decode()}"
            flat["description"] = f"{flat.get('description', '')} {choice}".lstrip()
    return flat


def read_result(result: types.CallToolResult) -> Any:
    """Convert an MCP result to what a tool returns. An error result raises `ToolError`."""
    parts = [_part(block) for block in result.content]
    if (structured := result.structured_content) is not None:
        texts = [part for part in parts if isinstance(part, str)]
        if not _repeats(structured, texts) and not _repeats(structured, list(map(_as_json, result.content))):
            parts.append(json.dumps(structured, ensure_ascii=False, separators=(",", ":")))
    # Servers repeat an image's data in their structured content, and often again in a text block.
    for data in filter(None, map(_base64_of, result.content)):
        if len(data) >= _MIN_MEDIA_LENGTH:
            parts = [part.replace(data, _ATTACHED) if isinstance(part, str) else part for part in parts]
    if result.is_error:
        message = "\n".join(part for part in parts if isinstance(part, str))
        raise ToolError(message.strip() or "The MCP server reported an error, with no message.")
    if len(parts) <= 1:
        return parts[0] if parts else None
    return [text_block(part) if isinstance(part, str) else part for part in parts]


def _as_json(block: types.ContentBlock) -> str:
    return block.model_dump_json(by_alias=True, exclude_none=True)


def _base64_of(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob
    return None


def _part(block: types.ContentBlock) -> str | Image | Document:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _media(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"{resource.uri}:\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _media(resource.blob, resource.mime_type or "binary data")
    return _as_json(block)


def _media(data: str, kind: str) -> str | Image | Document:
    """What the API cannot take becomes a note, so that the rest of the result is not lost."""
    try:
        if kind.startswith("image/"):
            return Image(base64.b64decode(data))
        if kind.startswith("text/") or kind in ("application/pdf", "application/json"):
            return Document(base64.b64decode(data))
    except ValueError as error:
        return f"[Left out: {kind}. {error}]"
    return f"[Left out: {kind}, which the model cannot read]"


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the texts have the same data. Most servers send it twice, often once inside `{"result": ...}`."""
    values = [_parsed(text) for text in texts]
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return bool(texts) and any(data in (texts, values, *texts, *values) for data in [structured, *wrapped])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text
