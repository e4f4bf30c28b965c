"""Finding the agent that FILE.py:NAME stands for."""

import importlib
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from goppi.agent import Agent
from goppi.cli.environment import load_rest
from goppi.cli.terminal import stdout_to_stderr
from goppi.core.errors import SetupError
from goppi.runtime.config import only_defining


def load_agent(source: str) -> tuple[Agent[Any], str]:
    """From `FILE.py:NAME`, `package.module:NAME`, or a file with one agent. Also a name that works from any folder."""
    if match := re.fullmatch(r"(.+\.py)(?::(\w+))?", source):
        path = Path(match[1]).expanduser().resolve()
        if not path.is_file():
            raise SetupError(f"There is no file {path}.")
        place, name, load = str(path), match[2], _import_file
    elif match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", source):
        place, name, load = match[1], match[2], _import_module
    else:  # A bare word is never imported: it is most likely the start of a prompt.
        raise SetupError(f"{source!r:.80} is not FILE.py:NAME. Put a prompt of several words in quotes.")
    load_rest()
    outer = only_defining.set(True)
    try:
        with stdout_to_stderr():
            module = load(place)
    except (Exception, SystemExit) as error:
        raise SetupError(f"Cannot load {place}{_line(error, place)}: {type(error).__name__}: {error}") from None
    finally:
        only_defining.reset(outer)
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if not agents:
        raise SetupError(f"{place} has no Agent at its top level.")
    if not name and len(set(map(id, agents.values()))) > 1:
        raise SetupError(f"{place} has several agents ({', '.join(agents)}); name one, as FILE.py:NAME.")
    name = name or next(iter(agents))
    if name not in agents:
        raise SetupError(f"{place} has no Agent called {name}. Its agents: {', '.join(agents)}.")
    return agents[name], f"{place}:{name}"


def _line(error: BaseException, place: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
    return f", line {lines[-1]}" if lines else ""


def _import_module(place: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(place)


def _import_file(place: str) -> ModuleType:
    path = Path(place)
    sys.path.insert(0, str(path.parent))  # As `python FILE.py` does, so that it can import its neighbours.
    name = path.stem if path.stem not in sys.modules else f"goppi_agent_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
