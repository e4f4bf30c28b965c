"""`goppi check` looks for faults in an agent's definition."""

from typing import Annotated, Any

import typer

from goppi.cli.options import AsJson
from goppi.cli.terminal import one_line, print_json, say, stdout_to_stderr
from goppi.core.errors import SetupError
from goppi.text.display import counted, dollars
lazy from goppi.agent import Agent, config_of
lazy from goppi.claude.prices import Pricer
lazy from goppi.cli.agents import load_agent
lazy from goppi.reports.check import RULES, Subject, findings, worst_case
lazy from goppi.runtime.subagents import Subagent


def check(
    source: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help="The agent to check.")],
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE[:TOOL]", help="Leave out the findings of this rule. You can repeat this option."),
    ] = None,
    json: AsJson = False,
) -> None:
    """Look for faults in an agent's definition, at no cost.

    The exit code is 1 if there is a warning, and 0 if there are only notes.
    """
    ignored = set(ignore or ())
    if unknown := {item.partition(":")[0] for item in ignored} - RULES.keys():
        raise SetupError(f"There is no rule {min(unknown)!r:.80}. The rules are: {', '.join(RULES)}.")
    agent, _ = load_agent(source)
    with stdout_to_stderr():
        subject = _subject(agent)
    found = [finding for finding in findings(subject) if not ignored & {finding.rule, f"{finding.rule}:{finding.tool}"}]
    warnings = sum(finding.level == "warning" for finding in found)
    worst = worst_case(subject)
    if json:
        print_json({"agent": subject.name, "findings": found, "worst_case": worst})
    else:
        for finding in found:
            place = f"{finding.agent}.{finding.tool}" if finding.tool else finding.agent
            say(f"{finding.level} [{finding.rule}] {one_line(place)}: {one_line(finding.message, 1000)}")
        most = _worst_cost(worst.usd)
        say(f"Worst case of a run: {most} ({worst.why}). Its first request reserves {dollars(worst.first_request)}.")
        say(f"{one_line(subject.name)}: {counted(warnings, 'warning')}, {counted(len(found) - warnings, 'note')}.")
    raise typer.Exit(1 if warnings else 0)


def _worst_cost(usd: float | None) -> str:
    if usd is None:
        return "unbounded"
    return f"${usd:,.2f}" if usd >= 0.1 else dollars(usd)


def _subject(agent: Agent[Any]) -> Subject:
    """What the rules need to know about an agent. It is built here because `goppi.reports` may not import `Agent`."""
    config = config_of(agent)
    tools = agent.tools
    subagents = {name: _subject(tool.agent) for name, tool in tools.items() if isinstance(tool, Subagent)}
    pricer = Pricer(agent.model, config.options.rates)
    return Subject(agent.name, config.definition().template, pricer, agent.limits, tools, subagents)
