"""Token counts before the API has counted: upper bounds for reserving money, and estimates for everything else."""

from goppi.core.values import Content, Json, encode, text_of

REQUEST_OVERHEAD = 1_000  # Together with one token a byte, this covers what the API itself adds.
IMAGE = 5_000
REMOTE_DOCUMENT = 100_000
LARGEST_DOCUMENT = 300_000
BUILT_IN_TOOL = 5_000  # The definition that the API supplies for a tool with a `type`.
SERVER_TOOL_USE = 50_000  # What one use adds, besides another pass over the conversation.
SERVER_TOOL_USES = 10  # The API pauses the turn after this many.
_RESULT_OVERHEAD = 100
_ASCII_PER_TOKEN = 3.5


def estimate(text: str) -> int:
    """Hangul and other scripts take about a token a character, several times what English does."""
    plain = len(text) if text.isascii() else len(text.encode("ascii", "ignore"))
    return int(plain / _ASCII_PER_TOKEN) + len(text) - plain


def blocks_estimate(blocks: list[Json]) -> int:
    return estimate(text_of(blocks)) + blocks_bound([block for block in blocks if block["type"] != "text"])


def result_bound(content: Content) -> int:
    if isinstance(content, str):
        return _RESULT_OVERHEAD + (len(content) if content.isascii() else len(content.encode()))
    return _RESULT_OVERHEAD + blocks_bound(content)


def blocks_bound(blocks: list[Json]) -> int:
    return token_bound(blocks, len(encode(blocks)))


def references(content: Content) -> int:
    """How many deferred tools a result loads."""
    return 0 if isinstance(content, str) else sum(block["type"] == "tool_reference" for block in content)


def token_bound(blocks: list[Json], encoded_size: int) -> int:
    """One token a byte. An image or a document counts as a fixed number of tokens, and not by its base64."""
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
    if not size:
        return REMOTE_DOCUMENT
    return min(IMAGE + size // 4, LARGEST_DOCUMENT) - size
