"""A kernel's function and its launch: the arguments, the grid, shared memory, and the guard on updates."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Literal

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.affine import NO_FAULT
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, unflatten
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest
from ocannlc.passes.codegen.common.jobs import EntryTensors, Ragged, task_shapes
from ocannlc.passes.codegen.gpu.access import Buffer, in_shared
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.functions import GpuPrinter
from ocannlc.passes.codegen.gpu.nests import PlainNest
from ocannlc.passes.codegen.gpu.products import StagedProduct
from ocannlc.passes.common.staging import as_staged

Place = tuple[Literal["weight", "constant", "arena", "port"], int]

_MOST_BLOCKS = (1 << 31) - 1
_NAME = "KERNEL"


def _write_tile(nest: PlainNest | StagedProduct, number: Index) -> None:
    nest.write(dict(zip(nest.counts, unflatten(number, list(nest.counts.values())), strict=True)))


class KernelWriter:
    def __init__(self, gpu: Gpu, definitions: dict[str, str], entry: Entry, known: EntryTensors, kernel: Kernel):
        self.entry, self.known, self.kernel = entry, known, kernel
        self.nests = [nest for nest in kernel.nests if nest.stage.type.cells]
        scratch = [nest for nest in self.nests if nest.storage.space == "scratch"]
        ends = (nest.storage.offset + kernel.stored_bytes(nest) for nest in scratch)
        self.out = out = GpuPrinter(gpu, definitions, kernel.threads, max(ends, default=0))
        self.buffers = {nest.stage.name: in_shared(out, nest.stage.dtype, nest.storage.offset) for nest in scratch}
        # An update and its weight are one pointer, so no two parameters overlap where either is written.
        self.outputs = {known.updated.get(nest.stage.name, nest.stage.name) for nest in self.nests}
        self.tensors: list[Ref] = []

    def buffer(self, tensor: Ref) -> Buffer:
        tensor, space = self.known.updated.get(tensor, tensor), self.out.dialect.global_space
        if 0 in self.known.slots[tensor].shape:
            return Buffer(self.out, "", self.known.slots[tensor].dtype, space)
        if tensor not in self.buffers:
            self.buffers[tensor] = Buffer(self.out, f"t{len(self.tensors)}", self.known.slots[tensor].dtype, space)
            self.tensors.append(tensor)
        return self.buffers[tensor]

    def writer(self, nest: Nest, origins: Sequence[Index], ragged: Ragged) -> PlainNest | StagedProduct:
        job, tensors = self.known.job(self.kernel, nest, ragged)
        buffers = {slot: self.buffer(tensor) for (slot, _), tensor in zip(job.slots, tensors, strict=True)}
        assert nest.blocking is not None
        if not nest.blocking.depth:
            return PlainNest(GpuBody(self.out, job, buffers, origins), nest.blocking)
        job = replace(job, stage=as_staged(job.stage, job.tiling, nest.blocking))
        return StagedProduct(GpuBody(self.out, job, buffers, origins), nest.blocking)

    def task(self, origins: Sequence[Index], ragged: Ragged) -> None:
        out = self.out
        for nest in self.nests:
            with out.nest():
                writer = self.writer(nest, origins, ragged)
                count, before = prod(writer.counts.values()), out.shared(0, 1)
                with out.loop(count) as tile:
                    _write_tile(writer, tile)
                    if count > 1 and out.shared(0, 1) > before:
                        # The next tile uses the same shared memory.
                        out.barrier()
            if nest is not self.nests[-1]:
                later = self.nests[self.nests.index(nest) + 1 :]
                only_scratch = nest.storage.space == "scratch" and all(n.storage.space != "weight" for n in later)
                out.line(out.dialect.barrier if only_scratch else out.dialect.global_barrier)

    def guard_updates(self) -> None:
        """Only the stores wait for the checks. Returning early would stall the loads, and put barriers in a branch."""
        weights = [self.known.updated[nest.stage.name] for nest in self.nests if nest.storage.space == "weight"]
        if weights and (checks := self.entry.checks):
            no_fault = self.out.constant(DType.I64, NO_FAULT)
            tests = (f"({self.buffer(check.tensor).pointer}[0] == {no_fault})" for check in checks)
            passed = self.out.now(DType.BOOL, " & ".join(tests))
            self.buffers.update({weight: replace(self.buffer(weight), writable=passed.text) for weight in weights})

    def body(self) -> int:
        """Writes the code, and gives the number of blocks."""
        out, grid = self.out, self.kernel.grid
        if not self.nests:
            return 0
        self.guard_updates()
        if not grid and len(self.nests) == 1:
            writer = self.writer(self.nests[0], (), ())
            _write_tile(writer, axis("bid", count := prod(writer.counts.values())))
            return count
        counts = [-(-extent // tile) for extent, tile in grid]
        at = unflatten(axis("bid", prod(counts)), counts)
        if not out.dialect.branches_for_short_tasks:
            self.task([number * tile for number, (_, tile) in zip(at, grid, strict=True)], (False,) * len(grid))
            return prod(counts)
        for ragged in task_shapes(self.kernel):
            tests, origins = [], []
            for number, (extent, tile), last in zip(at, grid, ragged, strict=True):
                tests += [f"{out.index(number)} {'==' if last else '<'} {extent // tile}"] if extent % tile else []
                whole = ZERO + extent // tile if last else out.axis(out.index(number), extent // tile)
                origins.append(whole * tile)
            with out.when(" && ".join(tests)):
                self.task(origins, ragged)
        return prod(counts)

    def signature(self) -> tuple[tuple[Place, ...], list[str], list[str]]:
        """The launch's arguments, the parameters, and the declarations that make the tensors' pointers of them."""
        dialect, places = self.out.dialect, [self.known.places[tensor] for tensor in self.tensors]
        cells = {tensor: self.out.cell_type(self.known.slots[tensor].dtype) for tensor in self.tensors}
        kinds = [cell if tensor in self.outputs else f"const {cell}" for tensor, cell in cells.items()]
        # Threads of a block read what others wrote, which a compiler may reorder if it is promised no other pointer.
        reread = {load.tensor for nest in self.nests for load in nest.stage.loads} if len(self.nests) > 1 else set()
        restricts = ["" if tensor in reread & self.outputs else f"{dialect.restrict} " for tensor in self.tensors]
        given = [{"name": f"t{n}", "type": kind, "restrict": restricts[n]} for n, kind in enumerate(kinds)]
        derived = []
        if len(places) > dialect.most_parameters:
            parts = [((space, at), 0) if space == "port" else ((space, 0), at) for space, at in places]
            places = list(dict.fromkeys(base for base, _ in parts))
            given = [{"name": f"s{n}", "type": "u8", "restrict": ""} for n in range(len(places))]
            for n, (kind, (base, offset)) in enumerate(zip(kinds, parts, strict=True)):
                pointer = f"{dialect.global_space}{kind}*"
                derived.append(f"{pointer} const t{n} = ({pointer})(s{places.index(base)} + {offset});")
        parameters = [dialect.parameter.format(number=n, **fields) for n, fields in enumerate(given)]
        return tuple(places), parameters, [*(dialect.pointer.format(**f) for f in given if dialect.pointer), *derived]

    def written(self) -> tuple[str, Launch]:
        out, dialect, blocks = self.out, self.out.dialect, self.body()
        if not blocks:
            return "", Launch("", 0, out.threads, 0, ())
        arguments, parameters, pointers = self.signature()
        for what, needed, most in (
            ("blocks", blocks, _MOST_BLOCKS),
            ("bytes of shared memory", out.shared_bytes, out.gpu.shared_bytes),
            ("buffers", len(arguments), dialect.most_parameters),
        ):
            if needed > most:
                limit = f"{out.gpu.backend} allows {most} here"
                raise UnsupportedError(f"the kernel {self.kernel.name} needs {needed} {what}, and {limit}")
        supplied = out.shared_bytes if out.shared_bytes > dialect.most_declared_bytes else 0
        shared = dialect.supplied_array if supplied else dialect.shared_array.format(bytes=out.shared_bytes)
        numbers = f"const i32 tid = (i32){dialect.thread}, bid = (i32){dialect.block};"
        start = [*([shared] if out.shared_bytes else []), *pointers, numbers]
        head = dialect.kernel.format(name=_NAME, threads=out.threads, parameters=", ".join(parameters))
        text = "\n".join([f"{head} {{", *(f"  {line}" for line in start), *out.finish(), "}"])
        symbol = f"kernel_{digest(text.encode())[:16]}"
        launch = Launch(symbol, blocks, out.threads, supplied, arguments)
        return text.replace(_NAME, symbol, 1), launch
