"""Pruning on SQLite: deleting runs while other processes write, and then erasing their bytes from the files.

With `secure_delete`, SQLite overwrites a row that it deletes. But when it rearranges the rows of a page, it leaves old
copies of them in the unused middle of the page, and a later delete misses those. SQLite clears them only in a VACUUM,
which rewrites the whole file. So `erase` searches the file for such pages, and overwrites only their unused middle.
The layout of a page is described at https://www.sqlite.org/fileformat2.html#b_tree_pages.
"""

import os
import struct
import time
from collections.abc import Iterator
from functools import partial

from goppi.store.prune import IsAlive, choose_again, delete
from goppi.store.sqlite import schema, search
from goppi.store.sqlite.connection import SqliteDatabase

_RUNS_PER_STEP = 20
_TRANSACTION_SECONDS = 0.03  # A prune commits once a transaction has taken this long.
_PAUSE_SECONDS = 0.01  # This is longer than a waiting writer sleeps between two tries.

# The first byte of a page with rows is one of these keys, and tells the size of the page's header.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
# Other pages begin with the number of a page. In a file with fewer pages than this, their first byte is 0 or 1.
_MOST_PAGES = 2 << 24
_PAGES_AT_ONCE = 256
_SMALL_FILE_BYTES = 8 * 2**20


def delete_in_steps(
    database: SqliteDatabase, is_alive: IsAlive, chosen: dict[str, int], named: set[str], before: float | None
) -> set[str]:
    """Delete the chosen runs that can still go, in short transactions so that other writers can go on.

    The newest go first, because a run can be deleted only after the runs that build on it, or together with them.
    """
    remaining = sorted(chosen, key=chosen.__getitem__)
    step: dict[str, int] = {}  # The runs that one step could not delete stay here for the next step.
    deleted: set[str] = set()
    while remaining:
        with database.writing() as db:
            deadline = time.monotonic() + _TRANSACTION_SECONDS
            while remaining and time.monotonic() < deadline:
                step |= {run_id: chosen[run_id] for run_id in remaining[-_RUNS_PER_STEP:]}
                del remaining[-_RUNS_PER_STEP:]
                gone = choose_again(db, is_alive, step, named, before)
                search.delete(db, gone.values())
                delete(db, list(gone.values()))
                deleted.update(gone)
                step = {run_id: number for run_id, number in step.items() if run_id not in gone}
            # If this prune is cut short, this row makes the next one erase the bytes.
            db.execute("INSERT INTO unerased VALUES (randomblob(8))")
        _let_others_write(database)
    return deleted


def erase(database: SqliteDatabase) -> None:
    """Afterwards, the files have no byte of the runs that were deleted before the call."""
    unerased = [prune for (prune,) in database.query("SELECT prune FROM unerased")]
    if unerased in ([], [schema.FROM_FORMAT_1]):
        return
    while True:
        with database.writing() as db:
            if not search.merge_one(db):
                break
        _let_others_write(database)
    if database.is_a_file:
        _erase_pages(database, is_from_format_1=schema.FROM_FORMAT_1 in unerased)
    with database.writing() as db:
        db.executemany("DELETE FROM unerased WHERE prune = ?", [(prune,) for prune in unerased])


def _let_others_write(database: SqliteDatabase) -> None:
    database.checkpoint()
    time.sleep(_PAUSE_SECONDS)


def _erase_pages(database: SqliteDatabase, *, is_from_format_1: bool) -> None:
    database.with_empty_wal()
    query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
    ((page_size, page_count, auto_vacuum),) = database.query(query)
    offsets = None
    # A user may have turned on auto_vacuum. It adds a kind of page that can look like a page with rows.
    if database.has_file_locks and page_count < _MOST_PAGES and not auto_vacuum:
        offsets = _pages_to_clear(database.location, page_size, is_from_format_1)
    if offsets is None:
        database.rewrite()
        database.with_empty_wal()
        return
    for first in range(0, len(offsets), _PAGES_AT_ONCE):
        database.with_empty_wal(partial(_clear, database.location, page_size, offsets[first : first + _PAGES_AT_ONCE]))


def _pages_to_clear(path: str, page_size: int, is_from_format_1: bool) -> list[int] | None:
    """The offsets of the pages whose unused middle is not empty. This takes no lock, so `_clear` reads them again.

    Gives None if the file was written without `secure_delete`, because old bytes can then be anywhere. In format 1,
    that setting depended on the build of SQLite.
    """
    # A small file may have no sign of how it was written, and it is quick to rewrite.
    if is_from_format_1 and (os.path.getsize(path) < _SMALL_FILE_BYTES or _has_unerased_page(path, page_size)):
        return None
    offsets = []
    for offset, page in _row_pages(path, page_size):
        if is_from_format_1 and _has_unerased_row(page):
            return None
        start, end = _unused_middle(page)
        if page[start:end] != bytes(end - start):
            offsets.append(offset)
    return offsets


def _row_pages(path: str, page_size: int) -> Iterator[tuple[int, bytes]]:
    """Each page with rows, and its offset. The first page is left out, because it has only the schema."""
    with open(path, "rb", buffering=2**20) as file:
        offset = file.seek(page_size)
        while len(page := file.read(page_size)) == page_size:
            if page[0] in _HEADER_BYTES:
                yield offset, page
            offset += page_size


def _clear(path: str, page_size: int, offsets: list[int]) -> None:
    with open(path, "r+b", buffering=0) as file:
        for offset in offsets:
            file.seek(offset)
            page = file.read(page_size)
            if len(page) == page_size and page[0] in _HEADER_BYTES:
                start, end = _unused_middle(page)
                file.seek(offset + start)
                file.write(bytes(end - start))
        os.fsync(file.fileno())


def _unused_middle(page: bytes) -> tuple[int, int]:
    """The start and end of the space between the page's array of pointers and its first row."""
    rows, first_row = struct.unpack_from(">HH", page, 3)
    start = _HEADER_BYTES[page[0]] + 2 * rows
    return start, max(start, min(first_row or 65_536, len(page)))


def _has_unerased_row(page: bytes) -> bool:
    """Whether the page's first free block still has text, besides the four-byte headers of merged blocks."""
    start = int.from_bytes(page[1:3])
    size = int.from_bytes(page[start + 2 : start + 4]) if start else 0
    return any(len(part) > 8 for part in page[start + 4 : start + size].split(b"\0"))


def _has_unerased_page(path: str, page_size: int) -> bool:
    """Whether any page on the list of free pages still has its content."""
    with open(path, "rb") as file:

        def read(number: int) -> bytes:
            file.seek((number - 1) * page_size)
            return file.read(page_size).ljust(page_size, b"\0")

        trunk, remaining = struct.unpack_from(">II", read(1), 32)
        while trunk and remaining > 0:
            trunk, count, *leaves = struct.unpack(f">{page_size // 4}I", read(trunk))
            if any(read(leaf) != bytes(page_size) for leaf in leaves[:count] if leaf):
                return True
            remaining -= count + 1
    return False
