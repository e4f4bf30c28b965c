"""What a request cost, and the most that one can cost. Rates come from genai-prices, offline."""

import re
import time
from dataclasses import astuple, dataclass, fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs

from goppi.claude.models import is_claude, lookup, plain_id
from goppi.core.entries import Split, Usage
from goppi.core.errors import SetupError
from goppi.core.values import DAY, Json

_US_ONLY = 1.1
_REGIONAL = 1.1  # On Vertex, for the models from 4.5 on. An id on Bedrock says by itself whether it is regional.
_BEFORE_4_5 = re.compile(r"claude-(3-.*|sonnet-4|opus-4|opus-4-1)")
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")  # Others are free until there is output.
_ANSWERS = ("message", "fallback_message")  # The kinds of iteration that answer the conversation itself.
_PRICE_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")


@dataclass(frozen=True)
class Rates:
    """US dollars per million tokens, and per web search. Cache rates default to the usual multiples of `input`."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    web_search: float = 0.01

    def __post_init__(self) -> None:
        for field in fields(self):
            rate = getattr(self, field.name)
            if rate is None and field.default is None:
                continue
            if not (isinstance(rate, int | float) and 0 <= rate < float("inf")):
                raise SetupError(f"Rates({field.name}={rate!r}): give US dollars, zero or more")

    @property
    def read_rate(self) -> float:
        return self.input / 10 if self.cache_read is None else self.cache_read

    def write_rate(self, *, one_hour: bool) -> float:
        rate = self.cache_write_1h if one_hour else self.cache_write
        return self.input * (2 if one_hour else 1.25) if rate is None else rate

    def cost(self, usage: Usage, geo: float = 1) -> float:
        tokens = (
            usage.input * self.input
            + usage.output * self.output
            + usage.cache_read * self.read_rate
            + (usage.cache_write - usage.cache_write_1h) * self.write_rate(one_hour=False)
            + usage.cache_write_1h * self.write_rate(one_hour=True)
        )
        return tokens * geo / 1e6 + usage.web_searches * self.web_search


@dataclass(frozen=True)
class Tariff:
    """A model's rates by prompt size. A prompt past a tier's start pays that tier's rates for everything."""

    tiers: tuple[tuple[int, Rates], ...]  # Dearest first; the last starts below zero.
    estimated: bool = False

    def rates(self, prompt_tokens: int) -> Rates:
        for start, rates in self.tiers:
            if prompt_tokens > start:
                return rates
        raise AssertionError("no tier")

    def times(self, factor: float) -> "Tariff":
        """With each token dearer by `factor`. The fee for a search stays."""
        tiers = []
        for start, rates in self.tiers:
            *per_token, search = astuple(rates)
            scaled: list[Any] = [rate and rate * factor for rate in per_token]
            tiers.append((start, Rates(*scaled, web_search=search)))  # type: ignore[misc]
        return Tariff(tuple(tiers), self.estimated)


@lru_cache(maxsize=256)
def _listed(model_id: str, day: int, fast: bool, regional: bool = False) -> Tariff | None:
    from genai_prices.data_snapshot import get_snapshot  # A tenth of a second, which only a run should pay.

    providers = {provider.id: provider for provider in get_snapshot().providers}
    model, name = None, plain_id(model_id)
    if "anthropic." in model_id:
        model = providers["aws"].find_model(model_id.rpartition("/")[2])
    elif "anthropic/" in model_id and model_id.endswith(("-fast", "-latest")):  # Names that only OpenRouter has.
        model = providers["openrouter"].find_model(model_id)
    model = model or providers["anthropic"].find_model(name)
    if model is None:
        return None
    price = model.get_prices(datetime.fromtimestamp(day * DAY, UTC), {"speed": "fast"} if fast else None)
    columns = [getattr(price, key) for key in _PRICE_KEYS]
    starts = {-1} | {tier.start for column in columns for tier in getattr(column, "tiers", ())}
    search = float(price.web_searches_kcount or 10) / 1000  # type: ignore[arg-type]

    def rates(start: int) -> Rates:
        at_tier: list[Any] = [_rate_past(column, start) for column in columns]
        return Rates(*at_tier, web_search=search)  # type: ignore[misc]

    listed = Tariff(tuple((start, rates(start)) for start in sorted(starts, reverse=True)))
    return listed.times(_REGIONAL) if regional and not _BEFORE_4_5.fullmatch(name) else listed


def _rate_past(price: Any, start: int) -> float | None:
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return None if price is None else float(price)


@lru_cache(maxsize=4)
def _dearest(day: int, fast: bool) -> Tariff:
    """An unknown model is never free."""
    from genai_prices.data_snapshot import get_snapshot

    models = get_snapshot().find_provider(None, "anthropic", None).models
    tariffs = filter(None, (_listed(model.id, day, fast) for model in models))
    dearest = max((tariff.tiers[0][1] for tariff in tariffs), key=lambda rates: rates.output)
    return Tariff(((-1, dearest),), estimated=True)


def tariff(model_id: str, *, at: float | None = None, fast: bool = False, regional: bool = False) -> Tariff:
    day = int((time.time() if at is None else at) // DAY)
    return _listed(model_id, day, fast, regional) or _dearest(day, fast)


def read_usage(usage: Json) -> Usage:
    searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or 0
    one_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    return Usage(
        input=usage.get("input_tokens") or 0,
        output=usage.get("output_tokens") or 0,
        cache_read=usage.get("cache_read_input_tokens") or 0,
        cache_write=max(usage.get("cache_creation_input_tokens") or 0, one_hour),
        cache_write_1h=one_hour,
        web_searches=searches,
    )


class Bill(Struct, frozen=True):
    usage: Usage
    cost: float
    estimated: bool
    context_tokens: int
    split: Split
    unbilled: bool = False  # The API charges nothing for this reply, whatever its usage says.


@dataclass(frozen=True)
class Pricer:
    """Prices the requests for one model, at the user's own rates if there are any."""

    model: str
    own: Rates | None = None
    regional: bool = False  # As `Transport.regional`.

    def tariff(self, model: str | None = None, *, fast: bool = False) -> Tariff:
        if model and plain_id(model) != plain_id(self.model):  # A reply may add a date, or drop a cloud's prefix.
            return tariff(model, fast=fast, regional=self.regional)
        return Tariff(((-1, self.own),)) if self.own else tariff(self.model, fast=fast, regional=self.regional)

    def bill_reply(self, message: Json) -> Bill:
        """The bill for a whole reply, which depends on the model that gave it and on how it ended."""
        usage = message.get("usage") or {}
        attempts = usage.get("iterations") or [usage]
        paid = attempts
        if _refusals_are_free(message):
            paid = [attempt for attempt in attempts[:-1] if not _is_before_output(attempt)]
            has_output = any(block["type"] != "fallback" for block in message.get("content") or ())
            if has_output or message.get("stop_reason") != "refusal" or not _is_before_output(attempts[-1]):
                paid.append(attempts[-1])
        bill = self.bill(usage | {"iterations": paid} if 0 < len(paid) < len(attempts) else usage, message.get("model"))
        return bill if paid else structs.replace(bill, cost=0.0, estimated=False, split=Split(), unbilled=True)

    def _other_model(self, answered_by: str | None) -> tuple[str | None, bool]:
        """The model that replied, if its rates apply in place of this one's, and whether the choice is a guess."""
        if not answered_by or plain_id(answered_by) == plain_id(self.model):
            return None, False
        if self.own and not lookup(self.model).known:  # The rates are for whatever stands behind that name.
            return None, False
        if is_claude(answered_by) and not tariff(answered_by).estimated:
            return answered_by, False
        return None, not self.own  # Another maker's model, or a gateway's alias, counts as the one that was asked for.

    def bill(self, reported: Json, answered_by: str | None = None) -> Bill:
        """From a reply's `usage` and `model`. Totals leave out compaction and other models: iterations come first."""
        fast, geo = reported.get("speed") == "fast", geo_factor(reported)
        parts = reported.get("iterations") or [reported]
        total, context = Usage(), 0
        cost = read = output = searching = uncached = 0.0
        replier, estimated = self._other_model(answered_by)
        for part in parts:
            model = replier if part.get("model") in (None, answered_by) else part["model"]
            usage, prices = read_usage(part), self.tariff(model, fast=fast)
            rates = prices.rates(prompt := usage.prompt)
            total += usage
            cost += rates.cost(usage, geo)
            read += usage.cache_read * rates.read_rate
            output += usage.output * rates.output
            searching += usage.web_searches * rates.web_search
            uncached += prompt * rates.input
            estimated |= prices.estimated
            if part.get("type", "message") in _ANSWERS:
                context = prompt + usage.output
        saved = (uncached + output) * geo / 1e6 + searching - cost if total.cache_read or total.cache_write else 0
        if searches := max(0, read_usage(reported).web_searches - total.web_searches):
            total += Usage(web_searches=searches)
            fee = searches * self.tariff().rates(0).web_search
            cost, searching = cost + fee, searching + fee
        return Bill(
            total,
            cost,
            estimated,
            context,
            Split(cache_read=read * geo / 1e6, output=output * geo / 1e6, web_searches=searching, saved=saved),
        )


def _refusals_are_free(message: Json) -> bool:
    """Whether a model refused, at the end or before a fallback took over, and only in categories that are free."""
    refusals = [block.get("trigger") for block in message.get("content") or () if block["type"] == "fallback"]
    if message.get("stop_reason") == "refusal":
        refusals.append(message.get("stop_details"))
    return bool(refusals) and all((each or {}).get("category") not in _BILLED_REFUSALS for each in refusals)


def _is_before_output(attempt: Json) -> bool:
    """A stream counts one token of output as soon as it opens."""
    return attempt.get("type", "message") in _ANSWERS and (attempt.get("output_tokens") or 0) <= 1


def geo_factor(request_or_usage: Json) -> float:
    return _US_ONLY if request_or_usage.get("inference_geo") == "us" else 1
