"""The demo against a server and a model that are not ours: llama.cpp with SmolLM2. Run it with `make test-llama`.

The model is too weak to be held to solving the ticket. What is tested is that the two sides understand each other.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

import pytest

FOLDER = os.environ.get("GOPPI_LLAMA")  # As `llama/prepare.sh` leaves it.
pytestmark = [pytest.mark.skipif(not FOLDER, reason="run `make test-llama`"), pytest.mark.timeout(1800)]


@pytest.fixture
def llama_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "--model": f"{FOLDER}/model.gguf",
        "--host": "127.0.0.1",
        "--port": port,
        "--ctx-size": 8192,
        "--parallel": 1,
        "--temp": 0,
        "--chat-template-file": Path(__file__).parent / "llama" / "template.jinja",
        "--override-kv": "tokenizer.ggml.pre=str:smollm",  # The converter leaves it out.
    }
    command = ["nice", f"{FOLDER}/env/bin/llama-server", "--jinja", "--offline"]
    command += [str(word) for option in options.items() for word in option]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "llama.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_healthy(url):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def is_healthy(url):
    try:
        with urlopen(f"{url}/health"):
            return True
    except HTTPError as loading:
        loading.close()
    except URLError:
        pass
    return False


def goppi(*words):
    done = subprocess.run([sys.executable, "-m", "goppi", *words], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    assert done.returncode in (0, 4), done.stdout.decode()
    return json.loads(done.stdout)


def test_the_demo_runs_against_llama_cpp(llama_url):
    run = goppi("demo", "--base-url", llama_url, "--json")

    # The model may answer or go round in circles; which, varies with the processor.
    assert (run["status"], run["reason"]) in [("done", None), ("stopped", "loop"), ("stopped", "turns")]
    assert run["broken_attempts"] == []
    assert any(call["outcome"] == "ok" for turn in run["turns"] for call in turn["calls"])
    assert all(turn["usage"]["output"] > 0 for turn in run["turns"])
    assert goppi("show", run["id"], "--json")["turns"] == run["turns"]
