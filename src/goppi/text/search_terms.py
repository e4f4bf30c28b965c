"""Splits English and Korean text into the terms of a search index."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

_SYLLABIC = "가-힣ぁ-ヺー一-鿿"
_WORDS = re.compile(rf"([{_SYLLABIC}]+)|([^\W\d_{_SYLLABIC}]+|\d+)")
# Word boundaries in camel case: it matches before the D of `getDoc` and `PDFDoc`, but not inside `PDFs`.
HUMPS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])")
# Particles and endings are the same in unrelated words, so pairs of syllables are not taken from them.
_ENDINGS = re.compile(
    r"(?:[하해했합할한되돼됐됩된](?:[다고는며면서기지야여어요세줘주자래까니습었려]){1,5}|습니다|니다|주세요|세요|줘"
    r"|에서|에게|으로|부터|까지|[을를은는이가의에와과로도만])$"
)
_WHOLE_WORDS = re.compile(rf"[{_SYLLABIC}]+|[^\W_{_SYLLABIC}]+")
_IS_SYLLABIC = re.compile(f"[{_SYLLABIC}]").match
_INFLECTIONS = re.compile(r"(?<=[a-z]{3})(?:ing|ie[sd]|e[sd]|[ey]|(?<![su])s)$")
_MAX_WORD_LENGTH = 64
_MAX_REQUIRED_TERMS = 100


def terms(text: str) -> str:
    """Terms for a ranked search, joined by spaces. They have only letters and digits, so none is query syntax."""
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
        # In a conjugated verb, the second syllable keeps only its first consonant: 보내다, 보냅니다; 옮기다, 옮겨.
        yield word[0] + unicodedata.normalize("NFD", word[1])[0]
    yield from _pairs(_without_ending(word))


def indexed_terms(text: str) -> set[str]:
    """Terms to index for an unranked search: every term that `required_terms` could look for in this text."""
    found: set[str] = set()
    for chunk in set(unicodedata.normalize("NFKC", text).split()):
        found.update((_cached_chunk_terms if len(chunk) <= _MAX_WORD_LENGTH else _chunk_terms)(chunk))
    return found


def required_terms(query: str) -> list[str]:
    """The terms that a text must all have to match the query."""
    found: list[str] = []
    for word in _WHOLE_WORDS.findall(unicodedata.normalize("NFKC", query)):
        found += (_pairs(_without_ending(word)) or [word]) if _IS_SYLLABIC(word) else [_stem(word)]
    return list(dict.fromkeys(found))[:_MAX_REQUIRED_TERMS]


def _chunk_terms(chunk: str) -> list[str]:
    found: list[str] = []
    for word in _WHOLE_WORDS.findall(chunk):
        if _IS_SYLLABIC(word):
            found += [word[0], *_pairs(word)]
        else:
            found.append(_stem(word))
            if len(word) <= _MAX_WORD_LENGTH:  # A longer word is encoded data, whose parts mean nothing.
                found += [_stem(part) for _, run in _WORDS.findall(word) for part in HUMPS.split(run)]
    return found


_cached_chunk_terms = lru_cache(2**14)(_chunk_terms)


def _stem(word: str) -> str:
    return _INFLECTIONS.sub("", word[:_MAX_WORD_LENGTH].casefold())


def _without_ending(word: str) -> str:
    return word[: ending.start()] if (ending := _ENDINGS.search(word, max(2, len(word) - 6))) else word


def _pairs(word: str) -> list[str]:
    return [word[start : start + 2] for start in range(len(word) - 1)]
