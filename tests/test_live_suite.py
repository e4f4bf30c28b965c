"""`make test-live` needs a key. Against the stand-in it shows that the suite works, and that the stand-in agrees."""

import os
import subprocess
import sys
from pathlib import Path

from goppi.testing import ScriptedModel, call


def test_the_live_suite_passes_against_the_stand_in():
    pages = iter(range(1, 6))

    def script(request):
        names = [tool["name"] for tool in request.body.get("tools", ())]
        if "weather" in names:
            return [call("search_tools", query="날씨"), call("weather"), "맑음"][request.turn - 1]
        return call("page", number=number) if "page" in names and (number := next(pages, 0)) else "OK"

    with ScriptedModel(script).serve() as url:
        env = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parents[1] / "live"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
