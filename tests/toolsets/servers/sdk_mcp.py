"""A server made with the `mcp` package, on streamable HTTP. It listens on the socket that it inherits."""

import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer

server = MCPServer("tickets", log_level="ERROR")


@server.tool()
def get_ticket(ticket_id: str) -> dict[str, str]:
    """Look up a ticket."""
    return {"id": ticket_id, "문의": "결제 오류"}


@server.tool()
def die() -> str:
    os._exit(1)


config = uvicorn.Config(server.streamable_http_app(), log_level="error")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
