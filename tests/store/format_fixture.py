"""Makes the journal that is kept of each released format: `python tests/store/format_fixture.py`.

It refuses to replace a file, because the tests need a store that later code did not write.
"""

import asyncio
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from goppi import Agent, Hooks, Limits, OutcomeUnknown, Retries, RunError, tool, workflow
from goppi.store.locations import open_store
from goppi.store.sqlite import schema
from goppi.testing import Clock, Fault, ScriptedModel, call
from goppi.testing.usage import PromptCache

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
        await agent.adeny(run.id, run.pending[0].id, "too much", by="operator")  # This stays in the inbox.
        await agent.arun("Hi", run_id="done")
        await agent.arun("Refund me", run_id="cancelled", after="done")
        await agent.acancel("cancelled", by="operator")


def fill_long_run(store):
    """The run has a cache miss, renewals, a large result and a compaction."""

    @tool(timeout=None)
    def page(number: int) -> str:
        """Read a page."""
        if number == 0:
            model.cache = PromptCache()
        if number == 1:
            clock.sleep(6 * 60)
        return f"page {number}: " + "lorem " * (9000 if number == 4 else 700)

    with Clock() as clock, ScriptedModel([*(call("page", number=number) for number in range(5)), "Read."]) as model:
        agent = Agent(name="reader", tools=[page], client=model, store=store, compact_at=5000)
        agent.run("Read. " * 900, run_id="long")


def fill_rarer_entries(store):
    """The run has a repair, a call with an unknown outcome, a change of model, and a prompt that is first denied."""

    @tool(effect="irreversible", approval=False, reconcile=lambda: None)
    def send():
        """Send the mail."""
        raise OutcomeUnknown("The connection dropped.")

    def refuses(request):
        has_text = request.results and request.results[0]["content"] == "Sent."
        return Fault.status(400, "messages.2.content.0: Not allowed") if has_text else None

    with ScriptedModel([call("send"), "Done."], refuses=refuses) as model:
        agent = Agent(name="mailer", tools=[send], client=model, store=store)
        with suppress(RunError):
            agent.replace(hooks=Hooks(before_run=lambda *_: False)).run("Send it", run_id="repaired")
        run = agent.replace(hooks=Hooks(before_run=lambda *_: True)).run("Send it", run_id="repaired")
        agent.settle(run.id, run.pending[0].id, "Sent.", by="operator")
        agent.resume(run.id, model="claude-haiku-5-5")


def run_workflow(store, model, step):
    """The workflow has a step, and a map whose runs have subagents."""
    helper = Agent(name="helper", client=model)
    lead = Agent(name="lead", tools=[helper.as_tool()], client=model)
    with workflow("flow", store=store) as flow:
        return [run.text for run in lead.map(flow.step("topics", step), run_id="topics")]


def lead_and_helper(request):
    return "Found." if request.prompt == "Look" else "Led." if request.turn > 1 else call("helper", task="Look")


def dump(db):
    """Python's own `iterdump` cannot restore a full-text index. Rows go in before triggers exist."""
    for name in ("application_id", "user_version"):
        yield f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};"
    query = """SELECT name, type, sql FROM sqlite_master
        WHERE sql NOT NULL AND name NOT IN (SELECT name FROM pragma_table_list WHERE type = 'shadow')"""
    for name, kind, sql in db.execute(f"{query} ORDER BY type != 'table'").fetchall():
        yield f"{sql};"
        if kind == "table":
            is_index = sql.startswith("CREATE VIRTUAL")
            columns = ["rowid"] * is_index + [row[1] for row in db.execute(f"PRAGMA table_info({name})")]
            for row in db.execute(f"SELECT {', '.join(columns)} FROM {name}"):
                target = f"{name} (rowid, terms)" if is_index else name
                yield f"INSERT INTO {target} VALUES ({', '.join(map(_literal, row))});"


def _literal(value):
    if isinstance(value, bytes):
        return f"CAST({_literal(value.decode())} AS BLOB)"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def main():
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(fill(store := Path(folder) / "runs.db"))
        with ScriptedModel(lead_and_helper) as model:
            run_workflow(store, model, lambda: ["tea", "coffee"])
        fill_long_run(store)
        fill_rarer_entries(store)
        open_store(store).index()
        with closing(sqlite3.connect(store)) as db:
            lines = list(dump(db))
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{len(schema.MIGRATIONS)}.sql").open("x", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


if __name__ == "__main__":
    main()
