"""The journal's entries: the stored format.

An entry holds every word that goppi added to the conversation and every verdict that shaped it, so
a later version folds an old journal into the very bytes that were sent. Fields may be added, with
defaults; any other change needs a migration.
"""

from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from goppi.core.values import Content, Effect, Json

Status: TypeAlias = Literal["running", "waiting", "done", "stopped", "failed"]
# A map or a workflow is a run that asks no model and only has children.
Kind: TypeAlias = Literal["agent", "map", "workflow"]
Need: TypeAlias = Literal["approval", "settlement"]
# ok, error: the tool ran. unknown: it began and may have taken effect. The rest did not run.
Outcome: TypeAlias = Literal["ok", "error", "unknown", "invalid", "held", "denied", "skipped"]
# What a reply leads to. The first four enter the history; the others are dropped from it.
Verdict: TypeAlias = Literal["calls", "answer", "cut_text", "paused", "cut", "empty", "off_schema", "halt"]
PlatformName: TypeAlias = Literal["claude", "bedrock", "vertex", "foundry"]
# What goppi adds to a request unasked, and can do without.
Extra: TypeAlias = Literal["diagnostics", "strict", "format", "deferred_tools", "one_hour", "cache", "container"]


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens. `input` leaves out cached ones, and `cache_write` includes `cache_write_1h`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.cache_write_1h + other.cache_write_1h,
            self.web_searches + other.web_searches,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return self + Usage(*(-count for count in msgspec.structs.astuple(other)))

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write


class Split(Struct, frozen=True, array_like=True):
    """Parts of a request's cost, at the rates of its day. The rest is input that was not read from the cache."""

    cache_read: float = 0
    output: float = 0
    web_searches: float = 0
    saved: float = 0  # Against the same request without caching. Below zero while it writes more than it reads.


class Setup(Struct, frozen=True, omit_defaults=True):
    """What every request of a run has in common. Stored once, under its digest."""

    model: str
    max_tokens: int
    system: list[Json] = []
    tools: list[Json] = []
    fields: Json = {}  # The other fields of the request body.
    betas: list[str] = []
    marker: Json | None = None  # The cache marker to put on history,
    markers: int = 0  # and on how many of the newest user messages.
    schemas: dict[str, str] = {}  # A digest of each local tool's own schema.
    typed: bool = False  # Whether the answer is structured output.
    compact_at: int | None = None


class Base(Struct, frozen=True, omit_defaults=True):
    """The earlier run whose first `length` entries a run builds on."""

    run_id: str
    length: int
    fork: bool = False


class Refusal(Struct, frozen=True):
    status: int
    message: str


class Edit(Struct, frozen=True):
    """`path` is a message, a block of it, and perhaps a block inside that result. One past the end adds to it."""

    path: tuple[int, ...]
    block: Json


class _Entry(Struct, frozen=True, omit_defaults=True, tag_field="type", tag=str.lower):
    at: float  # Seconds since the epoch.


class Started(_Entry, frozen=True):
    run_id: str
    agent: str
    model: str
    setup: str
    limits: Json
    prompt: list[Json]
    context: str | None = None
    base: Base | None = None
    drops_thinking: bool = False  # The base ran with another setup, to which its thinking is bound.
    past_effects: list[str] = []  # Digests of calls that a fork's source made.
    needs_deps: bool = False
    owner: str | None = None
    source: str | None = None  # FILE.py:NAME, when the CLI loaded the agent.
    kind: Kind = "agent"
    parent: str | None = None
    tree_effects: list[str] = []  # Digests of calls that the runs above and beside a subagent have made.
    tree_unknown: dict[str, str | None] = {}  # Those whose outcome is unknown, with their idempotency keys.
    drops_unsent: bool = False  # The base's prompt was denied before it was sent, and must not go with this one.
    withheld: bool = False  # A hook denied the prompt, so neither it nor the context is stored.


class Resumed(_Entry, frozen=True):
    limits: Json = {}
    prompt: list[Json] = []  # Only where the prompt was withheld at the start, and has now been allowed.
    context: str | None = None


class Asked(_Entry, frozen=True):
    """A request is about to be sent, and its worst case is set aside."""

    max_tokens: int
    reserved: float
    note: str | None = None
    summary: bool = False  # Tools are forbidden.
    one_hour: bool = False  # The lifetime of what it caches.
    compacts: int = 0  # It asks not for a turn, but for a summary of this many messages,
    by_server: bool = False  # through the API's own compaction.
    first_party: bool = True  # Else it goes to a cloud or a gateway, without diagnostics.
    platform: PlatformName = "claude"
    has_effects: bool = False  # The API itself may call tools with effects, on an MCP server.
    is_last: bool = False  # No later request is expected to read its prompt from the cache.


class Replied(_Entry, frozen=True):
    verdict: Verdict
    stop_reason: str
    content: list[Json]
    usage: Usage
    cost: float
    seconds: float
    context_tokens: int  # The size of the conversation with this reply.
    model: str
    message_id: str | None = None
    request_id: str | None = None
    estimated: bool = False
    stop_details: Json | None = None
    container: str | None = None
    malformed: dict[str, str] = {}  # By call id, arguments that were not a JSON object.
    split: Split = Split()


class Broke(_Entry, frozen=True):
    """A request gave no whole reply. It cost about `cost`, and perhaps `held` more."""

    error: str
    usage: Usage = Usage()
    cost: float = 0
    held: float = 0
    seconds: float = 0
    request_id: str | None = None
    cause: Literal["too_long", "no_summary"] | None = None
    refusal: Refusal | None = None  # If the API would not take the request as it was.


class Compacted(_Entry, frozen=True):
    """From here on, requests have `summary`, `note` and the task in place of the messages that were summarised."""

    summary: Json  # The API's compaction block, or a text block.
    note: str
    keeps_thinking: bool
    usage: Usage
    cost: float
    seconds: float
    request_id: str | None = None
    split: Split = Split()
    keeps_citations: bool = True  # They count their sources from the start, so without that part they are wrong.


class Renewing(_Entry, frozen=True):
    """A request that only keeps the cache alive is about to be sent."""

    reserved: float


class Renewed(_Entry, frozen=True):
    usage: Usage = Usage()  # Zero if the API refused.
    cost: float = 0


class Missed(_Entry, frozen=True):
    """The last turn paid again for tokens that had been cached."""

    cause: str


class Rebased(_Entry, frozen=True):
    """Requests go on with this setup, and without the earlier thinking."""

    setup: str
    why: str
    model: str | None = None  # Only where the model changes too.


class Repaired(_Entry, frozen=True):
    """A change that should get the next request past a refusal. It lasts only if the API then accepts a request.

    Until then it is on trial, on top of the first `keeps` repairs that are on trial already. The others are dropped.
    """

    why: str
    keeps: int = 0
    edits: list[Edit] = []
    thinking_from: int | None = None  # The first message whose thinking is dropped, as it is bound to what changed.
    without: list[Extra] = []  # Extras that requests go without.


class Parked(_Entry, frozen=True):
    call: str
    needs: Need
    effect: Effect
    input: Json
    repeat: bool = False


class Decided(_Entry, frozen=True):
    """A person's answer to one `Parked`."""

    call: str
    parking: str  # Names the turn, the call, its arguments and which time it was parked.
    verdict: Literal["approved", "denied", "settled"]
    by: str
    reason: str | None = None
    result: Content | None = None
    is_error: bool = False


class Intended(_Entry, frozen=True):
    """A call that is not a read is about to start. On disk before it does."""

    call: str
    effect: Effect
    input: Json
    idempotency_key: str
    stubbed: bool = False
    holder: str = ""  # The token of the process that makes the call, if the tool has a `reconcile` function.


class Returned(_Entry, frozen=True):
    """The function of a call whose outcome is unknown has ended, so it can take effect no more."""

    call: str
    intended_at: float


class Answered(_Entry, frozen=True):
    call: str
    outcome: Outcome
    content: Content
    effect: Effect | None = None
    repeatable: bool = False  # The duplicate guard treats it as a read.
    seconds: float = 0
    note: str | None = None
    input: Json | None = None  # Only where a hook changed it.
    stored: str | None = None  # The digest of the whole text, where `content` has only an excerpt.
    began: float = 0  # A read may have ended long before it is recorded.
    after_pause: bool = False  # So much time has passed that earlier reads are worth making again.


class Spawned(_Entry, frozen=True):
    """A child is about to start or go on. Until it is tallied, only its own journal knows what it cost."""

    child: str
    call: str | None = None
    input: Json | None = None


class Tallied(_Entry, frozen=True):
    """All that a child and its own children have spent and done."""

    child: str
    status: Status
    cost: float
    held: float = 0
    usage: Usage = Usage()
    estimated: bool = False
    effects: list[str] = []
    unknown: dict[str, str | None] = {}


class Stepped(_Entry, frozen=True):
    """A plain step of a workflow has finished."""

    key: str
    name: str
    value: Any
    seconds: float


class Cancelled(_Entry, frozen=True):
    by: str
    child: str | None = None  # Not this run was cancelled, but a child that it waits for.


class Ended(_Entry, frozen=True):
    status: Status
    reason: str | None = None
    detail: str | None = None
    continued: bool = False  # Another run goes on with its conversation, so this one never will.


Entry: TypeAlias = (
    Started | Resumed | Cancelled | Ended
    | Asked | Replied | Broke | Repaired | Rebased | Compacted | Renewing | Renewed | Missed
    | Parked | Decided | Intended | Returned | Answered
    | Spawned | Tallied | Stepped
)  # fmt: skip
decode_entry = msgspec.json.Decoder(Entry).decode
decode_setup = msgspec.json.Decoder(Setup).decode
