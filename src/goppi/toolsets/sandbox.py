"""The bubblewrap command that confines a program to one folder."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from goppi.tools.context import ToolError
from goppi.toolsets.folder import hidden_paths

MOST_ENTRIES = 500_000
MOST_COVERED = 1000  # bubblewrap takes 9,000 arguments, and each mount is slower than the last.
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
_SCRATCH_BYTES = 256 * 2**20
# Not the whole of /usr or /etc: applications and their secrets live there too (/usr/src/app, /usr/local/etc).
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
_SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in _PROGRAM_FOLDERS),
    *("/usr/share", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime"),
)


class NoSandbox(Exception):
    """Says why bubblewrap does not work here."""


class Sandbox:
    def __init__(self, folder: Path, hidden: Sequence[str], *, write: bool) -> None:
        """Raises `NoSandbox` unless a trial works: being installed is not enough in many containers."""
        if not (program := shutil.which("bwrap")):
            raise NoSandbox("bubblewrap (bwrap) is not installed")
        self._program, self._folder, self._hidden, self._write = os.path.abspath(program), folder, hidden, write
        try:
            trial = subprocess.run(
                [*self._words([]), "true"], env=ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True, timeout=30
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoSandbox(f"bubblewrap does not start: {type(error).__name__}") from None
        if trial.returncode:
            raise NoSandbox(f"bubblewrap fails: {' '.join(trial.stderr.decode(errors='replace').split())}")

    def prefix(self) -> list[str]:
        """The words to put before a command. Blocks while it searches the folder as it is now."""
        covered = [*_channels(self._folder), *hidden_paths(self._folder, self._hidden)]
        if len(covered) > MOST_COVERED:
            raise ToolError(f"Not run: the folder has over {MOST_COVERED:,} files to hide, too many for the sandbox.")
        return self._words(covered)

    def _words(self, covered: list[Path]) -> list[str]:
        folder = str(self._folder)
        # With its capabilities, root could take the covers off.
        words = [self._program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"]
        for path in _SYSTEM:
            words += ["--symlink", os.readlink(path), path] if _is_alias(path) else ["--ro-bind-try", path, path]
        words += ["--proc", "/proc", "--dev", "/dev", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"]
        words += ["--bind" if self._write else "--ro-bind", folder, folder, "--chdir", folder]
        for secret in covered:
            # Opening either cover is an error, so that a hidden file is not mistaken for an empty one.
            if secret.is_dir():
                words += ["--perms", "0", "--tmpfs", str(secret), "--remount-ro", str(secret)]
            elif secret.exists():
                words += ["--ro-bind", os.devnull, str(secret)]
        return [*words, "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--"]


def _is_alias(path: str) -> bool:
    """As /bin is of /usr/bin on most systems."""
    return os.path.islink(path) and os.path.realpath(path) in _SYSTEM


def _channels(folder: Path) -> Iterator[Path]:
    """Sockets, named pipes and devices: they lead out of the sandbox even from a read-only mount."""
    waiting, seen = [str(folder)], 0
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:  # What cannot be listed is hidden whole.
            for entry in entries:
                if (seen := seen + 1) > MOST_ENTRIES:
                    raise ToolError(f"Not run: the folder has over {MOST_ENTRIES:,} entries, too many for the sandbox.")
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                elif not (entry.is_symlink() or entry.is_file()):
                    yield Path(entry.path)
