"""Users' code around one call: checking it, running it and reading what came back. Nothing here is recorded."""

import asyncio
import copy
import inspect
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from goppi.core import effects, notes
from goppi.core.effects import Answer
from goppi.core.run import Call
from goppi.core.values import Json, copied, describe, well_formed
from goppi.runtime import hooks
from goppi.runtime.answers import BULKY_CHARACTERS
from goppi.runtime.scope import Scope
from goppi.runtime.threads import call_user, in_thread
from goppi.tools.context import InvalidArguments, OutcomeUnknown, ToolError
from goppi.tools.results import error_content, result_content
from goppi.tools.tool import Tool

log = logging.getLogger("goppi")
_abandoned: set[asyncio.Task[None]] = set()  # The loop itself keeps only weak references.
_logged_errors: "WeakKeyDictionary[Tool[..., Any], set[type]]" = WeakKeyDictionary()
_BULKY_ITEMS = 20_000


@dataclass(slots=True)
class Ready:
    tool: Tool[..., Any]
    input: Json
    arguments: dict[str, Any]
    needs_approval: bool = False


def validate(scope: Scope, call: Call, input: Json) -> Ready | Answer:
    if (tool := scope.tool(call.name, call.input)) is None:
        names = ", ".join(list(scope.tools)[:50]) or "none"
        return Answer("invalid", f"There is no tool named {call.name!r} here. The tools are: {names}.")
    if (text := scope.state.malformed.get(call.id)) is not None:
        return Answer("invalid", f"Not run: the arguments are not a valid JSON object: {text[:500]}")
    if tool.effect == "read" and tool.effect != scope.tools[call.name].for_input(input).effect:
        return Answer("invalid", "Not run: a hook turned a read into a write.")
    input = tool.with_real_names(input)  # Hooks and approvers must never see a name that was made up for the API.
    try:
        return Ready(tool, input, tool.validate(input))
    except InvalidArguments as error:
        return Answer("invalid", f"Not run: invalid arguments. {error}")
    except Exception as error:  # From a user's own validator, or a `$ref` that leads nowhere.
        return Answer("invalid", f"Not run: the arguments could not be checked. {error_content(error)}")


async def check(scope: Scope, call: Call, key: str) -> Ready | Answer:
    """Validation, then hooks, then whether the call needs approval."""
    ready = validate(scope, call, call.input)
    # What a person was shown, or what has begun once, may be denied but not changed.
    fixed = bool(call.needs or call.decisions or call.started_at or call.child)
    for hook in scope.hooks.before_tool:
        if isinstance(ready, Answer) or not ready.tool.hooked:
            break
        try:
            shown = _for_hook(call, ready)
            changed = await call_user(hook, scope.context(key), shown)
            if changed is False:
                raise hooks.Deny("")
            if not (changed is None or changed is True or isinstance(changed, dict)):
                raise TypeError(f"before_tool must return a dict or None, not {type(changed).__name__}")
            if not fixed:
                ready = validate(scope, call, copied(changed if isinstance(changed, dict) else shown.input))
        except Exception as error:
            return effects.denial(hooks.reason_for(error))
    if isinstance(ready, Ready) and (approval := ready.tool.approval):
        ready.needs_approval = True
        if callable(approval):
            try:
                arguments = ready.tool.arguments_for(approval, ready.tool.validate(ready.input), scope.context(key))
                ready.needs_approval = bool(await call_user(approval, **arguments))
            except hooks.Deny as denial:
                return effects.denial(str(denial))
            except Exception:
                log.exception("The approval predicate of %s raised, so the call needs approval", call.name)
    return ready


async def execute(
    scope: Scope, call: Call, ready: Ready, key: str, on_return: Callable[[], object] | None = None
) -> Answer | None:
    """None if the tool timed out. `on_return` is called, from any thread, once the function has come to its own end."""
    tool, began = ready.tool, time.monotonic()
    arguments = tool.with_context(ready.arguments, lambda: scope.context(key))
    fn = partial(_and_then, tool.fn, on_return) if on_return else tool.fn
    if (ending := await _within(tool.timeout, fn, tool.is_async, arguments)) is None:
        return None
    return await conclude(scope, call, ready, key, *ending, seconds=time.monotonic() - began)


def _and_then(fn: Callable[..., Any], on_return: Callable[[], object], /, **arguments: Any) -> Any:
    """A coroutine that is cancelled has not come to its own end: a thread or a request that it began may go on."""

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


async def reconcile(scope: Scope, call: Call, ready: Ready, key: str) -> Answer | None:
    """Ask the tool what became of a call. None if it cannot tell."""
    tool = ready.tool
    if (helper := tool.reconcile) is None:
        return None

    async def ask() -> Any:
        return await call_user(helper, **tool.arguments_for(helper, ready.arguments, scope.context(key)))

    value, error = await _within(tool.timeout, ask, True, {}) or (None, None)
    if isinstance(error, OutcomeUnknown):
        return None
    if error and not isinstance(error, ToolError):
        log.error("The reconcile function of %s raised", tool.name, exc_info=error)
    elif error or value is not None:
        return await conclude(scope, call, ready, key, value, error, seconds=0)
    return None


async def conclude(
    scope: Scope, call: Call, ready: Ready, key: str, value: Any, error: BaseException | None, *, seconds: float
) -> Answer:
    began = round(time.time() - seconds, 4)
    try:
        if not error and ready.tool.effect == "read" and _is_bulky(value):  # A write's result must not wait.
            content = await in_thread(result_content, value)
        else:
            content = error_content(error) if error else result_content(value)
    except Exception as problem:
        error, content = problem, f"The call ran, but its result cannot be sent: {error_content(problem)}"
    if error:
        _log_error(scope.tools[call.name], error)
    for hook in scope.hooks.after_tool if ready.tool.hooked else ():
        try:
            changed = await call_user(hook, scope.context(key), _for_hook(call, ready), content)
            content = result_content(content if changed is None else changed)
        except Exception as problem:
            log.exception("An after_tool hook raised, so the result of %s is withheld", call.name)
            error, content = problem, notes.WITHHELD
            break
    if isinstance(error, OutcomeUnknown) and ready.tool.effect != "read":
        return Answer("unknown", describe(content), seconds, began)
    return Answer("error" if error else "ok", describe(content) if error else content, seconds, began)


def _log_error(tool: Tool[..., Any], error: BaseException) -> None:
    """The model is told and goes on, so without a warning nobody would learn that a tool is broken."""
    is_meant = isinstance(error, ToolError) or type(error).__name__ == "ToolError"  # Or the SDK's.
    logged = _logged_errors.setdefault(tool, set())
    if is_meant or type(error) in logged:
        log.debug("Tool %s raised", tool.name, exc_info=error)
        return
    logged.add(type(error))
    message = "Tool %s raised %s, and the model was told. Later errors of this kind are logged at DEBUG."
    trace = "".join(traceback.format_exception(error))
    if trace == well_formed(trace):
        log.warning(message, tool.name, type(error).__name__, exc_info=error)
    else:  # A UTF-8 log file would refuse the whole record, as for a file name that is not text.
        log.warning(f"{message}\n%s", tool.name, type(error).__name__, well_formed(trace))


def _is_bulky(value: Any, depth: int = 2) -> bool:
    """Whether converting it would hold up the other runs on this event loop."""
    if isinstance(value, str | bytes):
        return len(value) > BULKY_CHARACTERS
    if not isinstance(value, list | tuple | dict):
        return False
    inside = value.values() if isinstance(value, dict) and depth else ()
    return len(value) > _BULKY_ITEMS or any(_is_bulky(item, depth - 1) for item in inside)


def _for_hook(call: Call, ready: Ready) -> Call:
    return msgspec.structs.replace(
        call, input=copied(ready.input), effect=ready.tool.effect, decisions=copy.deepcopy(call.decisions)
    )


async def _within(
    seconds: float | None, fn: Any, is_async: bool, arguments: dict[str, Any]
) -> tuple[Any, BaseException | None] | None:
    """The value or the error, or None after `seconds`. In its own task, so that no tool can refuse to be left."""
    loop = asyncio.get_running_loop()
    ending: asyncio.Future[tuple[Any, BaseException | None] | None] = loop.create_future()

    def end(result: tuple[Any, BaseException | None] | None) -> None:
        if not ending.done():
            ending.set_result(result)

    async def run() -> None:
        try:
            value = fn(**arguments) if is_async else await in_thread(fn, **arguments)
            end((await value if inspect.isawaitable(value) else value, None))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # argparse exits; MCP clients cancel.
            end((None, error))

    task = loop.create_task(run())
    timer = loop.call_later(seconds, end, None) if seconds else None
    try:
        return await ending
    finally:
        if timer:
            timer.cancel()
        if task.cancel():
            _abandoned.add(task)
            task.add_done_callback(_abandoned.discard)
