import asyncio

import pytest
from sample_runs import forms_in, links_in, text_of

from goppi import tool
from goppi.testing import call
from goppi.viewer import Visitor, inbox_pages

pytestmark = pytest.mark.usefixtures("_each_store")


def decide(client, form, verdict, **fields):
    return client.post("/decide", data=form | {"verdict": verdict} | fields)


def test_a_denial_is_recorded_with_its_author_and_counts_once(shop, viewer):
    agent, client = shop([call("pay", to="A"), "Not paid."]), viewer(Visitor("박"))
    run = agent.run("Go")
    (form,) = forms_in(client.get("/inbox"))
    assert "No call waits" in text_of(decide(client, form, "denied", reason="한도\r\n초과"))
    assert decide(client, form, "approved").status_code == 409
    (denied,) = agent.resume(run.id).turns[0].calls
    assert (denied.outcome, denied.decisions[0].by, denied.decisions[0].reason) == ("denied", "박", "한도\n초과")


def test_a_stale_page_does_not_decide_a_later_call_with_the_same_id(shop, client):
    agent = shop([call("pay", to="A") | {"id": "same"}, call("pay", to="B") | {"id": "same"}])
    run = agent.run("Go")
    (stale,) = forms_in(client.get("/inbox"))
    agent.approve(run.id, "same")
    agent.resume(run.id)
    response = decide(client, stale, "approved")
    assert response.status_code == 409 and "not recorded" in response.text
    assert [pending.input for pending in agent.get(run.id).pending] == [{"to": "B"}]


@pytest.mark.parametrize(("verdict", "outcome"), [("took effect", "ok"), ("had no effect", "error")])
def test_an_unknown_outcome_is_settled(shop, client, verdict, outcome):
    @tool(effect="irreversible", approval=False, timeout=0.01)
    async def wire() -> str:
        """Hang."""
        await asyncio.Event().wait()

    agent = shop([call("wire"), "Done."], tools=[wire])
    run = agent.run("Go")
    (form,) = forms_in(client.get(f"/run?id={run.id}"))
    assert [decide(client, form, each).status_code for each in ("approved", verdict, "maybe")] == [409, 400, 400]
    assert decide(client, form, verdict, result="은행 확인").url.path == "/run"
    (settled,) = agent.resume(run.id).turns[0].calls
    assert settled.outcome == outcome and "은행 확인" in settled.text


def test_the_calls_of_two_subagents_with_one_id_are_told_apart_and_the_root_is_woken(shop, viewer):
    woken = []

    async def wake(run_id):
        woken.append(run_id)

    clerk = shop(lambda request: call("pay", to=request.prompt) | {"id": "same"}, name="clerk")
    lead = shop([[call("clerk", task="A"), call("clerk", task="B")]], tools=[clerk.as_tool()])
    lead.run("Go", run_id="root")
    client = viewer(on_decided=wake)
    forms = forms_in(client.get("/run?id=root"))
    assert {form["run"] for form in forms} == {form["run"] for form in forms_in(client.get("/inbox"))}
    decide(client, forms[1], "approved")
    assert ([pending.run_id for pending in lead.get("root").pending], woken) == ([forms[0]["run"]], ["root"])

    lead.cancel("root")
    for page in ("/inbox", "/run?id=root", f"/run?id={forms[0]['run']}"):
        assert not forms_in(client.get(page))
    assert decide(client, forms[0], "approved").status_code == 409


def test_the_inbox_pages_through_a_map(shop, client, monkeypatch):
    monkeypatch.setattr(inbox_pages, "PAGE_SIZE", 3)
    runs = shop(lambda request: call("pay", to=request.prompt)).map(list("abcdefg"))
    seen, pages = [], ["/inbox"]
    for page in pages:
        response = client.get(page)
        seen += [form["run"] for form in forms_in(response)]
        pages += links_in(response, r"inbox\?before")
    assert (len(pages), sorted(seen)) == (3, sorted(run.id for run in runs))


def test_hidden_characters_are_spelt_out_for_the_approver(shop, client):
    shop([call("pay", to="김\u202e\u200b\u3164\xa0\U000e0041\r <b>")]).run("Go")
    marks = "".join(f"<mark>{each}</mark>" for each in [r"\u202e", r"\u200b", r"\u3164", r"\xa0", r"\U000e0041", r"\r"])
    assert f"<q>김{marks} &lt;b&gt;</q>" in client.get("/inbox").text
