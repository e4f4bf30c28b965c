"""Templates, and the filters that keep models' and tools' text from being anything but text."""

import base64
import hashlib
import time
from datetime import UTC, datetime
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from goppi.core.values import describe, encode
from goppi.reports.trace_comparison import pretty
from goppi.text.display import counted, dollars, escaped, harmless, is_hidden
from goppi.viewer import charts
from goppi.viewer.links import ServedLinks, url

# Both are in every page, which then needs nothing else. The policy lets only these very texts apply.
_STYLE, _SCRIPT = ((files(__package__) / "assets" / name).read_text("utf-8") for name in ("style.css", "page.js"))


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_source(_STYLE)}; script-src {_source(_SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def render(template: str, /, **values: object) -> str:
    return _environment.get_template(template).render(values)


def exact(text: str) -> Markup:
    """For an approver: each character that could hide or reorder something is spelt out, and marked."""
    spelt = {ord(c): f"<mark>{escaped(c)}</mark>" for c in set(text) if is_hidden(c)}
    spelt[ord("\n")] = '<span class="newline"></span>\n'
    return Markup(str(escape(text)).translate(spelt))


def _harmless(value: object) -> object:
    """Applied to all that a template prints, before it is escaped."""
    if type(value) is str:
        return harmless(value)
    return "" if value is None else value


def _line(text: str, length: int = 200) -> str:
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length and len(text) <= length * 4 else f"{line[:length]}…"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6_000 else f"{seconds / 3600:,.1f} h"


def _when(at: float) -> Markup:
    """In the server's zone, until the script has put it in the reader's."""
    instant = datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
    local = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(instant, local)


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
    exact=exact,
    line=_line,
    measure=lambda value, name: dollars(value) if name == "cost" else f"{round(value, 1):,.10g}",
    number="{:,}".format,
    percent=lambda part, whole: f"{100 * part / whole if whole else 0:.2f}%",
    pretty=pretty,
    share="{:.0%}".format,
    when=_when,
)
