"""Headless Chromium against a viewer on a loopback port."""

import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import urljoin

import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from helpdesk import until
from playwright.sync_api import expect, sync_playwright
from sample_runs import HOSTILE, SHOWN, TOKEN, TOOLS, blow_up, store

from goppi import tool
from goppi.testing import Fault, call, thinking
from goppi.viewer import create_viewer, with_token
from goppi.viewer.run_pages import as_file

PATIENCE = 90  # Only a failure waits this many seconds. A slow page may refresh only every 30 seconds.
pytestmark = [pytest.mark.long, pytest.mark.timeout(4 * PATIENCE)]
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("THE VIEWER IS UNTESTED: chromium is not on PATH")
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium, args=QUIET))
        browser.close()


@contextmanager
def served(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/ui/"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def address(_own_folder):
    """The viewer is under a prefix. A page beside it acts as another site when it is reached as `localhost`."""
    app = FastAPI()
    app.mount("/ui", create_viewer(store(), who=with_token(TOKEN)))
    app.get("/other")(lambda html: HTMLResponse(html))
    with served(app) as address:
        yield address


@pytest.fixture
def page(browser, address):
    """A signed-in page. The test fails on a script error, a breach of the policy, or a request to another address."""
    faults, ours = [], (address.removesuffix("ui/"), "http://localhost:", "file:")
    with closing(browser.new_context(timezone_id="Asia/Seoul", locale="ko-KR")) as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(ours) or faults.append(request.url))
        page.goto(f"{address}?token={TOKEN}")
        yield page
    assert not faults


def go(page, link):
    page.goto(urljoin(page.url, link))


def test_from_a_bad_run_to_its_costly_turn_and_the_request_that_was_sent(shop, page):
    shop(blow_up(at=0)).run("배송 조회")
    bad = shop(blow_up()).run("중복 결제를 환불해 주세요")
    page.get_by_role("searchbox").fill("환불")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("[data-row]")).to_have_text([bad.id])
    page.get_by_role("link", name=bad.id).click()
    expect(page.get_by_role("table", name="Dollars by tool").get_by_role("row").first).to_contain_text("logs")
    page.wait_for_load_state()  # `all` does not wait.
    heights = [bar.bounding_box()["height"] for bar in page.locator(".bar .s1").all()]
    assert heights[4] > 5 * max(heights[:4] + heights[5:])

    page.locator(".bar.flagged").click()
    turn, costliest = page.locator(":target"), max(bad.turns, key=lambda turn: turn.cost)
    expect(turn).to_be_in_viewport()
    expect(turn).to_contain_text(f"Turn {costliest.number} tool_use blow-up")
    expect(turn).to_contain_text(f"${costliest.cost:.4f}")
    turn.get_by_role("link", name="Exact request").click()
    expect(page.locator("#request details[open] pre")).to_contain_text("2999 결제 승인")


def test_hostile_text_stays_text_on_every_page_and_in_the_file(shop, page):
    printable = HOSTILE[:-3]
    script = [[thinking(HOSTILE), HOSTILE, call("echo", text=HOSTILE)], Fault.status(529, HOSTILE)]
    agent = shop([*script, call("pay", to=HOSTILE), "Done."], name=printable, system=HOSTILE)
    agent.run(HOSTILE, run_id=printable, context=HOSTILE, owner=HOSTILE)
    agent.run("Go", run_id="other")
    Path("run.html").write_text(as_file(store(), printable), encoding="utf-8")
    page.reload()
    query = page.get_by_role("link", name=printable).get_attribute("href").partition("?")[2]
    pages = ["./", "inbox", "spend", f"run?{query}", f"turn?{query}&n=1", f"compare?{query}&id=other"]
    for each in [*pages, f"./?q={query[3:]}", Path("run.html").resolve().as_uri()]:
        go(page, each)
        assert SHOWN in page.locator("main").text_content(), each
        assert page.evaluate("[window.broken, document.scripts.length, document.images.length]") == [None, 1, 0]
    expect(page.locator(".card").first).to_have_css(
        "border-radius", "8px"
    )  # The file's own policy lets its style apply.


def test_a_call_is_found_and_denied_with_the_keyboard_alone(shop, page):
    agent = shop([call("logs", lines=2), call("pay", to="김"), "Not paid."])
    run = agent.run("환불")
    go(page, "spend")
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.type("logs")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    # What the key j sends while the keyboard is in Hangul.
    page.evaluate("document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 'ㅓ', code: 'KeyJ', bubbles: true}))")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    for key in ("j", "j", "j", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#turn-1 pre").last).to_be_visible()
    expect(page.get_by_role("button", name="Deny")).to_be_enabled()
    for key in ("k", "k", "Tab", "Tab", "Tab", "j", "Enter", "k", "Tab", "Tab"):
        page.keyboard.press(key)
    assert agent.get(run.id).pending, "Enter in the reason decides nothing"
    page.keyboard.press("Enter")
    expect(page.locator(".question")).to_have_count(0)
    (decision,) = agent.resume(run.id).turns[1].calls[0].decisions
    assert (decision.verdict, decision.reason) == ("denied", "j\nk")


@pytest.fixture
def live(shop):
    """`agent, finish = live(*later)`: the run `live` is in its second turn until `finish()` lets it go on and halt."""
    go_on, threads = threading.Event(), ThreadPoolExecutor(1)

    @tool(effect="read", timeout=None)
    def wait() -> str:
        """Wait for the test."""
        return f"waited {go_on.wait()}"

    def start(*later):
        agent = shop([call("logs", lines=2), call("wait"), *later], tools=[wait, *TOOLS])
        running = threads.submit(agent.run, "Go", run_id="live")
        until(lambda: [run.turns for run in store().runs()] == [2], PATIENCE)
        return agent, lambda: go_on.set() or running.result()

    with threads:
        yield start
        go_on.set()


def test_a_run_is_followed_live_and_approved(live, page):
    agent, finish = live(call("pay", to="김"), "환불했습니다.")
    page.get_by_role("link", name="live").click()  # The list has followed too.
    expect(page.locator("#turn-2")).to_contain_text("no result yet")
    page.locator("#turn-1 summary").click()
    finish()
    expect(page.locator(".question")).to_contain_text("김")
    expect(page.locator("#turn-1 pre").last).to_be_visible()
    expect(page.locator("#turn-1 summary")).to_be_focused()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".question")).to_have_count(0)
    assert agent.resume("live").turns[2].calls[0].text == "paid 김"
    expect(page.locator("#turn-4")).to_contain_text("환불했습니다.")
    expect(page.locator("main[data-live]")).to_have_count(0)


def test_a_refresh_in_the_middle_of_a_click_does_not_lose_it(live, page):
    _, finish = live("Done.")
    go(page, "run?id=live")
    page.locator("#turn-1 summary").hover()
    page.mouse.down()
    finish()
    page.evaluate("refresh()")
    page.mouse.up()
    expect(page.locator("#turn-3")).to_contain_text("Done.")
    assert page.locator("#turn-1 pre").last.is_visible()


def test_the_inbox_never_moves_under_an_approver(shop, page):
    agent = shop([call("pay", to="first"), call("pay", to="second")])
    agent.run("Go")
    go(page, "inbox")
    agent.run("Go")
    expect(page.get_by_role("status")).to_contain_text("has changed")
    expect(page.locator(".arguments q")).to_have_text(["first"])


def test_a_form_on_another_site_decides_nothing(shop, page, address):
    agent = shop([call("pay", to="A")])
    run = agent.run("Go")
    go(page, "inbox")
    form = page.locator("form.decision").evaluate("form => form.outerHTML")
    form = form.replace("./decide", urljoin(page.url, "decide"))
    page.goto(address.replace("127.0.0.1", "localhost").replace("ui/", "other?html="))
    page.set_content(form.replace("disabled", ""))
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("main")).to_contain_text("Another site")
    assert agent.get(run.id).pending
    page.get_by_role("link", name="Continue").click()
    expect(page.get_by_role("link", name=run.id)).to_be_visible()


@pytest.fixture
def elsewhere():
    """Another server, and the cookies that it got. Name it before `page`, so that it outlasts the browser's sockets."""
    other, seen = FastAPI(), []

    @other.get("/{path:path}")
    def note(request: Request):
        seen.append(request.headers.get("cookie"))

    with served(other) as address:
        yield address, seen


def test_a_server_on_another_port_gets_no_cookie(elsewhere, page):
    address, seen = elsewhere
    tab = page.context.new_page()
    for path in ("/", "/ui", "/ui/", "/ui/inbox", "/ui/~/"):
        tab.goto(urljoin(address, path))
    assert len(seen) >= 5 and not any(seen)
    assert [cookie["value"] for cookie in page.context.cookies()] == [TOKEN]


def test_a_link_without_ones_own_folder_needs_no_second_sign_in(shop, page, address):
    shop(["Done."]).run("Go", run_id="a")
    mine = page.url
    for folder in ("", f"~{'0' * 24}/"):
        page.goto(f"{address}{folder}run?id=a#turn-1", wait_until="commit")
        expect(page).to_have_url(f"{mine}run?id=a#turn-1")
        page.wait_for_load_state()
    page.context.clear_cookies()
    page.reload()
    for token, then in (("wrong", "not right"), (TOKEN, "Done.")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("main")).to_contain_text(then)


def test_pages_fit_a_phone_follow_the_theme_and_give_the_readers_time(shop, page):
    run = shop([*blow_up()[:-1], call("pay", to="가" * 500)]).run("a" * 500, run_id="r" * 200)
    page.set_viewport_size({"width": 360, "height": 700})
    for each in (
        "inbox",
        "spend",
        f"turn?id={run.id}&n=1",
        f"compare?id={run.id}&id={run.id}",
        "./",
        f"run?id={run.id}",
    ):
        go(page, each)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, each
    in_seoul = datetime.fromtimestamp(run.started_at, timezone(timedelta(hours=9)))
    expect(page.locator(".facts time")).to_have_text(f"{in_seoul:%Y-%m-%d %H:%M:%S}")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 244)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 20, 23)")
