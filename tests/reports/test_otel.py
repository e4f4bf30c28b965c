import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
from aiohttp import web
from cli.goppi_shell import assert_one_line
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from goppi import Hooks, Limits, RunError, SetupError, ToolError, tool
from goppi.otel import OpenTelemetry
from goppi.testing import Fault, Reply, call
from goppi.testing.server import serve_handler

ERROR, CLIENT = 2, 3


@dataclass
class Received:
    name: str
    trace: bytes
    id: bytes
    parent: bytes
    start: float
    end: float
    kind: int
    status: int
    attributes: dict


def plain(value):
    found = getattr(value, value.WhichOneof("value"))
    return list(map(plain, found.values)) if value.HasField("array_value") else found


class Receiver:
    """OTLP over HTTP, decoded with the protocol's own messages."""

    def __init__(self):
        self.spans, self.data, self.services, self.status = [], b"", set(), 200

    async def handle(self, request):
        self.data += (data := await request.read())
        for group in ExportTraceServiceRequest.FromString(data).resource_spans:
            self.services |= {plain(a.value) for a in group.resource.attributes if a.key == "service.name"}
            for s in (span for scope in group.scope_spans for span in scope.spans):
                times = s.start_time_unix_nano / 1e9, s.end_time_unix_nano / 1e9
                attributes = {a.key: plain(a.value) for a in s.attributes}
                ids = s.trace_id, s.span_id, s.parent_span_id
                self.spans.append(Received(s.name, *ids, *times, s.kind, s.status.code, attributes))
        return web.Response(status=self.status, content_type="application/x-protobuf")

    def tree(self, parent=b""):
        """Names, each followed by the list of its children if it has any."""
        found = []
        for span in (span for span in self.spans if span.parent == parent):
            found += [span.name, below] if (below := self.tree(span.id)) else [span.name]
        return found

    def named(self, start):
        return [span for span in self.spans if span.name.startswith(start)]


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    receiver = Receiver()
    with serve_handler(receiver.handle, "/v1/traces") as receiver.url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        yield receiver


@pytest.fixture
def otel(receiver):
    yield (hook := OpenTelemetry())
    hook.flush()


CHAT = "chat claude-sonnet-5-6"


def test_a_run_arrives_under_the_conventions_and_without_content(scripted, receiver, otel):
    @tool(effect="read")
    def find(what: str) -> str:
        if what == "SECRET-bad":
            raise ToolError("SECRET error")
        return "SECRET result"

    script = [Fault.status(529, "SECRET"), call("find", what="SECRET"), call("find", what="SECRET-bad"), "SECRET"]
    agent, _ = scripted(script, name="desk", system="SECRET " * 600, tools=[find], hooks=otel)
    run = agent.run("SECRET prompt", context="SECRET context", owner="SECRET owner")
    otel.flush()
    assert receiver.tree() == ["invoke_agent desk", [CHAT, CHAT, "execute_tool find", CHAT, "execute_tool find", CHAT]]
    assert b"SECRET" not in receiver.data
    assert (len({span.trace for span in receiver.spans}), receiver.services) == (1, {"goppi"})
    broken, *chats = receiver.named("chat")
    assert (broken.status, broken.attributes["error.type"]) == (ERROR, "HTTP 529 overloaded_error")
    for span, turn in zip(chats, run.turns, strict=True):
        expected = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.conversation.id": run.id,
            "gen_ai.response.model": turn.model,
            "gen_ai.response.finish_reasons": [turn.stop_reason],
            "gen_ai.usage.input_tokens": turn.usage.prompt,
            "gen_ai.usage.cache_read.input_tokens": turn.usage.cache_read,
            "gen_ai.usage.output_tokens": turn.usage.output,
            "goppi.cost.usd": turn.cost,
            "goppi.turn": turn.number,
        }
        assert ({name: span.attributes[name] for name in expected}, span.kind) == (expected, CLIENT)
        assert (span.end, span.end - span.start) == pytest.approx((turn.at, turn.latency), abs=1e-3)
    assert [span.status for span in receiver.named("execute_tool")] == [0, ERROR]


def test_content_is_sent_when_asked_for(scripted, receiver, desk):
    otel = OpenTelemetry(receiver.url, content=True)
    scripted([call("get_ticket", ticket_id="T-1"), "열려 있습니다"], tools=desk, hooks=otel)[0].run("상태는?")
    otel.flush()
    root, _, made, last = (span.attributes for span in receiver.spans)
    assert json.loads(root["gen_ai.input.messages"])[0]["parts"] == [{"type": "text", "content": "상태는?"}]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "열려 있습니다"}]
    assert (made["gen_ai.tool.call.arguments"], made["gen_ai.tool.call.result"]) == (
        '{"ticket_id":"T-1"}',
        "T-1 is open",
    )


def test_a_read_that_began_in_the_stream_has_its_true_time(scripted, receiver, otel):
    @tool(effect="read")
    async def clock(zone: str) -> str:
        return "late"

    agent, _ = scripted(
        [Reply(call("clock", zone="KST"), "and", "so", "on", pace=0.01), "Done."], tools=[clock], hooks=otel
    )
    agent.run("Time?")
    otel.flush()
    (span,) = receiver.named("execute_tool")
    chat = receiver.named("chat")[0]
    assert chat.start < span.start <= span.end < chat.end


def test_a_subagent_is_under_its_call_and_nothing_comes_twice_after_a_resume(scripted, receiver, otel, desk, shell):
    clerk, _ = scripted([call("refund", amount=5), "Refunded."], name="clerk", tools=desk, hooks=otel)
    boss, _ = scripted([call("clerk", task="Refund it"), "Done."], name="boss", tools=[clerk.as_tool()], hooks=otel)
    run = boss.run("Handle it")
    boss.approve(run.id, run.pending[0].id)
    run = boss.resume(run.id)
    boss.resume(run.id)
    otel.flush()
    assert receiver.tree() == [
        *("invoke_agent boss", [CHAT, "execute_tool clerk", ["invoke_agent clerk", [CHAT]]]),
        *("invoke_agent boss", ["execute_tool clerk", ["invoke_agent clerk", ["execute_tool refund", CHAT]], CHAT]),
    ]
    assert [span.attributes["goppi.run.status"] for span in receiver.named("invoke_agent boss")] == ["waiting", "done"]
    assert sum(span.attributes.get("goppi.cost.usd", 0) for span in receiver.spans) == pytest.approx(run.cost)
    by_id = {span.id: span for span in receiver.spans}
    for span in receiver.spans:
        parent = by_id.get(span.parent, span)
        assert parent.start - 1e-3 <= span.start <= span.end <= parent.end
    live, receiver.spans = receiver.spans, []
    assert shell("export", "--json").json == {"spans": len(by_id)}
    assert receiver.spans == live


def test_what_an_interrupted_run_did_is_sent_when_it_next_halts(scripted, receiver, otel, desk):
    async def interrupt():
        async def cut_in(ctx, turn):
            task.cancel()
            await asyncio.Event().wait()

        task = asyncio.create_task(agent.replace(hooks=[otel, Hooks(after_model=cut_in)]).arun("Hi", run_id="r"))
        await asyncio.wait([task])

    agent, _ = scripted([call("add_note", text="x"), "Done."], tools=desk, hooks=otel)
    asyncio.run(interrupt())
    agent.resume("r")
    otel.flush()
    assert receiver.tree() == ["invoke_agent agent", [CHAT], "invoke_agent agent", ["execute_tool add_note", CHAT]]
    assert [span.attributes.get("error.type") for span in receiver.named("invoke")] == ["interrupted", None]


def test_a_stopped_run_is_an_error_and_the_run_after_it_is_the_same_conversation(scripted, receiver, otel, desk):
    script = [call("get_ticket", ticket_id="1"), "So far.", "More."]
    agent, _ = scripted(script, tools=desk, hooks=otel, limits=Limits(turns=1))
    with pytest.raises(RunError) as stopped:
        agent.run("Hi")
    agent.resume(agent.submit("Go on", after=stopped.value.run).id)
    otel.flush()
    assert [(span.status, span.attributes.get("error.type")) for span in receiver.named("invoke")] == [
        (ERROR, "turns"),
        (0, None),
    ]
    assert {span.attributes["gen_ai.conversation.id"] for span in receiver.spans} == {stopped.value.run.id}


def test_a_span_names_the_model_that_its_request_used(scripted, receiver, otel, desk, shell):
    script = [call("refund", amount=5), Fault.status(529), call("refund", amount=6), "Done."]
    agent, model = scripted(script, tools=desk, hooks=otel)
    run = agent.run("Refund")
    agent.approve(run.id, run.pending[0].id)
    run = agent.resume(run.id, model="claude-opus-5-6")
    agent.approve(run.id, run.pending[0].id)
    agent.resume(run.id, model="claude-opus-5-6")
    otel.flush()
    used = [request.body["model"] for request in model.requests]
    assert used == ["claude-sonnet-5-6", *["claude-opus-5-6"] * 3]
    assert [(span.name, span.attributes["gen_ai.request.model"]) for span in receiver.named("chat")] == [
        (f"chat {name}", name) for name in used
    ]
    assert [span.attributes["gen_ai.request.model"] for span in receiver.named("invoke_agent")] == used[:3]
    live, receiver.spans = receiver.spans, []
    shell("export")
    assert receiver.spans == live


def test_the_applications_provider_and_open_span_are_used(scripted, receiver):
    provider, memory = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    agent, _ = scripted(["Hi"], hooks=OpenTelemetry(provider=provider))
    with provider.get_tracer("app").start_as_current_span("request") as request:
        agent.run("Hello")
    root, chat, _ = memory.get_finished_spans()
    assert (root.parent.span_id, chat.parent.span_id) == (request.context.span_id, root.context.span_id)
    assert not receiver.spans


def test_a_map_of_many_runs_loses_no_span(scripted, receiver, otel, shell):
    runs = scripted(lambda request: "OK", hooks=otel)[0].map(map(str, range(300)))
    otel.flush()
    assert receiver.tree() == ["invoke_agent agent", [CHAT]] * 300
    assert {span.attributes["goppi.run.parent"] for span in receiver.named("invoke")} == {runs[0].parent}
    assert shell("export", runs[0].parent).out == "Sent 600 spans.\n"
    assert len(receiver.spans) == 2 * len({span.id for span in receiver.spans}) == 1200
    assert shell("export", "--since", "0s").out == shell("export", "--agent", "other").out == "Sent 0 spans.\n"


@pytest.mark.long
def test_a_run_with_more_spans_than_the_applications_queue_holds_loses_none(scripted, receiver, desk):
    provider, memory = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(BatchSpanProcessor(memory))
    script = [[call("get_ticket", ticket_id=f"{turn}-{n}") for n in range(500)] for turn in range(6)]
    scripted([*script, "Done."], tools=desk, hooks=OpenTelemetry(provider=provider))[0].run("Read them all")
    provider.shutdown()
    assert len(memory.get_finished_spans()) == 1 + 7 + 3000


def test_the_command_leaves_out_what_is_still_running(scripted, receiver, shell):
    began, finish = threading.Event(), threading.Event()

    def wait() -> str:
        began.set()
        return str(finish.wait(60))

    thread = threading.Thread(target=scripted([call("wait"), "Done."], tools=[wait])[0].run, args=["Hi"])
    thread.start()
    began.wait(60)
    during = shell("export").out
    finish.set()
    thread.join()
    assert (during, shell("export").out) == ("Sent 0 spans.\n", "Sent 4 spans.\n")


def test_spans_are_sent_before_a_process_exits(receiver):
    program = """
from goppi import Agent
from goppi.otel import OpenTelemetry
from goppi.testing import ScriptedModel
Agent(client=ScriptedModel(["Hi"]), hooks=OpenTelemetry()).run("Hello")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert receiver.tree() == ["invoke_agent agent", [CHAT]]


def test_a_refusing_receiver_and_bad_input_are_errors(scripted, receiver, shell, monkeypatch):
    scripted(["Hi"])[0].run("Hello")
    receiver.status = 401
    refused = shell("export")
    assert refused.code == 1
    assert "took 0 spans" in refused.err
    assert_one_line(shell("export", "--endpoint", "localhost:4318"), 2, "must be the URL")
    with pytest.raises(SetupError, match="must be the URL"):
        OpenTelemetry(TracerProvider(shutdown_on_exit=False))
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert_one_line(shell("export"), 2, "OTEL_SDK_DISABLED")
