"""A whole eval: it runs every case with every setting, as many times as asked, under one cap."""

import asyncio
import math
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
from goppi.evals.agent_tree import AgentTree
from goppi.evals.cases import Case, load_suite, recording_path
from goppi.evals.gate import Baseline, Figures, Gate, baseline_text, load_baseline
from goppi.evals.replay import InnerRuns, Recording
from goppi.evals.report import STEP_NAME, WORKFLOW_NAME, CaseResult, Report, Trial, summary
from goppi.evals.syntax import normalized, suggestion
from goppi.evals.trials import TrialRunner
from goppi.runtime import sync
from goppi.runtime.engine import new_id
from goppi.runtime.groups.group import Group, open_group
from goppi.runtime.threads import in_thread
from goppi.runtime.trial import in_trial
from goppi.runtime.writer import writer_for
from goppi.store.locations import MEMORY, open_store
from goppi.text import files

_MAX_REPEAT = 1_000
type Location = str | os.PathLike[str]
type Trials = dict[str, dict[str, list[Trial]]]  # The keys are the label of a setting, and then the name of a case.


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `goppi eval`, and two that only Python can give.

    Args:
        deps: The `deps` of each run.
        on_trial: After each trial it gets the case's name, the trial, how many trials are done, and their total.
    """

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
    on_trial: Callable[[str, Trial, int, int], object] | None = None

    def __post_init__(self) -> None:
        if any(isinstance(names, str) for names in (self.models, self.efforts, self.only, self.perform)):
            raise SetupError("models, efforts, only and perform take lists.")
        if not 1 <= self.repeat <= _MAX_REPEAT:
            raise SetupError(f"--repeat must be from 1 to {_MAX_REPEAT:,}.")
        if self.concurrency < 1:
            raise SetupError("--concurrency must be at least 1.")
        if not 0 < self.usd < math.inf:
            raise SetupError("--usd must be a number above zero.")
        if not 0 <= self.tolerance < math.inf:
            raise SetupError("--tolerance must be a percentage, zero or more.")
        if self.update and not self.baseline:
            raise SetupError("--update needs --baseline FILE.")
        has_several_settings = len(set(self.models)) > 1 or len(set(self.efforts)) > 1
        if has_several_settings and (self.update or self.record or self.replay):
            raise SetupError("--update, --record and --replay take one setting: one model and one effort.")
        if self.replay and (self.record or self.repeat > 1):
            raise SetupError("--replay cannot be used with --record or --repeat.")


def evaluate(agent: Agent[Any], suite: Location | Sequence[Case], **options: Any) -> Report:
    """Run the cases of a file. Raises `SetupError` before anything runs if a file or an option is wrong."""
    cases = load_suite(suite) if isinstance(suite, str | os.PathLike) else list(suite)
    with in_trial(None):
        return sync.wait_for(_Evaluation(agent, cases, Options(**options)).run())


class _Evaluation:
    """The constructor checks all that can be checked before any money is spent."""

    def __init__(self, agent: Agent[Any], suite: list[Case], options: Options) -> None:
        self._agent = agent
        self._options = options
        self._path = suite[0].source.file
        self._names_in_suite = {case.name for case in suite}
        only = {normalized(name) for name in options.only}
        for name in only - self._names_in_suite:
            raise SetupError(f"{self._path} has no case {name!r}; {suggestion(name, (case.name for case in suite))}.")
        self._cases = [case for case in suite if case.name in only or not only]
        self._baseline = _open_baseline(Path(options.baseline), update=options.update) if options.baseline else None
        if options.record:
            files.check_writable(recording_path(self._path, self._cases[0].name))
        self._settings = _agents_by_setting(agent, options)
        agents = next(iter(self._settings.values()))  # All settings have the same tools.
        for case in self._cases:
            agents.check(case)
        self._recordings = {case.name: Recording.load(case) for case in self._cases if options.replay}
        self._inner_runs: dict[str, InnerRuns] = {}  # The keys are the run ids of the trials.

    async def run(self) -> Report:
        if self._options.replay:  # A replay spends nothing, so it has no cap and must not appear in a cost report.
            writer = writer_for(open_store(MEMORY))
            limits = Limits(usd=None)
        else:
            writer = await in_thread(config_of(self._agent).writer)
            limits = Limits(usd=self._options.usd)
        async with open_group(
            writer, new_id("eval"), kind="workflow", name=WORKFLOW_NAME, limits=limits, parent=None
        ) as group:
            began = time.monotonic()
            report = self._report(group, await self._run_trials(group))
            step = StepFinished(
                at=time.time(),
                key="report",
                name=STEP_NAME,
                value=msgspec.to_builtins(report),
                seconds=time.monotonic() - began,
            )
            await group.node.record(step, durable=True)
            if failed := next((setting for setting in report.settings if not setting.passed), None):
                group.finish = Finish("failed", "gate", f"{summary(failed)}.")
        await in_thread(self._write_files, group, report.settings[0].cases)
        return report

    async def _run_trials(self, group: Group) -> Trials:
        options = self._options
        trials: Trials = {label: {case.name: [] for case in self._cases} for label in self._settings}
        # The settings take turns, so that each of them gets some trials even if the cap is too low for all.
        jobs = enumerate(product(range(options.repeat), self._cases, self._settings), 1)
        total = options.repeat * len(self._cases) * len(self._settings)
        done = 0

        async def work() -> None:
            nonlocal done
            for number, (_, case, label) in jobs:
                run_id = f"{group.run_id}.{number}"
                runner = TrialRunner(
                    group=group,
                    agents=self._settings[label],
                    case=case,
                    run_id=run_id,
                    grader_model=options.grader or self._agent.model,
                    deps=options.deps,
                    recording=self._recordings.get(case.name),
                )
                trial = await runner.run()
                self._inner_runs[run_id] = runner.inner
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
        options = self._options
        gate = Gate(self._baseline, options.tolerance, update=options.update)
        settings = [
            gate.judge(label, agents.agent.model, config_of(agents.agent).options.effort, trials[label])
            for label, agents in self._settings.items()
        ]
        passed = [setting for setting in settings if setting.passed]
        return Report(
            id=group.run_id,
            agent=self._agent.name,
            suite=str(self._path),
            passed=len(passed) == len(settings),
            repeat=options.repeat,
            replay=options.replay,
            spent=0 if options.replay else group.node.journal.state.total_cost,
            cheapest=min(passed, key=lambda setting: setting.cost).label if passed else None,
            settings=settings,
        )

    def _write_files(self, group: Group, cases: list[CaseResult]) -> None:
        """Write the baseline and the recordings. Later evals are compared with them, so they get only what passed."""
        options = self._options
        passed = {case.name: Figures.of(case.trials) for case in cases if case.passed}
        if options.baseline and options.update and passed:
            kept = {name: figures for name, figures in (self._baseline or {}).items() if name in self._names_in_suite}
            files.write(Path(options.baseline), baseline_text(kept | passed))
        if options.record:
            for case in cases:
                if run_id := next((trial.run_id for trial in case.trials if not trial.failures), None):
                    Recording.of(group.writer.store, run_id, self._inner_runs[run_id]).save(self._path, case.name)


def _open_baseline(path: Path, *, update: bool) -> Baseline | None:
    """None if the update will make the first baseline.

    An update reads the file too, so that a wrong path cannot replace a file that is not a baseline.
    """
    if update:
        files.check_writable(path)
        if not path.exists() or not path.stat().st_size:
            return None
    return load_baseline(path)


def _agents_by_setting(agent: Agent[Any], options: Options) -> dict[str, AgentTree]:
    """The agents for each pair of a model and an effort. The keys are the labels of the settings."""
    own_effort = config_of(agent).options.effort
    efforts: Sequence[str | None] = options.efforts or [own_effort]
    settings = {}
    for model, effort in product(options.models or [agent.model], efforts):
        is_unchanged = (model, effort) == (agent.model, own_effort)
        top_agent = agent if is_unchanged else agent.replace(model=model, effort=effort)
        label = f"{model}, {effort}" if effort else model
        settings[label] = AgentTree(top_agent, options.perform, replay=options.replay)
    return settings
