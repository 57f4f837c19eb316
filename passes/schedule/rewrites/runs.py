"""Sums a CPU's long products in runs, each from zero, which loses fewer digits. It needs numerics.reorder.

    y = dot(x[k0], w[k0], over=[1024]), tile(...)    ->    y = dot(x[k0], w[k0], over=[1024]), tile(..., run=256)

Runs cost about 1%, so they go only where later layers magnify a sum's rounding and no gradient's noise drowns it.
"""

from dataclasses import replace

from ocannlc.formats.ir.scheduled import Entry, Nest, Scheduled
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel

_LONGEST_RUN = 256


def with_runs(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    if not (isinstance(flow.model, CpuModel) and flow.model.reorder) or entry.updates:
        return entry

    def in_runs(nest: Nest) -> Nest:
        dot = nest.stage.dot
        if not dot or dot.arithmetic.is_narrow or max(dot.extents) <= _LONGEST_RUN or nest.stage.name in flow.outputs:
            return nest
        return replace(nest, tiling=replace(nest.tiling, run=_LONGEST_RUN))

    return replace(entry, kernels=tuple(replace(k, nests=tuple(map(in_runs, k.nests))) for k in entry.kernels))
