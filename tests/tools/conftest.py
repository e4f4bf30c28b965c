import pytest

from goppi.testing import call

BUILT_IN = ("read_stored_result", "search_tools")


@pytest.fixture
def use(scripted):
    """`use(tool, **input)`: the `tool_result` block that the model gets for one call."""

    def run(source, /, **input):
        agent, model = scripted(
            lambda r: call(name, input) if r.turn == 1 else "Done", tools=[source], store=":memory:"
        )
        [name] = agent.tools
        assert agent.run("Go").text == "Done"
        return model.requests[1].results[0]

    return run


@pytest.fixture
def sent(scripted):
    """`sent(*tools)`: the tool definitions in the request, by name."""

    def run(*tools, **options):
        agent, model = scripted(["Done"], tools=tools, store=":memory:", **options)
        agent.run("Go")
        return {each["name"]: each for each in model.requests[0].body["tools"] if each["name"] not in BUILT_IN}

    return run
