"""docs/architecture.md and the code agree."""

import asyncio
import re
import sys
from pathlib import Path
from typing import get_args

from manual import ROOT

import goppi
from goppi.core.run import Phase
from goppi.testing import call

PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
SOURCE = Path(goppi.__file__).parent


def test_a_run_passes_the_named_steps_in_their_order(scripted, desk):
    rows = re.findall(r"^\| (\d+) \| \w+ \| ([^|]*) \|", PAGE, re.MULTILINE)
    assert [int(number) for number, _ in rows] == list(range(1, 13))
    named = [(SOURCE / file, name) for _, where in rows for file, name in re.findall(r"`(\S+\.py)` `(\S+)`", where)]
    assert len(named) > len(rows)

    agent, _ = scripted([call("add_note", text="hi"), "Done"], tools=desk, http=True)
    called = []

    def note(frame, event, _):
        if event == "call":
            called.append((frame.f_code.co_filename, frame.f_code.co_qualname))

    sys.setprofile(note)
    try:
        asyncio.run(agent.arun("Add a note"))
    finally:
        sys.setprofile(None)
    later = iter(called)
    for file, name in named:
        assert (str(file), name) in later, f"{name} of {file} was not called after the step before it"


def test_every_phase_of_a_call_is_explained():
    section = PAGE.partition("### A call")[2].partition("###")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `(?!phase)[^|]*", section, re.MULTILINE)))
    assert sorted(listed) == sorted(get_args(Phase.__value__))


def test_only_the_agent_itself_uses_its_private_attributes():
    private = [name for name in [*vars(goppi.Agent), *vars(goppi.Agent())] if re.match(r"_[a-z]", name)]
    assert "_config" in private
    reach = re.compile(rf"(?<!\bself)\.({'|'.join(private)})\b")
    files = [path for path in SOURCE.rglob("*.py") if path != SOURCE / "agent.py"]
    assert [path.name for path in files if reach.search(path.read_text(encoding="utf-8"))] == []
