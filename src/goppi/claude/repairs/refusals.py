"""Choosing the repairs to try after a refusal. The one that loses least comes first.

A refused request costs nothing, and a repair is kept only if the API accepts it. So a wrong guess does no harm. If the
error is in the user's own settings, no guess helps and it is reported. A refusal's words only decide the order.
"""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from goppi.claude.errors import shorten
from goppi.claude.repairs import extras, media
from goppi.claude.repairs.drafts import MEDIA, Draft, Editor, Part, inside
from goppi.claude.repairs.media import UnsendablePrompt
from goppi.core import repairs, sizes
from goppi.core.entries import Extra, Refusal, Repaired
from goppi.core.replies import THINKING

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
_SMALLER_BY = (2, 4, 16, 64)  # After a 413, the media are made smaller by each of these factors in turn.
_RESENDS = 3
_WORTH_REMOVING_BYTES = 2_000  # Replacing a smaller part with a note saves too little.


def cause_of(refusal: Refusal) -> tuple[object, ...]:
    """A key that is equal for two refusals of the same thing, even if a gateway puts a new id or time in each."""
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
    """The repairs to try, in order. Raises `UnsendablePrompt` if the API refuses the run's own prompt.

    Args:
        present: The extras that the request had.
        settings: The names of the fields that the user put into the request.
        setup_is_proven: A request with these tools and extras has just been accepted.
        is_hurried: Many blocks have been refused one by one, so remove all the rest of their kind at once.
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
    left = sum(weight for weight, _ in weighed) / 2
    chosen = []
    for weight, part in sorted(weighed, key=lambda pair: -pair[0]):
        if left > 0 and weight > _WORTH_REMOVING_BYTES:
            chosen.append(part)
            left -= weight
    return draft.without_parts(chosen, "it was too long for the model's context window")


def _pointed_at(message: str, draft: Draft, why: str, *, is_hurried: bool) -> Iterator[Repaired | None]:
    """The repairs for whatever the refusal names, by its path or in its words."""
    editor = Editor(draft)
    editor.fix_calls()
    editor.fix_results()
    yield editor.repair(why)
    if _mentions(message, ["thinking", "redacted_thinking", "signature"]) and draft.has_thinking():
        yield draft.without_thinking(why)
    if _mentions(message, ["compaction", "signature"]):
        editor = Editor(draft)
        editor.summary_as_text()
        yield editor.repair(why)
    if "citation" in message.lower():
        editor = Editor(draft)
        editor.drop_citations()
        yield editor.repair(why)

    if _mentions(message, ["pages", "too much media"]):  # That limit is for all the documents of a request together.
        older = [part for part in draft.removable if part.kind == "document" and not draft.is_new(part)]
        yield from (draft.without_parts(group, why) for group in _each_then_all(older))

    kinds = _kinds_in(message)
    places = _named_blocks(message, draft)
    if places and all(place.path in draft.prompt for place in places):
        raise UnsendablePrompt(_name_of(places[0]))
    for place in places:
        if place.kind in THINKING:
            yield draft.without_thinking(why)
        elif is_hurried:
            same_kind = [part for part in draft.removable if part.kind == place.kind]
            yield draft.without_parts(list(filter(draft.is_new, same_kind)) or same_kind, why)
        elif place.path not in draft.prompt:
            likely = [part for part in inside(place) if part.kind in kinds]
            yield from (draft.without_parts(group, why) for group in [*_each_then_all(likely), [place]])

    if "image" in kinds and not places and (broken := list(media.undecodable(draft))):
        if own := [part for part in broken if part.path in draft.prompt]:
            raise UnsendablePrompt(_name_of(own[0]))
        yield draft.without_parts(broken, why)
    yield from _new_then_old([part for part in draft.removable if part.kind in kinds], draft, why)


def _guesses(message: str, draft: Draft, unproven: list[Extra], why: str) -> Iterator[Repaired | None]:
    """For a refusal that names nothing: leave out our extras, then what is new since the last reply, then the rest."""
    unproven = [extra for extra in unproven if extra != "container"]
    for harmless in (("diagnostics",), ("diagnostics", "strict", "format"), unproven):
        if group := [extra for extra in unproven if extra in harmless]:
            yield draft.without_extras(group, why)
    if own := [part for part in draft.parts if part.path in draft.prompt and part.kind in _kinds_in(message)]:
        raise UnsendablePrompt(_name_of(own[0]) if len(own) == 1 else "one of its attachments")
    # A gateway's temporary fault must not remove anything, so the same request is tried again first.
    yield from [Repaired(at=0, why=why)] * (_RESENDS if draft.removable else 0)
    new = [part for part in draft.removable if draft.is_new(part)]
    yield from (draft.without_parts(group, why) for group in _each_then_all(_likeliest_first(new)))
    if draft.has_thinking():
        yield draft.without_thinking(why)
    old = [part for part in draft.removable if not draft.is_new(part)]
    yield draft.without_parts([part for part in old if part.kind in MEDIA], why)
    yield from (draft.without_parts(group, why) for group in _each_then_all(_likeliest_first(old)))
    everything = draft.without_parts(draft.removable, "the API refused it")
    yield everything
    if everything and unproven:  # An extra and a block may both be refused, in the same words.
        yield replace(everything, without=unproven, thinking_from=0)


def _kinds_in(message: str) -> list[str]:
    return [kind for kind, words in _KINDS_BY_WORD.items() if re.search(words, message, re.IGNORECASE)]


def _named_blocks(message: str, draft: Draft) -> list[Part]:
    """The blocks that the refusal's path may mean.

    The API joins neighbouring messages of one role, and a path may count them from before or after that.
    """
    path = _PATH.search(message)
    if not path or path[2] is None:
        return []
    number = int(path[1])
    index = int(path[2])
    inner = path[3]
    named_kind = "document" if path[4] == "pdf" else path[4]
    joined: list[list[tuple[int, ...]]] = []
    for position, each in enumerate(draft.messages):
        if not position or each["role"] != draft.messages[position - 1]["role"]:
            joined.append([])
        joined[-1] += [(position, place) for place in range(len(each["content"]))]
    meanings = [(number, index), *(joined[number][index : index + 1] if number < len(joined) else ())]
    found = []
    for meaning in dict.fromkeys(meanings):
        meaning = meaning if inner is None else (*meaning, int(inner))
        if block := repairs.block_at(draft.messages, meaning):
            found.append(Part(meaning, block))
    agreeing = [part for part in found if part.kind == named_kind]
    return agreeing or [part for part in found if named_kind not in MEDIA or part.kind == "tool_result"]


def _new_then_old(parts: list[Part], draft: Draft, why: str) -> Iterator[Repaired | None]:
    new = [part for part in parts if draft.is_new(part)]
    old = [part for part in parts if not draft.is_new(part)]
    for group in [*_each_then_all(new), *_each_then_all(old), parts]:
        yield draft.without_parts(group, why)


def _likeliest_first(parts: list[Part]) -> list[Part]:
    """Media are refused most often, and text and calls least often. Among equals, the newest goes first."""
    return sorted(
        parts, key=lambda part: (part.kind in MEDIA, part.kind not in ("text", "tool_use"), part.path), reverse=True
    )


def _each_then_all[T](suspects: list[T]) -> list[list[T]]:
    """The suspects in a few groups, and then all of them together."""
    size = math.ceil(len(suspects) / _GROUPS) or 1
    groups = [suspects[start : start + size] for start in range(0, len(suspects), size)]
    return [*groups, suspects] if len(groups) > 1 else groups


def _begins_with_field(message: str, fields: list[str]) -> bool:
    path = _LEADING_PATH.match(message)
    return path is not None and path[1] in fields


def _mentions(message: str, words: Iterable[str]) -> bool:
    return any(re.search(rf"\b{re.escape(word)}\b", message, re.IGNORECASE) for word in words)


def _name_of(part: Part) -> str:
    title = part.block.get("title")
    return f"its {part.kind.replace('_', ' ')}" + (f" {title!r:.80}" if title else "")
