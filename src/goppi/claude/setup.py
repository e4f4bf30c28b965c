"""Building the setup of an agent's runs from its options. The setup has only what the model accepts."""

import logging
import re
from collections.abc import Sequence
from typing import Literal

from goppi.claude.models import EFFORTS, Effort, Model, lookup
from goppi.core.entries import Setup
from goppi.core.errors import SetupError
from goppi.core.values import Json, decode, encode, well_formed

log = logging.getLogger("goppi")
type Cache = bool | Literal["1h"]
DEFAULT_MAX_TOKENS = 32_000
MAX_MARKERS = 4
_MIN_THINKING_BUDGET = 1024
_OWN_FIELDS = ("model", "max_tokens", "system", "tools", "messages", "stream", "betas")
_BETA = re.compile(r"[\w.,-]+", re.ASCII)
_LARGE_TOOLS_BYTES = 2_000  # A smaller list of tools cannot be cached by itself.
_SAMPLING = ("temperature", "top_p", "top_k")


def build_setup(
    *,
    model: str,
    max_tokens: int,
    system: list[Json],
    tools: list[Json],
    schemas: dict[str, str],
    output_format: Json | None,
    typed: bool,
    effort: Effort | None,
    thinking: bool | None,
    cache: Cache,
    request: Json,
    betas: Sequence[str],
    compact_at: int | None,
) -> Setup:
    accepts = lookup(model)
    if type(max_tokens) is not int or max_tokens < 1:
        raise SetupError(f"max_tokens={max_tokens!r}: give a whole number above zero")
    if cache not in (True, False, "1h"):
        raise SetupError(f"cache={cache!r}: give True, False or '1h'")
    if isinstance(betas, str) or not all(isinstance(beta, str) and _BETA.fullmatch(beta) for beta in betas):
        raise SetupError(f"betas={betas!r:.200}: give a list of names")
    if compact_at is not None and (type(compact_at) is not int or compact_at < 1_000):
        raise SetupError(f"compact_at={compact_at!r}: give a prompt size of at least 1,000 tokens")
    max_tokens = min(max_tokens, accepts.max_output) if accepts.known else max_tokens
    fields = _checked_fields(request, model, accepts)
    effort = _effort(effort, model, accepts)
    config = {"effort": effort, "format": output_format}
    if config := {key: value for key, value in config.items() if value} | fields.get("output_config", {}):
        fields["output_config"] = config
    if thinking is not None and (mode := _thinking(thinking, model, accepts, effort, max_tokens)):
        fields.setdefault("thinking", mode)

    system = well_formed(system)
    tools = well_formed(tools)
    marker = {"type": "ephemeral"} | ({"ttl": "1h"} if cache == "1h" else {})
    # The user's own markers stay. The API allows four in all, and no one-hour marker after a five-minute one.
    placed = [block["cache_control"] for block in tools + system if block.get("cache_control")]
    if cache and not placed and system:
        placed = _place_markers(system, tools, fields.get("cache_control") or marker)
    if placed and placed[-1].get("ttl") != "1h":
        marker = {"type": "ephemeral"}
    markers = min(2, MAX_MARKERS - len(placed)) if cache and "cache_control" not in fields else 0
    return Setup(
        model=model,
        max_tokens=max_tokens,
        system=system,
        tools=tools,
        fields=fields,
        betas=list(betas),
        marker=marker,
        markers=markers,
        schemas=schemas,
        typed=typed,
        compact_at=compact_at,
    )


def _place_markers(system: list[Json], tools: list[Json], marker: Json) -> list[Json]:
    """Mark the system prompt, and a large list of tools too, so that it stays cached if the system prompt changes."""
    loaded = [tool for tool in tools if not tool.get("defer_loading")]
    marked = [loaded[-1], system[-1]] if len(encode(loaded)) > _LARGE_TOOLS_BYTES else [system[-1]]
    for block in marked:
        block["cache_control"] = marker
    return [marker] * len(marked)


def _checked_fields(request: Json, model: str, accepts: Model) -> Json:
    try:
        fields: Json = decode(encode(well_formed(request)))
    except TypeError as error:
        raise SetupError(f"request= must hold only JSON values: {error}") from None
    for name in fields:
        if name in _OWN_FIELDS:
            raise SetupError(f"request[{name!r}] is goppi's to set; use the Agent's own options")
        if name in _SAMPLING and accepts.known:
            raise SetupError(f"request[{name!r}]: the API refuses this on {model}; remove it, or use effort=")
    if fields.get("tool_choice", {}).get("type") in ("any", "tool") and not accepts.forced_choice:
        raise SetupError(f"request['tool_choice']: {model} refuses a forced choice; ask for the tool in the prompt")
    return fields


def _effort(effort: Effort | None, model: str, accepts: Model) -> Effort | None:
    """The highest level that the model has, up to the one asked for."""
    if effort is None or effort in accepts.efforts:
        return effort
    if effort not in EFFORTS:
        raise SetupError(f"effort={effort!r}: give one of {', '.join(EFFORTS)}")
    lower = [level for level in EFFORTS[: EFFORTS.index(effort)] if level in accepts.efforts]
    log.warning("%s has no effort %r; %s", model, effort, f"using {lower[-1]!r}" if lower else "none is sent")
    return lower[-1] if lower else None


def _thinking(on: bool, model: str, accepts: Model, effort: Effort | None, max_tokens: int) -> Json | None:
    if type(on) is not bool:
        raise SetupError(f"thinking={on!r}: give True or False, or a raw value as request={{'thinking': ...}}")
    if not on:
        if accepts.thinking_off and (accepts.off_at_any_effort or effort not in ("xhigh", "max")):
            return {"type": accepts.thinking_off}
        log.warning("%s cannot turn thinking off here; lower its effort instead", model)
        return None
    if accepts.thinking == "adaptive":
        return {"type": "adaptive", "display": "summarized"}
    if max_tokens <= _MIN_THINKING_BUDGET:
        raise SetupError(f"thinking on {model} needs max_tokens above {_MIN_THINKING_BUDGET}")
    return {"type": "enabled", "budget_tokens": max(_MIN_THINKING_BUDGET, max_tokens // 2)}
