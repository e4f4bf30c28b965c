"""The user's code in one call: its validation, hooks and approval predicate, and the tool's function itself.

Nothing here is recorded.
"""

import copy
import inspect
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from goppi.core import calls, model_texts
from goppi.core.calls import Result
from goppi.core.entries import Outcome
from goppi.core.run import Call
from goppi.core.values import Content, Json, copied, describe, well_formed
from goppi.runtime import hooks
from goppi.runtime.active_run import ActiveRun
from goppi.runtime.threads import call_user, call_with_timeout, in_thread
from goppi.runtime.tool_results import BULKY_CHARACTERS
from goppi.tools.context import InvalidArguments, OutcomeUnknown, ToolError
from goppi.tools.results import error_content, result_content
from goppi.tools.tool import Tool

log = logging.getLogger("goppi")
_logged_errors: WeakKeyDictionary[Tool[..., Any], set[type]] = WeakKeyDictionary()
_BULKY_ITEMS = 20_000


class ReadyCall(msgspec.Struct, kw_only=True):
    """A call whose arguments are valid."""

    tool: Tool[..., Any]
    input: Json  # As JSON, after the hooks.
    arguments: dict[str, Any]  # As the function takes them.
    idempotency_key: str
    needs_approval: bool = False


def validate(run: ActiveRun, call: Call, input: Json, key: str) -> ReadyCall | Result:
    if (tool := run.tool(call.name, call.input)) is None:
        names = ", ".join(list(run.tools)[:50]) or "none"
        return Result("invalid", model_texts.NO_SUCH_TOOL.format(name=call.name, names=names))
    if (text := run.state.malformed.get(call.id)) is not None:
        return Result("invalid", model_texts.NOT_AN_OBJECT.format(text=text))
    if tool.effect == "read" and tool.effect != run.tools[call.name].for_input(input).effect:
        return Result("invalid", model_texts.READ_BECAME_WRITE)
    input = tool.with_real_names(input)  # Hooks and approvers must never see a name that was made up for the API.
    try:
        return ReadyCall(tool=tool, input=input, arguments=tool.validate(input), idempotency_key=key)
    except InvalidArguments as error:
        return Result("invalid", model_texts.INVALID_ARGUMENTS.format(problem=error))
    except Exception as error:  # A user's own validator has raised, or a `$ref` leads nowhere.
        return Result("invalid", model_texts.UNCHECKED_ARGUMENTS.format(problem=error_content(error)))


async def check(run: ActiveRun, call: Call, key: str) -> ReadyCall | Result:
    """Validate the call, give it to the `before_tool` hooks, and find out whether it needs approval."""
    ready = validate(run, call, call.input, key)
    for hook in run.hooks.before_tool:
        if isinstance(ready, Result) or not ready.tool.hooked:
            break
        try:
            input = await _call_before_tool(hook, run, call, ready)
            # Once a person has seen a call, or it has started, a hook may still deny it but may not change it.
            if call.phase == "new":
                ready = validate(run, call, copied(input), key)
        except Exception as error:
            return calls.denied(hooks.reason_for(error))
    if isinstance(ready, Result) or not (approval := ready.tool.approval):
        return ready

    ready.needs_approval = True
    if callable(approval):
        try:
            # The predicate gets its own copy of the arguments, so that it cannot change those of the tool.
            arguments = ready.tool.arguments_for(approval, ready.tool.validate(ready.input), run.context(key))
            ready.needs_approval = bool(await call_user(approval, **arguments))
        except hooks.Deny as denial:
            return calls.denied(str(denial))
        except Exception:
            log.exception("The approval predicate of %s raised, so the call needs approval", call.name)
    return ready


async def _call_before_tool(hook: Callable[..., Any], run: ActiveRun, call: Call, ready: ReadyCall) -> Json:
    """Returns the arguments as the hook wants them. It may have returned new ones, or changed them in place."""
    shown = _for_hook(call, ready)
    returned = await call_user(hook, run.context(ready.idempotency_key), shown)
    if returned is False:
        raise hooks.Deny("")
    if returned is None or returned is True:
        return shown.input
    if not isinstance(returned, Mapping):
        raise TypeError(f"before_tool must return a dict or None, not {type(returned).__name__}")
    return dict(returned)


async def execute(
    run: ActiveRun, call: Call, ready: ReadyCall, on_return: Callable[[], object] | None = None
) -> Result | None:
    """Run the tool's function. None if it timed out.

    `on_return` is called, from any thread, when the function has really ended. That can be long after a timeout.
    """
    tool = ready.tool
    began = time.monotonic()
    arguments = tool.with_context(ready.arguments, lambda: run.context(ready.idempotency_key))
    fn = partial(_call_and_report, tool.fn, on_return) if on_return else tool.fn
    ending = await call_with_timeout(fn, arguments, is_async=tool.is_async, seconds=tool.timeout)
    if ending is None:
        return None
    value, error = ending
    return await result_of(run, call, ready, value, error, seconds=time.monotonic() - began)


def _call_and_report(fn: Callable[..., Any], on_return: Callable[[], object], /, **arguments: Any) -> Any:
    """A coroutine that is cancelled is not reported, because a thread or a request that it started may go on."""

    async def awaited(awaitable: Awaitable[Any]) -> Any:
        try:
            result = await awaitable
        except Exception:
            on_return()
            raise
        on_return()
        return result

    value = None
    try:
        value = fn(**arguments)
    finally:
        if not inspect.isawaitable(value):
            on_return()
    return awaited(value) if inspect.isawaitable(value) else value


async def result_of(
    run: ActiveRun, call: Call, ready: ReadyCall, value: Any, error: BaseException | None, *, seconds: float
) -> Result:
    """Turn what a function returned or raised into a result, and give that to the `after_tool` hooks."""
    tool = ready.tool
    began = round(time.time() - seconds, 4)
    content: Content
    try:
        if error:
            content = error_content(error)
        elif tool.effect == "read" and _is_bulky(value):  # A write's result must be recorded without any wait.
            content = await in_thread(result_content, value)
        else:
            content = result_content(value)
    except Exception as problem:
        error = problem
        content = model_texts.UNSENDABLE_RESULT.format(problem=error_content(problem))
    if error:
        _log_error(run.tools[call.name], error)

    for hook in run.hooks.after_tool if tool.hooked else ():
        try:
            changed = await call_user(hook, run.context(ready.idempotency_key), _for_hook(call, ready), content)
            content = result_content(content if changed is None else changed)
        except Exception as problem:
            log.exception("An after_tool hook raised, so the result of %s is withheld", call.name)
            error = problem
            content = model_texts.WITHHELD
            break

    outcome: Outcome = "ok"
    if error:
        outcome = "unknown" if isinstance(error, OutcomeUnknown) and tool.effect != "read" else "error"
        content = describe(content)
    return Result(outcome, content, input=ready.input, seconds=seconds, began=began)


def _log_error(tool: Tool[..., Any], error: BaseException) -> None:
    """The model is told and goes on, so without a warning nobody would learn that a tool is broken."""
    is_meant = isinstance(error, ToolError) or type(error).__name__ == "ToolError"  # The SDK has its own class.
    logged = _logged_errors.setdefault(tool, set())
    if is_meant or type(error) in logged:
        log.debug("Tool %s raised", tool.name, exc_info=error)
        return
    logged.add(type(error))
    message = "Tool %s raised %s, and the model was told. Later errors of this kind are logged at DEBUG."
    trace = "".join(traceback.format_exception(error))
    if trace == well_formed(trace):
        log.warning(message, tool.name, type(error).__name__, exc_info=error)
    else:  # The trace may name a file whose name is not UTF-8, and then a log file would refuse the whole record.
        log.warning(f"{message}\n%s", tool.name, type(error).__name__, well_formed(trace))


def _is_bulky(value: Any, depth: int = 2) -> bool:
    """Whether converting the value would delay the other runs on this event loop."""
    if isinstance(value, str | bytes):
        return len(value) > BULKY_CHARACTERS
    if not isinstance(value, list | tuple | dict):
        return False
    inside = value.values() if isinstance(value, dict) and depth else ()
    return len(value) > _BULKY_ITEMS or any(_is_bulky(item, depth - 1) for item in inside)


def _for_hook(call: Call, ready: ReadyCall) -> Call:
    return msgspec.structs.replace(
        call, input=copied(ready.input), effect=ready.tool.effect, decisions=copy.deepcopy(call.decisions)
    )
