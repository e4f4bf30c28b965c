"""One go at one case: run it, answer its approvals, and judge it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from goppi.agent import config_of
from goppi.core.errors import SetupError, StoreError
from goppi.core.run import Call, Run
from goppi.core.values import text_block, well_formed
from goppi.evals.doubles import Cast, Doubles
from goppi.evals.grading import grader_for, record_of
from goppi.evals.measures import Tree, calls_with_inner, measure
from goppi.evals.recording import Recording
from goppi.evals.replay import Player
from goppi.evals.report import Grade, Trial
from goppi.evals.stubs import Stubs
from goppi.evals.suite import Case
from goppi.runtime import control
from goppi.runtime.engine import AdvanceOptions, StartOptions
from goppi.runtime.groups.group import Group
from goppi.runtime.groups.keys import Keys
from goppi.runtime.threads import call_user, in_thread
from goppi.runtime.trial import in_trial
from goppi.runtime.workflows import inside
from goppi.store.trees import runs_in
from goppi.tools.context import evaluating

_ANSWER_LENGTH = 500
_BY = "goppi eval"


@dataclass
class Attempt:
    group: Group
    cast: Cast
    case: Case
    run_id: str
    grader: str
    deps: Any
    recording: Recording | None
    # By id, the runs that tools and hooks started, each with the id of the call that started it if one did.
    inner: dict[str, str | None] = field(default_factory=dict)
    _earlier: set[str] = field(default_factory=set)  # The ids of all runs that began before the last prompt.

    async def make(self) -> Trial:
        trial, runs = Trial(), list[Run[Any]]()
        player = Player(self.recording, self.run_id) if self.recording else None
        stubs = Stubs(self.case, self.cast.perform, player)
        doubles = Doubles(self.run_id, stubs, player)
        try:
            await self._run_guarded(doubles, runs)
        except StoreError:
            raise
        except Exception as error:  # Such as from the agent's `deps` factory.
            await self._call_off({})
            return Trial(failures=[well_formed(f"it could not run: {type(error).__name__}: {error}")], broken=True)
        run, own = runs[-1], {each.id for each in runs}
        self.inner = {run_id: call for run_id, call in doubles.started.items() if run_id not in own}
        tree = await in_thread(self._load, list(doubles.started | dict.fromkeys(own)))
        await self._call_off(tree)
        if player:  # A tool that did not run started no agent, so the runs that it once started count as recorded.
            for run_id, call, below in player.runs_left_out():
                self.inner[run_id] = call
                tree |= below
        rates = {name: engine.rates for name, engine in doubles.engines.items()}
        trial.run_id, trial.answer = None if player else run.id, run.partial_text[:_ANSWER_LENGTH]
        trial.measures = measure([*runs, *(tree[run_id] for run_id in self.inner)], tree, rates.get)
        trial.notes = list(dict.fromkeys(stubs.notes))
        mishaps = [player.finish() if player else None, *map(self._mishap, tree.values())]
        if mishap := next(filter(None, mishaps), None):
            trial.failures, trial.broken = [mishap], True
        elif len(runs) < len(self.case.messages):
            trial.failures = [f"the run for earlier prompt {len(runs)} is {run.status}, not done"]
        else:
            calls = calls_with_inner(run, tree, self._inner_of_last_prompt())
            try:
                unmet = await in_thread(lambda: list(self.case.expect.unmet(run, calls, trial.measures)))
            except SetupError as error:  # The other cases have been paid for, so the eval goes on.
                unmet, trial.broken = (
                    [f"the case {self.case.name!r} could not be judged: {str(error).rstrip('.')}"],
                    True,
                )
            trial.failures = [*dict.fromkeys(stubs.failures), *unmet]
            if run.status == self.case.expect.status:
                await self._check(trial, run)
            await self._grade(trial, run, calls)
        return trial

    async def _run_guarded(self, doubles: Doubles, runs: list[Run[Any]]) -> None:
        """Whichever agent runs in here is stubbed, and is under the eval's cap and in its store."""
        share = Group(self.group.node)
        share.is_trial, share.keys = True, Keys(self.run_id)
        outer = evaluating.set(True)
        try:
            with in_trial(doubles), inside(share):
                await self._converse(doubles, runs)
                # A hook may have made a task for a run without waiting for it. Let that task begin, and then end.
                await asyncio.sleep(0)
                await share.idle()
        finally:
            evaluating.reset(outer)

    async def _converse(self, doubles: Doubles, runs: list[Run[Any]]) -> None:
        engine, _ = await config_of(self.cast.agent).engine()
        occasion = AdvanceOptions(deps=self.deps, parent=self.group.node)
        for number, message in enumerate(self.case.messages, 1):
            run_id = self.run_id if number == len(self.case.messages) else f"{self.run_id}.earlier{number}"
            task = StartOptions(
                prompt=message.prompt,
                run_id=run_id,
                after=runs[-1].id if runs else None,
                context=message.context,
                owner=self.case.owner,
            )
            self._earlier = set(doubles.started)
            run, left = await engine.start(task, occasion), set[tuple[str | None, str]]()
            while run.status == "waiting" and await in_thread(self._decide, run, doubles.stubs, left):
                run = await engine.resume(run.id, occasion)
            runs.append(run)
            if run.status != "done":
                return

    def _load(self, run_ids: list[str]) -> dict[str, Run[Any]]:
        return {run.id: run for run_id in run_ids for run in runs_in(self.group.writer.store, run_id)}

    def _inner_of_last_prompt(self) -> dict[str, str | None]:
        return {run_id: call for run_id, call in self.inner.items() if run_id not in self._earlier}

    def _decide(self, run: Run[Any], stubs: Stubs, left: set[tuple[str | None, str]]) -> bool:
        """Whether any call was decided. Those that were not are added to `left`."""
        decided = False
        for call in run.pending:
            if call.needs != "approval" or (call.run_id, call.id) in left:
                continue
            stated = stubs.approval(call)
            answer = stated.answer if stated else "approve" if self.cast.is_harmless(call) else "wait"
            if answer == "wait":
                left.add((call.run_id, call.id))
                stubs.notes += [] if stated else [f"{call.name} would really run; answer it under approvals"]
                continue
            store, run_id, reason = self.group.writer.store, call.run_id or run.id, stated.reason if stated else None
            verdict: Any = "approved" if answer == "approve" else "denied"
            control.decide(store, run_id, call.id, verdict, by=_BY, reason=reason)
            decided = True
        return decided

    async def _call_off(self, tree: Tree) -> None:
        """A run that was left waiting would sit among real approvals, where someone might let it run."""
        pending = self.group.node.pending_below
        # These may be maps and workflows, which are not in the tree.
        tops = [run_id for run_id in list(pending) if f"{run_id}.".startswith(f"{self.run_id}.")]
        for run in (await in_thread(self._load, tops) | dict(tree)).values():
            if run.status == "waiting":
                await control.cancel(self.group.writer, run.id, _BY)
                pending.pop(run.id, None)

    def _mishap(self, run: Run[Any]) -> str | None:
        """An ending that is not the agent's own doing."""
        detail = run.detail or ""
        if run.reason == "usd" and f"on {self.group.run_id} " in detail:
            return "it did not finish within the eval's cap; raise --usd"
        api_failed = run.status == "failed" and run.broken_attempts and run.broken_attempts[-1].error in detail
        return f"it did not finish: {detail.rstrip('.')}" if api_failed or run.reason == "cancelled" else None

    async def _check(self, trial: Trial, run: Run[Any]) -> None:
        for name, function in self.case.expect.checks.items():
            try:
                verdict = await call_user(function, run)
            except (Exception, SystemExit) as error:
                verdict = f"{type(error).__name__}: {error}".removesuffix(": ")
            if verdict is not True:  # Not even None: that is what a regex gives when it finds nothing.
                why = verdict if verdict and isinstance(verdict, str) else f"it returned {verdict!r:.80}, not True"
                trial.failures.append(well_formed(f"the check {name} failed: {why}"))

    async def _grade(self, trial: Trial, run: Run[Any], calls: list[Call]) -> None:
        if not (rubric := self.case.expect.rubric) or trial.failures:
            return
        if self.recording:
            trial.notes.append("the rubric is not graded in a replay")
            return
        grader = grader_for(rubric, self.grader, self.cast.agent)
        with inside(self.group):
            engine, _ = await config_of(grader).engine()
        task = StartOptions(prompt=[text_block(record_of(self.case, run, calls))], run_id=f"{self.run_id}.grade")
        graded = await engine.start(task, AdvanceOptions(parent=self.group.node))
        if graded.status != "done":
            trial.failures, trial.broken = [f"the rubric was not graded: {(graded.detail or '').rstrip('.')}"], True
            return
        trial.model_graded = grade = Grade(self.grader, graded.output.passed, graded.output.reason)
        (trial.notes if grade.passed else trial.failures).append(f"model-graded by {grade.model}: {grade.reason}")
