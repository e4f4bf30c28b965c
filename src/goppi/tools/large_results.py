"""A large result is stored whole. The model gets its start and end, and can read or search the rest."""

import re
import unicodedata

from goppi.core import sizes
from goppi.core.values import Content, Json, as_blocks, text_block
from goppi.tools.context import ToolError

READER = "read_stored_result"
HANDLE_LENGTH = 10
_START_TOKENS = 700
_END_TOKENS = 300
_FULL_EXCERPT_FROM = 2_000  # If a tool's token limit is lower than this, the start and end shrink in proportion.
_PAGE_TOKENS = 4_000
_MAX_MATCHES = 10
_AROUND = 160  # This many characters are shown on each side of a match.


def text_in(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(filter(None, map(_text_of, content)))


def _text_of(block: Json) -> str | None:
    """The text of a block, or None for an image or other media."""
    source = block.get("source")
    match block["type"]:
        case "text":
            return str(block["text"])
        case "search_result":
            return f"{block['title']} ({source})\n{text_in(block['content'])}"
        case "document" if source and source["type"] == "text":
            return "\n".join(filter(None, [block.get("title"), source["data"]]))
    return None


def excerpt(content: Content, text: str, digest: str, most_tokens: int, tokens: int) -> Content:
    """Shorten `content` to the start and end of its `text`, whose size is `tokens`. Media blocks are kept."""
    share = min(1, most_tokens / _FULL_EXCERPT_FROM)
    start = _first_tokens(text, int(_START_TOKENS * share))
    end = _first_tokens(text[: -4 * _END_TOKENS - 1 : -1], int(_END_TOKENS * share))[::-1]
    lines = text.count("\n") + 1
    shown = (
        f"{start}\n\n[... Only the start and the end are shown, of {len(text):,} characters in {lines:,} lines "
        f'(about {tokens:,} tokens). Call {READER} with handle "{digest[:HANDLE_LENGTH]}" to search '
        f"the whole result, or to read on from offset {len(start)}. ...]\n\n{end}"
    )
    media = [block for block in as_blocks(content) if _text_of(block) is None]
    return [text_block(shown), *media] if media else shown


def page(text: str, offset: int) -> str:
    _check_offset(text, offset)
    part = _first_tokens(text[offset : offset + 4 * _PAGE_TOKENS], _PAGE_TOKENS)
    stop = offset + len(part)
    rest = f"Read on from offset {stop}." if stop < len(text) else "That is the end."
    return f"{part}\n\n[Characters {offset} to {stop} of {len(text)}. {rest}]"


def search(text: str, phrase: str, offset: int) -> str:
    """Find a literal phrase, ignoring case, the amount of white space, and whether Hangul is composed.

    Regular expressions are not accepted, because one could run for ever.
    """
    _check_offset(text, offset)
    forms = dict.fromkeys([phrase, unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)])
    pattern = re.compile("|".join(r"\s+".join(map(re.escape, form.split())) for form in forms), re.IGNORECASE)
    found: list[str] = []
    while len(found) < _MAX_MATCHES and (match := pattern.search(text, offset)):
        start = max(0, match.start() - _AROUND)
        stop = match.start() + min(len(match[0]), _AROUND) + _AROUND
        found.append(f"[offset {start}] {text[start:stop]}")
        offset = max(match.start() + 1, stop - len(phrase))  # Step back, so that a match cut off here is shown next.
    if not found:
        return f"{phrase[:200]!r} does not occur. The search is for literal text; try a shorter phrase."
    more = [f"[There are more matches: search again from offset {offset}.]"] if pattern.search(text, offset) else []
    return "\n\n".join(found + more)


def _check_offset(text: str, offset: int) -> None:
    if not 0 <= offset < len(text):
        raise ToolError(f"The offset must be from 0 to {len(text) - 1}.")


def _first_tokens(text: str, tokens: int) -> str:
    part = text[: 4 * tokens]
    while (size := sizes.estimate(part)) > tokens:
        part = part[: len(part) * tokens // size]
    return part
