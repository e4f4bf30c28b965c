"""Agno. It reports a failure in the run's status or in an event, and raises nothing."""

from typing import Any

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.anthropic import Claude
from agno.run.agent import RunErrorEvent, RunOutput

from bench.fault_cases.trial import PROMPT, RETRIES, TURNS, Ending, Trial
from bench.interface import API_KEY

FIXES = {
    "cut_stream": "retries",
    "error_event": "retries",
    "burst": "retries",
    "spend_limit": "max_retries=0",
    "loop": "tool_call_limit",
    "bill": "tool_call_limit",
    "oversized": "offload_tool_results",
    "killed": "checkpoint",
}


async def run(trial: Trial) -> Ending:
    model = Claude(id=trial.model, api_key=API_KEY, client_params={"base_url": trial.base_url})
    options: dict[str, Any] = {}
    match trial.option:
        case "retries":
            model.retries = RETRIES
        case "max_retries=0":
            model.client_params["max_retries"] = 0
        case "tool_call_limit":
            options = {"tool_call_limit": TURNS}
        case "offload_tool_results":
            options = {"offload_tool_results": True, "db": SqliteDb(db_file="agno.db")}
        case "checkpoint":
            options = {"checkpoint": "tool-batch", "db": SqliteDb(db_file="agno.db")}
    agent = Agent(id="trial", model=model, tools=[*trial.tools(), *trial.server_tools], telemetry=False, **options)
    ids = {"run_id": "trial", "session_id": "trial"}
    if trial.stream:
        async for output in agent.arun(PROMPT, stream=True, yield_run_output=True, **ids):
            if isinstance(output, RunErrorEvent):
                return Ending(str(output.content), "error")
            if isinstance(output, RunOutput):
                break
    else:
        output = await (agent.acontinue_run(**ids) if trial.resumes else agent.arun(PROMPT, **ids))
    return Ending(str(output.content), output.status.value.lower())
