"""What all pages share: the visit that they are made for, links, long lists, and the templates' filters."""

import base64
import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from goppi.core.errors import NotFound
from goppi.core.values import describe, encode
from goppi.reports.audit import timestamp
from goppi.reports.compare import pretty
from goppi.store.base import RunRow, Store, Stored
from goppi.text.display import counted, dollars, escaped, harmless, is_hidden
from goppi.viewer import charts
from goppi.viewer.access import Visitor, has_cookie

type OnDecided = Callable[[str], Awaitable[None]]
type Hint = Callable[[Stored], str | None]


@dataclass(frozen=True, kw_only=True)
class Visit:
    """One request of a visitor who has been let in."""

    request: Request
    visitor: Visitor
    store: Store
    on_decided: OnDecided | None
    hint: Hint

    def load(self, run_id: str) -> Stored:
        """Every page reads its run with this, so that another owner's run looks like one that does not exist."""
        stored = self.store.load(run_id)
        if not self.visitor.may_see(stored.started.owner):
            raise NotFound(run_id)
        return stored

    def page(self, template: str, /, **values: object) -> HTMLResponse:
        return HTMLResponse(render(template, visitor=self.visitor, has_cookie=has_cookie(self.request), **values))


async def _current_visit(request: Request) -> Visit:
    visit: Visit = request.state.visit
    return visit


type CurrentVisit = Annotated[Visit, Depends(_current_visit)]


# Long lists.

PAGE_SIZE = 50


class Page[Row](NamedTuple):
    rows: Sequence[Row]
    number: int
    last: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE_SIZE


def page_number_of(row_number: int) -> int:
    """Both rows and pages count from one."""
    return math.ceil(row_number / PAGE_SIZE) or 1


def page_of[Row](rows: Sequence[Row], number: int | None) -> Page[Row]:
    """With no number, all the rows are on one page."""
    if number is None:
        return Page(rows, 1, 1)
    last = page_number_of(len(rows))
    number = min(max(number, 1), last)
    return Page(rows[(number - 1) * PAGE_SIZE : number * PAGE_SIZE], number, last)


def first_page(runs: Iterable[RunRow]) -> tuple[list[RunRow], str | None]:
    """The runs of one page. If there are more, it also gives the id after which the next page begins."""
    found = list(islice(runs, PAGE_SIZE + 1))
    last = found[PAGE_SIZE - 1].id if len(found) > PAGE_SIZE else None
    return found[:PAGE_SIZE], last


# Links. All pages are in one folder and all links are relative, so the viewer works under any prefix.


def url(page: str = "", /, **query: object) -> str:
    """A parameter that is None, empty or False is left out."""
    given = {name: value for name, value in query.items() if value not in (None, "", False)}
    return f"./{page}?{urlencode(given, doseq=True)}" if given else f"./{page}"


class ServedLinks:
    served = True

    def anchor(self, run_id: str, turn: int) -> str:
        return f"turn-{turn}"

    def run(self, run_id: str) -> str | None:
        return url("run", id=run_id)

    def turn(self, run_id: str, turn: int) -> str:
        page = page_number_of(turn)
        return f"{url('run', id=run_id, page=page if page > 1 else None)}#turn-{turn}"


@dataclass(frozen=True)
class FileLinks:
    """The links inside one file that has several runs."""

    indexes: dict[str, int]  # The place of each run in the file, by its id.
    served = False

    def anchor(self, run_id: str, turn: int) -> str:
        index = self.indexes[run_id]
        return f"run-{index}-turn-{turn}" if index else f"turn-{turn}"

    def run(self, run_id: str) -> str | None:
        return f"#run-{self.indexes[run_id]}" if run_id in self.indexes else None

    def turn(self, run_id: str, turn: int) -> str:
        return f"#{self.anchor(run_id, turn)}"


# Templates. Text from models and tools must never be shown as anything but text.

# Every page includes these two, so it loads nothing. The content security policy allows exactly these texts.
_STYLE = (files(__package__) / "assets" / "style.css").read_text("utf-8")
_SCRIPT = (files(__package__) / "assets" / "page.js").read_text("utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_hash_source(_STYLE)}; script-src {_hash_source(_SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def render(template: str, /, **values: object) -> str:
    return _environment.get_template(template).render(values)


def _exact(text: str) -> Markup:
    """Text for an approver. Each character that could hide or reorder something is written as an escape, and marked."""
    replacements = {ord(c): f"<mark>{escaped(c)}</mark>" for c in set(text) if is_hidden(c)}
    replacements[ord("\n")] = '<span class="newline"></span>\n'
    return Markup(str(escape(text)).translate(replacements))


def _harmless(value: object) -> object:
    """Jinja applies this to everything that a template prints, before it escapes the HTML."""
    if type(value) is str:  # `Markup` is a subclass of `str`, and must stay as it is.
        return harmless(value)
    return "" if value is None else value


def _line(text: str, length: int = 200) -> str:
    """The start of a text, on one line."""
    start = text[: length * 4]  # The text may be huge. The margin is for the white space that is removed.
    line = " ".join(start.split())
    return line if len(line) <= length and len(start) == len(text) else f"{line[:length]}…"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6_000 else f"{seconds / 3600:,.1f} h"


def _when(at: float) -> Markup:
    """The time in the server's time zone. The page's script changes it to the reader's."""
    local = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(timestamp(at), local)


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_harmless,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals.update(
    style=Markup(_STYLE), script=Markup(_SCRIPT), policy=POLICY, url=url, links=ServedLinks(), HEIGHT=charts.HEIGHT
)
_environment.filters.update(
    compact=lambda value: encode(value).decode(),
    counted=counted,
    describe=describe,
    dollars=dollars,
    duration=_duration,
    exact=_exact,
    line=_line,
    measure=lambda value, name: dollars(value) if name == "cost" else f"{round(value, 1):,.10g}",
    number="{:,}".format,
    percent=lambda part, whole: f"{100 * part / whole if whole else 0:.2f}%",
    pretty=pretty,
    share="{:.0%}".format,
    when=_when,
)
