"""Each rule for histories, parameters and schemas, with one request that breaks it and one that keeps it."""

import pytest
from long_runs import OLD_HAIKU, filler
from raw_requests import CLOSED, FORMAT, LOOK, MARK, TOOL, answered, ask, assistant, result, said, text, user

from goppi.testing import ScriptedModel

STRING = {"type": "string"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Nine to five."}}
FOUND = {"type": "search_result", "source": "faq", "title": "Hours", "content": [text("Nine to five.")]}
CITABLE = {"citations": {"enabled": True}}
REFERENCE = {"type": "tool_reference", "tool_name": "look"}
REDACTED = {"type": "redacted_thinking", "data": "x"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
PAGES = [{"type": "web_search_result", "url": "https://example.com"}]
SEARCHED = {"type": "web_search_tool_result", "tool_use_id": SEARCH["id"], "content": PAGES}
FROM_CODE = LOOK | {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
FALLBACK = {"type": "fallback", "from": {"model": "claude-fable-5"}, "to": {"model": "claude-opus-5"}}
WAIT = {"type": "wait_20261101", "name": "wait"}
NOTE = {"role": "system", "content": "Be brief."}
ONE_HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
EDITING = "context-management-2025-06-27,compact-2026-01-12"
BINDING = "thinking-binding-controls-2026-08-01"


def history(*messages, **fields):
    return {"messages": list(messages), "tools": [TOOL], **fields}


def results(*blocks, calls=(LOOK,), **fields):
    return history(*answered(*blocks, calls=calls), **fields)


def replied(*blocks, prompt="Hi"):
    return history(user(prompt), assistant(list(blocks)), user("Thanks"))


def cites(**citation):
    return text("At nine.", citations=[citation])


def to_code(*blocks, call=FROM_CODE, container="container_1"):
    return results(*blocks, calls=[call], container=container)


def noted(betas="", **message):
    return history(user("Hi"), NOTE | message, betas=betas)


def adds(tool, betas):
    return noted(betas, content=[{"type": "tool_addition", "tool": tool}])


def edits(*edits, betas=EDITING):
    return {"context_management": {"edits": list(edits)}, "betas": betas}


def compacts_at(tokens, betas=EDITING):
    return edits({"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": tokens}}, betas=betas)


def tool(**fields):
    return {"tools": [TOOL | fields]}


def output(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def strict(field, **root):
    return tool(strict=True, input_schema=CLOSED | {"properties": {"a": field}} | root)


def many_strict(tools=1, fields=0, field=STRING, required=False):
    properties = {f"p{number}": field for number in range(fields)}
    schema = CLOSED | {"properties": properties, "required": list(properties) if required else []}
    each = [{"name": f"t{number}", "strict": True, "input_schema": schema} for number in range(tools)]
    return {"model": "claude-opus-5", "tools": each}


def budget(tokens, **fields):
    return {"model": OLD_HAIKU, "max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": tokens}, **fields}


def in_the_background(*tools):
    return history(
        *answered(result(status="running")), assistant("Started."), user([result(status="completed")]), tools=tools
    )


WEB_CITATION = cites(type="web_search_result_location", url="https://example.com")
UNION = {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}
NULLABLE = {"type": ["string", "null"]}
BY_NAME = {"type": "tool_reference", "name": "look"}
INLINE = {"type": "tool_definition", "definition": TOOL | {"name": "new"}}
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
CLEAR_THINKING = {"type": "clear_thinking_20251015"}
CLEAR_RESULTS = {"type": "clear_tool_uses_20250919"}
BINDS = {"thinking": {"type": "adaptive", "block_binding": {}}}

# Each rule has a request that breaks it, the nearest one that keeps it, and the beginning of the refusal.
RULES = {
    "a call is answered in the next message": (
        results(text("Well?")),
        results(result(), text("Well?")),
        "messages.1: `tool_use` ids were found without `tool_result` blocks immediately after: toolu_1.",
    ),
    "results come first": (
        results(text("Here"), result()),
        history(*answered(result()), user("Here")),
        "messages.1: `tool_use` ids were found without",
    ),
    "a result has a call": (
        results(result(), result(tool_use_id="toolu_2")),
        results(result(), result(tool_use_id="toolu_2"), calls=[LOOK, LOOK | {"id": "toolu_2"}]),
        "messages.2.content.1: unexpected `tool_use_id` found in `tool_result` blocks: toolu_2.",
    ),
    "a call has one result": (
        results(result(), result()),
        results(result()),
        "messages.2.content.1: each tool_use must have a single result.",
    ),
    "calls in a reply have different ids": (
        results(result(tool_use_id="a"), calls=[LOOK | {"id": "a"}] * 2),
        history(*answered(result(tool_use_id="a"), calls=[LOOK | {"id": "a"}]) * 2),
        "messages.1.content.1: `tool_use` ids must be unique",
    ),
    "an id of Claude's never recurs": (
        history(*answered(result()) * 2),
        results(result()),
        "messages.4.content.0: `tool_use` ids must be unique",
    ),
    "a call's id is plain": (
        results(result(tool_use_id="functions.look:0"), calls=[LOOK | {"id": "functions.look:0"}]),
        results(result(tool_use_id="call_look-0"), calls=[LOOK | {"id": "call_look-0"}]),
        "messages.1.content.0.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'",
    ),
    "a call's name is short": (
        results(result(), calls=[text("Now"), LOOK | {"name": "x" * 201}]),
        results(result(), calls=[text("Now"), LOOK | {"name": "ls -l " + "x" * 194}]),
        "messages.1.content.1.tool_use.name: String should have at most 200 characters",
    ),
    "a call has a name": (
        results(result(), calls=[LOOK | {"name": ""}]),
        results(result(), calls=[LOOK | {"name": "x"}]),
        "messages.1.content.0.tool_use.name: String should have at least 1 character",
    ),
    "a path counts messages as they were sent": (
        history(user("Hi"), *answered(result(), calls=[LOOK | {"input": "{"}])),
        history(user("Hi"), *answered(result())),
        "messages.2.content.0.tool_use.input: Input should be a valid dictionary",
    ),
    "an error result says something": (
        results(result("", is_error=True)),
        results(result("")),
        "messages.2.content.0.tool_result: content cannot be empty if `is_error` is true",
    ),
    "an error result is text": (
        results(result([text("See"), IMAGE], is_error=True)),
        results(result([text("See"), IMAGE])),
        "messages.2.content.0.tool_result: all content must be type `text`",
    ),
    "search results stand alone": (
        results(result([FOUND, text("The same as before.")])),
        results(result([FOUND, FOUND]), text("The same as before.")),
        "messages.2.content.0.tool_result: if any blocks in a tool result are of type `search_result`",
    ),
    "tool references stand alone": (
        results(result([REFERENCE, text("Found")])),
        results(result([REFERENCE])),
        "messages.2.content.0.tool_result: if any blocks in a tool result are of type `tool_reference`",
    ),
    "a reference names a tool": (
        results(result([REFERENCE | {"tool_name": "gone"}])),
        results(result([REFERENCE])),
        "Tool reference 'gone' not found",
    ),
    "a message has content": (history(user([])), history(user("Hi")), "messages.0: all messages must have non-empty"),
    "a role is known": (history(NOTE | {"role": "tool"}), history(NOTE | {"role": "user"}), "messages.0.role: "),
    "text is not empty": (
        results(result([text("")])),
        results(result([])),
        "messages: text content blocks must be non-empty",
    ),
    "text is not only white space": (
        history(user(" \n")),
        history(user([text(" \n"), text("Hi")])),
        "messages: text content blocks must contain non-whitespace text",
    ),
    "a reply does not end in thinking": (
        replied(text("So"), REDACTED),
        replied(REDACTED, text("So")),
        "messages.1: The final block in an assistant message cannot be `thinking`.",
    ),
    "a reply holds no document": (
        replied(DOCUMENT),
        replied(text("So"), prompt=[DOCUMENT]),
        "messages.1.content.0: 'document' blocks are not permitted",
    ),
    "new models take no prefill": (
        history(user("Hi"), assistant("Well")),
        history(user("Hi"), assistant("Well"), model=OLD_HAIKU),
        "This model does not support assistant message prefill",
    ),
    "a prefill does not end in a space": (
        history(user("Hi"), assistant("Well "), model=OLD_HAIKU),
        history(user("Hi"), assistant("Well "), user("On"), model=OLD_HAIKU),
        "messages: final assistant content cannot end with trailing whitespace",
    ),
    "only results follow an open server call": (
        results(result(), text("Also"), calls=[SEARCH, LOOK]),
        results(result(), text("Also"), calls=[SEARCH, SEARCHED, LOOK]),
        "messages.2.content.1: only `tool_result` blocks may follow",
    ),
    "a web citation has its search": (
        replied(text("So"), WEB_CITATION),
        history(user("Hi"), assistant([SEARCH, SEARCHED]), user("When?"), assistant([WEB_CITATION]), user("Thanks")),
        "messages.1.content.1.citations.0: Could not find search result for citation index",
    ),
    "a citation has its search result": (
        replied(cites(type="search_result_location", search_result_index=1), prompt=[FOUND]),
        replied(cites(type="search_result_location", search_result_index=1), prompt=[FOUND, FOUND]),
        "messages.1.content.0.citations.0: Could not find search result for citation index",
    ),
    "a citation has its document": (
        replied(cites(type="char_location", document_index=0), prompt=[FOUND]),
        replied(cites(type="char_location", document_index=0), prompt=[DOCUMENT]),
        "messages.1.content.0.citations.0: Could not find document",
    ),
    "a user's text has no citations": (
        history(user([DOCUMENT, cites(type="char_location", document_index=0)])),
        history(user([DOCUMENT, text("At nine.")])),
        "messages.0.content.1.text.citations: Extra inputs",
    ),
    "a document is not cited beside an output format": (
        history(user([DOCUMENT | CITABLE]), **FORMAT),
        history(user([DOCUMENT | {"citations": {"enabled": False}}]), **FORMAT),
        "messages.0.content.0.document.citations: ",
    ),
    "a search result is not cited beside an output format": (
        results(result([FOUND | CITABLE]), **FORMAT),
        results(result([FOUND | CITABLE])),
        "messages.2.content.0.tool_result.content.0.search_result.citations: ",
    ),
    "code gets text": (
        to_code(result([IMAGE])),
        to_code(result([text("seen")])),
        "messages.2.content.0.tool_result: the result of a call from code execution must be text",
    ),
    "code gets results and nothing else": (
        to_code(result(), text("Also")),
        to_code(result(), text("Also"), call=LOOK | {"caller": {"type": "direct"}}),
        "messages.2.content.1: only `tool_result` blocks may answer",
    ),
    "code that waits needs its container": (
        to_code(result(), container=None),
        history(*answered(result(), calls=[FROM_CODE]), assistant("Done."), user("Thanks")),
        "container_id is required",
    ),
    "a result for code has no marker": (
        to_code(result(**MARK)),
        to_code(result(**MARK), call=LOOK),
        "messages.2.content.0.cache_control: ",
    ),
    "a call from code has no marker": (
        to_code(result(), call=FROM_CODE | MARK),
        to_code(result(), call=LOOK | MARK),
        "messages.1.content.0.cache_control: ",
    ),
    "thinking before a fallback is left out": (
        replied(REDACTED, text("I"), FALLBACK, text("So")),
        replied(text("I"), FALLBACK, REDACTED, text("So")),
        "messages.1.content.0: `redacted_thinking` blocks before the final `fallback` block",
    ),
    "a call before the last fallback is left out": (
        results(result(), calls=[FALLBACK, LOOK, FALLBACK, text("So")]),
        results(result(), calls=[FALLBACK, FALLBACK, LOOK]),
        "messages.1.content.1: `tool_use` blocks before the final `fallback` block",
    ),
    "an unpaired server call before a fallback is left out": (
        replied(SEARCH, FALLBACK, text("So")),
        replied(SEARCH, SEARCHED, FALLBACK, text("So")),
        "messages.1.content.0: `server_tool_use` blocks before the final `fallback` block",
    ),
    "a background call needs the wait tool": (
        in_the_background(TOOL),
        in_the_background(TOOL, WAIT),
        "messages.2.content.0.tool_result.status: ",
    ),
    "a status does not stand beside is_error": (
        results(result(status="failed", is_error=True)),
        results(result(status="failed")),
        "messages.2.content.0.tool_result: `status` and `is_error`",
    ),
    "code does not wait in the background": (
        to_code(result(status="running")) | {"tools": [TOOL, WAIT]},
        to_code(result(status="completed")) | {"tools": [TOOL, WAIT]},
        "messages.2.content.0.tool_result.status: a call from code",
    ),
    "a system message is not first": (history(NOTE), noted(), "messages.0: role 'system' must follow"),
    "a system message does not precede a user's": (
        history(user("Hi"), NOTE, user("On")),
        history(user("Hi"), NOTE, assistant("So"), user("On")),
        "messages.1: role 'system' must precede",
    ),
    "old models take no system message": (noted() | {"model": OLD_HAIKU}, noted(), "messages.1: role 'system' is not"),
    "clear_at needs its beta": (noted(clear_at="never"), noted(CLEAR_AT, clear_at="never"), "messages.1.clear_at: "),
    "clear_at is for system messages": (
        noted(CLEAR_AT, clear_at="never", role="user"),
        noted(CLEAR_AT, role="user"),
        "messages.1.clear_at: ",
    ),
    "a message that is cleared has no marker": (
        noted(CLEAR_AT, clear_at="next_user_message", content=[text("Once", **MARK)]),
        noted(CLEAR_AT, clear_at="never", content=[text("Once", **MARK)]),
        "messages.1.content.0.cache_control: ",
    ),
    "a change of effort needs its beta": (
        noted(content=None, output_config={"effort": "low"}),
        noted("mid-conversation-output-config-2026-07-01", content=None, output_config={"effort": "low"}),
        "messages.1.output_config: ",
    ),
    "a change of tools needs its beta": (adds(BY_NAME, ""), adds(BY_NAME, TOOL_CHANGES), "messages.1.content.0: "),
    "an added tool is declared": (
        adds(BY_NAME | {"name": "new"}, TOOL_CHANGES),
        adds(BY_NAME, TOOL_CHANGES),
        "Tool reference 'new' not found",
    ),
    "an inline tool needs its own beta": (
        adds(INLINE, TOOL_CHANGES),
        adds(INLINE, "inline-tools-2026-09-15"),
        "messages.1.content.0: ",
    ),
    "there are four markers at most, those inside results included": (
        results(result([text("a", **MARK)] * 4, **MARK)),
        results(result([text("a", **MARK)] * 3, **MARK)),
        "A maximum of 4 blocks with cache_control may be provided. Found 5.",
    ),
    "the longer lifetime comes first": (
        history(user("Hi", **MARK), user("On", **ONE_HOUR)),
        history(user("Hi", **ONE_HOUR), user("On", **MARK)),
        "a ttl='1h' cache_control block must not come after",
    ),
    "the automatic marker agrees with the last block": (
        history(user("Hi", **ONE_HOUR), **MARK),
        history(user("Hi", **MARK), **MARK),
        "cache_control: ",
    ),
    "thinking has no marker": (
        replied(REDACTED | MARK, text("So")),
        replied(REDACTED, text("So", **MARK)),
        "messages.1.content.0.redacted_thinking.cache_control: Extra inputs",
    ),
    "there is no sampling": ({"temperature": 0}, {}, "temperature: Extra inputs"),
    "max_tokens fits the model": ({"max_tokens": 128_001}, {"max_tokens": 128_000}, "max_tokens: 128001 > 128000"),
    "the server's timeout is in range": (
        {"server_timeout_minutes": 14},
        {"server_timeout_minutes": 15},
        "server_timeout_minutes: ",
    ),
    "a task budget is large enough": (
        {"output_config": {"task_budget": {"total": 19_999}}},
        {"output_config": {"task_budget": {"total": 20_000}}},
        "output_config.task_budget.total: ",
    ),
    "the effort fits the model": (
        {"output_config": {"effort": "low"}, "model": OLD_HAIKU},
        {"output_config": {"effort": "low"}},
        "This model does not support the effort parameter.",
    ),
    "a thinking budget is large enough": (budget(1023), budget(1024), "thinking.enabled.budget_tokens: "),
    "a thinking budget leaves room": (budget(2000), budget(1999), "`max_tokens` must be greater"),
    "new models take no thinking budget": (budget(1024, model="claude-opus-5"), budget(1024), '"thinking.type.enabled'),
    "some models always think": (
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "disabled"}, "model": "claude-opus-5"},
        '"thinking.type.disabled" is not supported',
    ),
    "block_binding needs its beta": (BINDS, BINDS | {"betas": BINDING}, "thinking.adaptive.block_binding: "),
    "block_binding needs thinking": (
        {"thinking": {"type": "disabled", "block_binding": {}}, "betas": BINDING, "model": "claude-opus-5"},
        BINDS | {"betas": BINDING, "model": "claude-opus-5"},
        "thinking.disabled.block_binding: ",
    ),
    "fallbacks need their beta": (
        {"fallbacks": "default"},
        {"fallbacks": "default", "betas": "server-side-fallback-2026-07-01"},
        "fallbacks: Extra inputs",
    ),
    "context editing needs its beta": (edits(CLEAR_RESULTS, betas=""), edits(CLEAR_RESULTS), "context_management: "),
    "thinking is cleared first": (
        edits(CLEAR_RESULTS, CLEAR_THINKING),
        edits(CLEAR_THINKING, CLEAR_RESULTS),
        "context_management.edits.1: ",
    ),
    "a threshold needs its own beta": (
        compacts_at(50_000, "context-management-2025-06-27"),
        compacts_at(50_000, "compact-2026-01-12"),
        "context_management.edits.0: ",
    ),
    "a threshold is high enough": (compacts_at(49_999), compacts_at(50_000), "context_management.edits.0.compact_"),
    "a tool choice is known": (
        tool() | {"tool_choice": {"type": "required"}},
        tool() | {"tool_choice": {"type": "none"}},
        "tool_choice: Input tag 'required'",
    ),
    "a forced tool is declared": (
        tool(name="other") | {"tool_choice": {"type": "tool", "name": "look"}, "model": OLD_HAIKU},
        tool() | {"tool_choice": {"type": "tool", "name": "look"}, "model": OLD_HAIKU},
        "Tool 'look' not found",
    ),
    "new models take no forced tool": (
        tool() | {"tool_choice": {"type": "any"}},
        tool() | {"tool_choice": {"type": "any"}, "model": OLD_HAIKU},
        "tool_choice: type",
    ),
    "tools have different names": ({"tools": [TOOL, TOOL]}, tool(), "tools: Tool names must be unique."),
    "a tool's name is plain": (tool(name="tickets.get"), tool(name="tickets-get"), "tools.0.custom.name: "),
    "a built-in tool has its own name": (
        {"tools": [{"type": "bash_20250124", "name": "shell"}]},
        {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        "tools.0.bash_20250124.name: Input should be 'bash'",
    ),
    "a built-in tool has no schema": (
        {"tools": [TOOL | WAIT]},
        {"tools": [WAIT]},
        "tools.0.wait_20261101.input_schema: Extra inputs",
    ),
    "a deferred tool has no marker": (
        {"tools": [WAIT, TOOL | MARK | {"defer_loading": True}]},
        {"tools": [WAIT, TOOL | {"defer_loading": True}]},
        "tools.1.custom: ",
    ),
    "a tool takes an object": (tool(input_schema=STRING), tool(), "tools.0.custom.input_schema.type: "),
    "a tool's root is no union": (
        tool(input_schema=CLOSED | {"oneOf": [CLOSED]}),
        tool(input_schema=CLOSED | {"properties": {"a": {"oneOf": [CLOSED]}}}),
        "tools.0.custom.input_schema: input_schema does not support oneOf",
    ),
    "a tool's top-level keys are plain": (
        tool(input_schema=CLOSED | {"properties": {"주문번호": STRING}}),
        tool(input_schema=CLOSED | {"properties": {"order.v-1": {"properties": {"주문번호": STRING}}}}),
        "tools.0.custom.input_schema.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{1,64}$'",
    ),
    "an output's union does not stand beside its definitions": (
        output(UNION | {"$defs": {"A": CLOSED}}),
        output(CLOSED | {"properties": {"value": UNION}, "$defs": {"A": CLOSED}}),
        "output_config.format.schema: For 'anyOf', '$defs' is not supported",
    ),
    "a strict object is closed": (strict({"type": "object"}), strict(CLOSED), "tools.0.custom: For 'object' type"),
    "a strict number has no bounds, also inside allOf": (
        strict({"allOf": [{"type": "integer", "minimum": 1}]}),
        strict({"allOf": [{"type": "integer"}]}),
        "tools.0.custom: For 'integer' type, properties minimum are not supported",
    ),
    "a strict array needs one item at most": (
        strict({"type": "array", "minItems": 2}),
        strict({"type": "array", "minItems": 1}),
        "tools.0.custom: For 'array' type",
    ),
    "a strict format is known": (
        strict(STRING | {"format": "path"}),
        strict(STRING | {"format": "uuid"}),
        "tools.0.custom: For 'string' type, format 'path'",
    ),
    "a strict pattern is simple": (
        strict(STRING | {"pattern": "^(?!x).*$"}),
        strict(STRING | {"pattern": r"^(?:\d+)\(?=\\1$"}),
        "tools.0.custom: Unsupported regex",
    ),
    "a strict enum is of scalars": (strict({"enum": [[1]]}), strict({"enum": [1, None]}), "tools.0.custom: 'enum'"),
    "a strict enum has one type": (
        strict(NULLABLE | {"enum": ["a"]}),
        strict(STRING | {"enum": ["a"]}),
        "tools.0.custom: 'enum'",
    ),
    "a strict schema does not recur": (
        strict(UNION, **{"$defs": {"A": CLOSED | {"properties": {"next": UNION}}}}),
        strict(UNION, **{"$defs": {"A": CLOSED}}),
        "tools.0.custom: Circular reference",
    ),
    "a strict schema refers to nothing outside": (
        strict({"$ref": "https://example.com/a.json"}),
        strict(STRING),
        "tools.0.custom: External",
    ),
    "strict tools are few": (many_strict(21), many_strict(20), "Too many strict tools (21)"),
    "optional parameters are few": (many_strict(5, 5), many_strict(4, 6), "Schemas contain too many optional"),
    "unions are few": (
        many_strict(1, 17, NULLABLE, required=True),
        many_strict(1, 16, NULLABLE, required=True),
        "Schemas contain too many parameters with union types",
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_request_that_breaks_a_rule_is_refused_and_its_neighbour_is_not(rule):
    broken, kept, words = RULES[rule]
    model = ScriptedModel(["ok"])
    refusal = ask(model, **broken)
    assert refusal["status"] == 400
    assert said(refusal).startswith(words)
    assert said(ask(model, **kept)) is None
    assert model.refusals == [said(refusal)] and model.unforeseen == []


def test_turning_citations_on_loses_the_cached_system_prompt():
    model = ScriptedModel(lambda _: "ok")
    system = [text(filler(600), **MARK)]
    documents = (DOCUMENT, DOCUMENT, DOCUMENT | CITABLE)
    reads = [ask(model, user([each]), system=system)["usage"]["cache_read_input_tokens"] for each in documents]
    assert reads == [0, 600, 0]
