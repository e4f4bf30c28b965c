import subprocess
import sys

import pytest
from long_runs import SYSTEM, filler, page, reading

from goppi import Agent, Limits, RunError, Tool
from goppi.testing import Reply, ScriptedModel, call
from goppi.testing.usage import PromptCache

WARNING = (
    "Cache miss in agent 'agent': system prompt differs from the previous run at: `Now: 22:31`. "
    "Put changing text in context="
)


@pytest.fixture
def run():
    with ScriptedModel(lambda _: "ok") as model:
        yield lambda system, after=None, **options: Agent(client=model, system=system, **options).run("Hi", after=after)


def test_a_clock_in_the_system_prompt_is_named_once(run, caplog):
    runs = [run(f"Now: 22:{minute}\n{SYSTEM}") for minute in range(30, 35)]
    assert caplog.messages == [WARNING]
    assert [done.usage.cache_read for done in runs] == [0] * 5
    assert runs[0].turns[0].cache_miss is None and runs[4].turns[0].cache_miss.endswith("`Now: 22:34`")


@pytest.mark.parametrize("rest", ["", "\nBe brief."])
@pytest.mark.parametrize("tools", [[], [page], [Tool(page.function, description=filler(900))]])
def test_it_is_named_in_a_short_prompt_too(run, caplog, rest, tools):
    for minute in range(30, 33):
        run(f"Now: 22:{minute}{rest}", tools=tools)
    assert caplog.messages == [WARNING]


def test_it_is_named_in_korean_and_in_the_middle_of_a_long_line(run, caplog):
    for minute in (30, 31):
        run(f"{SYSTEM} 지금은 오후 10시 {minute}분입니다.\x1b[2J {SYSTEM}")
    (message,) = caplog.messages
    assert "지금은 오후 10시 31분입니다." in message and message.isprintable() and len(message) < 250


def test_it_is_named_in_a_conversation_and_without_a_stored_history(run, caplog):
    run(f"Now: 22:31\n{SYSTEM}", after=run(f"Now: 22:30\n{SYSTEM}"))
    for minute in (40, 41):
        run(f"Now: 22:{minute}\n{SYSTEM}", name="forgetful", store=":memory:")
    assert [message.split("`")[1] for message in caplog.messages] == ["Now: 22:31", "Now: 22:41"]


def test_a_script_that_runs_once_a_process_is_warned_on_its_terminal(run):
    run(f"Now: 22:30\n{SYSTEM}")
    program = "import sys, goppi.testing as t; t = t.ScriptedModel(['ok']); import goppi\n"
    program += "goppi.Agent(client=t, system=sys.stdin.read()).run('Hi')"
    done = subprocess.run(
        [sys.executable, "-c", program], input=f"Now: 22:31\n{SYSTEM}", capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.strip()) == (0, WARNING)


def test_a_changed_or_added_tool_is_named(run, caplog, desk):
    for day in (1, 2):
        run(SYSTEM, tools=[Tool(page.function, description=f"Read a page. Today is May {day}.")])
    for tools in ([*desk], [*desk, page]):
        run(SYSTEM, tools=tools, name="desk")
    changed, added = caplog.messages
    assert "tool page differs" in changed and "Today is May 2" in changed and added.endswith("page was added")


def test_there_is_no_warning_where_nothing_should_have_hit(run, caplog, clock):
    run(SYSTEM)
    run("You translate poems. " + filler(900, "rhyme"))  # Another agent of the same name.
    run(SYSTEM)
    run(SYSTEM, model="claude-haiku-5-5")
    run("Be brief and kind.", name="short", tools=[page])
    run("Be brief and exact.", name="short", tools=[page])
    for minute in (30, 31):
        run(f"Now: 22:{minute}\n{SYSTEM}", name="uncached", cache=False)
        run(f"Now: 22:{minute}\n{SYSTEM}", name="seldom")
        clock.advance(600)
    assert not caplog.messages


def test_going_on_from_the_turn_limit_is_no_miss(scripted, caplog):
    agent, _ = scripted([*reading(3), "ok"], system=SYSTEM, tools=[page], limits=Limits(turns=3))
    with pytest.raises(RunError) as stop:
        agent.run("Read")
    *_, last, summary, resumed = agent.resume(stop.value.run.id, limits=Limits(turns=9)).turns
    assert not summary.usage.cache_write and resumed.usage.cache_read == last.usage.prompt and not caplog.messages


def test_an_entry_that_the_server_lost_is_reported_once(scripted, caplog):
    def evict(number: int) -> str:
        model.cache = PromptCache()
        return "gone"

    agent, model = scripted([call("evict", number=1), call("evict", number=2), "done"], system=SYSTEM, tools=[evict])
    run = agent.run("Go")
    assert [bool(turn.cache_miss) for turn in agent.get(run.id).turns] == [False, True, True]
    assert len(caplog.messages) == 1 and "the server dropped the entry" in caplog.text


def test_the_apis_diagnosis_names_what_a_gateway_changed(scripted, caplog):
    class Gateway(ScriptedModel):
        def respond(self, data, headers):
            return super().respond(data.replace(b"help desk", b"desk %d" % self.request_count), headers)

    agent, model = scripted(Gateway(reading(1), thinks=False), system=SYSTEM, tools=[page])
    run = agent.run("Read")
    assert model.requests[1].body["diagnostics"]["previous_message_id"].startswith("msg_")
    assert run.turns[1].cache_miss == "the API says that the system prompt changed" and len(caplog.messages) == 1


def test_the_added_up_counts_of_server_tools_are_no_miss(scripted, caplog):
    searched = Reply(call("page", number=1), usage={"cache_read_input_tokens": 15_000})
    tools = [page, {"type": "web_search_20260209", "name": "web_search", "max_uses": 3}]
    run = scripted([searched, "done"], system=SYSTEM, tools=tools)[0].run("Search")
    assert run.turns[1].cache_miss is None and not caplog.messages


@pytest.mark.parametrize("edit", ["clear_tool_uses_20250919", "compact_20260112"])
def test_an_edit_that_the_user_asked_of_the_api_is_named_without_a_warning(scripted, caplog, edit):
    class Clearing(ScriptedModel):
        async def respond(self, data, headers):
            applied = b'"context_management":{"applied_edits":[{"type":"%b"}]},"delta":{"stop' % edit.encode()
            async for part in super().respond(data, headers):
                yield part.replace(b'"delta":{"stop', applied) if isinstance(part, bytes) else part

    shrunk = Reply("done", usage={"cache_read_input_tokens": 0})
    compacted = [{"type": "compaction", "content": "So far."}, call("page", number=1)]
    model = Clearing([call("page", number=1), shrunk]) if "clear" in edit else ScriptedModel([compacted, shrunk])
    agent, _ = scripted(
        model,
        system=SYSTEM,
        tools=[page],
        request={"context_management": {"edits": [{"type": edit}]}},
        betas=["context-management-2025-06-27", "compact-2026-01-12"],
    )
    assert "context_management" in agent.run("Read").turns[1].cache_miss and not caplog.messages


def test_a_marker_is_no_part_of_a_tool(run, caplog):
    tools = [Tool(page.function, description=filler(900))]
    run(f"Now: 22:30\n{SYSTEM}", tools=tools)
    run(f"Now: 22:31\n{SYSTEM}", tools=tools, cache="1h")
    assert caplog.messages == [WARNING]
