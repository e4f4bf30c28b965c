"""Commands that run an agent."""

import re
from functools import partial
from itertools import takewhile
from typing import Annotated, Any

import typer

from goppi.cli.options import AsJson, BaseUrl, Model, RunId, Seconds, StorePath, Turns, Usd
from goppi.cli.terminal import warn
from goppi.core.errors import SetupError
from goppi.core.limits import Limits

Source = Annotated[
    str | None, typer.Argument(metavar="[FILE.py:NAME]", help="The agent. Default: that of the earlier run.")
]
After = Annotated[str | None, typer.Option(metavar="ID", help="Continue the conversation of this run, with its agent.")]


def run(
    words: Annotated[
        list[str], typer.Argument(metavar="[FILE.py:NAME] PROMPT", help="A prompt of - is read from stdin.")
    ],
    after: After = None,
    run_id: Annotated[str | None, typer.Option(help="Name the run. If it exists, it is resumed or shown.")] = None,
    context: Annotated[str | None, typer.Option(help="Changing text, placed behind the cached prefix.")] = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Run an agent on a prompt.

    With no agent named, one that can read and search the current folder answers.
    """
    from goppi.cli.choosing import choose_agent
    from goppi.cli.driving import drive, report
    from goppi.cli.prompts import read_prompt

    if len(words) > 2:
        raise SetupError("Give [FILE.py:NAME] PROMPT, with the prompt in quotes.")
    if len(words) == 1 and re.fullmatch(r"\S+\.py(:\w+)?|(?a:[\w.]+:[a-zA-Z_]\w*)", words[0]):
        raise SetupError(f"Give a prompt after {words[0]}, or - to read it from standard input.")
    source, limits = words[0] if len(words) == 2 else None, _limits(turns, usd, seconds)
    with choose_agent(source, after, model=model, base_url=base_url, store=store, limits=limits) as chosen:
        prompt = read_prompt() if words[-1] == "-" else words[-1]
        begin = partial(chosen.agent.run, prompt, after=chosen.earlier, run_id=run_id, context=context)
        if run_id and limits.given:  # The run may exist, with other limits.
            chosen.agent.submit(prompt, after=chosen.earlier, run_id=run_id, context=context)
            begin = partial(chosen.agent.resume, run_id, limits=limits)
        report(chosen, drive(chosen, begin, json=json), json=json)


def chat(
    source: Source = None,
    after: After = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
) -> None:
    """Talk to an agent.

    Each message is a run that continues the one before, with limits of its own. End with Ctrl-D or /exit.
    """
    from goppi.cli import views
    from goppi.cli.choosing import choose_agent
    from goppi.cli.driving import EXIT_CODES, drive, report
    from goppi.cli.prompts import chat_lines
    from goppi.cli.signals import INTERRUPTED

    limits, code = _limits(turns, usd, seconds), 0
    with choose_agent(source, after, model=model, base_url=base_url, store=store, limits=limits) as chosen:
        last = chosen.earlier
        try:
            for line in filter(None, takewhile("/exit".__ne__, chat_lines())):
                result = drive(chosen, partial(chosen.agent.run, line, after=last))
                if result.status == "waiting":
                    report(chosen, result)
                warn(views.status_line(result))
                code = EXIT_CODES[result.status] or code
                # A message that the API refuses would spoil every later one.
                last = result.id if result.turns and result.reason != "refusal" else last
        except KeyboardInterrupt:
            warn("")
            code = INTERRUPTED
    if last:
        named = [source] if source and last == chosen.earlier else []
        warn(f"Continue with: {chosen.hints.command('chat', *named, '--after', last)}")
    raise typer.Exit(code)


def resume(
    run_id: RunId,
    source: Source = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    model: Model = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Continue an interrupted, waiting, stopped or failed run.

    Name the agent if the run was started from Python.
    """
    from goppi.cli.choosing import choose_agent
    from goppi.cli.driving import drive, report

    limits = _limits(turns, usd, seconds)
    with choose_agent(source, run_id, resumes=True, model=model, base_url=base_url, store=store) as chosen:
        begin = partial(chosen.agent.resume, chosen.earlier or run_id, limits=limits)
        report(chosen, drive(chosen, begin, json=json), json=json)


def fork(
    run_id: RunId,
    turn: Annotated[int, typer.Argument(metavar="TURN", help="How many turns to keep.")],
    source: Source = None,
    prompt: Annotated[str | None, typer.Option(help="A message to add at that point.")] = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Start a new run from the first turns of another.

    It uses the agent as it is now. Repeating an effect of the other run needs approval.
    """
    from goppi.cli.choosing import choose_agent
    from goppi.cli.driving import drive, report

    limits = _limits(turns, usd, seconds)
    with choose_agent(source, run_id, model=model, base_url=base_url, store=store, limits=limits) as chosen:
        begin = partial(chosen.agent.fork, chosen.earlier or run_id, turn, prompt)
        report(chosen, drive(chosen, begin, json=json), json=json)


def demo(
    live: Annotated[bool, typer.Option("--live", help="Use Claude, with your key and at your cost.")] = False,
    base_url: BaseUrl = None,
    model: Model = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Watch a support agent handle a ticket; no key is needed.

    The ticket is in Korean, about a card that was charged twice. The model is scripted and the tools are real.
    """
    from goppi.cli.asking import approve_unattended
    from goppi.cli.choosing import choose_agent
    from goppi.cli.driving import drive, report
    from goppi.cli.origins import Origin

    origin = Origin(demo=True, live=live)
    with choose_agent(None, None, origin=origin, model=model, base_url=base_url, store=store) as chosen:
        assert chosen.demo
        begin = partial(chosen.agent.run, chosen.demo.open_ticket())
        result = drive(chosen, begin, json=json, decide=approve_unattended)
        warn(f"\n{chosen.demo.outcome()}\nSee the whole run with: {chosen.hints.command('show', result.id)}")
        report(chosen, result, json=json)


def _limits(turns: int | None, usd: float | None, seconds: float | None) -> Limits:
    options = {"turns": turns, "usd": usd, "seconds": seconds}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not 0 < value < float("inf"):
            raise SetupError(f"--{name} must be a number above zero.")
    return Limits(**given)
