"""Real support conversations, from the folder that GOPPI_WORKLOADS names, meet no guard that they should not."""

import json
import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from helpdesk import outcomes

from goppi import Agent, Run, RunError, Tool
from goppi.testing import ScriptedModel, call

FOLDER = os.environ.get("GOPPI_WORKLOADS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="GOPPI_WORKLOADS is not set")
READS = ("get_", "search_", "list_", "calculate", "think")
TOO_LONG, REPEATS_A_BOOKING = "2-1", "8-1"


@dataclass
class Played:
    recorded: list[dict]  # The conversation's calls.
    made: list[dict] = field(default_factory=list)  # Those that reached their tool.
    runs: list[Run] = field(default_factory=list)

    @property
    def missed(self):
        return [step["call"] for step in self.recorded if not any(step is made for made in self.made)]


def play(system, names, steps):
    """The model says what was recorded, whatever it is told, and each tool gives its recorded result."""
    played, left = Played([step for step in steps if "call" in step]), deque(steps)
    current = None

    def reply(request):
        nonlocal current
        if not left or "user" in left[0]:  # Some recordings end on a call.
            return "Goodbye."
        current = left.popleft()
        if "call" not in current:
            return current["text"]
        return [*filter(None, [current["text"]]), call(current["call"], **current["input"])]

    def execute(name, input):
        assert (name, input) == (current["call"], current["input"])
        played.made.append(current)
        return current["result"]

    definitions = [{"name": name, "input_schema": {"type": "object", "additionalProperties": True}} for name in names]
    tools = Tool.from_definitions(definitions, execute, {name: "read" for name in names if name.startswith(READS)})
    with ScriptedModel(reply, keeps_requests=False) as model:
        agent = Agent(system=system, tools=tools, client=model)
        while left and all(run.status == "done" for run in played.runs):
            try:
                played.runs.append(agent.run(left.popleft()["user"], after=played.runs[-1] if played.runs else None))
            except RunError as error:
                played.runs.append(error.run)
    return played


@pytest.fixture
def airline():
    """A function that plays the conversation with an id, and all the ids."""
    workload = json.loads(Path(FOLDER, "airline.json").read_text(encoding="utf-8"))
    steps = {conversation["id"]: conversation["steps"] for conversation in workload["conversations"]}
    names = sorted({step["call"] for each in steps.values() for step in each if "call" in step})
    return lambda id: play(workload["system"], names, steps[id]), list(steps)


def test_every_recorded_call_is_made_at_default_settings(airline):
    play_one, ids = airline
    assert len(ids) == 100
    problems = {}
    for id in sorted(set(ids) - {TOO_LONG, REPEATS_A_BOOKING}):
        played = play_one(id)
        endings = {(run.status, run.reason) for run in played.runs} - {("done", None)}
        not_ok = {outcome for run in played.runs for outcome in outcomes(run)} - {"ok"}
        if played.made != played.recorded or endings or not_ok:
            problems[id] = (played.missed, endings, not_ok)
    assert problems == {}


def test_a_message_that_takes_over_25_turns_meets_the_limit_on_turns(airline):
    played = airline[0](TOO_LONG)
    *earlier, last = played.runs
    assert {run.status for run in earlier} == {"done"}
    assert (last.status, last.reason, outcomes(last)) == ("stopped", "turns", ["ok"] * 25)
    assert played.made == played.recorded[:-1]


def test_a_failed_booking_that_is_repeated_is_held_once(airline):
    played = airline[0](REPEATS_A_BOOKING)
    bookings = [each for turn in played.runs[-1].turns for each in turn.calls if each.name == "book_reservation"]
    assert [booking.outcome for booking in bookings] == ["ok", "held", "ok"]
    assert played.missed == ["book_reservation"]
    assert {run.status for run in played.runs} == {"done"}
