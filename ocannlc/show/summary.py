"""What `show --json` says of a unit."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ocannlc.formats.codec.schema import FORMAT_VERSION
from ocannlc.formats.ir import graph
from ocannlc.formats.ir.calls import at_typical_sizes, decided_in, symbols_for
from ocannlc.formats.ir.indexing.symbolic import shown, typical
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.origins import Origins
from ocannlc.formats.ir.program import Port, Weight, without_blocks
from ocannlc.formats.ir.rows import KIND_NAMES, in_memory_order
from ocannlc.formats.ir.scheduled import KernelInfo, Scheduled
from ocannlc.formats.ir.sizes import Named
from ocannlc.formats.ir.unit import Unit
from ocannlc.passes.codegen.control_plan import control_plan
from ocannlc.passes.common.describe import describe_kernels

Summary = dict[str, Any]


def _stated(node: graph.Node) -> Summary:
    """A shape that is not solved yet is null, and a named size is its name."""
    shape = None
    if isinstance(node.operation, graph.Input | graph.Param):
        rows = [getattr(node.operation, kind, ()) for kind in KIND_NAMES]
        if None not in rows:
            shape = [d.size.name if isinstance(d.size, Named) else d.size for d in in_memory_order(rows)]
    return {"shape": shape, "dtype": str(node.dtype)}


def _graph(program: graph.Graph) -> Summary:
    def leaves(kind: type[graph.Input | graph.Param]) -> Summary:
        named = {n.operation.name: n for n in program.nodes if isinstance(n.operation, kind) and n.operation.name}
        return {name: _stated(node) for name, node in named.items() if not getattr(node.operation, "fixed", None)}

    nodes = {node.name: node for node in program.nodes}
    outputs = {name: _stated(nodes[tensor]) for name, tensor in program.outputs}
    return {"inputs": leaves(graph.Input), "outputs": outputs, "parameters": leaves(graph.Param)}


def _tensor(tensor: Port | Weight) -> Summary:
    if isinstance(tensor, Weight) and tensor.grouping:
        return {"shape": list(tensor.values_shape), "dtype": f"int{tensor.grouping.bits}", "rows": tensor.rows}
    return {"shape": list(map(shown, tensor.shape)), "dtype": str(tensor.dtype), "rows": tensor.rows}


def _work(kernels: Sequence[KernelInfo], transient_bytes: int) -> Summary:
    """The figures are for the typical values of any free sizes."""
    kernels, transient_bytes = at_typical_sizes(tuple(kernels)), typical(transient_bytes)
    return {
        "kernels": [asdict(kernel) for kernel in kernels if not kernel.setup],
        "setup_kernels": [asdict(kernel) for kernel in kernels if kernel.setup],
        "arena_bytes": transient_bytes,
    }


def _entries(program: Any, origins: Origins) -> list[Summary]:
    source: Any = program.source if isinstance(program, Object) else program
    entries = []
    for number, entry in enumerate(without_blocks(source.entries)):
        found = {"name": entry.name}
        found |= {side: {port.name: _tensor(port) for port in getattr(entry, side)} for side in ("inputs", "outputs")}
        if symbols := symbols_for(entry):
            found["sizes"] = {each.name: {"range": each.range, "typical": each.typical} for each in symbols}
        if decided := decided_in(entry.outputs):
            found["decided_sizes"] = {each.name: {"range": each.range, "typical": each.typical} for each in decided}
        if isinstance(program, Scheduled) and not entry.control:
            found |= _work(describe_kernels(program, entry, origins), entry.transient_bytes(program.threads))
        elif isinstance(program, Scheduled | Object):
            plan = program.plans[number] if isinstance(program, Object) else control_plan(program, number, origins)
            found |= _work(plan.kernels, plan.transient_bytes(program.threads))
        entries.append(found)
    return entries


def summarise(unit: Unit[Any]) -> Summary:
    """The top level describes the first entry, and `entries` lists them all if there are several."""
    program = unit.program
    summary: Summary = {"stage": unit.stage, "format_version": FORMAT_VERSION, "passes": list(unit.passes)}
    summary["settings"] = {setting.key: setting.value for setting in unit.settings}
    if isinstance(program, graph.Graph):
        return summary | _graph(program)
    entries = _entries(program, unit.origins)
    summary |= {key: value for key, value in entries[0].items() if key != "name"}
    weights = (program.source if isinstance(program, Object) else program).weights
    summary["parameters"] = {w.name: _tensor(w) | {"trainable": w.trainable} for w in weights if w.name}
    summary["trainable_params"] = [w.name for w in weights if w.name and w.trainable]
    if isinstance(program, Scheduled | Object):
        summary["arena_bytes"] = max(entry["arena_bytes"] for entry in entries)
        summary["search"] = asdict(program.search)
        summary |= (
            {"cpu": asdict(program.target), "threads": program.threads}
            if program.target.backend == "cpu"
            else {"gpu": asdict(program.target)}
        )
        summary["compute"] = program.compute
    return summary | ({"entries": entries} if len(entries) > 1 else {})
