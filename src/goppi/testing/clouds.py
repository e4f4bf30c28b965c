"""How Bedrock, Vertex and Foundry differ from the Claude API: in what they refuse, and in how they say so."""

import re
from dataclasses import replace

from goppi.claude.models import Model, StrictLimits, is_retired, lookup, plain_id
from goppi.claude.platforms import BEDROCK, CLAUDE, VERTEX, Platform
from goppi.core.values import Json
from goppi.testing.refusals import Refused, Unforeseen

_STILL_ON_THE_CLOUDS = ("claude-sonnet-4-5",)
_NOT_STRICT_ON_BEDROCK = re.compile(r"claude-fable-5(-\d+)?")
_POLICY = "Organization Policy constraint constraints/vertexai.allowedPartnerModelFeatures violated"
_GOOGLE_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    529: "UNAVAILABLE",
}


def listed_model(platform: Platform, model_id: str) -> Model:
    """What the model takes on this platform, or a 404 if it is gone from there."""
    is_kept = platform in (BEDROCK, VERTEX) and plain_id(model_id) in _STILL_ON_THE_CLOUDS
    if is_retired(model_id) and not is_kept:
        raise Refused(f"model: {model_id}", 404)
    model = lookup(model_id)
    return model if platform is CLAUDE else replace(model, strict=StrictLimits())


def check_policy(platform: Platform, body: Json, structured_outputs: bool | None) -> None:
    """Refuse the fields that a valid request may have, and that this platform or organization does not take."""
    if "diagnostics" in body and platform is not CLAUDE:
        raise Unforeseen("diagnostics: Extra inputs are not permitted")
    if structured_outputs is None:
        refused_for_model = platform is BEDROCK and _NOT_STRICT_ON_BEDROCK.fullmatch(plain_id(body["model"]))
        structured_outputs = not (platform is VERTEX or refused_for_model)
    if structured_outputs:
        return
    fields = [f"tools.{index}.custom.strict" for index, tool in enumerate(body.get("tools", ())) if tool.get("strict")]
    if "format" in body.get("output_config", {}):
        fields.append("output_config.format")
    if fields and platform is VERTEX:
        raise Unforeseen(
            f"{_POLICY} for `projects/1` attempting to use a disallowed feature structured_outputs for Partner model "
            f"{plain_id(body['model'])}. Please contact your organization administrator to fix this violation."
        )
    if fields:
        raise Unforeseen(f"{fields[0]}: Extra inputs are not permitted")


def error_body(platform: Platform, status: int, error: Json, request_id: str) -> Json | list[Json]:
    message = error["message"]
    if platform is BEDROCK:
        return {"message": message}
    if platform is VERTEX:
        name = "FAILED_PRECONDITION" if message.startswith(_POLICY) else _GOOGLE_STATUSES.get(status, "INTERNAL")
        return [{"error": {"code": status, "message": message, "status": name}}]
    return {"type": "error", "error": error, "request_id": request_id}
