"""`schedule`: decides what is fused, packed, tiled and threaded, and where everything is kept."""

from dataclasses import replace

from ocannlc.formats import affine
from ocannlc.formats.affine import Affine
from ocannlc.formats.layout import row_major
from ocannlc.formats.scheduled import Entry, Scheduled
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.inlining import fuse_epilogues, inline_maps
from ocannlc.passes.schedule.kernels import group_into_kernels
from ocannlc.passes.schedule.memory import plan_memory
from ocannlc.passes.schedule.model import Model
from ocannlc.passes.schedule.ordering import in_running_order
from ocannlc.passes.schedule.packing import Arranger
from ocannlc.passes.schedule.scaling import fold_scales
from ocannlc.passes.schedule.splitting import split_axes


def _fused(program: Affine, entry: affine.Entry, model: Model) -> Flow:
    flow = inline_maps(Flow.of(program, entry), model.tuning.inline_bias)
    # After inlining, which brings in the divisions that splitting removes.
    flow = split_axes(flow, keep_order=not model.reorder)
    # After splitting, which shows that a consumer reads each total exactly once.
    flow = fuse_epilogues(flow)
    return in_running_order(fold_scales(flow) if model.reorder else flow)


def schedule(program: Affine, model: Model) -> Scheduled:
    arranger = Arranger(model, program.weights)
    arranged = arranger.arrange([_fused(program, entry, model) for entry in program.entries])
    entries, cost = [], 0.0
    for entry, (flow, nests) in zip(program.entries, arranged, strict=True):
        kernels, cycles = group_into_kernels(flow, nests, model)
        entries.append(plan_memory(Entry(entry.name, entry.inputs, kernels, entry.outputs, flow.updates, entry.checks)))
        cost = max(cost, cycles)
    layouts = tuple(arranger.claimed.get(w.tensor) or row_major(len(w.shape)) for w in program.weights)
    search = replace(model.tally.as_search(), cost=min(round(cost), 1 << 62))
    return Scheduled(program.weights, layouts, tuple(entries), model.cpu, model.threads, search)
