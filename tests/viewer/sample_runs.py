"""Tools and scripts for runs that are worth looking at."""

import html
import re

from goppi import tool
from goppi.store.locations import open_store
from goppi.testing import call

TOKEN = "the-token"
SYSTEM = "You answer for a shop. " * 400  # Long enough to be cached.
HOSTILE = (
    '</pre></title></textarea>"\'><script>window.broken = 1</script><img src=x onerror="window.broken = 1">'
    "{{ 7 * 7 }} [a](javascript:1) \u202e\x1b"
)
SHOWN = HOSTILE.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b")


@tool(effect="read", result_tokens=None)
def logs(lines: int) -> str:
    """Read the logs."""
    return "\n".join(f"{number} 결제 승인 39,000원" for number in range(lines))


@tool(effect="read")
def echo(text: str, times: int = 1) -> str:
    """Repeat a text."""
    return text * times


@tool(effect="irreversible")
def pay(to: str) -> str:
    """Pay someone."""
    return f"paid {to}"


TOOLS = [logs, echo, pay]


def blow_up(turns=8, at=4):
    """The call of turn `at` returns far too much."""
    return [call("logs", lines=3_000 if turn == at else turn) for turn in range(1, turns)] + ["처리했습니다."]


def store():
    return open_store()


def text_of(response):
    assert response.status_code == 200, response.text[-2_000:]
    main = response.text.partition("<main")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", main)).split())


def links_in(response, page):
    return [html.unescape(href) for href in re.findall(rf'href="(\./{page}[^"]*)"', response.text)]


def forms_in(response):
    """The hidden fields of each decision form."""
    forms = re.findall('<form class="decision".*?</form>', response.text, re.DOTALL)
    hidden = re.compile(r'type="hidden" name="(\w+)" value="([^"]*)"')
    return [{name: html.unescape(value) for name, value in hidden.findall(form)} for form in forms]
