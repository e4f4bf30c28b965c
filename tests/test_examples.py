import json
import os
import subprocess
import sys
from pathlib import Path

from helpdesk import results

from goppi.testing import ScriptedModel, call

EXAMPLES = Path(__file__).parents[1] / "examples"


def play(name, script, *arguments, stdin=""):
    with ScriptedModel(script) as model, model.serve() as url:
        env = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "PYTHONUTF8": "1"}
        command = [sys.executable, EXAMPLES / name, *arguments]
        done = subprocess.run(command, input=stdin, env=env, capture_output=True, encoding="utf-8")
    assert "Traceback" not in done.stderr, done.stderr
    return done, model


def test_research():
    Path("notes").mkdir()
    for name in "ab":
        Path(f"notes/{name}.md").write_text(f"Fact {name}", encoding="utf-8")

    def script(request):
        if "haiku" in request.body["model"]:
            return call("read_file", path=request.prompt) if request.turn == 1 else results(request)[0]
        plan = [call("list_files"), [call("read", task="a.md"), call("read", task="b.md")]]
        return plan[request.turn - 1] if request.turn < 3 else " ".join(results(request))

    done, _ = play("research.py", script, "notes", "What are the facts?")
    assert "Fact a" in done.stdout and "Fact b" in done.stdout and "2 readers" in done.stderr


def test_review():
    subprocess.run(["git", "init", "-q"], check=True)
    Path("mean.py").write_text("mean = total / count\n", encoding="utf-8")
    subprocess.run(["git", "add", "mean.py"], check=True)
    Path("mean.py").write_text("mean = total * count\n", encoding="utf-8")
    diff = subprocess.check_output(["git", "diff"], text=True)
    finding = {"file": "mean.py", "line": 1, "severity": "bug", "comment": "It multiplies."}
    done, model = play("review.py", [call("read_file", path="mean.py"), json.dumps([finding])], stdin=diff)
    assert "+mean = total * count" in model.requests[0].prompt and "total * count" in results(model.requests[1])[0]
    assert done.returncode == 1 and "bug: 'It multiplies.'" in done.stdout


def test_translate_pays_once():
    Path("a.md").write_text("A long text", encoding="utf-8")
    for script in (["Short", "짧다"], []):
        assert play("translate.py", script, "a.md", "out.md")[0].returncode == 0
        assert Path("out.md").read_text(encoding="utf-8") == "짧다"


def test_from_a_loop():
    script = [call("close_ticket", ticket_id="T-1"), call("get_ticket", ticket_id="T-1"), lambda r: results(r)[0]]
    assert play("from_a_loop.py", script, "Close T-1")[0].stdout == "closed\n"
