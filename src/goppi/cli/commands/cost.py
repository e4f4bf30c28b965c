"""`goppi cost` shows where the money went."""

from typing import Annotated

import typer

from goppi.cli.options import AsJson, RunIdOrAll, StoreLocation, existing_store, time_ago
from goppi.cli.terminal import print_json, print_table, say
from goppi.core.errors import NotFound
from goppi.core.values import DAY
from goppi.text.display import dollars
lazy from goppi.reports.cost import Comparison, Part, Report, date_of, hit_rate, of_run, of_store, summed


def cost(
    run_id: RunIdOrAll = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Count only this period, such as 1d or 30d. It starts at midnight in UTC."),
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Count only the requests that this agent itself sent.")] = None,
    on: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="Also price the same tokens on this model. You can repeat this option."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="List at most this many runs and tools.")] = 10,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Show what was spent, by run, day, agent, model and tool.

    A tool's cost includes every later turn that sent its result to the model again.
    """
    start = max(0, time_ago(since)) if since else None
    try:
        opened = existing_store(store)
    except NotFound:
        if store or run_id:
            raise
        report = Report([], [], estimated=False)  # The default store does not exist until the first run.
    else:
        if run_id:
            report = of_run(opened, opened.resolve(run_id), since=start, agent=agent, runs=limit)
        else:
            report = of_store(opened, since=start, agent=agent, runs=limit)
    comparisons = report.compare(on or ())
    if json:
        print_json(report.to_dict(on or ()))
    elif not report.spends:
        say("Nothing was spent.")
    else:
        period = f" since {date_of(start // DAY)} (UTC)" if start else ""
        _print_report(report, period, limit)
        _print_comparisons(report, comparisons)


def _print_report(report: Report, period: str, limit: int) -> None:
    def cost_and_share(cost: float) -> list[str]:
        return [dollars(cost), f"{cost / (report.cost or 1):.0%}"]

    def print_section(title: str, parts: list[Part]) -> None:
        rows = (
            [part.name, *cost_and_share(part.cost), part.usage.prompt, f"{hit_rate(part.usage):.0%}", part.usage.output]
            for part in parts
        )
        say()
        print_table([title, "cost", "share", "tokens in", "cached", "tokens out"], rows)

    note = " (an estimate)" if report.estimated else ""
    say(f"Total{period}: {dollars(report.cost, estimate=report.estimated)}{note}")
    outcome = f"saved {dollars(report.saved)}" if report.saved >= 0 else f"has cost {dollars(-report.saved)} extra"
    without = dollars(report.cost + report.saved)
    say(f"Cache: {report.cache_hit_rate:.0%} of input tokens were read from it. It {outcome} ({without} without it).")
    tools = report.by_tool
    if len(tools) > limit + 1:
        tools = [*tools[:limit], summed("(other tools)", tools[limit:])]
    print_section("tool", tools)
    print_section("model", report.by_model)
    print_section("agent", report.by_agent)
    print_section("day (UTC)", report.by_day)
    say()
    rows = ([run.name, *cost_and_share(run.cost), run.agent, run.prompt] for run in report.by_run)
    print_table(["run", "cost", "share", "agent", "prompt"], rows)


def _print_comparisons(report: Report, comparisons: list[Comparison]) -> None:
    rows = []
    for other in comparisons:
        bounds = [other.least] if other.least == other.most else [other.least, other.most]
        costs = " to ".join(dollars(cost, estimate=True) for cost in bounds)
        changes = " to ".join(f"{cost / report.cost - 1:+.0%}" for cost in bounds if report.cost)
        note = "the higher figure is for prompts that are all in the more expensive tier" if len(bounds) > 1 else ""
        rows.append([other.model, costs, changes, note])
    say()
    print_table(["the same tokens on", "cost", "change", ""], rows)
    say("These are estimates: another model counts tokens differently and takes other turns. Try it with goppi eval.")
