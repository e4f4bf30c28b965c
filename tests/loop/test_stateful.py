"""Faults, cancels, decisions, forks and restarts of trees of runs, in any order, against the strict stand-in."""

import asyncio
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from journals import comparing_with_the_journal, scribble

from goppi import Agent, Conflict, Context, Hooks, Limits, NotFound, Retries, RunError, StoreError, tool
from goppi.agent import config_of
from goppi.core.run import can_be_resumed
from goppi.runtime.active_run import current_run
from goppi.runtime.writer import Writer
from goppi.store.trees import runs_in
from goppi.testing import Fault, Reply, ScriptedModel, call


def mostly(usual, rare):
    return st.sampled_from([usual, usual, usual, usual, rare]).flatmap(lambda chosen: chosen)


calls = mostly(
    st.builds(call, st.sampled_from(["look", "note", "put", "pay", "pay", "nonesuch"]), n=st.integers(0, 1)),
    st.builds(call, st.just("child"), task=st.sampled_from(["This", "That"])),
)
replies = st.builds(
    lambda blocks, reason, output: Reply(*blocks, stop_reason=reason, usage={"output_tokens": output}),
    st.lists(mostly(calls, st.sampled_from(["글 ", " ", ""])), min_size=1, max_size=3),
    st.sampled_from([None] * 12 + ["max_tokens", "refusal", "schema_enforcement_failed", "end_turn", "solar_flare"]),
    st.sampled_from([50, 50, 50, 9000]),
)
faults = st.sampled_from(
    [Fault.status(529), Fault.status(400, "Refused"), Fault.status(401), Fault.disconnect()]
) | st.builds(lambda make, after: make(after=after), st.sampled_from([Fault.error_event, Fault.cut]), calls)
scripts = st.lists(mostly(replies, faults), min_size=2, max_size=6)
# What befalls the process, and just before or after which of its commits (0: that of the first intent).
mishaps = st.none() | st.tuples(
    st.sampled_from(["die", "interrupt", "cancel"]), st.just(0) | st.integers(1, 9), st.booleans()
)
picks = st.integers(0, 100)


class Runs(RuleBasedStateMachine):
    """No rule has a precondition: children and commits race, and Hypothesis needs the same draws from the same seed."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.steps, self.ids = [], []
        self.model = ScriptedModel(lambda _: self.steps.pop(0) if self.steps else "Done", keeps_requests=False)
        self.effects = Counter()  # By idempotency key.
        self.payments = self.approvals = 0
        self.bills, self.turns, self.deaths = defaultdict(float), defaultdict(list), Counter()
        self.restart("One")

    def take_effect(self, ctx):
        """A call of unknown outcome that a person allows again keeps its key. No other call may use a key twice."""
        (made,) = [each for each in current_run.get().state.open_calls() if each.idempotency_key == ctx.idempotency_key]
        is_allowed_again = made.repeat and made.decisions and made.decisions[-1].verdict == "approved"
        self.effects[ctx.idempotency_key, made.id if is_allowed_again else None] += 1

    def teardown(self):
        del self.agent
        self.folder.cleanup()

    @rule(system=st.sampled_from(["One", "Two"]))
    def restart(self, system):
        @tool(effect="read")
        async def look(n: int):
            return n

        @tool
        async def note(n: int, ctx: Context):
            self.take_effect(ctx)
            await asyncio.sleep(0)

        @tool(idempotent=True)
        async def put(n: int):
            await asyncio.sleep(0)

        @tool(effect="irreversible")
        async def pay(n: int, ctx: Context):
            self.take_effect(ctx)
            self.payments += 1
            await asyncio.sleep(0)

        child = Agent(name="child", system=system, tools=[look, note, put, pay], limits=Limits(turns=3))
        self.agent = Agent(
            system=system,
            tools=[look, note, put, pay, child.as_tool()],
            client=self.model,
            store=f"{self.folder.name}/runs.db",
            limits=Limits(turns=4, usd=0.25),
            retries=Retries(first_delay=1e-6),
            hooks=Hooks(before_model=lambda _, run: scribble(run), after_model=lambda _, turn: scribble(turn)),
        )

    def drive(self, action, script, mishap, run_id=None):
        self.steps, before = list(script), self.model.bill
        kind, when, after = mishap or (None, 0, False)
        write, commits, seen = Writer.write, 0, [run_id] if run_id else []

        top = None

        async def troubled(writer, append):
            nonlocal commits, when, top
            top = top or asyncio.current_task()
            commits += 1
            when = when or (commits if append.durable else 0)
            if not append.seq:
                seen.append(append.run_id)
            if kind == "die" and commits > when > 0:
                raise StoreError("dead")
            result = await write(writer, append) if commits != when or after else None
            if commits == when and kind == "die":
                self.deaths[append.run_id.partition(".")[0]] += 1
                raise StoreError("dead")
            if commits == when and kind == "interrupt":
                asyncio.get_running_loop().call_soon(top.cancel)
            if commits == when and kind == "cancel" and (after or append.seq):
                self.agent.cancel(append.run_id)  # Blocking: at an await, the write itself could be cancelled.
            return await write(writer, append) if result is None else result

        with (
            mock.patch.object(Writer, "write", troubled),
            comparing_with_the_journal(),
            suppress(RunError, StoreError, asyncio.CancelledError),
        ):
            asyncio.run(action)
        if not seen:  # It died while it closed the run that it was to continue.
            return
        if (run_id := seen[0]) not in self.ids:
            with suppress(NotFound):  # It died before it was stored.
                self.ids.append(self.agent.get(run_id).id)
        self.bills[run_id] += self.model.bill - before

    def pick(self, number):
        return self.agent.get(self.ids[-1 - number % len(self.ids) if number > 70 else -1])

    @initialize(script=scripts)
    def first(self, script):
        self.start(script, None)

    @rule(script=scripts, mishap=mishaps)
    def start(self, script, mishap):
        self.drive(self.agent.arun("Go", on_event=scribble), script, mishap)

    @rule(number=picks, script=scripts, mishap=mishaps, more=st.booleans())
    def resume(self, number, script, mishap, more):
        run = self.pick(number)
        limits = Limits(turns=run.limits.turns + 2, usd=run.limits.usd + 0.1) if more else None
        if run.status != "done" and not can_be_resumed(run):
            with pytest.raises(Conflict, match="continued"):
                self.agent.resume(run.id)
        else:
            self.drive(self.agent.aresume(run.id, limits=limits, on_event=scribble), script, mishap, run.id)

    @rule(number=picks, script=scripts, mishap=mishaps)
    def write_again(self, number, script, mishap):
        if (run := self.pick(number)).status != "waiting":
            self.drive(self.agent.arun("More", after=run.id), script, mishap)

    @rule(number=picks, script=scripts, mishap=mishaps)
    def write_for_later(self, number, script, mishap):
        if (run := self.pick(number)).status != "waiting":
            self.drive(self.agent.asubmit("Later", after=run.id), [], None)
            self.resume(0, script, mishap, more=False)

    @rule(script=scripts)
    def die_while_a_child_pays(self, script):
        self.start([call("child", task="This"), call("pay", n=0)], None)
        (pending,) = (run := self.pick(0)).pending
        self.agent.approve(run.id, pending.id)
        self.approvals += 1
        self.resume(0, script, ("die", 0, True), more=False)
        self.write_for_later(0, script, None)

    @rule(number=picks, turn=picks, prompt=st.sampled_from([None, "Otherwise"]), script=scripts, mishap=mishaps)
    def fork(self, number, turn, prompt, script, mishap):
        run = self.pick(number)
        self.drive(self.agent.afork(run.id, turn % (len(run.turns) + 1), prompt), script, mishap)

    @rule(number=picks, approve=st.sampled_from([True, True, False]), script=scripts, mishap=mishaps, go=st.booleans())
    def decide(self, number, approve, script, mishap, go):
        if not self.waiting:
            self.start([call("pay", n=0)], None)
            self.all_is_well()
        run = self.waiting[number % len(self.waiting)]
        for pending in run.pending[: 1 + number % 3]:
            if pending.needs == "settlement":
                self.agent.settle(run.id, pending.id, "by hand", is_error=not approve)
            elif approve:
                self.agent.approve(run.id, pending.id)
                self.approvals += pending.name == "pay"
            else:
                self.agent.deny(run.id, pending.id, "no")
            with pytest.raises(Conflict):
                self.agent.approve(run.id, pending.id)
        if go:
            self.drive(self.agent.aresume(run.id), script, mishap, run.id)

    @rule(kind=st.sampled_from(["die", "interrupt"]), script=scripts)
    def fail_during_a_payment(self, kind, script):
        self.start([call("pay", n=0)], None)
        (pending,) = (run := self.pick(0)).pending
        self.agent.approve(run.id, pending.id)
        self.approvals += 1
        self.resume(0, script, (kind, 0, True), more=False)
        self.resume(0, script, None, more=False)

    @rule(number=picks)
    def cancel(self, number):
        self.agent.cancel(run_id := self.pick(number).id)
        assert self.agent.get(run_id).status != "waiting"

    @invariant()
    def all_is_well(self):
        assert self.model.refusals == []
        assert set(self.effects.values()) <= {1}
        assert self.payments <= self.approvals
        runs = [self.agent.get(run_id) for run_id in self.ids]
        self.waiting = [run for run in runs if run.pending]
        for run in runs:
            assert run.status != "running"
            assert self.bills[run.id] <= run.limits.usd
            turns = [turn.request_id for turn in run.turns]
            assert turns[: len(self.turns[run.id])] == self.turns[run.id]
            self.turns[run.id] = turns
            if (
                not any(each.broken_attempts for each in runs_in(config_of(self.agent).writer().store, run.id))
                and not self.deaths[run.id]
            ):
                assert run.cost == pytest.approx(self.bills[run.id])


class TestQuick(Runs.TestCase):
    settings = settings(max_examples=25, stateful_step_count=20)


@pytest.mark.long
@pytest.mark.timeout(900)
class TestLong(Runs.TestCase):
    settings = settings(max_examples=300, stateful_step_count=30)
