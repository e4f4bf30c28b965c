import re
import unicodedata
from pathlib import Path

import pytest
from helpdesk import outcomes, results
from hypothesis import given
from hypothesis import strategies as st
from long_runs import OLD_HAIKU, assert_billed, filler, page
from media import png

from goppi import Document, Hooks, Image, Tool
from goppi.core import sizes
from goppi.testing import call
from goppi.testing.usage import text_tokens
from goppi.tools import large_results

FACT = "the code is 4711"
LOG = "FIRST\n" + "an ordinary line\n" * 20_000 + FACT + "\n" + "an ordinary line\n" * 20_000 + "LAST"


def giving(value, **options):
    return Tool(lambda: value, name="dump", description="Dump.", effect="read", **options)


def handle(request):
    return re.findall(r'handle "(\w+)"', "".join(map(str, request.messages)))[-1]


def read(**arguments):
    return lambda request: call("read_stored_result", handle=handle(request), **arguments)


def echo(request):
    return results(request)[0]


def test_the_model_gets_the_ends_the_size_and_a_handle_and_finds_the_middle(scripted):
    agent, model = scripted([call("dump"), read(search="CODE  is"), echo], tools=[giving(LOG)])
    run = agent.run("Find the code")
    (shown,) = results(model.requests[1])
    assert shown.startswith("FIRST") and shown.endswith("LAST") and f"{len(LOG):,} characters" in shown
    assert FACT not in shown and FACT in run.text
    assert agent.result(agent.get(run.id).turns[0].calls[0]) == LOG
    assert run.turns[-1].usage.prompt < 2_000
    assert_billed(model, run)


def test_the_reader_is_declared_from_the_first_request(scripted):
    agent, model = scripted([call("dump"), "done"], tools=[giving(LOG)])
    agent.run("Go")
    first, second = (request.body["tools"] for request in model.requests)
    assert first == second and [tool["name"] for tool in first] == ["dump", "read_stored_result"]


@pytest.mark.parametrize(
    ("text", "options", "is_stored"),
    [
        (filler(6_500), {}, False),
        (filler(8_500), {}, True),
        (filler(2_000), {"result_tokens": 500}, True),
        (filler(30_000), {"result_tokens": 50_000}, False),
        (filler(30_000), {"result_tokens": None}, False),
        ("shorter than any excerpt of it", {"result_tokens": 1}, False),
    ],
    ids=range(6),
)
def test_the_threshold_is_about_8000_tokens_or_the_tools_own(scripted, text, options, is_stored):
    agent, model = scripted([call("dump"), "done"], tools=[giving(text, **options)])
    agent.run("Go")
    (shown,) = results(model.requests[1])
    assert text_tokens(shown) < options.get("result_tokens", 1_200) if is_stored else shown == text


def test_hangul_is_not_counted_at_four_characters_a_token(scripted):
    agent, model = scripted([call("dump"), read(), "done"], tools=[giving("결제오류" * 10_000, result_tokens=20_000)])
    assert agent.run("Go").turns[0].calls[0].stored
    assert text_tokens(echo(model.requests[1])) < 1_200 and text_tokens(echo(model.requests[2])) < 4_100


def fifty_megabytes(form):
    line = "결제가 두 번 되었습니다. " * 30 if form == "hangul" else "an ordinary line " * 60
    lines = [line] * (50_000_000 // len(line.encode()))
    lines[len(lines) // 2] = f"비밀번호는 {FACT}"
    return {"list": lines, "dict": dict(enumerate(lines))}.get(form) or "\n".join(lines)


@pytest.mark.parametrize(
    "form", ["text", *(pytest.param(f, marks=pytest.mark.long) for f in ("hangul", "list", "dict"))]
)
def test_fifty_megabytes_work(scripted, form):
    agent, _ = scripted([call("dump"), read(search="비밀번호"), echo], tools=[giving(fifty_megabytes(form))], http=True)
    run = agent.run("Find it")
    assert FACT in run.text and run.turns[-1].usage.prompt < 3_000
    assert len(agent.result(run.turns[0].calls[0]).encode()) > 49_000_000


def test_a_result_past_the_limit_is_a_clear_error(scripted):
    agent, _ = scripted([call("dump"), echo], tools=[giving("x" * 100_000_001)])
    run = agent.run("Go")
    assert outcomes(run) == ["error"] and "over the limit of 100,000,000" in run.text


def test_it_can_be_read_after_a_resume_in_a_later_run_and_in_a_fork(scripted, desk):
    look = [read(search="code"), echo]
    agent, _ = scripted([call("dump"), call("refund", amount=1), *look * 3], tools=[giving(LOG), desk])
    run = agent.run("Go")
    agent.approve(run.id, run.pending[0].id)
    assert FACT in agent.replace().resume(run.id).text
    assert FACT in agent.replace().run("Again", after=run.id).text
    assert FACT in agent.replace().fork(run.id, 1).text


def test_a_handle_is_worth_nothing_in_another_conversation(scripted):
    def steal(_):
        return call("read_stored_result", handle=handle(model.requests[1]))

    agent, model = scripted([call("dump"), "done", steal, echo], tools=[giving(LOG)])
    agent.run("Mine")
    assert agent.run("Theirs").text == "No result of this conversation has that handle."


def test_hooks_redact_the_whole_result_before_it_is_stored(scripted):
    hooks = Hooks(after_tool=lambda ctx, call, content: content.replace(FACT, "the code is hidden"))
    agent, _ = scripted([call("dump"), read(search="code"), echo], tools=[giving(LOG)], hooks=hooks)
    assert "the code is hidden" in agent.run("Go").text
    assert not any(FACT.encode() in file.read_bytes() for file in Path(".goppi").iterdir() if file.is_file())


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text", "text": LOG},
        Document(LOG.encode(), title="Log"),
        {"type": "search_result", "source": "logs", "title": "Log", "content": [{"type": "text", "text": LOG}]},
    ],
    ids=["text", "document", "search result"],
)
def test_text_in_blocks_is_stored_too_and_images_stay(scripted, block):
    agent, model = scripted([call("dump"), read(search="code"), echo], tools=[giving([block, Image(png())])])
    run = agent.run("Go")
    assert [part["type"] for part in model.requests[1].results[0]["content"]] == ["text", "image"]
    assert FACT in run.text and run.turns[-1].usage.prompt < 4_000


def test_the_results_of_one_wide_reply_fit_the_window_together(scripted):
    wide = [call("page", number=number, tokens=6_000) for number in range(200)]
    run = scripted([wide, "done"], tools=[page], model=OLD_HAIKU)[0].run("Read")
    assert run.turns[1].usage.prompt < 120_000


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"offset": -1}, "The offset must be from 0 to"),
        ({"offset": 10**30}, "The offset must be from 0 to"),
        ({"search": "(a+)+$["}, "does not occur"),
        ({"search": "ordinary"}, "There are more matches"),
        ({"offset": len(LOG) - 4}, "That is the end"),
    ],
)
def test_the_reader_says_what_to_do_next(scripted, arguments, said):
    assert said in scripted([call("dump"), read(**arguments), echo], tools=[giving(LOG)])[0].run("Go").text


def test_hangul_is_found_however_it_is_composed():
    assert "[offset 0]" in large_results.search(unicodedata.normalize("NFD", "보고서.txt"), "보고서", 0)


@given(st.lists(st.tuples(st.sampled_from(["a ", "한", "😀", "\n"]), st.integers(1, 9_000)), min_size=1, max_size=5))
def test_the_pages_add_up_to_the_whole(runs):
    text, pages, offset = "".join(piece * count for piece, count in runs), [], 0
    while offset < len(text):
        part, _, footer = large_results.page(text, offset).rpartition("\n\n[Characters ")
        pages.append(part)
        offset = int(footer.split()[2])
    assert "".join(pages) == text and max(map(sizes.estimate, pages)) <= 4_000


@given(st.lists(st.integers(0, 400), min_size=1, max_size=40))
def test_searching_on_shows_every_match(gaps):
    text = "".join("." * gap + f"{number:02}needle" for number, gap in enumerate(gaps))
    shown = last = large_results.search(text, "needle", 0)
    while more := re.search(r"again from offset (\d+)", last):
        shown += (last := large_results.search(text, "needle", int(more[1])))
    assert all(f"{number:02}needle" in shown for number in range(len(gaps)))
