"""The agents that `bench.cluster` serves: the speed benchmark's, with tools of each kind."""

import os

from bench.service_agent import agent
from bench.worker import Recorder
from goppi import tool

_recorder = Recorder()
_recorder.delays = [3600] if os.environ.get("BENCH_HANG") else []


def _with_tools(name: str, **options: object) -> object:
    tools = [tool(**options)(_recorder.tool(number)) for number in range(len(agent.tools))]
    return agent.replace(name=name, tools=tools, store=None)


reads = _with_tools("reads", effect="read")
writes = _with_tools("writes", effect="write")
asks = _with_tools("asks", effect="write", approval=True)
