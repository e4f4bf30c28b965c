"""`goppi eval` runs an agent's cases, and `goppi case` writes a case from a run."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from goppi.cli.options import AsJson, BaseUrl, RunId, StoreLocation, existing_store
from goppi.cli.terminal import one_line, print_json, print_table, say, stdout_is_utf8, stdout_to_stderr, warn
from goppi.core.errors import SetupError
from goppi.text.display import counted, dollars
lazy from goppi import demo
lazy from goppi.cli.agents import choose_agent
lazy from goppi.cli.format import Hints
lazy from goppi.cli.origin import Origin, origin_of
lazy from goppi.evals import evaluation
lazy from goppi.evals.case_from_run import CaseFromRun
lazy from goppi.evals.report import MEASURE_NAMES, Report, SettingResult, Trial, explanation, format_measure, summary
lazy from goppi.evals.report import junit as junit_xml
lazy from goppi.runtime.trial import only_an_eval
lazy from goppi.text import files


def evaluate(
    source: Annotated[
        str, typer.Argument(metavar="FILE.py:NAME", help="The agent to test. Give `demo` to test the demo's agent.")
    ],
    cases: Annotated[
        Path | None, typer.Argument(metavar="CASES", help="The file of cases, in YAML or JSON Lines.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Fail if a case's figures grow beyond those in this file.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Write the figures of each case that passes to the baseline.")
    ] = False,
    tolerance: Annotated[float, typer.Option(metavar="PERCENT", help="Allow this much growth over the baseline.")] = 20,
    repeat: Annotated[int, typer.Option(metavar="N", help="Run each case N times, to measure a pass rate.")] = 1,
    model: Annotated[list[str] | None, typer.Option(metavar="MODEL,...", help="Compare these models.")] = None,
    effort: Annotated[list[str] | None, typer.Option(metavar="EFFORT,...", help="Compare these efforts.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run only this case. You can repeat this option.")
    ] = None,
    perform: Annotated[
        list[str] | None, typer.Option(metavar="TOOL,...", help="Really run these tools, with their real effects.")
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Use recorded replies. This costs nothing and needs no key.")
    ] = False,
    record: Annotated[bool, typer.Option("--record", help="Record the runs that pass, for --replay.")] = False,
    grader: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Grade rubrics with this model. Default: the agent's model.")
    ] = None,
    usd: Annotated[float, typer.Option(help="Spend at most this many US dollars on the whole eval.")] = 5,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Run up to N cases at the same time.")] = 8,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML to this file.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Use Claude for `demo`. This costs money.")] = False,
    base_url: BaseUrl = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Test an agent on its cases.

    The exit code is 1 if an answer is wrong, or if a case has grown beyond the baseline.
    A write or irreversible tool runs only if --perform names it. To see an example, run: goppi eval demo
    """
    is_demo = source == "demo"
    if not is_demo and cases is None:
        raise SetupError("Give the agent and its cases: FILE.py:NAME CASES")
    if not is_demo and live:
        raise SetupError("--live is only for the demo.")
    if record and not cases:
        raise SetupError(f"--record writes beside the file of cases, so copy {demo.CASES} first.")
    if junit:
        files.check_writable(junit)
        if junit.resolve() in [given.resolve() for given in (cases, baseline) if given]:
            raise SetupError(f"--junit would write over {junit}. Give another file.")
    origin = Origin(demo=is_demo, live=live)
    with choose_agent(None if is_demo else source, origin=origin, base_url=base_url, store=store) as chosen:
        if chosen.demo and not replay:
            warn(chosen.demo.model_notice + ("" if cases else f" The cases are model-written: {demo.CASES}"))
        with stdout_to_stderr(), only_an_eval():
            report = evaluation.evaluate(
                chosen.agent,
                cases or demo.CASES,
                baseline=baseline,
                update=update,
                tolerance=tolerance,
                repeat=repeat,
                models=_split(model),
                efforts=_split(effort),
                only=only or (),
                perform=_split(perform),
                replay=replay,
                record=record,
                grader=grader,
                usd=usd,
                concurrency=concurrency,
                on_trial=_print_progress,
            )
    if junit:
        files.write(junit, junit_xml(report))
    if json:
        print_json(report)
    else:
        _print_report(report)
    if update:
        if passed := sum(each.passed for each in report.settings[0].cases):
            left_out = "" if report.passed else ", and not those that failed"
            warn(f"Wrote {counted(passed, 'case')} to {baseline}{left_out}.")
        else:
            warn("No case passed, so none was written.")
    if not replay:
        spent = dollars(report.spent) + (" (simulated)" if is_demo and not live else "")
        warn(f"It cost {spent}. See its runs with: {chosen.hints.command('show', report.id)}")
    raise typer.Exit(0 if report.passed else 1)


def case(
    run_id: RunId,
    cases: Annotated[
        Path | None, typer.Argument(metavar="[CASES]", help="Add the case to this file. Default: print the case.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Give the case this name. Default: the run's id.")] = None,
    expect: Annotated[
        str | None,
        typer.Option(metavar="YAML", help="Say what the case expects, such as '{contains: [refunded], max_turns: 5}'."),
    ] = None,
    store: StoreLocation = None,
    json: Annotated[bool, typer.Option("--json", help="Print the case as one line of JSON.")] = False,
) -> None:
    """Write an eval case from a run.

    The results of the run's calls and the replies of the model are recorded with the case.
    """
    opened = existing_store(store)
    run_id = opened.resolve(run_id)
    draft = CaseFromRun(opened, run_id, name, expect, cases.parent if cases else Path())
    if cases:
        draft.add_to(cases)
        origin = origin_of(opened.load(run_id)) or Origin()
        source = "demo" if origin.demo else origin.agent
        command = Hints(store).command("eval", source or "FILE.py:NAME", str(cases))
        warn(f"Added the case {draft.name} to {cases}. Run it with: {command}")
    if json or not cases:
        text = draft.text(json_lines=json, inline=not cases, ascii=not stdout_is_utf8())
        say(text.removesuffix("\n"))
    if expect is None:
        warn("The case expects only that the run ends well and uses the same tools, so add what a right answer is.")
    if not draft.recording:
        warn("The run is a fork, which cannot be replayed. Record the case with: goppi eval ... --record")


def _split(values: list[str] | None) -> list[str]:
    """The names in an option that can be repeated, and whose values can have commas."""
    names = [name.strip() for value in values or () for name in value.split(",")]
    if not all(names):
        raise SetupError(f"{','.join(values or ())!r} has an empty item. Give names with commas between them.")
    return names


def _print_progress(name: str, trial: Trial, done: int, total: int) -> None:
    warn(f"[{done:>{len(str(total))}}/{total}] {'FAIL' if trial.failures else 'pass'}  {one_line(name)}")


def _print_report(report: Report) -> None:
    is_comparison = len(report.settings) > 1
    for setting in report.settings:
        say(f"\n{setting.label}" if is_comparison else "")
        _print_cases(setting, report.repeat)
        say(f"\n{summary(setting)}" + (", in a replay." if report.replay else "."))
    if is_comparison:
        say()
        rows = [
            [s.label, f"{s.passes}/{s.trials}", _interval(s.interval), dollars(s.cost), "yes" if s.passed else "no"]
            for s in sorted(report.settings, key=lambda setting: setting.cost)
        ]
        print_table(["SETTING", "PASSES", "95% INTERVAL", "COST OF THE SUITE", "PASSED"], rows)
        say(f"\nThe cheapest setting that passes: {report.cheapest}" if report.cheapest else "\nNo setting passes.")


def _print_cases(setting: SettingResult, repeat: int) -> None:
    rows = []
    for case in setting.cases:
        rate = [f"{case.passes}/{repeat}", _interval(case.interval)] if repeat > 1 else []
        figures = [
            format_measure(measure, case.measures[measure]) if case.measures else "" for measure in MEASURE_NAMES
        ]
        rows.append(["pass" if case.passed else "FAIL", *rate, *figures, case.name])
    rate_columns = ["PASSES", "95% INTERVAL"] if repeat > 1 else []
    print_table(["", *rate_columns, *map(str.upper, MEASURE_NAMES.values()), "CASE"], rows)
    for case in setting.cases:
        if case.problems or case.notes:
            say(f"\n{'' if case.passed else 'FAIL '}{case.name}\n{textwrap.indent(explanation(case), '  ')}")


def _interval(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.0%}-{bounds[1]:.0%}"
