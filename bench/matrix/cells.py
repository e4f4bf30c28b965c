"""What is measured: the features, the interfaces that each goes through, and why a peer may be ahead."""

import os
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

TIMES = 10
BLOCKING = ("run", "stream", "cli")
LISTENING = ("stream", "astream", "client", "http")  # These hand over text as it comes, so the peers stream too.


@dataclass(frozen=True)
class Work:
    """A conversation. Each of its messages takes `turns` requests, and all but the last of those call a tool."""

    grows: str = "turns"
    turns: int = 12
    messages: int = 1
    tools: int = 6
    blocking: bool = False  # The tools and hooks are not async.
    writes: bool = False
    items: int = 0  # Pydantic models in the arguments.
    korean: bool = False
    characters: int = 600  # Of a reply, and of a result.
    thinking: int = 0  # Characters.
    result: Literal["text", "log", "rows", "image", "child"] = "text"
    size: int = 0  # Of a log or an image in bytes, or in rows.
    hooks: bool = False
    defines: bool = False  # The agent is defined on the clock.
    replays: bool = False

    @property
    def requests(self) -> int:
        below = (self.turns - 1) * FEATURES["child"].turns if self.result == "child" else 0
        return self.messages * (self.turns + below)


FEATURES = {
    "async tools": Work(),
    "blocking tools": Work(blocking=True),
    "write tools": Work(writes=True),
    "pydantic arguments": Work("items", turns=6, items=15),
    "1 tool": Work(tools=1),
    "30 tools": Work("tools", tools=30),
    "defining 30 tools": Work("tools", turns=1, tools=30, defines=True),
    "Korean": Work("characters", turns=6, korean=True, blocking=True),
    "images": Work("size", turns=6, result="image", size=150_000),
    "thinking": Work("thinking", turns=4, thinking=3_000),
    "large text": Work("size", turns=4, result="log", size=300_000),
    "many rows": Work("size", turns=4, result="rows", size=1_500),
    "async hooks": Work(hooks=True),
    "blocking hooks": Work(hooks=True, blocking=True),
    "children": Work(turns=4, result="child"),
    "child": Work(turns=3),
    "conversation": Work("messages", turns=2, messages=10),
    "replay": Work(replays=True),
}
_INTERFACES = {
    "async tools": ("arun", "astream", "client", "http"),
    "blocking tools": ("run", "stream", "astream", "cli"),
    "write tools": ("arun", "astream"),
    "defining 30 tools": ("arun",),
    "Korean": ("run", "stream", "http"),
    "images": ("astream", "client"),
    "thinking": ("arun", "astream"),
    "conversation": ("astream", "http"),
    "replay": ("run",),
    "child": (),
}


class Cell(NamedTuple):
    feature: str
    interface: str

    def __str__(self) -> str:
        return f"{self.feature}, {self.interface}"


CELLS = [Cell(feature, interface) for feature in FEATURES for interface in _INTERFACES.get(feature, ("astream",))]
# For the cells in which a peer may be ahead.
_STREAMS = (
    "goppi always streams, to start reads early and to notice a stalled request, so it pays for each event; "
    "where nobody listens, the peer asks for one JSON document."
)
_RECORDS = "goppi journals every turn, and syncs each write's intent to disk first; the loop keeps no record."
_THREADS = "goppi keeps a journal, and gives a blocking tool a thread so that it can time out; the loop does neither."
_BY_SDK = "The SDK's client takes most of the time in both; goppi adds its journal, and the loop keeps no record."
_RESENDS = (
    "goppi writes each image to its journal and sends the whole history every turn; the peer keeps no record, and "
    "leaves the history in a message thread on the server."
)
REASONS = {
    Cell("async tools", "client"): _BY_SDK,
    Cell("blocking tools", "run"): _THREADS,
    Cell("write tools", "arun"): _RECORDS,
    Cell("Korean", "run"): _STREAMS,
    Cell("thinking", "arun"): _STREAMS,
    Cell("images", "astream"): _RESENDS,
    Cell("images", "client"): _RESENDS,
}


def sized(feature: str, times: int) -> Work:
    work = FEATURES[feature]
    return replace(work, **{work.grows: times * getattr(work, work.grows)})


def prompts(feature: str, times: int) -> list[str]:
    """Those of a new conversation. The first tells the model what to play."""
    first = f"{feature}|{times}|{os.urandom(6).hex()}| Please go through my orders."
    return [first, *(f"And what about order {number}?" for number in range(1, sized(feature, times).messages))]
