"""Pydantic AI, with message threads."""

from collections.abc import AsyncIterable, Callable
from typing import Any

from pydantic_ai import Agent, BinaryContent, PartDeltaEvent, TextPartDelta, UsageLimits
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
from pydantic_ai.providers.anthropic import AnthropicProvider

from bench.interface import MAX_TOKENS, MODEL
from bench.matrix import cells, peers
from bench.matrix.cells import Work
from bench.matrix.job import SYSTEM, Job, named

_LIMITS = UsageLimits(request_limit=None)


def _convert(value: Any) -> Any:
    return BinaryContent(value, media_type="image/png") if isinstance(value, bytes) else value


def _agent(job: Job, work: Work) -> Agent:
    tools, capabilities = job.tools(_convert, work), []
    if work.result == "child":
        child = _agent(job, cells.FEATURES["child"])

        async def delegate(task: str) -> str:
            return (await child.run(task)).output

        tools[0] = named(delegate)
    if work.hooks:
        capabilities.append(
            Hooks(
                before_model_request=job.hook(lambda _, request: request),
                after_model_request=job.hook(lambda _, **given: given["response"]),
                before_tool_execute=job.hook(lambda _, **given: given["args"]),
                after_tool_execute=job.hook(lambda _, **given: given["result"]),
            )
        )
    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=peers.client(job.base_url)))
    settings = AnthropicModelSettings(max_tokens=MAX_TOKENS, anthropic_previous_message_id="auto")
    return Agent(
        model, name="bench", instructions=SYSTEM, tools=tools, model_settings=settings, capabilities=capabilities
    )


def build(job: Job) -> Callable[..., Any]:
    async def on_events(_: object, events: AsyncIterable[object]) -> None:
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                job.on_text(event.delta.content_delta)
            elif event.event_kind == "part_start" and event.part.part_kind == "text":
                job.on_text(event.part.content)

    agent = _agent(job, job.work)
    options = {"usage_limits": _LIMITS, "event_stream_handler": on_events if job.listens else None}

    async def atalk(prompts: list[str]) -> str:
        history = None
        for prompt in prompts:
            result = await agent.run(prompt, message_history=history, **options)
            history = result.all_messages()
        return result.output

    return (lambda prompts: agent.run_sync(prompts[0], **options).output) if job.blocks else atalk


open_talk = peers.peer(build)
