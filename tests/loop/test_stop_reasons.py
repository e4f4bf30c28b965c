import pytest
from helpdesk import last_text, outcomes, results
from pydantic import BaseModel

from goppi import RunError
from goppi.testing import Reply, call, thinking

SEARCH = {"type": "web_search_20260318", "name": "web_search", "max_uses": 1}
SEARCHING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "환율"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


class Verdict(BaseModel):
    refund: bool
    why: str


def unfinished(agent, prompt="Go"):
    with pytest.raises(RunError) as caught:
        agent.run(prompt)
    return caught.value.run


@pytest.mark.parametrize("stop_reason", ["end_turn", "stop_sequence"])
def test_the_answer_is_all_of_the_final_text(scripted, stop_reason):
    agent, _ = scripted([Reply("첫째, ", "둘째.", stop_reason=stop_reason)])
    run = agent.run("Go")
    assert (run.status, run.text, run.output) == ("done", "첫째, 둘째.", "첫째, 둘째.")


def test_a_reply_is_echoed_verbatim_with_blocks_that_are_new(scripted, desk):
    novel = {"type": "hologram", "frames": [1, {"a": None}]}
    agent, model = scripted(
        [[thinking("hm"), novel, "Looking.", call("get_ticket", ticket_id="T-1")], "Done"], tools=desk
    )
    run = agent.run("Go")
    assert model.requests[1].messages[1]["content"] == run.turns[0].content
    assert novel in run.turns[0].content
    assert results(model.requests[1]) == ["T-1 is open"]
    assert run.text == "Done"


def test_a_paused_turn_is_sent_back_unchanged(scripted):
    agent, model = scripted([Reply(SEARCHING, stop_reason="pause_turn"), [FOUND, "1,300원"]], tools=[SEARCH])
    run = agent.run("Go")
    assert model.requests[1].messages[-1] == {"role": "assistant", "content": run.turns[0].content}
    assert run.text == "1,300원"


def test_endless_pauses_end_within_the_limits(scripted):
    def pause(request):
        return Reply(SEARCHING | {"id": f"srvtoolu_{len(request.messages)}"}, stop_reason="pause_turn")

    agent, model = scripted(pause, tools=[SEARCH])
    assert unfinished(agent).reason == "pause_turn"
    assert len(model.requests) == 20


def test_a_cut_call_never_runs_and_gets_more_room(scripted, desk):
    cut = Reply(call("add_note", '{"text": "T-1"'), stop_reason="max_tokens")
    agent, model = scripted([cut, call("add_note", text="whole"), "Done"], tools=desk)
    agent.run("Go")
    assert desk.done == [("add_note", "whole")]
    assert [request.body["max_tokens"] for request in model.requests[:2]] == [32_000, 64_000]
    assert model.requests[1].messages == model.requests[0].messages


def test_a_whole_call_beside_a_cut_one_does_not_run_either(scripted, desk):
    cut = Reply(call("add_note", text="a"), call("add_note", '{"te'), stop_reason="max_tokens")
    agent, _ = scripted([cut, "Done"], tools=desk)
    assert agent.run("Go").text == "Done"
    assert desk.done == []


def test_cut_calls_are_asked_for_a_bounded_number_of_times(scripted, desk):
    agent, model = scripted(lambda _: Reply(call("add_note", '{"te'), stop_reason="max_tokens"), tools=desk)
    run = unfinished(agent)
    assert (run.status, run.reason, desk.done) == ("stopped", "max_tokens", [])
    assert [request.body["max_tokens"] for request in model.requests] == [32_000, 64_000, 128_000, 128_000]
    assert "too long" in last_text(model.requests[-1])


def test_cut_text_is_continued_and_joined(scripted):
    agent, model = scripted([Reply("하나 ", stop_reason="max_tokens"), Reply("둘 ", stop_reason="max_tokens"), "셋"])
    assert agent.run("Go").text == "하나 둘 셋"
    assert "Continue exactly" in last_text(model.requests[1])


def test_text_that_never_ends_is_not_an_answer(scripted):
    agent, _ = scripted(lambda _: Reply("x", stop_reason="max_tokens"))
    run = unfinished(agent)
    assert (run.reason, run.partial_text) == ("max_tokens", "x" * 6)
    with pytest.raises(RunError, match="resume"):
        _ = run.text


def test_cut_output_is_asked_for_again_whole(scripted):
    agent, model = scripted(
        [Reply('{"refund": tr', stop_reason="max_tokens"), '{"refund": true, "why": "중복"}'], output=Verdict
    )
    assert agent.run("Go").output == Verdict(refund=True, why="중복")
    assert model.requests[1].body["max_tokens"] == 64_000
    assert model.requests[1].body["output_config"]["format"]["type"] == "json_schema"


def test_output_that_does_not_validate_is_corrected_or_fails(scripted):
    agent, model = scripted(['{"refund": "maybe"}', '{"refund": false, "why": "no"}'], output=Verdict)
    assert agent.run("Go").output.refund is False
    assert "refund" in last_text(model.requests[1])
    assert unfinished(scripted(lambda _: "prose", output=Verdict)[0]).reason == "output"


def test_an_empty_reply_is_asked_for_once_more(scripted):
    agent, _ = scripted([Reply(), "Here"])
    assert agent.run("Go").text == "Here"
    agent, _ = scripted([Reply(), Reply(" \n")])
    run = agent.run("Go")
    assert (run.status, run.reason, run.text) == ("done", "empty", "")


def test_a_refusal_discards_its_output_and_names_the_category(scripted, desk):
    refusal = Reply("Sure, first", call("add_note", text="x"), stop_reason="refusal", stop_details={"category": "bio"})
    agent, model = scripted([refusal, "Fine"], tools=desk)
    run = unfinished(agent)
    assert (run.status, run.reason, run.partial_text, desk.done) == ("failed", "refusal", "", [])
    assert "bio" in run.detail
    assert agent.run("Something else", after=run).text == "Fine"
    assert "Sure" not in str(model.requests[1].messages)


def test_a_broken_schema_runs_nothing(scripted, desk):
    broken = Reply(call("add_note", text="x"), stop_reason="schema_enforcement_failed")
    agent, _ = scripted([broken, "Done"], tools=desk)
    assert agent.run("Go").text == "Done"
    assert unfinished(scripted([broken] * 3, tools=desk)[0]).reason == "schema_enforcement_failed"
    assert desk.done == []


def test_a_full_window_is_not_an_answer(scripted):
    agent, _ = scripted([Reply("The beginning", stop_reason="model_context_window_exceeded")])
    run = unfinished(agent)
    assert (run.status, run.reason, run.partial_text) == ("stopped", "context_window", "The beginning")


def test_a_compaction_block_is_kept_and_the_run_goes_on(scripted):
    block = {"type": "compaction", "content": "So far: nothing.", "encrypted_content": "abc"}
    agent, model = scripted([Reply(block, stop_reason="compaction"), "Done"])
    assert agent.run("Go").text == "Done"
    assert model.requests[1].messages[-1]["content"][-1] == block


def test_a_server_timeout_is_resumed_with_its_token(scripted):
    details = {"resumption": {"type": "available", "token": "tok"}}
    agent, model = scripted(
        [Reply("Half", stop_reason="server_timeout", stop_details=details), " and half"],
        request={"resumption": {"type": "enabled"}},
        betas=["resumption-2026-10-08"],
    )
    assert agent.run("Go").text == "Half and half"
    assert model.requests[1].body["resumption"] == {"type": "enabled", "token": "tok"}


def test_a_server_timeout_without_a_token_is_asked_for_again(scripted):
    agent, _ = scripted([Reply("Half", stop_reason="server_timeout"), "Whole"])
    assert agent.run("Go").text == "Whole"


def test_an_unknown_stop_reason_stops_and_runs_nothing(scripted, desk):
    agent, _ = scripted([Reply(call("add_note", text="x"), stop_reason="solar_flare")], tools=desk)
    run = unfinished(agent)
    assert (run.reason, desk.done, outcomes(run)) == ("unknown_stop_reason", [], [])
    assert "solar_flare" in run.detail
