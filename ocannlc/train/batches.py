"""Cuts a data set into a program's batches."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import PathLike
from ocannlc.formats.ir.calls import specialised, symbols_for
from ocannlc.formats.ir.data import STREAM_BITS, stream_key
from ocannlc.formats.ir.indexing.symbolic import Formula, is_free, symbols_of
from ocannlc.formats.ir.program import signature
from ocannlc.formats.tensors.arrays import read_arrays
from ocannlc.formats.tensors.datasets import fit_to_inputs, input_shapes
from ocannlc.formats.tensors.weights import Array, fractions
from ocannlc.runtime.program import AnyEntry, Program

_ROUNDS = 8
_USUAL_BATCH = 32
_LOOKAHEAD = 1 << 13
_CHECKSUM_BYTES_AT_ONCE = 1 << 24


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
        raise InputError(f"no input's first axis is a batch of examples: the program takes {signature(entry)}")
    return ports[0].shape[0]


def _batched(entry: AnyEntry) -> list[str]:
    """The inputs whose first axis is the batch."""
    return [port.name for port in entry.inputs if port.shape[:1] == (_batch_size(entry),)]


def largest_batch(program: Program) -> int:
    """The batch in which a program gets through examples soonest."""
    sizes = [_batch_size(program.entries[number]) for number in program.variants]
    usual = (min(max(_USUAL_BATCH, free.least), free.most) for free in symbols_of(*sizes))
    return max(*usual, *(size for size in sizes if not is_free(size)), 1)


def _variant_for(
    program: Program, arrays: Mapping[str, Array], batch: int | None, path: PathLike
) -> tuple[int, AnyEntry]:
    """The first variant that takes batches of these examples, and that variant at their sizes."""
    sizes = {number: _batch_size(program.entries[number]) for number in program.variants}
    if not (variants := [n for n in sizes if batch in (None, sizes[n]) or is_free(sizes[n])]):
        raise InputError(f"--batch is {batch}, and the object takes {' or '.join(map(str, set(sizes.values())))}")
    entry = program.entries[nearest := min(variants, key=lambda n: len(_misfits(program.entries[n], arrays)))]
    if problems := _misfits(entry, arrays):
        raise InputError(f"{path}: {'; '.join(problems)}")
    if not symbols_for(entry):
        return nearest, entry
    if batch is None and is_free(sizes[nearest]):
        raise InputError(f"the batch size {sizes[nearest]} is free, so choose one with --batch")
    rows = dict.fromkeys(_batched(entry), batch or sizes[nearest])
    shapes = [(rows[name], *array.shape[1:]) if name in rows else array.shape for name, array in arrays.items()]
    number, found = program.fit(variants, shapes)
    return number, specialised(program.entries[number], found)


def _misfits(entry: AnyEntry, arrays: Mapping[str, Array]) -> list[str]:
    """A message for each array whose shape the entry cannot take."""
    batch, found = _batch_size(entry), []
    for port in entry.inputs:
        given, is_drawn = arrays[port.name].shape, port.shape[:1] == (batch,)
        wanted = ("examples", *port.shape[1:]) if is_drawn else port.shape
        given = ("examples", *given[1:]) if is_drawn and given else given
        if len(wanted) != len(given) or any(
            a != b and not isinstance(a, Formula) for a, b in zip(wanted, given, strict=True)
        ):
            given = arrays[port.name].shape
            found.append(f"{port.name} has the shape {list(given)}, and must have [{', '.join(map(str, wanted))}]")
    return found


class Examples:
    """An input whose first axis is not the batch has no rows to draw, and is the same in every call."""

    def __init__(self, program: Program, path: PathLike, cache: Path, batch: int | None = None) -> None:
        """`batch` chooses among the program's batch sizes, and a free one needs it."""
        found = fit_to_inputs(read_arrays(path, program.inputs, cache), input_shapes(program.entries))
        if missing := [name for name in program.inputs if name not in found]:
            raise InputError(f"the input {', '.join(missing)} is missing: {path} holds {', '.join(found) or 'nothing'}")
        arrays = {name: found[name] for name in program.inputs}
        if unreadable := [name for name, array in arrays.items() if array.dtype.hasobject]:
            raise InputError(f"{path}: {unreadable[0]} holds pickled objects, which are never loaded")

        self.variant, entry = _variant_for(program, arrays, batch, path)
        self.batch = _batch_size(entry)
        batches = _batched(program.entries[self.variant])
        self.drawn = {port.name: arrays[port.name] for port in entry.inputs if port.name in batches}
        self.fixed = {name: array for name, array in arrays.items() if name not in self.drawn}
        counts = {name: len(array) for name, array in self.drawn.items()}
        self.count = min(counts.values())
        if self.count < max(*counts.values(), 1):
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise InputError(f"{path}: every input needs the same number of examples, and at least one; {listed}")

    def at(self, rows: Array) -> dict[str, Array]:
        return self.fixed | {name: array[rows] for name, array in self.drawn.items()}

    def checksums(self) -> dict[str, str]:
        """Each array's type, shape and checksum. An array may be larger than memory."""
        found = {}
        for name, array in (self.fixed | self.drawn).items():
            rows, running = np.atleast_1d(array), xxhash.xxh3_64()
            step = max(_CHECKSUM_BYTES_AT_ONCE // max(rows[:1].nbytes, 1), 1)
            for start in range(0, len(rows), step):
                running.update(rows[start : start + step].tobytes())
            found[name] = f"{array.dtype.name}{list(array.shape)} with the checksum {running.hexdigest()[:12]}"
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
