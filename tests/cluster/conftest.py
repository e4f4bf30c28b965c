import os
from contextlib import contextmanager

import pytest
from fleet import Fleet, Temporal
from fleet_agents import follow_plan
from servers import Postgres

from goppi.testing import ScriptedModel


@pytest.fixture(autouse=True)
def _no_other_temporal(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "XDG_CONFIG_HOME"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture(scope="module")
def deploy(postgres, temporal, tmp_path_factory):
    """`with deploy() as fleet`: an empty store and a model, and no process yet. Fails on an invalid request."""

    @contextmanager
    def deploy():
        with (
            ScriptedModel(follow_plan, keeps_requests=False) as model,
            model.serve() as url,
            Fleet(tmp_path_factory.mktemp("fleet"), postgres.new_database(), temporal, MODEL_URL=url) as fleet,
        ):
            yield fleet

    return deploy
