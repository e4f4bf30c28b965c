"""Commands that test an agent: `eval` runs cases, and `case` makes one from a run."""

import codecs
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from goppi.cli.options import AsJson, BaseUrl, RunId, StorePath, existing_store
from goppi.cli.terminal import one_line, print_json, say, stdout_to_stderr, table, warn
from goppi.core.errors import SetupError
from goppi.text.display import counted, dollars

if TYPE_CHECKING:
    from goppi.evals.report import CaseResult, Report, SettingResult, Trial


def _listed(metavar: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=f"{metavar},...", help=help)
    return option


def evaluate(
    source: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help="The agent, or `demo` for the demo's.")],
    cases: Annotated[Path | None, typer.Argument(metavar="CASES", help="A YAML list, or JSON Lines.")] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="Fail if a case takes more than here.")] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Accept each right answer's figures as its baseline.")
    ] = False,
    tolerance: Annotated[float, typer.Option(metavar="PERCENT", help="Allowed growth over the baseline.")] = 20,
    repeat: Annotated[int, typer.Option(metavar="N", help="Run each case this often, for a pass rate.")] = 1,
    model: Annotated[list[str] | None, _listed("MODEL", "Compare these models.")] = None,
    effort: Annotated[list[str] | None, _listed("EFFORT", "Compare these efforts.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this case. May be repeated.")] = None,
    perform: Annotated[list[str] | None, _listed("TOOL", "Really run these tools, effects and all.")] = None,
    replay: Annotated[bool, typer.Option("--replay", help="Play recorded replies; free, and with no key.")] = False,
    record: Annotated[bool, typer.Option("--record", help="Keep the runs that pass, for --replay.")] = False,
    grader: Annotated[str | None, typer.Option(metavar="MODEL", help="For rubrics. Default: the agent's.")] = None,
    usd: Annotated[float, typer.Option(help="The cap on the whole eval, in US dollars.")] = 5,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Cases at once.")] = 8,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    live: Annotated[bool, typer.Option("--live", help="For `demo`: use Claude, at your cost.")] = False,
    base_url: BaseUrl = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Run an agent's cases. Exits with 1 on a wrong answer, or on growth over the baseline.

    No write or irreversible tool runs unless --perform names it. Try: goppi eval demo
    """
    from goppi import demo
    from goppi.cli.choosing import choose_agent
    from goppi.cli.origins import Origin
    from goppi.evals import evaluation, files
    from goppi.evals import junit as xml
    from goppi.runtime.trial import only_an_eval

    is_demo = source == "demo"
    if not is_demo and (cases is None or live):
        raise SetupError(
            "--live is only for the demo." if cases else "Give the agent and its cases: FILE.py:NAME CASES"
        )
    if record and not cases:
        raise SetupError(f"--record writes beside the cases; copy {demo.CASES} first.")
    if junit:
        files.check_writable(junit)
        if junit.resolve() in [given.resolve() for given in (cases, baseline) if given]:
            raise SetupError(f"--junit would write over {junit}; give another file.")
    origin = Origin(demo=is_demo, live=live)
    with choose_agent(None if is_demo else source, None, origin=origin, base_url=base_url, store=store) as chosen:
        if chosen.demo and not replay:
            warn(chosen.demo.model_notice + ("" if cases else f" The cases are model-written: {demo.CASES}"))
        with stdout_to_stderr(), only_an_eval():
            report = evaluation.evaluate(
                chosen.agent, cases or demo.CASES, baseline=baseline, update=update, tolerance=tolerance,
                repeat=repeat, models=_split(model), efforts=_split(effort), only=only or (), perform=_split(perform),
                replay=replay, record=record, grader=grader, usd=usd, concurrency=concurrency, on_trial=_progress,
            )  # fmt: skip
    if junit:
        files.write(junit, xml.junit(report))
    if json:
        print_json(report)
    else:
        _show(report)
    if update:
        passed = sum(each.passed for each in report.settings[0].cases)
        rest = "" if report.passed else ", and not those that failed"
        warn(
            f"Wrote {counted(passed, 'case')} to {baseline}{rest}."
            if passed
            else "No case passed, so none was written."
        )
    if not replay:
        spent = dollars(report.spent) + (" (simulated)" if is_demo and not live else "")
        warn(f"It cost {spent}. See its runs with: {chosen.hints.command('show', report.id)}")
    raise typer.Exit(0 if report.passed else 1)


def case(
    run_id: RunId,
    cases: Annotated[
        Path | None, typer.Argument(metavar="[CASES]", help="The suite to add it to. Default: print it.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: the run's id.")] = None,
    expect: Annotated[
        str | None, typer.Option(metavar="YAML", help="Such as '{contains: [refunded], max_turns: 5}'.")
    ] = None,
    store: StorePath = None,
    json: Annotated[bool, typer.Option("--json", help="Print it as a line of JSON Lines.")] = False,
) -> None:
    """Write a case from a run, with its tool results and the model's replies recorded."""
    from goppi.cli.origins import Hints, Origin, origin_of
    from goppi.evals.drafts import Draft

    opened = existing_store(store)
    run_id = opened.resolve(run_id)
    draft = Draft(opened, run_id, name, expect, cases.parent if cases else Path())
    if cases:
        draft.add_to(cases)
        origin = origin_of(opened.load(run_id)) or Origin()
        command = Hints(store).command("eval", "demo" if origin.demo else origin.agent or "FILE.py:NAME", str(cases))
        warn(f"Added the case {draft.name} to {cases}. Run it with: {command}")
    if json or not cases:
        say(
            draft.text(
                json_lines=json, inline=not cases, ascii=codecs.lookup(sys.stdout.encoding).name != "utf-8"
            ).removesuffix("\n")
        )
    if expect is None:
        warn("Its expect says only that the run ends well, with the same tools; add what a right answer is.")
    if not draft.recording:
        warn("The run is a fork, which cannot be replayed. Record the case with: goppi eval ... --record")


def _split(values: list[str] | None) -> list[str]:
    names = [name.strip() for value in values or () for name in value.split(",")]
    if not all(names):
        raise SetupError(f"{','.join(values or ())!r} has an empty item; give names with commas between them.")
    return names


def _progress(name: str, trial: "Trial", done: int, total: int) -> None:
    warn(f"[{done:>{len(str(total))}}/{total}] {'FAIL' if trial.failures else 'pass'}  {one_line(name)}")


def _show(report: "Report") -> None:
    from goppi.evals.wording import summary

    several = len(report.settings) > 1
    for setting in report.settings:
        say(f"\n{setting.label}" if several else "")
        _show_cases(setting, report.repeat)
        say(f"\n{summary(setting)}" + (", in a replay." if report.replay else "."))
    if several:
        say()
        rows = [
            [s.label, f"{s.passes}/{s.trials}", _interval(s.interval), dollars(s.cost), "yes" if s.passed else "no"]
            for s in sorted(report.settings, key=lambda setting: setting.cost)
        ]
        table(["SETTING", "PASSES", "95% INTERVAL", "COST OF THE SUITE", "HOLDS"], rows)
        say(f"\nThe cheapest setting that holds: {report.cheapest}" if report.cheapest else "\nNo setting holds.")


def _show_cases(setting: "SettingResult", repeat: int) -> None:
    from goppi.evals.measures import NOUNS, figure
    from goppi.evals.wording import explanation

    def row(case: "CaseResult") -> list[str]:
        rate = [f"{case.passes}/{repeat}", _interval(case.interval)] if repeat > 1 else []
        figures = [figure(measure, case.measures[measure]) if case.measures else "" for measure in NOUNS]
        return ["pass" if case.passed else "FAIL", *rate, *figures, case.name]

    rate = ["PASSES", "95% INTERVAL"] if repeat > 1 else []
    table(["", *rate, *map(str.upper, NOUNS.values()), "CASE"], map(row, setting.cases))
    for case in setting.cases:
        if case.problems or case.notes:
            say(f"\n{'' if case.passed else 'FAIL '}{case.name}\n{textwrap.indent(explanation(case), '  ')}")


def _interval(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.0%}-{bounds[1]:.0%}"
