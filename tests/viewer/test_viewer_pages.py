import base64
import re
from pathlib import Path

import pytest
from sample_runs import TOOLS, blow_up, links_in, store, text_of

from goppi import Image, Limits, tool, workflow
from goppi.evals.evaluation import evaluate
from goppi.testing import Clock, Fault, Reply, call, thinking
from goppi.viewer import run_pages

pytestmark = pytest.mark.usefixtures("_each_store")


def listed(response):
    return re.findall(r'href="\./run\?id=([^"&]+)" data-row', response.text)


def test_an_empty_store_has_pages_that_say_so(client):
    said = [text_of(client.get(page)) for page in ("/", "/inbox", "/spend", "/evals")]
    assert all(
        map(str.__contains__, said, ["No runs yet", "No call waits", "Nothing was spent", "No evals yet"], strict=True)
    )


def test_runs_are_filtered_searched_and_paged(shop, client):
    agent = shop(lambda request: "Done.")
    for number in range(52):
        agent.run(f"Ticket {number}", run_id=f"r{number}")
    shop([call("echo", text="중복 결제를 환불"), call("pay", to="A")], name="billing").run("Go", run_id="last")
    first = client.get("/?status=done&agent=&q=")
    (older,) = links_in(first, r"\?before")
    assert listed(first) + listed(client.get(older)) == [f"r{number}" for number in reversed(range(52))]
    for query in ("status=waiting", "agent=billing", "q=결제", "q=환불+echo", "q=last"):
        assert set(listed(client.get(f"/?{query}"))) == {"last"}, query
    for words in ('"', "a AND (", "%", "\x00", "결제 Ticket"):
        assert client.get("/", params={"q": words}).status_code == 200


def test_a_run_shows_all_that_happened(shop, client):
    script = [
        [thinking("Let me see."), "확인합니다.", call("echo", text="가나다 ", times=40_000)],
        Fault.status(529),
        Reply(call("logs", lines=1), stop_reason="max_tokens"),
        call("nothing"),
        "Done.",
    ]
    run = shop(script).run("Go", context="Monday", run_id="a")
    response = client.get("/run?id=a")
    text = text_of(response)
    for turn in run.turns:
        assert f"Turn {turn.number} {turn.stop_reason}" in text and turn.request_id in text
    for words in ("Let me see.", "확인합니다.", "Monday", "Broken attempt HTTP 529", "not taken", "nothing: invalid"):
        assert words in text
    (whole,) = links_in(response, "result")
    assert client.get(whole).text == "가나다 " * 40_000
    shop(["Done."]).run("Go", run_id="b")
    assert client.get(whole.replace("id=a", "id=b")).status_code == 404
    assert client.get(links_in(response, "request")[0]).json()["messages"][-1]["role"] == "user"


def test_a_turns_page_has_whole_texts_images_and_the_request(scripted, client):
    png = base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
    )

    @tool(effect="read")
    def photo() -> Image:
        """Take a photo."""
        return Image(png)

    agent, model = scripted([[call("logs", lines=500), call("photo")], "Done."], tools=[photo, *TOOLS])
    agent.run("Go", run_id="a")
    assert "499 결제" not in text_of(client.get("/run?id=a"))
    first = client.get("/turn?id=a&n=1")
    assert "499 결제" in text_of(first) and '<img src="data:image/png;base64,' in first.text
    assert client.get(links_in(client.get("/turn?id=a&n=2"), "request")[0]).json() == model.requests[1].body


def test_a_cache_miss_is_shown_with_its_cause(shop, client):
    with Clock() as clock:

        @tool(timeout=None)  # A read could start, and the clock jump, while the reply is still being read.
        def wait() -> str:
            """Let the cache expire."""
            clock.advance(7_200)
            return "later"

        run = shop([call("wait"), "Done."], tools=[wait]).run("Go")
    assert f"Cache miss: {run.turns[1].cache_miss}" in text_of(client.get(f"/run?id={run.id}"))


def test_cache_renewals_and_server_tools_are_shown(shop, client):
    with Clock() as clock:

        @tool(effect="read", timeout=None)
        def build() -> str:
            """Take long."""
            clock.sleep(400)
            return "built"

        search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "고삐"}}
        found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
        run = shop([call("build"), [search, found, "Done."]], tools=[build]).run("Go")
    text = text_of(client.get(f"/run?id={run.id}"))
    assert text.count("Cache renewal kept") == len(run.renewals) > 0
    assert "server tool use web_search" in text and "고삐" in text


def test_the_chart_of_a_long_run_leads_to_the_page_with_the_turn(shop, client):
    shop(blow_up(turns=60, at=55), limits=Limits(turns=60)).run("Go", run_id="a")
    first = client.get("/run?id=a")
    assert re.search(r'href="\./run\?id=a&amp;page=2#turn-56"[^>]*flagged', first.text)
    assert 'id="turn-56"' not in first.text and 'id="turn-56"' in client.get("/run?id=a&page=2").text


def test_a_workflow_shows_its_steps_and_a_map_its_items_in_pages(shop, client, monkeypatch):
    agent = shop(lambda request: Fault.status(400) if request.prompt == "7" else "Done. " * int(request.prompt))
    with workflow("nightly") as flow:
        flow.step("가져오기", lambda: {"tickets": 60})
        runs = agent.map([str(number) for number in range(1, 61)], run_id="items")
    text = text_of(client.get("/run?id=nightly"))
    assert '가져오기 {"tickets":60}' in text and "and 50 more below" in text
    pages = [listed(client.get(f"/run?id=items&children={number}")) for number in (1, 2)]
    assert len(pages[0]) == 50 and sorted(pages[0] + pages[1]) == sorted(run.id for run in runs)
    assert listed(client.get("/run?id=items&status=failed")) == [runs[6].id]
    assert listed(client.get("/run?id=items&costliest=1"))[0] == max(runs, key=lambda run: run.cost).id
    assert "workflow nightly › map items ›" in text_of(client.get(f"/run?id={runs[0].id}"))
    assert (listed(client.get("/")), len(listed(client.get("/?children=true")))) == (["nightly"], 50)

    monkeypatch.setattr(run_pages, "_MAX_RUNS_TO_ADD_UP", 20)
    (added_up,) = links_in(client.get("/run?id=nightly"), r"spend\?")
    shown = re.search(r"Cost \$([\d.]+)", text_of(client.get(added_up)))[1]
    # The page adds the costs in another order, so its last digit may round the other way.
    assert float(shown) == pytest.approx(flow.cost, abs=0.000051)


def test_two_runs_are_shown_from_where_they_part(shop, client):
    shop(blow_up(at=0)).run("Go", run_id="good")
    shop(blow_up()).run("Go", run_id="bad")
    text = text_of(client.get("/compare?id=bad&id=good"))
    assert "They part at turn 4 : the arguments" in text and '- "lines": 4 + "lines": 3000' in text
    assert "Both runs did the same" in text_of(client.get("/compare?id=bad&id=bad"))


def test_spend_adds_up_and_is_filtered_by_agent(shop, client):
    runs = [shop(blow_up(turns=3, at=1), name=f"agent{number}").run("Go") for number in range(7)]
    text = text_of(client.get("/spend"))
    assert f"Cost ${sum(run.cost for run in runs):.4f}" in text and "(3 others)" in text and "By tool logs" in text
    assert f"Cost ${runs[2].cost:.4f}" in text_of(client.get("/spend?agent=agent2&days=365"))


def test_an_evals_report_leads_to_its_runs(shop, client):
    cases = "- {name: 인사, prompt: Hi, expect: {contains: [OK]}}\n- {name: b, prompt: Hi, expect: {contains: [<i>]}}"
    Path("cases.yaml").write_text(cases, encoding="utf-8")
    report = evaluate(shop(lambda request: "OK"), "cases.yaml", repeat=2, efforts=["low", "high"])
    listing = client.get("/evals")
    assert "failed 4 of 8" in text_of(listing)
    page = client.get(links_in(listing, r"eval\?")[0])
    assert all(words in text_of(page) for words in ("Quality against cost", "인사 passed 2 of 2", "<i>"))
    trials = [trial for setting in report.settings for case in setting.cases for trial in case.trials]
    assert {f"./run?id={trial.run_id}" for trial in trials} < set(links_in(page, "run"))


@pytest.mark.parametrize(
    ("page", "status"),
    [
        *[(f"/run?id={run_id}", 404) for run_id in ("never", "", "%00", "%ED")],
        *[(page, 404) for page in ("/turn?id=a&n=0", "/turn?id=m&n=1", "/request?id=a&entry=-2", "/?before=x", "/x")],
        *[(page, 400) for page in ("/run", "/run?id=a&page=x", "/?status=x", "/spend?days=0", f"/?q={'a' * 501}")],
        *[(page, 400) for page in ("/compare", "/compare?id=a", "/compare?id=a&id=m")],
        *[(page, 200) for page in ("/run?id=a&page=-1", f"/run?id=a&page={10**30}", "/run?id=m", "/run?id=later")],
        *[(page, 200) for page in ("/eval?id=a", "/compare?id=a&id=later", "/spend?id=later", "/?agent=%00")],
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_odd_address_gets_a_page_that_explains(shop, client, page, status):
    agent = shop(["Done."])
    agent.run("Go", run_id="a")
    agent.map([], run_id="m")
    agent.submit("Go", run_id="later")
    response = client.get(page)
    assert (response.status_code, response.headers["content-type"]) == (status, "text/html; charset=utf-8")


def test_a_form_that_is_too_large_is_refused(client):
    assert client.post("/decide", data={"reason": "a" * 2**20}).status_code == 413


def test_a_file_holds_the_tree_with_whole_texts_and_only_its_own_links(shop, monkeypatch):
    clerk = shop(lambda request: call("echo", text="가", times=90_000) if request.turn == 1 else "Read.", name="clerk")
    lead = shop(
        [[call("clerk", task="A"), call("clerk", task="B")], call("pay", to="A")], tools=[clerk.as_tool(), *TOOLS]
    )
    page = run_pages.as_file(store(), lead.run("Go").id)
    ids, targets = re.findall(r' id="([^"]+)"', page), set(re.findall(r'(?:href|src|action)="([^"]*)"', page))
    assert len(ids) == len(set(ids)) and "#run-2-turn-1" in targets
    assert targets - {f"#{each}" for each in ids} == {"data:,"}
    assert page.count("가" * 90_000) == 2 and "needs approval" in page
    monkeypatch.setattr(run_pages, "_MAX_RUNS_IN_A_FILE", 2)
    assert "the first 2 runs" in run_pages.as_file(store(), next(store().runs()).id)


def test_odd_text_in_an_address_does_not_cause_a_store_error(shop, client):
    shop(["Done."]).run("Go", run_id="a")
    for text in ("%00", "%22", "%25_%5C", "%ED%A0%80", "'%26|!:*"):
        for page in ("?q=", "?agent=", "?before=", "run?id=", "spend?agent=", "inbox?before=", "result?id=a&digest="):
            assert client.get(f"/{page}{text}").status_code in (200, 404), page + text
