"""What a model may see of a folder: nothing outside it, and none of its secrets."""

import fnmatch
import os
import re
import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from goppi.core.errors import SetupError
from goppi.store.schema import APPLICATION_ID
from goppi.tools.context import ToolError

_SETTINGS_SUFFIXES = ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "properties", "txt")
_SECRET_STEMS = ("secret", "secrets", "credentials", "secrets[._-]*", "credentials[._-]*")
_SECRET_STEMS_AT_THE_END = ("*[._-]secret", "*[._-]secrets", "*[._-]credentials")
# Projects often keep a template of such a file, which holds no secret.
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
# Names of files and folders, in any case and at any depth.
HIDDEN = (*_SETTINGS, *_KEYS, *_LOGINS, ".goppi*")
_TEMPLATE = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist)(\.(env|json|ya?ml|toml|ini|tfvars))?$")
_BACKUP = re.compile(r"(~|\.(bak|backup|old|orig))$")
_SOURCE_SUFFIXES = (".py", ".go", ".js", ".ts", ".tsx", ".java", ".kt", ".rs", ".rb", ".cs", ".php")
# A model types a plain space or apostrophe where macOS, for one, saves these in the name of a screenshot.
_LOOKALIKES = str.maketrans(
    dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " ") | dict.fromkeys([0x2018, 0x2019], "'")
)
# They hold remotes' tokens, and hooks that would run whatever was written to them.
VERSION_CONTROL = (".git", ".hg", ".svn")
DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_BESIDE_A_STORE = re.compile(r"-(wal|shm|journal|holders)$")


def checked_root(folder: str | os.PathLike[str], toolset: str) -> Path:
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise SetupError(f"{toolset}: {os.fspath(folder)!r} is not a folder")
    if root == root.parent:  # With /proc, and so every process's variables.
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
        return _is_store(_BESIDE_A_STORE.sub("", path))


def _any_of(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A test for a name in lower case. It runs on every file, so all the endings share one quick search."""
    starts, endings = ["(?!)"], []
    for pattern in patterns:
        pattern = as_typed(pattern).lower()
        if pattern.startswith("*"):
            endings.append(fnmatch.translate(pattern[1:]))
        else:
            starts.append(fnmatch.translate(pattern))
    match, search = re.compile("|".join(starts)).match, re.compile("|".join(endings) or "(?!)").search
    return lambda name: bool(match(name) or search(name))


def _is_source_folder(path: str) -> bool:
    """`secrets` and `credentials` are also common names for a package of a program."""
    if os.path.basename(path).lower() in ("secrets", "credentials"):
        with suppress(OSError):
            return any(name.endswith(_SOURCE_SUFFIXES) for name in os.listdir(path))
    return False


def _is_store(path: str) -> bool:
    # A store gets this folder when its first run starts, whatever it is called.
    if os.access(f"{path}-holders", os.F_OK) and os.path.isfile(path):
        return True
    named = os.path.expanduser(os.environ.get("GOPPI_STORE", ""))
    if os.path.basename(path) == os.path.basename(named) and path == os.path.realpath(named):
        return True
    if path.lower().endswith(DATABASE_SUFFIXES) and os.path.isfile(path):  # Perhaps a copy of one.
        # Through SQLite: to open and close the file ourselves would drop this process's locks on it.
        address = f"{Path(path).as_uri()}?mode=ro&immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as db:
            return bool(db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
    return False


def hidden_paths(folder: str | os.PathLike[str], names: Iterable[str] = HIDDEN) -> list[Path]:
    """The hidden files and folders under `folder` now, as real paths, for a sandbox to cover.

    What is inside a listed folder is left out, and so are links, which hold nothing themselves.
    A folder that cannot be listed may hold anything, so it counts as hidden.
    """
    hides, found, waiting = Hidden(names), [], [os.path.realpath(folder)]
    while waiting:
        try:
            entries = _entries(current := waiting.pop())
        except (FileNotFoundError, NotADirectoryError):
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
                waiting.append(entry.path)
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
    """Turns a model's paths into real ones. With `links`, a link may lead elsewhere in the folder."""

    def __init__(self, root: Path, hides: Callable[[str], bool], *, links: bool) -> None:
        self.root, self._hides, self._links = root, hides, links

    def resolve(self, path: str) -> Path:
        """Raises `ToolError`, in the same words whether or not the forbidden file exists."""
        if len(path) > 1024 or re.search(r"[\x00-\x1f\x7f]", path):
            raise ToolError("A path has at most 1,024 characters, and no control characters.")
        asked = Path(os.path.normpath(self.root / path))
        if asked.is_relative_to(self.root):
            asked = self._as_saved(asked)
        real = Path(os.path.realpath(asked))
        # After a loop of links, `realpath` leaves the rest of a path unresolved.
        if not real.is_relative_to(self.root) or any(map(os.path.islink, self._steps(real))):
            raise ToolError(f"{path} leads outside the folder.")
        if real != asked and not self._links:
            raise ToolError(f"{path} goes through a link, which is not followed.")
        if any(self._hides(str(step)) for step in {*self._steps(asked), *self._steps(real)}):
            raise ToolError(f"{path} is hidden: it cannot be read or changed.")
        return real

    def name_of(self, path: str | Path) -> str:
        return composed(os.fspath(path)[len(str(self.root)) :].lstrip("/")) or "."

    def entries(self, folder: str | Path) -> Iterator[os.DirEntry[str]]:
        """The files and folders that `resolve` allows, by name."""
        for entry in _entries(folder):
            with suppress(ToolError, OSError):
                if entry.is_symlink():
                    self.resolve(entry.path)
                if (entry.is_file() or entry.is_dir()) and not self._hides(entry.path):
                    yield entry

    def walk(self, folder: Path, enters: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
        """Files at any depth, those of a folder before its subfolders'. Linked folders are not entered."""
        waiting = [str(folder)]
        while waiting:
            below = []
            with suppress(OSError):
                for entry in self.entries(waiting.pop()):
                    if entry.is_file():
                        yield entry
                    elif not entry.is_symlink() and enters(entry):
                        below.append(entry.path)
            waiting += reversed(below)

    def _steps(self, path: Path) -> list[Path]:
        return [step for step in (path, *path.parents) if self.root in step.parents]

    def _as_saved(self, path: Path) -> Path:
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
