"""The model that every runtime meets. It knows only what the request shows it, so it has to search for the rest."""

import re
from collections.abc import Iterator
from functools import cache

from bench.tasks import OUTPUT_TOKENS, Task
from goppi.core.values import Json, as_blocks, encode
from goppi.testing import Reply, Request, call
from goppi.tools.search import TextIndex

_CODE = re.compile(r"account 7731 is ([A-Z]+-\d+)")
_SOUGHT, _HITS = "vault code", 5
# By tool: how a cut result names the whole, and the parameters for that name and for a search.
_READERS = {
    "read_stored_result": (r'handle \\"(\w+)\\"', "handle", "search"),
    "retrieve_context": (r"\[ref: ([\w-]+)", "reference", "pattern"),
}


def reply(task: Task, request: Request) -> Reply:
    latency = task.first_latency if request.turn == 1 else task.latency
    return Reply(*_content(task, request), usage={"output_tokens": OUTPUT_TOKENS}, latency=latency)


def _content(task: Task, request: Request) -> Iterator[str | Json]:
    seen, tools = encode(request.messages).decode(), {tool["name"]: tool for tool in request.body.get("tools", ())}
    calls = [b for m in request.messages for b in as_blocks(m["content"]) if b["type"] == "tool_use"]
    done = sum(each["name"] in task.calls for each in calls)
    ticket = re.findall(r"Ticket (\d+):", seen)[0]
    asked_in_vain = bool(calls) and calls[-1]["name"] not in task.calls
    found = ""
    if task.large_result and done:
        if not (code := _CODE.search(seen)):
            assert not asked_in_vain, "the search did not find the fact"
            yield _read_stored(seen, tools)
            return
        found = f" The code of account 7731 is {code[1]}."
    if done == len(task.calls):
        yield f"Ticket {ticket} is done.{found}"
        return

    name = task.calls[done]
    if tools[name].get("defer_loading") and f'"tool_name":"{name}"' not in seen:
        assert not asked_in_vain, f"the search did not find {name}"
        query = name.replace("_", " a ")
        if "search_tools" in tools:
            yield call("search_tools", query=query)
            return
        yield from _server_search(tools, query, name, f"srvtoolu_{ticket}_{done}")
    yield f"I will look that up.{found if done == 1 else ''}"
    yield call(name, key=f"{ticket}-{done + 1}", query="open orders of the account")


def _read_stored(seen: str, tools: dict[str, Json]) -> Json:
    (name,) = tools.keys() & _READERS.keys()
    pattern, reference, search = _READERS[name]
    return call(name, {reference: re.findall(pattern, seen)[0], search: _SOUGHT})


def _server_search(tools: dict[str, Json], query: str, wanted: str, call_id: str) -> Iterator[Json]:
    """The API's own search happens within a reply. It is billed no extra pass here, which favours those who use it."""
    (search,) = (name for name, tool in tools.items() if tool.get("type", "").startswith("tool_search_tool"))
    deferred = tuple((name, tool["description"]) for name, tool in tools.items() if tool.get("defer_loading"))
    names = _index(deferred).search(query, _HITS)
    assert wanted in names, f"the server's search did not find {wanted}"
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    yield {"type": "server_tool_use", "id": call_id, "name": search, "input": {"query": query}}
    found = {"type": "tool_search_tool_search_result", "tool_references": references}
    yield {"type": "tool_search_tool_result", "tool_use_id": call_id, "content": found}


_index = cache(TextIndex)
