"""Building a request: the bytes of its body, and its beta header."""

from functools import cached_property

from goppi.claude.models import lookup
from goppi.claude.prices import Pricer
from goppi.claude.repairs import extras
from goppi.core import compaction, sizes
from goppi.core.entries import Asked, Extra, Setup
from goppi.core.history import History
from goppi.core.state import State
from goppi.core.values import Json, digest, encode, text_block

TASK_BUDGET_BETA = "task-budgets-2026-03-13"
COMPACTION_BETA = "compact-2026-09-04"
ONE_HOUR = {"type": "ephemeral", "ttl": "1h"}
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
_LEAST_MAX_TOKENS = 256  # A shorter reply is not worth the cost of its input.
_LEAST_BUDGET_LEFT = 1_000
_LONG_CONTEXT_TOKENS = 200  # A shorter `context` is not worth a cache marker.


class Template:
    """Builds the requests of one setup. All that depends only on the setup is worked out once."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._reduced: dict[frozenset[Extra], Template] = {}
        self.encoded = encode(setup)
        self.digest = digest(setup)
        self.model = lookup(setup.model)
        self._opening = _opening(setup.model, setup.tools, setup.system)
        fields = setup.fields
        built_in = [tool for tool in setup.tools if tool.get("type", "custom") != "custom"]
        server_tools = [tool for tool in built_in if tool["type"].startswith(_SERVER_TOOLS)]
        if not server_tools and ("mcp_servers" in fields or any("allowed_callers" in tool for tool in setup.tools)):
            server_tools = [{"type": "implied"}]  # The API then adds a server tool that the setup does not name.
            built_in += server_tools
        self.server_uses = [(tool, tool.get("max_uses") or sizes.SERVER_TOOL_USES) for tool in server_tools]
        self.has_server_tools = bool(server_tools)
        self.deferred = [tool for tool in setup.tools if tool.get("defer_loading")]
        deferred_sizes = [len(encode(tool)) for tool in self.deferred]
        self.largest_deferred = max(deferred_sizes, default=0)
        self.stable_bytes = len(self._opening) - sum(deferred_sizes)
        self.tokens = self.stable_bytes + len(encode(fields)) + len(built_in) * sizes.BUILT_IN_TOOL
        self.writes_for_an_hour = b'"ttl":"1h"' in self.encoded
        budget = (fields.get("thinking") or {}).get("budget_tokens", 0)
        self.least_max_tokens = max(_LEAST_MAX_TOKENS, budget + 1)
        self._forces_a_tool = fields.get("tool_choice", {}).get("type") in ("any", "tool")
        self._shapes_replies = self._forces_a_tool or "format" in fields.get("output_config", {})
        # The API refuses these fields in a renewal, and a renewal without them would cache a different prefix.
        self.can_renew = bool(setup.markers) and not (budget or self._shapes_replies)
        self.server_can_compact = self.model.compacts and "context_management" not in fields

    @cached_property
    def _opening_for_an_hour(self) -> bytes:
        def lengthened(blocks: list[Json]) -> list[Json]:
            return [block | {"cache_control": ONE_HOUR} if "cache_control" in block else block for block in blocks]

        return _opening(self.setup.model, lengthened(self.setup.tools), lengthened(self.setup.system))

    @cached_property
    def _estimate(self) -> int:
        loaded = [tool for tool in self.setup.tools if not tool.get("defer_loading")]
        return sizes.estimate(encode([loaded, self.setup.system]).decode())

    def context_sizes(self, pricer: Pricer) -> compaction.ContextSizes:
        setup = self.setup
        tiers = [start for start, _ in pricer.tariff().tiers]
        return compaction.ContextSizes(
            max_tokens=setup.max_tokens,
            max_output=self.model.max_output,
            setup=self._estimate,
            largest_deferred_tool=self.largest_deferred,
            triggers=compaction.triggers(self.model.window, setup.max_tokens, tiers, setup.compact_at),
        )

    def without(self, unwanted: frozenset[Extra]) -> Template:
        if not unwanted:
            return self
        if unwanted not in self._reduced:
            self._reduced[unwanted] = Template(extras.removed(self.setup, unwanted))
        return self._reduced[unwanted]

    def body(self, state: State, asked: Asked, *, diagnose: bool = False) -> list[bytes]:
        """The request for a state whose last entry is `asked`."""
        without = state.next_without()
        return self.without(without)._body(state, asked, diagnose=diagnose and "diagnostics" not in without)

    def _body(self, state: State, asked: Asked, *, diagnose: bool) -> list[bytes]:
        fields = self._fields(state, asked.max_tokens) | {"stream": True}
        history = state.next_history()
        if asked.compacts:
            history = self._to_summarise(history, asked, fields)
        elif state.resumption_token:
            fields["resumption"] = {"type": "enabled", "token": state.resumption_token}
        if asked.forbids_tools and self.setup.tools:
            fields["tool_choice"] = {"type": "none"}
        if diagnose and self.setup.markers and not asked.compacts:
            fields.setdefault("diagnostics", {"previous_message_id": state.message_id})
        marker = ONE_HOUR if asked.one_hour else self.setup.marker
        markers = self.setup.markers
        if asked.forbids_tools or (asked.compacts and not self._summary_reads_cache(state, asked)):
            markers = 0  # This request cannot read the history from the cache, and no later one would read its write.
        if history.count == 1 and markers and not asked.compacts and self.shared_context(state):
            # With a marker on the context, runs with the same context and other prompts can read it from the cache.
            (message,) = history.messages()
            message["content"][0]["cache_control"] = marker
            history = History([message])
        messages = history.parts(marker, markers, marks_newest=not asked.is_last)
        return self._assemble(messages, fields, asked.one_hour)

    def renewal(self, state: State) -> list[bytes]:
        """The last request again, with `max_tokens` set to zero."""
        template = self.without(state.without)
        one_hour = state.cache.one_hour
        marker = ONE_HOUR if one_hour else self.setup.marker
        messages = state.conversation.history.parts(marker, self.setup.markers, as_last_sent=True)
        return template._assemble(messages, template._fields(state, 0), one_hour)

    def shared_context(self, state: State) -> str | None:
        context = state.started.context
        return (
            context if context and self.setup.markers > 1 and sizes.estimate(context) > _LONG_CONTEXT_TOKENS else None
        )

    def betas(self, state: State) -> str:
        needed = [TASK_BUDGET_BETA] if self._task_budget(state) else []
        if state.conversation.has_server_summary or (state.asked and state.asked.by_server):
            needed.append(COMPACTION_BETA)
        return ",".join(dict.fromkeys(self.setup.betas + needed))

    def _assemble(self, messages: list[bytes], fields: Json, one_hour: bool) -> list[bytes]:
        return [self._opening_for_an_hour if one_hour else self._opening, *messages, b"]," + encode(fields)[1:]]

    def _fields(self, state: State, max_tokens: int) -> Json:
        fields: Json = {"max_tokens": max_tokens, **self.setup.fields}
        if budget := self._task_budget(state):
            fields["output_config"] = {"task_budget": budget, **fields.get("output_config", {})}
        if state.container and "container" not in state.next_without():
            given = fields.get("container")
            if isinstance(given, dict):  # With skills the field is an object, which needs the id too.
                fields["container"] = {"id": state.container, **given}
            else:
                fields["container"] = given or state.container
        return fields

    def _to_summarise(self, history: History, asked: Asked, fields: Json) -> History:
        """The messages to summarise, exactly as they are cached. This also removes the `fields` that shape a reply."""
        assert asked.note
        messages = history.messages()[: asked.compacts]
        config = {name: value for name, value in fields.pop("output_config", {}).items() if name != "format"}
        fields |= {"output_config": config} if config else {}
        fields.pop("stop_sequences", None)
        if self._forces_a_tool:
            del fields["tool_choice"]
        if asked.by_server:
            fields["compaction"] = {"type": "summarize", "instructions": asked.note}
            return History(messages)
        return History([*messages, {"role": "user", "content": [text_block(asked.note)]}])

    def _summary_reads_cache(self, state: State, asked: Asked) -> bool:
        other_prefix = self._shapes_replies or state.failed_summaries["too_long"]
        return state.cache.is_alive(asked.at) and not other_prefix

    def _task_budget(self, state: State) -> Json | None:
        tokens = state.limits.tokens
        conversation = state.conversation
        if not (tokens and self.model.task_budget):
            return None
        asks_the_server = conversation.has_server_summary or (state.asked and state.asked.by_server)
        dropped = 0 if asks_the_server else conversation.task_tokens_dropped
        left = {"remaining": max(_LEAST_BUDGET_LEFT, tokens - dropped)} if dropped else {}
        return {"type": "tokens", "total": tokens, **left}


def _opening(model: str, tools: list[Json], system: list[Json]) -> bytes:
    stable = {"model": model, "tools": tools, "system": system}
    return encode({name: value for name, value in stable.items() if value})[:-1] + b',"messages":['
