"""An object, loaded on a device. Only inputs, outputs and checks cross the bus in a call.

Every buffer keeps its address for the program's life, so a call's kernels are recorded once and then replayed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from pathlib import Path

import numpy as np

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.affine import NO_FAULT
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.objects import Kept, Object, Placement, Plan
from ocannlc.formats.ir.program import Weight, fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.weights import Array, fetch
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.gpu.devices import choose_device, is_inherited, open_driver, require_same_process
from ocannlc.runtime.gpu.driver import Buffer, Device, Kernel, Place

_SHORTEST_SECONDS = 1e-9


def _size(tensor: Weight | Kept, layout: Layout) -> int:
    return layout.cells(tensor.shape) * tensor.dtype.size


def _checks_in_running_order(plan: Plan) -> list[tuple[int, int, str]]:
    """Each one's kernel, offset and message. A check's cell is not used again, so it is the last stage there."""
    kernels = {kept.place.offset: kept.kernel for kept in plan.kept if kept.space == "arena" and prod(kept.shape) == 1}
    return sorted(((kernels[offset], offset, message) for offset, message in plan.checks), key=lambda check: check[0])


def _require_fit(program: Object, gpu: Gpu, device: Device) -> None:
    has = device.gpu
    threads = max((launch.threads for plan in program.plans for launch in plan.launches), default=0)
    # A later architecture might run the source, but not by the instructions that its kernels are labelled with.
    if gpu.arch != has.arch:
        problem = f"is for {gpu.arch}, and {device.title} is {has.arch}"
    elif threads > has.most_threads:
        problem = f"has blocks of {threads} threads, and {device.title} allows {has.most_threads}"
    elif gpu.has_f64 and not has.has_f64:
        problem = f"relies on f64, which {device.title} lacks"
    else:
        return
    raise UnsupportedError(f"the object {problem}; compile it again for this device")


@dataclass(slots=True)
class _Variant:
    plan: Plan
    constants: Buffer
    # The setup kernels, and then those of each call by number. One with no blocks is left out: drivers refuse it.
    setup: list[Kernel]
    kernels: dict[int, Kernel]
    checks: list[tuple[int, int, str]]
    updated: frozenset[Ref]
    replay: Callable[[], None] | None = None


class GpuProgram(CompiledProgram):
    """The host keeps a copy of the weights, and fetches one again only if a call may have changed it."""

    device: Device

    def __init__(self, unit: Unit[Object], wanted_device: str, cache: Path) -> None:
        super().__init__(unit, 1, (wanted_device, cache))
        program = unit.program
        assert isinstance(program.target, Gpu)
        if is_inherited(program.target.backend):
            # Its first use will raise the error. Raised while unpickling, that would hang a pool of workers.
            return
        self.device = choose_device(program.target.backend, wanted_device)
        _require_fit(program, program.target, self.device)
        sizes = ([prod(p.shape) * p.dtype.size for p in (*entry.inputs, *entry.outputs)] for entry in self.entries)
        ports = [max(across_variants) for across_variants in zip_longest(*sizes, fillvalue=0)]
        arena = max(plan.arena_bytes for plan in program.plans)
        constants = [plan.constant_bytes for plan in program.plans]
        needs = {"weights": [program.weight_bytes], "arena": [arena], "constants": constants, "ports": ports}
        self.device.require_room(needs)

        self._stale: set[Ref] = set()
        self._host_weights = np.frombuffer(unit.weights, np.uint8)
        self._driver = open_driver(self.device)
        with self._turn():
            self._weights, self._arena = self._allocate(program.weight_bytes), self._allocate(arena)
            self._ports = [self._allocate(size) for size in ports]
            self._upload((self._weights, 0), self._host_weights[: program.weight_bytes])
            self._module = self._driver.load(program.code[0].decode(), program.target, cache)
            self._variants = [self._variant_of(number, plan) for number, plan in enumerate(program.plans)]
            self._driver.wait()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        require_same_process(self._unit.program.target.backend)
        with self._lock, self._driver.current():
            yield

    def _allocate(self, size: int) -> Buffer:
        return self._driver.allocate(max(size, 1))

    def _upload(self, place: Place, array: Array) -> None:
        if array.size:
            self._driver.upload(place, array.reshape(-1).view(np.uint8))

    def _download(self, place: Place, array: Array) -> None:
        if array.size:
            self._driver.download(place, array.reshape(-1).view(np.uint8))

    def _variant_of(self, number: int, plan: Plan) -> _Variant:
        spaces = {"weight": self._weights, "arena": self._arena, "constant": self._allocate(plan.constant_bytes)}
        bound = {}
        for position, launch in enumerate(plan.launches):
            places = [
                (self._ports[at], 0) if space == "port" else (spaces[space], at) for space, at in launch.arguments
            ]
            if launch.blocks:
                bound[position] = self._driver.bind(self._module, launch, places)
        setup = [bound.pop(position) for position in list(bound) if plan.kernels[position].setup]
        updated = frozenset(update.weight for update in self.entries[number].updates)
        return _Variant(plan, spaces["constant"], setup, bound, _checks_in_running_order(plan), updated)

    def _weight_span(self, weight: Weight) -> tuple[Place, Array]:
        """Its place on the device, and its bytes on the host."""
        place = self.places[weight.tensor]
        end = place.offset + _size(weight, place.layout)
        return (self._weights, place.offset), self._host_weights[place.offset : end]

    @contextmanager
    def on_host(self, read: Sequence[Weight], written: Sequence[Weight] = ()) -> Iterator[None]:
        with self._turn():
            for weight in read:
                if weight.tensor in self._stale:
                    self._download(*self._weight_span(weight))
            self._driver.wait()
            self._stale.difference_update(weight.tensor for weight in read)
            yield
            for weight in written:
                self._upload(*self._weight_span(weight))
                self._stale.discard(weight.tensor)
            self._driver.wait()

    def _enter(self, number: int, inputs: Sequence[Array]) -> _Variant:
        variant = self._variants[number]
        if number not in self._prepared:
            for kernel in variant.setup:
                self._driver.launch(kernel)
            self._prepared.add(number)
        for buffer, array in zip(self._ports, inputs, strict=False):
            self._upload((buffer, 0), array)
        self._stale |= variant.updated
        return variant

    def _finish(self, checks: Sequence[tuple[int, int, str]]) -> None:
        """Wait for the device, and raise the first fault."""
        values = np.empty(len(checks), np.int64)
        for position, (_, offset, _) in enumerate(checks):
            self._download((self._arena, offset), values[position : position + 1])
        self._driver.wait()
        for value, (_, _, message) in zip(values.tolist(), checks, strict=True):
            if value != NO_FAULT:
                raise fault(message, value)

    def _results(self, number: int, checks: Sequence[tuple[int, int, str]]) -> dict[str, Array]:
        entry = self.entries[number]
        results = {port.name: np.empty(port.shape, port.dtype.numpy) for port in entry.outputs}
        for buffer, array in zip(self._ports[len(entry.inputs) :], results.values(), strict=False):
            self._download((buffer, 0), array)
        self._finish(checks)
        return results

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array]) -> dict[str, Array]:
        with self._turn():
            chosen = self._enter(variant, inputs)
            chosen.replay = chosen.replay or self._driver.record(list(chosen.kernels.values()))
            chosen.replay()
            return self._results(variant, chosen.checks)

    def time_kernels(self, variant: int, inputs: Sequence[Array]) -> list[float]:
        with self._turn():
            chosen = self._enter(variant, inputs)
            seconds = dict(zip(chosen.kernels, self._driver.time(list(chosen.kernels.values())), strict=True))
            self._finish(chosen.checks)
        # A device's clock may not tick in a short kernel, and callers divide by these.
        numbers = (number for number, kernel in enumerate(chosen.plan.kernels) if not kernel.setup)
        return [max(seconds.get(number, 0), _SHORTEST_SECONDS) for number in numbers]

    def _read_kept(self, number: int, kept: Kept) -> Array:
        entry, layout = self.entries[number], kept.place.layout
        if kept.space == "output":
            place = self._ports[len(entry.inputs) + [port.name for port in entry.outputs].index(kept.target)], 0
        elif kept.space == "weight":
            placement = self.places[Ref(kept.target)]
            place, layout = (self._weights, placement.offset), placement.layout
        else:
            place = self._arena if kept.space == "arena" else self._variants[number].constants, kept.place.offset
        self._download(place, cells := np.empty(_size(kept, layout), np.uint8))
        self._driver.wait()
        return fetch(kept, Placement(0, layout), cells.data)

    def watch(self, variant: int, inputs: Sequence[Array], see: Callable[[Kept, Array], None]) -> dict[str, Array]:
        with self._turn():
            chosen = self._enter(variant, inputs)
            for number in range(len(chosen.plan.kernels)):
                if number in chosen.kernels:
                    self._driver.launch(chosen.kernels[number])
                self._finish([check for check in chosen.checks if check[0] == number])
                for kept in chosen.plan.kept:
                    if kept.kernel == number:
                        see(kept, self._read_kept(variant, kept))
            return self._results(variant, ())
