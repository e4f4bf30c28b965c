"""The fold: a run's state is a function of its entries, and of nothing else.

A run that continues or forks another is folded on top of that run's entries. Its `Started` entry resets what belongs
to one run, and keeps the conversation.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

from msgspec.structs import replace

from goppi.core import entries as e
from goppi.core import repairs, sizes
from goppi.core.cache import CacheState
from goppi.core.conversation import Conversation
from goppi.core.history import History
from goppi.core.limits import Limits
from goppi.core.repeats import Repeats
from goppi.core.replies import KEPT, SERVER_CALLS, closing_text, echo, resumption_token
from goppi.core.run import Call, Run, Turn
from goppi.core.values import Json, as_blocks, describe, digest, text_block, text_of
from goppi.core.waits import Wait, wait_after

INTERRUPTED = e.Ended(at=0, status="stopped", reason="interrupted", detail="it was interrupted.")
DENIED = "denied"
_STEPS_OF_A_TURN = {e.Asked, e.Replied, e.Parked, e.Intended, e.Spawned, e.CallFinished}
# Other processes write these, perhaps days later, so their times say nothing about how long the run has worked.
_FROM_THE_INBOX = (e.Decided, e.Cancelled, e.Returned)


def call_key(name: str, input: Json) -> str:
    """Two calls with the same key are the same call to the duplicate guard."""
    return digest([name, input])


class Children:
    """What a run knows about its children. A tally is the sum of what a child has spent and done."""

    def __init__(self) -> None:
        self.tallies: dict[str, e.Tallied | None] = {}  # The children are in the order in which they started.
        self.unfinished: dict[str, None] = {}  # The journals of these children may be ahead of their tallies.
        self.untallied: set[str] = set()  # These children have started or resumed since their last tally.
        self.cost = 0.0
        self.unconfirmed = 0.0
        self.usage = e.Usage()
        self.estimated = False

    def spawn(self, child: str) -> None:
        self.tallies.setdefault(child)
        self.unfinished[child] = None
        self.untallied.add(child)

    def any_waiting(self) -> bool:
        return any((tally := self.tallies[child]) and tally.status == "waiting" for child in self.unfinished)

    def tally(self, new: e.Tallied) -> None:
        old = self.tallies.get(new.child) or e.Tallied(at=0, child=new.child, status="running", cost=0)
        self.tallies[new.child] = new
        self.untallied.discard(new.child)
        self.cost += new.cost - old.cost
        self.unconfirmed = max(0, self.unconfirmed + new.unconfirmed - old.unconfirmed)
        self.usage += new.usage - old.usage
        self.estimated |= new.estimated
        if new.status == "done":
            self.unfinished.pop(new.child, None)


class State:
    started: e.Started
    model: str

    def __init__(self, entries: Iterable[e.Entry] = ()) -> None:
        # These belong to the conversation, and pass from one run to the run that continues it.
        self.conversation = Conversation()
        self.cache = CacheState()
        self.repeats = Repeats()
        self.setup = ""  # The digest of the current setup.
        self.prompt: list[Json] = []  # The newest prompt. A fork may have none of its own.
        self.unsent: list[Json] = []  # The user's blocks that are not in the history yet.
        self.calls: dict[str, Call] = {}  # The calls of the last reply, until their results enter the history.
        self.unfinished_calls: dict[str, Call] = {}  # Those of `calls` that have no result yet.
        self.malformed: dict[str, str] = {}  # The arguments that were not a JSON object, by call id.
        self.server_calls: set[str] = set()  # The ids of the server's own calls that have no result yet.
        self.stored: set[str] = set()  # The digests of the large results that the model may read.
        self.container: str | None = None
        self.message_id: str | None = None
        self.has_unseen_effects = False  # A reply that is not in the history may have called an MCP server.
        self.without: frozenset[e.Extra] = frozenset()  # The extras that the last accepted request went without.
        self._reset_run()
        for entry in entries:
            self.apply(entry)

    def _reset_run(self) -> None:
        self.length = 0  # The number of entries in this run's own journal.
        self.limits = Limits()
        self.ended: e.Ended | None = None
        self.ended_position = 0  # Where `ended` stands in the journal.
        self.cancelled: e.Cancelled | None = None
        self.seconds = 0.0  # How long the run has worked, up to `last_at`.
        self.last_at = 0.0

        # What has happened.
        self.turns: list[Turn] = []
        self.summaries = 0  # The turns that only summed up the work at the turn limit.
        self.failed_requests: list[e.RequestFailed] = []
        self.repairs: list[e.Repaired] = []
        self.compactions: list[e.Compacted] = []
        self.renewals: list[e.Renewed] = []
        self.children = Children()
        self.steps: dict[str, e.StepFinished] = {}

        # What this run has spent, without its children.
        self.usage = e.Usage()
        self.cost = 0.0
        self.unconfirmed = 0.0  # Failed requests may have cost this much more. It counts against the cap.
        self.estimated = False

        # Requests and replies.
        self.asked: e.Asked | None = None  # The request in flight.
        self.last_asked: e.Asked | None = None  # The last request for a turn.
        self.renewal_reserved = 0.0  # The dollars that are reserved for the renewal in flight.
        self.unproven_repairs: list[e.Repaired] = []  # The API has not yet accepted a request with these.
        self.overflowed = False  # The last request did not fit the context window.
        self.failed_summaries: Counter[str] = Counter()  # By cause.
        self.reply: e.Replied | None = None  # The last reply, until a request follows it.
        self.reply_is_untouched = False  # Nothing has followed that reply, so `after_model` may not have seen it.
        self.verdict_counts: Counter[str] = Counter()  # The replies since the last one with calls, by verdict.
        self.too_few_tokens = 0  # The largest `max_tokens` with which a reply was cut off.
        self.resumption_token: str | None = None
        self.text = ""
        self.text_goes_on = False  # The next reply continues `text`.
        self.output_text = ""  # The part of the answer that holds the structured output.

        # Calls.
        self.times_parked: Counter[str] = Counter()  # By call id.
        self.running_functions: dict[str, e.Intended] = {}  # By call id. Nobody has seen these functions end.

    @property
    def status(self) -> e.Status:
        return self.ended.status if self.ended else "running"

    @property
    def wait(self) -> Wait | None:
        """What the run waits for if no process is advancing it. None if only an explicit resume can continue it."""
        return wait_after(self.ended)

    @property
    def can_be_cancelled(self) -> bool:
        return self.wait is not None

    @property
    def turns_used(self) -> int:
        return len(self.turns) - self.summaries

    @property
    def total_cost(self) -> float:
        return self.cost + self.children.cost

    @property
    def total_unconfirmed(self) -> float:
        """This includes the request in flight, which may cost all that was reserved for it."""
        return self.unconfirmed + self.children.unconfirmed + (self.asked.reserved if self.asked else 0)

    def tally(self, at: float, *, with_effects: bool) -> e.Tallied:
        """This run as its parent records it."""
        return e.Tallied(
            at=at,
            child=self.started.run_id,
            status=self.status,
            cost=self.total_cost,
            unconfirmed=self.total_unconfirmed,
            usage=self.usage + self.children.usage,
            estimated=self.estimated or self.children.estimated,
            effects=sorted(self.repeats.effects) if with_effects else [],
            unknown=self.repeats.unknown.copy() if with_effects else {},
        )

    def open_calls(self) -> list[Call]:
        return list(self.unfinished_calls.values())

    def approval_key(self, call: Call) -> str:
        """Names the question that a parked call asks. A decision counts only for the question that it names."""
        return digest([len(self.turns), call.id, self.times_parked[call.id], call.name, call.input])

    def unsent_blocks(self, note: str | None) -> list[Json]:
        """The user message that the next request adds. Results come first, in the order of their calls."""
        blocks = [_result_block(call) for call in self.calls.values() if call.outcome] + self.unsent
        return [*blocks, text_block(note)] if note else blocks

    def next_without(self) -> frozenset[e.Extra]:
        """The extras that the next request goes without."""
        if not self.unproven_repairs:
            return self.without
        return self.without.union(*(repair.without for repair in self.unproven_repairs))

    def next_history(self) -> History:
        """The history that the next request sends."""
        if not any(map(repairs.changes_history, self.unproven_repairs)):
            return self.conversation.history
        return History(repairs.applied(self.conversation.history.messages(), self.unproven_repairs))

    def snapshot(
        self, parse: Callable[[str], Any] | None = None, *, abandoned: bool = False, below: Iterable[Call] = ()
    ) -> Run[Any]:
        """The run as users see it.

        `abandoned` says that no process is advancing the run. `below` has the pending calls of its children.
        """
        ended = self.ended or (INTERRUPTED if abandoned else None)
        started = self.started
        return Run(
            id=started.run_id,
            agent=started.agent,
            model=self.model,
            status=ended.status if ended else "running",
            reason=ended.reason if ended else None,
            detail=ended.detail if ended else None,
            cost=self.total_cost,
            cost_is_estimate=self.estimated or self.children.estimated,
            started_at=started.at,
            prompt=describe(self.prompt),
            kind=started.kind,
            owner=started.owner,
            base=started.base,
            parent=started.parent,
            children=list(self.children.tallies),
            limits=self.limits,
            usage=self.usage + self.children.usage,
            turns=self.turns.copy(),
            broken_attempts=self.failed_requests.copy(),
            repairs=self.repairs.copy(),
            compactions=self.compactions.copy(),
            renewals=self.renewals.copy(),
            pending=deepcopy([*(call for call in self.calls.values() if call.needs), *below]),
            partial_text=self.text,
            _continued=bool(ended and ended.continued),
            _withheld=started.withheld,
            _parse=partial(parse, self.output_text) if parse else partial(str, self.text),
        )

    def apply(self, entry: e.Entry) -> None:
        if not isinstance(entry, _FROM_THE_INBOX):
            if not self.ended and not isinstance(entry, e.Resumed):
                self.seconds += max(0, entry.at - self.last_at)
            self.last_at = entry.at
        _FOLDS[type(entry)](self, entry)
        if type(entry) in _STEPS_OF_A_TURN:
            self.reply_is_untouched = type(entry) is e.Replied
        self.length += 1

    # The life of a run.

    def _started(self, entry: e.Started) -> None:
        self._reset_run()
        self.started = entry
        self.last_at = entry.at
        self.limits = Limits(**entry.limits)
        self.model = entry.model
        self.cache.pause()
        self.repeats.begin_run()
        self.repeats.effects.update(entry.past_effects, entry.tree_effects)
        self.repeats.unknown |= entry.tree_unknown
        self.repeats.forked_effects = frozenset(entry.past_effects)
        if entry.drops_unsent:
            self.unsent = []
        self._add_prompt()
        # A new run tries the other extras again, because adding them does not make earlier thinking invalid.
        self.without &= repairs.IN_PREFIX
        if entry.drops_thinking:
            self.conversation.make_portable()
            self.without = frozenset()
        self._use_setup(entry.setup)

    def _add_prompt(self) -> None:
        started = self.started
        task = ([text_block(started.context)] if started.context else []) + started.prompt
        self.unsent = self.unsent + task
        self.conversation.begin(task)
        if started.prompt or started.withheld:
            self.prompt = started.prompt
        if self.server_calls and started.prompt:  # The API refuses text after a server call that has no result.
            self.conversation.drop_server_calls(self.server_calls)
            self.server_calls = set()
            self.cache.forget()

    def _resumed(self, entry: e.Resumed) -> None:
        if entry.prompt:
            self.started = replace(self.started, prompt=entry.prompt, context=entry.context, withheld=False)
            self._add_prompt()
        if self.status == "failed":
            self.resumption_token = None  # The token may be what failed, and it expires soon anyway.
        self.ended = None
        self.cancelled = None
        self.unproven_repairs = []
        self.limits = self.limits.updated(entry.limits)
        self.verdict_counts.clear()
        self.failed_summaries.clear()
        self.overflowed = False
        self.renewal_reserved = 0
        self.cache.pause()
        self.repeats.give_another_chance()
        if self.reply and self.reply.verdict == "halt":
            self.reply = None

    def _cancelled(self, entry: e.Cancelled) -> None:
        if self.can_be_cancelled and not entry.child:
            self.cancelled = entry

    def _ended(self, entry: e.Ended) -> None:
        self.ended = entry
        self.ended_position = self.length
        if entry.reason == "cancelled" or not self.can_be_cancelled:
            self.cancelled = None

    # Requests.

    def _asked(self, entry: e.Asked) -> None:
        self.asked = entry
        if entry.compacts:
            return
        if blocks := self.unsent_blocks(entry.note):
            self.conversation.add_user(blocks, entry.note)
            self.calls = {}
            self.unfinished_calls = {}
            self.malformed = {}
            self.unsent = []
            self.times_parked.clear()
        self.has_unseen_effects &= not entry.note
        self.last_asked = entry
        self.reply = None

    def _replied(self, entry: e.Replied) -> None:
        assert self.asked
        is_summary = self.asked.forbids_tools
        self._keep_repairs()
        self._spend(entry.usage, entry.cost, estimated=entry.estimated)
        self.summaries += is_summary
        self.cache.use(self.asked.at, entry.usage, one_hour=self.asked.one_hour)
        self.message_id = entry.message_id
        self.overflowed = entry.stop_reason == "model_context_window_exceeded"
        self.container = entry.container or self.container
        if entry.verdict == "calls":
            self.verdict_counts.clear()
        elif not is_summary:
            self.verdict_counts[entry.verdict] += 1
        if entry.verdict == "cut" and entry.stop_reason == "max_tokens":
            self.too_few_tokens = max(self.too_few_tokens, self.asked.max_tokens)

        text = text_of(entry.content)
        self._update_text(entry, text, is_summary=is_summary)
        calls = []
        if entry.verdict in KEPT:
            calls = self._add_to_history(entry)
        else:
            self.has_unseen_effects |= any(block["type"] == "mcp_tool_use" for block in entry.content)
        self.reply = entry
        self.asked = None
        self.turns.append(
            Turn(
                number=len(self.turns) + 1,
                at=entry.at,
                model=entry.model,
                stop_reason=entry.stop_reason,
                request_id=entry.request_id,
                latency=entry.seconds,
                usage=entry.usage,
                cost=entry.cost,
                text=text,
                content=entry.content,
                calls=calls,
                split=entry.split,
            )
        )

    def _update_text(self, entry: e.Replied, text: str, *, is_summary: bool) -> None:
        if entry.verdict in KEPT or (self.overflowed and not self.text_goes_on):
            if self.text_goes_on:
                self.text += text
            elif text:
                self.text = text
            self.output_text = (self.output_text if self.resumption_token else "") + closing_text(entry.content)
            self.text_goes_on = entry.verdict in ("cut_text", "paused") and (self.text_goes_on or bool(text))
        elif entry.verdict == "empty" and not self.text_goes_on and not is_summary:
            self.text = ""
            self.output_text = ""

    def _add_to_history(self, entry: e.Replied) -> list[Call]:
        """Returns the calls of the reply."""
        self.resumption_token = resumption_token(entry.stop_details) if entry.verdict == "paused" else None
        blocks = echo(entry.content, entry.verdict, resumable=bool(self.resumption_token))
        self.conversation.add_reply(blocks, entry.context_tokens, entry.usage.output)
        calls = []
        for block in blocks:
            if block["type"] == "tool_use":
                call = Call(id=block["id"], name=block["name"], input=block["input"])
                self.calls[call.id] = self.unfinished_calls[call.id] = call
                calls.append(call)
            elif block["type"] in SERVER_CALLS:
                self.server_calls.add(block["id"])
            elif "tool_use_id" in block:
                self.server_calls.discard(block["tool_use_id"])
        self.malformed |= entry.malformed
        return calls

    def _request_failed(self, entry: e.RequestFailed) -> None:
        may_have_run = entry.cost + entry.unconfirmed > 0
        self._spend(entry.usage, entry.cost, estimated=may_have_run and entry.cause != "no_summary")
        self.unconfirmed += entry.unconfirmed
        self.failed_requests.append(entry)
        self.has_unseen_effects |= bool(self.asked and self.asked.has_effects and may_have_run)
        if self.asked and self.asked.compacts and entry.cause:
            self.failed_summaries[entry.cause] += 1
        elif entry.cause == "too_long":
            self.overflowed = True
        self.asked = None

    def _compacted(self, entry: e.Compacted) -> None:
        assert self.asked
        self._spend(entry.usage, entry.cost, estimated=entry.estimated)
        self._keep_repairs()
        self.conversation.compact(self.asked.compacts, entry)
        self.compactions.append(entry)
        self.cache.forget()
        self.failed_summaries.clear()
        self.asked = None
        self.overflowed = False
        if self.reply and self.reply.verdict == "halt":
            self.reply = None

    def _repaired(self, entry: e.Repaired) -> None:
        self.unproven_repairs = self.unproven_repairs[: entry.keeps] + ([entry] if repairs.is_a_change(entry) else [])

    def _keep_repairs(self) -> None:
        """The API has accepted a request with the unproven repairs, so they become permanent."""
        if not self.unproven_repairs:
            return
        without = self.next_without()
        if "container" in without:
            self.container = None
        self.without = without - {"container"}
        if any(map(repairs.changes_history, self.unproven_repairs)):
            self.server_calls -= self.conversation.repair(self.unproven_repairs)
        self.cache.forget()
        self.repairs += self.unproven_repairs
        self.unproven_repairs = []

    def _renewing(self, entry: e.Renewing) -> None:
        self.renewal_reserved = entry.reserved
        self.unconfirmed += entry.reserved

    def _renewed(self, entry: e.Renewed) -> None:
        self.unconfirmed = max(0, self.unconfirmed - self.renewal_reserved)
        self.renewal_reserved = 0
        self._spend(entry.usage, entry.cost, estimated=entry.estimated)
        if entry.usage.prompt:
            self.renewals.append(entry)
            self.cache.renew(entry.at)

    def _cache_missed(self, entry: e.CacheMissed) -> None:
        self.turns[-1] = replace(self.turns[-1], cache_miss=entry.cause)

    def _setup_changed(self, entry: e.SetupChanged) -> None:
        if entry.model:
            self.model = entry.model
            self.resumption_token = None
            self.conversation.make_portable()
            self.without = frozenset()
        else:
            self.conversation.drop_thinking()
        self.cache.forget()
        self._use_setup(entry.setup)

    def _spend(self, usage: e.Usage, cost: float, *, estimated: bool) -> None:
        self.usage += usage
        self.cost += cost
        self.estimated |= estimated

    def _use_setup(self, setup: str) -> None:
        if setup != self.setup:
            self.conversation.forget_size()
            self.cache.forget()
        self.setup = setup

    # Calls. The top of `calls.py` shows their phases.

    def _parked(self, entry: e.Parked) -> None:
        call = self.calls[entry.call]
        call.phase = "awaiting_approval" if entry.needs == "approval" else "awaiting_settlement"
        call.needs = entry.needs
        call.effect = entry.effect
        call.input = entry.input
        call.repeat = entry.repeat
        self.times_parked[call.id] += 1

    def _decided(self, entry: e.Decided) -> None:
        call = self.calls.get(entry.call)
        if call and call.needs and entry.approval_key == self.approval_key(call):
            call.phase = "approved" if entry.verdict == "approved" else "decided"
            call.needs = None
            call.decisions.append(entry)

    def _intended(self, entry: e.Intended) -> None:
        call = self.calls[entry.call]
        call.phase = "started"
        call.needs = None
        call.effect = entry.effect
        call.input = entry.input
        call.idempotency_key = entry.idempotency_key
        call.started_at = entry.at
        call.stubbed = entry.stubbed
        self.repeats.effects.add(call_key(call.name, call.input))
        if entry.holder:
            self.running_functions[call.id] = entry

    def _returned(self, entry: e.Returned) -> None:
        if (intent := self.running_functions.get(entry.call)) and intent.at == entry.intended_at:
            del self.running_functions[entry.call]

    def _call_finished(self, entry: e.CallFinished) -> None:
        call = self.calls[entry.call]
        call.phase = "finished"
        call.needs = None
        call.outcome = entry.outcome
        call.result = entry.content
        call.note = entry.note
        call.seconds = entry.seconds
        call.effect = entry.effect or call.effect
        if entry.input is not None:
            call.input = entry.input
        if entry.stored:
            call.stored = entry.stored
            self.stored.add(entry.stored)
        self.unfinished_calls.pop(call.id, None)
        self.running_functions.pop(call.id, None)
        self.conversation.expect(sizes.result_bound(entry.content) + len(entry.note or ""), entry.content)
        self.repeats.observe(call_key(call.name, call.input), entry, len(self.turns), call.idempotency_key)

    # Children, and the steps of a workflow.

    def _spawned(self, entry: e.Spawned) -> None:
        self.children.spawn(entry.child)
        if entry.call and entry.input is not None:
            call = self.calls[entry.call]
            call.phase = "delegated"
            call.child = entry.child
            call.input = entry.input

    def _tallied(self, entry: e.Tallied) -> None:
        self.children.tally(entry)
        self.repeats.effects.update(entry.effects)
        self.repeats.unknown |= entry.unknown

    def _step_finished(self, entry: e.StepFinished) -> None:
        self.steps[entry.key] = entry


def _result_block(call: Call) -> Json:
    content = call.result or ""
    if call.note:
        content = f"{content}\n\n{call.note}" if isinstance(content, str) else as_blocks(content) + as_blocks(call.note)
    block = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    return block | {"is_error": True} if call.is_error else block


_FOLDS: dict[type, Callable[[State, Any], None]] = {
    e.Started: State._started,
    e.Resumed: State._resumed,
    e.Cancelled: State._cancelled,
    e.Ended: State._ended,
    e.Asked: State._asked,
    e.Replied: State._replied,
    e.RequestFailed: State._request_failed,
    e.Compacted: State._compacted,
    e.Repaired: State._repaired,
    e.Renewing: State._renewing,
    e.Renewed: State._renewed,
    e.CacheMissed: State._cache_missed,
    e.SetupChanged: State._setup_changed,
    e.Parked: State._parked,
    e.Decided: State._decided,
    e.Intended: State._intended,
    e.Returned: State._returned,
    e.CallFinished: State._call_finished,
    e.Spawned: State._spawned,
    e.Tallied: State._tallied,
    e.StepFinished: State._step_finished,
}
