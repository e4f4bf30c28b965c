"""The rules of `goppi check`. They find likely faults in an agent's definition, and send no request."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from msgspec import Struct

from goppi.claude.models import DEFAULT_MODEL, is_claude, is_retired
from goppi.claude.prices import Pricer, geo_factor
from goppi.claude.quotes import Quote, quote_next_request
from goppi.claude.request import Template
from goppi.core import sizes
from goppi.core.limits import Limits
from goppi.core.state import State
from goppi.core.values import encode, text_of
from goppi.text.search_terms import HUMPS
from goppi.tools.strict import NotStrict, strict_schema
from goppi.tools.tool import Tool

type Level = Literal["warning", "note"]
# A note may be worth knowing, but often nothing can be done about it.
RULES: dict[str, Level] = {
    "when-to-call": "warning",
    "undescribed-parameter": "warning",
    "undeclared-effect": "warning",
    "no-approval": "warning",
    "changing-prefix": "warning",
    "cache-off": "warning",
    "retired-model": "warning",
    "unknown-model": "warning",
    "lifted-limit": "warning",
    "cap-too-low": "warning",
    "not-strict": "note",
    "short-prefix": "note",
}
type _Problem = tuple[str, str]  # A rule and a message.


@dataclass(frozen=True)
class Subject:
    """The parts of an agent that are checked."""

    name: str
    template: Template
    pricer: Pricer
    limits: Limits
    tools: Mapping[str, Tool[..., Any]]  # The tools that goppi adds are left out.
    subagents: Mapping[str, Subject]  # By the name of their tool.


class Finding(Struct, frozen=True, kw_only=True):
    level: Level
    rule: str
    agent: str
    tool: str | None
    message: str


class WorstCase(Struct, frozen=True):
    usd: float | None  # None if the cost has no bound.
    why: str
    first_request: float  # The dollars that are reserved for the first request, if the prompt is empty.


def findings(subject: Subject) -> list[Finding]:
    """The findings for the agent and its subagents, with warnings first."""
    found = _findings(subject, datetime.now(UTC), ancestor_has_cap=False)
    unique = dict.fromkeys(found)  # The same subagent may be in the tree twice.
    return sorted(unique, key=lambda finding: finding.level != "warning")


def worst_case(subject: Subject) -> WorstCase:
    template = subject.template
    limits = subject.limits
    first_request = _first_quote(subject).total(template.setup.max_tokens)
    if limits.usd is not None:
        why = "the cap, subagents included" if subject.subagents else "the cap"
        return WorstCase(limits.usd, why, min(first_request, limits.usd))
    if limits.turns is None or subject.subagents or template.has_server_tools:
        return WorstCase(None, "it has no cap in dollars", first_request)
    model = template.model
    fields = template.setup.fields
    rates = subject.pricer.tariff(fast=fields.get("speed") == "fast").rates(model.window)
    microdollars = model.window * rates.write_rate(one_hour=True) + model.max_output * rates.output
    each_turn = microdollars * geo_factor(fields) / 1e6
    why = f"no cap: {limits.turns:,} turns and a summary, each with a full window; retries and compactions come on top"
    return WorstCase((limits.turns + 1) * each_turn, why, first_request)


def _findings(subject: Subject, now: datetime, *, ancestor_has_cap: bool) -> Iterator[Finding]:
    def found(problems: Iterable[_Problem], tool: str | None = None) -> Iterator[Finding]:
        for rule, message in problems:
            yield Finding(level=RULES[rule], rule=rule, agent=subject.name, tool=tool, message=message)

    yield from found(_check_model(subject))
    yield from found(_check_limits(subject, ancestor_has_cap=ancestor_has_cap))
    yield from found(_check_prefix(subject.template, now))
    strict = {tool.get("name") for tool in subject.template.setup.tools if tool.get("strict")}
    for name, tool in subject.tools.items():
        # A subagent's effect follows from its tools, and each of those has its own approval.
        if name not in subject.subagents:
            yield from found(_check_effect(tool), name)
        if not tool.is_built_in:
            yield from found(_check_definition(tool, now, is_strict=name in strict), name)
    for subagent in subject.subagents.values():
        yield from _findings(subagent, now, ancestor_has_cap=ancestor_has_cap or subject.limits.usd is not None)


def _check_model(subject: Subject) -> Iterator[_Problem]:
    model = subject.template.setup.model
    instead = f"use a current model such as {DEFAULT_MODEL}"
    if is_retired(model):
        yield "retired-model", f"{model} is retired on the Claude API; {instead}."
    elif day := subject.template.model.retires:
        yield "retired-model", f"The retirement date of {model} on the Claude API is {day}; {instead}."
    elif subject.pricer.tariff().estimated:
        advice = "check the id, or give rates=" if is_claude(model) else "give rates="
        yield "unknown-model", f"No price is known for {model}, so the highest known rates are used; {advice}."


def _check_limits(subject: Subject, *, ancestor_has_cap: bool) -> Iterator[_Problem]:
    limits = subject.limits
    if limits.turns is None:
        yield "lifted-limit", "Limits(turns=None): a run may take any number of turns."
    if limits.usd is None and not ancestor_has_cap:
        yield "lifted-limit", "Limits(usd=None): no cap bounds what a run may spend."
    quote = _first_quote(subject)
    least = quote.total(min(quote.least, subject.template.setup.max_tokens))
    if limits.usd is not None and limits.usd < least:
        message = f"Limits(usd={limits.usd:g}) stops every run at once: the first request needs ${least:.4f}."
        yield "cap-too-low", message


def _check_prefix(template: Template, now: datetime) -> Iterator[_Problem]:
    setup = template.setup
    system = text_of(setup.system)
    if changing := changing_text(system, now):
        advice = "If that differs between runs, they cannot share the cache; pass it as context=."
        yield "changing-prefix", f'The system prompt has "{changing}". {advice}'
    if not is_claude(setup.model):
        return
    loaded = [tool for tool in setup.tools if not tool.get("defer_loading")]
    tokens = sizes.estimate(system) + sum(sizes.estimate(encode(tool).decode()) for tool in loaded)
    # The API adds the definitions of its own tools, so their size is not known here.
    is_size_known = all(tool.get("type", "custom") == "custom" for tool in loaded)
    least = template.model.min_cached
    if not setup.markers and b'"cache_control"' not in template.encoded:
        yield "cache-off", "cache=False: every turn pays the full rate for the whole conversation."
    elif is_size_known and 0 < tokens < least:
        size = f"The system prompt and tools are about {tokens:,} tokens, but {setup.model} needs {least:,} to cache"
        yield "short-prefix", f"{size}. Runs cannot share them; each run caches its history once it is long enough."


def _check_effect(tool: Tool[..., Any]) -> Iterator[_Problem]:
    if not tool.declares_effect:
        treatment = "so it is treated as a write: it runs alone, and a repeat is held"
        yield "undeclared-effect", f'It has no effect=, {treatment}. Give "read", "write" or "irreversible".'
    if not tool.approval and (verb := harmful_verb(tool.name, is_read=tool.effect == "read")):
        remedy = "approval=True, or a predicate" if tool.effect == "irreversible" else 'effect="irreversible"'
        yield (
            "no-approval",
            f'Its name says "{verb}", yet it runs without approval. If it cannot be undone, give {remedy}.',
        )


def _check_definition(tool: Tool[..., Any], now: datetime, *, is_strict: bool) -> Iterator[_Problem]:
    has_description = bool(tool.description.strip())
    if not has_description or not says_when(tool.description):
        fault = "Its description does not say when to call it" if has_description else "It has no description"
        example = "…할 때 호출합니다." if re.search("[가-힣]", tool.description) else "Call it when ..."
        yield "when-to-call", f'{fault}. Add a sentence such as "{example}"'
    if today := todays_date(tool.description, now):
        yield "changing-prefix", f'Its description has "{today}". If that changes, the cache is lost; use context=.'
    if bare := [name for name in tool.input_schema.get("properties", {}) if not _is_described(name, tool)]:
        yield "undescribed-parameter", f"No description for {', '.join(bare)}. Add one under Args: in the docstring."
    if not is_strict and tool.strict is not False:
        try:
            strict_schema(tool.input_schema)
            why = "the request is past the model's limits for strict tools"
        except NotStrict as error:
            why = str(error)
        yield "not-strict", f"It cannot be strict: {why}. A bad call is caught locally, which costs a turn."


def _is_described(name: str, tool: Tool[..., Any]) -> bool:
    """Whether the parameter or its type has a description, or the tool's description names the parameter."""
    schema = tool.input_schema
    parameter = schema["properties"][name]
    if not isinstance(parameter, dict):
        return parameter is False  # The schema `false` forbids the parameter, so it needs no description.
    forms = [
        form for form in (parameter, *parameter.get("anyOf", ()), parameter.get("items")) if isinstance(form, dict)
    ]
    forms += [schema.get("$defs", {}).get(form["$ref"].rpartition("/")[2], {}) for form in forms if "$ref" in form]
    in_prose = re.search(rf"`{re.escape(name)}`|^\W*{re.escape(name)}\b[^\n:]{{0,30}}:", tool.description, re.MULTILINE)
    return bool(in_prose) or any(isinstance(form, dict) and form.get("description") for form in forms)


def _first_quote(subject: Subject) -> Quote:
    return quote_next_request(subject.template, State(), None, subject.pricer, forbids_tools=False, one_hour=False)


# The rules that read names, descriptions and the system prompt. They know English and Korean.

_SENTENCE_BREAK = re.compile(r"(?<=[.!?。])\s+|\n\s*\n|\n\s*[-*] ")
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
# "Returns None if you give no id" and "없으면 None을 반환합니다" describe the result, and not when to call.
_ABOUT_THE_RESULT = re.compile(r"^\W*(it )?(returns?|raises?|throws?|fails?)\b|반환|리턴|돌려|예외", re.IGNORECASE)
_ABOUT_THE_CALL = re.compile(r"\b(call|use) (it|this)\b|호출|사용|쓰세요|씁니다|쓴다|부르|부른", re.IGNORECASE)
_ENGLISH_OR_KOREAN = re.compile(r"[가-힣]|\A[\x00-\x7f\u2010-\u2027]*\Z|\b(the|and|with)\b")

_READING_VERBS = {
    "get",
    "list",
    "search",
    "find",
    "read",
    "fetch",
    "check",
    "is",
    "has",
    "can",
    "count",
    "show",
    "view",
}
_READING_VERBS |= {"lookup", "look", "query", "describe", "preview", "draft", "estimate", "calculate", "validate"}
_HARMFUL_VERBS = {"send", "delete", "remove", "destroy", "purge", "wipe", "erase", "terminate", "revoke"}
# Each of these is also a noun, as in `refund_policy`, so it counts as harmful only if the tool is not a read.
_AMBIGUOUS_VERBS = {"refund", "pay", "charge", "transfer", "withdraw", "purchase", "buy", "sell", "publish", "deploy"}
_AMBIGUOUS_VERBS |= {"cancel", "drop", "truncate", "kill"}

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
    rf"(?>{_DATE}(?:[T ]{_CLOCK})?|{_CLOCK})(?! ?[-~–]|부터|까지)"  # A range, such as opening hours, is fixed.
    rf"|{_DATE}[T ]\d\d:\d\d:\d\d"
)
_RANDOM_ID = re.compile(
    r"(?<![/0-9a-f])(?:[0-9a-f]{8}-[0-9a-f]{4}-[147][0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}"
    r"|(?=[0-9]{0,63}[a-f])(?=[a-f]{0,63}[0-9])[0-9a-f]{16,64})(?![0-9a-z])",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(r"e\.g\.|such as|example|format|\blike\b|예:|예\)|예시|예를 들|형식", re.IGNORECASE)
_NEARBY_CHARACTERS = 30


def says_when(description: str) -> bool:
    """Whether a description says when to call its tool. Other languages cannot be judged, so they pass."""
    if not _ENGLISH_OR_KOREAN.search(description):
        return True
    sentences = (" ".join(sentence.split()) for sentence in _SENTENCE_BREAK.split(description))
    return any(
        _SAYS_WHEN.search(sentence) and (_ABOUT_THE_CALL.search(sentence) or not _ABOUT_THE_RESULT.search(sentence))
        for sentence in sentences
    )


def harmful_verb(name: str, *, is_read: bool) -> str | None:
    for word in re.split("[_-]", HUMPS.sub("_", name).lower()):
        if word in _READING_VERBS:
            return None
        if word in _HARMFUL_VERBS or (word in _AMBIGUOUS_VERBS and not is_read):
            return word
    return None


def changing_text(text: str, now: datetime) -> str | None:
    """The first time, date or random id in the text. A time or an id in an example does not count."""
    for pattern in (_STATED_TIME, _RANDOM_ID):
        for match in pattern.finditer(text):
            if not _EXAMPLE.search(text[max(0, match.start() - _NEARBY_CHARACTERS) : match.end() + _NEARBY_CHARACTERS]):
                return match[0]
    return todays_date(text, now)


def todays_date(text: str, now: datetime) -> str | None:
    """Today's date in any time zone, or a recent Unix time, if the text has one."""
    forms = [str(int(now.timestamp()))[:-4] + r"\d{4}"]
    for day in (now - timedelta(hours=12), now, now + timedelta(hours=14)):
        year = day.year
        month = f"0?{day.month}"
        date = f"0?{day.day}"
        name = rf"{day:%b}[a-z]*"
        forms += [
            rf"{year}[-/.년] ?{month}[-/.월] ?{date}일?",
            rf"{day:%Y%m%d}|{month}/{date}/{year}|{date}[/.]{month}[/.]{year}",
            rf"{name} +{date},? (?:[\d:]{{8}} )?{year}|{date} {name},? {year}",
        ]
    match = re.search(rf"(?<!\d)(?:{'|'.join(forms)})(?!\d)", text)
    return match[0] if match else None
