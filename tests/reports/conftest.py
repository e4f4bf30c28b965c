from contextlib import ExitStack

import pytest
from cli.goppi_shell import Shell


@pytest.fixture
def shell(_own_folder, capfd):
    with ExitStack() as stack:
        yield Shell(stack, capfd)
