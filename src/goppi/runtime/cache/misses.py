"""Noticing that a request paid again for what had been cached, and finding out why."""

import itertools
import logging
import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct

from goppi.core import model_texts
from goppi.core.entries import Asked, CacheMissed, Setup, decode_setup
from goppi.core.errors import NotFound
from goppi.core.state import State
from goppi.core.values import Json, encode, unmarked
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.threads import in_thread
from goppi.store.trees import started_of

log = logging.getLogger("goppi")
_AROUND = 40  # The characters to show on each side of a change.
_DIAGNOSES = {
    "model_changed": "the API says that the model changed",
    "system_changed": "the API says that the system prompt changed",
    "tools_changed": "the API says that the tools changed",
    "messages_changed": "the API says that earlier messages changed",
}
_MOST_REMEMBERED = 1_000
_DIGIT = re.compile(r"\d")


@dataclass(slots=True)
class _Seen:
    """What this process remembers about one agent with one store."""

    digests: set[str] = field(default_factory=set)  # The setups with which its runs have started.
    last: tuple[Setup, float] | None = None  # The newest setup, and when a run last started with it.
    warned: set[str] = field(default_factory=set)  # The kinds of cause that have been logged.


_seen: defaultdict[tuple[str, str], _Seen] = defaultdict(_Seen)


class Expectation(Struct, frozen=True, kw_only=True):
    """What was in the cache before a request."""

    tokens: int
    used_at: float
    lifetime: int


def expectation(state: State) -> Expectation:
    return Expectation(tokens=state.cache.tokens, used_at=state.cache.used_at, lifetime=state.cache.lifetime)


def is_suspect(run: ActiveRun, cached: Expectation, asked: Asked) -> bool:
    """Whether the last turn may have missed the cache. This is quick, and `explain` then looks more closely."""
    state = run.state
    template = run.template
    if len(state.turns) == 1 and template.setup.markers:
        seen = _seen_of(run)
        if not cached.tokens and template.digest not in seen.digests:
            return True
        seen.last = template.setup, asked.at
    usage = state.turns[-1].usage
    # The counts of a turn with server tools add up several passes over the prompt.
    least = min(cached.tokens, 1) if template.has_server_tools else cached.tokens * 0.9
    return usage.cache_read < least and usage.prompt > 0 and not asked.forbids_tools


async def explain(run: ActiveRun, cached: Expectation, asked: Asked, message: Json) -> None:
    """Record the cause of the miss. If the user can do something about it, also log it once."""
    idle = asked.at - cached.used_at
    usage = run.state.turns[-1].usage
    if not cached.tokens:
        cause = await _since_previous_run(run, asked)
    elif idle > cached.lifetime:
        run.journal.record(
            CacheMissed(at=time.time(), cause=f"the entry expired during a wait of {idle / 60:.0f} minutes")
        )
        return
    elif _was_edited(run.state, message):
        run.journal.record(
            CacheMissed(at=time.time(), cause="the API edited the conversation, as context_management asks")
        )
        return
    else:
        reason = (message.get("diagnostics") or {}).get("cache_miss_reason") or {}
        cause = _DIAGNOSES.get(str(reason.get("type")), "the prefix was unchanged, so the server dropped the entry")
    if not cause:
        return
    if cached.tokens or usage.cache_write:
        run.journal.record(CacheMissed(at=time.time(), cause=cause))
    kind = cause.partition(":")[0]
    warned = _seen_of(run).warned
    if run.transport.has_cache and kind not in warned:
        warned.add(kind)
        advice = ". Put changing text in context=" if cause.startswith("system") else ""
        log.warning("Cache miss in agent %r: %s%s", run.state.started.agent, cause, advice)


def _was_edited(state: State, message: Json) -> bool:
    blocks = (block for turn in state.turns[-2:] for block in turn.content)
    cleared = (message.get("context_management") or {}).get("applied_edits")
    return bool(cleared) or any(block["type"] == "compaction" for block in blocks)


def _seen_of(run: ActiveRun) -> _Seen:
    if len(_seen) > _MOST_REMEMBERED:
        _seen.clear()
    return _seen[run.journal.store.location, run.state.started.agent]


async def _since_previous_run(run: ActiveRun, asked: Asked) -> str | None:
    """How the setup differs from that of the agent's previous run, if that run's cache would still be alive."""
    seen = _seen_of(run)
    setup = run.template.setup
    usage = run.state.turns[-1].usage
    if len(seen.digests) > _MOST_REMEMBERED:
        seen.digests.clear()
    seen.digests.add(run.template.digest)
    previous = seen.last
    seen.last = setup, asked.at
    if usage.cache_read and not any("cache_control" in tool for tool in setup.tools):
        return None  # The system prompt was read from the cache.
    # The previous run may have gone on for long after its start, which only the store knows.
    if previous is None or asked.at - previous[1] > run.state.cache.lifetime:
        previous = await in_thread(_previous_in_store, run)
    if previous is None or asked.at - previous[1] > run.state.cache.lifetime:
        return None
    # A prompt that is too short to cache has lost nothing yet. So warn only about a changing number, such as a time.
    return difference(previous[0], setup, only_numbers=not usage.cache_write)


def _previous_in_store(run: ActiveRun) -> tuple[Setup, float] | None:
    store = run.journal.store
    started = run.state.started
    with suppress(NotFound):
        for other in itertools.islice(store.runs(agent=started.agent, children=True), 50):
            if other.id != started.run_id and other.turns and other.started_at <= started.at:
                if started.at - other.updated_at > run.state.cache.lifetime:
                    return None
                return decode_setup(store.blob(started_of(store, other.id).setup)), other.updated_at
    return None


def difference(old: Setup, new: Setup, *, only_numbers: bool) -> str | None:
    """Describes a small difference only. Two agents that have little but a name in common share no cache anyway."""
    old_tools = _loaded_tools(old)
    new_tools = _loaded_tools(new)
    old_system = _system_text(old)
    new_system = _system_text(new)
    if old.model != new.model:
        return None
    if changed := sorted(old_tools.keys() ^ new_tools.keys()):
        if only_numbers or old_system != new_system or 2 * len(changed) > len(old_tools):
            return None
        how = "added" if changed[0] in new_tools else "removed"
        return f"the tools differ from the previous run: {changed[0]} was {how}"
    for name, tool in new_tools.items():
        if place := _where(old_tools[name], tool, only_numbers):
            return f"tool {name} differs from the previous run at: `{place}`"
    place = _where(old_system, new_system, only_numbers)
    return place and f"system prompt differs from the previous run at: `{place}`"


def _loaded_tools(setup: Setup) -> dict[str, str]:
    loaded = (tool for tool in setup.tools if not tool.get("defer_loading"))
    return {str(tool.get("name")): encode(unmarked(tool)).decode() for tool in loaded}


def _system_text(setup: Setup) -> str:
    return "\n".join(block["text"] for block in setup.system if block["text"] != model_texts.LITERAL_ARGUMENTS)


def _where(old: str, new: str, only_numbers: bool) -> str | None:
    """The changed line, or as much of it as lies near the change."""
    if old == new:
        return None
    old_words, new_words = ({"0" if _DIGIT.search(word) else word for word in text.split()} for text in (old, new))
    alike = (
        old_words == new_words
        if only_numbers
        else 2 * len(old_words & new_words) >= max(len(old_words), len(new_words))
    )
    if not alike:
        return None
    at = next((at for at, (was, now) in enumerate(zip(old, new, strict=False)) if was != now), min(len(old), len(new)))
    before = new[max(0, at - _AROUND) : at].rpartition("\n")[2]
    after = new[at : at + _AROUND].partition("\n")[0]
    return "".join(c if c.isprintable() else " " for c in before + after).strip() or "a line break"
