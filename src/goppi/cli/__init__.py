"""The `goppi` command. A command parses, calls the library and prints. It imports only what it uses."""

from goppi.cli.main import main as main
