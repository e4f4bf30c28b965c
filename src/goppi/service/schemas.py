"""The bodies of requests and responses. They check what comes in, and are the schemas of /openapi.json."""

from typing import Annotated, Any, Literal, get_type_hints

from msgspec import Meta, Struct, defstruct

from goppi.core.entries import Status
from goppi.core.limits import MIN_TASK_BUDGET
from goppi.core.run import MAX_ID_LENGTH, Run
from goppi.store.base import RunRow

_LARGEST = 10**12
Words = Annotated[str, Meta(pattern=r"\S")]
Base64 = Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]
Amount = Annotated[float, Meta(gt=0, le=_LARGEST)]


class _Body(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ImageSource(_Body, tag="base64", tag_field="type"):
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    data: Base64


class PdfSource(_Body, tag="base64", tag_field="type"):
    media_type: Literal["application/pdf"]
    data: Base64


class UrlSource(_Body, tag="url", tag_field="type"):
    url: Annotated[str, Meta(pattern=r"^https?://\S")]


class TextSource(_Body, tag="text", tag_field="type"):
    media_type: Literal["text/plain"]
    data: Words


# A prompt holds only what a user could say. With other blocks a caller could forge a tool's result, or read the
# account's uploaded files by their ids.
class TextBlock(_Body, tag="text", tag_field="type"):
    text: Words


class ImageBlock(_Body, tag="image", tag_field="type"):
    source: ImageSource | UrlSource


class DocumentBlock(_Body, tag="document", tag_field="type"):
    source: PdfSource | UrlSource | TextSource
    title: Words | None = None


class RunLimits(_Body):
    """In a request, none may be above the agent's own."""

    turns: Annotated[int, Meta(gt=0, le=_LARGEST)] | None = None
    usd: Amount | None = None
    seconds: Amount | None = None
    tokens: Annotated[int, Meta(ge=MIN_TASK_BUDGET, le=_LARGEST)] | None = None


class NewRun(_Body):
    """`context` is changing text, such as the time. `after` continues the conversation of one's own run."""

    prompt: Words | Annotated[list[TextBlock | ImageBlock | DocumentBlock], Meta(min_length=1, max_length=200)]
    context: str | None = None
    after: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | None = None
    limits: RunLimits | None = None


class Resumption(_Body):
    limits: RunLimits | None = None


class Decision(_Body):
    reason: str | None = None


class Settlement(_Body):
    """What became of a call whose outcome is unknown. `is_error` says that it did not take effect."""

    result: Any
    is_error: bool = False
    reason: str | None = None


class Accepted(Struct):
    id: str
    status: Status


class Page(Struct):
    """Newest first. Give `next` as `before` for the page after this."""

    runs: list[RunRow]
    next: str | None


class Health(Struct):
    status: Literal["ok"]


class Problem(Struct):
    detail: str


_RUN_FIELDS = get_type_hints(Run) | {"limits": RunLimits, "text": str | None, "output": Any}
RunBody = defstruct("Run", [(name, kind) for name, kind in _RUN_FIELDS.items() if not name.startswith("_")])
