from contextlib import ExitStack
from pathlib import Path

import pytest
from cli.goppi_shell import Shell

from goppi.evals.evaluation import evaluate


@pytest.fixture
def goppi(_own_folder, capfd):
    with ExitStack() as stack:
        yield Shell(stack, capfd)


@pytest.fixture
def try_case():
    """Evaluates one case named `a`. The test gives the YAML that follows its prompt."""

    def run(agent, rest, **options):
        lines = ["- name: a", "prompt: Help", *rest.strip("\n").split("\n")]
        Path("cases.yaml").write_text("\n  ".join(lines), encoding="utf-8")
        return evaluate(agent, "cases.yaml", **options).settings[0].cases[0]

    return run
