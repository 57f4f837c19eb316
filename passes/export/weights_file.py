"""The weights file: a header that ties it to its library, and then the object's weights as they are."""

import struct

import xxhash

from ocannlc.formats.codec import binary
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.ir.unit import Unit
from ocannlc.passes.export.folder import MARK

VERSION = 1
# A page, so that the weights of a mapped file start on one.
HEADER_BYTES = 4096


class WeightsFile:
    """`identity` stands for the code and the layouts, and `checksum` for the `size` bytes after the header."""

    def __init__(self, unit: Unit[Object]) -> None:
        # The library's XXH64 takes only whole stripes.
        self.size = aligned(len(unit.weights) or 1)
        padding, running = bytes(self.size - len(unit.weights)), xxhash.xxh64(unit.weights)
        running.update(padding)
        self.identity, self.checksum = xxhash.xxh64_intdigest(binary.header(unit)), running.intdigest()
        header = struct.pack("<24s4Q", MARK.encode(), VERSION, self.identity, self.size, self.checksum)
        self.pieces = (header.ljust(HEADER_BYTES, b"\0"), unit.weights, padding)
