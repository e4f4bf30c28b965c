"""A user's prompt, checked and converted to content blocks."""

from typing import Any

from goppi.core.errors import SetupError
from goppi.core.values import Json, encode, sendable, text_block
from goppi.tools.content import Media, has_required_fields


def prompt_blocks(prompt: Any) -> list[Json]:
    """Raises `SetupError` if the prompt cannot be sent."""
    blocks = []
    for part in prompt if isinstance(prompt, list | tuple) else [prompt]:
        if isinstance(part, str):
            block = text_block(part)
        elif isinstance(part, Media):
            block = part.block
        else:
            block = part
        if not isinstance(block, dict) or not isinstance(block.get("type"), str) or not has_required_fields(block):
            raise SetupError(f"A prompt is text, or a list of text, Image, Document and content blocks: {part!r:.100}")
        blocks.append(block)
    if not (blocks := sendable(blocks)):
        raise SetupError("The prompt is empty")
    try:
        encode(blocks)
    except TypeError as error:
        raise SetupError(f"A prompt's blocks must hold only JSON values: {error}") from None
    return blocks
