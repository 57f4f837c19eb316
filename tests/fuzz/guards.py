"""Compiles and loads a schedule so that every tensor lies between pages that fault on any access.

A tensor starts just after one, or else ends as near to the next as its alignment allows. The rest of its
pages is poisoned, which shows a stray write, and a stray read whose value is used.
"""

import ctypes
import mmap
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from ocannlc import driver
from ocannlc.formats.ir import objects
from ocannlc.formats.ir.calls import shown_sizes
from ocannlc.formats.ir.indexing.symbolic import value_at
from ocannlc.formats.ir.objects import Frame, Placement, Variable
from ocannlc.formats.ir.scheduled import Entry, aligned
from ocannlc.formats.tensors.memory import address_of
from ocannlc.passes import codegen
from ocannlc.runtime import native, variables
from ocannlc.runtime.gpu.ports import Ports
from ocannlc.runtime.gpu.program import GpuProgram
from tests.support.gpu.dialects import load_object
from tests.support.gpu.emulated import Emulator
from tests.support.schedules import with_kernels

PAGE = mmap.PAGESIZE
POISON = 0xFF  # NaN, in every float type.


def _forbid(address):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 0) == 0


def _fenced(size):
    """Whole pages, between two guards."""
    block = memoryview(mmap.mmap(-1, aligned(size, PAGE) + 2 * PAGE))
    for offset in (0, len(block) - PAGE):
        _forbid(address_of(block) + offset)
    return block[PAGE:-PAGE]


def _allocate(size, _):
    return _fenced(size)[:size]


class _Space:
    """Offsets for tensors that share a block. Each gets the pages that it needs in the largest of the calls."""

    def __init__(self, at_end, calls=({},)):
        self.at_end, self.calls, self.end, self.guards, self.slack = at_end, calls, 0, [], []

    def place(self, size):
        self.guards.append(self.end)
        room = aligned(max(value_at(size, sizes) for sizes in self.calls), PAGE)
        first, self.end = self.end + PAGE, self.end + PAGE + room
        offset = self.end - aligned(size) if self.at_end else first
        self.slack += [(first, offset), (offset + size, self.end)]
        return offset

    def arm(self, block, sizes=None):
        """Gives the poisoned parts."""
        for offset in self.guards:
            if offset < len(block):
                _forbid(address_of(block) + offset)
        parts = [np.frombuffer(block[value_at(a, sizes) : value_at(b, sizes)], np.uint8) for a, b in self.slack]
        for part in parts:
            part[:] = POISON
        return parts


def _spread(scheduled, settings, spaces):
    """The object, with each weight and each of the first entry's tensors where its space puts it."""

    offsets = {}

    def moved(kernel, nest):
        if not (space := spaces.get(nest.storage.space)):
            return nest
        base = nest.storage.over
        offset = offsets[nest.stage.name] = offsets[base] if base else space.place(kernel.stored_bytes(nest))
        return replace(nest, storage=replace(nest.storage, offset=offset))

    def place_weights(program):
        pairs = zip(program.weights, program.layouts, strict=True)
        places = [Placement(spaces["weights"].place(form.cells(w.shape) * w.dtype.size), form) for w, form in pairs]
        return tuple(places), spaces["weights"].end

    kernels = scheduled.program.entries[0].kernels
    unit = with_kernels(scheduled, [replace(k, nests=tuple(moved(k, nest) for nest in k.nests)) for k in kernels])
    bytes_in = Entry.bytes_in
    with (
        patch.object(codegen, "_place_weights", place_weights),
        patch("ocannlc.formats.tensors.packing.allocate", _allocate),
        # It would ask for room at the typical sizes.
        patch.object(objects, "_verify_kept"),
        patch.object(Entry, "bytes_in", lambda e, name: spaces[name].end if name in spaces else bytes_in(e, name)),
    ):
        return driver.codegen(unit, settings)


def _require_untouched(poisoned):
    assert [name for name, part in poisoned if (part != POISON).any()] == [], "a write beside a tensor"


class GuardedProgram:
    """Only the first entry may be called, and only at the free sizes that `calls` lists."""

    def __init__(self, scheduled, settings, *, at_end, calls=({},)):
        self.at_end = at_end
        self.spaces = {name: _Space(at_end, calls) for name in ("arena", "scratch", "constant", "weights")}
        made = _spread(scheduled, settings, self.spaces)
        with patch.multiple(native, allocate=_allocate, _PAGE=PAGE):
            self.program = program = driver.native(made, settings)
            program._point_at(program._call_at(0, calls[0]))
        words = program._context.words
        arena, stride = words[Frame.SCRATCH] - words[Frame.ARENA], words[Frame.SCRATCH_STRIDE]
        self.blocks = [
            ("weights", made.weights),
            ("constant", program._variants[0].constants),
            ("arena", program._arena[:arena]),
            *(("scratch", program._arena[arena + n * stride :][:stride]) for n in range(program._context.threads)),
        ]
        self.sizes = None

    def _arm(self, sizes):
        if sizes != self.sizes:
            self.poisoned = [
                (name, part) for name, block in self.blocks for part in self.spaces[name].arm(block, sizes)
            ]
            self.sizes = sizes

    def _array(self, shape, dtype, size):
        block = _fenced(size)
        return np.ndarray(shape, dtype, block, len(block) - size if self.at_end else 0)

    def __call__(self, **inputs):
        copies = {name: self._array(array.shape, array.dtype, array.nbytes) for name, array in inputs.items()}
        for name, copy in copies.items():
            copy[...] = inputs[name]
        self._arm(shown_sizes(self.program.entries[0], {name: array.shape for name, array in inputs.items()}))
        with patch.object(self.program._pool, "new", self._array), patch.object(native, "_PAGE", PAGE):
            results = self.program(**copies)
        _require_untouched(self.poisoned)
        assert all(copy.tobytes() == inputs[name].tobytes() for name, copy in copies.items()), "a write to an input"
        return results


def call_with_guarded_variables(program, inputs):
    """Each variable starts empty, gets just the bytes that the code asks for, and ends next to a guard."""
    blocks, slack = program._variables and program._variables._blocks, []
    if not blocks:
        return program(**inputs)

    def allocate(*_):
        wanted = int(blocks.table[0, Variable.CAPACITY])
        (pages := np.frombuffer(_fenced(wanted), np.uint8))[:] = POISON
        start = len(pages) - aligned(wanted)
        slack.extend(("variable", part) for part in (pages[:start], pages[start + wanted :]))
        return pages[start : start + wanted].data

    program._variables._free()
    with patch.object(variables, "allocate", allocate):
        results = program(**inputs)
    _require_untouched(slack)
    return results


class GuardedGpuProgram:
    """PoCL and the emulator both run kernels on the host's memory, so its guard pages work for them too."""

    def __init__(self, scheduled, settings, *, at_end):
        spaces = {name: _Space(at_end) for name in ("weights", "arena", "constant")}
        made, blocks, self.poisoned = _spread(scheduled, settings, spaces), {}, []

        def allocate(device_driver, size, at_end=False):
            # A space's size is no multiple of a page, as its last slack is cut.
            block = np.frombuffer(_fenced(max(size, 1)), np.uint8)
            start = len(block) - aligned(max(size, 1)) if at_end else 0
            memory = block[start:][: max(size, 1)]
            self.poisoned += [("port", block[:start]), ("end", block[start + len(memory) :])]
            block[:], memory[:] = POISON, 0
            buffer = memory if isinstance(device_driver, Emulator) else _over(memory, device_driver)
            blocks[id(buffer)] = memory.data
            return buffer

        class SeparatePorts(Ports):
            """Each has guards of its own, so each is copied alone."""

            def __init__(self, block, ports):
                super().__init__(block, ports)
                self.places = [(allocate(block.driver, size, at_end), 0) for size in self.sizes]

            def upload(self, arrays):
                for number in (number for number in arrays if self.sizes[number]):
                    self.on_host[number][...] = arrays[number]
                    self._block.driver.upload(self.places[number], self._span(number, number))

            def download(self, first):
                for number in (number for number in range(first, len(self.sizes)) if self.sizes[number]):
                    self._block.driver.download(self.places[number], self._span(number, number))

        with (
            patch.object(GpuProgram, "_allocate", lambda program, size: allocate(program._driver, size)),
            patch("ocannlc.runtime.gpu.program.Ports", SeparatePorts),
        ):
            self.program = program = load_object(made, settings)
        buffers = {
            "weights": program._weights,
            "arena": program._arena,
            "constant": program._variants[0].spaces["constant"],
        }
        self.poisoned += [(name, part) for name in spaces for part in spaces[name].arm(blocks[id(buffers[name])])]

    def __call__(self, **inputs):
        results = self.program(**inputs)
        _require_untouched(self.poisoned)
        return results


def _over(memory, driver):
    import pyopencl as cl

    return cl.Buffer(driver._context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
