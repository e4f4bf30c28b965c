import os
import runpy
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

OFFLINE = Path(__file__).parent / "offline"

# Before anything is imported: no credentials, no proxies, no discovery, and no way out of this machine.
for name in list(os.environ):
    if name.upper().startswith(("ANTHROPIC_", "AWS_", "GOOGLE_", "CLOUD_ML_", "AZURE_")) or name.upper().endswith(
        "_PROXY"
    ):
        del os.environ[name]
os.environ.pop("GOPPI_STORE", None)
os.environ.update(AWS_EC2_METADATA_DISABLED="true", OTEL_SDK_DISABLED="true", PYTHONPATH=str(OFFLINE))
runpy.run_path(str(OFFLINE / "sitecustomize.py"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

from helpdesk import Helpdesk  # noqa: E402

from goppi import Agent, Retries  # noqa: E402
from goppi.testing import ScriptedModel  # noqa: E402


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test has its own working folder, and so its own default store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def scripted():
    """`agent, model = scripted(script, **agent_options)`. The test fails on a refused request or unused script."""
    with ExitStack() as stack:

        def make(script, *, http=False, **options):
            model = stack.enter_context(script if isinstance(script, ScriptedModel) else ScriptedModel(script))
            where = {"base_url": stack.enter_context(model.serve()), "api_key": "dummy"} if http else {"client": model}
            return Agent(**{"retries": Retries(seconds=2, first_delay=0.001), **where, **options}), model

        yield make


@pytest.fixture
def desk():
    return Helpdesk()
