"""Commands that run an agent."""

import re
import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from goppi.cli.options import (
    AsJson,
    BaseUrl,
    Model,
    RunId,
    Seconds,
    StorePath,
    Turns,
    Usd,
    existing_store,
    store_option,
)
from goppi.cli.terminal import ask, is_interactive, say, warn
from goppi.core.entries import Started
from goppi.core.errors import SetupError
from goppi.core.limits import Limits

if TYPE_CHECKING:
    from goppi.agent import Agent
    from goppi.core.run import Call, Run

Source = Annotated[str | None, typer.Argument(metavar="[FILE.py:NAME]", help="The agent.")]
After = Annotated[str | None, typer.Option(metavar="ID", help="Continue the conversation of this run.")]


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
    """Run an agent on a prompt."""
    from goppi.cli.driving import drive, report

    if len(words) > 2:
        raise SetupError("Give [FILE.py:NAME] PROMPT, with the prompt in quotes.")
    if len(words) == 1 and re.fullmatch(r"\S+\.py(:\w+)?", words[0]):
        raise SetupError(f"Give a prompt after {words[0]}.")
    agent = _agent(words[0] if len(words) == 2 else None, _limits(turns, usd, seconds), model, base_url, store)
    prompt = _read_stdin() if words[-1] == "-" else words[-1]
    earlier = _resolve(agent, after)
    result = drive(
        agent,
        lambda progress: agent.run(prompt, after=earlier, run_id=run_id, context=context, on_event=progress),
        shows_text=sys.stderr.isatty(),
    )
    report(agent, result, json=json)


def chat(
    source: Source = None,
    after: After = None,
    model: Model = None,
    turns: Turns = None,
    usd: Usd = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
) -> None:
    """Talk to an agent. Each message is a run that continues the one before; end with Ctrl-D or /exit."""
    from goppi.cli import views
    from goppi.cli.driving import drive, report

    agent = _agent(source, _limits(turns, usd, None), model, base_url, store)
    last, live = _resolve(agent, after), sys.stdout.isatty()
    while (line := ask("> " if is_interactive() else "")) not in (None, "/exit"):
        if not line:
            continue
        result = drive(agent, partial(_send, agent, line, last), shows_text=live)
        if result.status == "waiting":
            report(agent, result, json=False)
        if result.status == "done" and not live:
            say(result.text)
        warn(f"[{views.status_line(result)}]")
        # A message that the API refuses would spoil every later one.
        last = result.id if result.turns and result.reason != "refusal" else last
    if last:
        warn(f"Continue with: goppi chat {f'{source} ' if source else ''}--after {last}")


def _send(agent: "Agent[Any]", line: str, after: str | None, progress: Any) -> "Run[Any]":
    return agent.run(line, after=after, on_event=progress)


def resume(
    run_id: RunId,
    source: Source = None,
    turns: Turns = None,
    usd: Usd = None,
    seconds: Seconds = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Continue an interrupted, waiting, stopped or failed run. Name the agent if the CLI did not start the run."""
    from goppi.cli.driving import drive, report

    with ExitStack() as stack:
        agent, run_id = _agent_of(stack, run_id, source, None, base_url, store)
        limits = _limits(turns, usd, seconds)
        result = drive(agent, lambda p: agent.resume(run_id, limits=limits, on_event=p), shows_text=sys.stderr.isatty())
    report(agent, result, json=json)


def fork(
    run_id: RunId,
    turn: Annotated[int, typer.Argument(help="How many turns to keep.")],
    source: Source = None,
    prompt: Annotated[str | None, typer.Option(help="A message to add at that point.")] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Start a new run from the first turns of another, with today's agent."""
    from goppi.cli.driving import drive, report

    with ExitStack() as stack:
        agent, run_id = _agent_of(stack, run_id, source, model, base_url, store)
        result = drive(agent, lambda p: agent.fork(run_id, turn, prompt, on_event=p), shows_text=sys.stderr.isatty())
    report(agent, result, json=json)


def demo(
    live: Annotated[bool, typer.Option("--live", help="Use Claude, with your key and at your cost.")] = False,
    base_url: BaseUrl = None,
    model: Model = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """A support agent handles a Korean ticket about a card that was charged twice."""
    from goppi.cli.driving import ask_person, drive, report
    from goppi.demo import Demo

    def approve_unattended(agent: "Agent[Any]", run: "Run[Any]", call: "Call") -> bool:
        if call.needs == "approval":
            warn(f"  There is no terminal to ask, so the demo approves its own call of {call.name}.")
            agent.approve(run.id, call.id, "no terminal", by="goppi demo")
        return call.needs == "approval"

    with Demo(live=live, base_url=base_url, model=model, store=store) as desk:
        agent, prompt = desk.agent, desk.open_ticket()
        warn(f"{desk.notice}\n\n{prompt}")
        decide = ask_person if is_interactive() else approve_unattended
        result = drive(agent, lambda progress: agent.run(prompt, on_event=progress), decide=decide)
        warn(f"\n{desk.outcome()}\nSee the whole run with: goppi show {result.id}{store_option(store)}")
    report(agent, result, json=json)


def _limits(turns: int | None, usd: float | None, seconds: float | None) -> Limits:
    given: dict[str, Any] = {"turns": turns, "usd": usd, "seconds": seconds}
    return Limits(**{name: value for name, value in given.items() if value is not None})


def _agent(
    source: str | None, limits: Limits, model: str | None, base_url: str | None, store: str | None
) -> "Agent[Any]":
    from goppi.cli.loading import DEFAULT_AGENT, load_agent

    agent = load_agent(source or DEFAULT_AGENT)
    changes: dict[str, Any] = {"model": model, "base_url": base_url, "store": store}
    changes["limits"] = agent.limits.updated(limits.given) if limits.given else None
    changes = {name: value for name, value in changes.items() if value is not None}
    return agent.replace(**changes) if changes else agent


def _agent_of(
    stack: ExitStack, run_id: str, source: str | None, model: str | None, base_url: str | None, store: str | None
) -> "tuple[Agent[Any], str]":
    """The agent that is named, or else the one that the run was started with, and the run's whole id."""
    if not source:
        opened = existing_store(store)
        run_id = opened.resolve(run_id)
        started = opened.load(run_id).entries[0]
        assert isinstance(started, Started)
        if not started.source:
            raise SetupError(f"Run {run_id} was started from Python; name its agent too, as FILE.py:NAME.")
        source = started.source
        if source.startswith("demo:"):
            from goppi.demo import Demo

            return stack.enter_context(Demo.from_source(source, store=store)).agent, run_id
    agent = _agent(source, Limits(), model, base_url, store)
    return agent, _resolve(agent, run_id) or run_id


def _resolve(agent: "Agent[Any]", prefix: str | None) -> str | None:
    return prefix and existing_store(agent.store).resolve(prefix)


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"The prompt on standard input must be UTF-8: {error}") from None
