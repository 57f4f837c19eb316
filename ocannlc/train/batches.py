"""Cuts a data set into a program's batches."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.data import STREAM_BITS, digest, stream_key
from ocannlc.formats.ir.program import Role
from ocannlc.formats.tensors.datasets import READ_WHOLE, open_dataset
from ocannlc.formats.tensors.weights import Array, fractions
from ocannlc.runtime.program import AnyEntry, Program, signature

_ROUNDS = 8
_LOOKAHEAD = 1 << 13
_SAMPLED_ROWS = 1 << 10


def shuffled(positions: Array, count: int, seed: int) -> Array:
    """The examples at these positions of an endless stream, in which each pass has an order of its own.

    The order is a Feistel network, applied again while its result is out of range. So it takes no memory,
    and any position can be found without those before it.
    """
    half = max((count - 1).bit_length() + 1, 4) // 2
    passes, found = np.divmod(positions, count)
    pending, key, mask = np.arange(len(found)), stream_key(seed, "shuffle"), (1 << half) - 1
    while pending.size:
        upper, lower = found[pending] >> half, found[pending] & mask
        for turn in range(_ROUNDS):
            noise = fractions(key, (passes[pending] * _ROUNDS + turn << half) + lower) * (1 << STREAM_BITS)
            upper, lower = lower, (upper + noise.astype(np.int64)) & mask
        found[pending] = upper << half | lower
        pending = pending[found[pending] >= count]
    return np.asarray(found)


def _batch_size(entry: AnyEntry) -> int:
    """The first axis of the first input that has a batch row, or else of the first that has any axis."""
    ports = sorted((port for port in entry.inputs if port.shape), key=lambda port: port.rows.startswith("|"))
    if not ports or not ports[0].shape[0]:
        raise InputError(
            f"training needs an input whose first axis is a batch, and the program takes {signature(entry)}"
        )
    return ports[0].shape[0]


class Examples:
    """An input whose first axis is not the batch has no rows to draw, and is the same in every call."""

    def __init__(self, program: Program, path: PathLike, cache: Path) -> None:
        arrays = open_dataset(path, program.inputs, cache)

        def misfits(entry: AnyEntry) -> list[str]:
            batch, found = _batch_size(entry), []
            for port in entry.inputs:
                drawn, given = port.shape[:1] == (batch,), arrays[port.name].shape
                if len(given) != len(port.shape) or given[drawn:] != port.shape[drawn:]:
                    wanted = ", ".join(map(str, ["examples"] * drawn + list(port.shape[drawn:])))
                    found.append(f"{port.name} has the shape {list(given)}, and must have [{wanted}]")
            return found

        variants = (number for number, entry in enumerate(program.entries) if entry.role is not Role.UPDATE)
        self.variant = min(variants, key=lambda number: len(misfits(program.entries[number])))
        entry = program.entries[self.variant]
        if problems := misfits(entry):
            raise InputError(f"{path}: {'; '.join(problems)}")
        self.batch = _batch_size(entry)
        self.drawn = {port.name: arrays[port.name] for port in entry.inputs if port.shape[:1] == (self.batch,)}
        self.fixed = {name: array for name, array in arrays.items() if name not in self.drawn}
        counts = {name: len(array) for name, array in self.drawn.items()}
        self.count = min(counts.values())
        if self.count < max(*counts.values(), 1):
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise InputError(f"{path}: every input needs the same number of examples, and at least one; {listed}")

    def at(self, rows: Array) -> dict[str, Array]:
        return self.fixed | {name: array[rows] for name, array in self.drawn.items()}

    def checksums(self) -> dict[str, str]:
        """Of each array's type, shape and cells. Of one that is too large to read at once, of rows throughout it."""
        found = {}
        for name, array in (self.fixed | self.drawn).items():
            stride = 1 if array.nbytes <= READ_WHOLE else max(len(array) // _SAMPLED_ROWS, array.nbytes // READ_WHOLE)
            cells = digest((array[::stride] if array.ndim else array).tobytes())
            found[name] = f"{array.dtype.name}{list(array.shape)} with the checksum {cells[:12]}"
        return found

    def stream(self, position: int, seed: int | None, part: int = 0, parts: int = 1) -> Iterator[dict[str, Array]]:
        """Batches from this position on. They run across the end of a pass, so their size changes no order.

        Each is that `part` of a batch which is `parts` times as large.
        """
        count = -(-_LOOKAHEAD // self.batch)
        offsets = ((np.arange(count)[:, None] * parts + part) * self.batch + np.arange(self.batch)).reshape(-1)
        while True:
            positions, position = position + offsets, position + count * parts * self.batch
            rows = positions % self.count if seed is None else shuffled(positions, self.count, seed)
            yield from map(self.at, rows.reshape(-1, self.batch))


def evaluate_on(program: Program, examples: Examples) -> dict[str, float]:
    """The mean of each output that is one float, with every example counted once."""
    names = [port.name for port in program.entries[0].outputs if port.dtype.is_float and math.prod(port.shape) == 1]
    batch, count = examples.batch, examples.count

    def means(rows: Array) -> dict[str, float]:
        outputs = program.evaluate(**examples.at(rows))
        return {name: outputs[name].item() for name in names if name in outputs}

    totals, filler = defaultdict[str, float](float), count - 1
    if copies := -count % batch:
        # Copies of one example fill the last batch, and are taken away again. An ignored label has no mean to take.
        for filler in reversed(range(count)[-batch:]):
            if all(map(math.isfinite, (alone := means(np.full(batch, filler))).values())):
                break
        totals.update({name: -copies * mean for name, mean in alone.items()})
    for start in range(0, count, batch):
        rows = np.arange(start, start + batch)
        for name, mean in means(np.where(rows < count, rows, filler)).items():
            totals[name] += batch * mean
    return {name: total / count for name, total in totals.items()}
