"""A report in words, the same for a terminal, JUnit and pytest."""

from goppi.evals.patterns import brief
from goppi.evals.report import CaseResult, SettingResult
from goppi.text.display import counted

_MOST_LINES = 10


def summary(setting: SettingResult) -> str:
    failed = sum(not case.passed for case in setting.cases)
    if failed:
        return f"{failed} of {counted(len(setting.cases), 'case')} failed"
    return setting.problems[0] if setting.problems else f"{counted(len(setting.cases), 'case')} passed"


def explanation(case: CaseResult) -> str:
    """Its problems and notes, and a run to look at."""
    lines = [*_first(case.problems), *_first([f"note: {note}" for note in case.notes])]
    trial = next((trial for trial in case.trials if trial.failures), case.trials[0])
    if case.problems and trial.answer:
        lines.append(f"answer: {brief(trial.answer)}")
    if case.problems and trial.run_id:
        lines.append(f"run: {trial.run_id}")
    return "\n".join(lines)


def _first(lines: list[str]) -> list[str]:
    return lines[:_MOST_LINES] + [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
