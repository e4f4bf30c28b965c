"""The OpenAPI document. FastAPI knows the routes and their parameters; the bodies are in `schemas`."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from goppi.core.values import Json
from goppi.service import schemas

_REFERENCE = "#/components/schemas/{name}"
_BODIES = (
    *(schemas.NewRun, schemas.Resumption, schemas.Decision, schemas.Settlement),
    *(schemas.Accepted, schemas.RunBody, schemas.Page, schemas.Health, schemas.Problem),
)
_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The token is missing or unknown.",
    403: "The caller's roles do not allow it.",
    404: "There is no such agent, run or call that the caller may see.",
    408: "The body arrived too slowly.",
    409: "The run's state does not allow it.",
    413: "The body is too large.",
    422: "A parameter or the body is not valid.",
    429: "The queue is full, too many large requests are arriving, or the daily cap is reached. See Retry-After.",
    503: "The service is shutting down, or cannot reach its store.",
}


def described(answers: dict[int, type | str | None], *problems: int, body: type | None = None) -> Json:
    """The options that document a route. An answer is a schema, a media type, or None for no content."""
    responses: dict[int, Json] = {code: {"content": _content(kind)} if kind else {} for code, kind in answers.items()}
    responses |= {code: {"description": _PROBLEMS[code], "content": _content(schemas.Problem)} for code in problems}
    extra: Json = {}
    if body:
        required = any(field.required for field in msgspec.structs.fields(body))
        extra["requestBody"] = {"required": required, "content": _content(body)}
    if 401 in problems:
        extra["security"] = [{"bearer": []}]
    return {"status_code": next(iter(answers)), "responses": responses, "openapi_extra": extra}


def document(app: FastAPI, prefix: str) -> Json:
    whole = get_openapi(title=app.title, version=app.version, routes=app.routes, servers=[{"url": prefix or "/"}])
    _, components = msgspec.json.schema_components(_BODIES, ref_template=_REFERENCE)
    components["Split"] = {"anyOf": [components["Split"], {"type": "object"}]}  # A turn shows its parts by name.
    whole["components"] = {"schemas": components, "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}}
    return whole


def _content(kind: Any) -> Json:
    if isinstance(kind, str):
        return {kind: {}}
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}}
