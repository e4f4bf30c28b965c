from contextlib import ExitStack

import pytest
from goppi_shell import Shell


@pytest.fixture
def goppi(_own_folder, capfd):
    with ExitStack() as stack:
        yield Shell(stack, capfd)
