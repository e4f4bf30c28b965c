"""Refuses every connection and look-up that is not loopback, in the tests and in the processes that they start."""

import ipaddress
import sys


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in (None, "", "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_the_network(event, args):
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_loopback(host):
        raise PermissionError(f"The tests may reach only loopback, not {host!r}")


sys.addaudithook(refuse_the_network)
