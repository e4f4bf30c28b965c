"""The tasks of `bill` and `teams`: what every runtime is given, and the calls that the model will make."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bench.interface import Tool

MODEL = "claude-sonnet-5-6"
OUTPUT_TOKENS = 300  # Billed for each reply.
FACT = "The vault code of account 7731 is KESTREL-4821."
_ROW = 'order 1042, status "open", total 18.50, note: deliver to the side door\n'
_VERBS = "approve archive assign audit cancel copy create delete export list merge refund reopen search update"
_NOUNS = (
    "account booking campaign contract coupon customer device employee invoice lead "
    "order payment product quote report shipment subscription supplier ticket warehouse"
)
Wait = Callable[[], Awaitable[None]]


def filler(tokens: int, line: str = _ROW) -> str:
    """The stand-in counts four characters as a token."""
    return (line * (4 * tokens // len(line) + 1))[: 4 * tokens - 1] + "."


@dataclass(frozen=True)
class Task:
    calls: tuple[str, ...]  # One a turn, and then comes the answer.
    system_tokens: int = 5_000
    prompt_tokens: int = 0
    result_tokens: int = 1_000
    runs: int = 1
    at_once: bool = False
    first_latency: float = 0  # Seconds before the first reply begins,
    latency: float = 0  # and each later one.
    tells_the_time: bool = False
    large_result: bool = False  # The first result is 600 KB, with `FACT` in its middle.
    many_tools: bool = False
    slow_tools: bool = False  # Each call takes twelve minutes of the stand-in's clock.

    def system(self) -> str:
        return filler(self.system_tokens, "You are a careful support agent. Use the tools to look things up.\n")

    def prompt(self, run: int) -> str:
        request = f"Ticket {run}: please look into account 7731."
        return f"{request}\n{filler(self.prompt_tokens)}" if self.prompt_tokens else request

    def context(self, run: int) -> str | None:
        return f"Now: 2027-01-04 09:{run:02}:17" if self.tells_the_time else None

    def result(self, key: str) -> str:
        if self.large_result and key.endswith("-1"):
            half = filler(75_000)
            return f"{half}\n{FACT}\n{half}"
        return f"{key} {filler(self.result_tokens - 3)}"

    def tools(self, made: list[str], wait: Wait | None = None) -> list[Tool]:
        """Each call leaves its key in `made`."""
        every = map("_".join, itertools.product(_VERBS.split(), _NOUNS.split()))
        return [self._tool(name, made, wait) for name in (every if self.many_tools else dict.fromkeys(self.calls))]

    def _tool(self, name: str, made: list[str], wait: Wait | None) -> Tool:
        async def function(key: str, query: str, limit: int = 10) -> str:
            if self.slow_tools and wait:
                await wait()
            made.append(key)
            return self.result(key)

        verb, noun = name.split("_")
        function.__name__ = function.__qualname__ = name
        function.__doc__ = (
            f"{verb.capitalize()} one {noun} in the company's records, and give its details. "
            f"Call it when the user asks to {verb} a given {noun}.\n\n"
            "Args:\n"
            "    key: The key of the record.\n"
            "    query: What to look for in it.\n"
            "    limit: The most rows to return.\n"
        )
        return function


_LOOK = ("search_order",)
TASKS = {
    "25 turns": Task(_LOOK * 24),
    "10 tickets": Task(_LOOK, runs=10, tells_the_time=True),
    "600 KB": Task(("export_account", *_LOOK * 8), large_result=True),
    "300 tools": Task(("search_customer", "refund_invoice", "update_ticket"), system_tokens=200, many_tools=True),
    "slow tools": Task(_LOOK * 3, system_tokens=200, prompt_tokens=60_000, slow_tools=True),
    "16 runs": Task(_LOOK * 2, system_tokens=20_000, result_tokens=50, runs=16, at_once=True, first_latency=2),
}
