"""Page-aligned blocks of memory, on huge pages where the system offers them."""

import ctypes
import mmap
from contextlib import suppress
from typing import IO

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.targets.host import require_memory

HUGE_PAGE = 2 << 20


def address_of(block: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(block)) if len(block) else 0


def mapped(file: IO[bytes]) -> mmap.mmap:
    """The whole file, read-only. The mapping outlives the open file."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def allocate(size: int, what: str) -> memoryview:
    """Zeroed memory. Streaming weights through small pages would miss the TLB at every turn."""
    require_memory(size, what)
    huge = size >= HUGE_PAGE // 4 and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        # Copy-on-write, so that a forked process gets its own.
        mapping = mmap.mmap(-1, size + (2 * HUGE_PAGE if huge else 1), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise UnsupportedError(f"{what} needs {size} bytes of memory: {error.strerror}") from None
    start = 0
    if huge:
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        start = -address_of(memoryview(mapping)) % HUGE_PAGE
    return memoryview(mapping)[start : start + size]
