"""Upper bounds on tokens, for setting money aside before a request is sent."""

from goppi.core.values import Json

REQUEST_OVERHEAD = 1_000  # With one token a byte, this covers the API's own additions.
IMAGE = 5_000
REMOTE_DOCUMENT = 100_000
LARGEST_DOCUMENT = 300_000
BUILT_IN_TOOL = 5_000  # The definition that the API supplies for a tool with a `type`.
SERVER_TOOL_USE = 50_000  # What one use adds, besides another pass over the conversation.
SERVER_TOOL_USES = 10  # The API pauses the turn after this many.


def token_bound(blocks: list[Json], encoded_size: int) -> int:
    """One token a byte, except that media count at an allowance in place of their base64."""
    return encoded_size + sum(map(_media_adjustment, blocks))


def _media_adjustment(block: Json) -> int:
    kind = block["type"]
    if kind == "tool_result" and isinstance(block["content"], list):
        return sum(map(_media_adjustment, block["content"]))
    if kind not in ("image", "document"):
        return 0
    source = block["source"]
    if source.get("type") in ("text", "content"):
        return 0
    size = len(source.get("data", ""))
    if kind == "image":
        return IMAGE - size
    return (min(IMAGE + size // 4, LARGEST_DOCUMENT) if size else REMOTE_DOCUMENT) - size
