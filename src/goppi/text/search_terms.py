"""Text in English and Korean as the terms of a search index."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

_SYLLABIC = "가-힣ぁ-ヺー一-鿿"
_WORDS = re.compile(rf"([{_SYLLABIC}]+)|([^\W\d_{_SYLLABIC}]+|\d+)")
# Before the D of `getDoc` and of `PDFDoc`, but not inside `PDFs`.
HUMPS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])")
# Particles and endings are the same in unrelated words, so pairs of syllables are not taken from them.
_ENDINGS = re.compile(
    r"(?:[하해했합할한되돼됐됩된](?:[다고는며면서기지야여어요세줘주자래까니습었려]){1,5}|습니다|니다|주세요|세요|줘"
    r"|에서|에게|으로|부터|까지|[을를은는이가의에와과로도만])$"
)
_WHOLE_WORDS = re.compile(rf"[{_SYLLABIC}]+|[^\W_{_SYLLABIC}]+")
_IS_SYLLABIC = re.compile(f"[{_SYLLABIC}]").match
_INFLECTIONS = re.compile(r"(?<=[a-z]{3})(?:ing|ie[sd]|e[sd]|[ey]|(?<![su])s)$")
_LONGEST_WORD = 64
_MOST_REQUIRED = 100


def terms(text: str) -> str:
    """The text as index terms with spaces between. They hold only letters and digits, so none is query syntax."""
    found: list[str] = []
    for syllables, word in _WORDS.findall(unicodedata.normalize("NFKC", text)):
        if syllables:
            found += _syllable_terms(syllables)
        else:
            parts = HUMPS.split(word)
            found += [word, *parts] if len(parts) > 1 else parts  # `github` finds `GitHub`.
    return " ".join(found).casefold()


def _syllable_terms(word: str) -> Iterator[str]:
    """Korean attaches particles and endings, and joins nouns, so words match by their parts."""
    yield word[0]  # 책을 and 책이 share only this.
    if len(word) == 1:
        return
    if "가" <= word[1] <= "힣":
        # A verb's second syllable changes, all but its first consonant: 보내다, 보냅니다; 옮기다, 옮겨.
        yield word[0] + unicodedata.normalize("NFD", word[1])[0]
    yield from _pairs(_without_ending(word))


def indexed_terms(text: str) -> set[str]:
    """For a search that wants every word, and does not rank: all that `required_terms` could ask of this text."""
    found: set[str] = set()
    for chunk in set(unicodedata.normalize("NFKC", text).split()):
        found.update((_remembered_terms if len(chunk) <= _LONGEST_WORD else _chunk_terms)(chunk))
    return found


def required_terms(query: str) -> list[str]:
    found: list[str] = []
    for word in _WHOLE_WORDS.findall(unicodedata.normalize("NFKC", query)):
        found += (_pairs(_without_ending(word)) or [word]) if _IS_SYLLABIC(word) else [_stem(word)]
    return list(dict.fromkeys(found))[:_MOST_REQUIRED]


def _chunk_terms(chunk: str) -> list[str]:
    found: list[str] = []
    for word in _WHOLE_WORDS.findall(chunk):
        if _IS_SYLLABIC(word):
            found += [word[0], *_pairs(word)]
        else:
            found.append(_stem(word))
            if len(word) <= _LONGEST_WORD:  # Else it is encoded data, whose parts mean nothing.
                found += [_stem(part) for _, run in _WORDS.findall(word) for part in HUMPS.split(run)]
    return found


_remembered_terms = lru_cache(2**14)(_chunk_terms)


def _stem(word: str) -> str:
    return _INFLECTIONS.sub("", word[:_LONGEST_WORD].casefold())


def _without_ending(word: str) -> str:
    return word[: ending.start()] if (ending := _ENDINGS.search(word, max(2, len(word) - 6))) else word


def _pairs(word: str) -> list[str]:
    return [word[start : start + 2] for start in range(len(word) - 1)]
