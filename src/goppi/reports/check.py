"""What is likely to go wrong with an agent, from its definition alone. Nothing is sent."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from goppi.claude.models import DEFAULT_MODEL, is_claude, is_retired
from goppi.claude.prices import Pricer, geo_factor
from goppi.claude.request import Quote, Template
from goppi.core import sizes
from goppi.core.limits import Limits
from goppi.core.state import State
from goppi.core.values import encode, text_of
from goppi.reports import check_wording as wording
from goppi.tools.strict import NotStrict, strict_schema
from goppi.tools.tool import Tool

Level: TypeAlias = Literal["warning", "note"]
# A note is true and may be worth knowing, but often has no remedy.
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
_Problem: TypeAlias = tuple[str, str]  # A rule and a message.


@dataclass(frozen=True)
class Subject:
    """An agent, as far as it is checked."""

    name: str
    template: Template
    pricer: Pricer
    limits: Limits
    tools: Mapping[str, Tool[..., Any]]  # Without goppi's own.
    subagents: "Mapping[str, Subject]"  # By the name of their tool.


class Finding(Struct, frozen=True):
    level: Level
    rule: str
    agent: str
    tool: str | None
    message: str


class WorstCase(Struct, frozen=True):
    usd: float | None  # None if nothing bounds it.
    why: str
    first_request: float  # What is set aside for it, with an empty prompt.


def findings(subject: Subject) -> list[Finding]:
    """Of the agent and its subagents, with warnings first."""
    found = dict.fromkeys(_findings(subject, datetime.now(UTC), capped_above=False))  # One may serve twice.
    return sorted(found, key=lambda finding: finding.level != "warning")


def worst_case(subject: Subject) -> WorstCase:
    template, limits, quote = subject.template, subject.limits, _first_quote(subject)
    first = quote.total(template.setup.max_tokens)
    if limits.usd is not None:
        return WorstCase(
            limits.usd, "the cap" + ", subagents included" * bool(subject.subagents), min(first, limits.usd)
        )
    if limits.turns is None or subject.subagents or template.has_server_tools:
        return WorstCase(None, "it has no cap in dollars", first)
    model, fields = template.model, template.setup.fields
    rates = subject.pricer.tariff(fast=fields.get("speed") == "fast").rates(model.window)
    each = (model.window * rates.write_rate(one_hour=True) + model.max_output * rates.output) * geo_factor(fields) / 1e6
    why = f"no cap: {limits.turns:,} turns and a summary, each with a full window; retries and compactions come on top"
    return WorstCase((limits.turns + 1) * each, why, first)


def _findings(subject: Subject, now: datetime, *, capped_above: bool) -> Iterator[Finding]:
    whole = [*_model(subject), *_limits(subject, capped_above=capped_above), *_prefix(subject.template, now)]
    places: list[tuple[str | None, Sequence[_Problem]]] = [(None, whole)]
    strict = {tool.get("name") for tool in subject.template.setup.tools if tool.get("strict")}
    for name, tool in subject.tools.items():
        is_subagent = name in subject.subagents
        # A subagent's effect follows from its tools, each of which has its own approval.
        effect = () if is_subagent else _effect(tool)
        definition = () if tool.is_built_in else _definition(tool, now, is_strict=name in strict)
        places.append((name, [*effect, *definition]))
    for place, problems in places:
        yield from (Finding(RULES[rule], rule, subject.name, place, message) for rule, message in problems)
    for subagent in subject.subagents.values():
        yield from _findings(subagent, now, capped_above=capped_above or subject.limits.usd is not None)


def _model(subject: Subject) -> Iterator[_Problem]:
    model, instead = subject.template.setup.model, f"use a current model such as {DEFAULT_MODEL}"
    if is_retired(model):
        yield "retired-model", f"{model} is retired on the Claude API; {instead}."
    elif day := subject.template.model.retires:
        yield "retired-model", f"{model} has {day} as its day of retirement on the Claude API; {instead}."
    elif subject.pricer.tariff().estimated:
        advice = "check the id, or give rates=" if is_claude(model) else "give rates="
        yield "unknown-model", f"No price is known for {model}, so it counts at the dearest known rates; {advice}."


def _limits(subject: Subject, *, capped_above: bool) -> Iterator[_Problem]:
    limits = subject.limits
    if limits.turns is None:
        yield "lifted-limit", "Limits(turns=None): a run may take any number of turns."
    if limits.usd is None and not capped_above:
        yield "lifted-limit", "Limits(usd=None): no cap bounds what a run may spend."
    quote = _first_quote(subject)
    if limits.usd is not None and limits.usd < (
        least := quote.total(min(quote.least, subject.template.setup.max_tokens))
    ):
        yield (
            "cap-too-low",
            f"Limits(usd={limits.usd:g}) stops every run at once: the first request needs ${least:.4f}.",
        )


def _prefix(template: Template, now: datetime) -> Iterator[_Problem]:
    setup = template.setup
    if changing := wording.changing_text(system := text_of(setup.system), now):
        advice = "If that differs between runs, none can read another's cache; pass it as context=."
        yield "changing-prefix", f'The system prompt has "{changing}". {advice}'
    if not is_claude(setup.model):
        return
    loaded = [tool for tool in setup.tools if not tool.get("defer_loading")]
    tokens = sizes.estimate(system) + sum(sizes.estimate(encode(tool).decode()) for tool in loaded)
    supplied = any(tool.get("type", "custom") != "custom" for tool in loaded)  # By the API, and so of unknown size.
    if not setup.markers and b'"cache_control"' not in template.encoded:
        yield "cache-off", "cache=False: every turn pays the full rate for the whole conversation."
    elif 0 < tokens < (least := template.model.min_cached) and not supplied:
        size = f"The system prompt and tools are about {tokens:,} tokens, and {setup.model} caches from {least:,}"
        yield "short-prefix", f"{size}. Runs cannot share them; each caches its own history once that is longer."


def _effect(tool: Tool[..., Any]) -> Iterator[_Problem]:
    if not tool.declares_effect:
        treatment = "so it is taken for a write: it runs alone, and a repeat is held"
        yield "undeclared-effect", f'It has no effect=, {treatment}. Give "read", "write" or "irreversible".'
    if not tool.approval and (verb := wording.harmful_verb(tool.name, is_read=tool.effect == "read")):
        remedy = "approval=True, or a predicate" if tool.effect == "irreversible" else 'effect="irreversible"'
        yield (
            "no-approval",
            f'Its name says "{verb}", yet it runs without approval. If it cannot be undone, give {remedy}.',
        )


def _definition(tool: Tool[..., Any], now: datetime, *, is_strict: bool) -> Iterator[_Problem]:
    if not tool.description.strip() or not wording.says_when(tool.description):
        lack = "Its description does not say when to call it" if tool.description.strip() else "It has no description"
        example = "…할 때 호출합니다." if re.search("[가-힣]", tool.description) else "Call it when ..."
        yield "when-to-call", f'{lack}. Add a sentence such as "{example}"'
    if today := wording.todays_date(tool.description, now):
        yield "changing-prefix", f'Its description has "{today}". If that changes, the cache is lost; use context=.'
    if bare := [name for name in tool.input_schema.get("properties", {}) if not _is_described(name, tool)]:
        yield "undescribed-parameter", f"No description for {', '.join(bare)}. Add one, as under Args: in a docstring."
    if not is_strict and tool.strict is not False:
        try:
            strict_schema(tool.input_schema)
            why = "the request is past the model's limits for strict tools"
        except NotStrict as error:
            why = str(error)
        yield "not-strict", f"It cannot be strict: {why}. A bad call is caught locally, which costs a turn."


def _is_described(name: str, tool: Tool[..., Any]) -> bool:
    """By itself, by its type, or by name in the tool's description."""
    schema = tool.input_schema
    parameter = schema["properties"][name]
    if not isinstance(parameter, dict):
        return parameter is False
    forms = [
        form for form in (parameter, *parameter.get("anyOf", ()), parameter.get("items")) if isinstance(form, dict)
    ]
    forms += [schema.get("$defs", {}).get(form["$ref"].rpartition("/")[2], {}) for form in forms if "$ref" in form]
    in_prose = re.search(rf"`{re.escape(name)}`|^\W*{re.escape(name)}\b[^\n:]{{0,30}}:", tool.description, re.MULTILINE)
    return bool(in_prose) or any(isinstance(form, dict) and form.get("description") for form in forms)


def _first_quote(subject: Subject) -> Quote:
    return subject.template.quote(State(), None, subject.pricer, forbids_tools=False, one_hour=False)
