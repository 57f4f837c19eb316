"""A kernel's code: its tasks, the loops in which they take turns, and the guard on updates."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.affine import NO_FAULT
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, unflatten
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Tiling
from ocannlc.passes.codegen.common.jobs import EntryTensors, Ragged, task_shapes
from ocannlc.passes.codegen.gpu.access import Buffer, in_shared
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.functions import GpuPrinter
from ocannlc.passes.codegen.gpu.hardware import hardware_functions
from ocannlc.passes.codegen.gpu.nests import PlainNest
from ocannlc.passes.codegen.gpu.products import StagedProduct
from ocannlc.passes.codegen.gpu.resident import write_resident_task
from ocannlc.passes.codegen.gpu.turns import growing, needed_turns, starting
from ocannlc.passes.common.staging import as_staged


def _write_tile(nest: PlainNest | StagedProduct, number: Index) -> None:
    nest.write(dict(zip(nest.counts, unflatten(number, list(nest.counts.values())), strict=True)))


class KernelWriter:
    """`tensors` are those that its launch passes, to which it adds its own."""

    def __init__(
        self,
        gpu: Gpu,
        definitions: dict[str, str],
        entry: Entry,
        known: EntryTensors,
        kernel: Kernel,
        tensors: list[Ref],
    ) -> None:
        self.entry, self.known, self.kernel = entry, known, kernel
        self.nests = [nest for nest in kernel.nests if nest.stage.type.cells]
        scratch = [nest for nest in self.nests if nest.storage.space == "scratch"]
        ends = (nest.storage.offset + kernel.stored_bytes(nest) for nest in scratch if not kernel.is_resident)
        self.out = out = GpuPrinter(gpu, definitions, kernel.threads, max(ends, default=0))
        out.hardware = hardware_functions(kernel, gpu)
        if kernel.is_resident:
            # These only name their stages, and never reach the code.
            self.buffers = {x.stage.name: Buffer(out, f"held {x.stage.name}", x.stage.dtype, True) for x in scratch}
        else:
            self.buffers = {nest.stage.name: in_shared(out, nest.stage.dtype, nest.storage.offset) for nest in scratch}
        # An update and its weight are one pointer, so no two parameters overlap where either is written.
        self.outputs = {known.updated.get(nest.stage.name, nest.stage.name) for nest in self.nests}
        self.tensors = tensors

    def buffer(self, tensor: Ref) -> Buffer:
        tensor = self.known.updated.get(tensor, tensor)
        if 0 in self.known.slots[tensor].shape:
            return Buffer(self.out, "", self.known.slots[tensor].dtype)
        if tensor not in self.buffers:
            self.tensors += [] if tensor in self.tensors else [tensor]
            pointer = f"t{self.tensors.index(tensor)}"
            self.buffers[tensor] = Buffer(self.out, pointer, self.known.slots[tensor].dtype)
        return self.buffers[tensor]

    def body_of(self, nest: Nest, origins: Sequence[Index], ragged: Ragged) -> GpuBody:
        """A nest that is computed for each turn has the turn as its last origin."""
        job, tensors = self.known.job(*self.kernel.in_one_turn(nest), (*ragged, False)[: len(origins)])
        buffers = {slot: self.buffer(tensor) for (slot, _), tensor in zip(job.slots, tensors, strict=True)}
        if nest.blocking and nest.blocking.depth and nest.tiling.across:
            job = replace(job, stage=as_staged(job.stage, job.tiling, nest.blocking))
        return GpuBody(self.out, job, buffers, origins)

    def writer(self, nest: Nest, origins: Sequence[Index], ragged: Ragged) -> PlainNest | StagedProduct:
        assert nest.blocking is not None
        body = self.body_of(nest, origins, ragged)
        if not nest.blocking.depth:
            return PlainNest(body, nest.blocking)
        tiling = Tiling(nest.tiling.across, 1, nest.tiling.down)
        riders = [self.body_of(replace(rider, tiling=tiling), origins, ragged) for rider in self.kernel.riders]
        return StagedProduct(body, nest.blocking, riders)

    def nest(self, nest: Nest, origins: Sequence[Index], ragged: Ragged) -> None:
        out = self.out
        with out.own_shared(), out.scope():
            writer = self.writer(nest, origins, ragged)
            count, before = prod(writer.counts.values()), out.shared(0, 1)
            with out.loop(count) as tile:
                _write_tile(writer, tile)
                if count > 1 and out.shared(0, 1) > before:
                    # The next tile uses the same shared memory.
                    out.barrier()

    def turns(self, loop: Sequence[Nest], origins: Sequence[Index], ragged: Ragged) -> None:
        """Each total starts empty and takes in every turn, but for those that a mask hides from the whole task."""
        out, count, totals = self.out, loop[0].stage.shape[0], [nest for nest in loop if not nest.is_per_turn]
        with out.scope():
            for total in totals:
                self.nest(starting(total), origins, ragged)
            bodies = [self.body_of(replace(total, tiling=Tiling()), origins, ragged) for total in totals]
            first, most = needed_turns(bodies, count)
            with out.loop(count, most, unroll=1) as number:
                turn = out.clamped(first + number, count)
                for nest in (nest for nest in loop if nest.is_per_turn):
                    self.nest(nest, [*origins, turn], ragged)
                    out.barrier()
                for total in totals:
                    self.nest(growing(total), origins, ragged)
                out.barrier()

    def task(self, origins: Sequence[Index], ragged: Ragged) -> None:
        out, loops = self.out, [loop for loop in self.kernel.loops() if loop[0].stage.type.cells]
        if self.kernel.is_resident:
            write_resident_task(out, self.kernel, lambda nest, turn: self.body_of(nest, [*origins, *turn], ragged))
            return
        for number, loop in enumerate(loops, 1):
            if loop[0].turn:
                self.turns(loop, origins, ragged)
            else:
                self.nest(loop[0], origins, ragged)
            if later := [nest for rest in loops[number:] for nest in rest]:
                is_local = all(nest.storage.space == "scratch" for nest in loop)
                only_scratch = is_local and all(nest.storage.space != "weight" for nest in later)
                out.barrier(only_scratch)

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
        if not grid and len(self.nests) == 1 + len(self.kernel.riders):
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
