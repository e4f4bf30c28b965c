"""What each model accepts, and the limits of each platform that serves it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from goppi.core.entries import PlatformName

type Effort = Literal["low", "medium", "high", "xhigh", "max"]
DEFAULT_MODEL = "claude-sonnet-5-6"
CURRENT_MODELS = ("claude-opus-5-6", DEFAULT_MODEL, "claude-haiku-5-5")
EFFORTS: tuple[Effort, ...] = ("low", "medium", "high", "xhigh", "max")
_MB = 2**20


@dataclass(frozen=True)
class StrictLimits:
    """The most that all the strict schemas of one request may have together."""

    tools: int = 20
    optional: float = 24
    unions: float = 16


@dataclass(frozen=True)
class Model:
    """The defaults are for a model that is newer than our table. Such a model is sent whatever the user asks for."""

    known: bool = False
    window: int = 1_000_000
    max_output: int = 128_000
    efforts: tuple[Effort, ...] = EFFORTS
    thinking: Literal["adaptive", "budget"] = "adaptive"
    thinking_off: Literal["disabled", "between_tools"] | None = "disabled"  # None if it always thinks.
    off_at_any_effort: bool = True  # If false, thinking cannot be turned off at the efforts xhigh and max.
    forced_choice: bool = True
    binds_thinking: bool = False  # A thinking block is valid only after the history that it was written for.
    system_role: bool = True
    task_budget: bool = True
    compacts: bool = False  # The server can compact a conversation with this model.
    strict: StrictLimits = StrictLimits()
    min_cached: int = 512  # A prefix with fewer tokens is not cached, and the API does not say so.
    retires: str | None = None  # The day that is announced for the Claude API.


_KNOWN = Model(known=True, compacts=True)
_ALWAYS_THINKS = replace(_KNOWN, thinking_off=None)
_BINDS = replace(_ALWAYS_THINKS, forced_choice=False, binds_thinking=True)
_V5_6 = replace(_BINDS, strict=StrictLimits(tools=256, optional=float("inf"), unions=float("inf")))
_V4_6 = replace(_KNOWN, efforts=("low", "medium", "high", "max"), system_role=False, task_budget=False, min_cached=4096)
_V4_5 = replace(_V4_6, window=200_000, max_output=64_000, thinking="budget", compacts=False)

MODELS = {
    "claude-opus-5-6": _V5_6,
    "claude-sonnet-5-6": _V5_6,
    "claude-fable-5-2": _BINDS,
    "claude-mythos-5-2": _BINDS,
    "claude-fable-5-1": _BINDS,
    "claude-opus-5-5": _BINDS,
    "claude-sonnet-5-5": replace(_BINDS, thinking_off="between_tools", off_at_any_effort=False),
    "claude-haiku-5-5": replace(_KNOWN, off_at_any_effort=False, binds_thinking=True),
    "claude-fable-5": _ALWAYS_THINKS,
    "claude-opus-5": replace(_KNOWN, off_at_any_effort=False),
    "claude-sonnet-5": replace(_KNOWN, system_role=False, task_budget=False, min_cached=1024),
    "claude-opus-4-8": replace(_KNOWN, min_cached=1024),
    "claude-opus-4-7": replace(_KNOWN, system_role=False, min_cached=2048),
    "claude-opus-4-6": _V4_6,
    "claude-sonnet-4-6": replace(_V4_6, min_cached=1024),
    "claude-opus-4-5": replace(_V4_5, efforts=("low", "medium", "high"), retires="2027-01-22"),
    "claude-haiku-4-5": replace(_V4_5, efforts=()),
}
# These are retired on the Claude API, but a cloud or a gateway may still serve them.
_V4 = replace(_V4_5, efforts=(), strict=StrictLimits(tools=0, optional=0, unions=0), min_cached=1024)
_RETIRED_MODELS = {
    "claude-sonnet-4-5": replace(_V4, strict=StrictLimits()),
    "claude-opus-4-1": replace(_V4, max_output=32_000),
    "claude-opus-4": replace(_V4, max_output=32_000),
    "claude-sonnet-4": _V4,
    "claude-3-7-sonnet": _V4,
    "claude-3-5-sonnet": replace(_V4, max_output=8192),
    "claude-3-5-haiku": replace(_V4, max_output=8192, min_cached=2048),
    "claude-3-haiku": replace(_V4, max_output=4096, min_cached=2048),
}
_PLAIN_ID = re.compile(r"claude-[a-z0-9-]+?(?=(-0)?(-\d{8}|-latest|-fast|-v\d)?($|[@:\[]|-v\d))")
_DOT_IN_VERSION = re.compile(r"(?<=\d)\.(?=\d)")
_VERSION_FIRST = re.compile(r"claude-([4-9](?:-\d)?)-([a-z]+)")  # Ids had this order up to Claude 3.


@lru_cache(maxsize=256)
def plain_id(model_id: str) -> str:
    """The id as the Claude API spells it, without a date, and without what a cloud or a gateway adds."""
    spelled = _VERSION_FIRST.sub(r"claude-\2-\1", _DOT_IN_VERSION.sub("-", model_id.lower()))
    match = _PLAIN_ID.search(spelled)
    return match[0] if match else model_id


@lru_cache(maxsize=256)
def lookup(model_id: str) -> Model:
    name = plain_id(model_id)
    model = MODELS.get(name) or _RETIRED_MODELS.get(name, Model())
    # Only the Claude API has the wider strict limits, and a gateway may pass a request on to a cloud.
    elsewhere = any(sign in model_id for sign in ("anthropic.", "@", "/"))
    return replace(model, strict=StrictLimits()) if elsewhere and model.strict.tools else model


def is_claude(model_id: str) -> bool:
    """False for another maker's model behind a server that speaks the Messages API."""
    return "claude" in model_id.lower()


def is_retired(model_id: str) -> bool:
    """Whether the Claude API has retired it. The clouds set their own dates, so this never blocks a request."""
    name = plain_id(model_id)
    return name in _RETIRED_MODELS or name.startswith("claude-3-")


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A place that serves Claude: the Claude API itself, or a cloud."""

    name: PlatformName
    request_bytes: int
    image_bytes: int  # The limit for one image, as base64.
    takes_links: bool  # Whether an image or a document may be a URL or an uploaded file.


CLAUDE = Platform(name="claude", request_bytes=128 * _MB, image_bytes=10 * _MB, takes_links=True)
BEDROCK = Platform(name="bedrock", request_bytes=20 * _MB, image_bytes=5 * _MB, takes_links=False)
VERTEX = Platform(name="vertex", request_bytes=30 * _MB, image_bytes=5 * _MB, takes_links=False)
FOUNDRY = Platform(name="foundry", request_bytes=128 * _MB, image_bytes=10 * _MB, takes_links=True)
PLATFORMS = {platform.name: platform for platform in (CLAUDE, BEDROCK, VERTEX, FOUNDRY)}
