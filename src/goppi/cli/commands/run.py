"""`goppi run`, and the other commands that run an agent in the foreground: `chat`, `resume`, `fork` and `demo`."""

import re
from functools import partial
from typing import Annotated, Any

import typer

from goppi.cli.options import AsJson, BaseUrl, RunId, StoreLocation
from goppi.cli.terminal import read_chat_line, read_prompt, warn
from goppi.core.errors import SetupError
from goppi.core.limits import Limits
lazy from goppi.cli.agents import choose_agent
lazy from goppi.cli.foreground import EXIT_CODES, run_in_foreground, summarise_and_exit
lazy from goppi.cli.format import status_line
lazy from goppi.cli.origin import Origin

Source = Annotated[
    str | None,
    typer.Argument(metavar="[FILE.py:NAME]", help="The agent to run. Default: the agent of the earlier run."),
]
After = Annotated[str | None, typer.Option(metavar="ID", help="Continue the conversation of this run, with its agent.")]
Model = Annotated[str | None, typer.Option(help="Use this model instead of the agent's own.")]
Turns = Annotated[int | None, typer.Option(help="Stop the run after this many turns.")]
Usd = Annotated[float | None, typer.Option(help="Spend at most this many US dollars on the run.")]
Seconds = Annotated[float | None, typer.Option(help="Stop the run after it has worked for this many seconds.")]


def run(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[FILE.py:NAME] PROMPT", help="The agent and its prompt. Give - to read the prompt from stdin."
        ),
    ],
    after: After = None,
    run_id: Annotated[
        str | None, typer.Option(help="Give the run this id. If that run exists, it is resumed or shown.")
    ] = None,
    context: Annotated[
        str | None, typer.Option(help="Add text that changes from run to run. It does not break the prompt cache.")
    ] = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Run an agent on a prompt.

    If you name no agent, the default agent answers. It can read and search the current folder.
    """
    if len(words) > 2:
        raise SetupError("Give [FILE.py:NAME] PROMPT, with the prompt in quotes.")
    if len(words) == 1 and re.fullmatch(r"\S+\.py(:\w+)?|(?a:[\w.]+:[a-zA-Z_]\w*)", words[0]):
        raise SetupError(f"Give a prompt after {words[0]}, or - to read it from standard input.")
    source = words[0] if len(words) == 2 else None
    limits = _limits(turns, usd, seconds)
    with choose_agent(source, earlier_id=after, model=model, base_url=base_url, store=store, limits=limits) as chosen:
        prompt = read_prompt() if words[-1] == "-" else words[-1]
        if run_id and limits.given:
            # The run may exist already with other limits, and only `resume` replaces them.
            chosen.agent.submit(prompt, after=chosen.earlier_id, run_id=run_id, context=context)
            begin = partial(chosen.agent.resume, run_id, limits=limits)
        else:
            begin = partial(chosen.agent.run, prompt, after=chosen.earlier_id, run_id=run_id, context=context)
        summarise_and_exit(chosen, run_in_foreground(chosen, begin, json=json), json=json)


def chat(
    source: Source = None,
    after: After = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StoreLocation = None,
) -> None:
    """Talk to an agent.

    Each message starts a run that continues the conversation. The limits apply to each run separately.
    To end the chat, press Ctrl-D or type /exit.
    """
    limits = _limits(turns, usd, seconds)
    with choose_agent(source, earlier_id=after, model=model, base_url=base_url, store=store, limits=limits) as chosen:
        last_id = chosen.earlier_id
        exit_code = 0

        def say_how_to_continue() -> None:
            if last_id:
                named = [source] if source and last_id == chosen.earlier_id else []
                warn(f"Continue with: {chosen.hints.command('chat', *named, '--after', last_id)}")

        while True:
            try:
                line = read_chat_line()
            except KeyboardInterrupt:
                warn("")
                say_how_to_continue()
                raise
            if line in (None, "/exit"):
                break
            if not line:
                continue
            run = run_in_foreground(chosen, partial(chosen.agent.run, line, after=last_id))
            if run.status == "waiting":
                summarise_and_exit(chosen, run)
            warn(status_line(run))
            exit_code = EXIT_CODES[run.status] or exit_code
            # A refused message is left out of the conversation, because every later request would be refused too.
            if run.turns and run.reason != "refusal":
                last_id = run.id
        say_how_to_continue()
    raise typer.Exit(exit_code)


def resume(
    run_id: RunId,
    source: Source = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    model: Model = None,
    base_url: BaseUrl = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Continue an interrupted, waiting, stopped or failed run.

    If the run was started from Python, also name its agent.
    """
    limits = _limits(turns, usd, seconds)
    with choose_agent(source, earlier_id=run_id, is_resume=True, model=model, base_url=base_url, store=store) as chosen:
        begin = partial(chosen.agent.resume, chosen.earlier_id or run_id, limits=limits)
        summarise_and_exit(chosen, run_in_foreground(chosen, begin, json=json), json=json)


def fork(
    run_id: RunId,
    turn: Annotated[int, typer.Argument(metavar="TURN", help="Keep this many turns of that run.")],
    source: Source = None,
    prompt: Annotated[str | None, typer.Option(help="Add this message after the turns that are kept.")] = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Start a new run from the first turns of another.

    The new run uses the agent's current code. A call that repeats an effect of the other run needs approval.
    """
    limits = _limits(turns, usd, seconds)
    with choose_agent(source, earlier_id=run_id, model=model, base_url=base_url, store=store, limits=limits) as chosen:
        begin = partial(chosen.agent.fork, chosen.earlier_id or run_id, turn, prompt)
        summarise_and_exit(chosen, run_in_foreground(chosen, begin, json=json), json=json)


def demo(
    live: Annotated[bool, typer.Option("--live", help="Use Claude. This needs your key, and costs money.")] = False,
    base_url: BaseUrl = None,
    model: Model = None,
    store: StoreLocation = None,
    json: AsJson = False,
) -> None:
    """Watch a support agent handle a ticket, without an API key.

    The ticket is in Korean, about a card that was charged twice. The model is scripted and the tools are real.
    """
    with choose_agent(origin=Origin(demo=True, live=live), model=model, base_url=base_url, store=store) as chosen:
        assert chosen.demo
        begin = partial(chosen.agent.run, chosen.demo.open_ticket())
        run = run_in_foreground(chosen, begin, json=json, is_demo=True)
        warn(f"\n{chosen.demo.outcome()}\nSee the whole run with: {chosen.hints.command('show', run.id)}")
        summarise_and_exit(chosen, run, json=json)


def _limits(turns: int | None, usd: float | None, seconds: float | None) -> Limits:
    options = {"turns": turns, "usd": usd, "seconds": seconds}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not 0 < value < float("inf"):
            raise SetupError(f"--{name} must be a number above zero.")
    return Limits(**given)
