"""Memory for a call's results. A fresh page costs more than writing it, so large results reuse dropped ones."""

import ctypes
import weakref
from collections import deque
from typing import Any

import numpy as np

from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import ALIGNMENT
from ocannlc.formats.tensors.weights import Array

_SMALLEST_ALIGNED = 1 << 12
# Below this, the C library's allocator keeps freed memory itself.
_SMALLEST_REUSED = 1 << 17


_word_at, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


def pointer_to(array: Array) -> int:
    """NumPy's C interface promises that this follows the object's header. `array.ctypes.data` takes a microsecond."""
    return _word_at(id(array) + _HEADER_BYTES).value


class OutputPool:
    """A block returns once nothing refers to the result in it, so no result that a caller holds ever changes."""

    def __init__(self, results: int) -> None:
        """It keeps only the last blocks to return, as many as a call has results."""
        self._spare = deque[memoryview](maxlen=results)

    def _block(self, size: int) -> Array:
        for _ in range(len(self._spare)):
            if size <= len(block := self._spare.popleft()) <= 2 * size:
                break
            self._spare.append(block)
        else:
            # The eighth to spare lets a growing cache use a block again.
            block = np.empty(size + size // 8, np.uint8).data
        # Every view of the result keeps this array alive.
        owner = np.frombuffer(block, np.uint8)
        weakref.finalize(owner, self._spare.append, block).atexit = False
        return owner

    def new(self, shape: Shape, dtype: np.dtype[Any], size: int) -> Array:
        """All but a small one starts on a cache line, so that no vector store spans two."""
        if size < _SMALLEST_ALIGNED:
            return np.empty(shape, dtype)
        block = np.empty(size + ALIGNMENT, np.uint8) if size < _SMALLEST_REUSED else self._block(size + ALIGNMENT)
        return np.ndarray(shape, dtype, block, -pointer_to(block) % ALIGNMENT)
