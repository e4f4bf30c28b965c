"""A request's bytes and its worst case. All that depends only on the setup is worked out once."""

from dataclasses import dataclass

from goppi.claude.models import lookup
from goppi.claude.prices import Pricer, geo_factor
from goppi.core import sizes
from goppi.core.entries import Asked, Setup
from goppi.core.state import State
from goppi.core.values import Json, digest, encode

TASK_BUDGET_BETA = "task-budgets-2026-03-13"
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
_LEAST_ROOM = 256  # A reply with fewer tokens than this is not worth its input.


@dataclass(frozen=True, slots=True)
class Quote:
    """A request costs at most `fixed + per_token * max_tokens`, and needs `max_tokens >= least`."""

    fixed: float
    per_token: float
    least: int

    def total(self, max_tokens: int) -> float:
        return self.fixed + self.per_token * max_tokens

    def fit(self, dollars: float) -> int:
        """The largest `max_tokens` that `dollars` pay for, or zero if that is too few."""
        if not self.per_token:
            return 0
        max_tokens = int((dollars - self.fixed) / self.per_token)
        return max_tokens if max_tokens >= self.least else 0


class Template:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.encoded = encode(setup)
        self.digest = digest(setup)
        self.model = lookup(setup.model)
        stable = {"model": setup.model, "stream": True, "tools": setup.tools, "system": setup.system}
        self._opening = encode({name: value for name, value in stable.items() if value})[:-1] + b',"messages":['
        built_in = [tool for tool in setup.tools if tool.get("type", "custom") != "custom"]
        self._server_uses = [
            (tool, tool.get("max_uses") or sizes.SERVER_TOOL_USES)
            for tool in built_in
            if tool["type"].startswith(_SERVER_TOOLS)
        ]
        self.has_server_tools = bool(self._server_uses)
        self.tokens = len(self._opening) + len(encode(setup.fields)) + len(built_in) * sizes.BUILT_IN_TOOL
        self._one_hour = b'"ttl":"1h"' in self.encoded
        self._least = max(_LEAST_ROOM, (setup.fields.get("thinking") or {}).get("budget_tokens", 0) + 1)

    def body(self, state: State, asked: Asked) -> list[bytes]:
        """The request for a state whose last entry is `asked`."""
        setup = self.setup
        fields: Json = {"max_tokens": asked.max_tokens, **setup.fields}
        if budget := self._task_budget(state):
            fields["output_config"] = {"task_budget": budget, **fields.get("output_config", {})}
        if asked.summary:
            fields["tool_choice"] = {"type": "none"}
        if state.token:
            fields["resumption"] = {"type": "enabled", "token": state.token}
        if state.container:
            fields.setdefault("container", state.container)
        return [self._opening, *state.history.parts(setup.marker, setup.markers), b"]," + encode(fields)[1:]]

    def betas(self, state: State) -> str:
        needed = [TASK_BUDGET_BETA] if self._task_budget(state) else []
        return ",".join(dict.fromkeys(self.setup.betas + needed))

    def _task_budget(self, state: State) -> Json | None:
        tokens = state.limits.tokens
        return {"type": "tokens", "total": tokens} if tokens and self.model.task_budget else None

    def quote(self, state: State, note: str | None, pricer: Pricer, *, summary: bool) -> Quote:
        """The worst case of the next request: every input token is a cache write."""
        fields = self.setup.fields
        prompt = min(state.context_bound(note, self.tokens) + sizes.REQUEST_OVERHEAD, self.model.window)
        tariff = pricer.tariff(fast=fields.get("speed") == "fast")
        server_uses = [] if summary and not state.server_calls else self._server_uses
        rates = tariff.rates(self.model.window if server_uses else prompt)
        fixed = prompt * max(rates.input, rates.write_rate(one_hour=self._one_hour)) / 1e6
        for tool, uses in server_uses:
            # An advisor reads the conversation at its own model's rates.
            theirs = pricer.tariff(tool["model"]).rates(prompt) if "model" in tool else rates
            fixed += uses * (prompt + sizes.SERVER_TOOL_USE) * max(rates.input, theirs.input) / 1e6
            fixed += uses * rates.web_search * tool["type"].startswith("web_search")
        geo = geo_factor(fields)
        return Quote(fixed * geo, rates.output * geo / 1e6, self._least)
