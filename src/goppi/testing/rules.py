"""The requests that the API refuses: its rules for histories, parameters and schemas."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from goppi.claude.models import Model
from goppi.core.values import Json, as_blocks

_THINKING = ("thinking", "redacted_thinking")
_NOT_IN_STRICT = {"oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NOT_IN_STRICT |= {"minLength", "maxLength", "maxItems", "uniqueItems", "prefixItems", "discriminator"}
_NEEDS_BETA = {
    "compaction": "compact-2026-09-04",
    "resumption": "resumption-2026-10-08",
    "task_budget": "task-budgets-2026-03-13",
}


class Refused(Exception):
    def __init__(self, message: str, status: int = 400, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, dict(headers or {})


class TooLong(Refused):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refused(message)


def check_history(body: Json, model: Model) -> None:
    messages = _merged(body["messages"])
    require(messages, "messages: at least one message is required")
    require(len(body["messages"]) <= 100_000, "messages: at most 100,000 are allowed")
    tools = {tool.get("name") for tool in body.get("tools", ())}
    seen: set[str] = set()
    calls: set[str] = set()
    server_calls: set[str] = set()
    for number, (role, blocks) in enumerate(messages):
        at = f"messages.{number}"
        require(role in ("user", "assistant", "system"), f"{at}: unexpected role {role!r}")
        require(blocks or role == "system", f"{at}: all messages must have non-empty content")
        for block in blocks:
            require(block["type"] != "text" or block["text"], f"{at}: text content blocks must be non-empty")
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        require(not texts or "".join(texts).strip(), f"{at}: text content blocks must contain non-whitespace text")
        results = [block for block in blocks if block["type"] == "tool_result"]
        answered = [result["tool_use_id"] for result in results]
        require(not calls - set(answered), f"{at}: `tool_use` ids were found without `tool_result` blocks after them")
        require(set(answered) <= calls, f"{at}: unexpected `tool_use_id` found in `tool_result` blocks")
        require(len(answered) == len(calls), f"{at}: each `tool_use` must have a single result")
        calls = set()
        if role == "assistant":
            require(blocks[-1]["type"] not in _THINKING, f"{at}: the final block cannot be `thinking`")
            for block in blocks:
                require(block["type"] not in ("document", "image"), f"{at}: media are not allowed in a reply")
                if block["type"] in ("tool_use", "server_tool_use"):
                    require(block["id"] not in seen, f"{at}: `tool_use` ids must be unique")
                    require(isinstance(block["input"], dict), f"{at}: input must be an object")
                    seen.add(block["id"])
                    (calls if block["type"] == "tool_use" else server_calls).add(block["id"])
                server_calls.discard(block.get("tool_use_id", ""))
                if block["type"] == "tool_search_tool_result":
                    _check_result({"content": block["content"].get("tool_references")}, tools, at)
        elif role == "user":
            require(blocks[: len(results)] == results, f"{at}: `tool_result` blocks must come first")
            require(not server_calls or blocks == results, f"{at}: only results may follow an unresolved server call")
            require(
                not any(b["type"] == "text" and b.get("citations") for b in blocks), f"{at}: citations on user text"
            )
            for result in results:
                _check_result(result, tools, at)
        elif blocks:
            follows_user = number > 0 and messages[number - 1][0] == "user"
            precedes_user = number + 1 < len(messages) and messages[number + 1][0] == "user"
            require(model.system_role, f"{at}: this model does not take role `system` in messages")
            require(follows_user and not precedes_user, f"{at}: a system message must directly follow a user message")

    role, blocks = messages[-1]
    if role == "assistant":
        require(not calls or body.get("resumption", {}).get("token"), "the last `tool_use` has no `tool_result`")
        last = blocks[-1]
        require(last["type"] != "text" or not last["text"][-1].isspace(), "final assistant content ends in whitespace")
        paused = (
            "compaction" in body
            or body.get("resumption", {}).get("token")
            or any(block["type"] in ("server_tool_use", "mcp_tool_use", "compaction") for block in blocks)
        )
        require(paused or model.thinking == "budget", "This model does not support assistant message prefill")


def _merged(messages: list[Json]) -> list[tuple[str, list[Json]]]:
    merged: list[tuple[str, list[Json]]] = []
    for message in messages:
        blocks = as_blocks(message.get("content") or [])
        if merged and merged[-1][0] == message["role"] and blocks:
            merged[-1][1].extend(blocks)
        else:
            merged.append((message["role"], list(blocks)))
    return merged


def _check_result(result: Json, tools: set[str], at: str) -> None:
    content = result.get("content") or []
    kinds = {block["type"] for block in as_blocks(content)}
    require(not result.get("is_error") or kinds == {"text"}, f"{at}: an error result must have text, and only text")
    require(
        "tool_reference" not in kinds or len(kinds) == 1, f"{at}: tool references cannot be mixed with other blocks"
    )
    for block in as_blocks(content):
        require(block["type"] != "text" or block["text"], f"{at}: text content blocks must be non-empty")
        require(block["type"] != "tool_reference" or block["tool_name"] in tools, f"{at}: unknown tool reference")


def check_parameters(body: Json, betas: list[str], model: Model) -> None:
    config, thinking = body.get("output_config", {}), body.get("thinking", {})
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    require(not body.keys() & {"temperature", "top_p", "top_k"}, "sampling parameters are not supported")
    require(type(body["max_tokens"]) is int and body["max_tokens"] >= 0, "max_tokens: must be a whole number")
    for name, beta in _NEEDS_BETA.items():
        require((name not in body and name not in config) or beta in betas, f"{name}: Extra inputs are not permitted")
    require(config.get("task_budget", {}).get("total", 20_000) >= 20_000, "task_budget.total: at least 20000")
    require("tool_choice" not in body or body.get("tools"), "tool_choice may only be given with tools")
    for block in as_blocks(body.get("system") or []):
        require(block["text"].strip(), "system: text content blocks must contain non-whitespace text")
    if body["max_tokens"] == 0:
        shapes_a_reply = thinking.get("type") == "enabled" or "format" in config or forced
        require(not body.get("stream"), "max_tokens: 0 cannot be streamed")
        require(not shapes_a_reply, "max_tokens: 0 takes no thinking budget, output format or forced tool_choice")
    require(
        body.get("diagnostics", {}).keys() <= {"previous_message_id"}, "diagnostics: Extra inputs are not permitted"
    )
    if not model.known:
        return
    require(body["max_tokens"] <= model.max_output, f"max_tokens: the most for this model is {model.max_output}")
    require("effort" not in config or config["effort"] in model.efforts, "This model does not support that effort")
    require("task_budget" not in config or model.task_budget, "This model does not support task budgets")
    require(not forced or model.forced_choice, "This model does not support a forced tool_choice")
    match thinking.get("type"):
        case "adaptive":
            require(model.thinking == "adaptive", "This model does not support adaptive thinking")
        case "enabled":
            require(model.thinking == "budget" or "xhigh" not in model.efforts, "This model takes no thinking budget")
            require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "budget_tokens: from 1024 to max_tokens")
            require(not forced, "Thinking may not be enabled when tool_choice forces tool use")
        case "disabled" | "between_tools":
            too_high = config.get("effort") in ("xhigh", "max") and not model.off_at_any_effort
            require(thinking["type"] == model.thinking_off and not too_high, "Thinking cannot be turned off this way")


def check_compaction(body: Json, betas: list[str], model: Model) -> None:
    config = body.get("output_config", {})
    blocks = [block for message in body["messages"] for block in as_blocks(message.get("content") or [])]
    signed = [block for block in blocks if block["type"] == "compaction" and block.get("signature")]
    if signed:
        require(_NEEDS_BETA["compaction"] in betas, "messages: a signed `compaction` block needs its beta")
        goes_first = body["messages"][0]["role"] == "assistant" and signed == blocks[:1]
        require(goes_first, "messages: a signed `compaction` block must come first, in an assistant message")
        edits = [edit["type"] for edit in body.get("context_management", {}).get("edits", ())]
        require("compact_20260112" not in edits, "context_management: no threshold after an on-demand compaction")
    if signed or "compaction" in body:
        require(model.compacts or not model.known, "This model does not support compaction")
        require("remaining" not in config.get("task_budget", {}), "task_budget.remaining: not allowed with compaction")
    if "compaction" in body:
        require(body["compaction"]["type"] == "summarize", "compaction.type: must be 'summarize'")
        require(len(body["compaction"].get("instructions", "")) <= 16_384, "compaction.instructions: too long")
        forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        clash = body.keys() & {"context_management", "stop_sequences"} or forced or "format" in config
        require(not clash, "compaction: no context_management, stop_sequences, forced tool_choice or output format")


def check_tools(body: Json, model: Model) -> None:
    tools = body.get("tools", ())
    names = [tool["name"] for tool in tools if "name" in tool]
    require(len(names) == len(set(names)), "tools: Tool names must be unique")
    require(not tools or not all(tool.get("defer_loading") for tool in tools), "tools: at least one must be loaded")
    require(sum(bool(tool.get("defer_loading")) for tool in tools) <= 10_000, "tools: at most 10,000 may be deferred")
    for tool in tools:
        if tool.get("type", "custom") == "custom":
            require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), "tools: a name does not match the pattern")
            root = tool["input_schema"]
            require(root.get("type") == "object", "tools: input_schema.type must be 'object'")
            require(not root.keys() & {"oneOf", "anyOf", "allOf"}, "tools: a union is not allowed at the top level")
        require(not (tool.get("defer_loading") and tool.get("cache_control")), "tools: a deferred one cannot be cached")
    schemas = [tool["input_schema"] for tool in tools if tool.get("strict")]
    require(len(schemas) <= model.strict.tools, f"Too many strict tools ({len(schemas)})")
    if output_format := body.get("output_config", {}).get("format"):
        schemas.append(output_format["schema"])
    nodes = [node for schema in schemas for node in _strict_nodes(schema, schema, ())]
    optional = sum(len(node.get("properties", {}).keys() - set(node.get("required", ()))) for node in nodes)
    unions = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
    require(optional <= model.strict.optional, f"Schemas contain too many optional parameters ({optional})")
    require(unions <= model.strict.unions, f"Schemas contain too many parameters with union types ({unions})")


def _strict_nodes(node: Json, root: Json, path: tuple[str, ...]) -> Iterator[Json]:
    unsupported = ", ".join(node.keys() & _NOT_IN_STRICT)
    require(not unsupported and node.get("minItems", 0) <= 1, f"strict schemas do not support {unsupported or 'that'}")
    require(node.get("type") != "object" or node.get("additionalProperties") is False, "objects must be closed")
    require("anyOf" not in node or not node.keys() & {"type", "properties"}, "anyOf cannot stand beside a type")
    require("enum" not in node or not isinstance(node.get("type"), list), "enum cannot stand beside a list of types")
    yield node
    children: list[Any] = [*node.get("properties", {}).values(), *node.get("anyOf", ()), node.get("items")]
    if ref := node.get("$ref"):
        require(ref.startswith("#/") and ref not in path, "strict schemas cannot be recursive, or refer outside")
        section, name = ref.removeprefix("#/").split("/")
        children, path = [root[section][name]], (*path, ref)
    for child in filter(None, children):
        yield from _strict_nodes(child, root, path)
