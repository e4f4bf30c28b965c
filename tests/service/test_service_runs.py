import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpdesk import outcomes, until
from prometheus_client.parser import text_string_to_metric_families
from served_desk import agents as make_agents
from served_desk import effects

from goppi import Agent, SetupError
from goppi.agent import config_of
from goppi.core.entries import Cancelled, Resumed
from goppi.core.state import State
from goppi.core.values import encode
from goppi.runtime.journal import Journal
from goppi.service import LocalScheduler, create_app, runs
from goppi.service.feed import Follower, Progress
from goppi.service.runner import MAX_ATTEMPTS_PER_STEP, Runner, new_run_id
from goppi.store.base import CANCEL, Append
from goppi.testing import ScriptedModel, call
from goppi.toolsets import Memory


@pytest.fixture
def no_sweep(monkeypatch):
    """Without the sweep, a lost wake-up fails the test, and no run is put in the queue a second time."""
    monkeypatch.setattr(LocalScheduler, "_keep_sweeping", lambda _: asyncio.sleep(0))


def status_of(client, run_id):
    return client.get(f"/v1/runs/{run_id}").json["status"]


def test_a_run_is_accepted_and_then_has_the_fields_of_a_run(ann, agents):
    response = ann.submit("look")
    assert (response.status, response.json["status"]) == (202, "running")
    run = ann.result(response.json["id"])
    assert run == agents[0].get(run["id"]).to_dict() | {"output": run["text"]}
    assert (run["status"], run["owner"], run["text"]) == ("done", "ann", "Done: seen for <ann>")


def test_a_caller_can_wait_for_a_typed_result(ann):
    response = ann.post("/v1/agents/judge/runs?wait=50", {"prompt": "judge"})
    assert (response.status, response.json["output"]) == (200, {"urgent": True})
    late = ann.post("/v1/agents/desk/runs?wait=0.05", {"prompt": "look never"})
    assert (late.status, late.json["status"]) == (202, "running")


def test_an_idempotency_key_counts_once_for_each_caller(ann, model):
    key = {"idempotency-key": "order-1"}
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: ann.submit("hello", key), range(8)))
    assert {response.status for response in responses} == {202}
    (run_id,) = {response.json["id"] for response in responses}
    assert ann.result(run_id)["status"] == "done"
    assert ann.submit("hello", key).json == {"id": run_id, "status": "done"}
    assert model.request_count == 1
    assert ann.by("bob").submit("hello", key).json["id"] != run_id
    other_agent = ann.post("/v1/agents/judge/runs", {"prompt": "hello"}, key)
    for other in (ann.submit("bye", key), ann.submit("hello", key, context="today"), other_agent):
        assert (other.status, other.json["detail"]) == (409, "This Idempotency-Key was used for another request.")


def test_after_continues_only_ones_own_ended_run(serve):
    ann = serve(scheduler=LocalScheduler(1))
    first = ann.run("hello")["id"]
    assert ann.run("more", after=first)["text"] == "OK 2"
    assert ann.by("bob").submit("more", after=first).status == 404
    assert ann.by("admin").submit("more", after=first).status == 403
    for unfinished in (ann.run("refund")["id"], ann.start("look never"), ann.start("queued")):
        assert ann.submit("more", after=unfinished).status == 409


def test_the_list_is_paged_and_shows_only_ones_own(ann):
    ids = [ann.run(prompt)["id"] for prompt in ("a", "b", "fail", "refund", "c")][::-1]
    others = ann.by("bob").run("d")["id"]
    first = ann.get("/v1/runs?limit=3").json
    second = ann.get(f"/v1/runs?limit=3&before={first['next']}").json
    assert ([run["id"] for run in first["runs"] + second["runs"]], second["next"]) == (ids, None)
    assert [run["id"] for run in ann.get("/v1/runs?status=waiting").json["runs"]] == [ids[1]]
    assert ann.get("/v1/runs?owner=bob").json["runs"] == []
    assert ann.get(f"/v1/runs?before={others}").status == 404
    assert [run["id"] for run in ann.by("민아").get("/v1/runs").json["runs"]] == [others, *ids]


@pytest.mark.parametrize("prompt", ["refund", "delegate"])
def test_an_approval_records_who_decided_and_the_run_goes_on(ann, prompt):
    run = ann.run(prompt)
    assert (run["status"], ann.decide(run).status, effects()) == ("waiting", 403, [])
    assert ann.by("민아").decide(run).status == 202
    assert ann.result(run["id"])["status"] == "done"
    caller = run["pending"][0]["run_id"] or run["id"]
    assert ann.result(caller)["turns"][0]["calls"][0]["decisions"][0]["by"] == "민아"
    assert ann.by("민아").decide(run).status in (404, 409)
    assert effects() == [f"refund {caller}"]


def test_a_denial_gives_the_model_its_reason(ann):
    run = ann.run("refund")
    assert ann.by("민아").decide(run, "settle", {"result": "paid"}).status == 409
    assert ann.by("민아").decide(run, "deny", {"reason": "한도 초과"}).status == 202
    assert "한도 초과" in ann.result(run["id"])["text"]
    assert not effects()


@pytest.mark.parametrize("prompt", ["refund", "delegate"])
def test_a_decision_made_through_the_store_alone_continues_the_run(ann, agents, prompt):
    run = ann.run(prompt)
    agents[0].approve(run["id"], run["pending"][0]["id"])
    assert ann.result(run["id"])["status"] == "done"


def test_a_decision_that_comes_while_the_run_is_parking_is_not_lost(serve, model, no_sweep):
    class Slow:
        def after_run(self, ctx, run):
            until(Path("decided").exists)

    ann = serve(make_agents(client=model, hooks=Slow()))
    run = ann.run("refund")
    assert ann.by("민아").decide(run).status == 202
    Path("decided").touch()
    assert ann.result(run["id"])["status"] == "done"


def test_a_queued_run_that_is_cancelled_through_the_store_alone_gives_up_its_place(serve, agents):
    ann = serve(scheduler=LocalScheduler(1), max_queue=1)
    ann.start("look never")
    agents[0].cancel(ann.start("cancel me"))
    until(lambda: ann.submit("in its place").status == 202)


def test_a_resume_waits_for_another_holder_to_release_the_run(ann, agents, monkeypatch):
    run_id, store = ann.run("look", limits={"usd": 0.000001})["id"], config_of(agents[0]).writer().store
    store.claim(run_id, token := store.new_token())
    with monkeypatch.context() as patch:
        patch.setattr(runs, "_CLAIM_SECONDS", 0)
        assert ann.post(f"/v1/runs/{run_id}/resume").status == 409
    claim = store.claim

    def release_after_a_refusal(*arguments):
        try:
            claim(*arguments)
        finally:
            store.release(run_id, token)

    monkeypatch.setattr(store, "claim", release_after_a_refusal)
    monkeypatch.setattr(runs, "_CLAIM_SECONDS", 60)
    assert ann.post(f"/v1/runs/{run_id}/resume", {"limits": {"usd": 2}}).status == 202
    assert ann.result(run_id)["status"] == "done"


def test_a_queued_run_is_running_and_stays_cancelled(serve, model, no_sweep):
    ann = serve(scheduler=LocalScheduler(1), max_queue=2)
    first = ann.start("look gate")
    cancelled, last = ann.start("cancel me"), ann.submit("hello", {"idempotency-key": "k"}).json["id"]
    refused = ann.submit("one too many")
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert ann.submit("hello", {"idempotency-key": "k"}).json == {"id": last, "status": "running"}
    assert [run["id"] for run in ann.get("/v1/runs?status=running").json["runs"]] == [last, cancelled, first]
    assert ann.get("/v1/runs?status=stopped").json["runs"] == []
    assert ann.post(f"/v1/runs/{cancelled}/cancel").json["status"] == "stopped"
    assert ann.submit("in its place").status == 202
    Path("gate").touch()
    assert ann.result(last)["status"] == "done"
    assert ann.result(cancelled)["detail"] == "it was cancelled by ann."
    assert "cancel me" not in [request.prompt for request in model.requests]


def test_a_running_run_is_cancelled_and_resumed(ann, model):
    run_id = ann.start("look gate")
    until(lambda: model.request_count)
    assert ann.post(f"/v1/runs/{run_id}/cancel").status == 202
    assert ann.result(run_id)["reason"] == "cancelled"
    assert ann.post(f"/v1/runs/{run_id}/resume").json["status"] == "running"
    Path("gate").touch()
    assert ann.result(run_id)["status"] == "done"
    assert ann.post(f"/v1/runs/{run_id}/resume").json["status"] == "done"


def test_cancelling_a_waiting_child_lets_its_parent_go_on(ann):
    run = ann.run("delegate")
    assert ann.post(f"/v1/runs/{run['id']}/resume").status == 409
    assert ann.post(f"/v1/runs/{run['children'][0]}/cancel").status == 202
    assert "cancelled" in ann.result(run["id"])["text"]


@pytest.mark.parametrize(("prompt", "depth"), [("delegate", 1), ("nest", 1), ("nest", 2)])
def test_a_cancel_made_through_the_store_alone_continues_the_runs_above(ann, agents, prompt, depth):
    run_id = child = ann.run(prompt)["id"]
    for _ in range(depth):
        (child,) = agents[0].get(child).children
    agents[0].cancel(child, by="operator")
    until(lambda: status_of(ann, run_id) == "done")
    assert "cancelled by operator" in ann.result(run_id)["text"]
    assert (agents[0].get(child).reason, effects()) == ("cancelled", [])


def test_a_childs_cancel_is_not_lost_while_its_parent_is_busy(ann, agents):
    run_id = ann.start("both gate")
    child = until(lambda: agents[0].get(run_id).pending)[0].run_id
    until(lambda: agents[0].get(child).status == "waiting")
    agents[0].cancel(child)
    Path("gate").touch()
    until(lambda: status_of(ann, run_id) == "done")
    assert outcomes(agents[0].get(run_id)) == ["error", "ok"]


def test_a_child_that_is_cancelled_just_as_its_parent_claims_it_stays_cancelled(agents, monkeypatch):
    run, claim = agents[0].run("delegate"), Journal.claim

    async def claim_after_a_cancel(journal):
        if journal.run_id == run.children[0]:
            monkeypatch.setattr(Journal, "claim", claim)
            await agents[0].acancel(journal.run_id)
        await claim(journal)

    monkeypatch.setattr(Journal, "claim", claim_after_a_cancel)
    assert "cancelled" in agents[0].resume(run.id).text


def test_only_an_admin_resumes_what_someone_else_cancelled(ann, agents):
    def resume(who):
        return ann.by(who).post(f"/v1/runs/{run_id}/resume").status

    def cancel(who):
        ann.by(who).post(f"/v1/runs/{run_id}/cancel")

    run_id = ann.run("refund")["id"]
    for cancel_it in (lambda: cancel("admin"), lambda: agents[0].cancel(run_id, by="operator")):
        cancel_it()
        until(lambda: status_of(ann, run_id) == "stopped")
        cancel("ann")
        assert (resume("ann"), ann.result(run_id)["reason"], resume("admin")) == (403, "cancelled", 202)
        assert ann.result(run_id)["status"] == "waiting"
    cancel("ann")
    until(lambda: status_of(ann, run_id) == "stopped")
    assert (resume("ann"), ann.result(run_id)["status"]) == (202, "waiting")


@pytest.mark.parametrize("is_late", [False, True])
def test_an_owners_cancel_does_not_hide_an_admins_that_came_at_the_same_time(serve, agents, is_late):
    run_id, store = (
        agents[0].run("refund", run_id=new_run_id("ann", None), owner="ann").id,
        config_of(agents[0]).writer().store,
    )
    cancels = [
        lambda: store.post(run_id, f"{CANCEL}-admin", Cancelled(at=0, by="admin")),
        lambda: agents[0].cancel(run_id, by="ann"),
    ]
    for cancel in reversed(cancels) if is_late else cancels:
        cancel()
    assert serve().post(f"/v1/runs/{run_id}/resume").status == 403


def test_a_caller_may_lower_limits_but_never_raise_them(ann):
    for limits in ({"usd": 2.01}, {"turns": 10}):
        assert ann.submit("hello", limits=limits).status == 403
    assert ann.run("hello", limits={"usd": None})["limits"]["usd"] == 2
    run = ann.run("look", limits={"usd": 0.000001})
    assert run["reason"] == "usd"
    assert ann.post(f"/v1/runs/{run['id']}/resume", {"limits": {"usd": 3}}).status == 403
    assert ann.post(f"/v1/runs/{run['id']}/resume", {"limits": {"usd": 2}}).status == 202
    assert ann.result(run["id"])["status"] == "done"


def test_at_its_start_the_service_resumes_only_what_it_accepted(serve, agents):
    own, others = agents[0].submit("hello", run_id=new_run_id("ann", None), owner="ann"), agents[0].submit("hello")
    admin = serve().by("admin")
    assert admin.result(own.id)["status"] == "done"
    assert admin.result(others.id)["reason"] == "interrupted"
    assert admin.post(f"/v1/runs/{others.id}/resume").status == 202
    assert admin.result(others.id)["status"] == "done"


def test_a_run_that_needs_its_callers_deps_is_left_to_its_caller(serve, model):
    desk, _ = make_agents(client=model)
    run = desk.run("refund", deps="mine")
    assert serve([desk]).by("admin").decide(run.to_dict()).json["status"] == "waiting"
    assert desk.resume(run.id, deps="mine").status == "done"


def test_a_fault_in_the_agents_code_fails_the_run_without_showing_its_message(serve, model):
    def deps(owner):
        raise RuntimeError("postgres://secret")

    run = serve(make_agents(client=model, deps=deps)).run("hello")
    assert (run["status"], run["detail"]) == ("failed", "its code raised RuntimeError.")


def test_a_run_that_keeps_killing_its_process_is_given_up(serve, agents):
    run_id, store = (
        agents[0].submit("hello", run_id=new_run_id("ann", None), owner="ann").id,
        config_of(agents[0]).writer().store,
    )
    store.claim(run_id, token := store.new_token())
    entries = [encode(Resumed(at=0))] * MAX_ATTEMPTS_PER_STEP
    store.append([Append(run_id=run_id, token=token, seq=1, entries=entries, at=0, releases=True)])
    ann = serve()
    assert "in a row" in ann.result(run_id)["detail"]
    ann.post(f"/v1/runs/{run_id}/resume")
    assert ann.result(run_id)["status"] == "done"


def test_a_drain_stops_a_run_between_two_steps(agents, model):
    async def drain_during_the_tool():
        runner, scheduler = Runner(agents), LocalScheduler()
        await runner.open()
        await scheduler.start(runner)
        await asyncio.to_thread(until, effects)
        runner.halt_runs()
        Path("paid").touch()
        await scheduler.drain(100)

    run = agents[0].run("refund paid", run_id=new_run_id("ann", None))
    agents[0].approve(run.id, run.pending[0].id)
    asyncio.run(drain_during_the_tool())
    run = agents[0].get(run.id)
    assert (run.reason, outcomes(run), model.request_count) == ("interrupted", ["ok"], 1)


def test_nothing_of_a_run_or_its_readers_stays_in_memory(ann):
    def left_over():
        gc.collect()
        return sum(type(each) in (State, Follower, Progress) for each in gc.get_objects())

    before = left_over()
    for prompt in ("look", "refund", "fail"):
        ann.events(ann.start(prompt))
    with ann.follow(ann.run("refund")["id"], 4):
        pass  # A reader that goes away while it waits.
    ann.get("/healthz")
    until(lambda: left_over() <= before)


def test_each_caller_has_a_memory_of_their_own(serve):
    def script(request):
        if request.results:
            return str(request.results[0]["content"])
        if request.prompt == "save":
            return call("memory", command="create", path="/memories/tea.md", file_text="Prefers barley tea.")
        return call("search_memory", query="barley")

    ann = serve([Agent(name="desk", tools=[Memory("memory")], client=ScriptedModel(script))])
    ann.run("save")
    assert "Prefers barley" in ann.run("recall")["text"]
    assert "Prefers barley" not in ann.by("bob").run("recall")["text"]


def test_the_metrics_agree_with_the_bill(serve, agents, model, no_sweep):
    agents[0].run("before the service started")
    before, ann = (model.bill, model.usage), serve(scheduler=LocalScheduler(1))
    ann.run("look"), ann.run("delegate"), ann.start("look never"), ann.start("queued")
    until(lambda: len(agents[0].get(ann.get("/v1/runs").json["runs"][1]["id"]).turns))
    families = text_string_to_metric_families(ann.by("prom").get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    usage = model.usage - before[1]
    assert total("goppi_cost_dollars_total") == pytest.approx(model.bill - before[0])
    assert total("goppi_tokens_total", kind="output") == usage.output
    assert total("goppi_cache_hit_ratio") == pytest.approx(usage.cache_read / usage.prompt)
    assert [total("goppi_runs_total", status=status) for status in ("done", "waiting", "failed")] == [1, 1, 0]
    assert (total("goppi_runs_active"), total("goppi_queue_length")) == (1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "one or more agents"),
        ([{}, {}], "Two agents are called 'agent'"),
        ([{"name": "a/b"}], "part of a URL"),
        ([{"name": "a", "store": "a.db"}, {"name": "b", "store": "b.db"}], "different stores"),
    ],
)
def test_agents_that_cannot_be_served_together_are_refused(options, message):
    with pytest.raises(SetupError, match=message):
        create_app([Agent(**each) for each in options], tokens={})
