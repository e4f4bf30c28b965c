"""Strands Agents, which always streams."""

from typing import Any

from strands import Agent, tool
from strands.models.anthropic import AnthropicModel
from strands.session import FileSessionManager

from bench.fault_cases.trial import PROMPT, TOOL_SECONDS, TURNS, Ending, Trial
from bench.interface import API_KEY

FIXES = {
    "spend_limit": "retry_strategy=None",
    "hangs": "background_tasks",
    "loop": "limits",
    "bill": "limits",
    "killed": "session_manager",
}


async def run(trial: Trial) -> Ending:
    options: dict[str, Any] = {}
    match trial.option:
        case "retry_strategy=None":
            options["retry_strategy"] = None
        case "background_tasks":
            options["background_tasks"] = {"always": ["get_order"], "timeout": TOOL_SECONDS}
        case "session_manager":
            options["session_manager"] = FileSessionManager("trial", storage_dir="sessions")
    model = AnthropicModel(
        client_args={"api_key": API_KEY, "base_url": trial.base_url},
        model_id=trial.model,
        **({"anthropic_tools": trial.server_tools} if trial.server_tools else {}),
    )
    agent = Agent(model, tools=list(map(tool, trial.tools())), **options)
    limits = {"turns": TURNS} if trial.option == "limits" else None
    result = await agent.invoke_async("Go on." if trial.resumes else PROMPT, limits=limits)
    return Ending(str(result), result.stop_reason)
