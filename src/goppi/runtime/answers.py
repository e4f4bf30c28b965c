"""Putting a call's answer into the journal, small enough for the conversation."""

import time
from hashlib import blake2b

from goppi.core import events, notes, sizes
from goppi.core.effects import Answer
from goppi.core.entries import Answered
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.values import Content, Json
from goppi.runtime.scope import Scope
from goppi.tools import excerpts
from goppi.tools.tool import RESULT_TOKENS


class Answers:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._turn, self._turn_tokens = 0, 0

    def record(self, call: Call, answer: Answer, input: Json | None = None) -> None:
        scope, tool = self.scope, self.scope.tool(call.name, call.input)
        effect = call.effect or (tool.effect if tool else None)
        content, stored = self._fitted(
            scope.transport.redact(answer.content), tool.result_tokens if tool else RESULT_TOKENS
        )
        changed = input if input is not None and input != call.input else None
        ran = answer.outcome in ("ok", "error")
        # A person who denies a call may be asked again; a hook or a schema will only say the same.
        refused = answer.outcome in ("invalid", "denied") and not call.decisions
        repeatable = refused or (ran and (effect == "read" or bool(tool and tool.idempotent)))
        key = call_key(call.name, call.input if changed is None else changed)
        note = notes.UNCHANGED if repeatable and scope.state.repeats.is_unchanged(key, content) else None
        seconds = round(answer.seconds, 4)
        scope.journal.record(
            Answered(time.time(), call.id, answer.outcome, content, effect, repeatable, seconds, note, changed, stored)
        )
        scope.emit(events.ToolResult(call.id, call.name, content, answer.outcome, seconds, len(scope.state.turns)))

    def _fitted(self, content: Content, threshold: int | None) -> tuple[Content, str | None]:
        """The results of one reply also share a quarter of the window: no compaction could shrink them."""
        if self._turn != len(self.scope.state.turns):
            self._turn, self._turn_tokens = len(self.scope.state.turns), 0
        left = max(self.scope.template.model.window // 4 - self._turn_tokens, excerpts.SMALLEST_EXCERPTED)
        most, text, digest = min(threshold or left, left), excerpts.text_in(content), None
        if (tokens := sizes.estimate(text)) > most:
            digest = blake2b(data := text.encode(), digest_size=16).hexdigest()
            self.scope.journal.attach(digest, data)
            content = excerpts.excerpt(content, text, digest, most)
            tokens = sizes.estimate(excerpts.text_in(content))
        self._turn_tokens += tokens
        return content, digest
