"""An agent's options are fixed when it is made, and each one reaches the request."""

import copy
import pickle

import pytest
from helpdesk import outcomes

from goppi import Agent, Hooks, Limits, SetupError
from goppi.testing import ScriptedModel, call

WORKSPACE = "anthropic-workspace-id"


def test_limits_cannot_be_changed():
    limits = Limits(turns=3)
    with pytest.raises(AttributeError, match=r"replace\(limits=Limits\(usd=\.\.\.\)\)"):
        limits.usd = 0.01
    with pytest.raises(AttributeError, match="cannot be changed"):
        del limits.turns
    limits.given["usd"] = 0.01
    assert limits.to_dict() == {"turns": 3, "usd": 5, "seconds": None, "tokens": None}


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy, lambda limits: pickle.loads(pickle.dumps(limits))])
def test_a_copy_of_limits_is_equal_and_names_the_same_ones(again):
    limits = Limits(usd=5, turns=None)
    assert again(limits).given == {"usd": 5, "turns": None}
    assert len({limits, again(limits), Limits(turns=None)}) == 1


@pytest.mark.parametrize("option", ["name", "model", "limits", "store", "system", "tools", "hooks", "api_key"])
def test_assigning_an_option_points_to_replace(option):
    with pytest.raises(AttributeError, match=rf"agent\.replace\({option}=\.\.\.\)"):
        setattr(Agent(), option, None)


def test_a_tool_cannot_be_added_afterwards_and_a_subclass_keeps_its_own_attributes(desk):
    class Support(Agent):
        def __init__(self, **options):
            super().__init__(**options)
            self.team = "billing"

    assert Support().replace(name="other").team == "billing"
    with pytest.raises(TypeError):
        Support().tools["refund"] = desk.refund


def test_changing_what_was_passed_changes_neither_the_agent_nor_its_copies(scripted, desk):
    system = [{"type": "text", "text": "Be kind."}]
    search = {"type": "web_search_20250305", "name": "web_search", "allowed_domains": ["a.example"]}
    request, betas, pin, headers = {"metadata": {"user_id": "a"}}, ["one"], ["add_note"], {"x-team": "a"}
    tools, hooks = [desk.add_note, search], []
    options = {"system": system, "request": request, "betas": betas, "pin": pin, "headers": headers}
    agent, model = scripted(["OK"] * 3, http=True, tools=tools, hooks=hooks, **options)
    agent.run("Hi")
    system[0]["text"] = request["metadata"]["user_id"] = headers["x-team"] = "b"
    for names in (betas, pin, search["allowed_domains"]):
        names.append("two")
    tools.append(desk.refund)
    hooks.append(Hooks(before_run=lambda ctx, run: False))
    agent.run("Hi")
    agent.replace(name="other").run("Hi")
    first, *later = [(sent.body, sent.betas, sent.headers["x-team"]) for sent in model.requests]
    assert later == [first, first]


def test_guards_and_betas_from_a_generator_survive_replace(scripted, desk):
    guards = (hook for hook in [Hooks(before_tool=lambda ctx, call: False)])
    agent, model = scripted([call("add_note", text="x"), "OK"], tools=[desk], hooks=guards, betas=iter(["one"]))
    assert outcomes(agent.replace(name="other").run("Hi")) == ["denied"]
    assert "one" in model.requests[0].betas


def test_headers_are_sent_and_replace_keeps_or_changes_them(scripted):
    agent, model = scripted(["OK"] * 3, http=True, headers={"Anthropic-Workspace-Id": "w1"})
    for each in (agent, agent.replace(name="other"), agent.replace(headers=None)):
        each.run("Hi")
    assert [request.headers.get(WORKSPACE) for request in model.requests] == ["w1", "w1", None]


def test_a_bad_header_is_refused_when_the_agent_is_made():
    with pytest.raises(SetupError, match="x-team must be one line"):
        Agent(headers={"x-team": "a\r\nx-other: b"})


def test_a_client_displaces_the_credentials_among_the_headers():
    from anthropic import AsyncAnthropic

    agent = Agent(headers={"x-gateway-token": "for the gateway", WORKSPACE: "w1"})
    with ScriptedModel(["OK"]) as model, model.serve() as url:
        agent.replace(client=AsyncAnthropic(base_url=url, api_key="dummy")).run("Hi")
    sent = model.requests[0].headers
    assert (sent.get(WORKSPACE), sent.get("x-gateway-token")) == ("w1", None)


def test_a_subagent_adds_its_headers_to_its_parents_unless_it_has_its_own_server(scripted):
    apart, other_server = scripted(["Apart."], http=True, name="apart")
    below = [Agent(name="plain"), Agent(name="billed", headers={WORKSPACE: "w2"}), apart]
    script = [call("plain", task="a"), "Plain.", call("billed", task="b"), "Billed.", call("apart", task="c"), "OK"]
    headers = {WORKSPACE: "w1", "x-team": "a"}
    agent, model = scripted(script, http=True, headers=headers, tools=[each.as_tool() for each in below])
    agent.run("Hi")
    sent = [(request.headers.get(WORKSPACE), request.headers.get("x-team")) for request in model.requests]
    assert sent == [("w1", "a")] * 3 + [("w2", "a")] + [("w1", "a")] * 2
    assert "x-team" not in other_server.requests[0].headers
