"""One go at one case: run it, answer its approvals, and judge it."""

from dataclasses import dataclass
from typing import Any

from goppi.agent import Agent
from goppi.claude.prices import Rates
from goppi.core.errors import StoreError
from goppi.core.run import Call, Run
from goppi.core.values import text_block, well_formed
from goppi.evals.doubles import Cast
from goppi.evals.grading import grader_for, record_of
from goppi.evals.measures import Tree, calls_in, measure
from goppi.evals.recording import Recording
from goppi.evals.replay import Player
from goppi.evals.report import Grade, Trial
from goppi.evals.stubs import Stubs
from goppi.evals.suite import Case
from goppi.runtime import control
from goppi.runtime.groups import Group
from goppi.runtime.opening import Occasion, Task
from goppi.runtime.threads import call_user, in_thread
from goppi.store.trees import runs_in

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

    async def make(self) -> Trial:
        trial, runs = Trial(), list[Run[Any]]()
        player = Player(self.recording) if self.recording else None
        stubs = Stubs(self.case, self.cast.perform, player)
        try:
            await self._converse(self.cast.double(stubs, self.group.writer, player), stubs, runs)
        except StoreError:
            raise
        except Exception as error:  # Such as from the agent's `deps` factory.
            return Trial(failures=[well_formed(f"it could not run: {type(error).__name__}: {error}")], broken=True)
        run, store = runs[-1], self.group.writer.store
        tree = await in_thread(lambda: {below.id: below for run in runs for below in runs_in(store, run.id)})
        await self._call_off(tree)
        trial.run_id, trial.answer = None if player else run.id, run.partial_text[:_ANSWER_LENGTH]
        trial.measures, trial.notes = measure(runs, tree, self._rates_of), list(dict.fromkeys(stubs.notes))
        mishaps = [player.finish() if player else None, *map(self._mishap, tree.values())]
        if mishap := next(filter(None, mishaps), None):
            trial.failures, trial.broken = [mishap], True
        elif len(runs) < len(self.case.messages):
            trial.failures = [f"the run for earlier prompt {len(runs)} is {run.status}, not done"]
        else:
            calls = list(calls_in(run, tree))
            trial.failures = [*dict.fromkeys(stubs.failures), *self.case.expect.unmet(run, calls, trial.measures)]
            if run.status == self.case.expect.status:
                await self._check(trial, run)
            await self._grade(trial, run, calls)
        return trial

    async def _converse(self, agent: Agent[Any], stubs: Stubs, runs: list[Run[Any]]) -> None:
        engine, _ = await agent._engine()
        occasion = Occasion(self.deps, parent=self.group.node)
        for number, message in enumerate(self.case.messages, 1):
            run_id = self.run_id if number == len(self.case.messages) else f"{self.run_id}.earlier{number}"
            task = Task(message.prompt, run_id, runs[-1].id if runs else None, message.context, self.case.owner)
            run, left = await engine.start(task, occasion), set[tuple[str | None, str]]()
            while run.status == "waiting" and await in_thread(self._decide, run, stubs, left):
                run = await engine.resume(run.id, occasion)
            runs.append(run)
            if run.status != "done":
                return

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
        """A trial that was left waiting would sit among real approvals, where someone might let it run."""
        for run in tree.values():
            if run.status == "waiting":
                await control.cancel(self.group.writer, run.id, _BY)
                self.group.node.pending_below.pop(run.id, None)

    def _rates_of(self, name: str) -> Rates | None:
        rates: Rates | None = next((a._options["rates"] for a in self.cast.agents if a.name == name), None)
        return rates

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
        grader._writer = self.group.writer
        engine, _ = await grader._engine()
        task = Task([text_block(record_of(self.case, run, calls))], f"{self.run_id}.grade")
        graded = await engine.start(task, Occasion(parent=self.group.node))
        if graded.status != "done":
            trial.failures, trial.broken = [f"the rubric was not graded: {(graded.detail or '').rstrip('.')}"], True
            return
        trial.model_graded = grade = Grade(self.grader, graded.output.passed, graded.output.reason)
        (trial.notes if grade.passed else trial.failures).append(f"model-graded by {grade.model}: {grade.reason}")
