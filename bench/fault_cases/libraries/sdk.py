"""The SDK's tool runner, with its message threads. It always streams here, and `max_tokens` has no default."""

from anthropic import AsyncAnthropic, beta_async_tool

from bench.fault_cases.trial import PROMPT, RETRIES, TURNS, Ending, Trial
from bench.interface import API_KEY, Unsupported

FIXES = {"burst": "max_retries", "spend_limit": "max_retries=0", "loop": "max_iterations", "bill": "max_iterations"}


async def run(trial: Trial) -> Ending:
    if trial.case == "hangul":
        raise Unsupported("its tools may not return a dict")
    retries = {"max_retries": {"max_retries": RETRIES}, "max_retries=0": {"max_retries": 0}}.get(trial.option, {})
    runner = AsyncAnthropic(api_key=API_KEY, base_url=trial.base_url, **retries).beta.messages.tool_runner(
        model=trial.model,
        max_tokens=32_000,
        messages=[{"role": "user", "content": PROMPT}],
        tools=[*map(beta_async_tool, trial.tools()), *trial.server_tools],
        stream=True,
        **({"max_iterations": TURNS} if trial.option == "max_iterations" else {}),
    )
    message = await runner.until_done()
    return Ending("".join(block.text for block in message.content if block.type == "text"), message.stop_reason)
