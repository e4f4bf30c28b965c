from contextlib import ExitStack

import pytest
import served_desk
from service_client import TOKENS, Process, in_thread

from goppi.service import create_app, feed, scheduler
from goppi.testing import ScriptedModel


@pytest.fixture(autouse=True)
def _no_tokens_and_short_waits(monkeypatch):
    for name in ("GOPPI_TOKEN", "GOPPI_TOKENS", "GOPPI_WEBHOOK_SECRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(scheduler, "SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(feed, "POLL_SECONDS", 0.05)


@pytest.fixture
def model():
    with ScriptedModel(served_desk.script) as model:
        yield model


@pytest.fixture
def agents(model):
    return served_desk.agents(client=model, deps=lambda owner: f"<{owner}>")


@pytest.fixture
def serve(agents):
    """`serve(**options)` gives a client of a service in a thread. All of a test's services share a store."""
    with ExitStack() as stack:

        def start(agents=agents, **options):
            return stack.enter_context(in_thread(create_app(agents, tokens=TOKENS, drain_seconds=0, **options)))

        yield start


@pytest.fixture
def ann(serve):
    return serve()


@pytest.fixture
def process(model):
    with ExitStack() as stack:
        url = stack.enter_context(model.serve())

        def start(*arguments, **options):
            started = Process("--base-url", url, *arguments, **options)
            stack.callback(started.kill)
            return started.ready()

        yield start
