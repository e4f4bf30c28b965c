"""A huge result is converted and shortened outside the event loop, and is read like any other."""

import threading

import pytest

from goppi import tool
from goppi.core.values import encode
from goppi.runtime import tool_functions
from goppi.testing import call
from goppi.tools import large_results

KEY = "sk-a-key-that-must-not-be-stored"


@pytest.mark.parametrize("value", [f"주문 {KEY}\n" * 60_000, {"page": {"rows": [{"key": KEY}] * 60_000}}], ids=type)
@pytest.mark.parametrize("effect", ["read", "write"])
def test_it_is_stored_whole_without_the_key(scripted, monkeypatch, value, effect):
    threads = []

    def noting(function):
        return lambda *args: threads.append(threading.current_thread().name) or function(*args)

    monkeypatch.setattr(tool_functions, "result_content", noting(tool_functions.result_content))
    monkeypatch.setattr(large_results, "excerpt", noting(large_results.excerpt))
    agent, model = scripted([call("export"), "OK"], tools=[tool(lambda: value, name="export", effect=effect)])
    model.secrets = (KEY,)
    (made,) = agent.run("Export").turns[0].calls
    text = value if isinstance(value, str) else encode(value).decode()
    assert agent.result(made) == text.replace(KEY, "[redacted]")
    assert len(made.text) < 5_000 and large_results.READER in made.text and KEY not in made.text
    assert threads == ["goppi-worker" if effect == "read" else "goppi-loop"] * 2
