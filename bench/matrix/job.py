"""What a subject is given for one cell: the user's tools and hooks, which note what it really did.

A subject is a module with a context manager, `open_talk(job)`. It gives a function, blocking or async as the
interface is, that takes a conversation's prompts and returns the last reply's text.
"""

import datetime
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from time import process_time
from typing import Any

from pydantic import BaseModel, Field

from bench.matrix import cells, inputs
from bench.matrix.cells import Work

SYSTEM = inputs.prose(1200, "system")
_KINDS = ("str", "int", "float", "bool", "list[str]", "str | None", "Literal['new', 'paid', 'sent']", "dict[str, int]")
_SOURCE = '''
from typing import Literal
{prefix}def {name}({parameters}) -> str:
    """{about}

    Args:
{described}
    """
    return ""
'''


class Address(BaseModel):
    city: str
    floor: int = Field(ge=0)


class Line(BaseModel):
    sku: str = Field(min_length=1)
    quantity: int
    due: datetime.date
    address: Address


@dataclass
class Job:
    feature: str
    times: int
    interface: str
    base_url: str
    work: Work = field(init=False)
    clock: Callable[[], float] = process_time  # A subject that works in another process replaces it.
    characters: int = 0
    hook_calls: int = 0

    def __post_init__(self) -> None:
        self.work = cells.sized(self.feature, self.times)
        self.blocks, self.listens = self.interface in cells.BLOCKING, self.interface in cells.LISTENING

    def on_text(self, delta: str) -> None:
        self.characters += len(delta)

    def hook(self, answer: Callable[..., Any] = lambda *_, **__: None) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            self.hook_calls += 1
            return answer(*args, **kwargs)

        async def async_hook(*args: Any, **kwargs: Any) -> Any:
            return hook(*args, **kwargs)

        return hook if self.work.blocking else async_hook

    def tools(self, convert: Callable[[Any], Any], work: Work | None = None) -> list[Callable[..., Any]]:
        """The first is the one that is called. `convert` gives an image or rows the form that the library takes."""
        work = work or self.work

        def by_query(number: int, query: str, limit: int = 10) -> Any:
            value = inputs.result(work, number)
            return value if isinstance(value, str) else convert(value)

        def by_lines(number: int, lines: list[Line]) -> Any:
            assert len(lines) == work.items and lines[-1].due.year and lines[-1].address.city
            return inputs.result(work, number)

        async def async_by_query(number: int, query: str, limit: int = 10) -> Any:
            return by_query(number, query)

        async def async_by_lines(number: int, lines: list[Line]) -> Any:
            return by_lines(number, lines)

        choices = (by_query, by_lines) if work.blocking else (async_by_query, async_by_lines)
        return [named(choices[bool(work.items)]), *(_other_tool(n, work.blocking) for n in range(1, work.tools))]


def named(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = inputs.TOOL
    function.__doc__ = "Look up an order. Call it before you answer any question about one."
    return function


@cache
def _other_tool(number: int, blocking: bool) -> Callable[..., Any]:
    """Each has parameters of its own."""
    chance, name, scope = random.Random(number), f"other_tool_{number}", {}
    kinds = {f"field_{number}_{n}": chance.choice(_KINDS) for n in range(chance.randint(1, 5))}
    source = _SOURCE.format(
        prefix="" if blocking else "async ",
        name=name,
        parameters=", ".join(f"{parameter}: {kind}" for parameter, kind in kinds.items()),
        about=" ".join(inputs.prose(150, name).split()),
        described="\n".join(f"        {each}: {' '.join(inputs.prose(50, each).split())}" for each in kinds),
    )
    exec(source, scope)
    return scope[name]
