"""Extras: what goppi adds to a request without being asked. If the API refuses one, it is left out."""

import re
import time
from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from goppi.core import model_texts
from goppi.core.entries import Asked, Extra, Setup
from goppi.core.state import State
from goppi.core.values import Json, encode, text_block, unmarked

SEARCHER = "search_tools"
_OUR_MARKER = {"type": "ephemeral"}  # Any other marker is the user's choice.
_ABOUT_SCHEMAS = r"structured.?outputs?|grammar|too complex|compil"
# The words with which a refusal names each extra. The extras that cost least to lose come first.
_WORDS: dict[Extra, str] = {
    "diagnostics": r"diagnostics",
    "strict": rf"\bstrict\b|^tools\.\d+.*schema|{_ABOUT_SCHEMAS}",
    "format": rf"output.config(?!\.(effort|task_budget))|output.format|json.schema|{_ABOUT_SCHEMAS}",
    "one_hour": r"\bttl\b",
    "deferred_tools": r"defer_loading|tool.reference|tool.search",
    "cache": r"cache.control|caching|cache.?point",
    "container": r"container",
}
_REMEMBERED_SECONDS = 3600  # A policy may change, and a refusal may have been a temporary fault.
_MOST_REMEMBERED = 1_000
_COSTLY: frozenset[Extra] = frozenset({"one_hour", "deferred_tools", "cache"})
_guessed_once: dict[tuple[Hashable, str], float] = {}
_refused_until: dict[tuple[Hashable, str], dict[Extra, float]] = {}


def present(setup: Setup, state: State, asked: Asked) -> list[Extra]:
    """The extras in the request that `asked` stands for. What the user put into `request=` is never an extra."""
    tools = setup.tools
    fields = setup.fields
    markers = [block["cache_control"] for block in tools + setup.system if "cache_control" in block]
    given_container = fields.get("container") or {}
    has: dict[Extra, object] = {
        "diagnostics": asked.first_party and setup.markers and not asked.compacts and "diagnostics" not in fields,
        "strict": any(tool.get("strict") for tool in tools),
        "format": has_format(setup) and not asked.compacts,
        "one_hour": asked.one_hour and setup.marker == _OUR_MARKER,
        "deferred_tools": any(tool.get("defer_loading") for tool in tools) and SEARCHER in setup.schemas,
        "cache": setup.markers and all(marker == _OUR_MARKER for marker in [setup.marker, *markers]),
        "container": state.container and isinstance(given_container, dict) and "id" not in given_container,
    }
    without = state.next_without()
    return [extra for extra in _WORDS if has[extra] and extra not in without]


def has_format(setup: Setup) -> bool:
    return setup.typed and "format" in setup.fields.get("output_config", {})


def named_in(message: str, among: Iterable[Extra]) -> list[Extra]:
    return [extra for extra in among if re.search(_WORDS[extra], message, re.IGNORECASE)]


def subject_of(message: str, model: str, setup_digest: str) -> str | None:
    """Which other requests would be refused in the same way: all to `model`, all with this setup, or none."""
    if re.search(r"citation|^messages\b", message, re.IGNORECASE):
        return None
    return setup_digest if re.search(r"schema|grammar|complex|compil", message, re.IGNORECASE) else model


def remember(account: Hashable, subject: str, refused: Sequence[Extra], message: str) -> None:
    """Remember for an hour that the API refuses these extras.

    If the refusal did not name them, a temporary fault may have ended just as they were left out. So a guess
    that costs money is remembered only the second time that it works.
    """
    if len(_refused_until) + len(_guessed_once) > _MOST_REMEMBERED:
        _refused_until.clear()
        _guessed_once.clear()
    is_costly_guess = not named_in(message, refused) and not _COSTLY.isdisjoint(refused)
    if is_costly_guess and _guessed_once.get((account, subject), 0) < time.time():
        _guessed_once[account, subject] = time.time() + _REMEMBERED_SECONDS
        return
    until = dict.fromkeys(refused, time.time() + _REMEMBERED_SECONDS)
    _refused_until[account, subject] = _refused_until.get((account, subject), {}) | until


def remembered(account: Hashable, subjects: Iterable[str]) -> set[Extra]:
    known = (_refused_until.get((account, subject), {}) for subject in subjects)
    return {extra for untils in known for extra, until in untils.items() if until > time.time()}


def removed(setup: Setup, unwanted: frozenset[Extra]) -> Setup:
    """The setup without these extras. This is safe, because arguments and typed answers are always validated here."""
    tools = setup.tools
    system = setup.system
    fields = setup.fields
    markers = setup.markers
    if "strict" in unwanted:
        tools = [_without_key(tool, "strict") for tool in tools]
    if "deferred_tools" in unwanted:
        tools = [_without_key(tool, "defer_loading") for tool in tools if tool.get("name") != SEARCHER]
    if "format" in unwanted and has_format(setup):
        schema = encode(fields["output_config"]["format"]["schema"]).decode()
        system = [*system, text_block(model_texts.OUTPUT_SCHEMA.format(schema=schema))]
        config = _without_key(fields["output_config"], "format")
        fields = _without_key(fields, "output_config") | ({"output_config": config} if config else {})
    if "cache" in unwanted:
        tools = list(map(unmarked, tools))
        system = list(map(unmarked, system))
        markers = 0
    return replace(setup, tools=tools, system=system, fields=fields, markers=markers)


def _without_key(fields: Json, unwanted: str) -> Json:
    return {key: value for key, value in fields.items() if key != unwanted}
