import pytest
from helpdesk import outcomes, results

from goppi import Agent, Deny, Hooks, RunError, SetupError
from goppi.testing import call

NOTE = [call("add_note", text="x"), "Done"]


def test_hooks_run_in_order_round_the_run_the_model_and_the_tool(scripted, desk):
    seen = []
    names = ["before_run", "before_model", "after_model", "before_tool", "after_tool", "after_run"]
    hooks = Hooks(**{name: lambda *_, name=name: seen.append(name) for name in names})
    scripted(NOTE, tools=desk, hooks=hooks)[0].run("Go")
    assert seen == [*names[:5], "before_model", "after_model", "after_run"]


def deny(*_):
    raise Deny("업무 시간이 아님")


async def crash(*_):
    raise KeyError("secret")


@pytest.mark.parametrize("name", ["add_note", "get_ticket"])
@pytest.mark.parametrize("guard, told", [(deny, "업무 시간이 아님"), (crash, "KeyError"), (lambda *_: False, "denied")])
def test_a_guard_that_denies_or_raises_stops_the_call(scripted, desk, guard, told, name):
    script = [call(name, {"text" if name == "add_note" else "ticket_id": "x"}), "Done"]
    agent, model = scripted(script, tools=desk, hooks=Hooks(before_tool=guard))
    assert outcomes(agent.run("Go")) == ["denied"] and desk.done == []
    assert told in results(model.requests[1])[0] and "secret" not in results(model.requests[1])[0]


@pytest.mark.parametrize("name", ["before_run", "before_model"])
def test_a_guard_on_the_run_or_the_model_sends_nothing(scripted, name):
    with pytest.raises(RunError, match="업무 시간이 아님"):
        scripted([], hooks=Hooks(**{name: deny}))[0].run("Go")


def test_changed_arguments_are_what_is_approved_and_run(scripted, desk):
    hooks = Hooks(before_tool=lambda ctx, call: {"amount": call.input["amount"] // 2})
    agent, model = scripted([call("refund", amount=100), "Done"], tools=desk, hooks=hooks)
    run = agent.run("Go")
    assert run.pending[0].input == {"amount": 50}
    agent.approve(run.id, run.pending[0].id)
    agent.resume(run.id)
    assert desk.done == [("refund", 50)]
    assert model.requests[1].messages[1]["content"][-1]["input"] == {"amount": 100}


def test_changed_arguments_are_validated(scripted, desk):
    agent, _ = scripted(NOTE, tools=desk, hooks=Hooks(before_tool=lambda ctx, call: {"text": 5}))
    assert outcomes(agent.run("Go")) == ["invalid"] and desk.done == []


@pytest.mark.parametrize(
    "hook, sent", [(lambda ctx, call, result: result.replace("open", "***"), "***"), (crash, "withheld")]
)
def test_a_result_is_redacted_before_it_is_stored_or_sent(scripted, desk, tmp_path, hook, sent):
    agent, model = scripted([call("get_ticket", ticket_id="T"), "Done"], tools=desk, hooks=Hooks(after_tool=hook))
    events = list(agent.stream("Go"))
    assert sent in results(model.requests[1])[0]
    stored = b"".join(file.read_bytes() for file in tmp_path.glob(".goppi/runs.db*") if file.is_file())
    assert sent.encode() in stored
    assert b"is open" not in stored + repr([events, model.requests]).encode()


def test_a_misspelt_hook_is_refused():
    class Guard:
        def before_tools(self, ctx, call): ...

    with pytest.raises(SetupError, match="before_tools"):
        Agent(hooks=Guard())
