"""What the words of an agent's definition give away, in English and in Korean."""

import re
from datetime import datetime, timedelta

from goppi.text.search_terms import HUMPS

_SENTENCES = re.compile(r"(?<=[.!?。])\s+|\n\s*\n|\n\s*[-*] ")
_SAYS_WHEN = re.compile(
    r"""
    \b(call|use|invoke|run|prefer|try|choose)\s(it|this|me|that\s tool|the\s tool)\b
    | ^\W*((always|only|never|do\s not|don't)\s)?(call|use|invoke|prefer)\s(only|when(ever)?|if|for|to|once|first)\b
    | ^\W*(only\s)?(when|whenever|before|after|once|for)\b
    | \b(used|called|useful|helpful|needed|required|meant|intended|best|good)\s(only\s)?(when|if|for|to|before|after)\b
    | \b(when|whenever|if|once|unless|after|before|until)\s(you|asked|needed|someone|(the|a)\s(user|customer|client))\b
    | \b(before|after|when)\s\w+ing\b | \bonly\s(when|if|after|once)\b
    | (호출|사용|이용|실행)\s?(하세요|하십시오|하라|할\s것|해야|해\s?주|하지\s마)
    | 때 | 경우 | 려면 | 먼저 | 용도 | 위해 | [전후뒤]에 | 다음에 | \s(시|전|후)[\s,] | 는\s?데
    | [가-힣](?<![화측정표지전후단서평내외대라])면[\s,]
    """,
    re.IGNORECASE | re.VERBOSE,
)
# "Returns None if you give no id" and "없으면 None을 반환합니다" tell what comes back, not when to call.
_OF_THE_RESULT = re.compile(r"^\W*(it )?(returns?|raises?|throws?|fails?)\b|반환|리턴|돌려|예외", re.IGNORECASE)
_OF_THE_CALL = re.compile(r"\b(call|use) (it|this)\b|호출|사용|쓰세요|씁니다|쓴다|부르|부른", re.IGNORECASE)
_UNDERSTOOD = re.compile(r"[가-힣]|\A[\x00-\x7f\u2010-\u2027]*\Z|\b(the|and|with)\b")

_LOOKS = {"get", "list", "search", "find", "read", "fetch", "check", "is", "has", "can", "count", "show", "view"}
_LOOKS |= {"lookup", "look", "query", "describe", "preview", "draft", "estimate", "calculate", "validate"}
_HARMS = {"send", "delete", "remove", "destroy", "purge", "wipe", "erase", "terminate", "revoke"}
# Each of these is also a noun, as in `refund_policy`, so it counts only for a tool that is not a read.
_MAY_HARM = {"refund", "pay", "charge", "transfer", "withdraw", "purchase", "buy", "sell", "publish", "deploy"}
_MAY_HARM |= {"cancel", "drop", "truncate", "kill"}

_CLOCK = r"(?:\d{1,2}:\d\d(?::\d\d)?|\d{1,2}시(?!간)(?: ?\d{1,2}분)?)"
_DATE = (
    r"(?:\d{4}[-/.] ?\d{1,2}[-/.] ?\d{1,2}|\d{4}년 ?\d{1,2}월 ?\d{1,2}일|\d{1,2}/\d{1,2}/\d{4}"
    r"|[A-Z][a-z]{2,8} \d{1,2},? \d{4}|\d{1,2} [A-Z][a-z]{2,8},? \d{4})"
)
_NOW = (
    r"(?i:\bnow|\btoday(?:'s date)?|\bcurrent (?:date and time|datetime|date|time)"
    r"|(?:현재|지금|오늘)의? ?(?:시각|시간|날짜|일시)?)"
)
_STATED_TIME = re.compile(
    rf"{_NOW}(?: is| it is|[은는])?[ :=]+(?:[A-Z][a-z]+,? |오[전후] )?"
    rf"(?>{_DATE}(?:[T ]{_CLOCK})?|{_CLOCK})(?! ?[-~–]|부터|까지)"  # Opening hours are no moment.
    rf"|{_DATE}[T ]\d\d:\d\d:\d\d"
)
_RANDOM_ID = re.compile(
    r"(?<![/0-9a-f])(?:[0-9a-f]{8}-[0-9a-f]{4}-[147][0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}"
    r"|(?=[0-9]{0,63}[a-f])(?=[a-f]{0,63}[0-9])[0-9a-f]{16,64})(?![0-9a-z])",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(r"e\.g\.|such as|example|format|\blike\b|예:|예\)|예시|예를 들|형식", re.IGNORECASE)
_NEARBY = 30  # Characters.


def says_when(description: str) -> bool:
    """True also for another language, which cannot be judged."""
    sentences = (" ".join(sentence.split()) for sentence in _SENTENCES.split(description))
    return not _UNDERSTOOD.search(description) or any(
        _SAYS_WHEN.search(sentence) and (_OF_THE_CALL.search(sentence) or not _OF_THE_RESULT.search(sentence))
        for sentence in sentences
    )


def harmful_verb(name: str, *, is_read: bool) -> str | None:
    for word in re.split("[_-]", HUMPS.sub("_", name).lower()):
        if word in _LOOKS:
            return None
        if word in _HARMS or (word in _MAY_HARM and not is_read):
            return word
    return None


def changing_text(text: str, now: datetime) -> str | None:
    """A time or a random id, other than in an example."""
    for pattern in (_STATED_TIME, _RANDOM_ID):
        for match in pattern.finditer(text):
            if not _EXAMPLE.search(text[max(0, match.start() - _NEARBY) : match.end() + _NEARBY]):
                return match[0]
    return todays_date(text, now)


def todays_date(text: str, now: datetime) -> str | None:
    """In any time zone."""
    forms = [str(int(now.timestamp()))[:-4] + r"\d{4}"]
    for day in (now - timedelta(hours=12), now, now + timedelta(hours=14)):
        year, month, date, name = day.year, f"0?{day.month}", f"0?{day.day}", rf"{day:%b}[a-z]*"
        forms += [
            rf"{year}[-/.년] ?{month}[-/.월] ?{date}일?",
            rf"{day:%Y%m%d}|{month}/{date}/{year}|{date}[/.]{month}[/.]{year}",
            rf"{name} +{date},? (?:[\d:]{{8}} )?{year}|{date} {name},? {year}",
        ]
    match = re.search(rf"(?<!\d)(?:{'|'.join(forms)})(?!\d)", text)
    return match[0] if match else None
