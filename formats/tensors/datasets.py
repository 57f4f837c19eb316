"""Fits arrays, as people save them, to a program's inputs."""

from collections.abc import Mapping, Sequence

from ocannlc.formats.ir.indexing.symbolic import is_free
from ocannlc.formats.ir.program import AnyEntry
from ocannlc.formats.tensors.arrays import UNASSIGNED
from ocannlc.formats.tensors.tables import OpenShape, Table
from ocannlc.formats.tensors.weights import Array


def input_shapes(entries: Sequence[AnyEntry]) -> dict[str, OpenShape]:
    """A size that is free, or differs between the variants, is None."""
    shapes: dict[str, OpenShape] = {}
    for port in (port for entry in entries for port in entry.inputs):
        sizes = zip(shapes.get(port.name, port.shape), port.shape, strict=False)
        shapes[port.name] = tuple(own if own == other and not is_free(own) else None for other, own in sizes)
    return shapes


def _fitted(array: Array, shape: OpenShape) -> Array:
    """Labels are saved both as [N] and as [N, 1]."""
    if isinstance(array, Table):
        return array.shaped(shape)
    if shape and array.shape[len(shape) :] == (1,):
        return array[..., 0]
    if array.ndim and shape[array.ndim :] == (1,):
        return array[..., None]
    return array


def fit_to_inputs(arrays: Mapping[str, Array], shapes: Mapping[str, OpenShape]) -> dict[str, Array]:
    """Splits a table among the inputs that have no array. What cannot be made to fit is left for the call to refuse."""
    found = {name: _fitted(array, shapes[name]) if name in shapes else array for name, array in arrays.items()}
    if isinstance(table := found.pop(UNASSIGNED, None), Table):
        return table.split(shapes, given=found) | found
    return found
