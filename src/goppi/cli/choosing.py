"""Which agent a command runs: the one that is named, or else the one that an earlier run was started with."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from goppi.agent import Agent, config_of
from goppi.cli import views
from goppi.cli.default_agent import default_agent
from goppi.cli.environment import check_server, forget_headers
from goppi.cli.loading import load_agent
from goppi.cli.options import existing_store
from goppi.cli.origins import Hints, Origin, origin_of
from goppi.cli.terminal import as_json
from goppi.core.errors import SetupError
from goppi.core.limits import Limits
from goppi.core.values import well_formed
from goppi.store.base import Store, Stored
from goppi.store.trees import started_of

if TYPE_CHECKING:
    from goppi.demo import Demo


@dataclass(frozen=True)
class Chosen:
    agent: Agent[Any]
    earlier: str | None  # The whole id of the earlier run.
    hints: Hints
    demo: "Demo | None"


@contextmanager
def choose_agent(
    source: str | None,
    earlier: str | None,
    *,
    origin: Origin | None = None,
    resumes: bool = False,
    model: str | None = None,
    base_url: str | None = None,
    store: str | None,
    limits: Limits | None = None,
) -> Iterator[Chosen]:
    if base_url and "?" in base_url:
        raise SetupError("--base-url is stored with the run, and a query may hold a secret; use ANTHROPIC_BASE_URL.")
    agent, name = load_agent(source) if source else (None, None)
    must_name = None
    if earlier is not None:
        opened = existing_store(store or (agent.store if agent else None))
        earlier = opened.resolve(earlier)
        origin = origin_of(stored := opened.load(earlier))
        _check_earlier(opened, stored, store, resumes=resumes)
        if not origin and not agent:
            how = "is a subagent's" if _is_a_subagents(opened, stored) else "was started from Python"
            raise SetupError(f"Run {earlier} {how}; name its agent too, as FILE.py:NAME.")
        if resumes and origin and origin.model:
            origin = replace(origin, model=stored.state().model)  # It may have moved to another since it began.
        must_name = source if resumes and not origin else None
        if not agent and origin and origin.agent:
            agent, name = load_agent(origin.agent)
            store = store or (opened.location if agent.store else None)  # Where the run is, whatever the file says.
    origin = origin or Origin()
    origin = replace(origin, agent=name, demo=origin.demo and not agent)
    origin = replace(origin, model=model or origin.model, base_url=base_url or origin.base_url)

    if not (agent or origin.base_url or origin.is_scripted):
        check_server()
    with ExitStack() as stack:
        demo, changes = None, {"model": origin.model, "base_url": origin.base_url, "store": store}
        if origin.demo:
            from goppi.demo import Demo

            if not origin.live:
                forget_headers()
            demo = stack.enter_context(Demo(live=origin.live, base_url=origin.base_url, store=store))
            agent = demo.agent
        elif not agent:
            origin = replace(origin, folder=origin.folder or well_formed(os.getcwd()))
            agent = default_agent(Path(origin.folder or ""))
        given: dict[str, Any] = {option: value for option, value in changes.items() if value}
        if limits and limits.given:
            given["limits"] = agent.limits.updated(limits.given)
        agent = agent.replace(**given) if given else agent
        config_of(agent).source = as_json(origin)
        yield Chosen(agent, earlier, Hints(agent.store, must_name), demo)


def _check_earlier(store: Store, stored: Stored, location: str | None, *, resumes: bool) -> None:
    """Before the user is asked to name an agent that would not help."""
    started = stored.started
    if started.kind != "agent" and not resumes:
        raise SetupError(f"{started.run_id} is a {started.kind}, which has no conversation; give one of its runs.")
    if started.kind != "agent" or (resumes and _is_a_subagents(store, stored)):
        what = "subagent's run" if started.kind == "agent" else started.kind
        how = views.continuation(store, stored, location)
        raise SetupError(f"{started.run_id} is a {what}, which is not resumed by itself. {how}".rstrip())


def _is_a_subagents(store: Store, stored: Stored) -> bool:
    parent = stored.started.parent
    return parent is not None and started_of(store, parent).kind == "agent"
