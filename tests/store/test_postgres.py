"""What is special to PostgreSQL: its URL, its schema, holders in other processes, and lost connections."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from handwritten import DECISION, WrittenRun, charge, fenced_token, listed
from helpdesk import until
from servers import Postgres, free_port

from goppi import Conflict, NotFound, SetupError, StoreError, tool
from goppi.agent import config_of
from goppi.core.entries import Base, Ended, Resumed, Started
from goppi.store import prune
from goppi.store.locations import open_store, without_password
from goppi.store.postgres import connection, schema
from goppi.store.postgres.store import PostgresStore
from goppi.testing import call


@pytest.fixture
def url(postgres):
    return postgres.empty_store()


@pytest.fixture
def store(url):
    return open_store(url)


def stranger(url):
    """A store with connections and a name of its own, as in another process."""
    return PostgresStore(url, without_password(url))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://me:SECRET@db:5433/app?sslmode=require", "postgresql://me@db:5433/app?sslmode=require"),
        ("postgres://me:a:b?SECRET#%40@[::1],b/app", "postgres://me@[::1],b/app"),
        ("postgresql:///app?pass%77ord=SECRET&host=/run&sslpassword=SECRET", "postgresql:///app?host=/run"),
        ("postgresql://:SECRET@db?password=SECRET", "postgresql://db"),
        ("a@b/runs.db", "a@b/runs.db"),
    ],
)
def test_a_location_is_shown_without_its_password(given, shown):
    assert without_password(given) == shown


@pytest.mark.parametrize(
    ("given", "kind", "why"),
    [
        ("postgresql://goppi:SECRET@{server}/postgres", StoreError, "password authentication failed"),
        ("postgresql://goppi@{server}/postgres?password=SECRET", StoreError, "password authentication failed"),
        ("postgresql://goppi:SECRET@{nobody}/postgres", StoreError, "refused"),
        ("postgresql://goppi:a@SECRET@{server}/postgres", SetupError, "%40"),
        ("postgresql://goppi:1/SECRET@{server}/postgres", SetupError, "%2F"),
        ("postgresql://goppi:SECRET%zz@{server}/postgres", SetupError, "not valid"),
        ("postgresql://goppi:SECRET\0@{server}/postgres", SetupError, "not valid"),
        ("postgresql://goppi:SECRET\udc80@{server}/postgres", SetupError, "not valid"),
        ("postgresql://{server}/postgres?password=a&SECRET", SetupError, "not valid"),
        ("postgresql+psycopg://goppi:SECRET@{server}/postgres", SetupError, "begins with postgresql://"),
        ("host=127.0.0.1 password=SECRET", SetupError, "begins with postgresql://"),
    ],
)
def test_a_bad_url_is_one_line_without_the_password(postgres, given, kind, why):
    given = given.format(server=f"127.0.0.1:{postgres.port}", nobody=f"127.0.0.1:{free_port()}")
    with pytest.raises(kind, match=why) as caught:
        open_store(given)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert "\n" not in str(caught.value) and not os.listdir()


def test_an_open_store_is_found_by_its_location(store, url):
    assert Postgres.PASSWORD not in store.location and store.url == url
    assert open_store(store.location) is open_store(url) is store
    assert stranger(url).identity == store.identity != open_store(":memory:").identity


def test_only_looking_creates_nothing(postgres, url):
    with pytest.raises(NotFound, match="no store"):
        open_store(url, create=False)
    assert postgres.execute("SELECT FROM pg_namespace WHERE nspname = 'goppi'", url) == []


def test_a_newer_or_foreign_schema_and_a_legacy_encoding_are_refused(postgres, url):
    stranger(url)
    postgres.execute("UPDATE goppi.store SET version = 99", url)
    postgres.execute("CREATE SCHEMA goppi; CREATE TABLE goppi.runs ()", foreign := postgres.new_database())
    korean = postgres.new_database("ENCODING EUC_KR TEMPLATE template0")
    for refused, why in [(url, "newer goppi .format 99"), (foreign, "other program"), (korean, "EUC_KR")]:
        with pytest.raises(StoreError, match=why):
            open_store(refused)


def test_a_plain_role_needs_only_the_schema_and_leaves_other_tables_alone(postgres, url):
    setup = "CREATE ROLE plain LOGIN PASSWORD 'p'; CREATE SCHEMA goppi AUTHORIZATION plain"
    setup += "; CREATE TABLE public.runs ()"
    postgres.execute(setup, url)
    WrittenRun(store := open_store(url.replace(f"goppi:{Postgres.PASSWORD}", "plain:p"))).end()
    assert listed(store) == ["run"] and postgres.execute("SELECT * FROM public.runs", url) == []


def test_migrations_run_once_and_in_order_however_many_start_at_once(postgres, url, monkeypatch):
    def start_many():
        ready = threading.Barrier(6)
        with ThreadPoolExecutor(ready.parties) as pool:
            return list(pool.map(lambda _: (ready.wait(), stranger(url))[1], range(ready.parties)))

    WrittenRun(start_many()[0]).end()
    later = ["ALTER TABLE runs ADD n integer DEFAULT 1", "UPDATE runs SET n = n + 1"]
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, *later, "DROP TABLE missing"])
    with pytest.raises(StoreError, match="missing"):
        stranger(url)
    schema.MIGRATIONS.pop()
    assert len({store.identity for store in start_many()}) == 1
    assert postgres.execute("SELECT n, version FROM goppi.runs, goppi.store", url) == [(2, len(schema.MIGRATIONS))]


HOLDER = """
import os, sys
from handwritten import WrittenRun
from goppi import Conflict
from goppi.store.base import fence
from goppi.store.locations import open_store
fence.set((1, 1))
run = WrittenRun(store := open_store(sys.argv[1]))
if not os.fork():
    WrittenRun(store, "child's")
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
try:
    while True:
        run.add()
except Conflict as error:
    print(error, flush=True)
"""


@contextmanager
def holder(url):
    """A process that appends to a run as fast as it can, and has a forked child that outlives it."""
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, url], env=os.environ | {"PYTHONPATH": path}, **pipes
    ) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_killed_process_releases_its_runs_and_not_those_of_its_forked_child(store, url):
    with holder(url) as process:
        with pytest.raises(Conflict, match=f"process {process.pid}"):
            store.claim("run", store.new_token())
        process.kill()
        until(lambda: not store.load("run").is_claimed)
        assert listed(store, status="running") == ["child's"] and store.due_runs() == [("run", "agent")]
        store.claim("run", store.new_token())


def test_a_frozen_holder_is_taken_over_and_finds_out_when_it_thaws(store, url):
    with holder(url) as process:
        until(lambda: store.entries("run", 5))
        process.send_signal(signal.SIGSTOP)
        store.claim("run", fenced_token(store, 1, 2))
        length = len(store.entries("run"))
        process.send_signal(signal.SIGCONT)
        assert "no longer the holder" in process.stdout.readline()
        assert len(store.entries("run")) == length


@contextmanager
def losing_a_confirmation(monkeypatch, word, meanwhile=lambda: None):
    """The first statement with `word` takes effect, and then its connection breaks."""
    execute, lost = connection.Session.execute, []

    def execute_and_lose(db, sql, values=()):
        cursor = execute(db, sql, values)
        if word in sql and not lost:
            lost.append(sql)
            meanwhile()
            execute(db, "SELECT pg_terminate_backend(pg_backend_pid())")
        return cursor

    with monkeypatch.context() as patch:
        patch.setattr(connection.Session, "execute", execute_and_lose)
        yield
    assert lost


def test_a_write_whose_confirmation_was_lost_takes_effect_once(store, monkeypatch):
    with losing_a_confirmation(monkeypatch, "append("):
        run = WrittenRun(store)
    with losing_a_confirmation(monkeypatch, "INTO inbox"):
        store.post("run", "key", DECISION)
    charges = [charge(cost=0.5)]
    ending = run.next(Ended(at=3, status="waiting"), seq=2, releases=True, charges=charges, announces=True)
    batch = [run.next(DECISION, taken=["key"]), ending]
    with losing_a_confirmation(monkeypatch, "append("):
        *accepted, refused = store.append([*batch, run.next(Resumed(at=9), seq=1)])
    assert accepted == [False, False] and isinstance(refused, Conflict)
    with losing_a_confirmation(monkeypatch, "SET holder"):
        store.claim("run", store.new_token())
    stored = store.load("run")
    assert stored.entries[1:] == [DECISION, Ended(at=3, status="waiting")] and stored.is_claimed and not stored.inbox
    assert [spend.cost for spend in store.spending()] == [0.5]
    assert store.outbox.take(["agent"], 9, 3, 9) == [("run", 2, 1)]


def test_a_holder_that_was_displaced_while_it_reconnected_does_not_go_on(store, url, monkeypatch):
    run, rival = WrittenRun(store).end("waiting"), stranger(url)
    store.claim("run", token := fenced_token(store, 1))
    takeover = losing_a_confirmation(monkeypatch, "append(", lambda: rival.claim("run", fenced_token(rival, 2)))
    with takeover, pytest.raises(Conflict):
        run.add(token=token)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_run_and_its_event_loop_go_on_through_a_restart(postgres, url, scripted, mode):
    done = []

    @tool
    def stop_the_database() -> str:
        """Stop it."""
        postgres.stop(mode)
        done.append("stopped")
        return "stopped"

    async def main():
        run = asyncio.create_task(agent.arun("Hi", run_id="run"))
        try:
            while not (run.done() or (done and config_of(agent).writer()._draining)):
                await asyncio.sleep(0.005)
            assert not run.done()
        finally:
            await asyncio.to_thread(postgres.start)
        return await run

    agent, _ = scripted([call("stop_the_database"), "Done"], tools=[stop_the_database], store=url)
    assert asyncio.run(main()).text == agent.get("run").text == "Done" and done == ["stopped"]


def test_a_holder_is_given_time_to_reconnect_after_a_restart(postgres, store, url, monkeypatch):
    monkeypatch.setattr(connection, "_RECONNECT_SECONDS", 60)
    run, other = WrittenRun(store), stranger(url)
    postgres.restart()
    with ThreadPoolExecutor() as pool:
        due = pool.submit(other.due_runs)
        until(lambda: due.done() or other.server._checking_holder.locked())
        run.add()
        assert due.result() == []


def test_names_too_long_for_an_index_harm_no_other_run(store):
    run, long = WrittenRun(store), os.urandom(4000).hex()
    started = Started(
        at=1, run_id="long", agent="agent", model="model", setup="setup", limits={}, prompt=[], owner=long
    )
    refused = run.next(started, run_id="long", seq=0, creates=(started, ""))
    charges = [charge(long + end, model=long, cost=1) for end in "ab"]
    error, accepted = store.append([refused, run.next(releases=True, charges=charges)])
    assert isinstance(error, SetupError) and accepted is False and len(store.spending()) == 2


def test_a_server_that_stays_away_is_an_error_and_a_release_follows_its_return(postgres, store, url, monkeypatch):
    run = WrittenRun(store)
    postgres.stop()
    try:
        monkeypatch.setattr(connection, "SERVER_TIMEOUT", 0.05)
        with pytest.raises(StoreError, match="Cannot write the store postgresql://goppi@"):
            run.add()
        store.release("run", run.token)
    finally:
        postgres.start()
    until(lambda: postgres.execute("SELECT holder FROM goppi.runs", url) == [(None,)])


@pytest.mark.parametrize("rival", ["claim", "heir", "blob"])
def test_a_prune_spares_what_comes_into_use_while_it_chooses(store, url, monkeypatch, rival):
    WrittenRun(store, blobs={"digest": b"shared"}).end()
    other, choose = stranger(url), prune.choose
    pending = {
        "claim": [lambda: other.claim("run", other.new_token())],
        "heir": [lambda: WrittenRun(other, "new", base=Base(run_id="run", length=2))],
        "blob": [lambda: WrittenRun(other, "new", blobs={"digest": b"shared"})],
    }[rival]
    monkeypatch.setattr(prune, "choose", lambda *args: (choose(*args), pending and pending.pop()())[0])
    assert store.prune(before=100) == (["run"] if rival == "blob" else [])
    assert store.blob("digest") == b"shared"


def test_many_processes_end_runs_at_once_and_the_sums_are_exact(store, url):
    def work(worker):
        own, items = stranger(url), sorted("abcd", reverse=worker % 2)
        runs = [WrittenRun(own, f"{worker}.{number}", blobs={"setup": b"x"}) for number in range(20)]
        ends = [run.next(releases=True, charges=[charge(items[n % 4], cost=0.1)]) for n, run in enumerate(runs)]
        return [result for start in range(0, 20, 4) for result in own.append(ends[start : start + 4])]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[False] * 20] * 4
    assert [(spend.item, spend.cost) for spend in store.spending()] == [(item, 2) for item in "abcd"]


@pytest.mark.long
def test_thirty_times_the_runs_are_not_more_pages_to_read(store, monkeypatch):
    def grow_to(size):
        store.database.change(
            f"""INSERT INTO runs (number, id, agent, model, status, turns, cost, started_at, updated_at, prompt, kind,
                is_root, spent)
            SELECT n, n, 'agent', '', CASE WHEN n % 2 = 0 THEN 'done' ELSE 'waiting' END, 1, n % 997, n, n,
                repeat('x', 200), 'agent', 1, n % 997
            FROM generate_series(1, {size}) n ON CONFLICT DO NOTHING"""
        )
        store.database.change("ANALYZE")

    def explain(sql, *values):
        plan = query(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {sql}", *values)[0][0][0]["Plan"]
        pages[-1].append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])
        return []

    query, pages = store.database.query, []
    WrittenRun(store, "ended").end(announces=True)
    WrittenRun(store, "top").end("waiting")
    WrittenRun(store, "low", parent="top").end("waiting")
    store.post("low", "key", DECISION)
    monkeypatch.setattr(store.database, "query", explain)
    for size in (1_000, 30_000):
        grow_to(size)
        pages.append([])
        store.costliest(10), store.due_runs(), store.cancelled_runs(), store.outbox.take(["agent"], 9, 9, 9)
        store.is_due("top")
    assert all(large <= 2 * small + 2 for small, large in zip(*pages, strict=True)), pages


@pytest.mark.long
def test_a_client_that_freezes_within_a_transaction_does_not_block_a_takeover(store, url):
    WrittenRun(store).end("waiting")
    frozen = stranger(url).server._take()
    frozen.execute("BEGIN; SELECT FROM runs FOR UPDATE")
    store.claim("run", store.new_token())
    with pytest.raises(psycopg.Error):
        frozen.execute("COMMIT")
