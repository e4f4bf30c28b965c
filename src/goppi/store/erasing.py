"""Clearing what SQLite leaves of deleted rows.

With `secure_delete`, SQLite overwrites a row that it deletes. But when it packs a page's rows anew, it leaves their
old copies in the unused middle of the page, and a later delete misses those. Only VACUUM clears them, by rewriting
everything. So we look through the file for such pages, and overwrite only their unused middle.
The layout of a page is at https://www.sqlite.org/fileformat2.html#b_tree_pages.
"""

import os
import struct
from collections.abc import Iterator
from functools import partial

from goppi.store.connection import Database

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # By the first byte of a page that holds rows.
# Other pages begin with a page's number, whose first byte is below 2 in a file of fewer pages than this.
_MOST_PAGES = 2 << 24
_PAGES_AT_ONCE = 256
_SMALL_FILE_BYTES = 8 * 2**20


def erase_deleted(database: Database, *, is_from_format_1: bool) -> None:
    """Afterwards the files hold no byte of the rows that were deleted before the call."""
    database.with_empty_wal()
    query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
    ((page_size, page_count, auto_vacuum),) = database.query(query)
    offsets = None
    # With auto_vacuum, which a user may have turned on, other pages can begin like one that holds rows.
    if database.keeps_its_locks and page_count < _MOST_PAGES and not auto_vacuum:
        offsets = _pages_to_clear(database.location, page_size, is_from_format_1)
    if offsets is None:
        database.rewrite()
        database.with_empty_wal()
        return
    for first in range(0, len(offsets), _PAGES_AT_ONCE):
        database.with_empty_wal(partial(_clear, database.location, page_size, offsets[first : first + _PAGES_AT_ONCE]))


def _pages_to_clear(path: str, page_size: int, is_from_format_1: bool) -> list[int] | None:
    """Their offsets, or None if the file was written without `secure_delete`, so that old bytes can be anywhere.

    Format 1 left that setting to the build of SQLite. This takes no lock, so `_clear` reads each page again.
    """
    # A small file may not show how it was written, and is quick to rewrite.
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
    """Each with its offset. The first page is left out: it holds only the schema."""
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
    """From the end of the pointers to the first row."""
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
