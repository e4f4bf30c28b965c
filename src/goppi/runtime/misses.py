"""Noticing that a request paid again for what had been cached, and finding out why."""

import itertools
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from goppi.core.caching import FIVE_MINUTES
from goppi.core.entries import Asked, Missed, Setup, decode_setup
from goppi.core.errors import NotFound
from goppi.core.state import State
from goppi.core.values import Json, encode, text_of
from goppi.runtime.scope import Scope
from goppi.runtime.threads import in_thread

log = logging.getLogger("goppi")
_AROUND = 40
_DIAGNOSES = {
    "model_changed": "the API says that the model changed",
    "system_changed": "the API says that the system prompt changed",
    "tools_changed": "the API says that the tools changed",
    "messages_changed": "the API says that earlier messages changed",
}
# By store and agent, for this process.
_last_setups: dict[tuple[str, str], str] = {}
_warned: set[tuple[str, str, str]] = set()


@dataclass(frozen=True, slots=True)
class Expectation:
    tokens: int
    used_at: float
    lifetime: int


def expectation(state: State) -> Expectation:
    return Expectation(state.cache.tokens, state.cache.used_at, state.cache.lifetime)


def is_suspect(scope: Scope, cached: Expectation, asked: Asked) -> bool:
    usage = scope.state.turns[-1].usage
    if len(scope.state.turns) == 1:
        key = scope.journal.store.location, scope.state.started.agent
        known, _last_setups[key] = _last_setups.get(key), scope.template.digest
        if not cached.tokens:
            return usage.cache_write > 0 and known != scope.template.digest
    return usage.cache_read < cached.tokens * 0.9 and not asked.summary


async def explain(scope: Scope, cached: Expectation, asked: Asked, message: Json) -> None:
    idle = asked.at - cached.used_at
    if not cached.tokens:
        cause = await in_thread(_since_previous_run, scope)
    elif idle > cached.lifetime:
        scope.journal.record(Missed(time.time(), f"the entry expired during a wait of {idle / 60:.0f} minutes"))
        return
    else:
        reason = (message.get("diagnostics") or {}).get("cache_miss_reason") or {}
        cause = _DIAGNOSES.get(str(reason.get("type")), "the prefix was unchanged, so the server dropped the entry")
    if cause:
        scope.journal.record(Missed(time.time(), cause))
        agent = scope.state.started.agent
        if (key := (scope.journal.store.location, agent, cause.partition(":")[0])) not in _warned:
            _warned.add(key)
            advice = ". Put changing text in context=" if cause.startswith("system") else ""
            log.warning("Cache miss in agent %r: %s%s", agent, cause, advice)


def _since_previous_run(scope: Scope) -> str | None:
    store, started = scope.journal.store, scope.state.started
    with suppress(NotFound):
        for run in itertools.islice(store.runs(agent=started.agent, children=True), 50):
            if run.id != started.run_id and run.turns and run.started_at <= started.at:
                if started.at - run.updated_at > FIVE_MINUTES:
                    return None
                earlier = store.load(run.id).started
                return difference(decode_setup(store.blob(earlier.setup)), scope.template.setup)
    return None


def difference(old: Setup, new: Setup) -> str | None:
    """Only a small one. Agents that share a name and little else were never going to share a cache entry."""
    old_tools, new_tools = ({tool.get("name"): tool for tool in setup.tools} for setup in (old, new))
    if old.model != new.model or old_tools.keys() != new_tools.keys():
        return None
    for name, tool in new_tools.items():
        if not tool.get("defer_loading") and (place := _where(encode(old_tools[name]).decode(), encode(tool).decode())):
            return f"tool {name} differs from the previous run at: `{place}`"
    place = _where(*("\n".join(text_of([block]) for block in setup.system) for setup in (old, new)))
    return place and f"system prompt differs from the previous run at: `{place}`"


def _where(old: str, new: str) -> str | None:
    """The changed line, or as much of it as lies near the change."""
    old_words, new_words = set(old.split()), set(new.split())
    if old == new or 2 * len(old_words & new_words) < min(len(old_words), len(new_words)):
        return None
    at = next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), min(len(old), len(new))
    )
    before, after = new[max(0, at - _AROUND) : at].rpartition("\n")[2], new[at : at + _AROUND].partition("\n")[0]
    return "".join(c if c.isprintable() else " " for c in before + after).strip() or "a line break"
