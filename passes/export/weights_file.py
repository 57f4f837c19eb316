"""The weights file: a header that ties it to its library, and then the object's weights as they are."""

import struct
from dataclasses import dataclass

import xxhash

from ocannlc.formats.codec import binary
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.ir.unit import Unit
from ocannlc.passes.export.folder import MARK

VERSION = 1
# A page, so that the weights of a mapped file start on one.
HEADER_BYTES = 4096


@dataclass(frozen=True)
class WeightsFile:
    """`identity` stands for the code and the layouts, and `checksum` for the `size` bytes after the header."""

    weights: memoryview
    size: int
    identity: int
    checksum: int

    @classmethod
    def of(cls, unit: Unit[Object]) -> "WeightsFile":
        # The library's XXH64 takes only whole stripes.
        size, running = aligned(len(unit.weights) or 1), xxhash.xxh64(unit.weights)
        running.update(bytes(size - len(unit.weights)))
        return cls(unit.weights, size, xxhash.xxh64_intdigest(binary.header(unit)), running.intdigest())

    def pieces(self) -> tuple[bytes | memoryview, ...]:
        header = struct.pack("<24s4Q", MARK.encode(), VERSION, self.identity, self.size, self.checksum)
        return header.ljust(HEADER_BYTES, b"\0"), self.weights, bytes(self.size - len(self.weights))
