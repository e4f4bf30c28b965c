"""Text in English and Korean as the terms of a search index."""

import re
import unicodedata
from collections.abc import Iterator

_SYLLABIC = "가-힣ぁ-ヺー一-鿿"
_WORDS = re.compile(rf"([{_SYLLABIC}]+)|([^\W\d_{_SYLLABIC}]+|\d+)")
# Before the D of `getDoc` and of `PDFDoc`, but not inside `PDFs`.
HUMPS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])")
# Particles and endings are the same in unrelated words, so pairs of syllables are not taken from them.
_ENDINGS = re.compile(
    r"(?:[하해했합할한되돼됐됩된](?:[다고는며면서기지야여어요세줘주자래까니습었려]){1,5}|습니다|니다|주세요|세요|줘"
    r"|에서|에게|으로|부터|까지|[을를은는이가의에와과로도만])$"
)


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
    end = ending.start() if (ending := _ENDINGS.search(word, max(2, len(word) - 6))) else len(word)
    for start in range(end - 1):
        yield word[start : start + 2]
