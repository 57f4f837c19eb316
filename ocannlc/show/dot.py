"""A unit as a Graphviz drawing: a box for each tensor and, once it is scheduled, a cluster for each kernel."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from ocannlc.formats.ir import affine, graph, scheduled, shaped
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import TensorType, Update
from ocannlc.formats.ir.refs import Ref, refs_in
from ocannlc.formats.ir.unit import Unit


def _quoted(*lines: str) -> str:
    """Users' names stay text."""
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines if line)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'


class _Drawing:
    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.lines: list[str] = []
        self.edges: list[str] = []

    def box(self, name: str, label: Iterable[str], sources: Iterable[Ref] = (), shape: str = "box") -> None:
        self.lines.append(f'"{self.prefix}{name}" [shape={shape}, label={_quoted(*label)}];')
        self.edges += [f'"{self.prefix}{source}" -> "{self.prefix}{name}";' for source in dict.fromkeys(sources)]

    def finish(self, outputs: Iterable[tuple[str, Ref]], updates: Iterable[Update]) -> list[str]:
        for number, (name, tensor) in enumerate(outputs):
            self.box(f"output {number}", [name], [tensor], "house")
        self.edges += [f'"{self.prefix}{u.tensor}" -> "{self.prefix}{u.weight}" [style=dashed];' for u in updates]
        return self.lines + self.edges


def _what(operation: object) -> str:
    return str(getattr(operation, "spec", getattr(operation, "function", type(operation).__name__.lower())))


def _graph(program: graph.Graph) -> list[str]:
    drawing = _Drawing()
    for node in program.nodes:
        if isinstance(leaf := node.operation, graph.Input | graph.Param):
            shape = "invhouse" if isinstance(leaf, graph.Input) else "ellipse"
            drawing.box(node.name, [leaf.name or "constant", str(node.dtype)], shape=shape)
        else:
            drawing.box(node.name, [_what(node.operation), node.origin.place], graph.operands(node.operation))
    return drawing.finish(program.outputs, program.updates)


def _stage(drawing: _Drawing, stage: affine.Stage) -> None:
    reduction = f"{stage.reduce.reduction} over {list(stage.reduce.extents)}" if stage.reduce else ""
    drawing.box(stage.name, [stage.name, str(stage.type), reduction], (load.tensor for load in stage.loads))


def _statements(drawing: _Drawing, body: Sequence[control.Statement], numbers: Iterator[int]) -> None:
    """A box for each variable as it is written, and a cluster for each loop and each side of a branch."""
    for statement in body:
        if isinstance(statement, control.While | control.If):
            sides = (
                {f"loop {statement.trip}": statement.body}
                if isinstance(statement, control.While)
                else {
                    f"when {statement.condition}": statement.then,
                    f"unless {statement.condition}": statement.otherwise,
                }
            )
            for title, side in sides.items():
                drawing.lines.append(
                    f"subgraph {_quoted(f'cluster {drawing.prefix}{next(numbers)}')} {{ label={_quoted(title)};"
                )
                if isinstance(statement, control.While):
                    drawing.box(statement.trip, [statement.trip], refs_in((statement.count, statement.condition)))
                _statements(drawing, side, numbers)
                drawing.lines.append("}")
        elif not isinstance(statement, control.Bind):
            is_run = isinstance(statement, control.Run)
            targets = control.written_by(statement)[: None if is_run else 1]
            for target in targets:
                what = getattr(statement, "block", None) or _what(statement)
                drawing.box(target, [target, what], (name for name in refs_in(statement) if name not in targets))


def _entries(program: shaped.Shaped | affine.Affine | scheduled.Scheduled) -> Iterator[str]:
    entries: Sequence[shaped.Entry | affine.Entry | scheduled.Entry] = program.entries
    for number, entry in enumerate(entries):
        drawing = _Drawing(f"{number}:")
        for weight in program.weights:
            drawing.box(weight.tensor, [weight.name or "constant", weight.rows], shape="ellipse")
        for port in entry.inputs:
            drawing.box(port.tensor, [port.name, port.rows], shape="invhouse")
        if isinstance(entry, shaped.Entry):
            for node in entry.nodes:
                label = [node.name, _what(node.operation), str(TensorType(node.dtype, node.shape))]
                drawing.box(node.name, label, shaped.operands(node.operation))
        elif entry.control:
            _statements(drawing, entry.control, count())
        elif isinstance(entry, affine.Entry):
            for stage in entry.stages:
                _stage(drawing, stage)
        else:
            for position, kernel in enumerate(entry.kernels):
                drawing.lines.append(f"subgraph cluster_{number}_{position} {{ label={_quoted(kernel.name)};")
                for nest in kernel.nests:
                    _stage(drawing, nest.stage)
                drawing.lines.append("}")
        yield from drawing.finish(((port.name, port.tensor) for port in entry.outputs), entry.updates)


def draw(unit: Unit[Any]) -> str:
    program = unit.program.source if isinstance(unit.program, Object) else unit.program
    lines = _graph(program) if isinstance(program, graph.Graph) else _entries(program)
    return "\n".join([f"digraph {unit.stage}_stage {{", *(f"  {line}" for line in lines), "}", ""])
