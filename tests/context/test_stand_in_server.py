"""A connection that outlives its server fails whichever test is running when the garbage collector finds it."""

import socket
import threading
from contextlib import ExitStack, suppress

import pytest
from aiohttp import web

from goppi.testing.server import serve_handler

REQUEST = b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n"


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=20)


def read_until_closed(client):
    with suppress(ConnectionError):
        while client.recv(2**20):
            pass


def test_a_connection_that_arrives_as_the_server_stops_is_closed():
    async def answer(request):
        return web.Response()

    for _ in range(50):
        with ExitStack() as clients:
            with serve_handler(answer) as url:
                early = clients.enter_context(connect(url))
                early.sendall(REQUEST)
                assert early.recv(12) == b"HTTP/1.1 200"
                late = clients.enter_context(connect(url))
            read_until_closed(early)
            read_until_closed(late)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_connection_whose_response_nobody_reads_is_closed(hangs_up):
    written = threading.Event()

    async def answer(request):
        request.transport.write(bytes(16 * 2**20))  # More than the sockets' buffers hold.
        if hangs_up:
            request.protocol.force_close()
        written.set()
        return web.Response()

    with ExitStack() as clients:
        with serve_handler(answer) as url:
            client = clients.enter_context(connect(url))
            client.sendall(REQUEST)
            written.wait()
        read_until_closed(client)
