"""Putting a call's answer into the journal, small enough for the conversation."""

import time
from hashlib import blake2b

from goppi.core import events, notes, sizes
from goppi.core.effects import Answer
from goppi.core.entries import Answered
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.values import Content, Json, as_blocks
from goppi.runtime.scope import Scope
from goppi.tools import excerpts
from goppi.tools.tool import RESULT_TOKENS

_LEAST_TOKENS = 400  # What a result may have when the others of its reply have used up their share.


class Answers:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._turn, self._turn_tokens = 0, 0

    def record(self, call: Call, answer: Answer, input: Json | None = None) -> None:
        scope, tool = self.scope, self.scope.tool(call.name, call.input)
        if sizes.references(answer.content):
            answer = self._loadable(answer)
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
        unchanged = repeatable and scope.state.repeats.is_unchanged(key, content)
        # The API refuses any text beside tool references.
        note = notes.UNCHANGED if unchanged and not sizes.references(content) else None
        now, outcome, seconds = time.time(), answer.outcome, round(answer.seconds, 4)
        scope.journal.record(
            Answered(now, call.id, outcome, content, effect, repeatable, seconds, note, changed, stored, answer.began)
        )
        scope.emit(events.ToolResult(call.id, call.name, content, outcome, seconds, len(scope.state.turns)))

    def _loadable(self, answer: Answer) -> Answer:
        """A reference to a tool that the request lacks would be refused, in this request and every later one."""
        declared = {tool.get("name") for tool in self.scope.template.setup.tools}
        for block in as_blocks(answer.content):
            if str(name := block["tool_name"]) not in declared:
                return Answer("error", notes.UNKNOWN_REFERENCE.format(name=name), answer.seconds, answer.began)
        return answer

    def _fitted(self, content: Content, threshold: int | None) -> tuple[Content, str | None]:
        """The results of one reply also share a quarter of the window: no compaction could shrink them."""
        state = self.scope.state
        if self._turn != len(state.turns):
            self._turn = len(state.turns)
            self._turn_tokens = sum(_tokens(call.result) for call in state.calls.values() if call.result)
        left = max(self.scope.template.model.window // 4 - self._turn_tokens, _LEAST_TOKENS)
        most, text, stored = min(threshold or left, left), excerpts.text_in(content), None
        if (tokens := sizes.estimate(text)) > most:
            digest = blake2b(data := text.encode(), digest_size=16).hexdigest()
            if (fewer := _tokens(excerpt := excerpts.excerpt(content, text, digest, most))) < tokens:
                self.scope.journal.attach(digest, data)
                content, tokens, stored = excerpt, fewer, digest
        self._turn_tokens += tokens
        return content, stored


def _tokens(content: Content) -> int:
    return sizes.estimate(excerpts.text_in(content))
