"""The pure rules for calls: which one goes next, and the phases that a call passes."""

import pytest

from goppi.agent import config_of
from goppi.core import entries as e
from goppi.core.calls import CallKind, RunAlone, RunTogether, WaitForRunning, next_call
from goppi.core.state import State
from goppi.testing import call

KINDS = {
    "r": CallKind(is_read=True, is_subagent=False, may_need_approval=False),
    "a": CallKind(is_read=True, is_subagent=False, may_need_approval=True),
    "w": CallKind(is_read=False, is_subagent=False, may_need_approval=False),
    "s": CallKind(is_read=True, is_subagent=True, may_need_approval=False),
    "S": CallKind(is_read=False, is_subagent=True, may_need_approval=False),
}


def state_with(calls):
    """Each call is a letter of `KINDS` and its argument. Its id is its position."""
    blocks = [
        {"type": "tool_use", "id": str(position), "name": word[0], "input": {"task": word[1:]}}
        for position, word in enumerate(calls.split())
    ]
    prompt = [{"type": "text", "text": "Go"}]
    return State(
        [
            e.Started(at=0, run_id="run", agent="agent", model="m", setup="", limits={}, prompt=prompt),
            e.Asked(at=0, max_tokens=1, reserved=0),
            e.Replied(
                at=0,
                verdict="calls",
                stop_reason="tool_use",
                content=blocks,
                usage=e.Usage(),
                cost=0,
                seconds=0,
                context_tokens=1,
                model="m",
            ),
        ]
    )


@pytest.mark.parametrize(
    ("calls", "running", "expected"),
    [
        ("r r w r", "", "start 0 1"),
        ("r r w r", "0", "start 1"),
        ("r r w r", "0 1", "wait"),
        ("w r", "", "alone 0"),
        ("r a r", "0", "start 1 2"),
        ("r r", "0 1", "nothing"),
        ("s r", "0", "start 1"),
        ("S1 r", "0", "wait"),
        ("r S1 S2 r", "", "start 0 1 2"),
        ("S1 S2", "0", "start 1"),
        ("s w", "0", "wait"),
    ],
)
def test_which_call_goes_next(calls, running, expected):
    match next_call(state_with(calls), set(running.split()), lambda call: KINDS[call.name]):
        case RunTogether(together):
            found = "start " + " ".join(call.id for call in together)
        case RunAlone(call):
            found = f"alone {call.id}"
        case WaitForRunning():
            found = "wait"
        case None:
            found = "nothing"
    assert found == expected


@pytest.mark.parametrize(
    ("decide", "phases"),
    [
        ("approve", ["new", "awaiting_approval", "approved", "started", "finished"]),
        ("deny", ["new", "awaiting_approval", "decided", "finished"]),
    ],
)
def test_the_phases_of_a_call_that_needs_approval(scripted, desk, decide, phases):
    agent, _ = scripted([call("refund", amount=5), "Done"], tools=desk)
    run = agent.run("Refund")
    assert run.pending[0].phase == "awaiting_approval"
    getattr(agent, decide)(run.id, run.pending[0].id)
    agent.resume(run.id)
    state = State()
    seen = []
    for entry in config_of(agent).writer().store.entries(run.id):
        state.apply(entry)
        seen += [call.phase for call in state.calls.values()]
    assert list(dict.fromkeys(seen)) == phases
