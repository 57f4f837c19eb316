"""The text form of the scheduled stage: the affine text, in kernels, with a record after each stage."""

import ast
from collections.abc import Iterator
from typing import Any, cast

from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.origins import KernelSources, Origins, kernel_sources, origin_text
from ocannlc.formats.ir.program import Types
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Border, Entry, Kernel, Needed, Nest, Scheduled, Search, Storage, Target, Tiling
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.affine import CHECKS, read_checks, read_stages, show_stage
from ocannlc.formats.ir.text.control import is_control, read_control, show_control
from ocannlc.formats.ir.text.program import read_program, show_entry, show_weight
from ocannlc.formats.ir.text.syntax import Arguments, Records, called, fail
from ocannlc.formats.targets.machine import Cpu

_RECORDS = Records(Cpu, Gpu, Search, Layout, Kernel, Nest, Needed, Border, Tiling, Storage, Blocking)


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
        turn = f", turn={_RECORDS.show(nest.turn)}" if nest.turn else ""
        yield f"        {_RECORDS.show(nest.storage)}, inlined={_RECORDS.show(nest.inlined)}{blocking}{turn})"


def show(program: Scheduled, origins: Origins) -> Iterator[str]:
    yield "target("
    yield f"    {_RECORDS.show(program.target, keywords=True)},"
    yield f"    threads={program.threads},"
    yield f"    search={_RECORDS.show(program.search, keywords=True)})"
    for weight, layout in zip(program.weights, program.layouts, strict=True):
        yield show_weight(weight)
        if layout != row_major(len(weight.shape)):
            yield f"packed({weight.tensor}, {_RECORDS.show(layout)})"
    for entry in program.entries:
        kernels = zip(entry.kernels, kernel_sources(entry, program.weights, origins), strict=True)
        lines = [line for kernel, sources in kernels for line in _show_kernel(kernel, sources)]
        lines += ["", *map(CHECKS.show, entry.checks), *show_control(entry.control)]
        yield from show_entry(entry, lines)


def _read_kernel(block: ast.stmt, types: Types) -> Kernel:
    if not isinstance(block, ast.With):
        fail(block, "expected `with kernel(...):`")
    records = [statement for statement in block.body if isinstance(statement, ast.Expr)]
    stages = list(read_stages((statement for statement in block.body if not isinstance(statement, ast.Expr)), types))
    if len(stages) != len(records):
        fail(block, "each stage of this kernel must be followed by its nest(...)")
    nests = tuple(_RECORDS.read(Nest, record, stage=stage) for stage, record in zip(stages, records, strict=True))
    return _RECORDS.read(Kernel, block.items[0].context_expr, nests=nests)


def _read_entry(statements: list[ast.stmt], types: Types, **shared: Any) -> Entry:
    if any(map(is_control, statements)):
        return Entry(kernels=(), control=read_control(statements), **shared)
    kernels = tuple(_read_kernel(block, types) for block in statements if not isinstance(block, ast.Expr))
    return Entry(kernels=kernels, checks=read_checks(statements), **shared)


def read(statements: list[ast.stmt]) -> Scheduled:
    if not statements or called(statements[0]) != "target":
        fail(statements[0] if statements else ast.Pass(), "expected target(...)")
    target = Arguments(statements[0], "machine", "threads", "search")
    machine, search = _RECORDS.read(cast(Any, Target), target["machine"]), _RECORDS.read(Search, target["search"])
    weights, entries = read_program([other for other in statements[1:] if called(other) != "packed"], _read_entry)
    layouts = {weight.tensor: row_major(len(weight.shape)) for weight in weights}
    for packed in (Arguments(other, "tensor", "layout") for other in statements if called(other) == "packed"):
        if (tensor := packed.read("tensor", Ref)) not in layouts:
            fail(packed.call, f"{tensor} is not a weight")
        layouts[tensor] = _RECORDS.read(Layout, packed["layout"])
    return Scheduled(weights, tuple(layouts.values()), entries, machine, target.read("threads", int), search)
