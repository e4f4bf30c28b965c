import asyncio
import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "event", [("socket.connect", None, ("192.0.2.1", 443)), ("socket.getaddrinfo", "example.invalid", 443, 0, 0, 0)]
)
def test_the_suite_and_its_children_cannot_leave_loopback(event):
    # The audit event is raised by hand, so a broken guard would still send nothing.
    with pytest.raises(PermissionError):
        sys.audit(*event)
    child = subprocess.run([sys.executable, "-c", f"import sys; sys.audit(*{event})"], capture_output=True, text=True)
    assert "may reach only loopback" in child.stderr


def test_uvloop_cannot_look_a_name_up_either():
    async def look_up(host):  # With this flag, a broken guard would still ask no server.
        return await asyncio.get_running_loop().getaddrinfo(host, 443, flags=socket.AI_NUMERICHOST)

    uvloop = pytest.importorskip("uvloop")
    assert uvloop.run(look_up("127.0.0.1"))
    with pytest.raises(PermissionError):
        uvloop.run(look_up("example.invalid"))
