"""A whole eval: every case, at every setting, as often as asked, under one cap."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from goppi.agent import Agent, config_of
from goppi.core.entries import StepFinished
from goppi.core.errors import SetupError
from goppi.core.limits import Limits
from goppi.core.steps import Finish
from goppi.evals import files, report
from goppi.evals.baseline import Baseline, Figures, baseline_text, load_baseline
from goppi.evals.doubles import Cast
from goppi.evals.fields import suggestion
from goppi.evals.gate import Gate
from goppi.evals.patterns import composed
from goppi.evals.recording import Recording, load_recording
from goppi.evals.report import CaseResult, Report, Trial
from goppi.evals.suite import Case, load_suite, recording_path
from goppi.evals.trials import Attempt
from goppi.evals.wording import summary
from goppi.runtime import sync
from goppi.runtime.engine import new_id
from goppi.runtime.groups.group import Group, open_group
from goppi.runtime.threads import in_thread
from goppi.runtime.trial import in_trial
from goppi.runtime.writer import writer_for
from goppi.store.locations import MEMORY, open_store

MAX_REPEAT = 1_000
Location = str | os.PathLike[str]
OnTrial = Callable[[str, Trial, int, int], object]  # Given the case's name, its trial, and how many of all are done.
Trials = dict[str, dict[str, list[Trial]]]  # By setting, and then by case.


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `goppi eval`, but for `deps` and `on_trial`."""

    baseline: Location | None = None
    update: bool = False
    tolerance: float = 20
    repeat: int = 1
    models: Sequence[str] = ()
    efforts: Sequence[str] = ()
    only: Sequence[str] = ()
    perform: Sequence[str] = ()
    replay: bool = False
    record: bool = False
    grader: str | None = None
    usd: float = 5
    concurrency: int = 8
    deps: Any = None
    on_trial: OnTrial | None = None

    def __post_init__(self) -> None:
        several = len(set(self.models)) > 1 or len(set(self.efforts)) > 1
        lists = (self.models, self.efforts, self.only, self.perform)
        for is_wrong, problem in (
            (any(isinstance(names, str) for names in lists), "models, efforts, only and perform take lists"),
            (not 1 <= self.repeat <= MAX_REPEAT, f"--repeat must be from 1 to {MAX_REPEAT:,}"),
            (self.concurrency < 1, "--concurrency must be at least 1"),
            (not 0 < self.usd < float("inf"), "--usd must be a number above zero"),
            (not 0 <= self.tolerance < float("inf"), "--tolerance is per cent, zero or more"),
            (self.update and not self.baseline, "--update needs --baseline FILE"),
            (
                several and (self.update or self.record or self.replay),
                "--update, --record and --replay take one setting",
            ),
            (self.replay and (self.record or self.repeat > 1), "--replay goes with neither --record nor --repeat"),
        ):
            if is_wrong:
                raise SetupError(f"{problem}.")


def evaluate(agent: Agent[Any], suite: Location | Sequence[Case], **options: Any) -> Report:
    """Run the cases of a file. Raises `SetupError` before anything runs if a file or an option is wrong."""
    cases = load_suite(suite) if isinstance(suite, str | os.PathLike) else list(suite)
    with in_trial(None):
        return sync.wait_for(_Evaluation(agent, cases, Options(**options)).run())


class _Evaluation:
    def __init__(self, agent: Agent[Any], suite: list[Case], options: Options) -> None:
        self.agent, self.options, self.path = agent, options, suite[0].source.file
        self.names, only = {case.name for case in suite}, {composed(name) for name in options.only}
        for name in only - self.names:
            raise SetupError(f"{self.path} has no case {name!r}; {suggestion(name, (case.name for case in suite))}.")
        self.cases = [case for case in suite if case.name in only or not only]
        self.baseline: Baseline | None = None
        if options.baseline and options.update:
            files.check_writable(Path(options.baseline))
        # Even to update it, lest a slip of the hand write over some other file.
        if options.baseline and not (options.update and _is_blank(Path(options.baseline))):
            self.baseline = load_baseline(Path(options.baseline))
        if options.record:
            files.check_writable(recording_path(self.path, self.cases[0].name))
        self.casts: dict[str, Cast] = {}
        own_effort = config_of(agent).options.effort
        efforts: list[str | None] = [*options.efforts] or [own_effort]
        for model, effort in product(options.models or [agent.model], efforts):
            is_own = (model, effort) == (agent.model, own_effort)
            varied = agent if is_own else agent.replace(model=model, effort=effort)
            self.casts[f"{model}, {effort}" if effort else model] = Cast(varied, options.perform, replay=options.replay)
        for case in self.cases:
            next(iter(self.casts.values())).check(case)
        self.recordings = {case.name: load_recording(case) for case in self.cases if options.replay}
        self.inner: dict[str, dict[str, str | None]] = {}  # Each trial's `Attempt.inner`, by the id of its run.

    async def run(self) -> Report:
        options = self.options
        # A replay spends nothing, so it has no cap and no place in the record of what was spent.
        writer = writer_for(open_store(MEMORY)) if options.replay else await in_thread(config_of(self.agent).writer)
        limits = Limits(usd=None if options.replay else options.usd)
        async with open_group(
            writer, new_id("eval"), kind="workflow", name=report.WORKFLOW, limits=limits, parent=None
        ) as group:
            began, trials = time.monotonic(), await self._try_all(group)
            found = self._report(group, trials)
            step = StepFinished(
                at=time.time(),
                key="report",
                name=report.STEP,
                value=msgspec.to_builtins(found),
                seconds=time.monotonic() - began,
            )
            await group.node.record(step, durable=True)
            if failed := next((setting for setting in found.settings if not setting.passed), None):
                group.finish = Finish("failed", "gate", f"{summary(failed)}.")
        await in_thread(self._keep, group, found.settings[0].cases)
        return found

    async def _try_all(self, group: Group) -> Trials:
        options = self.options
        trials: Trials = {label: {case.name: [] for case in self.cases} for label in self.casts}
        # Round by round, so that a cap which is too low leaves some trials of every setting.
        jobs = enumerate(product(range(options.repeat), self.cases, self.casts), 1)
        done, total = 0, options.repeat * len(self.cases) * len(self.casts)

        async def work() -> None:
            nonlocal done
            for number, (_, case, label) in jobs:
                grader, recording = options.grader or self.agent.model, self.recordings.get(case.name)
                run_id = f"{group.run_id}.{number}"
                attempt = Attempt(group, self.casts[label], case, run_id, grader, options.deps, recording)
                trial = await attempt.make()
                self.inner[run_id] = attempt.inner
                trials[label][case.name].append(trial)
                done += 1
                if options.on_trial:
                    options.on_trial(case.name, trial, done, total)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(options.concurrency, total)):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return trials

    def _report(self, group: Group, trials: Trials) -> Report:
        options = self.options
        gate = Gate(self.baseline, options.tolerance, accepts=options.update)
        settings = [
            gate.judge(label, cast.agent.model, config_of(cast.agent).options.effort, trials[label])
            for label, cast in self.casts.items()
        ]
        holding = [setting for setting in settings if setting.passed]
        return Report(
            id=group.run_id,
            agent=self.agent.name,
            suite=str(self.path),
            passed=len(holding) == len(settings),
            repeat=options.repeat,
            replay=options.replay,
            spent=0 if options.replay else group.node.journal.state.total_cost,
            cheapest=min(holding, key=lambda setting: setting.cost).label if holding else None,
            settings=settings,
        )

    def _keep(self, group: Group, cases: list[CaseResult]) -> None:
        """Only what passed is worth holding later evals to."""
        options = self.options
        passed = {case.name: Figures.of(case.trials) for case in cases if case.passed}
        if options.baseline and options.update and passed:
            kept = {name: figures for name, figures in (self.baseline or {}).items() if name in self.names}
            files.write(Path(options.baseline), baseline_text(kept | passed))
        for case in cases if options.record else ():
            if run_id := next((trial.run_id for trial in case.trials if not trial.failures), None):
                recording = Recording.of(group.writer.store, run_id, self.inner[run_id])
                files.write(recording_path(self.path, case.name), recording.to_json() + "\n", private=True)


def _is_blank(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size
