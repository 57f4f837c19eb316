"""What a CPU settles for a whole entry before the search."""

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.layout import Layout, Margins
from ocannlc.passes.schedule.cpu.forms import lanes_last
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.rewrites.inlining import inline_maps
from ocannlc.passes.schedule.rewrites.margins import margins_in, without_padded_copies
from ocannlc.passes.schedule.rewrites.masks import with_spans
from ocannlc.passes.schedule.rewrites.winograd import with_winograd
from ocannlc.passes.schedule.search.model import Model
from ocannlc.passes.schedule.search.subgraphs import Rules


class CpuRules(Rules):
    """With `roomy`, memory may be spent for speed."""

    def __init__(self, model: Model, *, roomy: bool) -> None:
        self.model, self.roomy = model, roomy

    def rewritten(self, flow: Flow) -> Flow:
        if self.model.winograd and self.roomy and (changed := with_winograd(flow, self.model.machine)) is not flow:
            flow = inline_maps(changed, only_certain=True)
        return without_padded_copies(with_spans(flow) if self.model.reorder else flow)

    def margins(self, flow: Flow) -> dict[Ref, Margins]:
        return margins_in(flow)

    def layouts(self, flow: Flow) -> dict[Ref, Layout]:
        lanes = self.model.cpu.lanes(DType.F32)
        return {
            stage.name: lanes_last(stage, (RESULT.axis(len(stage.shape) - 1),), lanes)
            for stage in flow.stages
            if stage.name in flow.laid_out
        }
