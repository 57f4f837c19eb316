"""Computes a table of sines or cosines once, however often the model spells it, as for each layer's rotary positions.

Other equal stages stay apart: they are constants or cheap, and each fuses into its own reader.
"""

from ocannlc.formats.ir.affine import Apply
from ocannlc.formats.ir.refs import Ref
from ocannlc.passes.common.stages import renamed
from ocannlc.passes.schedule.dataflow import Flow

_COSTLY = ("sin", "cos", "pow")


def with_tables_shared(flow: Flow) -> Flow:
    tables = {s.name for s in flow.stages if any(isinstance(x, Apply) and x.function in _COSTLY for x in s.body)}
    if len(tables := tables - flow.results() - flow.constants()) < 2:
        return flow
    firsts, equals = dict[object, Ref](), dict[Ref, Ref]()
    for stage in flow.stages:
        sources = (equals.get(load.tensor, load.tensor) for load in stage.loads)
        equals[stage.name] = firsts.setdefault((stage.signature, *sources), stage.name)
    shared = {name: equals[name] for name in tables if equals[name] != name and equals[name] in tables}
    return flow.with_stages(renamed(stage, shared) for stage in flow.stages if stage.name not in shared)
