"""Commands that report on cost and on an agent's definition, and that export spans."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from goppi.cli.options import AgentName, AsJson, StorePath, existing_store, time_ago
from goppi.cli.terminal import one_line, print_json, say, stdout_to_stderr, table
from goppi.core.errors import NotFound, SetupError
from goppi.text.display import counted, dollars

if TYPE_CHECKING:
    from goppi.agent import Agent
    from goppi.reports.check import Subject
    from goppi.reports.cost import Comparison, Part, Report

AnyRun = Annotated[str | None, typer.Argument(metavar="[ID]", help="One run with its children; all by default.")]


def cost(
    run_id: AnyRun = None,
    since: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only the last 1d, 30d..., from the start of that day in UTC.")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's own requests.")] = None,
    on: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="Price the same tokens on this model. May be repeated.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The most runs and tools to list.")] = 10,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Show dollars by run, day, agent, model and tool.

    A tool is charged for its result in every later turn that carried it.
    """
    from goppi.core.values import DAY
    from goppi.reports.cost import Report, date_of, of_run, of_store

    start = max(0, time_ago(since)) if since else None
    try:
        opened = existing_store(store)
    except NotFound:
        if store or run_id:
            raise
        report = Report([], [], estimated=False)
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
        _print_cost(report, f" since {date_of(start // DAY)} (UTC)" if start else "", limit)
        _print_comparisons(report, comparisons)


def _print_cost(report: "Report", period: str, limit: int) -> None:
    from goppi.reports.cost import hit_rate, summed

    def money(cost: float) -> list[str]:
        return [dollars(cost), f"{cost / (report.cost or 1):.0%}"]

    def section(title: str, parts: "list[Part]") -> None:
        say()
        table(
            [title, "cost", "share", "tokens in", "cached", "tokens out"],
            ([p.name, *money(p.cost), p.usage.prompt, f"{hit_rate(p.usage):.0%}", p.usage.output] for p in parts),
        )

    note = " (an estimate)" if report.estimated else ""
    say(f"Total{period}: {dollars(report.cost, estimate=report.estimated)}{note}")
    outcome = f"saved {dollars(report.saved)}" if report.saved >= 0 else f"has cost {dollars(-report.saved)} extra"
    without = dollars(report.cost + report.saved)
    say(f"Cache: {report.cache_hit_rate:.0%} of input tokens were read from it. It {outcome} ({without} without it).")
    tools = report.by_tool
    section("tool", [*tools[:limit], summed("(other tools)", tools[limit:])] if len(tools) > limit + 1 else tools)
    section("model", report.by_model)
    section("agent", report.by_agent)
    section("day (UTC)", report.by_day)
    say()
    table(
        ["run", "cost", "share", "agent", "prompt"],
        ([r.name, *money(r.cost), r.agent, r.prompt] for r in report.by_run),
    )


def _print_comparisons(report: "Report", comparisons: "list[Comparison]") -> None:
    def row(other: "Comparison") -> list[str]:
        ends = list(dict.fromkeys([other.least, other.most]))
        changes = [f"{cost / report.cost - 1:+.0%}" for cost in ends if report.cost]
        note = "the higher if every prompt were in its dearer tier" if len(ends) > 1 else ""
        return [other.model, " to ".join(dollars(cost, estimate=True) for cost in ends), " to ".join(changes), note]

    say()
    table(["the same tokens on", "cost", "change", ""], map(row, comparisons))
    say("These are estimates: another model counts tokens differently and takes other turns. Try it with goppi eval.")


def check(
    source: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help="The agent.")],
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE[:TOOL]", help="Leave out these findings. May be repeated.")
    ] = None,
    json: AsJson = False,
) -> None:
    """Look for faults in an agent's definition, without spending anything.

    Exits 1 if there is a warning, and 0 if there are only notes.
    """
    from goppi.cli.loading import load_agent
    from goppi.reports.check import RULES, findings, worst_case

    ignored = set(ignore or ())
    if unknown := {item.partition(":")[0] for item in ignored} - RULES.keys():
        raise SetupError(f"There is no rule {min(unknown)!r:.80}. The rules: {', '.join(RULES)}.")
    agent, _ = load_agent(source)
    with stdout_to_stderr():
        subject = _subject(agent)
    found = [each for each in findings(subject) if not ignored & {each.rule, f"{each.rule}:{each.tool}"}]
    warnings, worst = sum(each.level == "warning" for each in found), worst_case(subject)
    if json:
        print_json({"agent": subject.name, "findings": found, "worst_case": worst})
    else:
        for each in found:
            place = f"{each.agent}.{each.tool}" if each.tool else each.agent
            say(f"{each.level} [{each.rule}] {one_line(place)}: {one_line(each.message, 1000)}")
        most = "unbounded" if worst.usd is None else f"${worst.usd:,.{2 if worst.usd >= 0.1 else 4}f}"
        say(f"Worst case of a run: {most} ({worst.why}). Its first request sets aside {dollars(worst.first_request)}.")
        say(f"{one_line(subject.name)}: {counted(warnings, 'warning')}, {counted(len(found) - warnings, 'note')}.")
    raise typer.Exit(1 if warnings else 0)


def _subject(agent: "Agent[Any]") -> "Subject":
    from goppi.agent import config_of
    from goppi.claude.prices import Pricer
    from goppi.reports.check import Subject
    from goppi.runtime.subagents import Subagent

    tools = agent.tools
    subagents = {name: _subject(tool.agent) for name, tool in tools.items() if isinstance(tool, Subagent)}
    pricer = Pricer(agent.model, config_of(agent).options.rates)
    return Subject(agent.name, config_of(agent).definition().template, pricer, agent.limits, tools, subagents)


def export(
    run_id: AnyRun = None,
    endpoint: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Default: OTEL_EXPORTER_OTLP_ENDPOINT, else http://localhost:4318."),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="AGE", help="Only what ended in the last 12h, 30d...")] = None,
    agent: AgentName = None,
    content: Annotated[bool, typer.Option("--content", help="Also prompts, replies, arguments and results.")] = False,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Send stored runs to an OTLP/HTTP receiver, as OpenTelemetry spans."""
    from goppi import otel

    if run_id and agent:
        raise SetupError("Give an ID or --agent, not both.")
    opened, start = existing_store(store), time_ago(since) if since else 0
    ids = [opened.resolve(run_id)] if run_id else [r.id for r in opened.runs(agent=agent) if r.updated_at >= start]
    sent = otel.export(opened, reversed(ids), endpoint, since=start, content=content)
    if json:
        print_json({"spans": sent})
    else:
        say(f"Sent {counted(sent, 'span')}.")
