"""The agent that `service.py` serves: the very one that the library is measured with."""

import os

from bench.adapters.goppi import make_agent
from bench.interface import TOOL_COUNT, Config
from bench.worker import Recorder


class Forgetful(Recorder):
    """A list of every call would be a leak of the benchmark's own making."""

    calls = property(lambda self: [], lambda self, value: None)  # type: ignore[assignment]


_tools = [Forgetful().tool(number) for number in range(TOOL_COUNT)]
agent = make_agent(Config(os.environ["BENCH_URL"], _tools, True, print, frozenset(), os.getcwd()))
