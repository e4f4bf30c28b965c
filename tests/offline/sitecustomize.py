"""Refuses every connection and look-up that is not loopback, in the tests and in the processes that they start."""

import ipaddress
import sys


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in (None, "", "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _audit_look_ups(loop_type):
    """uvloop looks names up in C, which raises no audit event."""
    look_up = loop_type.getaddrinfo

    async def audited(loop, host, *args, **options):
        sys.audit("socket.getaddrinfo", host)
        return await look_up(loop, host, *args, **options)

    loop_type.getaddrinfo = audited


def refuse_the_network(event, args):
    if event == "socket.__new__":  # As when an event loop starts.
        loop_type = getattr(sys.modules.get("uvloop"), "Loop", None)
        if loop_type and "getaddrinfo" not in vars(loop_type):
            _audit_look_ups(loop_type)
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_loopback(host):
        raise PermissionError(f"The tests may reach only loopback, not {host!r}")


sys.addaudithook(refuse_the_network)
