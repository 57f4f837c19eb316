"""The text form of the scheduled stage: the affine text, in kernels, with a record after each stage."""

import ast
from collections.abc import Iterator

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Check, Stage
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.formats.ir.origins import KernelSources, Origins, kernel_sources, origin_text
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Search, Storage, Tiling
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.affine import CHECKS, read_stages, show_stage
from ocannlc.formats.ir.text.program import read_program, show_entry, show_weight
from ocannlc.formats.ir.text.syntax import Records, called, fail
from ocannlc.formats.targets.machine import Cpu


@frozen
class Target:
    """The first statement."""

    machine: Cpu | Gpu
    threads: int
    search: Search


@frozen
class Packed:
    """The layout of a weight that is not row-major."""

    tensor: Ref
    layout: Layout


_RECORDS = Records(Target, Cpu, Search, Packed, Layout, Kernel, Nest, Tiling, Storage, Gpu, Blocking)


def _show_kernel(kernel: Kernel, sources: KernelSources) -> Iterator[str]:
    yield ""
    if note := origin_text(*sources):
        yield f"# {note}"
    yield f"with {_RECORDS.show(kernel, keywords=True, omit=('nests',))}:"
    for nest in kernel.nests:
        yield from syntax.indented(show_stage(nest.stage))
        yield "    nest("
        yield f"        {_RECORDS.show(nest.bound)}, {_RECORDS.show(nest.tiling)},"
        blocking = f", blocking={_RECORDS.show(nest.blocking, keywords=True)}" if nest.blocking else ""
        yield f"        {_RECORDS.show(nest.storage)}, inlined={_RECORDS.show(nest.inlined)}{blocking})"


def show(program: Scheduled, origins: Origins) -> Iterator[str]:
    yield "target("
    yield f"    {_RECORDS.show(program.target, keywords=True)},"
    yield f"    threads={program.threads},"
    yield f"    search={_RECORDS.show(program.search, keywords=True)})"
    for weight, layout in zip(program.weights, program.layouts, strict=True):
        yield show_weight(weight)
        if layout != row_major(len(weight.shape)):
            yield _RECORDS.show(Packed(weight.tensor, layout))
    for entry in program.entries:
        kernels = zip(entry.kernels, kernel_sources(entry, program.weights, origins), strict=True)
        lines = [line for kernel, sources in kernels for line in _show_kernel(kernel, sources)]
        lines += ["", *map(CHECKS.show, entry.checks)]
        yield from show_entry(entry, lines)


def _read_kernel(block: ast.stmt, types: Types) -> Kernel:
    if not isinstance(block, ast.With):
        fail(block, "expected `with kernel(...):`")
    nests = []
    items = read_stages(block.body, types)
    for stage in items:
        record = next(items, None)
        if not isinstance(stage, Stage) or not isinstance(record, ast.Expr):
            fail(block, "each stage of this kernel must be followed by its nest(...)")
        nests.append(_RECORDS.read(Nest, record.value, stage=stage))
    return _RECORDS.read(Kernel, block.items[0].context_expr, nests=tuple(nests))


def read(statements: list[ast.stmt]) -> Scheduled:
    calls = [statement.value for statement in statements if isinstance(statement, ast.Expr)]
    if not calls or called(calls[0]) != "target":
        fail(statements[0] if statements else ast.Pass(), "expected target(...)")
    target = _RECORDS.read(Target, calls[0])
    weights, texts = read_program([other for other in statements if not isinstance(other, ast.Expr)])
    layouts = {weight.tensor: row_major(len(weight.shape)) for weight in weights}
    for call in calls[1:]:
        packed = _RECORDS.read(Packed, call)
        if packed.tensor not in layouts:
            fail(call, f"{packed.tensor} is not a weight")
        layouts[packed.tensor] = packed.layout
    entries = []
    for text in texts:
        kernels = tuple(_read_kernel(s, text.types) for s in text.statements if not isinstance(s, ast.Expr))
        checks = tuple(CHECKS.read(Check, s.value) for s in text.statements if isinstance(s, ast.Expr))
        entries.append(Entry(text.name, text.inputs, kernels, text.outputs, text.updates, checks, text.role))
    ordered = tuple(layouts[weight.tensor] for weight in weights)
    return Scheduled(weights, ordered, tuple(entries), target.machine, target.threads, target.search)
