import pytest
from servers import Postgres

from goppi.store.locations import open_store


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["runs.db", ":memory:", "postgres"])
def store(request):
    location = request.getfixturevalue("postgres").empty_store() if request.param == "postgres" else request.param
    return open_store(location)
