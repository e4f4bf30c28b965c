"""Tools as they are written in Python 3.15: hints that are evaluated late, `type` aliases and lazy imports."""

from typing import TYPE_CHECKING, Literal, TypedDict
lazy from decimal import Decimal

import pytest

from goppi import Context, Hooks, SetupError, tool
from goppi.testing import call

if TYPE_CHECKING:
    from shop import Database, Receipt

type Shop = Context[Database]
type With[Deps] = Context[Deps]
type Team = Literal["billing", "shipping"]
type Tree = int | list[Tree]
UNSET = sentinel("UNSET")


class Address(TypedDict, closed=True):
    city: str


def by_class(order: str, ctx: Context[Database]) -> Receipt:
    return f"{order} for {ctx.owner} in {ctx.deps}"


def by_alias(order: str, ctx: Shop) -> Receipt:
    return by_class(order, ctx)


def by_generic_alias(order: str, ctx: With[Database]) -> Receipt:
    return by_class(order, ctx)


@pytest.mark.parametrize("function", [by_class, by_alias, by_generic_alias])
def test_the_context_and_the_result_may_name_types_that_only_a_type_checker_knows(scripted, function):
    def is_large(order: str, ctx: Shop) -> Receipt:
        return ctx.deps != "the shop"

    look = tool(function, name="look", description="Look.", effect="read", approval=is_large)
    assert list(look.input_schema["properties"]) == ["order"]
    agent, _ = scripted([call("look", order="A-1"), "Done"], tools=[look])
    run = agent.run("Go", deps="the shop", owner="kim")
    assert run.turns[0].calls[0].text == "A-1 for kim in the shop"


def test_a_parameter_whose_type_is_not_defined_is_named():
    def look(order: str, receipts: list[Receipt]) -> str:
        """Look."""

    with pytest.raises(SetupError, match=r"parameter 'receipts'.*Receipt"):
        tool(look)


def test_aliases_lazy_names_and_sentinels_work_as_parameters(scripted):
    @tool(effect="read")
    def route(team: Team, amount: Decimal, tree: Tree, address: Address, note: str = UNSET) -> frozendict:
        """Route."""
        return frozendict(team=team, twice=amount * 2, tree=tree, city=address["city"], has_note=note is not UNSET)

    arguments = {"amount": "1.5", "tree": [1, [2]], "address": {"city": "서울"}}
    script = [[call("route", team="billing", **arguments), call("route", team="sales", **arguments)], "Done"]
    good, bad = scripted(script, tools=[route])[0].run("Go").turns[0].calls
    assert good.text == '{"team":"billing","twice":"3.0","tree":[1,[2]],"city":"서울","has_note":false}'
    assert bad.outcome == "invalid"


def test_an_alias_works_as_the_output_type(scripted):
    assert scripted(['"billing"'], output=Team)[0].run("Which team?").output == "billing"


def test_a_hook_may_return_arguments_as_a_frozendict(scripted, desk):
    hooks = Hooks(before_tool=lambda ctx, call: frozendict(text="changed"))
    scripted([call("add_note", text="hi"), "Done"], tools=desk, hooks=hooks)[0].run("Go")
    assert desk.done == [("add_note", "changed")]
