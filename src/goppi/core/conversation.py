"""The messages that the model sees, how large they are, and the few ways in which they are ever rewritten."""

from goppi.core import model_texts, repairs, sizes
from goppi.core.entries import Compacted, Repaired
from goppi.core.history import History
from goppi.core.replies import SERVER_CALLS, THINKING
from goppi.core.values import Content, Json, encode, text_block, uncited

# It stands in for messages that a repair does not touch, so that they need not be decoded.
_NOT_DECODED: Json = {"role": "user", "content": []}


class Conversation:
    def __init__(self) -> None:
        self.history = History()
        self.task: list[Json] = []  # The newest prompt with its context. A compaction never removes it.
        self.task_position: int | None = None  # The position of the task's message, once it has been sent.
        self.summarised = 0  # How many of the first messages are the result of a compaction.
        self.has_server_summary = False
        self.first_size: int | None = None  # The first size that the API reported since the last compaction.
        self.size: int | None = None  # The last size that the API reported with the current setup.
        # Our own summaries have removed this many tokens of the task's work. The API's task budget cannot see them.
        self.task_tokens_dropped = 0
        self.accepted = 0  # How many of the first messages were in a request that the API accepted.
        self.attachments = 0  # How many prompts and results have had more than text.
        self._unmeasured = 0  # An upper bound on the tokens that were added since `size`, or are about to be.
        self._unmeasured_tools = 0  # How many deferred tools were loaded since `size`.
        # An upper bound on the tokens of the turns in `first_size`: those that a compaction kept, and the next reply.
        self._carried = 0
        self._reply_excess = 0  # The bytes of the last reply minus its tokens. It is a part of `_unmeasured`.

    def bound(self, setup_tokens: int, largest_deferred_tool: int) -> int:
        """An upper bound on the tokens of the next request, without its note."""
        known = setup_tokens if self.size is None else self.size
        return known + self._unmeasured + self._unmeasured_tools * largest_deferred_tool

    def likely_size(self, largest_deferred_tool: int) -> int:
        """A closer estimate than `bound`. It is still high, because even digits and Hangul take two bytes a token."""
        return (self.size or 0) + (self.bound(0, largest_deferred_tool) - (self.size or 0) - self._reply_excess) // 2

    def floor(self, setup_estimate: int) -> int:
        """The part of `size` that no summary can remove: the setup, the task and the summary itself."""
        first = self.first_size or 0
        task = 0 if self.task_position is None else sizes.blocks_estimate(self.task)
        if self.will_restate_task(self.summarised or 1):  # The first size was measured with this task.
            return max(first - self._carried, min(first, setup_estimate + task))
        return min(first, setup_estimate) + task

    def begin(self, task: list[Json]) -> None:
        if task:
            self.task = task
            self.task_position = None
            self.task_tokens_dropped = 0
            self.expect(sizes.blocks_bound(task), task)

    def expect(self, tokens: int, content: Content) -> None:
        """Count something that will be in the next user message."""
        self._unmeasured += tokens
        if not isinstance(content, str):
            self._unmeasured_tools += sizes.references(content)
            self.attachments += any(block["type"] not in ("text", "tool_reference") for block in content)

    def add_user(self, blocks: list[Json], note: str | None) -> None:
        if self.task_position is None:
            self.task_position = self.history.count
        self.history.add("user", blocks)
        self._unmeasured += sizes.result_bound(note) if note else 0

    def add_reply(self, blocks: list[Json], size: int, output_tokens: int) -> None:
        self.accepted = self.history.count
        encoded = self.history.add("assistant", blocks) if blocks else 0
        if not size:  # Code on the server has called a tool, and no model has read anything.
            self._unmeasured += encoded
            return
        if self.first_size is None:
            self.first_size = size
            self._carried += max(encoded, output_tokens)
        self._reply_excess = max(0, encoded - output_tokens - _bytes_read_by_model(blocks))
        self._unmeasured = self._reply_excess
        self._unmeasured_tools = 0
        self.size = size

    def forget_size(self) -> None:
        self._unmeasured += self.size or 0
        self.size = None

    def drop_thinking(self) -> None:
        self.history = self.history.without(lambda block: block["type"] in THINKING)

    def drop_server_calls(self, ids: set[str]) -> None:
        self.history = self.history.without(lambda block: block["type"] in THINKING or block.get("id") in ids)

    def repair(self, accepted: list[Repaired]) -> set[str]:
        """Make these repairs permanent, and return the ids of the server calls that they remove."""
        # Most repairs touch only the newest message, and decoding the rest each time would take quadratic time.
        skipped = self.history.count - 1
        if any(repairs.first_changed(repair) < skipped for repair in accepted) or self.history.last_role != "user":
            skipped = 0
        messages = [_NOT_DECODED] * skipped + [self.history.last_message()] if skipped else self.history.messages()
        server_calls = _server_calls(messages[skipped:])
        for repair in accepted:
            # A compaction states the task again, and must not bring back what was refused.
            for edit in repair.edits:
                if edit.path[0] == self.task_position:
                    old = repairs.block_at(messages, edit.path)
                    self.task = [edit.block if block == old else block for block in self.task]
            messages = repairs.applied(messages, [repair])
        if skipped:
            self.history.replace_last(messages[-1]["content"])
        else:
            self.history = History(messages)
            self.has_server_summary &= messages[0]["content"][0]["type"] == "compaction"
        return server_calls - _server_calls(messages[skipped:])

    def make_portable(self) -> None:
        """Remove all that is valid only with the earlier model and tools."""
        self.drop_thinking()
        messages = self.history.messages()
        if self.has_server_summary:
            summary = text_block(model_texts.SUMMARY_OPENING + messages[0]["content"][0]["content"])
            messages[0] = {"role": "user", "content": [summary]}
            self.has_server_summary = False
        for result in _results(messages):
            if sizes.references(result["content"]):
                result["content"] = model_texts.UNLOADED
        for found in _results(messages, "tool_search_tool_result"):
            if "tool_references" in found["content"]:
                found["content"]["tool_references"] = []
        self.history = History(messages)

    def will_restate_task(self, count: int) -> bool:
        return self.task_position is not None and self.task_position < count

    def compact(self, count: int, entry: Compacted) -> None:
        restated = self.will_restate_task(count)
        bridge = [text_block(entry.note), *(self.task if restated else ())]
        self.has_server_summary = entry.summary["type"] == "compaction"
        opening: list[Json]
        if self.has_server_summary:
            opening = [{"role": "assistant", "content": [entry.summary]}, {"role": "user", "content": bridge}]
        else:
            opening = [{"role": "user", "content": [entry.summary, *bridge]}]
            self.task_tokens_dropped += max(0, (self.size or 0) - (self.first_size or 0)) * restated
        kept = self.history.messages()[count:]
        if not entry.keeps_citations:
            kept = [message | {"content": [uncited(block) for block in message["content"]]} for message in kept]
        self.history = History(opening + kept)
        self.summarised = len(opening)
        self.accepted = 0
        if not entry.keeps_thinking:
            self.drop_thinking()
        if self.task_position is not None:
            self.task_position = len(opening) + (-1 if restated else self.task_position - count)
        # The unmeasured tokens may belong to a message that has not been sent, so they still count.
        self._carried = self._unmeasured + sum(sizes.blocks_bound(message["content"]) for message in kept)
        self._unmeasured = self._carried + sum(sizes.blocks_bound(message["content"]) for message in opening)
        self._unmeasured_tools += sum(sizes.references(result["content"]) for result in _results(kept))
        self.size = self.first_size = None


def _server_calls(messages: list[Json]) -> set[str]:
    return {block["id"] for message in messages for block in message["content"] if block["type"] in SERVER_CALLS}


def _results(messages: list[Json], kind: str = "tool_result") -> list[Json]:
    return [block for message in messages for block in message["content"] if block["type"] == kind]


def _bytes_read_by_model(reply: list[Json]) -> int:
    """The model has read a server tool's result if it wrote something after it. The reported size includes those."""
    read = waiting = 0
    for block in reply:
        if "tool_use_id" in block:
            waiting += len(encode(block))
        elif waiting and block["type"] in ("text", *THINKING):
            read += waiting
            waiting = 0
    return read
