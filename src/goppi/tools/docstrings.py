"""A tool's description and its parameters' descriptions, from its docstring."""

import inspect
import re
import unicodedata
from contextlib import suppress

from docstring_parser import DocstringParam, DocstringStyle, ParseError, parse

_KOREAN_TITLES = {"Args": "인자|인수|매개 ?변수|파라미터", "Returns": "반환 ?값?|리턴 ?값?", "Raises": "예외"}
_PARAMETER_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Params):[ ]*\n(?:(?:[ ]+.*)?\n)*"  # Google
    r"|Parameters\n-{3,}\n(?:(?!.*\n-{3,}\n).*\n)*"  # NumPy
    r"|[:@](?:param|type|arg) .*\n(?:[ ]+.*\n)*)",  # reST and Epydoc
    re.MULTILINE,
)
_OTHER_STYLE = re.compile(r"^[-:@]", re.MULTILINE)


def read_docstring(docstring: str | None, parameters: list[str]) -> tuple[str, dict[str, str]]:
    """Only the parameter section leaves the description: notes, examples and warnings are for the model too."""
    text = unicodedata.normalize("NFC", inspect.cleandoc(docstring or "")) + "\n"
    for title, korean in _KOREAN_TITLES.items():
        text = re.sub(rf"^(?:{title}|{korean}) *[:：] *$", f"{title}:", text, flags=re.MULTILINE)
    sections = "".join(_PARAMETER_SECTION.findall(text))
    described: dict[str, str] = {}
    name = None
    for found in _parameters(sections) if sections else ():
        words = (found.description or "").strip()
        if (label := found.arg_name.strip().lstrip("*")) in parameters:
            name = label
            described[name] = words
        elif name:  # A line such as "예: ORD-1" that was not indented further.
            described[name] += f"\n{found.arg_name}: {words}"
    description = _PARAMETER_SECTION.sub("", text) if described else text
    return description.strip(), described


def _parameters(sections: str) -> list[DocstringParam]:
    """Left to itself, the parser tries every style."""
    text = f"Summary.\n\n{sections}"
    if not _OTHER_STYLE.search(sections):
        with suppress(ParseError):
            return parse(text, DocstringStyle.GOOGLE).params
    return parse(text).params
