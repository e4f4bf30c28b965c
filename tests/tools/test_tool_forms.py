import functools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from helpdesk import outcomes, results, until

from goppi import Agent, Context, SetupError, Tool, ToolError, tool
from goppi.testing import call

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
DEFINITION = {"name": "double", "description": "Double it.", "input_schema": SCHEMA}


def double(n: int):
    return n * 2


async def adouble(n: int):
    return n * 2


def times(factor: int, n: int):
    return n * factor


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


async def aexecute(name, input):
    return input["n"] * 2


class Doubler:
    factor = 2

    def __call__(self, n: int):
        return n * self.factor

    def plain(self, n: int):
        return n * self.factor

    @tool(effect="read")
    async def decorated(self, n: int):
        return n * self.factor

    @classmethod
    def of_class(cls, n: int):
        return n * cls.factor


FORMS = {
    "function": double,
    "async": adouble,
    "wrapped async": logged(adouble),
    "bare decorator": tool(double),
    "decorator": tool(effect="read", name="twice")(adouble),
    "method": Doubler().plain,
    "decorated method": Doubler().decorated,
    "class method": Doubler.of_class,
    "callable": Doubler(),
    "partial": functools.partial(times, 2),
    "keyword partial": functools.partial(times, factor=2),
    "updated partial": functools.update_wrapper(functools.partial(times, 2), times),
    "Tool": Tool(name="double", description="Double it.", input_schema=SCHEMA, fn=lambda n: n * 2, effect="read"),
    "definitions": Tool.from_definitions([DEFINITION], lambda name, input: input["n"] * 2),
    "async definitions": Tool.from_definitions([DEFINITION], aexecute, effects={"double": "read"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_described_validated_and_run(use, sent, form):
    [definition] = sent(FORMS[form]).values()
    assert definition["input_schema"] == SCHEMA | {"additionalProperties": False}
    assert definition["strict"] is True
    assert use(FORMS[form], n=21)["content"] == "42"
    assert use(FORMS[form], n="21")["content"].startswith("Not run: invalid arguments. n: ")


def test_a_callable_is_named_after_its_class_and_a_partial_after_its_function(sent):
    assert list(sent(Doubler(), functools.partial(times, 2))) == ["Doubler", "times"]


def test_a_decorated_function_can_still_be_called():
    assert tool(double)(4) == 8


def test_the_sdks_tools_work_as_they_are(use):
    anthropic = pytest.importorskip("anthropic")
    from anthropic.lib.tools import ToolError as SdkError

    @anthropic.beta_tool
    def weekday(day: date):
        return day.strftime("%A")

    @anthropic.beta_async_tool
    async def refuse(n: int):
        raise SdkError("안 됩니다")

    assert use(tool(weekday, effect="read"), day="2024-01-01")["content"] == "Monday"
    assert use(weekday, day=1)["content"].startswith("Not run")
    result = use(refuse, n=1)
    assert (result["content"], result["is_error"]) == ("안 됩니다", True)


def test_a_server_tool_is_sent_unchanged(sent):
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 2}
    assert sent(search, double)["web_search"] == search


def test_the_model_cannot_override_what_a_partial_fixed(use):
    def query(user: str, **filters: str):
        return [user, filters]

    mine = functools.partial(query, user="me")
    assert use(mine, city="서울")["content"] == '["me",{"city":"서울"}]'
    for form in (mine, Tool(mine, input_schema={"type": "object"})):
        assert use(form, user="root")["content"].startswith("Not run: invalid arguments. user:")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Doubler.plain], "take it from an instance"),
        (lambda: [Doubler.decorated], "take it from an instance"),
        (lambda: [lambda n: n], "give it a name="),
        (lambda: [double, tool(adouble, name="double")], "Two tools are named double"),
        (lambda: [DEFINITION], "from_definitions"),
        (lambda: double, "takes a list"),
        (lambda: [dict], "no signature"),
        (lambda: [Tool(lambda *n: n, name="x")], "'n' must take a keyword"),
        (lambda: [Tool(double, effect="delete")], "effect='delete'"),
        (lambda: [Tool(double, timeout="3")], "timeout='3'"),
        (lambda: [Tool(double, approval="no")], "approval='no'"),
        (lambda: [Tool(double, input_schema="{}")], "as a dict"),
        (lambda: [Tool(double, input_schema={"required": "n"})], "invalid schema"),
        (lambda: [Tool(lambda input: 1, name="x", input_schema=SCHEMA)], "as keywords"),
        (lambda: Tool.from_definitions([DEFINITION], aexecute, effects={"duoble": "read"}), "duoble"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_at_once(make, message):
    with pytest.raises(SetupError, match=message):
        Agent(tools=make())


def test_context_is_hidden_and_cannot_be_forged(scripted):
    def whoami(ctx: Context[str], **rest):
        return [ctx.deps, ctx.run_id, bool(ctx.idempotency_key)]

    agent, model = scripted([call("whoami", ctx="forged"), "Done"], tools=[whoami])
    run = agent.run("Go", deps="db")
    assert model.requests[0].body["tools"][-1]["input_schema"]["properties"] == {}
    assert results(model.requests[1]) == [f'["db","{run.id}",true]']


def test_an_unknown_name_and_broken_json_go_back_to_the_model(scripted):
    agent, model = scripted([[call("triple", n=1), call("double", "[1]")], "Done"], tools=[double])
    assert outcomes(agent.run("Go")) == ["invalid", "invalid"]
    unknown, broken = results(model.requests[1])
    assert "The tools are: double" in unknown
    assert "not a valid JSON object" in broken


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ToolError("주문이 없습니다"), "주문이 없습니다"),
        (ToolError(" "), "ToolError"),
        (KeyError("id"), "KeyError: 'id'"),
        (SystemExit(2), "SystemExit: 2"),
        (TimeoutError(), "TimeoutError"),
        (ValueError({"오류": 1}), 'ValueError: {"오류":1}'),
        (ValueError('{"e": "\\uc624"}'), 'ValueError: {"e": "오"}'),
        (ValueError("\udc80"), "ValueError: \ufffd"),
        (ExceptionGroup("tasks", [OSError("down"), ToolError("no")]), "OSError: down\nno"),
        (ToolError(["x" * 5_000_000]), '["' + "x" * 19_998),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_becomes_a_readable_error_result(use, error, text):
    def fail():
        raise error

    result = use(fail)
    assert (result["content"], result["is_error"]) == (text, True)


@pytest.mark.parametrize(("effect", "text"), [("read", "timed out after 0.05"), ("write", "outcome is unknown")])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_timeout_goes_back_to_the_model(use, effect, text, lazy):
    release = threading.Event()

    def hang():
        return (release.wait() for _ in "x") if lazy else release.wait()

    try:
        result = use(tool(hang, effect=effect, timeout=0.05))
    finally:
        release.set()
    assert result["is_error"]
    assert text in result["content"]


def test_blocking_tools_never_block_other_runs(scripted):
    release, blocked = threading.Event(), []

    def block():
        blocked.append(1)
        release.wait()

    def script(request):
        return "Done" if request.turn > 1 else call("block") if request.prompt == "block" else call("double", n=1)

    agent, _ = scripted(script, tools=[block, double])
    with ThreadPoolExecutor(40) as pool:  # More than the standard pool ever has.
        try:
            runs = [pool.submit(agent.run, "block") for _ in range(40)]
            until(lambda: len(blocked) == 40)
            assert outcomes(agent.run("other")) == ["ok"]
        finally:
            release.set()
    assert {run.result().text for run in runs} == {"Done"}


HUNG = """
import asyncio, threading
from goppi import Agent, tool
from goppi.testing import ScriptedModel, call

@tool(effect="read", timeout=0.05)
def hang():
    threading.Event().wait()

agent = Agent(tools=[hang], client=ScriptedModel([call("hang"), "Done"] * 2))
print(agent.run("Go").text, asyncio.run(agent.arun("Go")).text)
"""


def test_a_hung_tool_never_blocks_exit():
    ended = subprocess.run([sys.executable, "-c", HUNG], capture_output=True, text=True, timeout=60, env=os.environ)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "Done Done\n", "")
