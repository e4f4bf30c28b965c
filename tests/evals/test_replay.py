import json
from pathlib import Path

import pytest
from context.long_runs import OLD_HAIKU, SONNET, SYSTEM, page, reading
from helpdesk import results
from hypothesis import given, settings
from hypothesis import strategies as st
from media import pdf, png

from goppi import Agent, Document, Hooks, Image, Limits, RunError, SetupError, ToolError, tool
from goppi.evals.case_from_run import CaseFromRun
from goppi.evals.evaluation import evaluate
from goppi.evals.syntax import as_yaml, read_yaml
from goppi.store.locations import open_store
from goppi.testing import Clock, Fault, Reply, ScriptedModel, call

PNG = png()


def case_from(run, suite="cases.yaml", expect=None):
    CaseFromRun(open_store(), run.id, "a", expect, Path()).add_to(Path(suite))


def replay(agent, suite="cases.yaml", **options):
    """Replay the case with no client and no key."""
    return evaluate(agent.replace(client=None), suite, replay=True, **options).settings[0].cases[0]


def assert_replays(agent, run, suite="cases.yaml"):
    case_from(run, suite)
    result = replay(agent, suite)
    assert result.problems == [] and result.measures["tokens"] == run.usage.prompt + run.usage.output


@pytest.mark.parametrize("suite", ["cases.yaml", "cases.jsonl"])
def test_a_run_with_approvals_errors_and_retries_replays_without_a_key_a_tool_or_a_bill(scripted, desk, suite):
    @tool(effect="read")
    def fails() -> str:
        raise ToolError("고장")

    script = [
        Fault.status(529),
        [call("get_ticket", ticket_id="T"), call("fails"), call("nothing"), call("add_note", "{broken")],
        Fault.cut(),
        [call("refund", amount=900), call("refund", amount=5), call("add_note", text="a"), call("add_note", text="a")],
        Reply("Paid, ", stop_reason="max_tokens"),
        "in part.",
    ]
    agent, _ = scripted(script, tools=[desk, fails], hooks=Hooks(after_tool=lambda ctx, call, result: result + "!"))
    run = agent.run(["What is this?", Image(PNG)], context="오늘", owner="kim")
    agent.deny(run.id, run.pending[0].id, "too much", by="Approver Lee")
    agent.approve(run.id, run.pending[1].id)
    run = agent.resume(run.id)
    done, spent = desk.done.copy(), list(open_store().runs(children=True))
    case_from(run, suite)
    report = evaluate(agent.replace(client=None), suite, replay=True)
    assert report.passed and report.spent == 0 and report.settings[0].cases[0].trials[0].answer == "Paid, in part."
    assert (desk.done, list(open_store().runs(children=True))) == (done, spent)
    assert "Approver Lee" not in next(Path("cases.recordings").iterdir()).read_text(encoding="utf-8")


def test_a_typed_run_over_http_whose_thinking_the_api_refused_replays(scripted, desk):
    refusal = Fault.status(400, "The block is bound to a different conversation")
    agent, _ = scripted([call("add_note", text="x"), refusal, "oops", "[1]"], tools=[desk], output=list[int], http=True)
    assert_replays(agent, agent.run("Count"))


@pytest.mark.parametrize("runs_before", [0, 1])
def test_a_run_on_a_cloud_that_needed_repairs_replays(scripted, desk, runs_before):
    @tool(effect="read")
    def scan():
        return [Image(png(4, 9000)), Document(pdf(password="secret")), Image("https://example.com/a.png")]

    model = ScriptedModel([*["Hi"] * runs_before, call("scan"), "Seen"], platform="vertex")
    agent, _ = scripted(model, tools=[desk, scan])
    for _ in range(runs_before):  # The next run then leaves out `strict` from its start.
        agent.run("Hi")
    run = agent.run("Scan it")
    assert len(run.repairs) == 4
    assert_replays(agent, run)


def test_slow_polling_replays(scripted):
    @tool(effect="read")
    async def status():
        await clock.asleep(60)
        return "RUNNING"

    with Clock() as clock:
        agent, _ = scripted([*[call("status")] * 6, "Still running"], tools=[status])
        run = agent.run("Wait for it")
    assert_replays(agent, run)


@pytest.fixture
def recorded(scripted, desk):
    script = [call("get_ticket", ticket_id="T"), call("add_note", text="x"), "OK"]
    agent, _ = scripted(script, name="desk", system="Be kind.\nBe brief.\nBe right.", tools=[desk])
    case_from(agent.run("Help"))
    return agent


def test_a_changed_prompt_fails_at_the_first_request_with_a_diff(recorded):
    assert replay(recorded.replace(system="Be kind.\nBe thorough.\nBe right.")).problems[0].split("\n") == [
        "replay: the request for turn 1 of desk differs at system[0].text (- recorded, + today)",
        *(" Be kind.", "-Be brief.", "+Be thorough.", " Be right."),
    ]


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"model": "claude-haiku-5-5"}, ["turn 1", "at model", "+claude-haiku-5-5"]),
        ({"effort": "low"}, ["at output_config", "-(nothing)", '"effort": "low"']),
        ({"max_tokens": 999}, ["at max_tokens", "+999"]),
        ({"betas": ["new-thing"]}, ["at betas"]),
        ({"hooks": Hooks(before_tool=lambda ctx, call: call.name != "add_note")}, ["turn 3", "-noted", "+Not run"]),
        ({"hooks": Hooks(before_model=lambda ctx, run: len(run.turns) < 2)}, ["ended before", "turn 3 of desk"]),
        ({"limits": Limits(turns=2)}, ["turn 3", "turn limit"]),
    ],
)
def test_any_other_change_fails_the_replay_with_a_diff(recorded, change, parts):
    (problem,) = replay(recorded.replace(**change)).problems
    assert all(part in problem for part in parts), problem


def test_a_new_tool_is_shown_by_itself(recorded, desk):
    (problem,) = replay(recorded.replace(tools=[desk, page])).problems
    assert "differs at tools.page" in problem and "refund" not in problem


def test_cache_markers_and_a_reply_shortened_by_the_cap_are_no_difference(recorded):
    assert replay(recorded.replace(cache=False)).passed
    assert replay(recorded.replace(cache="1h", limits=Limits(usd=0.05))).passed


def test_a_recorded_cache_miss_is_neither_warned_of_nor_counted_in_a_replay(scripted, try_case, caplog):
    with Clock() as clock:

        @tool(timeout=None)  # A read could start, and the clock jump, while the reply is still being read.
        def wait() -> str:
            clock.advance(7_200)
            return "later"

        agent, _ = scripted([call("wait"), "OK"], name="late", system="Follow the policy. " * 2000, tools=[wait])
        live = try_case(agent, "expect: {contains: OK}", record=True, perform=["wait"])
    assert agent.get(live.trials[0].run_id).turns[1].cache_miss
    assert replay(agent).measures == pytest.approx(live.measures) and not caplog.messages


def test_a_tool_that_is_performed_is_compared_with_its_recorded_result_even_deep_in_a_line(scripted):
    ending = "old"

    @tool(effect="read")
    def dump() -> str:
        return f"{'x' * 5000} {ending} {'y' * 5000}"

    agent, _ = scripted([call("dump"), "OK"], tools=[dump])
    case_from(agent.run("Dump"))
    assert replay(agent, perform=["dump"]).passed
    ending = "new"
    assert replay(agent).passed
    _, old, new = replay(agent, perform=["dump"]).problems[0].split("\n")
    assert "x old y" in old and "x new y" in new and len(new) < 200


def test_subagents_side_by_side_each_get_their_own_replies_and_results(scripted):
    ticks = iter(range(9))

    @tool(effect="read")
    def tick() -> int:
        return next(ticks)

    def script(request):
        if request.results:
            return " ".join(results(request))
        return call("tick") if request.prompt == "same" else [call("helper", task="same")] * 3

    helper = Agent(name="helper", system="Count.", tools=[tick])
    agent, _ = scripted(script, tools=[helper.as_tool()])
    assert_replays(agent, agent.run("Go"))
    changed = agent.replace(tools=[helper.replace(system="Count twice.").as_tool()])
    assert "turn 1 of helper differs at system" in replay(changed).problems[0]


@pytest.mark.parametrize("name", [SONNET, OLD_HAIKU], ids=["server", "own"])
@pytest.mark.parametrize("cause", ["threshold", "overflow"])
def test_compactions_replay(scripted, name, cause):
    options = {"system": SYSTEM, "compact_at": 15_000} if cause == "threshold" else {}
    script = ScriptedModel(reading(20, 1_100), window=None if options else 8_000)
    agent, _ = scripted(script, model=name, tools=[page], **options)
    run = agent.run("Read")
    assert len(run.compactions) > 1
    assert_replays(agent, run)


def test_a_stored_result_is_recorded_whole_for_a_replay_and_for_a_live_eval(scripted):
    text = "가나다 " * 20_000 + "needle " + "라마바 " * 20_000

    @tool(effect="read")
    def export() -> list:
        return [text, Image(PNG)]

    def script(request):
        if request.turn == 2:
            return call("read_stored_result", handle=results(request)[0].split('handle "')[1][:10], search="needle")
        return call("export") if request.turn == 1 else results(request)[0]

    agent, _ = scripted(script, tools=[export])
    run = agent.run("Export")
    text = "changed since"
    case_from(run, expect="contains: needle")
    assert replay(agent).passed and evaluate(agent, "cases.yaml").passed


def test_a_conversation_becomes_one_case_and_a_fork_one_without_a_recording(scripted, desk):
    agent, model = scripted([call("add_note", text="x"), "One", "Two", "Other"], tools=[desk])
    first = agent.run("First", context="Monday")
    case_from(agent.run("Second", after=first), expect="{equals: Two, not_calls: add_note}")
    assert replay(agent).passed
    new_case = CaseFromRun(open_store(), agent.fork(first.id, 1, "Instead").id, None, None, Path())
    assert (new_case.recording, new_case.case["prompt"], model.request_count) == (None, "Instead", 4)


def test_a_waiting_run_replays_and_a_stopped_or_failed_one_fails_again(scripted, desk):
    agent, _ = scripted([call("refund", amount=1)], tools=[desk])
    assert_replays(agent, agent.run("Pay"), "waiting.yaml")
    for script, problem in [
        ([call("get_ticket", ticket_id="T")] * 5, "repeating"),
        ([Fault.status(400, "max_tokens: x!")], "x!"),
    ]:
        agent, _ = scripted(script, tools=[desk])
        with pytest.raises(RunError) as error:
            agent.run("Go")
        case_from(error.value.run, suite := f"{error.value.run.status}.yaml")
        assert problem in replay(agent, suite).problems[0]


def test_record_keeps_a_written_case_for_replay(scripted, desk, try_case):
    agent, _ = scripted([call("get_ticket", ticket_id="T"), "OK", '{"reason": "r", "passed": true}'], tools=[desk])
    expect = "expect: {contains: OK, rubric: Kind.}"
    with pytest.raises(SetupError, match="line 1: the case 'a' has no recording"):
        try_case(agent, expect, replay=True)
    assert try_case(agent, expect, record=True).passed
    result = replay(agent)
    assert (result.passed, result.notes, len(desk.done)) == (True, ["the rubric is not graded in a replay"], 1)
    assert not try_case(agent, "expect: {contains: other}", replay=True).passed
    (file,) = Path("cases.recordings").iterdir()
    whole = json.loads(file.read_bytes())
    for damaged in ("{", json.dumps(whole | {"journals": {}}), json.dumps(whole | {"setups": {}})):
        file.write_text(damaged, encoding="utf-8")
        with pytest.raises(SetupError, match="damaged"):
            replay(agent)


def test_a_recording_grows_with_the_turns_and_no_faster(scripted):
    def size(turns):
        script = ScriptedModel(reading(turns, 50), keeps_requests=False)
        run = scripted(script, tools=[page], limits=Limits(turns=None))[0].run("Read")
        return len(CaseFromRun(open_store(), run.id, None, None, Path()).text(json_lines=False, inline=True))

    assert size(50) < 10 * size(5)


TRICKY = st.sampled_from(
    ["no", "010", "1.10", "1e5", "null", "~", "", "<<", "a #1", "39,000", " x\n", "a\n\n", "\ufeff"]
)
TEXT = TRICKY | st.text() | st.text(" \n-#:|'\"가\t\r\x85")
DATA = st.recursive(
    TEXT | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(DATA, st.booleans())
def test_whatever_a_case_is_written_with_reads_back_the_same(value, ascii):
    (document,) = read_yaml(as_yaml([{"with": value}] * 2, ascii=ascii), Path())
    assert json.dumps(document.data()) == json.dumps([{"with": value}] * 2)
