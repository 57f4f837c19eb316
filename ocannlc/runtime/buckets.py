"""Cuts a replica's gradients, where they lie among its weights, into the pieces that the ranks sum."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import GRADIENTS
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.tensors.weights import Array


@dataclass(frozen=True)
class Bucket:
    """A view, which is complete once so many of the entry's kernels have run."""

    cells: Array
    kernels: int


@dataclass
class _Stretch:
    """Neighbouring gradients of one type: where each starts, and the kernel that writes it."""

    dtype: str
    starts: list[int]
    writers: list[int]
    end: int = 0


def buckets_of(program: Object, block: memoryview, variant: int, most_bytes: int) -> list[Bucket]:
    """In the order in which they become complete."""
    writers = {kept.target: kept.kernel for kept in program.plans[variant].kept if kept.space == "weight"}
    stretches: list[_Stretch] = []
    placed = zip(program.source.weights, program.placements, strict=True)
    for weight, place in sorted(placed, key=lambda pair: pair[1].offset):
        size = place.layout.cells(weight.shape) * weight.dtype.size
        if size and (weight.name or "").startswith(GRADIENTS):
            if not stretches or (stretches[-1].dtype, aligned(stretches[-1].end)) != (weight.dtype.numpy, place.offset):
                stretches.append(_Stretch(weight.dtype.numpy, [], []))
            stretches[-1].starts.append(place.offset)
            stretches[-1].writers.append(writers[weight.tensor])
            stretches[-1].end = place.offset + size
    buckets, length = [], aligned(most_bytes)
    for stretch in stretches:
        for start in range(stretch.starts[0], stretch.end, length):
            end = min(start + length, stretch.end)
            within = slice(bisect_right(stretch.starts, start) - 1, bisect_right(stretch.starts, end - 1))
            buckets.append(Bucket(np.frombuffer(block[start:end], stretch.dtype), max(stretch.writers[within]) + 1))
    return sorted(buckets, key=lambda bucket: bucket.kernels)
