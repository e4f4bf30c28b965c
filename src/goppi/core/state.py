"""The fold: a run's state is a function of its entries, and of nothing else.

A run that continues or forks another is folded on top of that run's entries. Its `Started` resets
what belongs to one run, and keeps the conversation.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, get_args

from msgspec.structs import replace

from goppi.core import entries as e
from goppi.core import repairs, sizes
from goppi.core.caching import CacheState
from goppi.core.children import Children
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


def call_key(name: str, input: Json) -> str:
    return digest([name, input])


class State:
    started: e.Started
    model: str

    def __init__(self, entries: Iterable[e.Entry] = ()) -> None:
        self.conversation = Conversation()
        self.cache = CacheState()
        self.repeats = Repeats()
        self.calls: dict[str, Call] = {}  # Of the last reply, until their results enter the history.
        self.malformed: dict[str, str] = {}
        self.unsent: list[Json] = []  # The user's blocks, until they do.
        self.server_calls: set[str] = set()  # Those that have no result yet.
        self.container: str | None = None
        self.setup = ""
        self.prompt: list[Json] = []  # The newest; a fork may have none of its own.
        self.stored: set[str] = set()  # Digests of the large results that the model may read.
        self.message_id: str | None = None
        self.has_unseen_effects = False  # A reply that is not in the history may have called an MCP server.
        self.without: frozenset[e.Extra] = frozenset()  # As of the last request that the API accepted.
        self._reset_run()
        for entry in entries:
            self.apply(entry)

    def _reset_run(self) -> None:
        self.length = 0  # Of this run's own journal.
        self.limits = Limits()
        self.ended: e.Ended | None = None
        self.ended_position = 0  # Of that entry in the journal.
        self.cancelled: e.Cancelled | None = None
        self.turns: list[Turn] = []
        self.summaries = 0
        self.broken: list[e.RequestFailed] = []
        self.repairs: list[e.Repaired] = []
        self.unproven_repairs: list[e.Repaired] = []  # Repairs with which no request has been accepted yet.
        self.compactions: list[e.Compacted] = []
        self.renewals: list[e.Renewed] = []
        self.children = Children()
        self.steps: dict[str, e.StepFinished] = {}
        self.usage = e.Usage()  # These three leave children out.
        self.cost = 0.0
        self.unconfirmed = 0.0  # May have been spent by broken attempts; counts against the cap.
        self.estimated = False
        self.asked: e.Asked | None = None  # The request in flight.
        self.last_asked: e.Asked | None = None
        self.renewing = 0.0  # Held for the renewal in flight.
        self.overflowed = False  # The last request did not fit the window.
        self.failed_summaries: Counter[str] = Counter()
        self.reply: e.Replied | None = None  # The reply that has not been followed by a request.
        self.setbacks: Counter[str] = Counter()  # Verdicts since the last reply with calls.
        self.room = 0  # The `max_tokens` that a cut reply showed to be too few.
        self.resumption_token: str | None = None
        self.text = ""
        self.text_goes_on = False
        self.output_text = ""
        self.parkings: Counter[str] = Counter()
        self.at_work: dict[str, e.Intended] = {}  # By call id, the functions that nobody has seen end.
        self.reply_is_untouched = False  # Nothing has been done about the last reply, so no hook may have passed it.
        self.forked_effects: frozenset[str] = frozenset()
        self.seconds = 0.0  # Spent running, up to `last_at`.
        self.last_at = 0.0

    @property
    def status(self) -> e.Status:
        return self.ended.status if self.ended else "running"

    @property
    def wait(self) -> Wait | None:
        """What the run waits for if no process is advancing it. None if only an explicit resume can continue it."""
        return wait_after(self.ended)

    @property
    def can_be_cancelled(self) -> bool:
        return not self.ended or self.ended.status == "waiting" or self.ended.reason == INTERRUPTED.reason

    @property
    def turns_used(self) -> int:
        return len(self.turns) - self.summaries

    @property
    def total_cost(self) -> float:
        return self.cost + self.children.cost

    @property
    def total_unconfirmed(self) -> float:
        """With the request in flight, which may cost all that was set aside for it."""
        return self.unconfirmed + self.children.unconfirmed + (self.asked.reserved if self.asked else 0)

    def tally(self, at: float, *, with_effects: bool) -> e.Tallied:
        """This run, as its parent records it."""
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
        return [call for call in self.calls.values() if call.outcome is None]

    def approval_key(self, call: Call) -> str:
        """The name of the question that `call` is parked with. A decision answers just that one."""
        return digest([len(self.turns), call.id, self.parkings[call.id], call.name, call.input])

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
        """The history as the next request has it."""
        if not any(map(repairs.changes_history, self.unproven_repairs)):
            return self.conversation.history
        return History(repairs.applied(self.conversation.history.messages(), self.unproven_repairs))

    def apply(self, entry: e.Entry) -> None:
        if not isinstance(entry, e.Decided | e.Cancelled | e.Returned):  # Those are timed by another clock.
            if not self.ended and not isinstance(entry, e.Resumed):
                self.seconds += max(0, entry.at - self.last_at)
            self.last_at = entry.at
        _FOLDS[type(entry)](self, entry)
        if type(entry) in _STEPS_OF_A_TURN:
            self.reply_is_untouched = type(entry) is e.Replied
        self.length += 1

    def _started(self, entry: e.Started) -> None:
        self._reset_run()
        self.started, self.last_at, self.limits = entry, entry.at, Limits(**entry.limits)
        self.model = entry.model
        self.cache.pause()
        self.repeats.begin_run()
        self.repeats.effects.update(entry.past_effects, entry.tree_effects)
        self.repeats.unknown |= entry.tree_unknown
        self.forked_effects = frozenset(entry.past_effects)
        if entry.drops_unsent:
            self.unsent = []
        self._take_prompt()
        self.without &= repairs.IN_PREFIX  # The others are worth trying again, since that breaks no thinking.
        if entry.drops_thinking:
            self.conversation.unbind()
            self.without = frozenset()
        self._use_setup(entry.setup)

    def _take_prompt(self) -> None:
        started = self.started
        task = ([text_block(started.context)] if started.context else []) + started.prompt
        self.unsent = self.unsent + task
        self.conversation.begin(task)
        if started.prompt or started.withheld:
            self.prompt = started.prompt
        if self.server_calls and started.prompt:  # No text may follow an unresolved server call.
            abandoned, self.server_calls = self.server_calls, set()
            self.conversation.drop_server_calls(abandoned)
            self.cache.forget()

    def _resumed(self, entry: e.Resumed) -> None:
        if entry.prompt:
            self.started = replace(self.started, prompt=entry.prompt, context=entry.context, withheld=False)
            self._take_prompt()
        if self.status == "failed":
            self.resumption_token = None  # It may be what failed, and it does not keep for long.
        self.ended = self.cancelled = None
        self.unproven_repairs = []
        self.limits = self.limits.updated(entry.limits)
        self.setbacks.clear()
        self.failed_summaries.clear()
        self.overflowed, self.renewing = False, 0
        self.cache.pause()
        self.repeats.give_another_chance()
        if self.reply and self.reply.verdict == "halt":
            self.reply = None

    def _asked(self, entry: e.Asked) -> None:
        self.asked = entry
        if entry.compacts:
            return
        if blocks := self.unsent_blocks(entry.note):
            self.conversation.add_user(blocks, entry.note)
            self.calls, self.malformed, self.unsent = {}, {}, []
            self.parkings.clear()
        self.has_unseen_effects &= not entry.note
        self.last_asked, self.reply = entry, None

    def _replied(self, entry: e.Replied) -> None:
        assert self.asked
        summary = self.asked.forbids_tools
        self._keep_repairs()
        self._spend(entry.usage, entry.cost)
        self.estimated |= entry.estimated
        self.summaries += summary
        self.cache.use(self.asked.at, entry.usage, one_hour=self.asked.one_hour)
        self.message_id = entry.message_id
        self.overflowed = entry.stop_reason == "model_context_window_exceeded"
        self.container = entry.container or self.container
        text = text_of(entry.content)
        token = resumption_token(entry.stop_details) if entry.verdict == "paused" else None
        calls = self._keep(entry, resumable=bool(token)) if entry.verdict in KEPT else []
        if entry.verdict not in KEPT:
            self.has_unseen_effects |= any(block["type"] == "mcp_tool_use" for block in entry.content)
        if entry.verdict == "calls":
            self.setbacks.clear()
        elif not summary:
            self.setbacks[entry.verdict] += 1
        if entry.verdict == "cut" and entry.stop_reason == "max_tokens":
            self.room = max(self.room, self.asked.max_tokens)
        if entry.verdict in KEPT or (self.overflowed and not self.text_goes_on):
            self.text = self.text + text if self.text_goes_on else text or self.text
            self.output_text = (self.output_text if self.resumption_token else "") + closing_text(entry.content)
            self.text_goes_on = entry.verdict in ("cut_text", "paused") and (self.text_goes_on or bool(text))
        elif entry.verdict == "empty" and not self.text_goes_on and not summary:
            self.text = self.output_text = ""
        if entry.verdict in KEPT:
            self.resumption_token = token
        self.reply, self.asked = entry, None
        self.turns.append(
            Turn(
                len(self.turns) + 1,
                entry.at,
                entry.model,
                entry.stop_reason,
                entry.request_id,
                entry.seconds,
                entry.usage,
                entry.cost,
                text,
                entry.content,
                calls,
                entry.split,
            )
        )

    def _keep(self, entry: e.Replied, *, resumable: bool) -> list[Call]:
        """Put a reply into the history, and return its calls."""
        blocks = echo(entry.content, entry.verdict, resumable=resumable)
        self.conversation.add_reply(blocks, entry.context_tokens, entry.usage.output)
        calls = []
        for block in blocks:
            if block["type"] == "tool_use":
                calls.append(Call(block["id"], block["name"], block["input"]))
            elif block["type"] in SERVER_CALLS:
                self.server_calls.add(block["id"])
            elif "tool_use_id" in block:
                self.server_calls.discard(block["tool_use_id"])
        self.calls |= {call.id: call for call in calls}
        self.malformed |= entry.malformed
        return calls

    def _broke(self, entry: e.RequestFailed) -> None:
        self._spend(entry.usage, entry.cost)
        self.unconfirmed += entry.unconfirmed
        self.estimated |= entry.cost + entry.unconfirmed > 0 and entry.cause != "no_summary"
        self.broken.append(entry)
        self.has_unseen_effects |= bool(self.asked and self.asked.has_effects and entry.cost + entry.unconfirmed > 0)
        if self.asked and self.asked.compacts and entry.cause:
            self.failed_summaries[entry.cause] += 1
        elif entry.cause == "too_long":
            self.overflowed = True
        self.asked = None

    def _compacted(self, entry: e.Compacted) -> None:
        assert self.asked
        self._spend(entry.usage, entry.cost)
        self._keep_repairs()
        self.conversation.compact(self.asked.compacts, entry)
        self.compactions.append(entry)
        self.cache.forget()
        self.failed_summaries.clear()
        self.asked, self.overflowed = None, False
        if self.reply and self.reply.verdict == "halt":
            self.reply = None

    def _repaired(self, entry: e.Repaired) -> None:
        self.unproven_repairs = self.unproven_repairs[: entry.keeps] + ([entry] if repairs.is_a_change(entry) else [])

    def _keep_repairs(self) -> None:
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
        self.renewing = entry.reserved
        self.unconfirmed += entry.reserved

    def _renewed(self, entry: e.Renewed) -> None:
        self.unconfirmed, self.renewing = max(0, self.unconfirmed - self.renewing), 0
        self._spend(entry.usage, entry.cost)
        if entry.usage.prompt:
            self.renewals.append(entry)
            self.cache.renew(entry.at)

    def _missed(self, entry: e.CacheMissed) -> None:
        self.turns[-1] = replace(self.turns[-1], cache_miss=entry.cause)

    def _rebased(self, entry: e.SetupChanged) -> None:
        if entry.model:
            self.model, self.resumption_token = entry.model, None
            self.conversation.unbind()
            self.without = frozenset()
        else:
            self.conversation.drop_thinking()
        self.cache.forget()
        self._use_setup(entry.setup)

    def _parked(self, entry: e.Parked) -> None:
        call = self.calls[entry.call]
        call.needs, call.effect, call.input, call.repeat = entry.needs, entry.effect, entry.input, entry.repeat
        self.parkings[call.id] += 1

    def _decided(self, entry: e.Decided) -> None:
        call = self.calls.get(entry.call)
        if call and call.needs and entry.approval_key == self.approval_key(call):
            call.needs = None
            call.decisions.append(entry)

    def _intended(self, entry: e.Intended) -> None:
        call = self.calls[entry.call]
        call.effect, call.input, call.idempotency_key = entry.effect, entry.input, entry.idempotency_key
        call.started_at, call.needs, call.stubbed = entry.at, None, entry.stubbed
        self.repeats.effects.add(call_key(call.name, call.input))
        if entry.holder:
            self.at_work[call.id] = entry

    def _returned(self, entry: e.Returned) -> None:
        if (intent := self.at_work.get(entry.call)) and intent.at == entry.intended_at:
            del self.at_work[entry.call]

    def _answered(self, entry: e.CallFinished) -> None:
        call = self.calls[entry.call]
        call.outcome, call.result, call.note, call.seconds = entry.outcome, entry.content, entry.note, entry.seconds
        call.effect, call.needs = entry.effect or call.effect, None
        self.at_work.pop(call.id, None)
        if entry.input is not None:
            call.input = entry.input
        if entry.stored:
            call.stored = entry.stored
            self.stored.add(entry.stored)
        self.conversation.expect(sizes.result_bound(entry.content) + len(entry.note or ""), entry.content)
        self.repeats.observe(call_key(call.name, call.input), entry, len(self.turns), call.idempotency_key)

    def _spawned(self, entry: e.Spawned) -> None:
        self.children.spawn(entry.child)
        if entry.call and entry.input is not None:
            call = self.calls[entry.call]
            call.child, call.input = entry.child, entry.input

    def _tallied(self, entry: e.Tallied) -> None:
        self.children.tally(entry)
        self.repeats.effects.update(entry.effects)
        self.repeats.unknown |= entry.unknown

    def _stepped(self, entry: e.StepFinished) -> None:
        self.steps[entry.key] = entry

    def _cancelled(self, entry: e.Cancelled) -> None:
        if self.can_be_cancelled and not entry.child:
            self.cancelled = entry

    def _ended(self, entry: e.Ended) -> None:
        self.ended, self.ended_position = entry, self.length
        if entry.reason == "cancelled" or not self.can_be_cancelled:
            self.cancelled = None

    def _spend(self, usage: e.Usage, cost: float) -> None:
        self.usage += usage
        self.cost += cost

    def _use_setup(self, setup: str) -> None:
        if setup != self.setup:
            self.conversation.forget_size()
            self.cache.forget()
        self.setup = setup

    def snapshot(
        self, parse: Callable[[str], Any] | None = None, *, abandoned: bool = False, below: Iterable[Call] = ()
    ) -> Run[Any]:
        """The run for its users. `abandoned` says that nobody is advancing it; `below` is its children's `pending`."""
        ended = self.ended or (INTERRUPTED if abandoned else None)
        started, text, output_text = self.started, self.text, self.output_text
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
            broken_attempts=self.broken.copy(),
            repairs=self.repairs.copy(),
            compactions=self.compactions.copy(),
            renewals=self.renewals.copy(),
            pending=deepcopy([*(call for call in self.calls.values() if call.needs), *below]),
            partial_text=text,
            _continued=bool(ended and ended.continued),
            _withheld=started.withheld,
            _parse=partial(parse, output_text) if parse else partial(str, text),
        )


def _result_block(call: Call) -> Json:
    content = call.result or ""
    if call.note:
        content = f"{content}\n\n{call.note}" if isinstance(content, str) else as_blocks(content) + as_blocks(call.note)
    block = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    return block | {"is_error": True} if call.is_error else block


_FOLDS: dict[type, Callable[[State, Any], None]] = {
    kind: getattr(State, f"_{kind.__struct_config__.tag}") for kind in get_args(e.Entry)
}
