"""How the stand-in refuses, and its rules for parameters, tools, schemas, platforms and containers.

The rules for messages are in `history`, those for images and PDFs in `media`, and those for cache markers in `usage`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from goppi.claude.models import BEDROCK, CLAUDE, VERTEX, Model, Platform, StrictLimits, is_retired, lookup, plain_id
from goppi.core.values import DAY, Json, as_blocks

THINKING = ("thinking", "redacted_thinking")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
_COMPACTION_BETA = "compact-2026-09-04"
_THRESHOLD_BETA = "compact-2026-01-12"
_INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
_EXTRA = "Extra inputs are not permitted"
_NEEDS_BETA = {  # Any one of the betas is enough.
    "compaction": {_COMPACTION_BETA},
    "context_management": {"context-management-2025-06-27", _THRESHOLD_BETA},
    "fallbacks": {"server-side-fallback-2026-06-01", "server-side-fallback-2026-07-01"},
    "output_config.task_budget": {"task-budgets-2026-03-13"},
    "resumption": {"resumption-2026-10-08"},
    "thinking.adaptive.block_binding": {BINDING_BETA},
}
_SYSTEM_MESSAGE_NEEDS_BETA = {
    "clear_at": "mid-conversation-system-clear-at-2026-08-21",
    "output_config": "mid-conversation-output-config-2026-07-01",
}
_BUILT_IN_NAMES = {
    "bash_20250124": "bash",
    "memory_20250818": "memory",
    "text_editor_20250728": "str_replace_based_edit_tool",
    "tool_search_tool_bm25_20251119": "tool_search_tool_bm25",
    "tool_search_tool_regex_20251119": "tool_search_tool_regex",
    "wait_20261101": "wait",
}
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_PROPERTY_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_NOT_IN_STRICT = {
    *("oneOf", "not", "discriminator", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("maxItems", "uniqueItems", "prefixItems", "contains", "minContains", "maxContains"),
}
_STRICT_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"}
_NOT_A_SIMPLE_PATTERN = re.compile(r"(?<!\\)(\(\?<?[=!]|\\[1-9])")  # Lookaround, or a back-reference.
_STILL_ON_THE_CLOUDS = ("claude-sonnet-4-5",)
_NOT_STRICT_ON_BEDROCK = re.compile(r"claude-fable-5(-\d+)?")
VERTEX_POLICY = "Organization Policy constraint constraints/vertexai.allowedPartnerModelFeatures violated"
_CONTAINER_LIFETIME = 30 * DAY
_ANNOUNCED_LIFETIME = 3600  # A reply's `expires_at` is shorter than the real lifetime, and moves with each use.


class Refused(Exception):
    """A request that a correct client would not have sent. It fails the test."""

    def __init__(self, message: str, status: int = 400, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})


class TooLong(Refused):
    """The prompt does not fit the context window."""


class Unforeseen(Refused):
    """A refusal that no client could have foreseen. It does not fail the test, since the client should recover."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refused(message)


def path_of(body: Json, wanted: Json) -> str:
    """The path of a block in the request. The block is found by identity, since others may be equal to it."""
    return next(
        f"messages.{number}.content.{index}"
        for number, message in enumerate(body["messages"])
        for index, block in enumerate(as_blocks(message.get("content") or []))
        if block is wanted
    )


def container_id(body: Json) -> str | None:
    container = body.get("container")
    return container.get("id") if isinstance(container, dict) else container


def check_parameters(body: Json, betas: list[str], model: Model) -> None:
    config = body.get("output_config", {})
    thinking = body.get("thinking", {})
    for name in body.keys() & {"temperature", "top_p", "top_k"}:
        raise Refused(f"{name}: {_EXTRA}")
    require(type(body["max_tokens"]) is int, "max_tokens: Input should be a valid integer")
    require(body["max_tokens"] >= 0, "max_tokens: Input should be greater than or equal to 0")
    _check_betas(body, betas)
    _check_tool_choice(body)
    _check_edits(body, betas)
    budget = config.get("task_budget", {}).get("total", 20_000)
    require(budget >= 20_000, "output_config.task_budget.total: Input should be greater than or equal to 20000")
    minutes = body.get("server_timeout_minutes")
    require(minutes is None or 15 <= minutes <= 60, "server_timeout_minutes: Input should be from 15 to 60")
    if "block_binding" in thinking and thinking["type"] in ("disabled", "between_tools"):
        raise Refused(f"thinking.{thinking['type']}.block_binding: {_EXTRA}")
    for block in as_blocks(body.get("system") or []):
        require(block["text"].strip(), "system: text content blocks must contain non-whitespace text")
    if body["max_tokens"] == 0:
        shapes_a_reply = thinking.get("type") == "enabled" or "format" in config or _forces_a_tool(body)
        require(not body.get("stream"), "max_tokens: 0 cannot be streamed")
        require(not shapes_a_reply, "max_tokens: 0 takes no thinking budget, output format or forced tool_choice")
    for name in body.get("diagnostics", {}).keys() - {"previous_message_id"}:
        raise Refused(f"diagnostics.{name}: {_EXTRA}")
    if model.known:
        _check_model_features(body, model)


def _forces_a_tool(body: Json) -> bool:
    return body.get("tool_choice", {}).get("type") in ("any", "tool")


def _check_betas(body: Json, betas: list[str]) -> None:
    given = {*body, *(f"output_config.{name}" for name in body.get("output_config", ()))}
    given |= {f"thinking.adaptive.{name}" for name in body.get("thinking", ())}
    for name, enough in _NEEDS_BETA.items():
        if name in given and enough.isdisjoint(betas):
            raise Refused(f"{name}: {_EXTRA}")
    changes_tools = "mid-conversation-tool-changes-2026-07-01" in betas or _INLINE_TOOLS_BETA in betas
    for number, message in enumerate(body["messages"]):
        if message["role"] != "system":
            continue
        for name, beta in _SYSTEM_MESSAGE_NEEDS_BETA.items():
            require(name not in message or beta in betas, f"messages.{number}.{name}: {_EXTRA}")
        for index, block in enumerate(as_blocks(message.get("content") or [])):
            if "tool" in block:
                allowed = _INLINE_TOOLS_BETA in betas if "definition" in block["tool"] else changes_tools
                require(allowed, f"messages.{number}.content.{index}: this `{block['type']}` block needs its beta")


def _check_tool_choice(body: Json) -> None:
    if (choice := body.get("tool_choice")) is None:
        return
    require(body.get("tools"), "tool_choice may only be specified while providing tools")
    require(
        choice["type"] in ("auto", "any", "tool", "none"),
        f"tool_choice: Input tag '{choice['type']}' found using 'type' does not match any of the expected tags: "
        "'auto', 'any', 'tool', 'none'",
    )
    if choice["type"] == "tool":
        names = [tool.get("name") for tool in body["tools"]]
        require(choice["name"] in names, f"Tool '{choice['name']}' not found in provided tools")


def _check_edits(body: Json, betas: list[str]) -> None:
    for index, edit in enumerate(body.get("context_management", {}).get("edits", ())):
        at = f"context_management.edits.{index}"
        if edit["type"] == "clear_thinking_20251015":
            require(index == 0, f"{at}: `clear_thinking_20251015` must be the first edit")
        elif edit["type"] == "compact_20260112":
            require(_THRESHOLD_BETA in betas, f"{at}: `compact_20260112` needs its beta")
            trigger = (edit.get("trigger") or {}).get("value", 150_000)
            require(trigger >= 50_000, f"{at}.compact_20260112.trigger.value: Input should be at least 50000")


def _check_model_features(body: Json, model: Model) -> None:
    config = body.get("output_config", {})
    thinking = body.get("thinking", {})
    if body["max_tokens"] > model.max_output:
        raise Refused(
            f"max_tokens: {body['max_tokens']} > {model.max_output}, which is the maximum allowed number of output "
            f"tokens for {body['model']}"
        )
    if "effort" in config and config["effort"] not in model.efforts:
        require(model.efforts, "This model does not support the effort parameter.")
        supported = ", ".join(sorted(model.efforts))
        raise Refused(f"This model does not support effort level '{config['effort']}'. Supported levels: {supported}.")
    require("task_budget" not in config or model.task_budget, "This model does not support task budgets")
    if _forces_a_tool(body):
        require(model.forced_choice, 'tool_choice: type "tool" and "any" are not supported for this model.')
        require(thinking.get("type") != "enabled", "Thinking may not be enabled when tool_choice forces tool use.")
    unsupported = f'"thinking.type.{thinking.get("type")}" is not supported for this model.'
    match thinking.get("type"):
        case "adaptive":
            require(model.thinking == "adaptive", "adaptive thinking is not supported on this model")
        case "enabled":
            budget = thinking["budget_tokens"]
            require(model.thinking == "budget" or "xhigh" not in model.efforts, unsupported)
            require(budget >= 1024, "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
            require(budget < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`.")
        case "disabled" | "between_tools":
            require(thinking["type"] == model.thinking_off, unsupported)
            too_high = config.get("effort") in ("xhigh", "max") and not model.off_at_any_effort
            require(not too_high, "output_config.effort: this level is not supported when thinking is off")


def check_compaction(body: Json, betas: list[str], model: Model) -> None:
    config = body.get("output_config", {})
    signed = [
        (number, index)
        for number, message in enumerate(body["messages"])
        for index, block in enumerate(as_blocks(message.get("content") or []))
        if block["type"] == "compaction" and block.get("signature")
    ]
    for number, index in signed:
        at = f"messages.{number}.content.{index}"
        require(_COMPACTION_BETA in betas, f"{at}: a signed `compaction` block needs its beta")
        goes_first = body["messages"][0]["role"] == "assistant" and number == index == 0
        require(goes_first, f"{at}: a signed `compaction` block must come first, in an assistant message")
        edits = [edit["type"] for edit in body.get("context_management", {}).get("edits", ())]
        require("compact_20260112" not in edits, "context_management: no threshold after an on-demand compaction")
    if signed or "compaction" in body:
        require(model.compacts or not model.known, "This model does not support compaction")
        has_remaining = "remaining" in config.get("task_budget", {})
        require(not has_remaining, "output_config.task_budget.remaining: not allowed with compaction")
    if "compaction" in body:
        require(body["compaction"]["type"] == "summarize", "compaction.type: Input should be 'summarize'")
        instructions = body["compaction"].get("instructions", "")
        require(len(instructions) <= 16_384, "compaction.instructions: String should have at most 16384 characters")
        clash = body.keys() & {"context_management", "stop_sequences"} or _forces_a_tool(body) or "format" in config
        require(not clash, "compaction: no context_management, stop_sequences, forced tool_choice or output format")


def check_tools(body: Json, model: Model) -> None:
    tools = body.get("tools", ())
    names = [tool["name"] for tool in tools if "name" in tool]
    deferred = sum(bool(tool.get("defer_loading")) for tool in tools)
    require(len(names) == len(set(names)), "tools: Tool names must be unique.")
    if tools and deferred == len(tools):
        raise Refused("At least one tool must have defer_loading=false. All tools cannot be deferred.")
    require(deferred <= 10_000, "tools: at most 10,000 may be deferred")
    for index, tool in enumerate(tools):
        _check_tool(f"tools.{index}.{tool.get('type', 'custom')}", tool)
    strict = sum(bool(tool.get("strict")) for tool in tools)
    require(strict <= model.strict.tools, f"Too many strict tools ({strict})")
    nodes = list(strict_nodes(body))
    optional = sum(len(node.get("properties", {}).keys() - set(node.get("required", ()))) for node in nodes)
    unions = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
    require(optional <= model.strict.optional, f"Schemas contain too many optional parameters ({optional})")
    require(unions <= model.strict.unions, f"Schemas contain too many parameters with union types ({unions})")


def _check_tool(at: str, tool: Json) -> None:
    if tool.get("defer_loading") and tool.get("cache_control"):
        raise Refused(f"{at}: a tool with defer_loading cannot have cache_control")
    if (kind := tool.get("type", "custom")) != "custom":
        name = _BUILT_IN_NAMES.get(kind)
        require(name in (None, tool.get("name")), f"{at}.name: Input should be '{name}'")
        require("input_schema" not in tool, f"{at}.input_schema: {_EXTRA}")
        return
    root = tool["input_schema"]
    if not _TOOL_NAME.fullmatch(tool["name"]):
        raise Refused(f"{at}.name: String should match pattern '^{_TOOL_NAME.pattern}$'")
    if root.get("type") != "object":
        raise Refused(f"{at}.input_schema.type: Input should be 'object'")
    if root.keys() & {"oneOf", "anyOf", "allOf"}:
        raise Refused(f"{at}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level")
    if not all(map(_PROPERTY_KEY.fullmatch, root.get("properties", ()))):
        raise Refused(f"{at}.input_schema.properties: Property keys should match pattern '^{_PROPERTY_KEY.pattern}$'")


def strict_nodes(body: Json) -> Iterator[Json]:
    """Each part of the strict tools' schemas and of the output's, with references followed."""
    for index, tool in enumerate(body.get("tools", ())):
        if tool.get("strict") and "input_schema" in tool:
            yield from _nodes(f"tools.{index}.custom", tool["input_schema"], tool["input_schema"], ())
    if output_format := body.get("output_config", {}).get("format"):
        yield from _nodes("output_config.format.schema", output_format["schema"], output_format["schema"], ())


def _nodes(at: str, node: Json, root: Json, references: tuple[str, ...]) -> Iterator[Json]:
    if problem := _strict_problem(node):
        raise Refused(f"{at}: {problem}")
    yield node
    children = [*node.get("properties", {}).values(), *node.get("anyOf", ()), *node.get("allOf", ()), node.get("items")]
    if reference := node.get("$ref"):
        require(reference != "#" and reference not in references, f"{at}: Circular reference detected in the schema")
        require(reference.startswith("#/"), f"{at}: External schema references are not supported")
        section, name = reference.removeprefix("#/").split("/")
        children = [root[section][name]]
        references = (*references, reference)
    for child in filter(None, children):
        yield from _nodes(at, child, root, references)


def _strict_problem(node: Json) -> str | None:
    kind = node.get("type")
    if unsupported := node.keys() & _NOT_IN_STRICT:
        return f"For '{kind}' type, properties {', '.join(sorted(unsupported))} are not supported"
    if node.get("minItems", 0) > 1:
        return "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
    if kind == "object" and node.get("additionalProperties") is not False:
        return "For 'object' type, 'additionalProperties' must be explicitly set to false"
    if "anyOf" in node and (beside := node.keys() & {"type", "properties", "$defs"}):
        return f"For 'anyOf', '{', '.join(sorted(beside))}' is not supported"
    if "enum" in node and isinstance(kind, list):
        return "'enum' is not supported beside a list of types"
    if any(isinstance(value, dict | list) for value in (*node.get("enum", ()), node.get("const"))):
        return "'enum' and 'const' take only strings, numbers, booleans and null"
    if "format" in node and node["format"] not in _STRICT_FORMATS:
        return f"For '{kind}' type, format '{node['format']}' is not supported"
    if "pattern" in node and _NOT_A_SIMPLE_PATTERN.search(node["pattern"]):
        return "Unsupported regex feature in pattern field"
    return None


def listed_model(platform: Platform, model_id: str) -> Model:
    """What the model accepts on this platform. A model that the platform has retired gets a 404."""
    is_kept = platform in (BEDROCK, VERTEX) and plain_id(model_id) in _STILL_ON_THE_CLOUDS
    if is_retired(model_id) and not is_kept:
        raise Refused(f"model: {model_id}", 404)
    model = lookup(model_id)
    return model if platform is CLAUDE else replace(model, strict=StrictLimits())


def check_policy(platform: Platform, body: Json, structured_outputs: bool | None) -> None:
    """Refuse the fields that are valid on the Claude API, but that this platform or organization does not allow."""
    if "diagnostics" in body and platform is not CLAUDE:
        raise Unforeseen("diagnostics: Extra inputs are not permitted")
    if structured_outputs is None:
        refused_for_model = platform is BEDROCK and _NOT_STRICT_ON_BEDROCK.fullmatch(plain_id(body["model"]))
        structured_outputs = not (platform is VERTEX or refused_for_model)
    if structured_outputs:
        return
    fields = [f"tools.{index}.custom.strict" for index, tool in enumerate(body.get("tools", ())) if tool.get("strict")]
    if "format" in body.get("output_config", {}):
        fields.append("output_config.format")
    if fields and platform is VERTEX:
        raise Unforeseen(
            f"{VERTEX_POLICY} for `projects/1` attempting to use a disallowed feature structured_outputs for Partner "
            f"model {plain_id(body['model'])}. Please contact your organization administrator to fix this violation."
        )
    if fields:
        raise Unforeseen(f"{fields[0]}: Extra inputs are not permitted")


@dataclass
class _Container:
    expires_at: float
    skills: list[Json] | None


class Containers:
    """The containers in which the API runs code, and how long their ids are valid."""

    def __init__(self) -> None:
        self._known: dict[str, _Container] = {}

    def check(self, body: Json, now: float) -> None:
        """An unknown id is accepted, since an earlier stand-in may have given it out."""
        if not (wanted := container_id(body)):
            return
        container = self._known.setdefault(wanted, _Container(now + _CONTAINER_LIFETIME, _skills(body)))
        if container.expires_at <= now:
            raise Unforeseen(f"Container not found: {wanted}", 404)
        require(_skills(body) or not container.skills, "container.skills: required for a container that has skills")

    def give(self, given: str, body: Json, now: float) -> Json:
        """The `container` field of a reply."""
        skills = _skills(body)
        if container_id(body) != given:
            self._known[given] = _Container(now + _CONTAINER_LIFETIME, skills)
        expires_at = datetime.fromtimestamp(now + _ANNOUNCED_LIFETIME, UTC)
        return {"id": given, "expires_at": f"{expires_at:%Y-%m-%dT%H:%M:%SZ}"} | ({"skills": skills} if skills else {})

    def expire(self) -> None:
        for container in self._known.values():
            container.expires_at = 0


def _skills(body: Json) -> list[Json] | None:
    container = body.get("container")
    return container.get("skills") if isinstance(container, dict) else None
