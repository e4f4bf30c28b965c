"""Finding the agent that FILE.py:NAME stands for."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from goppi.agent import Agent
from goppi.core.errors import SetupError

DEFAULT_AGENT = "default"


def load_agent(source: str) -> Agent[Any]:
    """From `FILE.py:NAME`, `package.module:NAME`, or a file that has only one agent."""
    if source == DEFAULT_AGENT:
        agent: Agent[Any] = Agent(name="goppi")
        agent._source = source
        return agent
    match = re.fullmatch(r"(.+):(\w+)", source)
    place, name = match.groups() if match else (source, None)
    if place.endswith(".py"):
        place = str(Path(place).expanduser().resolve())
    module = _import(place)
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    name = name or (next(iter(agents)) if len(agents) == 1 else "NAME")
    if name not in agents:
        raise SetupError(f"{place} has no Agent called {name}. Its agents: {', '.join(agents) or 'none'}.")
    agents[name]._source = f"{place}:{name}"
    return agents[name]


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        if not re.fullmatch(r"\w+(\.\w+)*", place):
            raise SetupError(f"{place!r:.80} is not FILE.py:NAME. Put a prompt of several words in quotes.")
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            raise SetupError(f"Cannot import {place}: {error}. An agent is given as FILE.py:NAME.") from None
    path = Path(place)
    if not path.is_file():
        raise SetupError(f"There is no file {path}.")
    sys.path.insert(0, str(path.parent))  # As `python FILE.py` does, so that it can import its neighbours.
    name = path.stem if path.stem not in sys.modules else f"goppi_agent_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
