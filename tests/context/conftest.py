import pytest

from goppi.testing import Clock


@pytest.fixture
def clock():
    with Clock() as clock:
        yield clock
