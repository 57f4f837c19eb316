"""Copies a signal that comes with its channels first, so that the first transform need not gather them.

    signal[i0, i1, i2] = f(x[i2, 4*i0, i1], ...)    ->    x_turned[i0, i1, i2] = x[i2, i0, i1]
                                                          signal[i0, i1, i2] = f(x_turned[4*i0, i1, i2], ...)

The copy transposes whole vectors. Between convolutions none is needed, as the search lays those tensors out itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.indexing.symbolic import is_plural, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import Stages, with_replaced
from ocannlc.passes.schedule.dataflow import Flow

_FEWEST_CHANNELS = 8


def _in_declared_order(flow: Flow) -> set[Ref]:
    """Inputs and results, and the maps of those alone."""
    found, types, results = flow.leaves.keys() - flow.weights, flow.types(), flow.results()
    for stage in flow.stages:
        large = [load.tensor for load in stage.loads if types[load.tensor].shape == stage.shape]
        if stage.name in results or (large and not stage.reduce and found.issuperset(large)):
            found.add(stage.name)
    return found - flow.laid_out


def _cells(shape: Shape) -> int:
    return prod(map(typical, shape))


def with_signals_turned(flow: Flow) -> Flow:
    stages, declared = Stages(flow.types(), flow.namer), _in_declared_order(flow)
    copies: dict[tuple[Ref, int], Ref] = {}

    def copy_of(tensor: Ref, order: Sequence[int]) -> Ref:
        shape, body = tuple(stages.types[tensor].shape[n] for n in order), BodyBuilder()
        cell = axes(RESULT, shape)
        value = stages.load(body, tensor, [cell[order.index(n)] for n in range(len(shape))])
        return stages.add(flow.namer(f"{tensor}_turned"), shape, body, value)

    def turned(reader: Stage, body: BodyBuilder, load: Load) -> int | None:
        shape, lanes = stages.types[load.tensor].shape, RESULT.axis(len(reader.shape) - 1)
        channel = next((n for n, index in enumerate(load.index) if index.stride(lanes) == 1), None)
        if channel is None or load.tensor not in declared or not any(map(is_plural, shape[channel + 1 :])):
            return None
        # A crop of a large tensor is cheaper to gather.
        if _cells(shape) > 2 * _cells(reader.shape):
            return None
        order = [*range(channel), *range(channel + 1, len(shape)), channel]
        if (load.tensor, channel) not in copies:
            copies[load.tensor, channel] = copy_of(load.tensor, order)
        return stages.load(body, copies[load.tensor, channel], [load.index[n] for n in order])

    for stage in flow.stages:
        is_transform = stage.name in flow.laid_out and not stage.reduce
        is_wide = is_transform and stage.shape and typical(stage.shape[-1]) >= _FEWEST_CHANNELS
        reads_declared = is_wide and any(load.tensor in declared for load in stage.loads)
        stages.made.append(with_replaced(stage, Load, partial(turned, stage)) if reads_declared else stage)
    return replace(flow, laid_out=flow.laid_out.union(copies.values())).with_stages(stages.made)
