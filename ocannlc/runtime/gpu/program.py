"""An object, loaded on a device. A call makes one copy each way: its inputs, and its outputs and checks.

A call's kernels are recorded once and then replayed. An array that is on the device already is not copied: the kernels
that use it are pointed at it.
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
# Kernels read and write vectors of so many bytes.
_ALIGNMENT = 16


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
    spaces: dict[str, Buffer]
    inputs: Ports
    outputs: Ports
    # The setup kernels, and then those of each call by number. One with no blocks is left out: drivers refuse it.
    setup: list[Kernel]
    kernels: dict[int, Kernel]
    checks: list[tuple[int, int, str]]
    updated: frozenset[Ref]
    # Where the kernels now find each port, and the kernels that use it.
    places: list[Place]
    users: list[list[int]]
    replay: Callable[[], None] | None = None

    def arguments(self, position: int) -> list[Place]:
        wanted = self.plan.launches[position].arguments
        return [self.places[at] if space == "port" else (self.spaces[space], at) for space, at in wanted]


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
    def _turn(self, stream: int | None = None) -> Iterator[None]:
        require_same_process(self._unit.program.target.backend)
        with self._lock, self._driver.current():
            if isinstance(self._driver, GraphDriver):
                self._driver.use_stream(stream)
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
        updated, places = frozenset(u.weight for u in self.entries[number].updates), inputs.places + outputs.places
        checks, users = _checks_in_running_order(plan), [list[int]() for _ in places]
        variant = _Variant(plan, spaces, inputs, outputs, [], {}, checks, updated, places, users)
        for position, launch in enumerate(plan.launches):
            if not launch.blocks:
                continue
            kernel = self._driver.bind(self._module, launch, variant.arguments(position))
            if plan.kernels[position].setup:
                variant.setup.append(kernel)
                continue
            variant.kernels[position] = kernel
            for port in (at for space, at in launch.arguments if space == "port"):
                users[port].append(position)
        return variant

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

    @property
    def _shared_device(self) -> tuple[int, int]:
        """As DLPack names it."""
        return DEVICE_TYPES[self.device.gpu.backend], self.device.number

    def _enter(self, number: int, inputs: Sequence[Array | int], results: Sequence[int] = ()) -> _Variant:
        """Readies the kernels for a call. An `int` is an address on the device, and so is each of the `results`."""
        variant, driver = self._variants[number], self._driver
        ports, places = variant.inputs, variant.inputs.places + variant.outputs.places
        ports.upload({n: given for n, given in enumerate(inputs) if not isinstance(given, int)})
        for n, given in enumerate(inputs):
            if isinstance(given, int) and ports.sizes[n]:
                if given % _ALIGNMENT:
                    driver.copy(places[n], (given, 0), ports.sizes[n])
                else:
                    places[n] = given, 0
        places[len(inputs) : len(inputs) + len(results)] = ((address, 0) for address in results)
        if places != variant.places:
            assert isinstance(driver, GraphDriver)
            moved = (n for n, place in enumerate(places) if place != variant.places[n])
            positions, variant.places = {position for n in moved for position in variant.users[n]}, places
            for position in positions:
                driver.redirect(variant.kernels[position], variant.arguments(position))
        if number not in self._prepared:
            driver.queue(variant.setup, ())
            self._prepared.add(number)
        self._stale |= variant.updated
        return variant

    def _finish(self, checks: Sequence[tuple[int, int, str]]) -> None:
        """Wait for the device, and raise the first fault."""
        values = np.empty(len(checks), np.int64)
        for position, (_, offset, _) in enumerate(checks):
            self._download((self._arena, offset), values[position : position + 1])
        self._driver.wait()
        _raise_first_fault(values, checks)

    def _start(self, variant: _Variant) -> None:
        """Queues the kernels, and then the copies that gather the checks' cells."""
        if variant.replay is None:
            (buffer, start), size = variant.outputs.places[-1], DType.I64.size
            copies = [((buffer, start + n * size), (self._arena, x[1]), size) for n, x in enumerate(variant.checks)]
            variant.replay = self._driver.record([*variant.kernels.values()], copies)
        variant.replay()

    def _end(self, variant: _Variant, first: int) -> None:
        """Fetches the results from this one on, of which the last holds the checks, and raises the first fault."""
        variant.outputs.download(first)
        self._driver.wait()
        if variant.checks:
            _raise_first_fault(variant.outputs.on_host[-1], variant.checks)

    def _fetched(self, number: int) -> dict[str, Array]:
        ports = self._variants[number].outputs
        return {port.name: ports.copy_of(n) for n, port in enumerate(self.entries[number].outputs)}

    def _new_array(self, variant: int, output: int) -> DeviceArray:
        assert isinstance(self._driver, GraphDriver)
        port, size = self.entries[variant].outputs[output], self._variants[variant].outputs.sizes[output]
        spare = self._spare[variant, output]
        memory = spare.pop() if spare else self._driver.allocate_apart(max(size, 1))
        array = DeviceArray(port.shape, port.dtype, self._shared_device, memory.address, memory)
        weakref.finalize(array, spare.append, memory)
        return array

    def _addressed(self, variant: int, inputs: Sequence[Array | DeviceArray]) -> list[Array | int]:
        """The inputs, with the address of each that is on the device, once the work that others have queued is done."""
        if resident := {n: given for n, given in enumerate(inputs) if isinstance(given, DeviceArray)}:
            if not isinstance(self._driver, GraphDriver):
                raise UnsupportedError("only the cuda and hip back ends take arrays that are on a GPU")
            if astray := [n for n, given in resident.items() if given.device != self._shared_device]:
                name = self.entries[variant].inputs[astray[0]].name
                raise InputError(f"the input {name} is on another GPU than {self.device.title}")
            self._driver.wait_for_others()
        return [given.address if isinstance(given, DeviceArray) else given for given in inputs]

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array | DeviceArray]) -> dict[str, Any]:
        """If any input is on the device, the outputs stay there."""
        with self._turn():
            given = self._addressed(variant, inputs)
            staying = self.entries[variant].outputs if any(isinstance(each, int) for each in given) else ()
            results = {port.name: self._new_array(variant, n) for n, port in enumerate(staying)}
            self._start(chosen := self._enter(variant, given, [array.address for array in results.values()]))
            self._end(chosen, len(results))
            return results or self._fetched(variant)

    def run_at(
        self, shapes: Sequence[Shape], addresses: Sequence[int], new: Callable[[int, Shape], int], stream: int
    ) -> None:
        """Queues a call on the caller's memory and stream. `new` gives each output's address, which must be aligned.

        It waits only if it has checks to read.
        """
        number = self.fit(self.variants, shapes)[0]
        results = [new(n, port.shape) for n, port in enumerate(self.entries[number].outputs)]
        with self._turn(stream):
            self._start(chosen := self._enter(number, addresses, results))
            if chosen.checks:
                self._end(chosen, len(results))

    def time_kernels(self, variant: int, inputs: Sequence[Array]) -> list[float]:
        with self._turn():
            chosen = self._enter(variant, self._addressed(variant, inputs))
            seconds = dict(zip(chosen.kernels, self._driver.time(list(chosen.kernels.values())), strict=True))
            self._finish(chosen.checks)
        # A device's clock may not tick in a short kernel, and callers divide by these.
        numbers = (number for number, kernel in enumerate(chosen.plan.kernels) if not kernel.setup)
        return [max(seconds.get(number, 0), _SHORTEST_SECONDS) for number in numbers]

    def _read_kept(self, number: int, kept: Kept) -> Array:
        entry, layout = self.entries[number], kept.place.layout
        if kept.space == "output":
            place = self._variants[number].outputs.places[[port.name for port in entry.outputs].index(kept.target)]
        elif kept.space == "weight":
            placement = self.places[Ref(kept.target)]
            place, layout = (self._weights, placement.offset), placement.layout
        else:
            place = self._variants[number].spaces[kept.space], kept.place.offset
        self._download(place, cells := np.empty(_size(kept, layout), np.uint8))
        self._driver.wait()
        return fetch(kept, Placement(0, layout), cells.data)

    def watch(self, variant: int, inputs: Sequence[Array], see: Callable[[Kept, Array], None]) -> dict[str, Array]:
        with self._turn():
            chosen = self._enter(variant, self._addressed(variant, inputs))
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
