"""Recording a call's result. One that is too large for the conversation is stored, and the model gets an excerpt."""

import time
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from goppi.core import model_texts, sizes
from goppi.core.calls import Result
from goppi.core.entries import CallFinished
from goppi.core.replies import is_from_code
from goppi.core.run import Call
from goppi.core.state import call_key
from goppi.core.values import ONLY_AMONG_THEIR_KIND, Content, as_blocks, describe
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.threads import in_thread
from goppi.tools import large_results
from goppi.tools.tool import RESULT_TOKENS

_LEAST_TOKENS = 400  # A result may have this many even if the other results of its turn have used up the share.
BULKY_CHARACTERS = 2_000_000


class _Shown(Struct, frozen=True):
    """What the model sees of a result."""

    content: Content
    tokens: int
    whole: tuple[str, bytes] | None  # The digest and the whole text, if `content` is only an excerpt.


class ResultRecorder:
    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._turn = 0
        self._turn_tokens = 0  # The tokens of the results that this turn has so far.

    async def shrink_if_bulky(self, result: Result, most_tokens: int | None) -> Result:
        """Cut a very large result in a thread, because other runs share this event loop."""
        if len(result.content) < BULKY_CHARACTERS:
            return result
        share = self._share()
        shown = await in_thread(self._cut, result.content, min(most_tokens or share, share))
        return replace(result, content=shown.content, whole=shown.whole)

    def record(self, call: Call, result: Result) -> None:
        run = self._run
        repeats = run.state.repeats
        tool = run.tool(call.name, call.input)
        if sizes.references(result.content):
            result = self._with_known_references(result)
        most_tokens = tool.result_tokens if tool else RESULT_TOKENS
        # Code on the server can read only text, and it would try to parse an excerpt or a note.
        is_for_code = bool(run.state.server_calls) and self._is_for_code(call)
        if is_for_code:
            result = replace(result, content=describe(result.content))
            most_tokens = None
        shown = self._fit(result, most_tokens)
        if shown.whole:
            run.journal.attach(*shown.whole)

        effect = call.effect or (tool.effect if tool else None)
        input = call.input if result.input is None else result.input
        ran = result.outcome in ("ok", "error")
        # A person who denies a call may decide differently next time, but a hook or a schema will not.
        was_refused = result.outcome in ("invalid", "denied") and not call.decisions
        repeatable = was_refused or (ran and (effect == "read" or bool(tool and tool.idempotent)))
        now = time.time()
        seconds = round(result.seconds, 4)
        after_pause = run.transport.has_paused(run.journal.run_id, call.id, repeats.has_paused(now, seconds))
        is_unchanged = (
            repeatable and not after_pause and repeats.is_unchanged(call_key(call.name, input), shown.content)
        )
        run.journal.record(
            CallFinished(
                at=now,
                call=call.id,
                outcome=result.outcome,
                content=shown.content,
                effect=effect,
                repeatable=repeatable,
                seconds=seconds,
                note=model_texts.UNCHANGED
                if is_unchanged and not is_for_code and _takes_a_note(shown.content)
                else None,
                input=None if input == call.input else input,
                stored=shown.whole[0] if shown.whole else None,
                began=result.began,
                after_pause=after_pause,
            )
        )

    def _is_for_code(self, call: Call) -> bool:
        return any(block.get("id") == call.id and is_from_code(block) for block in self._run.state.turns[-1].content)

    def _with_known_references(self, result: Result) -> Result:
        """The API would refuse a reference to a tool that the setup lacks, in this request and in every later one."""
        declared = {tool.get("name") for tool in self._run.template.setup.tools}
        for block in as_blocks(result.content):
            if str(name := block["tool_name"]) not in declared:
                return replace(
                    result, outcome="error", content=model_texts.UNKNOWN_REFERENCE.format(name=name), whole=None
                )
        return result

    def _share(self) -> int:
        """The results of one turn share a quarter of the context window, because no compaction can shrink them."""
        return self._run.template.model.window // 4

    def _fit(self, result: Result, most_tokens: int | None) -> _Shown:
        state = self._run.state
        if self._turn != len(state.turns):
            self._turn = len(state.turns)
            self._turn_tokens = sum(_tokens(call.result) for call in state.calls.values() if call.result)
        if result.whole:
            shown = _Shown(result.content, _tokens(result.content), result.whole)
        else:
            left = max(self._share() - self._turn_tokens, _LEAST_TOKENS)
            shown = self._cut(result.content, min(most_tokens or left, left))
        self._turn_tokens += shown.tokens
        return shown

    def _cut(self, content: Content, most_tokens: int) -> _Shown:
        content = self._run.transport.redact(content)
        text = large_results.text_in(content)
        tokens = sizes.estimate(text)
        if tokens > most_tokens:
            data = text.encode()
            digest = blake2b(data, digest_size=16).hexdigest()
            excerpt = large_results.excerpt(content, text, digest, most_tokens, tokens)
            if (fewer := _tokens(excerpt)) < tokens:
                return _Shown(excerpt, fewer, (digest, data))
        return _Shown(content, tokens, None)


def _takes_a_note(content: Content) -> bool:
    return not any(block["type"] in ONLY_AMONG_THEIR_KIND for block in as_blocks(content))


def _tokens(content: Content) -> int:
    return sizes.estimate(large_results.text_in(content))
