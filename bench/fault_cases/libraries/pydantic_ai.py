"""Pydantic AI. Its plain `run` streams from the API by itself."""

from typing import Any, NoReturn

from pydantic_ai import Agent
from pydantic_ai.capabilities import Hooks, NativeTool, RetryOnModelErrors
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.native_tools import WebSearchTool
from pydantic_ai.providers.anthropic import AnthropicProvider

from bench.fault_cases.trial import PROMPT, RETRIES, TOOL_SECONDS, Ending, Trial
from bench.interface import API_KEY

FIXES = {
    "cut_stream": "RetryOnModelErrors",
    "error_event": "RetryOnModelErrors",
    "burst": "RetryOnModelErrors",
    "spend_limit": "max_retries=0",
    "raises": "tool_execute_error",
    "hangs": "tool_timeout",
    "killed": "DBOSDurability",
}


def tell_the_model(_: object, *, error: Exception, **__: object) -> NoReturn:
    raise ToolFailed(str(error))


async def run(trial: Trial) -> Ending:
    provider = AnthropicProvider(api_key=API_KEY, base_url=trial.base_url)
    options: dict[str, Any] = {"capabilities": [NativeTool(WebSearchTool()) for _ in trial.server_tools]}
    match trial.option:
        case "RetryOnModelErrors":
            options["capabilities"].append(RetryOnModelErrors(max_attempts=1 + RETRIES))
        case "max_retries=0":
            provider.client.max_retries = 0
        case "tool_execute_error":
            options["capabilities"].append(Hooks(tool_execute_error=tell_the_model))
        case "tool_timeout":
            options["tool_timeout"] = TOOL_SECONDS
    model = AnthropicModel(trial.model, provider=provider)
    if trial.option == "DBOSDurability":
        return await _run_durably(trial, model)
    result = await Agent(model, tools=trial.tools(), **options).run(PROMPT)
    return Ending(result.output, result.response.finish_reason or result.response.state)


async def _run_durably(trial: Trial, model: AnthropicModel) -> Ending:
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "trial", "system_database_url": "sqlite:///dbos.db", "run_admin_server": False})
    tools = [DBOS.step()(tool) for tool in trial.tools()]
    agent = Agent(model, name="trial", tools=tools, capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def work() -> str:
        return (await agent.run(PROMPT)).output

    DBOS.launch()  # This resumes what was under way.
    if trial.resumes:
        return Ending(await (await DBOS.retrieve_workflow_async("trial")).get_result())
    with SetWorkflowID("trial"):
        return Ending(await work())
