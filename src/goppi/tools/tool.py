"""`Tool` and `@tool`: one tool, made from a function, an API definition or a tool object of the SDK."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypedDict, Unpack, get_args, overload

from goppi.core.errors import SetupError
from goppi.core.values import Effect, Json, digest, encode
from goppi.tools.context import Context, InvalidArguments
from goppi.tools.results import aread_lazy, load_orm_objects, read_lazy
from goppi.tools.schema_rewrites import wire_names, with_nulls, with_required_tags, with_wire_names, without_keyword
from goppi.tools.signature import (
    bound_keywords,
    check_accepts_schema,
    context_parameter,
    name_of,
    needs_instance,
    parameters_of,
    read_signature,
)
from goppi.tools.validation import SchemaValidator, TypeValidator

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
RESULT_TOKENS = 8_000
_OWN_FIELDS = ("name", "description", "input_schema", "strict")


class Options(TypedDict, total=False):
    name: str
    description: str
    effect: Effect
    idempotent: bool
    approval: bool | Callable[..., Any] | None
    reconcile: Callable[..., Any] | None
    timeout: float | None
    strict: bool | None
    result_tokens: int | None


class Tool[**P, R]:
    """A function that the model can call. Unless you give `input_schema`, it is built from the hints and docstring.

    Args:
        effect: `read` calls run in parallel and may repeat; `write` calls (the default) run in order and
            are not repeated by accident; `irreversible` calls also need approval.
        idempotent: Running the call repeated with one idempotency key does no harm.
        approval: True, False, or a predicate on the arguments. By default only `irreversible` needs it.
        reconcile: Finds out what happened to a call whose outcome is unknown. It returns the result if the call
            took effect, raises `ToolError` if it did not, and returns None if it cannot tell.
        strict: Have the API enforce the schema. By default this is on if the schema and the model's limits allow it.
        result_tokens: A longer result is stored. The model gets its start and end, and a tool to read the rest.
        reads: For a tool with several commands, a function that tells whether a given input only reads.
        extra: More fields for the API's tool definition.
    """

    hooked = True  # Whether `before_tool` and `after_tool` see its calls.
    stubbed = False  # Whether an eval supplies its results instead of running it.
    _interceptor: Callable[..., Awaitable[Any]] | None = None

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Json | None = None,
        effect: Effect | None = None,
        idempotent: bool = False,
        approval: bool | Callable[..., Any] | None = None,
        reconcile: Callable[..., Any] | None = None,
        timeout: float | None = 120,
        strict: bool | None = None,
        result_tokens: int | None = RESULT_TOKENS,
        reads: Callable[[Json], bool] | None = None,
        extra: Json | None = None,
    ) -> None:
        if hasattr(type(fn), "as_tool"):
            raise SetupError("To give an agent to another, use its as_tool(name=, description=)")
        if not callable(fn):
            raise SetupError(f"A tool needs a function, not {fn!r}; give options by keyword, as in effect='read'")
        self.name = name or name_of(fn)
        if not _NAME.fullmatch(self.name):
            raise SetupError(f"Tool {self.name!r}: give it a name= of up to 128 ASCII letters, digits, _ and -")
        self.declares_effect = effect is not None
        if effect is None:
            effect = "write"
        if effect not in get_args(Effect.__value__):
            raise SetupError(f"Tool {self.name}: effect={effect!r} is not read, write or irreversible")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise SetupError(f"Tool {self.name}: timeout={timeout!r} must be seconds above zero, or None")
        if result_tokens is not None and not (type(result_tokens) is int and result_tokens > 0):
            raise SetupError(f"Tool {self.name}: result_tokens={result_tokens!r} must be above zero, or None")
        if not (approval is None or isinstance(approval, bool) or callable(approval)):
            raise SetupError(f"Tool {self.name}: approval={approval!r} is not True, False or a function")
        if not (reconcile is None or callable(reconcile)):
            raise SetupError(f"Tool {self.name}: reconcile={reconcile!r} is not a function")
        if not (input_schema is None or isinstance(input_schema, Mapping)):
            raise SetupError(f"Tool {self.name}: input_schema={input_schema!r:.80} is not a JSON Schema as a dict")
        self.function = fn
        self.effect = effect
        self.idempotent = idempotent
        self.timeout = timeout
        self.strict = strict
        self.result_tokens = result_tokens
        self._reads = reads
        self.approval = effect == "irreversible" if approval is None else approval
        self.reconcile = reconcile
        self.extra = extra or {}
        self.is_async = is_async(fn) or inspect.isasyncgenfunction(fn)
        self._validator: SchemaValidator | TypeValidator
        if input_schema is None:
            signature = read_signature(fn, self.name)
            self.description = signature.description if description is None else description
            self.input_schema = signature.schema
            self._validator = signature.validator
            self._context_parameter = signature.context_parameter
            self._defaults = signature.defaults
        else:
            self.description = description or ""
            self.input_schema = {"type": "object", **input_schema}
            SchemaValidator(self.input_schema).check_schema(f"Tool {self.name}")
            self._validator = SchemaValidator(with_nulls(self.input_schema))
            if self.input_schema["type"] != "object" or self.input_schema.keys() & {"oneOf", "anyOf", "allOf"}:
                raise SetupError(f"Tool {self.name}: the API takes only a plain object at the top of a schema")
            check_accepts_schema(fn, self.input_schema, self.name)
            self._context_parameter = context_parameter(fn)
            self._defaults = {}
        self._bound = bound_keywords(fn)
        self._real_names = {wire: real for real, wire in wire_names(self.input_schema).items()}

    @staticmethod
    def from_definitions(
        definitions: Iterable[Json],
        executor: Callable[[str, Json], Any],
        effects: Mapping[str, Effect] | None = None,
    ) -> list[Tool[..., Any]]:
        """Make tools from API tool dicts and one sync or async `executor(name, input)`."""
        definitions = list(definitions)
        effects = effects or {}
        if unknown := effects.keys() - {definition.get("name") for definition in definitions}:
            raise SetupError(f"effects= names tools that are not in the definitions: {', '.join(sorted(unknown))}")
        return [_from_definition(d, executor, effect=effects.get(d.get("name", ""))) for d in definitions]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def fn(self, /, **arguments: Any) -> Any:
        """Call the function for a run. A lazy result is read here, in the tool's thread and within its timeout."""
        if self._interceptor:
            return self._interceptor(**arguments)
        function: Callable[..., Any] = self.function
        value = function(**arguments)
        if inspect.isawaitable(value) or inspect.isasyncgen(value):
            return aread_lazy(value)
        return load_orm_objects(read_lazy(value))

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """Bind a decorated method to its instance."""
        if instance is None or not needs_instance(self.function):
            return self
        bound: Tool[..., R] = copy.copy(self)
        bound.function = self.function.__get__(instance)
        return bound

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"

    @property
    def is_built_in(self) -> bool:
        """Whether the API supplies the definition, as for `bash` or `memory`."""
        return bool(self.extra.get("type", "custom") != "custom")

    @property
    def schema_digest(self) -> str:
        """Identifies the schema in stored runs. Descriptions are left out, since rewording changes no call."""
        return digest(without_keyword(self.input_schema, "description"))

    @cached_property
    def wire_schema(self) -> Json:
        """The form of `input_schema` that is sent to the API when the tool is not strict."""
        return with_wire_names(with_required_tags(with_nulls(self.input_schema)))

    def with_real_names(self, input: Json) -> Json:
        """Replace wire names in a call's input with the declared names. It is safe to do this twice."""
        if not self._real_names:
            return input
        # If a model gives both names of one parameter, the wire name stays, and `validate` refuses the input.
        renamed = {wire: real for wire, real in self._real_names.items() if real not in input}
        return {renamed.get(name, name): value for name, value in input.items()}

    def for_input(self, input: Json) -> Tool[P, R]:
        """This tool, or a copy with the effect `read` if `reads` says that this input only reads."""
        if not (self._reads and self._reads(self.with_real_names(input))):
            return self
        reading = copy.copy(self)
        reading.effect = "read"
        return reading

    def intercepted(self, interceptor: Callable[..., Awaitable[Any]], *, stubbed: bool) -> Tool[P, R]:
        """A copy for an eval. A run awaits `interceptor(arguments=, context=)` and does not call the function."""
        intercepted = copy.copy(self)
        intercepted._interceptor = interceptor
        intercepted.is_async = True
        intercepted.stubbed = stubbed
        return intercepted

    def definition(self) -> Json:
        if self.is_built_in:
            return {"name": self.name, **self.extra}
        described = {"description": self.description} if self.description else {}
        return {"name": self.name, **described, "input_schema": self.wire_schema, **self.extra}

    def validate(self, input: Json) -> dict[str, Any]:
        """Return the function's arguments as a copy that it may change. Raises `InvalidArguments`."""
        input = self.with_real_names(input)
        if self._real_names and (repeated := self._real_names.keys() & input.keys()):
            raise InvalidArguments(f"{min(repeated)} is {self._real_names[min(repeated)]}; give it once")
        if fixed := self._bound & input.keys():  # `**kwargs` would let them through.
            raise InvalidArguments(f"{min(fixed)}: Extra inputs are not permitted")
        arguments: dict[str, Any] = self._validator.validate(encode(input))
        return arguments

    def with_context(self, arguments: dict[str, Any], context: Callable[[], Context]) -> dict[str, Any]:
        if self._interceptor:
            return {"arguments": arguments, "context": context()}
        return arguments | {self._context_parameter: context()} if self._context_parameter else arguments

    def arguments_for(self, helper: Callable[..., Any], arguments: dict[str, Any], context: Context) -> dict[str, Any]:
        """Choose the arguments for an `approval` or `reconcile` function.

        It gets the arguments that it names. If its only parameter has another name, that gets all of them as a dict.
        """
        arguments = self._defaults | arguments
        parameters = parameters_of(helper)
        wants_context = context_parameter(helper) or (self._context_parameter or "ctx")
        known = self.input_schema.get("properties", {})
        chosen: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                chosen = arguments | chosen
            elif name in arguments or name in known:
                chosen[name] = arguments.get(name, None if parameter.default is parameter.empty else parameter.default)
            elif name == wants_context:
                chosen[name] = context
            elif parameter.default is parameter.empty:
                if len(parameters.keys() - {wants_context}) > 1:
                    raise TypeError(f"{name!r} is not a parameter of {self.name}")
                chosen[name] = arguments
        return chosen


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def _from_definition(definition: Json, executor: Callable[[str, Json], Any], **options: Any) -> Tool[..., Any]:
    name = definition.get("name")
    if not name or ("input_schema" not in definition and definition.get("type", "custom") == "custom"):
        raise SetupError(f"A tool definition needs a name and an input_schema: {definition!r:.200}")

    def call(**input: Any) -> Any:
        return executor(name, input)

    async def acall(**input: Any) -> Any:
        return await executor(name, input)

    given = {key: definition[key] for key in _OWN_FIELDS if key in definition}
    extra = {key: value for key, value in definition.items() if key not in _OWN_FIELDS}
    return Tool(acall if is_async(executor) else call, **{"input_schema": {}, **given, **options}, extra=extra)


def as_tool(source: Any, **options: Any) -> Tool[..., Any]:
    if isinstance(source, Tool):
        if options:
            raise SetupError(f"{source.name} is a tool already; give all its options at once")
        return source
    if not (hasattr(source, "to_dict") and hasattr(source, "call")):
        return Tool(source, **options)

    # The source is from the SDK: a @beta_tool, a @beta_async_tool or a built-in tool.
    def execute(_: str, input: Json) -> Any:
        return source.call(input)

    async def aexecute(_: str, input: Json) -> Any:
        return await source.call(input)

    return _from_definition(dict(source.to_dict()), aexecute if is_async(source.call) else execute, **options)


@overload
def tool[**P, R](fn: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Any = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a tool, as `@tool` or `@tool(effect="read")`. `Tool` describes the options."""
    if fn is None:
        return lambda function: as_tool(function, **options)
    return as_tool(fn, **options)
