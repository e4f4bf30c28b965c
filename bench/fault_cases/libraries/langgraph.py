"""LangChain's `create_agent`, on LangGraph."""

from contextlib import AsyncExitStack
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    ToolErrorMiddleware,
)
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPauseTurnMiddleware
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from bench.fault_cases.trial import PROMPT, RETRIES, TOOL_SECONDS, TURNS, Ending, Trial
from bench.interface import API_KEY

FIXES = {
    "cut_stream": "ModelRetryMiddleware",
    "error_event": "ModelRetryMiddleware",
    "burst": "max_retries",
    "spend_limit": "max_retries=0",
    "pause": "AnthropicPauseTurnMiddleware",
    "raises": "ToolErrorMiddleware",
    "hangs": "step_timeout",
    "loop": "ModelCallLimitMiddleware",
    "bill": "ModelCallLimitMiddleware",
    "oversized": "ContextEditingMiddleware",
    "killed": "checkpointer",
}
_MIDDLEWARE = [
    ModelRetryMiddleware(),
    AnthropicPauseTurnMiddleware(),
    ToolErrorMiddleware(lambda error, _: str(error)),
    ContextEditingMiddleware(edits=[ClearToolUsesEdit(keep=0)]),
    ModelCallLimitMiddleware(run_limit=TURNS),
]


async def run(trial: Trial) -> Ending:
    retries = {"max_retries": {"max_retries": RETRIES}, "max_retries=0": {"max_retries": 0}}.get(trial.option, {})
    model = ChatAnthropic(
        model=trial.model, api_key=API_KEY, base_url=trial.base_url, streaming=trial.stream, **retries
    )
    middleware = [each for each in _MIDDLEWARE if type(each).__name__ == trial.option]
    async with AsyncExitStack() as stack:
        saver, durable = None, dict[str, Any]()
        if trial.option == "checkpointer":
            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string("graph.db"))
            durable = {"config": {"configurable": {"thread_id": "trial"}}, "durability": "sync"}
        agent = create_agent(model, [*trial.tools(), *trial.server_tools], middleware=middleware, checkpointer=saver)
        if trial.option == "step_timeout":
            agent.step_timeout = TOOL_SECONDS
        state = await agent.ainvoke(None if trial.resumes else {"messages": [("user", PROMPT)]}, **durable)
    message = state["messages"][-1]
    return Ending(str(message.text), message.response_metadata.get("stop_reason"))
