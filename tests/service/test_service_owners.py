"""No route gives one owner anything of another's."""

import asyncio

import pytest
import served_desk
from service_client import TOKENS

from goppi import Deny, Hooks, NotFound
from goppi.service import Caller, create_app, runs
from goppi.service.events import EventStream
from goppi.service.runner import new_run_id
from goppi.store.locations import open_store


def test_every_route_with_an_id_responds_for_another_owners_run_as_for_none(ann):
    run, bob = ann.run("SECRET\ndelegate"), ann.by("bob")
    paths = ann.get("/openapi.json").json["paths"]
    asks = [(method.upper(), path, None) for path, methods in paths.items() for method in methods if "{id}" in path]
    asks += [("GET", "/v1/runs/{id}?wait=1", None), ("GET", "/v1/runs?before={id}", None)]
    asks += [("POST", "/v1/agents/desk/runs", '{"prompt": "hello", "after": "{id}"}')]
    assert len(asks) == 10

    def ask(method, path, body, run_id):
        path = path.replace("{id}", run_id).replace("{call}", run["pending"][0]["id"])
        response = bob.request(method, path, body and body.replace("{id}", run_id), {"last-event-id": "1"})
        return response.status, response.text.replace(run_id, "nothing")

    for run_id in (run["id"], run["children"][0]):
        for asked in asks:
            assert ask(*asked, run_id) == ask(*asked, "nothing"), asked
            assert ask(*asked, run_id)[0] in (403, 404)
    assert bob.get("/v1/runs").json["runs"] == bob.get("/v1/runs?owner=ann").json["runs"] == []
    assert ann.get(f"/v1/runs/{run['id']}").json["status"] == "waiting"


def test_the_same_key_gives_each_owner_a_run_of_their_own(ann):
    key = {"idempotency-key": "daily"}
    ids = {who: ann.by(who).submit("hello", key).json["id"] for who in ("ann", "bob")}
    assert [ann.by(who).result(run_id)["owner"] for who, run_id in ids.items()] == ["ann", "bob"]
    assert ann.by("bob").submit("hello", key, after=ids["ann"]).status == 409


@pytest.mark.parametrize("owner", ["ann", None])
def test_a_key_never_leads_to_a_run_that_is_not_the_callers(ann, agents, owner):
    agents[0].run("hello", run_id=new_run_id("bob", "daily"), owner=owner)
    assert ann.by("bob").submit("hello", {"idempotency-key": "daily"}).status == 409


@pytest.mark.parametrize(("who", "status"), [("bob", 404), ("admin", 403)])
def test_a_run_without_an_owner_cannot_be_continued_through_the_service(ann, agents, who, status):
    assert ann.by(who).submit("hello", after=agents[0].run("SECRET").id).status == status


def give_the_id_to_bob(agent):
    open_store().prune(run_ids=["daily"])
    agent.run("SECRET\nlook", run_id="daily", owner="bob")


def test_a_stream_does_not_go_on_into_another_owners_run_that_took_a_pruned_id(agents):
    app = create_app(agents, tokens=TOKENS, drain_seconds=0)
    agents[0].submit("hello", run_id="daily", owner="ann")

    async def main():
        async with app.lifespan():
            await runs.wake(app.service, "daily")
            started, entries = await runs.read_journal(app.service, Caller("ann"), "daily")
            await runs.wait_for(app.service, started, 50)
            await asyncio.to_thread(give_the_id_to_bob, agents[0])
            with pytest.raises(NotFound):
                await runs.wait_for(app.service, started, 50)
            return b"".join([frame async for frame in EventStream(app.service, started, 0).frames(entries)])

    assert asyncio.run(main()) == b""


def test_a_prompt_that_a_hook_denies_is_never_stored(serve, model, tmp_path):
    def guard(ctx, run):
        if "900101" in run.prompt:
            raise Deny(f"No numbers, {ctx.deps}.")

    ann = serve(served_desk.agents(client=model, deps=lambda owner: owner, hooks=Hooks(before_run=guard)))
    run = ann.run("900101-1234567\nhello")
    assert (run["status"], run["reason"]) == ("stopped", "denied") and "No numbers, ann" in run["detail"]
    assert ann.post(f"/v1/runs/{run['id']}/resume").status == 409
    assert ann.run("hello", after=run["id"])["status"] == "done"
    assert not any(b"900101" in file.read_bytes() for file in tmp_path.glob(".goppi/runs.db*") if file.is_file())


def test_a_run_that_was_continued_cannot_be_resumed(ann):
    first = ann.run("refund")
    ann.post(f"/v1/runs/{first['id']}/cancel")
    ann.run("hello", after=first["id"])
    response = ann.post(f"/v1/runs/{first['id']}/resume")
    assert response.status == 409 and "has continued its conversation" in response.text
