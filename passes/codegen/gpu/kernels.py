"""A kernel's function and its launch: the arguments, the grid, shared memory, and the guard on updates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Literal

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import NO_FAULT
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu, Launch
from ocannlc.formats.ir.index import ZERO, Index, axis, unflatten
from ocannlc.formats.ir.objects import Placement
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled
from ocannlc.passes.codegen.cpu.jobs import job_of, slots_of
from ocannlc.passes.codegen.gpu.access import Buffer, in_shared
from ocannlc.passes.codegen.gpu.body import Evaluator
from ocannlc.passes.codegen.gpu.nests import plain_nest
from ocannlc.passes.codegen.gpu.printer import Printer
from ocannlc.passes.codegen.gpu.products import staged_product

Place = tuple[Literal["weight", "constant", "arena", "port"], int]
Tiles = tuple[int, Callable[[Index], None]]
"""How many tiles a nest has, and what writes the code that a block runs for one of them."""

_MOST_BLOCKS = (1 << 31) - 1
_NAME = "KERNEL"


@frozen
class Function:
    """A kernel's text, and the definitions that must come before it."""

    text: str
    definitions: Mapping[str, str]


def _tiles(values: Evaluator, blocking: Blocking) -> Tiles:
    if blocking.depth:
        return staged_product(values, blocking)
    return plain_nest(values, blocking)


class EntryWriter:
    def __init__(self, program: Scheduled, gpu: Gpu, placements: Sequence[Placement], entry: Entry) -> None:
        self.gpu, self.entry = gpu, entry
        self.targets = {update.tensor: update.weight for update in entry.updates}
        self.slots = slots_of(program, entry)
        self.places: dict[Ref, Place] = {}
        self.dtypes = {weight.tensor: weight.dtype for weight in program.weights}
        self.dtypes.update((port.tensor, port.dtype) for port in entry.inputs)
        for weight, place in zip(program.weights, placements, strict=True):
            self.places[weight.tensor] = "weight", place.offset
        for _, nest in entry.nests():
            name, storage = nest.stage.name, nest.storage
            self.dtypes[name] = nest.stage.dtype
            if storage.space in ("arena", "constant"):
                self.places[name] = "arena" if storage.space == "arena" else "constant", storage.offset
        self.places.update((port.tensor, ("port", n)) for n, port in enumerate(entry.inputs + entry.outputs))

    def kernel(self, kernel: Kernel) -> tuple[Function, Launch]:
        return _KernelWriter(self, kernel).written()


class _KernelWriter:
    def __init__(self, entry: EntryWriter, kernel: Kernel) -> None:
        self.entry, self.kernel = entry, kernel
        self.nests = [nest for nest in kernel.nests if nest.stage.type.cells]
        scratch = [nest for nest in self.nests if nest.storage.space == "scratch"]
        ends = (nest.storage.offset + kernel.stored_bytes(nest) for nest in scratch)
        self.p = p = Printer(entry.gpu, kernel.threads, max(ends, default=0))
        self.buffers = {nest.stage.name: in_shared(p, nest.stage.dtype, nest.storage.offset) for nest in scratch}
        # An update and its weight are one pointer, so no two parameters overlap where either is written.
        self.outputs = {entry.targets.get(nest.stage.name, nest.stage.name) for nest in self.nests}
        self.tensors: list[Ref] = []

    def buffer(self, tensor: Ref) -> Buffer:
        tensor, space = self.entry.targets.get(tensor, tensor), self.p.dialect.global_space
        if 0 in self.entry.slots[tensor].shape:
            return Buffer("", self.entry.dtypes[tensor], space)
        if tensor not in self.buffers:
            self.buffers[tensor] = Buffer(f"t{len(self.tensors)}", self.entry.dtypes[tensor], space)
            self.tensors.append(tensor)
        return self.buffers[tensor]

    def tiles(self, nest: Nest, origins: Sequence[Index], ragged: tuple[bool, ...]) -> Tiles:
        job, tensors = job_of(self.kernel, nest, self.entry.slots, ragged, self.entry.targets.get(nest.stage.name))
        buffers = {slot: self.buffer(tensor) for (slot, _), tensor in zip(job.slots, tensors, strict=True)}
        assert nest.blocking is not None
        return _tiles(Evaluator(self.p, job, buffers, origins), nest.blocking)

    def task(self, origins: Sequence[Index], ragged: tuple[bool, ...]) -> None:
        p = self.p
        for nest in self.nests:
            with p.nest():
                count, write = self.tiles(nest, origins, ragged)
                before = p.shared(0, 1)
                with p.loop(count) as tile:
                    write(tile)
                    if count > 1 and p.shared(0, 1) > before:
                        # The next tile uses the same shared memory.
                        p.barrier()
            if nest is not self.nests[-1]:
                later = self.nests[self.nests.index(nest) + 1 :]
                only_scratch = nest.storage.space == "scratch" and all(n.storage.space != "weight" for n in later)
                p.line(p.dialect.barrier if only_scratch else p.dialect.global_barrier)

    def guard_updates(self) -> None:
        """Only the stores wait for the checks. Returning early would stall the loads, and put barriers in a branch."""
        weights = [self.entry.targets[nest.stage.name] for nest in self.nests if nest.storage.space == "weight"]
        if weights and (checks := self.entry.entry.checks):
            no_fault = self.p.constant(DType.I64, NO_FAULT)
            passed = self.p.now(
                DType.BOOL, " & ".join(f"({self.buffer(c.tensor).pointer}[0] == {no_fault})" for c in checks)
            )
            self.buffers.update({weight: replace(self.buffer(weight), open=passed.text) for weight in weights})

    def body(self) -> int:
        """Writes the code, and gives the number of blocks."""
        p, grid = self.p, self.kernel.grid
        if not self.nests:
            return 0
        self.guard_updates()
        if not grid and len(self.nests) == 1:
            count, write = self.tiles(self.nests[0], (), ())
            write(axis("bid", count))
            return count
        counts = [-(-extent // tile) for extent, tile in grid]
        at = unflatten(axis("bid", prod(counts)), counts)
        if not p.dialect.branches_for_short_tasks:
            self.task([number * tile for number, (_, tile) in zip(at, grid, strict=True)], (False,) * len(grid))
            return prod(counts)
        for ragged in product(*((False, True) if extent % tile else (False,) for extent, tile in grid)):
            tests, origins = [], []
            for number, (extent, tile), last in zip(at, grid, ragged, strict=True):
                tests += [f"{p.index(number)} {'==' if last else '<'} {extent // tile}"] if extent % tile else []
                whole = ZERO + extent // tile if last else p.axis(p.index(number), extent // tile)
                origins.append(whole * tile)
            with p.when(" && ".join(tests)):
                self.task(origins, ragged)
        return prod(counts)

    def signature(self) -> tuple[tuple[Place, ...], list[str], list[str]]:
        """The launch's arguments, the parameters, and the declarations that make the tensors' pointers of them."""
        dialect, places = self.p.dialect, [self.entry.places[tensor] for tensor in self.tensors]
        kinds = ["const " * (t not in self.outputs) + self.p.cell_type(self.entry.dtypes[t]) for t in self.tensors]
        # Threads of a block read what others wrote, which a compiler may reorder if it is promised no other pointer.
        reread = {load.tensor for nest in self.nests for load in nest.stage.loads} if len(self.nests) > 1 else set()
        given = [
            {"name": f"t{n}", "type": kind, "restrict": f"{dialect.restrict} " * (tensor not in reread & self.outputs)}
            for n, (tensor, kind) in enumerate(zip(self.tensors, kinds, strict=True))
        ]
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

    def written(self) -> tuple[Function, Launch]:
        p, dialect, blocks = self.p, self.p.dialect, self.body()
        if not blocks:
            return Function("", {}), Launch("", 0, p.threads, 0, ())
        arguments, parameters, pointers = self.signature()
        for what, needed, most in (
            ("blocks", blocks, _MOST_BLOCKS),
            ("bytes of shared memory", p.shared_bytes, p.gpu.shared_bytes),
            ("buffers", len(arguments), dialect.most_parameters),
        ):
            if needed > most:
                limit = f"{p.gpu.backend} allows {most} here"
                raise UnsupportedError(f"the kernel {self.kernel.name} needs {needed} {what}, and {limit}")
        supplied = p.shared_bytes if p.shared_bytes > dialect.most_declared_bytes else 0
        shared = dialect.supplied_array if supplied else dialect.shared_array.format(bytes=p.shared_bytes)
        numbers = f"const i32 tid = (i32){dialect.thread}, bid = (i32){dialect.block};"
        start = [*([shared] if p.shared_bytes else []), *pointers, numbers]
        head = dialect.kernel.format(name=_NAME, threads=p.threads, parameters=", ".join(parameters))
        text = "\n".join([f"{head} {{", *(f"  {line}" for line in start), *p.lines, "}"])
        symbol = f"kernel_{digest(text.encode())[:16]}"
        launch = Launch(symbol, blocks, p.threads, supplied, arguments)
        return Function(text.replace(_NAME, symbol, 1), p.definitions), launch
