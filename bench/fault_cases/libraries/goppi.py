"""goppi, with plain functions as tools."""

from bench.fault_cases.trial import PROMPT, Ending, Trial
from bench.interface import API_KEY
from goppi import Agent

FIXES: dict[str, str] = {}


async def run(trial: Trial) -> Ending:
    tools = [*trial.tools(), *trial.server_tools]
    agent = Agent(model=trial.model, tools=tools, base_url=trial.base_url, api_key=API_KEY)
    done = await (agent.aresume("trial") if trial.resumes else agent.arun(PROMPT, run_id="trial"))
    return Ending(done.text)
