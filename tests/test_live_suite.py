"""`make test-live` needs a key. Against the stand-in it shows that the suite works, and that the stand-in agrees."""

import os
import subprocess
import sys
from pathlib import Path

from goppi import Agent
from goppi.testing import Reply, ScriptedModel, call
from goppi.testing.server import messages_handler, serve_handler

GONE = "container_011CAAAAAAAAAAAAAAAAAAAA"
SEARCHED = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"url": "https://example.com"}]},
    {
        "type": "text",
        "text": "1,947 m.",
        "citations": [{"type": "web_search_result_location", "url": "https://example.com"}],
    },
]
PROGRAM = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}},
    call("ping") | {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}},
]


def test_the_live_suite_passes_against_the_stand_in():
    pages = iter(range(1, 6))

    def script(request):
        names = [tool["name"] for tool in request.body.get("tools", ())]
        if "weather" in names:
            return [call("search_tools", query="날씨"), call("weather"), "맑음"][request.turn - 1]
        if "page" in names and (number := next(pages, 0)):
            return call("page", number=number)
        if request.turn == 1 and "attachment" in names:
            return call("attachment")
        if request.turn == 1 and "code_execution" in names:
            return Reply(*PROGRAM, container="container_1")
        if request.prompt == "Start a container":
            return Reply("Started.", container=GONE)
        return SEARCHED if "web_search" in names else "OK"

    ours = ScriptedModel(script, needs_workspace=True, keeps_requests=False)
    theirs = ScriptedModel(script, account="other")

    def respond(data, headers):
        return (theirs if headers["authorization"] == "Bearer other" else ours).respond(data, headers)

    with (
        serve_handler(messages_handler(respond)) as url,
        ScriptedModel(script, platform="bedrock").serve() as bedrock_url,
    ):
        Agent(base_url=url, api_key="dummy", headers={"anthropic-workspace-id": "wrkspc_1"}).run("Start a container")
        ours.expire_containers()
        env = os.environ | {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_CUSTOM_HEADERS": "anthropic-workspace-id: wrkspc_1",
            "GOPPI_LIVE_OTHER_KEY": "other",
            "GOPPI_LIVE_BEDROCK_MODEL": "us.anthropic.claude-sonnet-5-6",
            "ANTHROPIC_BEDROCK_BASE_URL": bedrock_url,
            "AWS_BEARER_TOKEN_BEDROCK": "dummy",
            "AWS_REGION": "us-east-1",
        }
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parents[1] / "live"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout and "xfailed" not in done.stdout, done.stdout
