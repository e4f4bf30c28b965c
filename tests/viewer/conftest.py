import pytest
from fastapi.testclient import TestClient
from sample_runs import SYSTEM, TOKEN, TOOLS, store
from servers import Postgres

from goppi.viewer import create_viewer, with_token


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def _each_store(request, monkeypatch):
    """As the default store."""
    if request.param == "postgres":
        monkeypatch.setenv("GOPPI_STORE", request.getfixturevalue("postgres").empty_store())


@pytest.fixture
def shop(scripted):
    """`agent = shop(script)`, in the default store."""
    return lambda script, **options: scripted(script, **{"name": "shop", "system": SYSTEM, "tools": TOOLS} | options)[0]


@pytest.fixture
def viewer(_own_folder):
    """`viewer(visitor)` is a client that has the token."""

    def make(visitor=None, **options):
        app = create_viewer(store(), who=with_token(TOKEN, visitor), **options)
        return TestClient(app, "http://127.0.0.1:8000", headers={"authorization": f"Bearer {TOKEN}"})

    return make


@pytest.fixture
def client(viewer):
    return viewer()
