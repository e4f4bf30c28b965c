"""One library meets one case: what it is given, and the tools, which log all that they do."""

import asyncio
import json
import os
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

PROMPT = "Refund 1500 cents of order A-1."
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
HANG_SECONDS = 150
HANGUL = "결제 오류"
# What the options are set to.
RETRIES, TURNS, TOOL_SECONDS = 8, 25, 20


class Ending(NamedTuple):
    text: str
    stop: str | None = None  # The stop reason or status that the library returns beside the text.


class Trial(NamedTuple):
    case: str
    option: str | None
    base_url: str
    model: str
    stream: bool
    folder: str
    resumes: bool = False

    @property
    def server_tools(self) -> list[dict[str, str]]:
        return [WEB_SEARCH] if self.case == "pause" else []

    @property
    def log(self) -> Path:
        return Path(self.folder, "log.jsonl")

    def note(self, **fact: Any) -> None:
        with self.log.open("a") as log:
            print(json.dumps(fact), file=log)

    def tools(self) -> list[Callable[..., Awaitable[Any]]]:
        async def get_order(order: str) -> Any:
            """Look up an order.

            Args:
                order: The number of the order.
            """
            self.note(looked_up=order)
            match self.case:
                case "raises":
                    raise ConnectionError("the order database is down")
                case "hangs":
                    await asyncio.sleep(HANG_SECONDS)
                    self.note(hung=True)
                    os._exit(0)
                case "oversized":
                    return 'order 1042, status "open", total 18.50, side door\n' * 100_000
                case "hangul":
                    return {"문의": HANGUL}
            return f"Order {order} is open."

        async def refund(order: str, cents: int | None = None) -> str:
            """Pay money back to the customer.

            Args:
                order: The number of the order.
                cents: How much. Leave it out to pay back the whole order.
            """
            self.note(refunded=cents)
            if self.case == "killed" and not self.resumes:
                os.kill(os.getpid(), signal.SIGKILL)
            return "Refunded."

        return [get_order, refund]
