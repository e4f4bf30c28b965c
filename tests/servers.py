"""Real servers on loopback, for tests and benchmarks."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_numbers = itertools.count()


def require(*programs):
    """Skip the test if a program is missing. In CI that is a failure."""
    if missing := [program for program in programs if not shutil.which(program)]:
        import pytest

        message = f"{', '.join(missing).upper()} IS MISSING from PATH; scripts/programs.sh installs it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


def free_port():
    """Below the ports that the system hands out, so that it is still free when a server restarts on it."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(12_000))) as listener:
            return listener.getsockname()[1]


class Postgres:
    """`with Postgres() as server:`, and then `server.new_database()` for each store. It keeps its port and data.

    `fsync=True` makes commits cost what they do in production.
    """

    PASSWORD = "s3cret-pw"

    def __init__(self, *, fsync=False):
        require("initdb", "pg_ctl")
        self.port, self._fsync = free_port(), fsync
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # It refuses to run as root.

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="goppi-postgres-"))  # That user cannot enter pytest's folders.
        try:
            self._create()
            self.start()
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        return self

    def __exit__(self, *_):
        if (self._folder / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://goppi:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty one."""
        self.execute(f"CREATE DATABASE {(name := f'store{next(_numbers)}')} {options}")
        return self.url(name)

    def empty_store(self):
        """As `new_database`, and much quicker, but it takes the place of the last one."""
        self.execute("DROP SCHEMA IF EXISTS goppi CASCADE")
        return (
            f"{self.url()}?application_name=store{next(_numbers)}"  # Another URL, or it would pass for an open store.
        )

    def execute(self, sql, url=None):
        """The rows, if it gives any."""
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True) as db:
            cursor = db.execute(sql)
            return cursor.fetchall() if cursor.description is not None else None

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--pgdata=data", "--log=log")

    def stop(self, mode="fast"):
        """`immediate` is a crash, from which the next start recovers."""
        self._run("pg_ctl", "stop", "--wait", "--pgdata=data", f"--mode={mode}")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def _create(self):
        (self._folder / "password").write_text(self.PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        options = "--username=goppi --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --locale=C --no-sync"
        self._run("initdb", "data", *options.split())
        with (self._folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n")
            settings.write(f"fsync = {self._fsync}\nmax_connections = 300\n")

    def _run(self, program, *arguments):
        command = [os.path.realpath(shutil.which(program)), *arguments]
        done = subprocess.run(command, cwd=self._folder, user=self._user, capture_output=True, text=True, check=False)
        if done.returncode:
            log = self._folder / "log"
            raise RuntimeError(f"{program} failed: {done.stderr}{log.read_text()[-2000:] if log.exists() else ''}")
