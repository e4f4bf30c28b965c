"""One virtual environment for each runtime, made on first use in PEER_VENVS, or else in bench/.venvs.

`python -m bench.venvs` moves the peers to their latest versions and pins those in bench/constraints.txt.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = ROOT / "bench" / "constraints.txt"
REQUIREMENTS = {
    "goppi": ["--editable", str(ROOT)],
    "sdk": ["anthropic"],
    "floor": ["anthropic[aiohttp]", "msgspec"],
    "pydantic_ai": ["pydantic-ai-slim[anthropic,dbos]"],
    "langgraph": ["langchain", "langchain-anthropic", "langgraph-checkpoint-sqlite"],
    "agno": ["agno[sqlite]", "anthropic"],
    "strands": ["strands-agents[anthropic]"],
}


@cache
def ready(name: str) -> Path:
    """The interpreter of a venv that is up to date. Workers write no bytecode, so all of it is compiled here."""
    if name not in REQUIREMENTS:
        sys.exit(f"There is no venv {name!r}; use one of {', '.join(REQUIREMENTS)}.")
    folder = Path(os.environ.get("PEER_VENVS") or ROOT / "bench" / ".venvs", name).absolute()
    python, stamp = folder / "bin" / "python", folder / ".installed"
    pins, *others = [ROOT / "constraints.txt", ROOT / "pyproject.toml"] if name == "goppi" else [PINS]
    wanted = hashlib.sha256(repr([REQUIREMENTS[name], *map(Path.read_bytes, [pins, *others])]).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        _install(folder, "--constraint", pins, *REQUIREMENTS[name])
        stamp.write_text(wanted)
    if name == "goppi":  # pip does not compile an editable project.
        _run(python, "-m", "compileall", "-q", ROOT / "src")
    return python


def pin_latest() -> None:
    """One resolution for all peers, so that they share one version of the SDK and of everything else."""
    with tempfile.TemporaryDirectory() as folder:
        _install(Path(folder), *(each for name, needs in REQUIREMENTS.items() if name != "goppi" for each in needs))
        pins = _run(Path(folder, "bin", "pip"), "freeze")
    PINS.write_text("# The peers' versions. Refresh with `python -m bench.venvs`.\n" + pins)


def _install(folder: Path, *arguments: str | Path) -> None:
    print(f"Setting up {folder}", file=sys.stderr)
    if not folder.joinpath("bin", "pip").exists():
        _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin" / "pip", "install", "--quiet", "--compile", *arguments)


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}This failed: {' '.join(map(str, command))}")
    return done.stdout


if __name__ == "__main__":
    pin_latest()
