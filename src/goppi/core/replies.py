"""What a reply means for the run, by its stop reason and content."""

from goppi.core.entries import Verdict
from goppi.core.values import Json, text_of

THINKING = ("thinking", "redacted_thinking")
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
KEPT: tuple[Verdict, ...] = ("calls", "answer", "cut_text", "paused")
LONGEST_TOOL_NAME = 200
_WHOLE = ("end_turn", "stop_sequence", "tool_use")


def resumption_token(stop_details: Json | None) -> str | None:
    resumption = (stop_details or {}).get("resumption") or {}
    return resumption.get("token") if resumption.get("type") == "available" else None


def is_from_code(block: Json) -> bool:
    """Whether code that runs on the server made this call, and so gets its result in place of the model."""
    return bool((block.get("caller") or {}).get("type", "direct") != "direct")


def usable(content: list[Json]) -> list[Json]:
    """The blocks of a reply that count, in a form that the API takes back."""
    fallbacks = [index for index, block in enumerate(content) if block["type"] == "fallback"]
    if fallbacks:  # The model before this point declined, so its calls neither run nor get a result.
        declined, rest = content[: fallbacks[-1]], content[fallbacks[-1] :]
        answered = {block.get("tool_use_id") for block in declined}
        content = [block for block in declined if _survives_fallback(block, answered)] + rest
    return [
        block | {"name": block["name"][:LONGEST_TOOL_NAME]}
        if block["type"] == "tool_use" and len(block["name"]) > LONGEST_TOOL_NAME
        else block
        for block in content
    ]


def _survives_fallback(block: Json, answered: set[str | None]) -> bool:
    if block["type"] in SERVER_CALLS:
        return block["id"] in answered
    return block["type"] not in (*THINKING, "tool_use")


def judge(stop_reason: str, content: list[Json], stop_details: Json | None, *, typed: bool, summary: bool) -> Verdict:
    kinds = {block["type"] for block in content}
    if stop_reason in _WHOLE and "tool_use" in kinds and not summary:  # Some gateways say `end_turn` after a call.
        return "calls"
    has_text = bool(text_of(content).strip())
    if summary and stop_reason in (
        "max_tokens",
        "pause_turn",
    ):  # No request follows the summary, so a partial one is accepted.
        stop_reason = "end_turn"
    elif resumption_token(stop_details):
        return "paused"
    match stop_reason:
        case "end_turn" | "stop_sequence" | "tool_use":
            return "answer" if has_text else "empty"
        case "pause_turn" | "compaction":
            return "paused"
        case "max_tokens":
            only_text_is_cut = has_text and content[-1]["type"] == "text" and "tool_use" not in kinds
            return "cut_text" if only_text_is_cut and not typed else "cut"
        case "server_timeout":
            return "cut"
        case "schema_enforcement_failed":
            return "off_schema"
    return "halt"


def echo(content: list[Json], verdict: Verdict, *, resumable: bool) -> list[Json]:
    """The reply as it goes back to the API. Only what the API sends but refuses to take back is changed."""
    if resumable:
        return content
    has_text = bool(text_of(content).strip())
    blocks = [block for block in content if block["type"] != "text" or (has_text and block["text"])]
    if verdict == "answer":
        blocks = [block for block in blocks if block["type"] != "tool_use"]  # They will get no result.
    while blocks and blocks[-1]["type"] in THINKING:
        blocks.pop()
    if verdict == "paused" and blocks and blocks[-1]["type"] == "text":
        # This text will end the next request, where the API refuses trailing white space.
        blocks[-1] = blocks[-1] | {"text": blocks[-1]["text"].rstrip() or "."}
    return blocks


def closing_text(content: list[Json]) -> str:
    """The text after the last block of any other kind. Structured output stands there."""
    others = [index for index, block in enumerate(content) if block["type"] != "text"]
    return text_of(content[others[-1] + 1 :] if others else content)
