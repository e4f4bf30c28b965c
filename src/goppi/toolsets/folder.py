"""Limits what the model can reach through a folder: nothing outside it, and no secrets inside it."""

import fnmatch
import os
import re
import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from goppi.core.errors import SetupError
from goppi.store.sqlite.schema import APPLICATION_ID
from goppi.tools.context import ToolError

_SETTINGS_SUFFIXES = ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "properties", "txt")
_SECRET_STEMS = ("secret", "secrets", "credentials", "secrets[._-]*", "credentials[._-]*")
_SECRET_STEMS_AT_THE_END = ("*[._-]secret", "*[._-]secrets", "*[._-]credentials")
# A template of one of these, such as `.env.example`, has no secret in it and is not hidden.
_SETTINGS = (
    *(".env*", "*.env", ".dev.vars", "*.tfvars", "*.tfvars.json", "temporal.toml", "local.settings.json"),
    *(f"{stem}.{suffix}" for stem in (*_SECRET_STEMS, *_SECRET_STEMS_AT_THE_END) for suffix in _SETTINGS_SUFFIXES),
    *("secrets", "credentials", ".secrets*", "*.secret", "*.secrets", "wp-config.php", "claude_desktop_config.json"),
    *("client_secret*.json", "service[-_]account*.json", "serviceaccount*.json", "*firebase-adminsdk*.json"),
)
_KEYS = (
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx", "*.keytab", "*.ovpn"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh", ".gnupg"),
)
_LOGINS = (
    *("token.json", "*[._-]token.json", "token.pickle", "token.txt", ".token", ".vault-token", ".vault[-_]pass*"),
    *(".aws", ".azure", ".docker", ".dockercfg", ".boto", ".s3cfg", ".databrickscfg", "*accesskeys.csv"),
    *(".kube", "kubeconfig", "*[._-]kubeconfig", "*kubeconfig*.yaml", "*kubeconfig*.yml", "*.tfstate*", ".terraformrc"),
    *(".netrc", ".npmrc", ".pypirc", ".git-credentials", ".htpasswd", "rclone.conf", "kaggle.json"),
    *(".pgpass", ".pg_service.conf", ".my.cnf", ".*_history"),
)
# These match the names of files and folders at any depth, ignoring case.
HIDDEN = (*_SETTINGS, *_KEYS, *_LOGINS, ".goppi*")
_TEMPLATE = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist)(\.(env|json|ya?ml|toml|ini|tfvars))?$")
_BACKUP = re.compile(r"(~|\.(bak|backup|old|orig))$")
_SOURCE_SUFFIXES = (".py", ".go", ".js", ".ts", ".tsx", ".java", ".kt", ".rs", ".rb", ".cs", ".php")
# Names may have special spaces and apostrophes, as macOS screenshots do. The model types plain ones.
_LOOKALIKES = str.maketrans(
    dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " ") | dict.fromkeys([0x2018, 0x2019], "'")
)
# These contain the tokens of remotes, and hooks that would run any code written to them.
VERSION_CONTROL = (".git", ".hg", ".svn")
DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_NEVER_MATCHES = "(?!)"
_STORE_FILE_SUFFIX = re.compile(r"-(wal|shm|journal|holders)$")


def checked_root(folder: str | os.PathLike[str], toolset: str) -> Path:
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise SetupError(f"{toolset}: {os.fspath(folder)!r} is not a folder")
    if root == root.parent:  # It includes /proc, which exposes every process's environment.
        raise SetupError(f"{toolset}: the root folder is the whole machine; name another")
    return root


class Hidden:
    """Tells whether a path's last part is a secret by its name, or belongs to a goppi store."""

    def __init__(self, names: Iterable[str] = HIDDEN) -> None:
        if isinstance(names, str):
            raise SetupError(f"hidden= takes a list of patterns, such as [*HIDDEN, {names!r}]")
        names = list(names)
        if with_folder := [name for name in names if "/" in name]:
            raise SetupError(f"hidden= takes patterns for one name, without a slash: {with_folder[0]!r}")
        self._settings = _any_of(name for name in names if name in _SETTINGS)
        self._others = _any_of(name for name in names if name not in _SETTINGS)

    def __call__(self, path: str) -> bool:
        name = as_typed(os.path.basename(path)).lower()
        for spelling in {name, _BACKUP.sub("", name)}:
            if self._others(spelling):
                return True
            if self._settings(spelling) and not (_TEMPLATE.search(spelling) or _is_source_folder(path)):
                return True
        return _is_store(_STORE_FILE_SUFFIX.sub("", path))


def _any_of(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Build a test for a lower-case name. It runs on every file, so patterns that start with * share one search."""
    starts = []
    endings = []
    for pattern in patterns:
        pattern = as_typed(pattern).lower()
        if pattern.startswith("*"):
            endings.append(fnmatch.translate(pattern[1:]))
        else:
            starts.append(fnmatch.translate(pattern))
    match = re.compile("|".join(starts) or _NEVER_MATCHES).match
    search = re.compile("|".join(endings) or _NEVER_MATCHES).search
    return lambda name: bool(match(name) or search(name))


def _is_source_folder(path: str) -> bool:
    """`secrets` and `credentials` are also common names for a package of source code."""
    if os.path.basename(path).lower() in ("secrets", "credentials"):
        with suppress(OSError):
            return any(name.endswith(_SOURCE_SUFFIXES) for name in os.listdir(path))
    return False


def _is_store(path: str) -> bool:
    # A store gets this folder when its first run starts, whatever the store's name is.
    if os.access(f"{path}-holders", os.F_OK) and os.path.isfile(path):
        return True
    named = os.path.expanduser(os.environ.get("GOPPI_STORE", ""))
    if os.path.basename(path) == os.path.basename(named) and path == os.path.realpath(named):
        return True
    if path.lower().endswith(DATABASE_SUFFIXES) and os.path.isfile(path):  # It may be a copy of a store.
        # Read it through SQLite. Opening and closing the file ourselves would drop this process's locks on it.
        address = f"{Path(path).as_uri()}?mode=ro&immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as db:
            return bool(db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
    return False


def hidden_paths(folder: str | os.PathLike[str], names: Iterable[str] = HIDDEN) -> list[Path]:
    """The hidden files and folders that are under `folder` now, as real paths, for a sandbox to cover.

    The contents of a hidden folder are left out. So are links, which have no content of their own.
    A folder that cannot be listed may contain anything, so it counts as hidden.
    """
    hides = Hidden(names)
    found = []
    to_visit = [os.path.realpath(folder)]
    while to_visit:
        try:
            entries = _entries(current := to_visit.pop())
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:
            found.append(Path(current))
            continue
        for entry in entries:
            if entry.is_symlink():
                continue
            if hides(entry.path):
                found.append(Path(entry.path))
            elif entry.is_dir():
                to_visit.append(entry.path)
    return sorted(found)


def composed(text: str) -> str:
    """macOS saves Hangul names as separate letters, and a model writes them as syllables."""
    return unicodedata.normalize("NFC", text)


def as_typed(name: str) -> str:
    """One spelling for all the names that look alike."""
    return name if name.isascii() else composed(name).translate(_LOOKALIKES)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)


class Folder:
    """Turns the model's paths into real ones. If `links` is true, it follows links that stay inside the folder."""

    def __init__(self, root: Path, hides: Callable[[str], bool], *, links: bool) -> None:
        self.root = root
        self._hides = hides
        self._links = links

    def resolve(self, path: str) -> Path:
        """Raises `ToolError` for a forbidden path. The message does not reveal whether the file exists."""
        if len(path) > 1024 or re.search(r"[\x00-\x1f\x7f]", path):
            raise ToolError("A path has at most 1,024 characters, and no control characters.")
        asked = Path(os.path.normpath(self.root / path))
        if asked.is_relative_to(self.root):
            asked = self._as_saved(asked)
        real = Path(os.path.realpath(asked))
        # After a loop of links, `realpath` leaves the rest of a path unresolved.
        if not real.is_relative_to(self.root) or any(map(os.path.islink, self._with_parents(real))):
            raise ToolError(f"{path} leads outside the folder.")
        if real != asked and not self._links:
            raise ToolError(f"{path} goes through a link, which is not followed.")
        if any(self._hides(str(part)) for part in {*self._with_parents(asked), *self._with_parents(real)}):
            raise ToolError(f"{path} is hidden: it cannot be read or changed.")
        return real

    def name_of(self, path: str | Path) -> str:
        return composed(os.fspath(path)[len(str(self.root)) :].lstrip("/")) or "."

    def entries(self, folder: str | Path) -> Iterator[os.DirEntry[str]]:
        """The files and folders that `resolve` allows, sorted by name."""
        for entry in _entries(folder):
            with suppress(ToolError, OSError):
                if entry.is_symlink():
                    self.resolve(entry.path)
                if (entry.is_file() or entry.is_dir()) and not self._hides(entry.path):
                    yield entry

    def walk(self, folder: Path, should_enter: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
        """Yield files at any depth, a folder's own before those of its subfolders. Linked folders are skipped."""
        to_visit = [str(folder)]
        while to_visit:
            subfolders = []
            with suppress(OSError):
                for entry in self.entries(to_visit.pop()):
                    if entry.is_file():
                        yield entry
                    elif not entry.is_symlink() and should_enter(entry):
                        subfolders.append(entry.path)
            to_visit += reversed(subfolders)

    def _with_parents(self, path: Path) -> list[Path]:
        """The path and its parents, up to but not including the root."""
        return [part for part in (path, *path.parents) if self.root in part.parents]

    def _as_saved(self, path: Path) -> Path:
        """The path with each name spelled as it is on disk."""
        saved = self.root
        for part in path.relative_to(self.root).parts:
            saved /= part if os.path.lexists(saved / part) else self._lookalike(saved, part)
        return saved

    def _lookalike(self, folder: Path, name: str) -> str:
        """The name in `folder` that looks like `name`, or else `name` itself."""
        if name.isascii() and not {" ", "'"} & set(name):
            return name
        try:
            found = [saved for saved in os.listdir(folder) if as_typed(saved) == as_typed(name)]
        except OSError:
            return name
        found = [saved for saved in found if composed(saved) == composed(name)] or found
        if len(found) > 1:
            self.resolve(str(folder.relative_to(self.root) / found[0]))  # Raises if it is hidden or outside.
            raise ToolError(f"{name} could be any of {', '.join(map(ascii, sorted(found)))}. Give the exact name.")
        return found[0] if found else name
