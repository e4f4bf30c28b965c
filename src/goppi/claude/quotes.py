"""The highest possible cost of a request, which is reserved under the caps before the request is sent."""

from msgspec import Struct

from goppi.claude.prices import Pricer, geo_factor
from goppi.claude.request import Template
from goppi.core import sizes
from goppi.core.state import State


class Quote(Struct, frozen=True, kw_only=True):
    """A request of up to `tokens` costs at most `fixed + per_token * max_tokens`, and needs `max_tokens >= least`."""

    fixed: float
    per_token: float
    least: int
    tokens: int = 0

    def total(self, max_tokens: int) -> float:
        return self.fixed + self.per_token * max_tokens

    def fit(self, dollars: float) -> int:
        """The largest `max_tokens` that `dollars` pay for, or zero if that is too few."""
        if not self.per_token:
            return 0
        max_tokens = int((dollars - self.fixed) / self.per_token)
        return max_tokens if max_tokens >= self.least else 0


def quote_next_request(
    template: Template, state: State, note: str | None, pricer: Pricer, *, forbids_tools: bool, one_hour: bool
) -> Quote:
    """In the most expensive case, every input token is written to the cache."""
    fields = template.setup.fields
    prompt = state.conversation.bound(template.tokens, template.largest_deferred) + sizes.REQUEST_OVERHEAD
    prompt = min(prompt + (sizes.result_bound(note) if note else 0), template.model.window)
    tariff = pricer.tariff(fast=fields.get("speed") == "fast")
    server_uses = [] if forbids_tools and not state.server_calls else template.server_uses
    rates = tariff.rates(template.model.window if server_uses else prompt)
    fixed = prompt * max(rates.input, rates.write_rate(one_hour=one_hour or template.writes_for_an_hour)) / 1e6
    for tool, uses in server_uses:
        # An advisor reads the conversation at its own model's rates.
        theirs = pricer.tariff(tool["model"]).rates(prompt) if "model" in tool else rates
        fixed += uses * (prompt + sizes.SERVER_TOOL_USE) * max(rates.input, theirs.input) / 1e6
        fixed += uses * rates.web_search * tool["type"].startswith("web_search")
    geo = geo_factor(fields)
    return Quote(fixed=fixed * geo, per_token=rates.output * geo / 1e6, least=template.least_max_tokens, tokens=prompt)
