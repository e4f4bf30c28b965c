"""From a refusal to the repairs that might get past it, with the one that loses least first.

A refused request costs nothing, and a repair lasts only if the API accepts it. So a wrong guess does no harm, and an
error in the user's own settings outlasts every guess and is reported. A refusal's words only decide the order.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from goppi.claude.errors import shorten
from goppi.claude.repairs import extras, media
from goppi.claude.repairs.drafts import MEDIA, Draft, Editor, Part, inside
from goppi.claude.repairs.media import UnsendablePrompt
from goppi.core import repairs, sizes
from goppi.core.entries import Extra, Refusal, Repaired
from goppi.core.replies import THINKING

T = TypeVar("T")
_PATH = re.compile(r"messages[.\[](\d+)\]?(?:\.content[.\[](\d+)\]?(?:\.tool_result\.content\.(\d+))?)?(?:\.(\w+))?")
_LEADING_PATH = re.compile(r"^(\w+)(?:[.\[][\w\].\[]*)?: ")
_FIELDS = ("model", "max_tokens", "system", "tools", "tool_choice", "output_config", "thinking", "stream")
_SETTINGS = ("max_tokens", "effort", "anthropic-beta", "anthropic-workspace-id", "retention", "content filtering")
_KINDS_BY_WORD = {
    "image": r"\b(images?|media)\b",
    "document": r"\b(pdfs?|documents?|media)\b",
    "search_result": r"search.result",
}
_GROUPS = 4  # A list of suspects is tried in this many parts, which bounds the attempts.
_SMALLER_BY = (2, 4, 16, 64)
_RESENDS = 3
_WORTH_REMOVING = 2_000  # Bytes. A note is not much shorter than this.


def cause_of(refusal: Refusal) -> tuple[object, ...]:
    """Equal for two refusals of the same thing, though a gateway may put a new id or time into each."""
    path = _PATH.search(refusal.message)
    return refusal.status, path and path[0], re.sub(r"\S*\d\S*", "", refusal.message)


def is_about_messages(refusal: Refusal) -> bool:
    return bool(_PATH.search(refusal.message))


def repairs_for(
    refusal: Refusal,
    draft: Draft,
    *,
    present: list[Extra],
    settings: list[str],
    setup_is_proven: bool,
    is_hurried: bool,
) -> Iterator[Repaired]:
    """Raises `UnsendablePrompt` if the refusal is of the run's own prompt.

    Args:
        present: The extras that the request had.
        settings: The names of the fields that the user put into the request.
        setup_is_proven: A request with these tools and extras has just been accepted.
        is_hurried: So many blocks have been refused one by one that the rest of their kind go together.
    """
    why = shorten(" ".join(_LEADING_PATH.sub("", refusal.message).split()), 300).rstrip(".")
    if refusal.status == 413:
        total = media.bytes_of_media(draft)
        candidates: Iterable[Repaired | None] = (media.fitted(draft, total // factor) for factor in _SMALLER_BY)
    else:
        named = extras.named_in(refusal.message, present)
        candidates = (draft.without_extras(group, why) for group in _each_then_all(named))
    if refusal.status == 400 and not _begins_with_field(refusal.message, [*settings, *_FIELDS]):
        candidates = chain(candidates, _pointed_at(refusal.message, draft, why, is_hurried=is_hurried))
        if is_about_messages(refusal) or not _mentions(refusal.message, [*settings, *_SETTINGS]):
            unproven = [] if setup_is_proven or is_about_messages(refusal) else present
            candidates = chain(candidates, _guesses(refusal.message, draft, unproven, why))
    tried: list[Repaired] = []
    for candidate in candidates:
        if candidate and (candidate not in tried or not repairs.is_a_change(candidate)):
            tried.append(candidate)
            yield candidate


def without_largest(draft: Draft) -> Repaired | None:
    """For a request that is too long even after compaction: remove the largest parts, up to half of the whole."""
    weighed = [(sizes.blocks_bound([part.block]), part) for part in draft.removable]
    left, chosen = sum(weight for weight, _ in weighed) / 2, []
    for weight, part in sorted(weighed, key=lambda pair: -pair[0]):
        if left > 0 and weight > _WORTH_REMOVING:
            chosen.append(part)
            left -= weight
    return draft.without_parts(chosen, "it was too long for the model's context window")


def _pointed_at(message: str, draft: Draft, why: str, *, is_hurried: bool) -> Iterator[Repaired | None]:
    """What the refusal's path or words point at."""
    editor = Editor(draft)
    editor.mend_calls()
    editor.mend_results()
    yield editor.repair(why)
    if _mentions(message, ["thinking", "redacted_thinking", "signature"]) and draft.has_thinking():
        yield draft.without_thinking(why)
    if _mentions(message, ["compaction", "signature"]):
        (editor := Editor(draft)).open_server_summary()
        yield editor.repair(why)
    if "citation" in message.lower():
        (editor := Editor(draft)).drop_citations()
        yield editor.repair(why)

    if _mentions(message, ["pages", "too much media"]):  # That limit is for all the documents of a request together.
        older = [part for part in draft.removable if part.kind == "document" and not _is_new(part, draft)]
        yield from (draft.without_parts(group, why) for group in _each_then_all(older))

    kinds, places = _kinds_in(message), _named_blocks(message, draft)
    if places and all(place.path in draft.prompt for place in places):
        raise UnsendablePrompt(_which(places[0]))
    for place in places:
        if place.kind in THINKING:
            yield draft.without_thinking(why)
        elif is_hurried:
            yield draft.without_parts(
                _new_first([part for part in draft.removable if part.kind == place.kind], draft), why
            )
        elif place.path not in draft.prompt:
            likely = [part for part in inside(place) if part.kind in kinds]
            yield from (draft.without_parts(group, why) for group in [*_each_then_all(likely), [place]])

    if "image" in kinds and not places and (broken := list(media.undecodable(draft))):
        if own := [part for part in broken if part.path in draft.prompt]:
            raise UnsendablePrompt(_which(own[0]))
        yield draft.without_parts(broken, why)
    yield from _new_then_old([part for part in draft.removable if part.kind in kinds], draft, why)


def _guesses(message: str, draft: Draft, unproven: list[Extra], why: str) -> Iterator[Repaired | None]:
    """For a refusal that points nowhere: our extras, then what is new since the last reply, and then the rest."""
    unproven = [extra for extra in unproven if extra != "container"]
    for harmless in (("diagnostics",), ("diagnostics", "strict", "format"), unproven):
        if group := [extra for extra in unproven if extra in harmless]:
            yield draft.without_extras(group, why)
    if own := [part for part in draft.parts if part.path in draft.prompt and part.kind in _kinds_in(message)]:
        raise UnsendablePrompt(_which(own[0]) if len(own) == 1 else "one of its attachments")
    # A gateway's passing fault must not cost the conversation anything, so the same request is tried again first.
    yield from [Repaired(at=0, why=why)] * (_RESENDS if draft.removable else 0)
    new = [part for part in draft.removable if _is_new(part, draft)]
    yield from (draft.without_parts(group, why) for group in _each_then_all(_likeliest_first(new)))
    if draft.has_thinking():
        yield draft.without_thinking(why)
    old = [part for part in draft.removable if not _is_new(part, draft)]
    yield draft.without_parts([part for part in old if part.kind in MEDIA], why)
    yield from (draft.without_parts(group, why) for group in _each_then_all(_likeliest_first(old)))
    yield (everything := draft.without_parts(draft.removable, "the API refused it"))
    if everything and unproven:  # An extra and a block may both be refused, in the same words.
        yield replace(everything, without=unproven, thinking_from=0)


def _kinds_in(message: str) -> list[str]:
    return [kind for kind, words in _KINDS_BY_WORD.items() if re.search(words, message, re.IGNORECASE)]


def _named_blocks(message: str, draft: Draft) -> list[Part]:
    """The API joins neighbouring messages of one role, and its path may count them either way."""
    path = _PATH.search(message)
    if not path or path[2] is None:
        return []
    number, index, inner, word = int(path[1]), int(path[2]), path[3], {"pdf": "document"}.get(path[4], path[4])
    joined: list[list[tuple[int, ...]]] = []
    for position, each in enumerate(draft.messages):
        if not position or each["role"] != draft.messages[position - 1]["role"]:
            joined.append([])
        joined[-1] += [(position, place) for place in range(len(each["content"]))]
    readings = [(number, index), *(joined[number][index : index + 1] if number < len(joined) else ())]
    found = []
    for reading in dict.fromkeys(readings):
        reading = reading if inner is None else (*reading, int(inner))
        if block := repairs.block_at(draft.messages, reading):
            found.append(Part(reading, block))
    agreeing = [part for part in found if part.kind == word]
    return agreeing or [part for part in found if word not in MEDIA or part.kind == "tool_result"]


def _new_then_old(parts: list[Part], draft: Draft, why: str) -> Iterator[Repaired | None]:
    new = [part for part in parts if _is_new(part, draft)]
    old = [part for part in parts if not _is_new(part, draft)]
    for group in [*_each_then_all(new), *_each_then_all(old), parts]:
        yield draft.without_parts(group, why)


def _new_first(parts: list[Part], draft: Draft) -> list[Part]:
    return [part for part in parts if _is_new(part, draft)] or parts


def _is_new(part: Part, draft: Draft) -> bool:
    return part.path[0] >= draft.accepted


def _likeliest_first(parts: list[Part]) -> list[Part]:
    """Media are refused far more often than text, and what the model wrote least often. Then the newest goes first."""
    return sorted(
        parts, key=lambda part: (part.kind in MEDIA, part.kind not in ("text", "tool_use"), part.path), reverse=True
    )


def _each_then_all(suspects: list[T]) -> list[list[T]]:
    size = -(-len(suspects) // _GROUPS) or 1
    groups = [suspects[start : start + size] for start in range(0, len(suspects), size)]
    return [*groups, suspects] if len(groups) > 1 else groups


def _begins_with_field(message: str, fields: list[str]) -> bool:
    path = _LEADING_PATH.match(message)
    return path is not None and path[1] in fields


def _mentions(message: str, words: Iterable[str]) -> bool:
    return any(re.search(rf"\b{re.escape(word)}\b", message, re.IGNORECASE) for word in words)


def _which(part: Part) -> str:
    title = part.block.get("title")
    return f"its {part.kind.replace('_', ' ')}" + (f" {title!r:.80}" if title else "")
