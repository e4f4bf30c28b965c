"""Who can read the files that the commands write, and what a failed write leaves."""

import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from goppi import SetupError
from goppi.cli.commands.show import write_html
from goppi.evals.case_from_run import CaseFromRun
from goppi.store.locations import open_store
from goppi.text import files

CASES = "- {name: a, prompt: Hello, expect: {contains: [OK]}}\n"
EVAL = ("eval", "shop.py", "cases.yaml")


@pytest.fixture(autouse=True)
def _a_run(goppi):
    usual = os.umask(0o022)
    goppi.serve(lambda _: "OK")
    goppi("run", "shop.py", "A secret", "--run-id", "a")
    yield
    os.umask(usual)


def old(name, text, mode=0o644):
    Path(name).write_text(text, encoding="utf-8")
    Path(name).chmod(mode)


def modes(*patterns):
    return [stat.S_IMODE(path.stat().st_mode) for pattern in patterns for path in Path().glob(pattern)]


@contextmanager
def room_for(size):
    """A write beyond `size` stops partway, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Otherwise an import would leave half a .pyc.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_with_a_runs_texts_is_private_even_if_it_was_not(goppi):
    old("a.html", "old")
    old("cases.yaml", CASES)
    with open("a.html", encoding="utf-8") as opened_earlier:
        assert goppi("show", "a", "--html").code == 0 and opened_earlier.read() == "old"
    assert goppi(*EVAL, "--record").code == 0
    assert [goppi("case", "a", suite, "--name", "b").code for suite in ("cases.yaml", "new.yaml")] == [0, 0]
    assert modes("a.html", "*.yaml", "*.recordings/*") == [0o600] * 6


def test_a_baseline_and_a_junit_file_keep_the_mode_that_they_were_given(goppi):
    old("cases.yaml", CASES)
    words = (*EVAL, "--baseline", "b.json", "--update", "--junit", "j.xml")
    assert goppi(*words).code == 0 and modes("b.json", "j.xml") == [0o644, 0o644]
    os.chmod("b.json", 0o664)
    os.chmod("j.xml", 0o600)
    assert goppi(*words).code == 0 and modes("b.json", "j.xml") == [0o664, 0o600]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_html(open_store(), "a", str(path)),
        lambda path: files.write(path, "새 글" * 5_000),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_no_other(write):
    old("old", "old")
    before = sorted(os.listdir())
    with room_for(5_000), pytest.raises(SetupError, match="Cannot write old: File too large"):
        write(Path("old"))
    assert (Path("old").read_text(encoding="utf-8"), sorted(os.listdir())) == ("old", before)


def test_a_case_that_does_not_fit_leaves_the_suite_as_it_was():
    old("cases.yaml", suite := "# a comment\n" * 2_000 + CASES)
    new_case = CaseFromRun(open_store(), "a", "b", None, Path())
    with room_for(len(suite) + 15), pytest.raises(SetupError, match=r"Cannot write cases\.yaml: File too large"):
        new_case.add_to(Path("cases.yaml"))
    assert Path("cases.yaml").read_text(encoding="utf-8") == suite
