"""The entries of a journal. This file is the stored format.

An entry holds every word that goppi added to the conversation, and every judgement that it made. So a later
version folds an old journal into the same bytes that were sent.

A new field needs a default. Any other change needs a migration. The stored name of an entry is its `tag`, and the
stored name of a field is its own unless `field(name=...)` gives another.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from goppi.core.values import Content, Effect, Json

# This is not a `type` statement, because that would add a named schema to the service's OpenAPI document.
Status = Literal["running", "waiting", "done", "stopped", "failed"]
# A map or a workflow is a run that asks no model and only has children.
type Kind = Literal["agent", "map", "workflow"]
type Need = Literal["approval", "settlement"]
# With "ok" and "error" the tool ran. With "unknown" it began and may have taken effect. With the others it did not run.
type Outcome = Literal["ok", "error", "unknown", "invalid", "held", "denied", "skipped"]
# What a reply means for the run. A reply of the first four kinds enters the history, and the others are dropped.
type Verdict = Literal["calls", "answer", "cut_text", "paused", "cut", "empty", "off_schema", "halt"]
type PlatformName = Literal["claude", "bedrock", "vertex", "foundry"]
# Things that goppi adds to a request without being asked. A request also works without them.
type Extra = Literal["diagnostics", "strict", "format", "deferred_tools", "one_hour", "cache", "container"]


class Usage(Struct, frozen=True, omit_defaults=True):
    """Counts of tokens. `input` leaves out the cached ones, and `cache_write` includes `cache_write_1h`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            input=self.input + other.input,
            output=self.output + other.output,
            cache_read=self.cache_read + other.cache_read,
            cache_write=self.cache_write + other.cache_write,
            cache_write_1h=self.cache_write_1h + other.cache_write_1h,
            web_searches=self.web_searches + other.web_searches,
        )

    def __sub__(self, other: Usage) -> Usage:
        return self + Usage(**{name: -count for name, count in msgspec.structs.asdict(other).items()})

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write


class Split(Struct, frozen=True, kw_only=True, array_like=True):
    """Parts of a request's cost in dollars, at the prices of its day. The rest is input that was not cached."""

    cache_read: float = 0
    output: float = 0
    web_searches: float = 0
    saved: float = 0  # Compared with no caching. It is below zero when the request writes more than it reads.


class Setup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What every request of a run has in common. It is stored once, under its digest."""

    model: str
    max_tokens: int
    system: list[Json] = []
    tools: list[Json] = []
    fields: Json = {}  # The other fields of the request body.
    betas: list[str] = []
    marker: Json | None = None  # The cache marker to put on the history.
    markers: int = 0  # How many of the newest user messages get that marker.
    schemas: dict[str, str] = {}  # A digest of each local tool's own schema.
    typed: bool = False  # Whether the answer is structured output.
    compact_at: int | None = None


class Base(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The earlier run that a run continues or forks. The run builds on the first `length` entries of it."""

    run_id: str
    length: int
    fork: bool = False


class Refusal(Struct, frozen=True, kw_only=True):
    status: int
    message: str


class Edit(Struct, frozen=True, kw_only=True):
    """Puts `block` at `path`, which has the index of a message, of a block, and perhaps of a block inside a result.

    An index just past the end adds the block there.
    """

    path: tuple[int, ...]
    block: Json


class _Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    at: float  # Seconds since the epoch.


# The life of a run.


class Started(_Entry, frozen=True, kw_only=True, tag="started"):
    run_id: str
    agent: str
    model: str
    setup: str
    limits: Json
    prompt: list[Json]
    context: str | None = None
    base: Base | None = None
    drops_thinking: bool = False  # The base had another setup, and its thinking is valid only with that one.
    past_effects: list[str] = []  # Keys of the calls that the source of a fork has made.
    needs_deps: bool = False
    owner: str | None = None
    source: str | None = None  # FILE.py:NAME, if the CLI loaded the agent.
    kind: Kind = "agent"
    parent: str | None = None
    tree_effects: list[str] = []  # Keys of the calls that the runs above and beside a subagent have made.
    tree_unknown: dict[str, str | None] = {}  # Those with an unknown outcome, and their idempotency keys.
    drops_unsent: bool = False  # The base's prompt was denied before it was sent, so it must not go with this one.
    withheld: bool = False  # A hook denied the prompt, so the prompt and the context are not stored.


class Resumed(_Entry, frozen=True, kw_only=True, tag="resumed"):
    limits: Json = {}
    prompt: list[Json] = []  # Only if the prompt was withheld at the start and is now allowed.
    context: str | None = None


class Cancelled(_Entry, frozen=True, kw_only=True, tag="cancelled"):
    by: str
    child: str | None = None  # If set, this child was cancelled and not the run itself.


class Ended(_Entry, frozen=True, kw_only=True, tag="ended"):
    status: Status
    reason: str | None = None
    detail: str | None = None
    continued: bool = False  # Another run continues the conversation, so this one never will.


# Requests.


class Asked(_Entry, frozen=True, kw_only=True, tag="asked"):
    """A request for a turn or for a summary is about to be sent. Its highest possible cost is reserved."""

    max_tokens: int
    reserved: float
    note: str | None = None
    forbids_tools: bool = field(default=False, name="summary")
    one_hour: bool = False  # What it caches lasts for an hour, and not for five minutes.
    compacts: int = 0  # If above zero, the request asks for a summary of this many messages.
    by_server: bool = False  # The summary is made by the API's own compaction.
    first_party: bool = True  # If not, the request goes to a cloud or a gateway, and has no diagnostics.
    platform: PlatformName = "claude"
    has_effects: bool = False  # The API itself may call tools with effects, on an MCP server.
    is_last: bool = False  # No later request is expected to read this prompt from the cache.


class Replied(_Entry, frozen=True, kw_only=True, tag="replied"):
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
    malformed: dict[str, str] = {}  # Arguments that were not a JSON object, by call id.
    split: Split = Split()


class RequestFailed(_Entry, frozen=True, kw_only=True, tag="broke"):
    """A request gave no whole reply. It cost about `cost`, and the API may have billed more.

    The most that it can have billed beyond that is `unconfirmed`, which is named `held` in JSON.
    """

    error: str
    usage: Usage = Usage()
    cost: float = 0
    unconfirmed: float = field(default=0, name="held")
    seconds: float = 0
    request_id: str | None = None
    cause: Literal["too_long", "no_summary"] | None = None
    refusal: Refusal | None = None  # Set if the API refused the request and a repair may help.


class Compacted(_Entry, frozen=True, kw_only=True, tag="compacted"):
    """Later requests have `summary`, `note` and the task in place of the messages that were summarised."""

    summary: Json  # The API's compaction block, or a text block.
    note: str
    keeps_thinking: bool
    usage: Usage
    cost: float
    seconds: float
    request_id: str | None = None
    estimated: bool = False
    split: Split = Split()
    keeps_citations: bool = True  # A citation counts sources from the start, so it is wrong once the start is gone.


class Renewing(_Entry, frozen=True, kw_only=True, tag="renewing"):
    """A request that only keeps the cache alive is about to be sent."""

    reserved: float


class Renewed(_Entry, frozen=True, kw_only=True, tag="renewed"):
    usage: Usage = Usage()  # Zero if the API refused the request.
    cost: float = 0
    estimated: bool = False


class CacheMissed(_Entry, frozen=True, kw_only=True, tag="missed"):
    """The last turn paid again for tokens that had been cached."""

    cause: str


class SetupChanged(_Entry, frozen=True, kw_only=True, tag="rebased"):
    """Later requests have this setup, and go without the earlier thinking."""

    setup: str
    why: str
    model: str | None = None  # Only if the model changes too.


class Repaired(_Entry, frozen=True, kw_only=True, tag="repaired"):
    """A change that should get the next request past a refusal. It is unproven until the API accepts a request.

    It is added to the first `keeps` unproven repairs, and the other unproven ones are dropped.
    """

    why: str
    keeps: int = 0
    edits: list[Edit] = []
    thinking_from: int | None = None  # Thinking is dropped from this message on, because what came before it changed.
    without: list[Extra] = []


# Calls.


class Parked(_Entry, frozen=True, kw_only=True, tag="parked"):
    """A call waits for a person."""

    call: str
    needs: Need
    effect: Effect
    input: Json
    repeat: bool = False


class Decided(_Entry, frozen=True, kw_only=True, tag="decided"):
    """A person's decision on a parked call."""

    call: str
    approval_key: str = field(name="parking")  # See `State.approval_key`.
    verdict: Literal["approved", "denied", "settled"]
    by: str
    reason: str | None = None
    result: Content | None = None
    is_error: bool = False


class Intended(_Entry, frozen=True, kw_only=True, tag="intended"):
    """A call that is not a read is about to begin. This entry is on disk before it does."""

    call: str
    effect: Effect
    input: Json
    idempotency_key: str
    stubbed: bool = False
    holder: str = ""  # The token of the process that makes the call. It is set if the tool has `reconcile`.


class Returned(_Entry, frozen=True, kw_only=True, tag="returned"):
    """The function of a call with an unknown outcome has ended, so it cannot take effect any more."""

    call: str
    intended_at: float


class CallFinished(_Entry, frozen=True, kw_only=True, tag="answered"):
    """A call has its result, whether or not the tool ran."""

    call: str
    outcome: Outcome
    content: Content
    effect: Effect | None = None
    repeatable: bool = False  # The duplicate guard treats the call as a read.
    seconds: float = 0
    note: str | None = None
    input: Json | None = None  # Only if a hook changed it.
    stored: str | None = None  # The digest of the whole text, if `content` is only an excerpt.
    began: float = 0  # A read may end long before it is recorded, so `at` does not tell when it ran.
    after_pause: bool = False  # So much time has passed that earlier reads are worth making again.


# Children, and the steps of a workflow.


class Spawned(_Entry, frozen=True, kw_only=True, tag="spawned"):
    """A child is about to start or to go on. Until its tally is recorded, only its own journal has its cost."""

    child: str
    call: str | None = None
    input: Json | None = None


class Tallied(_Entry, frozen=True, kw_only=True, tag="tallied"):
    """All that a child and the runs below it have spent and done."""

    child: str
    status: Status
    cost: float
    unconfirmed: float = field(default=0, name="held")
    usage: Usage = Usage()
    estimated: bool = False
    effects: list[str] = []
    unknown: dict[str, str | None] = {}


class StepFinished(_Entry, frozen=True, kw_only=True, tag="stepped"):
    """A function that a workflow ran with `step` has returned."""

    key: str
    name: str
    value: Any
    seconds: float


# Each request has two entries: one before it is sent, and one for how it ended.
RequestStart = Asked | Renewing
RequestEnd = Replied | Compacted | Renewed | RequestFailed
type Entry = (
    Started | Resumed | Cancelled | Ended
    | RequestStart | RequestEnd | CacheMissed | SetupChanged | Repaired
    | Parked | Decided | Intended | Returned | CallFinished
    | Spawned | Tallied | StepFinished
)  # fmt: skip
decode_entry = msgspec.json.Decoder(Entry).decode
decode_setup = msgspec.json.Decoder(Setup).decode
