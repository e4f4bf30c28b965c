"""Putting a call's answer into the journal, small enough for the conversation."""

import time
from hashlib import blake2b

from msgspec.structs import replace

from goppi.core import events, notes, sizes
from goppi.core.effects import Answer
from goppi.core.entries import CallFinished
from goppi.core.replies import is_from_code
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.values import ONLY_AMONG_THEIR_KIND, Content, Json, as_blocks, copied, describe
from goppi.runtime.scope import Scope
from goppi.runtime.threads import in_thread
from goppi.tools import large_results
from goppi.tools.tool import RESULT_TOKENS

_LEAST_TOKENS = 400  # What a result may have when the others of its reply have used up their share.
BULKY_CHARACTERS = 2_000_000


class Answers:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._turn, self._turn_tokens = 0, 0

    async def shrunk(self, answer: Answer, threshold: int | None) -> Answer:
        """A result that no window could hold is cut down in a thread, since other runs share this event loop."""
        if len(answer.content) < BULKY_CHARACTERS:
            return answer
        most = min(threshold or _share(self.scope), _share(self.scope))
        content, _, whole = await in_thread(self._cut, answer.content, most)
        return replace(answer, content=content, whole=whole)

    def record(self, call: Call, answer: Answer, input: Json | None = None) -> None:
        scope, tool = self.scope, self.scope.tool(call.name, call.input)
        if sizes.references(answer.content):
            answer = self._loadable(answer)
        effect = call.effect or (tool.effect if tool else None)
        for_code = bool(scope.state.server_calls) and self._is_for_code(call)  # Which would parse an excerpt or a note.
        if for_code:  # Code can read only text.
            answer = replace(answer, content=describe(answer.content))
        content, stored = self._fitted(answer, None if for_code else tool.result_tokens if tool else RESULT_TOKENS)
        changed = input if input is not None and input != call.input else None
        ran = answer.outcome in ("ok", "error")
        # A person who denies a call may be asked again; a hook or a schema will only say the same.
        refused = answer.outcome in ("invalid", "denied") and not call.decisions
        repeatable = refused or (ran and (effect == "read" or bool(tool and tool.idempotent)))
        key = call_key(call.name, call.input if changed is None else changed)
        now, seconds = time.time(), round(answer.seconds, 4)
        measured = scope.state.repeats.has_paused(now, seconds)
        after_pause = scope.transport.has_paused(scope.journal.run_id, call.id, measured)
        unchanged = repeatable and not after_pause and scope.state.repeats.is_unchanged(key, content)
        scope.journal.record(
            CallFinished(
                at=now,
                call=call.id,
                outcome=answer.outcome,
                content=content,
                effect=effect,
                repeatable=repeatable,
                seconds=seconds,
                note=notes.UNCHANGED if unchanged and not for_code and _takes_a_note(content) else None,
                input=changed,
                stored=stored,
                began=answer.began,
                after_pause=after_pause,
            )
        )
        if scope.on_event:
            turn = len(scope.state.turns)
            scope.emit(events.ToolResult(call.id, call.name, copied(content), answer.outcome, seconds, turn))

    def _is_for_code(self, call: Call) -> bool:
        return any(block.get("id") == call.id and is_from_code(block) for block in self.scope.state.turns[-1].content)

    def _loadable(self, answer: Answer) -> Answer:
        """A reference to a tool that the request lacks would be refused, in this request and every later one."""
        declared = {tool.get("name") for tool in self.scope.template.setup.tools}
        for block in as_blocks(answer.content):
            if str(name := block["tool_name"]) not in declared:
                return Answer("error", notes.UNKNOWN_REFERENCE.format(name=name), answer.seconds, answer.began)
        return answer

    def _fitted(self, answer: Answer, threshold: int | None) -> tuple[Content, str | None]:
        state = self.scope.state
        if self._turn != len(state.turns):
            self._turn = len(state.turns)
            self._turn_tokens = sum(_tokens(call.result) for call in state.calls.values() if call.result)
        left = max(_share(self.scope) - self._turn_tokens, _LEAST_TOKENS)
        if whole := answer.whole:
            content, tokens = answer.content, _tokens(answer.content)
        else:
            content, tokens, whole = self._cut(answer.content, min(threshold or left, left))
        self._turn_tokens += tokens
        if whole:
            self.scope.journal.attach(*whole)
        return content, whole[0] if whole else None

    def _cut(self, content: Content, most: int) -> tuple[Content, int, tuple[str, bytes] | None]:
        """What the model sees, its tokens, and the whole text if that is only an excerpt."""
        text = large_results.text_in(content := self.scope.transport.redact(content))
        if (tokens := sizes.estimate(text)) > most:
            digest = blake2b(data := text.encode(), digest_size=16).hexdigest()
            if (fewer := _tokens(excerpt := large_results.excerpt(content, text, digest, most, tokens))) < tokens:
                return excerpt, fewer, (digest, data)
        return content, tokens, None


def _takes_a_note(content: Content) -> bool:
    return not any(block["type"] in ONLY_AMONG_THEIR_KIND for block in as_blocks(content))


def _share(scope: Scope) -> int:
    """The results of one reply share a quarter of the window: no compaction could shrink them."""
    return scope.template.model.window // 4


def _tokens(content: Content) -> int:
    return sizes.estimate(large_results.text_in(content))
