"""Makes the kept stores with a waiting run of each kind: `PYTHONPATH=tests python tests/store/waiting_fixture.py`.

Run it with the release whose stores are to be kept. It refuses to replace a file, as `format_fixture.py` does.
"""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import date
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from format_fixture import FOLDER, dump
from pydantic import BaseModel, Field
from servers import Postgres

from goppi import Agent, Context, Tool, tool
from goppi.store.sqlite import schema
from goppi.testing import ScriptedModel, call

ORDERS = ["refund A-1", "status A-2", "refund A-3"]


class Reason(StrEnum):
    DAMAGED = "damaged"
    LATE = "late"


class Line(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]+-\d+$")
    quantity: int = Field(1, ge=1, le=99)


class Address(BaseModel):
    """Where a parcel goes."""

    lines: list[str] = Field(min_length=1)
    postcode: str | None = None
    country: Literal["KR", "US"] = "KR"


def make_tools(on_effect) -> list[Tool]:
    @tool(effect="read")
    def get_order(order_id: str, fields: list[str] | None = None) -> dict:
        """Look up an order."""
        return {"id": order_id, "customer": "김민아", "total": 42_000, "status": "delivered"}

    @tool(effect="irreversible")
    def refund(
        order_id: str,
        lines: list[Line],
        reason: Reason,
        ctx: Context,
        amount: Annotated[float, Field(gt=0, description="In won.")] | None = None,
        metadata: dict[str, str] | None = None,
    ) -> str:
        """Pay money back.

        Args:
            order_id: As on the receipt.
            lines: What is sent back.
        """
        on_effect("refund", order_id, ctx.owner)
        return f"refunded {order_id}: {lines[0].quantity} of {lines[0].sku}, {reason.value}"

    @tool(effect="irreversible")
    def ship(order_id: str, to: Address, by: date, ctx: Context, size: tuple[int, int] = (30, 20)) -> str:
        """Send a replacement."""
        on_effect("ship", order_id, ctx.owner)
        return f"shipped to {to.postcode} by {by:%B}"

    return [get_order, refund, ship]


def script(request):
    """Each prompt names an action and then an order."""
    said = [block for message in request.messages if message["role"] == "user" for block in message["content"]]
    action, order = [block["text"] for block in said if block["type"] == "text"][-1].split()
    if not request.results:
        return call("clerk", task=f"refund {order}") if action == "delegate" else call("get_order", order_id=order)
    result = request.results[0]["content"]
    if action == "status" or "delivered" not in result:
        return f"Done: {result}"
    if action == "ship":
        return call("ship", order_id=order, to={"lines": ["세종대로 1"], "postcode": "04524"}, by="2027-02-01")
    lines = [{"sku": "MUG-7", "quantity": 2}]
    return call("refund", order_id=order, lines=lines, reason="damaged", amount=9000, metadata={"ticket": "T-1"})


def make_agent(model, store, on_effect):
    tools = make_tools(on_effect)
    clerk = Agent(name="clerk", system="Handle refunds.", tools=tools, client=model)
    return Agent(name="shop", system="Help customers.", tools=[*tools, clerk.as_tool()], client=model, store=store)


def die_while_shipping(store):
    agent = make_agent(ScriptedModel(script), store, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    run = agent.run("ship B-1", run_id="settlement", owner="mina")
    agent.approve(run.id, run.pending[0].id, by="operator")
    agent.resume(run.id)


def fill(store):
    process = multiprocessing.get_context("spawn").Process(target=die_while_shipping, args=[store])
    process.start()
    process.join()
    with ScriptedModel(script) as model:
        agent = make_agent(model, store, lambda *_: None)
        agent.resume("settlement")
        agent.run("ship C-1", run_id="approval", owner="mina", context="It is Monday.")
        agent.run("delegate D-1", run_id="subagent", owner="jun")
        agent.map(ORDERS, run_id="map")
        agent.run("status E-1", run_id="first", owner="jun")
        agent.run("refund E-1", run_id="chain", after="first")
        agent.submit("status F-1", run_id="submitted")


def dump_postgres(url):
    """The dump has no comments and no commands of psql, so that any client can run it."""
    options = ["--schema=goppi", "--inserts", "--rows-per-insert=1000", "--no-owner", "--no-privileges"]
    lines = subprocess.check_output(["pg_dump", *options, url], encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith(("--", "\\", "SET transaction_timeout"))]


def main():
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        fill(path := Path(folder) / "runs.db")
        fill(url := postgres.new_database())
        with closing(sqlite3.connect(path)) as db:
            dumps = {"sqlite": list(dump(db)), "postgres": dump_postgres(url)}
    for kind, lines in dumps.items():
        with (FOLDER / f"{len(schema.MIGRATIONS)}-waiting-{kind}.sql").open("x", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


if __name__ == "__main__":
    main()
