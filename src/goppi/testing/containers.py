"""The containers in which the API runs code, and how long their ids are good."""

from dataclasses import dataclass
from datetime import UTC, datetime

from goppi.core.values import DAY, Json
from goppi.testing.history import container_id
from goppi.testing.refusals import Unforeseen, require

_LIFETIME = 30 * DAY
_ANNOUNCED_LIFETIME = 3600  # A reply's `expires_at` is shorter than the real lifetime, and moves with each use.


@dataclass
class _Container:
    ends: float
    skills: list[Json] | None


class Containers:
    def __init__(self) -> None:
        self._known: dict[str, _Container] = {}

    def check(self, body: Json, now: float) -> None:
        """An id that is new to us is taken on trust, since an earlier stand-in may have given it."""
        if not (wanted := container_id(body)):
            return
        container = self._known.setdefault(wanted, _Container(now + _LIFETIME, _skills(body)))
        if container.ends <= now:
            raise Unforeseen(f"Container not found: {wanted}", 404)
        require(_skills(body) or not container.skills, "container.skills: required for a container that has skills")

    def give(self, given: str, body: Json, now: float) -> Json:
        """The `container` field of a reply."""
        skills = _skills(body)
        if container_id(body) != given:
            self._known[given] = _Container(now + _LIFETIME, skills)
        expires_at = datetime.fromtimestamp(now + _ANNOUNCED_LIFETIME, UTC)
        return {"id": given, "expires_at": f"{expires_at:%Y-%m-%dT%H:%M:%SZ}"} | ({"skills": skills} if skills else {})

    def expire(self) -> None:
        for container in self._known.values():
            container.ends = 0


def _skills(body: Json) -> list[Json] | None:
    container = body.get("container")
    return container.get("skills") if isinstance(container, dict) else None
