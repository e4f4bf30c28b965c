"""The bubblewrap command that confines a program to one folder."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from goppi.tools.context import ToolError
from goppi.toolsets.folder import hidden_paths

MAX_ENTRIES = 500_000
MAX_COVERED = 1000  # bubblewrap accepts 9,000 arguments, and each mount is slower than the last.
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
_SCRATCH_BYTES = 256 * 2**20
# Only parts of /usr and /etc are mounted, because applications keep secrets there (/usr/src/app, /usr/local/etc).
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
_SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in _PROGRAM_FOLDERS),
    *("/usr/share", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime"),
)


class NoSandbox(Exception):
    """Says why bubblewrap does not work here."""


class Sandbox:
    def __init__(self, folder: Path, hidden: Sequence[str], *, write: bool) -> None:
        """Raises `NoSandbox` unless a test command works. In many containers bubblewrap is installed but cannot run."""
        if not (program := shutil.which("bwrap")):
            raise NoSandbox("bubblewrap (bwrap) is not installed")
        self._program = os.path.abspath(program)
        self._folder = folder
        self._hidden = hidden
        self._write = write
        try:
            probe = subprocess.run(
                [*self._arguments([]), "true"],
                env=ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=30,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoSandbox(f"bubblewrap does not start: {type(error).__name__}") from None
        if probe.returncode:
            raise NoSandbox(f"bubblewrap fails: {' '.join(probe.stderr.decode(errors='replace').split())}")

    def prefix(self) -> list[str]:
        """The arguments to put before a command. It blocks while it scans the folder for what to hide."""
        covered = [*_special_files(self._folder), *hidden_paths(self._folder, self._hidden)]
        if len(covered) > MAX_COVERED:
            raise ToolError(f"Not run: the folder has over {MAX_COVERED:,} files to hide, too many for the sandbox.")
        return self._arguments(covered)

    def _arguments(self, covered: list[Path]) -> list[str]:
        folder = str(self._folder)
        # Drop all capabilities. With them, root could unmount what covers the hidden files.
        arguments = [self._program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"]
        for path in _SYSTEM:
            arguments += (
                ["--symlink", os.readlink(path), path] if _is_system_link(path) else ["--ro-bind-try", path, path]
            )
        arguments += ["--proc", "/proc", "--dev", "/dev", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"]
        arguments += ["--bind" if self._write else "--ro-bind", folder, folder, "--chdir", folder]
        for secret in covered:
            # Both kinds of mount fail when they are opened, so that a hidden file is not mistaken for an empty one.
            if secret.is_dir():
                arguments += ["--perms", "0", "--tmpfs", str(secret), "--remount-ro", str(secret)]
            elif secret.exists():
                arguments += ["--ro-bind", os.devnull, str(secret)]
        return [*arguments, "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--"]


def _is_system_link(path: str) -> bool:
    """Whether the path is a link to another system folder, as /bin is to /usr/bin on most systems."""
    return os.path.islink(path) and os.path.realpath(path) in _SYSTEM


def _special_files(folder: Path) -> Iterator[Path]:
    """Find sockets, named pipes and devices. They lead out of the sandbox even from a read-only mount."""
    to_visit = [str(folder)]
    seen = 0
    while to_visit:
        with suppress(OSError), os.scandir(to_visit.pop()) as entries:  # `hidden_paths` hides an unlistable folder.
            for entry in entries:
                if (seen := seen + 1) > MAX_ENTRIES:
                    raise ToolError(f"Not run: the folder has over {MAX_ENTRIES:,} entries, too many for the sandbox.")
                if entry.is_dir(follow_symlinks=False):
                    to_visit.append(entry.path)
                elif not (entry.is_symlink() or entry.is_file()):
                    yield Path(entry.path)
