"""How numbers and unsafe characters are shown to people, in a terminal or on a page."""

import re

# These characters move the cursor or reorder the text around them.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_PRINTABLE_BLANKS = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def is_hidden(character: str) -> bool:
    """Whether a character is invisible or looks like a space. It could hide something from an approver."""
    return not character.isprintable() or bool(_PRINTABLE_BLANKS.match(character))


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(cost: float, *, estimate: bool = False) -> str:
    return f"{'~' if estimate else ''}${cost:,.4f}"


def harmless(text: str) -> str:
    """The text with its control characters escaped."""
    return CONTROLS.sub(lambda match: escaped(match[0]), text.replace("\r\n", "\n"))
