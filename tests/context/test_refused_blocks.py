"""What the API would refuse is not sent, and what it refuses all the same does not end a conversation."""

import base64
import io
from pathlib import Path

import PIL.Image
import pytest
from helpdesk import results
from hypothesis import given, settings
from hypothesis import strategies as st
from journals import comparing_with_the_journal
from media import jpeg, pdf, png

from goppi import Agent, Document, Image, Retries, RunError, Tool, tool
from goppi.agent import config_of
from goppi.core.history import History
from goppi.core.values import decode, encode
from goppi.reports.trace import request_of, trace_of
from goppi.runtime.repairs import MOST_ATTEMPTS
from goppi.testing import Fault, Reply, ScriptedModel, call
from goppi.toolsets import Files

CODE = {"type": "code_execution_20260120", "name": "code_execution"}
SEARCH = {"type": "web_search_20260318", "name": "web_search", "max_uses": 1}
FOUND = {"type": "search_result", "source": "kb/1", "title": "Refunds", "content": [{"type": "text", "text": "7 days"}]}


def giving(*values, **options):
    return Tool(lambda number=0: values[int(number)], name="fetch", effect="read", **options)


def sent_images(request):
    blocks = [block for message in request.messages for block in message["content"]]
    blocks += [inner for block in blocks if isinstance(block.get("content"), list) for inner in block["content"]]
    data = [base64.b64decode(block["source"]["data"]) for block in blocks if block["type"] == "image"]
    return [PIL.Image.open(io.BytesIO(each)) for each in data]


def failed(action, *args, **options):
    with pytest.raises(RunError) as failure:
        action(*args, **options)
    return failure.value.run


def test_a_tall_screenshot_is_shrunk_before_it_is_sent(scripted):
    Path("page.png").write_bytes(png(400, 9000))
    agent, model = scripted([call("read_file", path="page.png"), "Seen", "Again"], tools=[Files(".")])
    agent.run("And now?", after=agent.run("Look"))
    assert [sent_images(request)[0].size for request in model.requests[1:]] == [(356, 8000)] * 2


@pytest.mark.parametrize("platform, is_shrunk", [("bedrock", True), ("claude", False)])
def test_an_image_is_shrunk_only_where_its_base64_is_over_the_limit(scripted, platform, is_shrunk):
    picture = png(1200, 1200, noise=True)
    agent, model = scripted(ScriptedModel(["Seen"], platform=platform))
    agent.run([Image(picture), "Look"])
    (sent,) = sent_images(model.requests[0])
    assert (sent.format, sent.size) == ("JPEG" if is_shrunk else "PNG", (1200, 1200))


def test_a_photo_that_is_shrunk_stays_the_right_way_up(scripted):
    photo, tags = io.BytesIO(), PIL.Image.Exif()
    tags[0x0112] = 6  # As a phone that is held upright saves it.
    PIL.Image.new("RGB", (8800, 440)).save(photo, "JPEG", exif=tags)
    agent, model = scripted(["Seen"])
    agent.run([Image(photo.getvalue()), "Look"])
    assert sent_images(model.requests[0])[0].size == (400, 8000)


def test_an_image_with_the_wrong_media_type_is_sent_with_the_right_one(scripted):
    mislabelled = {"type": "image", "source": Image(jpeg()).block["source"] | {"media_type": "image/png"}}
    assert scripted([call("fetch"), "Seen"], tools=[giving([mislabelled])])[0].run("Look").text == "Seen"


def test_the_twenty_first_image_shrinks_the_earlier_ones_too(scripted):
    tools = [giving([Image(png(2400, 24))], [Image(png(8, size)) for size in range(1, 21)])]
    agent, model = scripted([call("fetch", number=0), call("fetch", number=1), "Seen"], tools=tools)
    agent.run("Look")
    assert [sent_images(request)[0].width for request in model.requests[1:]] == [2400, 2000]


def test_past_the_most_images_the_oldest_give_way(scripted):
    tools = [giving([Image(png(width, 8)) for width in range(1, 121)])]
    agent, model = scripted([call("fetch"), "Seen"], tools=tools, model="claude-haiku-4-5")
    agent.run("Look")
    assert [image.width for image in sent_images(model.requests[1])] == list(range(21, 121))


@pytest.mark.parametrize("limit_is_known", [True, False])
def test_photos_that_are_too_large_together_are_shrunk(scripted, limit_is_known):
    def gateway(request):
        return Fault.status(413, "Too large") if len(encode(request.body)) > 6 * 2**20 else None

    script = [[call("fetch", number=number) for number in range(8)], "Seen"]
    model = ScriptedModel(script, platform="bedrock") if limit_is_known else ScriptedModel(script, refuses=gateway)
    run = scripted(model, tools=[giving(*[Image(png(850, 850, noise=True))] * 8)])[0].run("Look")
    assert len(sent_images(model.requests[-1])) == 8 and not run.compactions
    assert bool(model.unforeseen) != limit_is_known


def test_a_cloud_is_sent_no_link(scripted):
    link = Image("https://example.com/cat.png")
    agent, model = scripted(ScriptedModel([call("fetch"), "Done"], platform="bedrock"), tools=[giving(link)])
    assert "takes no URL" in failed(agent.run, [link, "Look"]).detail and not model.requests
    agent.run("Fetch it")
    assert "takes no URL" in results(model.requests[1])[0]


@pytest.mark.parametrize(
    "bad, why",
    [
        (Document(pdf(password="secret")), "password"),
        (Image(png(64, 64, noise=True)[:2000]), "Could not process image"),
        (Document(pdf(pages=700)), "pages"),
    ],
    ids=["locked", "truncated", "long"],
)
def test_a_refused_file_in_a_result_gives_way_to_a_note_once(scripted, bad, why):
    good = [Image(png()), Document(pdf())]
    agent, model = scripted([call("fetch"), "Partly seen", "Sure"], tools=[giving([*good, bad, *good])])
    run = agent.run("Read them")
    assert agent.run("Go on", after=run).text == "Sure" and len(model.unforeseen) == 1
    (result,) = model.requests[2].results
    assert [block["type"] for block in result["content"]] == ["image", "document", "text", "image", "document"]
    assert why in result["content"][2]["text"]

    store = config_of(agent).writer().store
    trace = trace_of(store, store.load(run.id))
    assert [incident.kind for incident in trace.incidents] == ["broken attempt", "repair"] and len(run.repairs) == 1
    assert decode(request_of(store, trace, 2).body) == model.requests[2].body
    assert run.turns[0].calls[0].result[2] == bad.block


def test_of_many_files_only_the_refused_ones_are_removed(scripted):
    files = [Document(pdf(password="secret" if number % 3 == 0 else None)) for number in range(24)]
    agent, model = scripted([call("fetch"), "Seen"], tools=[giving(files)])
    agent.run("Read them")
    assert [block["type"] for block in model.requests[-1].results[0]["content"]] == ["text", "document", "document"] * 8


def test_more_refused_files_than_attempts_still_get_an_answer(scripted):
    agent, model = scripted([call("fetch"), "None"], tools=[giving([Document(pdf(password="secret"))] * 45)])
    assert agent.run("Read them").text == "None" and model.request_count < MOST_ATTEMPTS


@pytest.mark.parametrize("bad", [Document(pdf(password="x"), title="계약서"), Image(png(64, 64, noise=True)[:2000])])
def test_the_users_own_attachment_fails_clearly_and_the_next_message_works(scripted, bad):
    agent, model = scripted(["Hello", "Sure"])
    run = failed(agent.run, [bad, "Read this"], after=agent.run("Hi"))
    assert f"refuses the prompt because of its {bad.block['type']}" in run.detail and len(model.unforeseen) == 1
    assert failed(agent.resume, run.id).detail == run.detail
    assert agent.run("Then without it", after=run).text == "Sure"
    assert "has been removed" in repr(model.requests[-1].messages) and "Read this" in repr(model.requests[-1].messages)


def test_a_repeated_search_gets_no_note_beside_its_results(scripted):
    agent, model = scripted([call("fetch"), call("fetch"), "Done"], tools=[giving([FOUND])])
    agent.run("Search")
    assert model.requests[2].results[0]["content"] == [FOUND]


def test_search_results_beside_other_content_go_as_text(scripted):
    agent, model = scripted([call("fetch"), "Done"], tools=[giving(["One hit:", FOUND])])
    agent.run("Search")
    assert results(model.requests[1]) == ["One hit:\nRefunds (kb/1)\n7 days"]


def test_a_compaction_keeps_no_citation_of_a_search_that_it_removes(scripted):
    searched = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"url": "https://example.com"}]},
    ]
    citation = {"type": "web_search_result_location", "url": "https://example.com"}
    cited = {"type": "text", "text": "1,947 m.", "citations": [citation]}
    script = [[*searched, call("fetch", number=0)], [cited, call("fetch", number=1)], "Done"]
    tools = [giving("word " * 4000, "other " * 4000), SEARCH]
    agent, model = scripted(script, tools=tools, compact_at=9_000)
    assert len(agent.run("How high?").compactions) == 1 and "1,947 m." in repr(model.requests[-1].messages)


def test_a_call_with_a_command_for_its_name_is_answered_as_invalid(scripted):
    run = scripted([call("ls -la " * 33), "Sorry"], tools=[giving("")])[0].run("Go")
    assert (run.text, run.turns[0].calls[0].outcome) == ("Sorry", "invalid")


def test_another_makers_call_ids_are_all_mended_at_once():
    script = [call("fetch", number=number) | {"id": f"functions.fetch:{number}"} for number in range(3)]
    agent = Agent(tools=[giving("a", "b", "c")], model="kimi", client=ScriptedModel([*script, "Done"]))
    with ScriptedModel(["Sure"]) as claude:
        assert agent.replace(model="claude-sonnet-5-6", client=claude).run("More", after=agent.run("Go")).text == "Sure"
        assert len(claude.refusals) <= 1
        claude.refusals.clear()


@pytest.mark.parametrize("compacted", [False, True])
def test_a_conversation_goes_on_through_another_account(scripted, compacted):
    script = [call("fetch", number=0), call("fetch", number=1), "Done"]
    tools = [giving("word " * 4000, "other " * 4000)]
    agent, _ = scripted(script, tools=tools, compact_at=9_000 if compacted else None)
    run = agent.run("Go")
    with ScriptedModel(["Sure", "Again"], account="other") as other:
        agent = agent.replace(client=other)
        assert agent.run("More", after=agent.run("And?", after=run)).text == "Again"
    assert 1 <= len(other.unforeseen) <= 2 and len(run.compactions) == compacted


@pytest.mark.parametrize("skills", [None, [{"type": "anthropic", "skill_id": "xlsx", "version": "latest"}]])
def test_a_container_is_used_until_it_has_expired(scripted, skills):
    script = [Reply("Made it", container="container_1"), "Still there", Reply("Anew", container="container_2"), "Yes"]
    options = {"request": {"container": {"skills": skills}}, "betas": ["skills-2025-10-02"]} if skills else {}
    agent, model = scripted(script, tools=[CODE], **options)
    run = agent.run("Is it there?", after=agent.run("Make a sheet"))
    model.expire_containers()
    agent.run("Sure?", after=agent.run("And now?", after=run))
    expected = [None, "container_1", "container_1", None, "container_2"]
    if skills:
        expected = [{"skills": skills} | ({"id": each} if each else {}) for each in expected]
    assert [request.body.get("container") for request in model.requests] == expected
    assert "has expired" in repr(model.requests[3].messages[-1])


@pytest.mark.parametrize("outage", [False, True])
def test_a_plain_500_costs_the_container_only_if_that_cures_it(scripted, outage):
    errors = iter(range(4))

    def refuses(request):
        is_down = request.turn > 1 and next(errors, None) is not None if outage else "container" in request.body
        return Fault.status(500) if is_down else None

    agent, model = scripted(ScriptedModel([Reply("Made", container="c_1"), "Done"], refuses=refuses), tools=[CODE])
    agent.run("More", after=agent.run("Go"))
    assert ("container" in model.requests[-1].body) == outage


def test_code_that_waited_for_an_approval_outlives_its_container(scripted):
    @tool(approval=True)
    def pay():
        return [Image(png()), "Paid"]

    pay.extra = {"allowed_callers": [CODE["type"]]}
    program = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}}
    from_code = call("pay") | {"caller": {"type": CODE["type"], "tool_id": "srvtoolu_1"}}
    agent, model = scripted([Reply(program, from_code, container="c_1"), "Done"], tools=[pay, CODE])
    run = agent.run("Go")
    model.expire_containers()
    agent.approve(run.id, run.pending[0].id)
    assert agent.resume(run.id).text == "Done" and results(model.requests[-1]) == ["[image]\nPaid"]


def test_an_overflow_in_a_gateways_words_is_compacted(scripted):
    def gateway(request):
        is_long = len(encode(request.messages)) > 30_000 and not request.wants_summary
        return Fault.status(400, "This endpoint's maximum context length is 8000 tokens.") if is_long else None

    model = ScriptedModel([call("fetch", number=0), call("fetch", number=1), "Done"], refuses=gateway)
    assert len(scripted(model, tools=[giving("word " * 4000, "other " * 4000)])[0].run("Go").compactions) == 1


def test_a_prompt_that_no_window_holds_does_not_end_the_conversation(scripted):
    agent, model = scripted(ScriptedModel(["Hello", "Sure"], window=5_000))
    run = failed(agent.run, "word " * 10_000, after=agent.run("Hi"))
    assert run.reason == "context_window" and agent.run("Something shorter", after=run).text == "Sure"
    assert "too long for the model" in repr(model.requests[-1].messages)


def test_a_result_that_no_window_holds_gives_way_to_a_note(scripted):
    model = ScriptedModel([call("fetch"), "Done"], window=5_000)
    scripted(model, tools=[giving("word " * 10_000, result_tokens=None)])[0].run("Go")
    assert "too long for the model" in results(model.requests[-1])[0]


@pytest.mark.parametrize(
    "message, attempts",
    [("metadata.user_id: too long", 1), ("Invalid value for metadata", 1), ("Your organization forbids this", 20)],
)
def test_an_error_in_the_users_settings_is_reported_and_costs_the_history_nothing(scripted, message, attempts):
    def refuses(request):
        return Fault.status(400, message) if "metadata" in request.body else None

    script = [call("fetch", number=0), call("fetch", number=1), "Done", "Sure"]
    agent, model = scripted(ScriptedModel(script, refuses=refuses), tools=[giving(Image(png()), "b")])
    first = agent.run("Go")
    run = failed(agent.replace(request={"metadata": {"user_id": "u"}}).run, "More", after=first)
    assert message in run.detail and (run.cost, run.repairs) == (0, []) and len(model.unforeseen) <= attempts
    agent.run("Again", after=run)
    assert "removed" not in repr(model.requests[-1].messages) and "diagnostics" in model.requests[-1].body
    assert len(sent_images(model.requests[-1])) == 1


def test_a_refusal_that_does_not_recur_removes_nothing(scripted):
    agent, model = scripted([call("fetch"), *[Fault.status(400, "Try again")] * 3, "Done"], tools=[giving("a")])
    assert agent.run("Go").repairs == [] and results(model.requests[-1]) == ["a"]


def test_a_gateway_that_words_each_refusal_anew_gets_a_bounded_number_of_attempts(scripted):
    words = (f"Refused: {'x' * length}" for length in range(1000))
    model = ScriptedModel([], refuses=lambda _: Fault.status(400, next(words)))
    failed(scripted(model)[0].run, "Go")
    assert model.request_count <= MOST_ATTEMPTS


@pytest.mark.parametrize("size, sent", [((1, 16_001), (1, 8000)), ((20_000, 1), (8000, 1))])
def test_an_image_that_is_one_pixel_thin_stays_so(scripted, size, sent):
    agent, model = scripted(["Seen"])
    agent.run([Image(png(*size)), "Look"])
    assert sent_images(model.requests[0])[0].size == sent


def test_an_image_with_too_many_pixels_to_decode_is_not_sent(scripted):
    PIL.Image.new("1", (14_000, 14_000)).save(huge := io.BytesIO(), "PNG")
    agent, model = scripted([call("fetch"), "Done"], tools=[giving(Image(huge.getvalue()))])
    agent.run("Look")
    assert "too many pixels" in results(model.requests[1])[0]


def padded_pdf(megabytes, title):
    return Document(pdf() + b" " * (megabytes * 2**20), title=title)


def test_the_users_attachment_outlasts_a_tools_when_both_do_not_fit(scripted):
    agent, model = scripted(
        ScriptedModel([call("fetch"), "Done"], platform="bedrock"), tools=[giving(padded_pdf(8, "theirs"))]
    )
    agent.run([padded_pdf(8, "mine"), "Compare them"])
    assert model.requests[1].messages[0]["content"][0]["title"] == "mine"
    assert "too large" in results(model.requests[1])[0]


def test_a_prompt_that_the_platform_cannot_take_is_not_sent(scripted):
    agent, model = scripted(ScriptedModel([], platform="bedrock"))
    assert "over the 20 MB" in failed(agent.run, [padded_pdf(16, "mine"), "Read it"]).detail and not model.requests


def test_an_older_pdf_gives_way_when_two_have_too_many_pages_together(scripted):
    agent, model = scripted(["One", "Two"], model="claude-haiku-4-5")
    agent.run([Document(pdf(pages=60), title="new"), "And this"], after=agent.run([Document(pdf(pages=60)), "Read"]))
    blocks = [block for message in model.requests[-1].messages for block in message["content"]]
    assert [block["title"] for block in blocks if block["type"] == "document"] == ["new"]


def test_a_paused_turn_goes_on_after_its_container_has_expired(scripted):
    def paused(_):
        program = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}}
        return Reply(program, stop_reason="pause_turn", container="c_1")

    def expired(request):
        return Fault.status(404, "Container not found") if "container" in request.body else None

    agent, model = scripted(ScriptedModel([paused, "Done", "Sure"], refuses=expired), tools=[CODE])
    assert agent.run("More", after=agent.run("Go")).text == "Sure" and len(model.unforeseen) == 1


def test_an_extra_and_a_block_that_are_refused_in_the_same_words_do_not_end_the_conversation(scripted):
    def gateway(request):
        return (
            Fault.status(400, "Bad request")
            if b"cache_control" in (body := encode(request.body)) or b"ODD" in body
            else None
        )

    first = scripted([call("fetch"), "Done"], tools=[giving("ODD")])[0].run("Go")
    assert (
        scripted(ScriptedModel(["Sure"], refuses=gateway), tools=[giving("ODD")])[0].run("More", after=first).text
        == "Sure"
    )


def test_loading_a_run_with_a_repair_in_every_turn_decodes_its_history_only_once(scripted, monkeypatch):
    script = [*(call("fetch", number=number) for number in range(10)), "Seen"]
    agent, _ = scripted(script, tools=[giving(*(Image(png(height, 9000)) for height in range(2, 12)))])
    with comparing_with_the_journal():
        run = agent.run("Look")
    decoded, messages = [], History.messages
    monkeypatch.setattr(History, "messages", lambda history: decoded.append(1) or messages(history))
    assert len(agent.get(run.id).repairs) == 10 and len(decoded) <= 1


MARK = "REFUSED"
PLACES = ["prompt", "context", "attachment", "result", "inner text", "inner document", "text", "call", "thinking"]


def refusing(names_the_block, is_on):
    def find(content, path):
        for index, block in enumerate(content):
            inner = block.get("content") if block["type"] == "tool_result" else None
            if isinstance(inner, list) and (found := find(inner, f"{path}.{index}.tool_result.content")):
                return found
            if MARK in repr(block):
                return f"{path}.{index}"
        return None

    def refuses(request):
        paths = (find(message["content"], f"messages.{n}.content") for n, message in enumerate(request.messages))
        if not (is_on() and (path := next(filter(None, paths), None))):
            return None
        return Fault.status(400, f"{path}: Not allowed" if names_the_block else "Bad request")

    return refuses


@settings(max_examples=80)
@given(
    marked=st.sets(st.tuples(st.integers(0, 3), st.sampled_from([*PLACES, "summary"])), min_size=1, max_size=3),
    names_the_block=st.booleans(),
    refused_from=st.integers(0, 4),
    compact_at=st.sampled_from([None, 2_500]),
    name=st.sampled_from(["claude-sonnet-5-6", "claude-haiku-4-5"]),
)
def test_whatever_is_refused_and_wherever_it_is_the_next_message_gets_an_answer(
    marked, names_the_block, refused_from, compact_at, name
):
    number, steps = 0, []

    def text(place):
        return f"{place} {number}" + f" {MARK}" * ((number, place) in marked)

    def document(place):
        return Document(text(place).encode())

    def fetch(kind: str, note: str = ""):
        return text("result") + " word" * 600 if kind == "plain" else [text("inner text"), document("inner document")]

    model = ScriptedModel(
        lambda _: steps.pop(0) if steps else "Done",
        summary=lambda _: text("summary"),
        refuses=refusing(names_the_block, lambda: number >= refused_from),
    )
    tools = [Tool(fetch, effect="read")]
    agent = Agent(client=model, model=name, tools=tools, compact_at=compact_at, store=":memory:", retries=Retries(0))
    run = None
    with comparing_with_the_journal():
        for number in range(5):  # Nothing is marked in the last message.
            thought = {"type": "thinking", "thinking": text("thinking")}
            steps[:] = [[thought, text("text"), call("fetch", kind="plain", note=text("call")), call("fetch", kind="")]]
            own_is_refused = number >= refused_from and any((number, place) in marked for place in PLACES[:3])
            try:
                run = agent.run([document("attachment"), text("prompt")], context=text("context"), after=run)
            except RunError as error:
                run = error.run
            assert run.status == ("failed" if own_is_refused else "done"), run.detail
    assert model.refusals == []
    if names_the_block and not compact_at:  # Then nothing else is lost.
        kept = repr(model.requests[-1].messages)
        for number in range(5):
            assert all(text(place) in kept for place in PLACES[:3] if (number, place) not in marked)
            if not (number >= refused_from and any((number, place) in marked for place in PLACES[:3])):
                assert all(text(place) in kept for place in PLACES[3:-1] if (number, place) not in marked)
