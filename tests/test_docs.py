"""The manual's samples run, its commands exist and its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from manual import PAGES, ROOT, blocks, pages_with

from goppi.cli.commands import app
from goppi.testing import ScriptedModel


def instance(schema, root):
    if "$ref" in schema:
        return instance(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema or "enum" in schema:
        return schema["enum"][0] if "enum" in schema else instance(schema["anyOf"][0], root)
    fields = {name: instance(field, root) for name, field in schema.get("properties", {}).items()}
    return {"object": fields, "array": [], "string": "OK", "boolean": True}.get(schema["type"], 1)


def agreeable(request):
    schema = request.body.get("output_config", {}).get("format", {}).get("schema")
    return json.dumps(instance(schema, schema)) if schema else "OK"


@pages_with("python")
def test_the_samples_run(page):
    Path("sample.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    with ScriptedModel(agreeable) as model, model.serve() as url:
        env = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy"}
        done = subprocess.run([sys.executable, "sample.py"], env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr


@pages_with("sh")
def test_the_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for program, line in re.findall(r"^(?:\w+=\S+ )*(goppi|make) ([^|&;\n]*)", text, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        assert name in (commands if program == "goppi" else targets), line
        if program == "goppi":
            known = {option for each in commands[name].params for option in [*each.opts, *each.secondary_opts]}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
