"""Stores a CPU's map over an operand that nothing reads afterwards, so that a task's scratch takes less of the cache.

    s = dot(q[i0, k0], k[i1, k0])        in scratch
    e = exp(s[i0, i1] - peak[i0])        in the same scratch, over s

If the map's own result is large and leaves the kernel, a costly operand is stored there instead. The misses of writing
that memory then hide behind its arithmetic.
"""

from dataclasses import replace

from ocannlc.formats.ir.affine import reads_other_cells
from ocannlc.formats.ir.indexing.symbolic import typical
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled
from ocannlc.passes.common.stages import is_costly
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.memory.arena import plan_memory
from ocannlc.passes.schedule.model import CpuModel


def _can_overwrite(nest: Nest, base: Nest, cache_bytes: int) -> bool:
    """Offsets are planned again, so they need not agree yet."""
    layout, is_alike = nest.storage.layout, (nest.stage.type, nest.bound) == (base.stage.type, base.bound)
    if not is_alike or base.storage.space != "scratch" or reads_other_cells(nest.stage, base.stage.name):
        return False
    if nest.storage.space == "scratch":
        return layout == base.storage.layout
    is_far = nest.storage.space in ("arena", "output") and typical(nest.stage.type.bytes) > cache_bytes
    hides_misses = any(map(is_costly, base.stage.body)) and not (base.tiling.needed or base.storage.over)
    return is_far and hides_misses and layout == replace(base.storage.layout, multiple=layout.multiple)


def _in_place(kernel: Kernel, cache_bytes: int) -> Kernel:
    """Later nests come first, so that a chain of maps takes the place of its last."""
    last_reader = {load.tensor: nest.stage.name for nest in kernel.nests for load in nest.stage.loads}
    nests: dict[Ref, Nest] = {nest.stage.name: nest for nest in kernel.nests}
    for name in reversed(nests):
        nest = nests[name]
        if nest.stage.reduce or nest.tiling.conditional or nest.storage.over:
            continue
        dying = (nests[x.tensor] for x in nest.stage.loads if x.tensor in nests and last_reader[x.tensor] == name)
        if base := next((base for base in dying if _can_overwrite(nest, base, cache_bytes)), None):
            nests[base.stage.name] = replace(base, storage=replace(nest.storage, over=base.storage.over))
            nests[name] = replace(nest, storage=replace(nest.storage, over=base.stage.name))
    return replace(kernel, nests=tuple(nests.values()))


def with_maps_in_place(entry: Entry, flow: Flow, program: Scheduled) -> Entry:
    if not isinstance(model := flow.model, CpuModel):
        return entry
    kernels = tuple(_in_place(kernel, model.threads * model.target.l2_bytes) for kernel in entry.kernels)
    return entry if kernels == entry.kernels else plan_memory(replace(entry, kernels=kernels))
