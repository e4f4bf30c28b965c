"""LangChain's `create_agent`. Options: sqlite (checkpointer, default durability), aiohttp."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import tool

from bench.adapters._client import sdk_client
from bench.interface import API_KEY, MAX_TOKENS, Config, Run

VENV = "langgraph"


@asynccontextmanager
async def open_agent(cfg: Config) -> AsyncIterator[Run]:
    async def run(prompt: str) -> str:
        state = {"messages": [{"role": "user", "content": prompt}]}
        config = {"configurable": {"thread_id": prompt}}
        if not cfg.stream:
            return str((await agent.ainvoke(state, config))["messages"][-1].text)
        async for mode, item in agent.astream(state, config, stream_mode=["messages", "values"]):
            if mode == "values":
                state = item
            elif isinstance(item[0], AIMessageChunk):
                cfg.on_text(item[0].text)
        return str(state["messages"][-1].text)

    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(sdk_client(cfg))
        saver = None
        if "sqlite" in cfg.options:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(f"{cfg.workdir}/graph.db"))
        model = ChatAnthropic(
            model=cfg.model, max_tokens=MAX_TOKENS, api_key=API_KEY, base_url=cfg.base_url, async_client=client
        )
        tools = [tool(function, parse_docstring=True) for function in cfg.tools]
        middleware = []
        if "search" in cfg.options:
            from langchain.agents.middleware import ProviderToolSearchMiddleware

            middleware.append(ProviderToolSearchMiddleware(searchable_tools=tools))
        if "cache" in cfg.options:
            from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

            middleware.append(AnthropicPromptCachingMiddleware(ttl=cfg.ttl))
        agent = create_agent(model, tools, system_prompt=cfg.system, checkpointer=saver, middleware=middleware)
        yield run
