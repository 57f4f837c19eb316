"""A program's modules: one for each distinct nest, the pool, and for each entry the code that calls them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from math import prod
from typing import Literal

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import NO_FAULT
from ocannlc.formats.ir.calls import symbols_for
from ocannlc.formats.ir.control.statements import Sort, all_of
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.symbolic import Count, formula, is_free, largest
from ocannlc.formats.ir.objects import WORDS_PER_LINE, Frame, Placement
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Scheduled, aligned
from ocannlc.formats.targets.machine import Cpu
from ocannlc.passes.codegen.common.jobs import EntryTensors, Job, Ragged, granules_of, task_length, task_shapes
from ocannlc.passes.codegen.cpu.control import ControlWriter
from ocannlc.passes.codegen.cpu.functions import CpuEmitter
from ocannlc.passes.codegen.cpu.nests import nest_module
from ocannlc.passes.codegen.cpu.pool import load_word, pool_module, word
from ocannlc.passes.codegen.cpu.sorting import sort_module

_SPACES = {"weight": Frame.WEIGHTS, "constant": Frame.CONSTANTS, "arena": Frame.ARENA, "port": Frame.PORTS}
_INSTRUCTION = re.compile(r"^(?=%|(br|call|ret|store|switch) )", re.MULTILINE)

# For `bench --nests`. It does nothing unless the frame has a table.
_STAMP = f"""\
define internal void @stamp(ptr %frame, i64 %thread, i64 %boundary) nounwind {{
{load_word("table", "ptr", Frame.NEST_TICKS)}
%unwanted = icmp eq ptr %table, null
br i1 %unwanted, label %done, label %add
add:
{load_word("threads", "i64", Frame.THREADS)}
%first = mul i64 %boundary, %threads
%line = add i64 %first, %thread
%sum.at = getelementptr [{WORDS_PER_LINE} x i64], ptr %table, i64 %line
%sum = load i64, ptr %sum.at
%now = call i64 @llvm.readcyclecounter()
%more = add i64 %sum, %now
store i64 %more, ptr %sum.at
br label %done
done:
ret void
}}
declare i64 @llvm.readcyclecounter()"""


@frozen
class Module:
    """`write` gives its LLVM IR, which follows from the `recipe` and the target. `passes` are those that it needs.

    Code that comes already optimised needs few, and the code that only calls it is worth none.
    """

    write: Callable[[], str]
    recipe: str
    passes: Literal["all", "few", "none"]


def _tiles(kernel: Kernel, threads: int) -> list[Count]:
    """A call's tiles. Along a free axis they shrink, so that the tasks are even and every thread gets as many."""
    tiles, counts = [], [-(-extent // tile) for extent, tile in kernel.grid]
    for number, ((extent, tile), granule) in enumerate(zip(kernel.grid, granules_of(kernel), strict=True)):
        if granule < tile:
            others = prod(counts[:number] + counts[number + 1 :])
            tasks = aligned(counts[number], -(-threads // others))
            tile = largest(aligned(-(-extent // tasks), granule), granule)
        tiles.append(tile)
    return tiles


def _tiles_in_order(number: int, kernel: Kernel) -> Iterator[str]:
    """A task that takes all the tiles along the grid's last axis."""
    extent, tile = kernel.grid[-1]
    yield f"define internal void @task{number}(ptr %frame, i64 %task, i64 %thread) nounwind {{"
    yield from (
        "entry:",
        f"%first = mul i64 %task, {-(-extent // tile)}",
        f"%end = add i64 %first, {-(-extent // tile)}",
    )
    yield from ("br label %next", "next:", "%tile = phi i64 [%first, %entry], [%later, %next]")
    yield from (f"call void @tile{number}(ptr %frame, i64 %tile, i64 %thread)", "%later = add i64 %tile, 1")
    yield from ("%more = icmp ult i64 %later, %end", "br i1 %more, label %next, label %done", "done:", "ret void", "}")


class _EntryWriter:
    def __init__(
        self, program: Scheduled, cpu: Cpu, placements: Sequence[Placement], entry: Entry, jobs: dict[str, Job]
    ) -> None:
        self.entry, self.jobs, self.tensors = entry, jobs, EntryTensors(program, placements, entry)
        self.declarations = {"declare void @launch(ptr, ptr, i64)": None}
        self.cpu, self.threads, self.symbols = cpu, program.threads, symbols_for(entry)
        # What each call works out from its free sizes before any kernel runs, with its place in the frame's table.
        self.derived: dict[Count, int] = {}
        self.serials = count()

    def size(self, size: Count, lines: list[str]) -> str:
        """A size as an operand, once these lines have loaded it."""
        if not is_free(size):
            return str(size)
        name, place = f"%size{next(self.serials)}", self.derived.setdefault(size, len(self.derived))
        lines += [f"{name}.at = getelementptr i64, ptr %derived, i64 {place}", f"{name} = load i64, ptr {name}.at"]
        return name

    def derive(self, symbol: str) -> str:
        """The module that fills that table."""
        out = CpuEmitter(self.cpu, 1)
        for number, free in enumerate(self.symbols):
            place = out.emit(f"getelementptr i64, ptr %sizes, i64 {number}", DType.I64, kind="ptr")
            out.sizes[free.name] = out.emit(f"load i64, {place}", DType.I64)
        for size, number in self.derived.items():
            place = out.emit(f"getelementptr i64, ptr %derived, i64 {number}", DType.I64, kind="ptr")
            out.effect(f"store {out.constant(DType.I64, size)}, {place}")
        return out.module(f"{symbol}_sizes", ["ptr %sizes", "ptr %derived"])

    def address(self, tensor: Ref) -> Iterator[str]:
        space, offset = self.tensors.places[tensor]
        if space == "port":
            yield f"%at.{tensor} = getelementptr ptr, ptr %port, i64 {offset}"
            yield f"%t.{tensor} = load ptr, ptr %at.{tensor}"
        else:
            operand = self.size(offset, lines := list[str]())
            yield from (*lines, f"%t.{tensor} = getelementptr i8, ptr %{space}, i64 {operand}")

    def calls(self, kernel: Kernel, ragged: Ragged) -> Iterator[str]:
        def stamp(boundary: int) -> Iterator[str]:
            if len(kernel.nests) > 1:
                yield f"call void @stamp(ptr %frame, i64 %thread, i64 {boundary})"

        yield from stamp(0)
        for boundary, nest in enumerate(kernel.nests, 1):
            job, tensors = self.tensors.job(kernel, nest, ragged)
            # Jobs are compared as text, because 0.0 equals -0.0.
            self.jobs[symbol := f"nest_{digest(repr(job).encode())[:16]}"] = job
            arguments = [("ptr", f"%t.{name}") for name in tensors] + [("i64", f"%g{n}") for n in range(len(ragged))]
            arguments += [("i64", task_length(n)) for n, (extent, _) in enumerate(kernel.grid) if is_free(extent)]
            lines: list[str] = []
            arguments += [("i64", self.size(formula(free), lines)) for free in job.symbols]
            yield from lines
            self.declarations[f"declare void @{symbol}({', '.join(kind for kind, _ in arguments)})"] = None
            yield f"call void @{symbol}({', '.join(map(' '.join, arguments))}) ; {nest.stage.name}"
            yield from stamp(boundary)
        yield "ret void"

    def free_axis(self, n: int, extent: Count, tile: Count, granule: int) -> Iterator[str]:
        """Finds a task's start along a free axis of the grid, in granules, and its length."""
        lines: list[str] = []
        tasks, whole, step = (self.size(size, lines) for size in (-(-extent // tile), extent, tile))
        yield from (*lines, f"%place{n} = urem i64 %rest{n + 1}, {tasks}", f"%rest{n} = udiv i64 %rest{n + 1}, {tasks}")
        yield from (f"%start{n} = mul i64 %place{n}, {step}", f"%g{n} = udiv i64 %start{n}, {granule}")
        yield from (f"%left{n} = sub i64 {whole}, %start{n}", f"%short{n} = icmp ult i64 %left{n}, {step}")
        yield f"{task_length(n)} = select i1 %short{n}, i64 %left{n}, i64 {step}"
        yield f"%variant{n} = or i64 %variant{n + 1}, 0"

    def launch(self, n: int, kernel: Kernel) -> Iterator[str]:
        tiles, lines = _tiles(kernel, self.threads), list[str]()
        tasks = prod(-(-extent // tile) for (extent, _), tile in zip(kernel.grid, tiles, strict=True))
        tasks = kernel.tasks if kernel.accumulates else tasks
        operand = self.size(tasks, lines)
        shared = f"call void @launch(ptr %frame, ptr @task{n}, i64 {operand})"
        alone = f"call void @task{n}(ptr %frame, i64 0, i64 0)"
        if not is_free(tasks):
            yield shared if tasks > 1 else alone
            return
        yield from (*lines, f"switch i64 {operand}, label %shared{n} [i64 0, label %ran{n} i64 1, label %alone{n}]")
        yield from (f"shared{n}:", shared, f"br label %ran{n}", f"alone{n}:", alone, f"br label %ran{n}", f"ran{n}:")

    def task(self, number: int, kernel: Kernel) -> Iterator[str]:
        name = f"tile{number}" if kernel.accumulates else f"task{number}"
        yield from _tiles_in_order(number, kernel) if kernel.accumulates else ()
        yield f"define internal void @{name}(ptr %frame, i64 %rest{len(kernel.grid)}, i64 %thread) nounwind {{"
        for space, field in (*_SPACES.items(), ("scratches", Frame.SCRATCH)):
            yield load_word(space, "ptr", field)
        yield from [load_word("derived", "ptr", Frame.DERIVED)] if self.symbols else []
        yield load_word("stride", "i64", Frame.SCRATCH_STRIDE)
        yield from ("%own = mul i64 %stride, %thread", "%scratch = getelementptr i8, ptr %scratches, i64 %own")
        touched = (name for nest in kernel.nests for name in (*(x.tensor for x in nest.stage.loads), nest.stage.name))
        for tensor in dict.fromkeys(touched):
            yield from self.address(tensor)
        # Bit n of the variant says that the task has the short last tile of the grid's axis n.
        yield f"%variant{len(kernel.grid)} = add i64 0, 0"
        tiles, granules = _tiles(kernel, self.threads), granules_of(kernel)
        for n, (extent, tile) in reversed(list(enumerate(kernel.grid))):
            if is_free(extent):
                yield from self.free_axis(n, extent, tiles[n], granules[n])
                continue
            yield f"%g{n} = urem i64 %rest{n + 1}, {-(-extent // tile)}"
            yield f"%rest{n} = udiv i64 %rest{n + 1}, {-(-extent // tile)}"
            yield f"%short{n} = icmp eq i64 %g{n}, {extent // tile}"
            yield f"%bit{n} = select i1 %short{n}, i64 {1 << n}, i64 0"
            yield f"%variant{n} = or i64 %variant{n + 1}, %bit{n}"
        variants = {sum(short << n for n, short in enumerate(ragged)): ragged for ragged in task_shapes(kernel)}
        yield f"switch i64 %variant0, label %case0 [{' '.join(f'i64 {n}, label %case{n}' for n in variants if n)}]"
        for case, ragged in variants.items():
            yield from (f"case{case}:", *self.calls(kernel, ragged))
        yield "}"

    def kernels(self) -> Iterator[str]:
        checks = {check.tensor: number for number, check in enumerate(self.entry.checks, 1)}
        failures = []
        yield from (load_word("arena", "ptr", Frame.ARENA), "br label %kernel0")
        for n, kernel in enumerate(self.entry.kernels):
            yield from (f"kernel{n}: ; {kernel.name!a}", f"%from{n} = icmp sle i64 %first, {n}")
            yield from (f"%until{n} = icmp sgt i64 %last, {n}", f"%wanted{n} = and i1 %from{n}, %until{n}")
            yield from (f"br i1 %wanted{n}, label %run{n}, label %kernel{n + 1}", f"run{n}:")
            yield from self.launch(n, kernel)
            for name in (nest.stage.name for nest in kernel.nests if nest.stage.name in checks):
                yield from (*self.address(name), f"%value.{name} = load i64, ptr %t.{name}")
                yield from (f"%fine.{name} = icmp eq i64 %value.{name}, {NO_FAULT}", f"br label %check.{name}")
                yield from (f"check.{name}:", f"br i1 %fine.{name}, label %passed.{name}, label %done")
                yield f"passed.{name}:"
                failures.append(f"[{checks[name]}, %check.{name}]")
            yield f"br label %kernel{n + 1}"
        end = f"kernel{len(self.entry.kernels)}"
        yield from (f"{end}:", "br label %done", "done:", f"%status = phi i64 {', '.join([f'[0, %{end}]', *failures])}")
        yield from (word("in_call", Frame.IN_CALL), "store atomic i64 0, ptr %in_call monotonic, align 8")
        yield from ("ret i64 %status", "}")

    def prologue(self, symbol: str) -> Iterator[str]:
        yield f"define i64 @{symbol}(ptr %frame, i64 %first, i64 %last) nounwind {{"
        if self.symbols:
            self.declarations[f"declare void @{symbol}_sizes(ptr, ptr)"] = None
            yield from (f"%derived = alloca i64, i64 {len(self.derived)}", load_word("sizes", "ptr", Frame.SIZES))
            yield from (word("table", Frame.DERIVED), "store ptr %derived, ptr %table")
            yield f"call void @{symbol}_sizes(ptr %sizes, ptr %derived)"

    def modules(self, symbol: str) -> list[str]:
        tasks = [line for number, kernel in enumerate(self.entry.kernels) for line in self.task(number, kernel)]
        kernels = list(self.kernels())
        text = "\n".join([*tasks, *self.prologue(symbol), *kernels, _STAMP, *self.declarations, ""])
        return [_INSTRUCTION.sub("  ", text), *([self.derive(symbol)] if self.symbols else [])]


def program_modules(program: Scheduled, cpu: Cpu, placements: Sequence[Placement]) -> list[Module]:
    jobs: dict[str, Job] = {}
    steps = []
    for number, entry in enumerate(program.entries):
        if entry.control:
            steps.append(ControlWriter(program, number).text)
        else:
            steps += _EntryWriter(program, cpu, placements, entry, jobs).modules(f"step_{number}")
    statements = (statement for entry in program.entries for statement in all_of(entry.control))
    sorts = dict.fromkeys((each.dtype, each.descending) for each in statements if isinstance(each, Sort))
    return [
        *(Module(partial(nest_module, symbol, job, cpu), symbol, "few") for symbol, job in jobs.items()),
        *(Module(partial(str, text), text, "none") for text in steps),
        *(Module(partial(sort_module, *kind), f"sort {kind}", "all") for kind in sorts),
        Module(partial(pool_module, cpu), "pool", "few"),
    ]
