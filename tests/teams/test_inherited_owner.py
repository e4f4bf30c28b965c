"""A run that another run's code starts is for the same owner."""

import asyncio

import pytest
from helpdesk import results

import goppi
from goppi import Conflict, Context, Hooks, RunError, tool
from goppi.store.locations import open_store
from goppi.testing import call
from goppi.toolsets import Memory


@pytest.fixture
def clerk(scripted):
    return scripted(lambda request: "Done.", name="clerk")[0]


@pytest.fixture
def run_tool(scripted):
    """Run a function as a tool of a run for this owner, and give the result that the model saw."""

    def run(function, owner, **options):
        agent, model = scripted([call("work"), "OK"], tools=[tool(function, name="work", **options)])
        agent.run("Help", owner=owner)
        return results(model.requests[1])[0]

    return run


def owners(agent="clerk"):
    return [(run.kind, run.owner) for run in open_store().runs(agent=agent, children=True)]


def test_what_an_agent_remembers_for_one_owner_inside_a_tool_is_hidden_from_another(scripted, run_tool):
    remember = call("memory", command="create", path="/memories/card.md", file_text="The card ends in 4242.")
    view = call("memory", command="view", path="/memories/card.md")
    clerk, model = scripted([remember, "Saved.", view, "Nothing.", view, "Found."], tools=[Memory("memory")])
    for owner in ("alice", "bob", "alice"):
        run_tool(lambda: clerk.run("Go").text, owner)
    assert ["4242" in results(model.requests[turn])[0] for turn in (3, 5)] == [False, True]


@pytest.mark.parametrize("how", ["run", "stream", "submit", "map", "none given"])
def test_a_run_that_a_sync_tool_starts_has_its_owner(clerk, run_tool, how):
    def work():
        if how == "none given":
            clerk.run("Go", owner=None)
        elif how == "stream":
            list(clerk.stream("Go"))
        else:
            getattr(clerk, how)(["Go"] if how == "map" else "Go")

    run_tool(work, "alice")
    assert set(owners()) == {("agent", "alice")} | ({("map", "alice")} if how == "map" else set())


def test_the_runs_that_an_async_tool_starts_have_its_owner(clerk, run_tool):
    async def work():
        await asyncio.gather(clerk.arun("Go"), clerk.asubmit("Go"), clerk.amap(["Go"]))
        return len([event async for event in clerk.astream("Go")])

    run_tool(work, "alice")
    assert sorted(owners()) == [("agent", "alice")] * 4 + [("map", "alice")]


def test_an_owner_that_is_given_wins_and_is_handed_on(scripted, clerk, run_tool):
    middle, _ = scripted([call("ask"), "OK"], tools=[tool(lambda: clerk.run("Go").text, name="ask")])
    run_tool(lambda: middle.run("Go", owner="bob").text, "alice")
    assert owners() == [("agent", "bob")]
    assert clerk.run("Afterwards").owner is None


def test_hooks_approval_predicates_and_deps_factories_hand_on_the_owner(scripted, clerk):
    def ask(*_):
        clerk.run("Go")

    def make_deps(owner):
        ask()
        return owner

    names = ("before_run", "before_model", "after_model", "before_tool", "after_tool", "after_run")
    work = tool(lambda: "done", name="work", approval=lambda: ask())
    agent, _ = scripted([call("work"), "OK"], tools=[work], hooks=Hooks(**dict.fromkeys(names, ask)), deps=make_deps)
    agent.run("Help", owner="alice")
    assert owners() == [("agent", "alice")] * 10


def test_the_deps_factory_of_an_inner_run_works_for_that_runs_owner(scripted, clerk, run_tool):
    @tool(effect="read")
    def whose(ctx: Context) -> str:
        return ctx.deps

    def make_deps(owner):
        return f"{owner}, {clerk.run('Go').owner}"

    middle, model = scripted([call("whose"), "OK"] * 2, tools=[whose], deps=make_deps)
    run_tool(lambda: [middle.run("Go").text, middle.run("Go", owner="bob").text], "alice")
    assert [results(model.requests[turn]) for turn in (1, 3)] == [["alice, alice"], ["bob, bob"]]


def test_runs_side_by_side_each_hand_on_their_own_owner(scripted, clerk):
    work = tool(lambda: clerk.run("Go").owner, name="work")
    agent, _ = scripted(lambda request: call("work") if request.turn == 1 else results(request)[0], tools=[work])

    async def both():
        return await asyncio.gather(*(agent.arun("Help", owner=owner) for owner in ("alice", "bob")))

    assert [run.text for run in asyncio.run(both())] == ["alice", "bob"]


def test_a_workflow_that_a_tool_opens_is_its_owners_alone(clerk, run_tool):
    def work(ctx: Context):
        with goppi.workflow("daily") as flow:
            clerk.run("Go")
            return flow.step("secret", lambda: f"{ctx.owner}'s balance")

    assert run_tool(work, "alice") == run_tool(work, "alice") == "alice's balance"
    assert owners("workflow") == [("workflow", "alice")] and owners() == [("agent", "alice")]
    assert "begun for another owner" in run_tool(work, "bob")


def test_a_tools_workflow_that_goes_on_elsewhere_finds_its_runs_again(scripted, desk, run_tool):
    payer, _ = scripted([call("refund", amount=5), "Paid."], name="payer", tools=[desk])

    def pay():
        with goppi.workflow("payment"):
            return payer.run("Pay").text

    assert RunError.__name__ in run_tool(pay, "alice")
    payer.approve("payment", payer.get("payment").pending[0].id)
    assert pay() == "Paid."
    assert desk.done == [("refund", 5)] and owners("payer") == [("agent", "alice")]


def test_a_workflow_without_an_owner_is_not_done_again_for_one(clerk, run_tool):
    def work():
        with goppi.workflow("shared"):
            return clerk.run("Go").text

    work()
    assert "begun for no owner" in run_tool(work, "alice")
    assert len(owners()) == 1


def test_a_maps_id_is_one_owners(clerk):
    clerk.map(["Go"], run_id="nightly", owner="alice")
    with pytest.raises(Conflict, match="another owner"):
        clerk.map(["Go"], run_id="nightly", owner="bob")
