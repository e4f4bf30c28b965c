import asyncio

import pytest
from helpdesk import outcomes

from goppi import Agent, Conflict, Deny, Hooks, Limits, RunError, SetupError, tool
from goppi.testing import call

NUMBER = "900101-1234567"


def no_numbers(_, run):
    if NUMBER in run.prompt:
        raise Deny("주민등록번호는 보낼 수 없습니다")


def denied(action, *args, **options):
    with pytest.raises(RunError) as stopped:
        action(*args, **options)
    assert stopped.value.run.reason == "denied"
    return stopped.value.run


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.glob(".goppi/runs.db*") if file.is_file())


def test_an_owner_gets_neither_the_run_nor_the_history_of_another(scripted):
    agent, _ = scripted(["For Alice"])
    run = agent.run("Report", run_id="daily", owner="alice")
    for attempt in (agent.run, agent.submit):
        for prompt, options in [
            ("Report", {"run_id": "daily"}),
            ("Guess", {"run_id": "daily"}),
            ("Hi", {"after": run}),
        ]:
            with pytest.raises(Conflict, match="another owner") as conflict:
                attempt(prompt, owner="bob", **options)
            assert "alice" not in str(conflict.value)
    assert agent.map(["Hi"], after=run, owner="bob")[0].reason == "not_started"
    assert agent.run("Report", run_id="daily", owner="alice") == run


def test_a_run_with_no_owner_can_be_continued_for_anyone(scripted):
    agent, _ = scripted(["Shared", "A", "B"])
    shared = agent.run("Read the manual")
    assert [agent.run("Hi", after=shared, owner=name).owner for name in ("alice", "bob")] == ["alice", "bob"]


def test_a_tool_forks_only_for_its_own_owner(scripted):
    other, _ = scripted(["Shared", "Private", "Forked"], name="other")
    shared, private = other.run("Hi"), other.run("Hi", owner="alice")

    @tool(effect="read")
    def branch(run_id: str):
        return other.fork(run_id, 1, "More").owner

    agent, _ = scripted([call("branch", run_id=shared.id), call("branch", run_id=private.id), "Done"], tools=[branch])
    first, second = (turn.calls[0].text for turn in agent.run("Go", owner="bob").turns[:2])
    assert first == "bob" and "another owner" in second


@pytest.mark.parametrize("way", ["run", "after", "submit", "fork", "map"])
def test_a_prompt_that_before_run_denies_is_neither_stored_nor_sent(scripted, tmp_path, way):
    agent, model = scripted(["Hello", "Sure"], hooks=Hooks(before_run=no_numbers))
    first, prompt, context = agent.run("Hi"), f"내 번호는 {NUMBER}", {"context": f"Signed in as {NUMBER}"}
    run = {
        "run": lambda: denied(agent.run, prompt, **context),
        "after": lambda: denied(agent.run, prompt, after=first, **context),
        "submit": lambda: agent.submit(prompt, after=first, **context),
        "fork": lambda: denied(agent.fork, first.id, 1, prompt),
        "map": lambda: agent.map([prompt], **context)[0],
    }[way]()
    assert (run.status, run.reason, run.prompt) == ("stopped", "denied", "")
    with pytest.raises(Conflict, match="send the prompt again"):
        agent.resume(run.id)
    assert agent.run("Then help me without it", after=run).text == "Sure"
    assert NUMBER not in repr(model.requests) and NUMBER.encode() not in stored_bytes(tmp_path)


def test_a_denied_prompt_can_be_sent_again_under_its_id(scripted):
    closed = [True, True]

    def opening_hours(*_):
        if closed and closed.pop():
            raise Deny("We are closed.")

    agent, model = scripted(["Hello"], hooks=Hooks(before_run=opening_hours))
    for _ in range(2):
        denied(agent.run, "Hi", run_id="r", context="Monday")
    run = agent.run("Hi", run_id="r", context="Monday")
    assert (run.text, run.prompt, model.requests[0].prompt) == ("Hello", "Hi", "Monday\nHi")
    assert agent.run("Hi", run_id="r") == run
    with pytest.raises(Conflict, match="another prompt"):
        agent.run("Bye", run_id="r")


def test_neither_a_fork_nor_the_next_message_carries_a_prompt_that_before_model_denied(scripted):
    agent, model = scripted(["Sure", "Sure"], hooks=Hooks(before_model=no_numbers))
    run = denied(agent.run, f"내 번호는 {NUMBER}")
    agent.fork(run.id, 0, "Then without it")
    agent.run("Then without it", after=run)
    assert [request.prompt for request in model.requests] == ["Then without it"] * 2


def test_a_denied_prompt_can_be_submitted_again_but_not_forked(scripted):
    agent, _ = scripted(["Hello"], hooks=Hooks(before_run=no_numbers))
    assert [agent.submit(NUMBER, run_id="r").reason for _ in range(2)] == ["denied"] * 2
    with pytest.raises(SetupError, match="give the fork a prompt"):
        agent.fork("r", 0)
    agent.submit("Hi", run_id="r")
    assert agent.resume("r").text == "Hello"


def test_the_deadline_holds_while_before_run_looks_at_a_new_prompt(scripted):
    async def hangs(*_):
        await asyncio.Event().wait()

    with pytest.raises(RunError, match="reached its limit"):
        scripted([], hooks=Hooks(before_run=hangs), limits=Limits(seconds=0.05))[0].run("Go")


def test_after_model_is_asked_again_if_the_run_was_cut_off_before_it_answered(scripted, desk):
    asked = []

    async def slow_then_denies(*_):
        asked.append(1)
        if len(asked) == 1:
            await asyncio.to_thread(agent.cancel, "r")
            await asyncio.Event().wait()
        raise Deny("No.")

    agent, _ = scripted([call("add_note", text="x")], tools=desk, hooks=Hooks(after_model=slow_then_denies))
    with pytest.raises(RunError, match="cancelled"):
        agent.run("Go", run_id="r")
    denied(agent.resume, "r")
    assert desk.done == []


def test_a_parent_is_not_shown_the_reply_that_its_childs_hook_denied(scripted):
    def secret(*_):
        raise Deny("That is private.")

    child = Agent(name="child", hooks=Hooks(after_model=secret))
    agent, model = scripted([call("child", task="Look"), NUMBER, "Done"], tools=[child.as_tool()])
    agent.run("Go")
    assert NUMBER not in repr(model.requests)


@pytest.mark.parametrize("reply", [call("add_note", text="rude"), "A rude answer"])
def test_a_denial_in_after_model_stops_the_run_for_as_long_as_the_hook_denies(scripted, desk, reply):
    def polite(_, turn):
        if "rude" in repr(turn.content):
            raise Deny("That is rude.")

    agent, _ = scripted(lambda request: "Done" if request.results else reply, tools=desk)
    guarded = agent.replace(hooks=Hooks(after_model=polite))
    run = denied(guarded.run, "Go")
    assert "That is rude" in denied(guarded.resume, run.id).detail and desk.done == []
    assert agent.resume(run.id).status == "done"


def test_a_denial_in_after_run_is_an_error_since_nothing_is_left_to_stop(scripted):
    def too_late(*_):
        raise Deny("No.")

    agent, _ = scripted(["Done"], hooks=Hooks(after_run=too_late))
    with pytest.raises(SetupError, match="raise it in after_model"):
        agent.run("Go")


def test_a_denial_in_an_approval_predicate_denies_the_call(scripted):
    def never():
        raise Deny("Not today.")

    @tool(approval=never)
    def deploy(): ...

    assert outcomes(scripted([call("deploy"), "Done"], tools=[deploy])[0].run("Go")) == ["denied"]


def test_a_denied_task_is_an_error_result_of_the_subagent_call(scripted):
    child = Agent(name="child", hooks=Hooks(before_run=no_numbers))
    agent, _ = scripted([call("child", task=NUMBER), "Done"], tools=[child.as_tool()])
    (made,) = asyncio.run(agent.arun("Go")).turns[0].calls
    assert made.outcome == "error" and "주민등록번호" in made.text
