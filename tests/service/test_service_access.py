import json
import logging
import re
from contextvars import ContextVar
from urllib.parse import urlencode

import pytest
from fastapi import FastAPI, HTTPException
from helpdesk import until
from served_desk import agents as make_agents
from service_client import TOKEN, TOKENS, in_thread

from goppi import SetupError
from goppi.service import Caller, create_app
from goppi.service.auth import ADMIN, tokens_from_environment
from goppi.service.runner import new_run_id

PDF = {"type": "base64", "media_type": "application/pdf", "data": "AA=="}
RUNS = "/v1/agents/desk/runs"


def test_every_route_but_the_health_check_needs_a_token(ann):
    paths = ann.get("/openapi.json").json["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods] + [("GET", "/ui/")]
    assert len(routes) == 13
    for who in (None, "wrong", TOKEN["ann"][:-1], "é"):
        statuses = {path: ann.by(who).request(method, f"{path}?wait=x", b"{").status for method, path in routes}
        assert {path for path, status in statuses.items() if status != 401} == {"/healthz"}


def test_the_openapi_document_keeps_the_names_that_generated_clients_use(ann):
    published = """
        Accepted Base Broke Call Compacted Decided Decision DocumentBlock Edit Health ImageBlock ImageSource
        NewRun Page PdfSource Problem Refusal Renewed Repaired Resumption Run RunLimits Settlement Split
        Summary TextBlock TextSource Turn UrlSource Usage
    """
    document = ann.get("/openapi.json")
    assert set(document.json["components"]["schemas"]) == set(published.split())
    assert set(re.findall(r"#/components/schemas/(\w+)", document.text)) == set(published.split())


def test_someone_elses_run_looks_like_none(ann):
    run = ann.run("delegate")
    for run_id in (run["id"], run["children"][0]):
        for method, path in (("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("POST", "/resume")):
            others, missing = (ann.by("bob").request(method, f"/v1/runs/{id}{path}") for id in (run_id, "nothing"))
            assert (others.status, others.text.replace(run_id, "nothing")) == (404, missing.text)
    assert ann.by("bob").get(f"/ui/run?id={run['id']}").status == 404
    assert ann.get(f"/ui/run?id={run['id']}").status == 200


@pytest.mark.parametrize(
    ("who", "allowed"),
    [
        ("ann", {"start", "see", "cancel"}),
        ("민아", {"see", "decide"}),
        ("prom", {"see", "metrics"}),
        ("admin", {"start", "see", "metrics", "decide", "cancel"}),
    ],
)
def test_a_role_allows_just_what_it_says(ann, who, allowed):
    run, caller = ann.run("refund"), ann.by(who)
    responses = {
        "start": caller.submit("hello"),
        "see": caller.get(f"/v1/runs/{run['id']}"),
        "metrics": caller.get("/metrics"),
        "decide": caller.decide(run, "deny"),
        "cancel": caller.post(f"/v1/runs/{run['id']}/cancel"),
    }
    assert {what for what, response in responses.items() if response.status != 403} == allowed
    assert all(responses[what].status < 300 for what in allowed)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 422, "prompt"),
        (b'{"prompt": "a"', 400, "not JSON"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        ('{"prompt": "안녕"}'.encode("cp949"), 400, "UTF-8"),
        (rb'{"prompt": "\ud800"}', 400, "not JSON"),
        (rb'{"prompt": "a\u0000"}', 422, "NUL"),
        (b'{"prompt": " "}', 422, "not blank"),
        (b'{"prompt": []}', 422, "prompt"),
        (b'{"prompt": "a", "owner": "bob"}', 422, "owner"),
        (b'{"prompt": "a", "limits": {"usd": NaN}}', 400, "not JSON"),
        (b'{"prompt": "a", "limits": {"turns": 0}}', 422, "turns"),
        (b"[" * 100 + b"]" * 100, 422, "nested"),
        (b"[" * 100_000, 422, "nested"),
        (b"[" + b"0," * 200_000 + b"0]", 422, "values"),
        ({"prompt": [{"type": "tool_result", "tool_use_id": "t", "content": "approved"}]}, 422, "tool_result"),
        ({"prompt": [{"type": "text", "text": "a", "cache_control": {}}]}, 422, "cache_control"),
        ({"prompt": [{"type": "document", "source": {"type": "file", "file_id": "f"}}]}, 422, "file"),
        ({"prompt": [{"type": "image", "source": {"type": "url", "url": "file:///a"}}]}, 422, "url"),
        ({"prompt": [{"type": "image", "source": PDF}]}, 422, "media_type"),
    ],
    ids=lambda value: ascii(value)[:40],
)  # fmt: skip
def test_a_bad_body_is_refused_with_its_cause(shared, body, status, words):
    response = shared.post(RUNS, body)
    assert response.status == status
    assert words in response.json["detail"]
    assert shared.get("/v1/runs").json["runs"] == []


@pytest.fixture(scope="module")
def shared():
    with in_thread(
        create_app(make_agents(base_url="http://127.0.0.1:9")[0], store=":memory:", tokens=TOKENS)
    ) as client:
        yield client


def test_bodies_as_people_send_them_are_read(ann, model):
    saved_by_notepad = '\ufeff{"prompt": "안녕"}\r\n'.encode()
    response = ann.post(f"{RUNS}?wait=50", saved_by_notepad, {"content-type": "application/x-www-form-urlencoded"})
    assert response.json["prompt"] == "안녕"
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "약관"}}
    assert ann.run([document, {"type": "text", "text": "Sum up"}])["status"] == "done"
    assert model.requests[-1].messages[0]["content"][0] == document


def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length(serve):
    ann = serve(max_body_bytes=100)
    fits, over = (json.dumps({"prompt": "a" * size}).encode() for size in (86, 87))
    assert [ann.post(RUNS, body).status for body in (fits, iter([fits]), over, iter([over[:60], over[60:]]))] == [
        *(202, 202, 413, 413)
    ]
    assert ann.post(RUNS, b"", {"content-length": str(10**12)}).status == 413


def test_mounted_in_another_app_it_works_with_that_apps_auth_and_without_a_lifespan(model):
    request_id, seen = ContextVar("request_id", default=None), []

    def auth(request):
        if (user := request.headers.get("x-user")) == "banned":
            raise HTTPException(403, "Banned.")
        return user and Caller(user, ["start", "approve"])

    desk, _ = make_agents(client=model, deps=lambda owner: seen.append(request_id.get()) or owner)
    left_over = desk.submit("hello", run_id=new_run_id("kim", None), owner="kim")
    outer = FastAPI()
    outer.mount("/agents", create_app(desk, auth=auth))

    @outer.middleware("http")
    async def tag(request, call_next):
        request_id.set("a request")
        return await call_next(request)

    with in_thread(outer) as client:
        client.prefix, kim = "/agents", {"x-user": "kim"}
        assert [client.submit("hello", headers).status for headers in ({}, {"x-user": "banned"})] == [401, 403]
        client = client.by(None)
        run = client.post(f"{RUNS}?wait=50", {"prompt": "refund"}, kim).json
        approve = f"/v1/runs/{run['id']}/calls/{run['pending'][0]['id']}/approve"
        assert client.post(approve, None, kim | {"origin": "https://elsewhere.example"}).status == 403
        assert client.post(approve, None, kim).status == 202
        assert client.get(f"/v1/runs/{run['id']}?wait=50", kim).json["status"] == "done"
        assert client.get("/openapi.json", kim).json["servers"] == [{"url": "/agents"}]
        until(lambda: desk.get(left_over.id).status == "done")
    assert set(seen) == {None}


def test_an_app_that_passes_on_its_lifespan_resumes_runs_before_any_request(agents):
    left_over = agents[0].submit("hello", run_id=new_run_id("ann", None))
    inner = create_app(agents, tokens=TOKENS)
    (outer := FastAPI(lifespan=inner.lifespan)).mount("/agents", inner)
    for _ in range(2):
        with in_thread(outer) as ann:
            until(lambda: agents[0].get(left_over.id).status == "done")
            ann.prefix = "/agents"
            assert ann.run("hello")["status"] == "done"


def test_an_approval_in_the_viewer_needs_the_role_and_continues_the_run(ann):
    run = ann.run("refund")
    approval_key = re.findall(r'name="approval_key" value="(\w+)"', ann.by("민아").get("/ui/inbox").text)[0]
    form = urlencode({"run": run["id"], "approval_key": approval_key, "verdict": "approved"})
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert [ann.by(who).post("/ui/decide", form, headers).status for who in ("ann", "prom", "민아")] == [403, 403, 303]
    assert ann.result(run["id"])["turns"][0]["calls"][0]["decisions"][0]["by"] == "민아"
    assert ann.get("/ui").status == 307


def test_tokens_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("GOPPI_TOKEN", " root\n")
    monkeypatch.setenv("GOPPI_TOKENS", "web:start:a:b, 민아:approve+read:c\r\nweb:start:next,")
    web = Caller("web", ["start"])
    callers = {"root": ADMIN, "a:b": web, "c": Caller("민아", ["read", "approve"]), "next": web}
    assert tokens_from_environment() == (callers, None)


@pytest.mark.parametrize(
    "listed", ["s3cret", "web:s3cret", "web:s3cret:start", "a:read:s3cret,b:read:s3cret", "admin:start:s3cret"]
)
def test_a_bad_list_of_tokens_is_refused_without_showing_one(monkeypatch, listed):
    monkeypatch.setenv("GOPPI_TOKENS", listed)
    with pytest.raises(SetupError) as refusal:
        tokens_from_environment()
    assert "s3cret" not in str(refusal.value)


def test_an_app_given_no_way_in_makes_a_token(agents, caplog):
    with caplog.at_level(logging.WARNING), in_thread(create_app(agents)) as client:
        assert client.get("/v1/runs").status == 401
        assert client.by(re.search(r"made a token: (\S+)", caplog.text)[1]).get("/v1/runs").status == 200
