"""The tools that goppi itself gives the model. They see only what belongs to the calling run."""

from functools import cache, lru_cache
from typing import Any

from goppi.claude.request import Template
from goppi.core.values import Json
from goppi.runtime.active_run import current_run
from goppi.runtime.threads import in_thread
from goppi.tools import large_results
from goppi.tools.context import ToolError
from goppi.tools.tool import Tool
lazy from goppi.tools.search import TextIndex

_HITS = 5


class BuiltIn(Tool[..., Any]):
    """Hooks do not see such a tool. It gives only what they have already passed, or the agent's own definitions."""

    hooked = False

    def __init__(self, fn: Any) -> None:
        super().__init__(fn, effect="read", strict=False, result_tokens=None)


async def read_stored_result(handle: str, search: str = "", offset: int = 0) -> str:
    """Call this when a tool result was cut and you need more of it.

    Args:
        handle: From the cut result.
        search: Literal text to find. Without it you get a page.
        offset: The character to start from.
    """
    run = current_run.get()
    assert run
    known = [digest for digest in run.state.stored if digest[: large_results.HANDLE_LENGTH] == handle.strip()]
    if not known:
        raise ToolError("No result of this conversation has that handle.")

    def read() -> str:
        digest, text = run.last_stored_result
        if digest != known[0]:
            text = run.journal.store.blob(known[0]).decode()
            run.last_stored_result = known[0], text
        return large_results.search(text, search, offset) if search.strip() else large_results.page(text, offset)

    return await in_thread(read)


async def search_tools(query: str) -> list[Json] | str:
    """Many more tools exist than you can see. Call this to load them whenever none that you see fits the task.

    Args:
        query: A tool's name, or a few words for what it should do, in the language of the tools' descriptions.
    """
    run = current_run.get()
    assert run
    names = await in_thread(lambda: _index(run.template).search(query, _HITS))
    found = [{"type": "tool_reference", "tool_name": name} for name in names if name in run.tools]
    return found or "No tool matches. Try other words, or another language."


@lru_cache(maxsize=16)
def _index(template: Template) -> Any:
    return TextIndex((tool["name"], _words(tool)) for tool in template.deferred if "name" in tool)


def _words(definition: Json) -> str:
    parameters = definition.get("input_schema", {}).get("properties", {})
    described = [p.get("description", "") for p in parameters.values() if isinstance(p, dict)]
    return " ".join([definition.get("description", ""), *parameters, *map(str, described)])


@cache
def reader() -> BuiltIn:
    return BuiltIn(read_stored_result)


@cache
def searcher() -> BuiltIn:
    return BuiltIn(search_tools)
