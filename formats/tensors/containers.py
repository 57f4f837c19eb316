"""Sequences and optionals as ordinary ports.

A sequence `x` is the vector `x:cells`, with its tensors' cells end to end, and the table `x:shapes`, with a row for
each tensor. Where ranks differ, the shorter rows end in -1.

An optional `x` has the flag `x:present` beside the ports of its content.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.tensors.arrays import conform
from ocannlc.formats.tensors.weights import Array

CELLS, SHAPES, PRESENT = ":cells", ":shapes", ":present"
NO_AXIS = -1

PortTypes = Mapping[str, tuple[DType, Sequence[object] | None]]
"""Each port's type and, if its rank is known, its sizes. Any size but a number is free."""


def _owners(ports: Mapping[str, object], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in ports if name.endswith(suffix)]


def _sequences(ports: Mapping[str, object]) -> list[str]:
    return [name for name in _owners(ports, CELLS) if name + SHAPES in ports]


def _packed_sequence(name: str, items: object, ports: PortTypes) -> dict[str, Array]:
    if not isinstance(items, list | tuple):
        raise InputError(f"the input {name} is a sequence, so it must be a list of arrays; found {items!r:.60}")
    dtype, table = ports[name + CELLS][0], ports[name + SHAPES][1]
    arrays = [conform(item, dtype, None, f"item {n} of the input {name}") for n, item in enumerate(items)]
    rank = table[1] if table and isinstance(table[1], int) else arrays[0].ndim if arrays else 0
    for n, array in enumerate(arrays):
        if array.ndim != rank:
            raise InputError(f"item {n} of the input {name} has {array.ndim} axes, and must have {rank}")
    return {
        name + CELLS: np.concatenate([np.empty(0, dtype.numpy), *(array.ravel() for array in arrays)]),
        name + SHAPES: np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), rank),
    }


def packed(inputs: Mapping[str, Any], ports: PortTypes) -> dict[str, Any]:
    """The inputs by port. A sequence is a list of arrays, and an absent optional is None or left out."""
    found, sequences = dict(inputs), _sequences(ports)
    for name in _owners(ports, PRESENT):
        is_present = found.get(name) is not None or name + CELLS in found
        found.setdefault(name + PRESENT, np.array(is_present))
        if not is_present and name in sequences:
            found[name] = []
        elif not is_present and name in ports:
            dtype, sizes = ports[name]
            found[name] = np.zeros([size if isinstance(size, int) else 0 for size in sizes or ()], dtype.numpy)
    for name in sequences:
        if name in found:
            found |= _packed_sequence(name, found.pop(name), ports)
    return found


def _items(cells: Array, table: Array) -> list[Array]:
    items, start = [], 0
    for row in table.tolist():
        shape = [size for size in row if size != NO_AXIS]
        items.append(cells[start : start + prod(shape)].reshape(shape))
        start += prod(shape)
    return items


def unpacked(results: Mapping[str, Array]) -> dict[str, Any]:
    """The outputs in their order, with a list of arrays for a sequence, and None for an absent optional."""
    found: dict[str, Any] = {}
    sequences = {name + suffix: name for name in _sequences(results) for suffix in (CELLS, SHAPES)}
    for port, array in results.items():
        name = sequences.get(port, port.removesuffix(PRESENT))
        if not results.get(name + PRESENT, True):
            found[name] = None
        elif port == name:
            found[name] = array
        elif port == name + CELLS:
            found[name] = _items(array, results[name + SHAPES])
    return found
