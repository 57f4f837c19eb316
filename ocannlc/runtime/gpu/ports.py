"""A call's inputs, or its outputs, side by side in one buffer, so that one copy takes them all across the bus."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod

import numpy as np

from ocannlc.formats.ir.program import Port
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.gpu.driver import Buffer, Driver, Place
from ocannlc.runtime.gpu.host_copies import copy_in_parts

# As a buffer of its own would be.
_ALIGNMENT = 256


def _size(port: Port) -> int:
    return prod(port.shape) * port.dtype.size


def _offsets(ports: Sequence[Port]) -> list[int]:
    return list(accumulate((aligned(_size(port), _ALIGNMENT) for port in ports), initial=0))[:-1]


def bytes_for(ports: Sequence[Port]) -> int:
    return max((at + _size(port) for at, port in zip(_offsets(ports), ports, strict=True) if _size(port)), default=0)


class Block:
    """A buffer that every variant uses in its own way, and its twin in pinned memory, which is made at first need."""

    def __init__(self, driver: Driver, size: int) -> None:
        self.driver, self._size = driver, max(size, 1)
        self.buffer: Buffer = driver.allocate(self._size)

    @cached_property
    def host(self) -> Array:
        return self.driver.pinned(self._size)


class Ports:
    """One variant's use of a block. A range of ports is copied whole, with the padding between them."""

    def __init__(self, block: Block, ports: Sequence[Port]) -> None:
        self._block, self._ports, self.sizes = block, ports, [_size(port) for port in ports]
        self._offsets = _offsets(ports)
        self.places: list[Place] = [(block.buffer, offset) for offset in self._offsets]

    @cached_property
    def on_host(self) -> list[Array]:
        return [self._span(n, n).view(port.dtype.numpy).reshape(port.shape) for n, port in enumerate(self._ports)]

    def _span(self, first: int, last: int) -> Array:
        return self._block.host[self._offsets[first] : self._offsets[last] + self.sizes[last]]

    def _upload(self, start: int, end: int) -> None:
        if start < end:
            self._block.driver.upload((self._block.buffer, start), self._block.host[start:end])

    def upload(self, arrays: Mapping[int, Array]) -> None:
        """A large array's parts set off as they reach pinned memory."""
        filled = {n: array for n, array in arrays.items() if self.sizes[n]}
        sent = end = min((self._offsets[n] for n in filled), default=0)
        for n, array in filled.items():
            for done in copy_in_parts(self.on_host[n], array):
                self._upload(sent, sent := self._offsets[n] + done)
            end = self._offsets[n] + self.sizes[n]
        self._upload(sent, end)

    def copy_of(self, number: int) -> Array:
        """Of a port that has been downloaded."""
        array = np.empty_like(cells := self.on_host[number])
        for _ in copy_in_parts(array, cells):
            pass
        return array

    def download(self, first: int) -> None:
        """From that port on."""
        if any(self.sizes[first:]):
            self._block.driver.download(self.places[first], self._span(first, len(self.sizes) - 1))
