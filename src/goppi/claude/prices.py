"""The price of each model, and the bill for a reply. Rates come from genai-prices, offline."""

import re
import time
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs
lazy from genai_prices.data_snapshot import get_snapshot  # This import takes 0.1 s, so it waits until a run needs it.

from goppi.claude.models import is_claude, lookup, plain_id
from goppi.core.entries import Split, Usage
from goppi.core.errors import SetupError
from goppi.core.values import DAY, Json

_US_ONLY = 1.1
_REGIONAL = 1.1  # Vertex charges this from the 4.5 models on. On Bedrock, a regional id has its own rates.
_BEFORE_4_5 = re.compile(r"claude-(3-.*|sonnet-4|opus-4|opus-4-1)")
_BILLED_REFUSALS = (
    "bio",
    "frontier_llm",
    "reasoning_extraction",
)  # Other refusals are free if they come before any output.
_REPLY_ITERATIONS = ("message", "fallback_message")  # The other kinds are side work, such as a compaction.
_TOKEN_RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")  # genai-prices adds "_mtok" to each.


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
        if rate is not None:
            return rate
        return self.input * (2 if one_hour else 1.25)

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
    """A model's rates by prompt size. A prompt above a tier's start pays that tier's rates for all its tokens."""

    tiers: tuple[tuple[int, Rates], ...]  # Each has its start. The highest is first, and the last starts at -1.
    estimated: bool = False

    def rates(self, prompt_tokens: int) -> Rates:
        for start, rates in self.tiers:
            if prompt_tokens > start:
                return rates
        raise AssertionError("no tier")

    def times(self, factor: float) -> Tariff:
        """This tariff with every token's rate multiplied by `factor`. The fee for a search stays the same."""
        tiers = []
        for start, rates in self.tiers:
            scaled = {name: rate * factor for name in _TOKEN_RATES if (rate := getattr(rates, name))}
            tiers.append((start, replace(rates, **scaled)))
        return Tariff(tuple(tiers), self.estimated)


@lru_cache(maxsize=256)
def _listed(model_id: str, day: int, fast: bool, regional: bool = False) -> Tariff | None:
    providers = {provider.id: provider for provider in get_snapshot().providers}
    name = plain_id(model_id)
    model = None
    if "anthropic." in model_id:
        model = providers["aws"].find_model(model_id.rpartition("/")[2])
    elif "anthropic/" in model_id and model_id.endswith(("-fast", "-latest")):  # Only OpenRouter has such ids.
        model = providers["openrouter"].find_model(model_id)
    model = model or providers["anthropic"].find_model(name)
    if model is None:
        return None
    price = model.get_prices(datetime.fromtimestamp(day * DAY, UTC), {"speed": "fast"} if fast else None)
    columns = {name: getattr(price, f"{name}_mtok") for name in _TOKEN_RATES}
    starts = {-1} | {tier.start for column in columns.values() for tier in getattr(column, "tiers", ())}
    search = float(price.web_searches_kcount or 10) / 1000  # type: ignore[arg-type]

    def rates(start: int) -> Rates:
        per_token: dict[str, Any] = {name: _rate_from(column, start) for name, column in columns.items()}
        return Rates(**per_token, web_search=search)

    listed = Tariff(tuple((start, rates(start)) for start in sorted(starts, reverse=True)))
    return listed.times(_REGIONAL) if regional and not _BEFORE_4_5.fullmatch(name) else listed


def _rate_from(price: Any, start: int) -> float | None:
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)
    return None if price is None else float(price)


@lru_cache(maxsize=4)
def _most_expensive(day: int, fast: bool) -> Tariff:
    """The tariff for a model that is not listed, so that a cap still limits what it can cost."""
    models = get_snapshot().find_provider(None, "anthropic", None).models
    tariffs = filter(None, (_listed(model.id, day, fast) for model in models))
    highest = max((tariff.tiers[0][1] for tariff in tariffs), key=lambda rates: rates.output)
    return Tariff(((-1, highest),), estimated=True)


def tariff(model_id: str, *, at: float | None = None, fast: bool = False, regional: bool = False) -> Tariff:
    day = int((time.time() if at is None else at) // DAY)
    return _listed(model_id, day, fast, regional) or _most_expensive(day, fast)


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


class Bill(Struct, frozen=True, kw_only=True):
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
    regional: bool = False  # See `Transport.regional`.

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

    def _other_model(self, replied_by: str | None) -> tuple[str | None, bool]:
        """The model that replied, if its rates apply in place of this one's, and whether that choice is a guess."""
        if not replied_by or plain_id(replied_by) == plain_id(self.model):
            return None, False
        if self.own and not lookup(self.model).known:  # The user's rates cover any model behind that name.
            return None, False
        if is_claude(replied_by) and not tariff(replied_by).estimated:
            return replied_by, False
        # Another maker's model, or a gateway's alias, is priced as the model that was asked for.
        return None, not self.own

    def bill(self, reported: Json, replied_by: str | None = None) -> Bill:
        """The bill for a reply's `usage` and `model`.

        The API's totals leave out compaction and other models, so the iterations are used if there are any.
        """
        fast = reported.get("speed") == "fast"
        geo = geo_factor(reported)
        other_model, estimated = self._other_model(replied_by)
        total = Usage()
        context_tokens = 0
        cost = search_fees = 0.0
        cache_reads = output = input_if_uncached = 0.0  # These are in millionths of a dollar.
        for part in reported.get("iterations") or [reported]:
            model = other_model if part.get("model") in (None, replied_by) else part["model"]
            usage = read_usage(part)
            prices = self.tariff(model, fast=fast)
            rates = prices.rates(prompt := usage.prompt)
            total += usage
            cost += rates.cost(usage, geo)
            cache_reads += usage.cache_read * rates.read_rate
            output += usage.output * rates.output
            search_fees += usage.web_searches * rates.web_search
            input_if_uncached += prompt * rates.input
            estimated |= prices.estimated
            if part.get("type", "message") in _REPLY_ITERATIONS:
                context_tokens = prompt + usage.output
        used_cache = total.cache_read or total.cache_write
        saved = (input_if_uncached + output) * geo / 1e6 + search_fees - cost if used_cache else 0
        # The total may count searches that no iteration does.
        if reported.get("iterations") and (searches := max(0, read_usage(reported).web_searches - total.web_searches)):
            total += Usage(web_searches=searches)
            fee = searches * self.tariff().rates(0).web_search
            cost += fee
            search_fees += fee
        split = Split(
            cache_read=cache_reads * geo / 1e6, output=output * geo / 1e6, web_searches=search_fees, saved=saved
        )
        return Bill(usage=total, cost=cost, estimated=estimated, context_tokens=context_tokens, split=split)


def _refusals_are_free(message: Json) -> bool:
    """Whether the reply has refusals, at its end or before a fallback, and all of them are in free categories."""
    refusals = [block.get("trigger") for block in message.get("content") or () if block["type"] == "fallback"]
    if message.get("stop_reason") == "refusal":
        refusals.append(message.get("stop_details"))
    return bool(refusals) and all((each or {}).get("category") not in _BILLED_REFUSALS for each in refusals)


def _is_before_output(attempt: Json) -> bool:
    """A stream counts one token of output as soon as it opens, so one token means no output."""
    return attempt.get("type", "message") in _REPLY_ITERATIONS and (attempt.get("output_tokens") or 0) <= 1


def geo_factor(request_or_usage: Json) -> float:
    return _US_ONLY if request_or_usage.get("inference_geo") == "us" else 1
