import re

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sample_runs import TOKEN, forms_in, links_in, store, text_of

from goppi.testing import call
from goppi.viewer import Visitor, create_viewer, with_token
from goppi.viewer.access import with_ticket

PAGES = ["/", "/run?id=a", "/turn?id=a&n=1", "/request?id=a&entry=1", "/compare?id=a&id=a", "/spend?id=a"]


@pytest.fixture
def stranger(client):
    del client.headers["authorization"]
    return client


def test_nothing_is_shown_or_decided_without_the_token(shop, viewer, stranger):
    agent = shop([call("pay", to="A")])
    agent.run("A secret", run_id="a")
    (form,) = forms_in(viewer().get("/inbox"))
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer "}, {"cookie": f"={TOKEN}"}):
        for page in [*PAGES, "/inbox", "/evals", "/result?id=a&digest=b", "/nowhere"]:
            response = stranger.get(page, headers=headers)
            assert response.status_code == 401 and "secret" not in response.text
        assert stranger.post("/decide", data=form | {"verdict": "approved"}, headers=headers).status_code == 401
    assert agent.get("a").pending


def test_a_token_moves_from_the_address_into_a_cookie(stranger):
    assert stranger.get("/?token=틀림").status_code == stranger.get("/?token=").status_code == 401
    response = stranger.get(f"/spend?days=7&token={TOKEN}")
    assert re.fullmatch(r"/~\w{24}/spend\?days=7", response.url.raw_path.decode())
    assert {"HttpOnly", "SameSite=strict"} <= set(response.history[-1].headers["set-cookie"].split("; "))
    assert [stranger.get(url).status_code for url in (response.url.join("inbox"), "/inbox")] == [200, 401]
    assert stranger.post(response.url.join("sign-out")).status_code == 401


def test_a_link_cannot_choose_the_folder_that_the_cookie_is_kept_to(stranger):
    known = f"/~{'0' * 24}/"
    asked = stranger.get(f"{known}inbox")
    sign_in_url = asked.url.join(re.search('action="(.*?)"', asked.text)[1])
    assert stranger.post(sign_in_url, data={"token": TOKEN, "then": "inbox"}).status_code == 200
    assert stranger.get(f"{known}?token={TOKEN}").status_code == 200
    assert stranger.post("/sign-in", data={"token": TOKEN}).status_code == 401
    paths = {cookie.path for cookie in stranger.cookies.jar}
    assert len(paths) == 2 and all(re.fullmatch(r"/~\w{24}", path) and path not in known for path in paths)


def test_signing_in_never_leads_to_another_site(stranger):
    response = stranger.post("/sign-in", data={"token": f" {TOKEN}\n", "then": "//elsewhere.test/"})
    assert (response.history[0].status_code, response.url.host) == (303, "127.0.0.1")


def test_a_ticket_signs_in_once(stranger):
    app = with_ticket(stranger.app, "ticket", TOKEN)
    assert [TestClient(app, "http://localhost").get("/ticket").status_code for _ in range(2)] == [200, 401]


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "elsewhere.test:8000"},
        {"host": "127.0.0.1.elsewhere.test"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://127.0.0.1:9000"},
        {"origin": "null"},
    ],
)
def test_other_hosts_and_sites_are_refused_even_with_the_token(shop, client, headers):
    agent = shop([call("pay", to="A")])
    agent.run("A secret", run_id="a")
    (form,) = forms_in(client.get("/inbox"))
    for response in (
        client.get(f"/run?id=a&token={TOKEN}", headers=headers),
        client.post("/decide", data=form | {"verdict": "approved"}, headers=headers),
    ):
        assert response.status_code == 403 and "secret" not in response.text and TOKEN not in response.text
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
    assert agent.get("a").pending


@pytest.mark.usefixtures("_each_store")
def test_an_owner_sees_and_decides_only_their_own(shop, viewer, client):
    agent = shop(lambda request: call("pay", to="A"))
    agent.run("A secret", run_id="a", owner="lee")
    mine = agent.run("Mine, no secret", run_id="b", owner="kim")
    kim = viewer(Visitor("kim", owner="kim"))
    for page in ("/", "/?q=secret", "/inbox"):
        assert {link.partition("#")[0] for link in links_in(kim.get(page), "run")} == {"./run?id=b"}
    assert not links_in(kim.get("/?q=a&status=done"), "run")
    assert f"Cost ${mine.cost:.4f}" in text_of(kim.get("/spend"))
    missing = kim.get("/run?id=never")
    for page in [*PAGES[1:], "/compare?id=b&id=a", "/inbox?decided=a"]:
        assert (kim.get(page).status_code, kim.get(page).text) == (404, missing.text)
    assert store().location not in missing.text
    (form,) = forms_in(client.get("/run?id=a"))
    assert kim.post("/decide", data=form | {"verdict": "approved"}).status_code == 404
    assert kim.get("/evals").status_code == kim.get("/eval?id=a").status_code == 403
    assert agent.get("a").pending


def test_someone_who_may_only_look_cannot_decide(shop, viewer, client):
    shop([call("pay", to="A")]).run("Go")
    reader, (form,) = viewer(Visitor("guest", may_decide=False)), forms_in(client.get("/inbox"))
    assert "needs approval" in text_of(reader.get("/inbox")) and not forms_in(reader.get("/inbox"))
    assert reader.post("/decide", data=form | {"verdict": "approved"}).status_code == 403


def test_it_works_under_a_prefix_of_another_app_with_an_async_who(shop):
    async def who(request):
        return with_token(TOKEN)(request)

    shop(["Done."]).run("Go", run_id="a/../b?c#d &한")
    app = FastAPI()
    app.mount("/ops/ui", create_viewer(who=who, hosts=["Ops.test"]))
    client = TestClient(app, "http://ops.test")
    listed = client.get(f"/ops/ui/?token={TOKEN}")
    assert "a/../b?c#d &한 done" in text_of(client.get(listed.url.join(links_in(listed, "run")[0])))
    assert [cookie.path for cookie in client.cookies.jar] == [listed.url.path.rstrip("/")]
    assert listed.url.path.startswith("/ops/ui/~")
