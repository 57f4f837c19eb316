"""An object, loaded on a device. A call makes one copy each way: its inputs, and its outputs and checks.

Every buffer keeps its address for the program's life, so a call's kernels are recorded once and then replayed.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ocannlc.formats.errors import InputError, UnsupportedError
from ocannlc.formats.ir.affine import NO_FAULT
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.objects import Kept, Object, Placement, Plan
from ocannlc.formats.ir.program import Port, Shape, Weight, fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.tensors.weights import Array, fetch
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.gpu.devices import choose_device, is_inherited, open_driver, require_same_process
from ocannlc.runtime.gpu.dlpack import DEVICE_TYPES, DeviceArray, TakesDeviceArrays
from ocannlc.runtime.gpu.driver import Buffer, Device, GraphDriver, Kernel, Memory, Place
from ocannlc.runtime.gpu.ports import Block, Ports, bytes_for

_SHORTEST_SECONDS = 1e-9
_MOST_SPARE = 2


def _size(tensor: Weight | Kept, layout: Layout) -> int:
    return layout.cells(tensor.shape) * tensor.dtype.size


def _checks_in_running_order(plan: Plan) -> list[tuple[int, int, str]]:
    """Each one's kernel, offset and message. A check's cell is not used again, so it is the last stage there."""
    kernels = {kept.place.offset: kept.kernel for kept in plan.kept if kept.space == "arena" and prod(kept.shape) == 1}
    return sorted(((kernels[offset], offset, message) for offset, message in plan.checks), key=lambda check: check[0])


def _cells_of_checks(plan: Plan) -> Port:
    """They are gathered behind the outputs."""
    return Port("", Ref(""), DType.I64, (len(plan.checks),), "")


def _raise_first_fault(values: Array, checks: Sequence[tuple[int, int, str]]) -> None:
    for value, (_, _, message) in zip(values.tolist(), checks, strict=True):
        if value != NO_FAULT:
            raise fault(message, value)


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
    inputs: Ports
    outputs: Ports
    # The setup kernels, and then those of each call by number. One with no blocks is left out: drivers refuse it.
    setup: list[Kernel]
    kernels: dict[int, Kernel]
    checks: list[tuple[int, int, str]]
    updated: frozenset[Ref]
    replay: Callable[[], None] | None = None


class GpuProgram(TakesDeviceArrays, CompiledProgram):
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
        pairs = zip(self.entries, program.plans, strict=True)
        self._results = [(*entry.outputs, _cells_of_checks(plan)) for entry, plan in pairs]
        ports = [max(bytes_for(entry.inputs) for entry in self.entries), max(map(bytes_for, self._results))]
        arena = max(plan.arena_bytes for plan in program.plans)
        constants = [plan.constant_bytes for plan in program.plans]
        needs = {"weights": [program.weight_bytes], "arena": [arena], "constants": constants, "ports": ports}
        self.device.require_room(needs)

        self._stale: set[Ref] = set()
        # By variant and output, the memory of those that stayed on the device and have been dropped since.
        self._spare = defaultdict[tuple[int, int], deque[Memory]](partial(deque, maxlen=_MOST_SPARE))
        self._host_weights = np.frombuffer(unit.weights, np.uint8)
        self._driver = open_driver(self.device)
        with self._turn():
            self._weights, self._arena = self._allocate(program.weight_bytes), self._allocate(arena)
            self._blocks = [Block(self._driver, size) for size in ports]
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
        inputs, outputs = map(Ports, self._blocks, (self.entries[number].inputs, self._results[number]))
        ports, bound = [each.place(n) for each in (inputs, outputs) for n in range(len(each.sizes))], {}
        for position, launch in enumerate(plan.launches):
            places = [ports[at] if space == "port" else (spaces[space], at) for space, at in launch.arguments]
            if launch.blocks:
                bound[position] = self._driver.bind(self._module, launch, places)
        setup = [bound.pop(position) for position in list(bound) if plan.kernels[position].setup]
        updated = frozenset(update.weight for update in self.entries[number].updates)
        return _Variant(
            plan, spaces["constant"], inputs, outputs, setup, bound, _checks_in_running_order(plan), updated
        )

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

    def _shared_device(self) -> tuple[int, int]:
        """As DLPack names it, once the work that others have queued there is done."""
        if not isinstance(self._driver, GraphDriver):
            raise UnsupportedError("only the cuda and hip back ends take arrays that are on a GPU")
        self._driver.wait_for_others()
        return DEVICE_TYPES[self.device.gpu.backend], self.device.number

    def _copy(self, to: Place, source: Place, size: int) -> None:
        if size:
            self._driver.copy(to, source, size)

    def _begin(self, number: int) -> _Variant:
        variant = self._variants[number]
        if number not in self._prepared:
            for kernel in variant.setup:
                self._driver.launch(kernel)
            self._prepared.add(number)
        self._stale |= variant.updated
        return variant

    def _enter(self, number: int, inputs: Sequence[Array | DeviceArray]) -> _Variant:
        ports, resident = self._variants[number].inputs, {n: x for n, x in enumerate(inputs) if type(x) is DeviceArray}
        device = self._shared_device() if resident else None
        if astray := [self.entries[number].inputs[n].name for n, x in resident.items() if x.device != device]:
            raise InputError(f"the input {astray[0]} is on another GPU than {self.device.title}")
        if staged := [n for n in range(len(inputs)) if n not in resident]:
            for n in staged:
                ports.on_host(n)[...] = inputs[n]
            ports.upload(staged[0], staged[-1])
        for n, array in resident.items():
            self._copy(ports.place(n), (array.address, 0), ports.sizes[n])
        return self._begin(number)

    def _finish(self, checks: Sequence[tuple[int, int, str]]) -> None:
        """Wait for the device, and raise the first fault."""
        values = np.empty(len(checks), np.int64)
        for position, (_, offset, _) in enumerate(checks):
            self._download((self._arena, offset), values[position : position + 1])
        self._driver.wait()
        _raise_first_fault(values, checks)

    def _recorded(self, variant: _Variant) -> Callable[[], None]:
        """The kernels, and then the copies that gather the checks' cells."""
        (buffer, start), size = variant.outputs.place(len(variant.outputs.sizes) - 1), DType.I64.size
        steps: list[Callable[[], object]] = [
            partial(self._driver.launch, kernel) for kernel in variant.kernels.values()
        ]
        for position, (_, offset, _) in enumerate(variant.checks):
            steps.append(partial(self._driver.copy, (buffer, start + position * size), (self._arena, offset), size))

        def queue() -> None:
            for step in steps:
                step()

        return self._driver.record(queue) if steps else queue

    def _step(self, variant: _Variant, addresses: Sequence[int] | None) -> None:
        """Runs the kernels. The outputs go to those addresses on the device, or else to pinned memory."""
        outputs, checks = variant.outputs, len(variant.outputs.sizes) - 1
        variant.replay = variant.replay or self._recorded(variant)
        variant.replay()
        for n, address in enumerate(addresses or ()):
            self._copy((address, 0), outputs.place(n), outputs.sizes[n])
        outputs.download(0 if addresses is None else checks)
        self._driver.wait()
        if variant.checks:
            _raise_first_fault(outputs.on_host(checks), variant.checks)

    def _fetched(self, number: int) -> dict[str, Array]:
        outputs = self._variants[number].outputs
        return {port.name: outputs.on_host(n).copy() for n, port in enumerate(self.entries[number].outputs)}

    def _new_array(self, variant: int, output: int) -> DeviceArray:
        assert isinstance(self._driver, GraphDriver)
        port, size = self.entries[variant].outputs[output], self._variants[variant].outputs.sizes[output]
        spare, device = self._spare[variant, output], (DEVICE_TYPES[self.device.gpu.backend], self.device.number)
        memory = spare.pop() if spare else self._driver.allocate_apart(max(size, 1))
        array = DeviceArray(port.shape, port.dtype, device, memory.address, memory)
        weakref.finalize(array, spare.append, memory)
        return array

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array | DeviceArray]) -> dict[str, Any]:
        """If any input is on the device, the outputs stay there."""
        with self._turn():
            chosen = self._enter(variant, inputs)
            if not any(type(array) is DeviceArray for array in inputs):
                self._step(chosen, None)
                return self._fetched(variant)
            results = {port.name: self._new_array(variant, n) for n, port in enumerate(self.entries[variant].outputs)}
            self._step(chosen, [array.address for array in results.values()])
            return results

    def run_at(self, shapes: Sequence[Shape], addresses: Sequence[int], new: Callable[[int, Shape], int]) -> None:
        """One call on device memory that the caller owns. `new` gives the address of each output."""
        number = self.fit(self.variants, shapes)[0]
        results = [new(n, port.shape) for n, port in enumerate(self.entries[number].outputs)]
        with self._turn():
            self._shared_device()
            ports = self._variants[number].inputs
            for n, address in enumerate(addresses):
                self._copy(ports.place(n), (address, 0), ports.sizes[n])
            self._step(self._begin(number), results)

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
            place = self._variants[number].outputs.place([port.name for port in entry.outputs].index(kept.target))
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
            chosen.outputs.download(0)
            self._driver.wait()
            return self._fetched(variant)
