import asyncio
import base64
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpdesk import outcomes, results, until
from media import png

from goppi import Agent, SetupError, ToolError
from goppi.testing import call
from goppi.tools.context import OutcomeUnknown
from goppi.toolsets import MCP
from goppi.toolsets.mcp import connection as mcp_connection

SERVERS = Path(__file__).parent / "servers"
PLAIN = [sys.executable, "-S", str(SERVERS / "plain_mcp.py")]
plain = runpy.run_path(PLAIN[-1])
TOKEN = {"Authorization": "Bearer dummy"}
IMAGE = {"type": "image", "data": base64.b64encode(png()).decode(), "mimeType": "image/png"}


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            MCP(**options if "url" in options else {"command": PLAIN} | options)
        )


@pytest.fixture
def http():
    with plain["http_server"]() as server:
        server.url = f"http://127.0.0.1:{server.server_port}/mcp?key=secret"
        yield server
        server.shutdown()


async def ause(toolset, name, /, **arguments):
    return await next(tool for tool in toolset if tool.name == name)(**arguments)


def use(toolset, name, /, **arguments):
    return asyncio.run(ause(toolset, name, **arguments))


def pid_of(toolset):
    return json.loads(use(toolset, "about"))["pid"]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def calls():
    return Path("calls.log").read_text(encoding="utf-8").split() if Path("calls.log").exists() else []


def text(words):
    return {"type": "text", "text": words}


def test_a_server_that_is_not_ours(scripted, connect):
    pytest.importorskip("mcp_server_time", reason="pip install mcp-server-time")
    clock = connect(command=[sys.executable, "-m", "mcp_server_time", "--local-timezone=UTC"], trust_hints=True)
    convert = call("convert_time", source_timezone="UTC", time="01:00", target_timezone="Asia/Seoul")
    agent, model = scripted([[convert, call("get_current_time", timezone="Mars/Base")], "Done"], tools=[clock])
    assert outcomes(agent.run("Go")) == ["ok", "error"]
    good, bad = results(model.requests[1])
    assert "T10:00:00+09:00" in good and "Mars/Base" in bad
    assert {tool.effect for tool in clock} == {"read"}


def test_a_server_of_the_mcp_package_over_http_dies_and_comes_back(connect):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:

        def start():
            command = [sys.executable, SERVERS / "sdk_mcp.py", str(listener.fileno())]
            stack.callback(stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()])).kill)

        start()
        tickets = connect(url=f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
        assert json.loads(use(tickets, "get_ticket", ticket_id="T-1")) == {"id": "T-1", "문의": "결제 오류"}
        with pytest.raises(OutcomeUnknown):
            use(tickets, "die")
        start()
        assert "T-2" in use(tickets, "get_ticket", ticket_id="T-2")


def test_names_are_legal_distinct_and_stable_and_the_server_gets_its_own(scripted, connect):
    toolset = connect()
    names = [tool.name for tool in toolset]
    assert len(set(names)) == len(plain["TOOLS"])  # Over three pages.
    assert names[:3] == ["tickets_get_05b77126", "tickets_get_b1710973", "tickets_get"]
    assert [tool.name for tool in connect(only=["tickets/get"])] == [names[1]]
    agent, _ = scripted([[call(name) for name in names[:5]], "Done"], tools=[toolset])
    assert agent.run("Go").text == "Done"
    assert calls() == ["tickets.get", "tickets/get", "tickets_get", "조회", "x" * 200]


def test_a_prefix_keeps_two_servers_apart(scripted, connect):
    pair = [connect(prefix=prefix, only=["about"]) for prefix in ("a_", "b_")]
    agent, model = scripted([[call("a_about"), call("b_about")], "Done"], tools=pair)
    agent.run("Go")
    assert len({json.loads(result)["pid"] for result in results(model.requests[1])}) == 2


def test_a_schema_that_the_api_would_refuse_is_usable(scripted, connect):
    (tool,) = toolset = connect(only=["either"])
    top, order = tool.wire_schema["properties"]
    agent, model = scripted([call("either", {top: 3, order: "A"}), "Done"], tools=[toolset])
    agent.run("Go")
    assert json.loads(results(model.requests[1])[0]) == ["either", {"$top": 3, "주문": "A"}]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["write", "write", "write"]),
        ({"effects": "read"}, ["read", "read", "read"]),
        ({"trust_hints": True}, ["read", "irreversible", "write, idempotent"]),
        ({"trust_hints": True, "effects": {"tickets.get": "write"}}, ["write", "irreversible", "write, idempotent"]),
    ],
)
def test_tools_are_writes_unless_the_user_says_otherwise(connect, options, expected):
    assert [tool.effect + ", idempotent" * tool.idempotent for tool in connect(**options)][:3] == expected


def test_a_trusted_server_s_tool_needs_approval_unless_it_says_that_it_is_harmless(scripted, connect):
    silent = connect(trust_hints=True, only=["조회", "about"])  # One has only readOnlyHint: false, one no hints.
    agent, _ = scripted([[call(tool.name) for tool in silent]], tools=[silent])
    assert (len(agent.run("Go").pending), calls()) == (2, [])


def test_hangul_in_results_and_errors_is_literal(scripted, connect):
    data = {"문의": "결제 오류"}
    script = [
        call("reply", content=[text(json.dumps(data))]),
        call("reply", content=[text(json.dumps(data)), text("more")]),
        call("reply", structuredContent=data),
        call("reply", content=[text(json.dumps(data))], isError=True),
        call("refuse"),
    ]
    agent, model = scripted([script, "Done"], tools=[connect()])
    assert outcomes(agent.run("Go")) == ["ok", "ok", "ok", "error", "error"]
    *answers, refusal = results(model.requests[1])
    assert all("결제 오류" in answer and "\\u" not in answer for answer in answers) and "권한 없음" in refusal


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({}, None),
        ({"content": [text('{"a": 1}')], "structuredContent": {"a": 1}}, '{"a": 1}'),
        ({"content": [text("hi")], "structuredContent": {"result": "hi"}}, "hi"),
        ({"content": [text("1 row")], "structuredContent": {"rows": [7]}}, [text("1 row"), text('{"rows":[7]}')]),
        ({"content": [{"type": "resource", "resource": {"uri": "note://1", "text": "hi"}}]}, "note://1:\nhi"),
        ({"content": [text("hi")], "structuredContent": {"content": [text("hi")]}}, "hi"),
        ({"content": [IMAGE | {"data": "AAAA"}]}, "[Left out: image/png. An image must be PNG, JPEG, GIF or WebP]"),
        (
            {"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]},
            "[Left out: audio/wav, which the model cannot read]",
        ),
    ],
)
def test_each_kind_of_result_arrives_once(connect, reply, expected):
    assert use(connect(), "reply", **reply) == expected


def test_an_image_reaches_the_model_as_an_image(scripted, connect):
    agent, model = scripted([call("reply", content=[text("Here"), IMAGE]), "Done"], tools=[connect()])
    agent.run("Go")
    source = {"type": "base64", "media_type": "image/png", "data": IMAGE["data"]}
    assert model.requests[1].results[0]["content"] == [text("Here"), {"type": "image", "source": source}]


def test_an_image_that_the_server_repeats_as_data_goes_once(connect):
    toolset, data = connect(), {"title": "Home", "shot": f"data:image/png;base64,{IMAGE['data']}"}
    mirrored = use(toolset, "reply", content=[IMAGE], structuredContent={"content": [IMAGE]})
    assert mirrored.block["source"]["data"] == IMAGE["data"]
    for content in ([IMAGE], [IMAGE, text(json.dumps(data))]):
        image, words = use(toolset, "reply", content=content, structuredContent=data)
        assert image.block == mirrored.block
        assert json.loads(words["text"]) == {"title": "Home", "shot": "data:image/png;base64,(attached)"}


@pytest.fixture(params=["stdio", "text/event-stream", "application/json"])
def each_transport(request, connect, http):
    http.kind = request.param
    return connect() if request.param == "stdio" else connect(url=http.url, headers=TOKEN)


@pytest.mark.parametrize("compresses", [False, True])
def test_text_that_was_cut_inside_an_emoji_arrives(each_transport, http, compresses):
    http.compresses = compresses
    assert use(each_transport, "cut") == "앞 \ufffd 😀 \\ud83d \ufffd"


def test_a_message_with_no_end_is_given_up_and_the_next_call_works(each_transport):
    with pytest.raises(OutcomeUnknown, match="limit"):
        use(each_transport, "flood", piece="x")
    assert pid_of(each_transport)


@pytest.mark.parametrize("kind", ["text/event-stream", "application/json"])
def test_an_http_message_of_endless_lines_is_given_up(connect, http, kind):
    http.kind = kind
    with pytest.raises(OutcomeUnknown, match="limit"):
        use(connect(url=http.url, headers=TOKEN), "flood", piece="data: " + "x" * 500 + "\n")


@pytest.mark.parametrize(
    ("paging", "names"), [("goes on", ["first", "second"]), ("starts again", ["first"]), ("refuses", ["first"])]
)
def test_all_tools_are_listed_whatever_an_empty_cursor_means(connect, paging, names):
    assert [tool.name for tool in connect(env={"PAGING": paging})] == names


@pytest.mark.parametrize(("effect", "outcome"), [("read", "error"), ("write", "unknown")])
def test_a_server_that_exits_in_a_call_is_restarted_but_not_sent_the_call_again(scripted, connect, effect, outcome):
    agent, _ = scripted([call("die"), call("about"), "Done"], tools=[connect(effects=effect)])
    run = agent.run("Go")
    assert (run.text, outcomes(run), calls()) == ("Done", [outcome, "ok"], ["die", "about"])


def test_a_server_that_went_between_calls_is_restarted_unnoticed(connect):
    toolset = connect()
    first = pid_of(toolset)
    os.kill(first, signal.SIGKILL)
    until(lambda: not mcp_connection._live)
    assert pid_of(toolset) != first


def test_a_server_that_lets_one_call_time_out_keeps_its_state(connect):
    toolset = connect(timeout=1)
    first = pid_of(toolset)
    with pytest.raises(OutcomeUnknown, match="within 1 s"):
        use(toolset, "ignore")
    assert pid_of(toolset) == first and calls().count("ignore") == 1


def test_a_frozen_server_is_replaced(connect, monkeypatch):
    monkeypatch.setattr(mcp_connection, "_PROBE_SECONDS", 0.05)
    toolset = connect(timeout=1)
    first = pid_of(toolset)
    with pytest.raises(OutcomeUnknown):
        use(toolset, "freeze")
    assert pid_of(toolset) != first
    until(lambda: not is_running(first))


def test_closing_ends_a_call_in_flight(connect):
    async def main(toolset):
        waiting = asyncio.create_task(ause(toolset, "ignore"))
        await asyncio.to_thread(until, calls)
        await asyncio.to_thread(toolset.close)
        with pytest.raises(OutcomeUnknown):
            await waiting

    asyncio.run(main(connect()))


def test_many_runs_on_many_loops_share_one_server(scripted, connect):
    toolset = connect()

    def model(request):
        return call("about") if request.turn == 1 else str(json.loads(results(request)[0])["pid"])

    agent, _ = scripted(model, tools=[toolset])

    async def many():
        return await asyncio.gather(*(agent.arun("Go") for _ in range(10)))

    runs = [*asyncio.run(many()), agent.run("Go"), *asyncio.run(many())]
    assert {run.text for run in runs} == {str(pid_of(toolset))}


def test_the_server_does_not_inherit_our_secrets(connect, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.setenv("DATABASE_URL", "dummy")
    env = json.loads(use(connect(env={"GIVEN": "값"}), "about"))["env"]
    assert env["GIVEN"] == "값" and "PATH" in env and "dummy" not in env.values()


def test_close_ends_the_server_and_a_later_call_starts_another(connect):
    toolset = connect()
    first = pid_of(toolset)
    toolset.close()
    toolset.close()
    assert not is_running(first) and pid_of(toolset) != first


def test_leaving_an_agent_ends_the_servers_of_its_subagents(connect):
    toolset = connect()
    child = Agent(name="child", tools=[toolset])
    parent, pid = Agent(tools=[Agent(name="middle", tools=[child.as_tool()]).as_tool()]), pid_of(toolset)

    async def main():
        async with parent:
            assert is_running(pid)

    asyncio.run(main())
    assert not is_running(pid)


def test_a_forgotten_toolset_ends_its_server():
    pid = pid_of(MCP(command=PLAIN))
    gc.collect()
    until(lambda: not is_running(pid))


def test_exit_ends_even_a_server_that_ignores_its_closed_input():
    program = f"""
import asyncio
from goppi.toolsets import MCP
(about,) = MCP(command={[*PLAIN, "--stubborn"]!r}, only=["about"])
print(asyncio.run(about()))
"""
    done = subprocess.run([sys.executable, "-Werror", "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == "" and not is_running(json.loads(done.stdout)["pid"])


def test_http_carries_headers_and_large_results(connect, http):
    big = IMAGE | {"data": base64.b64encode(png(1400, 1400, noise=True)).decode()}
    assert use(connect(url=http.url, headers=TOKEN), "reply", content=[big]).block["source"]["data"] == big["data"]
    with pytest.raises(SetupError, match="HTTP 401; check headers=") as error:
        list(connect(url=http.url))
    assert "secret" not in str(error.value)


def test_calls_that_an_expired_session_turned_away_run_once_on_a_new_one(connect, http):
    toolset = connect(url=http.url, headers=TOKEN)
    list(toolset)
    http.sessions.clear()

    async def several():
        return await asyncio.gather(*(ause(toolset, "tickets_get", n=n) for n in range(4)))

    assert [json.loads(answer)[1]["n"] for answer in asyncio.run(several())] == [0, 1, 2, 3] and len(calls()) == 4


def test_over_http_only_a_call_that_may_have_arrived_is_unknown(connect, http):
    toolset = connect(url=http.url, headers=TOKEN)
    with pytest.raises(OutcomeUnknown):
        use(toolset, "die")
    http.gateway_gives_up = True
    with pytest.raises(OutcomeUnknown, match="HTTP 504"):
        use(toolset, "about")
    http.shutdown()
    http.server_close()
    with pytest.raises(ToolError, match=r"^Not run"):
        use(toolset, "about")
    assert calls() == ["die", "about"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": ["no-such-server"]}, "no-such-server.*No such file"),
        ({"command": [sys.executable, "-c", "exit('GITHUB_TOKEN is not set')"]}, "GITHUB_TOKEN is not set"),
        ({"command": [sys.executable, "-c", "open(0).read()"], "connect_timeout": 0.2}, "no answer in 0.2 s"),
        ({"command": [sys.executable, "-c", "print('x' * 2**27, end='')"]}, "over the limit of 64 MB"),
        ({"command": [*PLAIN, "--endless"]}, "past 1000 pages"),
        ({"effects": {"tickets.gte": "irreversible"}}, "has no tool tickets.gte"),
        ({"only": ["abuot"]}, "has no tool abuot"),
    ],
)
def test_a_server_that_cannot_be_used_says_why_on_first_use(connect, options, message):
    toolset = connect(**options)
    with pytest.raises(SetupError, match=message) as error:
        list(toolset)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"command": "uvx mcp-server-git"}, "list of words"),
        ({"url": "localhost:8000"}, "http://"),
        ({"command": PLAIN, "headers": TOKEN}, "headers= with url="),
        ({"command": PLAIN, "env": {"TOKEN": None}}, "TOKEN must be text"),
        ({"url": "http://127.0.0.1", "headers": {"Key": "secret\n"}}, "header Key must"),
        ({"command": PLAIN, "effects": {"about": "safe"}}, "'safe' is not"),
        ({"command": PLAIN, "prefix": "a."}, "prefix="),
        ({"command": PLAIN, "timeout": 0}, "above zero"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(SetupError, match=message):
        MCP(**options)


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(SetupError, match=r"pip install .goppi\[mcp\]"):
        MCP(command=PLAIN)
