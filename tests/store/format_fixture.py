"""Makes the journal that is kept of each released format: `python tests/store/format_fixture.py`.

It refuses to replace one, since the point of the file is that later code did not write it.
"""

import asyncio
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from goppi import Agent, Limits, Retries, tool
from goppi.store import schema
from goppi.testing import Fault, ScriptedModel, call

FOLDER = Path(__file__).parent / "formats"


def make_agent(model, store, done):
    @tool(effect="read")
    def get_ticket(ticket_id: str) -> str:
        """Look up a ticket."""
        return f"{ticket_id}: 결제 오류"

    @tool
    def add_note(text: str) -> str:
        """Add a note."""
        done.append(text)
        return "noted"

    @tool(effect="irreversible")
    def refund(amount: int) -> str:
        """Pay money back."""
        done.append(amount)
        return f"refunded {amount}"

    tools, retries = [get_ticket, add_note, refund], Retries(first_delay=0.001)
    return Agent(name="support", system="Help.", tools=tools, client=model, store=store, retries=retries)


async def fill(store):
    script = [
        Fault.status(400, "The compiled grammar is too large"),
        ["Looking.", call("get_ticket", ticket_id="T-1"), call("add_note", text="메모")],
        Fault.cut(),
        call("refund", amount=1),
        [call("refund", amount=2), call("refund", amount=3)],
        "Hello.",
        call("refund", amount=4),
    ]
    with ScriptedModel(script) as model:
        agent = make_agent(model, store, [])
        run = await agent.arun("환불해 주세요", run_id="waiting", context="It is Monday.", owner="customer-1")
        await agent.aapprove(run.id, run.pending[0].id, "small", by="operator")
        run = await agent.aresume(run.id, limits=Limits(usd=3))
        await agent.adeny(run.id, run.pending[0].id, "too much", by="operator")  # Stays in the inbox.
        await agent.arun("Hi", run_id="done")
        await agent.arun("Refund me", run_id="cancelled", after="done")
        await agent.acancel("cancelled", by="operator")


def main():
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(fill(store := Path(folder) / "runs.db"))
        with closing(sqlite3.connect(store)) as db:
            pragmas = {name: db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")}
            lines = [*(f"PRAGMA {name} = {value};" for name, value in pragmas.items()), *db.iterdump()]
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{len(schema.MIGRATIONS)}.sql").open("x", encoding="utf-8") as file:
        file.writelines(f"{_readable(line)}\n" for line in lines)


def _readable(line):
    def as_text(match):
        text = bytes.fromhex(match[1]).decode().replace("'", "''")
        return f"CAST('{text}' AS BLOB)"

    return re.sub(r"\bX'([0-9A-F]+)'", as_text, line)


if __name__ == "__main__":
    main()
