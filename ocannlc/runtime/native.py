"""An object, loaded on the CPU. It owns the memory, and each call is one call of native code."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from ocannlc.formats.ir.objects import WORDS_PER_LINE, Frame, Kept, Object, Plan
from ocannlc.formats.ir.program import Shape, Weight, fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import ALIGNMENT, aligned
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.targets.host import require_memory, usable_cores
from ocannlc.formats.tensors.memory import address_of, allocate
from ocannlc.formats.tensors.weights import Array, fetch
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.context import Context

_PAGE = 4096
_loaded: "weakref.WeakSet[NativeProgram]" = weakref.WeakSet()
_forking = threading.Lock()
_paused: "list[NativeProgram]" = []


def _pointer(array: Array) -> int:
    try:
        # Three times as quick as `ctypes.data`, but only for arrays that are writable and not empty.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def _new_output(shape: Shape, dtype: np.dtype[Any], size: int) -> Array:
    """A large one starts on a cache line, so that no vector store spans two."""
    if size < _PAGE:
        return np.empty(shape, dtype)
    block = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -_pointer(block) % ALIGNMENT)


@dataclass(slots=True)
class _Variant:
    plan: Plan
    outputs: list[tuple[str, Shape, np.dtype[Any], int]]
    constants: memoryview
    constants_at: int
    # Those of each call. The ones before them are setup kernels.
    kernels: range


class NativeProgram(CompiledProgram):
    def __init__(self, unit: Unit[Object], threads: int | None) -> None:
        """With no number of threads, it uses this process's cores."""
        super().__init__(unit, threads or usable_cores(), (threads,))
        program = unit.program
        parallel = any(kernel.tasks > 1 for plan in program.plans for kernel in plan.kernels)
        # A child that was forked now would inherit LLVM's locks while they are held.
        with _forking:
            self._context = context = Context(program, self.threads if parallel else 1)
        arena = aligned(max(plan.arena_bytes for plan in program.plans), _PAGE)
        scratch = aligned(max(plan.scratch_bytes for plan in program.plans), _PAGE)
        results = max(sum(prod(port.shape) * port.dtype.size for port in entry.outputs) for entry in self.entries)
        constants = sum(plan.constant_bytes for plan in program.plans)
        needed = len(unit.weights) + constants + arena + context.threads * scratch + results
        require_memory(needed, "a call of the program")
        self._variants = [self._variant_of(number, plan) for number, plan in enumerate(program.plans)]
        self._arena = allocate(arena + context.threads * scratch, "the program's arena")
        self._ports = (ctypes.c_void_p * max(len(e.inputs) + len(e.outputs) for e in self.entries))()
        context.words[Frame.WEIGHTS] = address_of(unit.weights)
        context.words[Frame.ARENA] = address_of(self._arena)
        context.words[Frame.SCRATCH] = address_of(self._arena) + arena
        context.words[Frame.SCRATCH_STRIDE] = scratch
        context.words[Frame.PORTS] = ctypes.addressof(self._ports)
        self._started = False
        weakref.finalize(self, context.stop)
        with _forking:
            _loaded.add(self)

    def _variant_of(self, number: int, plan: Plan) -> _Variant:
        ports = self.entries[number].outputs
        outputs = [(p.name, p.shape, np.dtype(p.dtype.numpy), prod(p.shape) * p.dtype.size) for p in ports]
        constants = allocate(plan.constant_bytes, "the program's constants")
        kernels = range(sum(kernel.setup for kernel in plan.kernels), len(plan.kernels))
        return _Variant(plan, outputs, constants, address_of(constants), kernels)

    def on_host(self, read: Sequence[Weight], written: Sequence[Weight] = ()) -> AbstractContextManager[object]:
        return self._lock

    def _enter(self, number: int, inputs: Sequence[Array]) -> dict[str, Array]:
        """Point the frame at a call's arrays, and return those that it will fill. The caller keeps them alive."""
        context, variant = self._context, self._variants[number]
        if not self._started:
            context.start()
            self._started = True
        context.words[Frame.CONSTANTS] = variant.constants_at
        if number not in self._prepared:
            context.steps[number](context.frame, 0, variant.kernels.start)
            self._prepared.add(number)
        results = {name: _new_output(shape, dtype, size) for name, shape, dtype, size in variant.outputs}
        for position, array in enumerate((*inputs, *results.values())):
            self._ports[position] = _pointer(array)
        return results

    def _run_kernels(self, number: int, first: int, last: int) -> None:
        if failed := self._context.steps[number](self._context.frame, first, last):
            offset, message = self._variants[number].plan.checks[failed - 1]
            raise fault(message, self._arena[offset : offset + 8].cast("q")[0])

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array]) -> dict[str, Array]:
        with self._lock:
            results, kernels = self._enter(variant, inputs), self._variants[variant].kernels
            self._run_kernels(variant, kernels.start, kernels.stop)
        return results

    @in_standard_mode
    def run_in_parts(
        self, variant: int, inputs: Sequence[Array], stops: Sequence[int], reached: Callable[[int], None]
    ) -> dict[str, Array]:
        with self._lock:
            results, kernels = self._enter(variant, inputs), self._variants[variant].kernels
            for first, last in pairwise([kernels.start, *stops, kernels.stop]):
                self._run_kernels(variant, first, last)
                reached(last)
        return results

    @in_standard_mode
    def time_kernels(self, variant: int, inputs: Sequence[Array]) -> list[float]:
        with self._lock:
            _results, seconds = self._enter(variant, inputs), []
            for kernel in self._variants[variant].kernels:
                start = time.perf_counter()
                self._run_kernels(variant, kernel, kernel + 1)
                seconds.append(time.perf_counter() - start)
        return seconds

    @in_standard_mode
    def count_nest_ticks(self, variant: int, inputs: Sequence[Array]) -> list[list[int]]:
        """For each kernel of one call, the cycle counter's ticks in each nest, summed over the tasks.

        A kernel with one nest does not count, and gives zero.
        """
        context, chosen, ticks = self._context, self._variants[variant], []
        with self._lock:
            _results = self._enter(variant, inputs)
            for number in chosen.kernels:
                boundaries = len(chosen.plan.kernels[number].stages) + 1
                table = np.zeros((boundaries, context.threads, WORDS_PER_LINE), np.uint64)
                context.words[Frame.NEST_TICKS] = table.ctypes.data
                try:
                    self._run_kernels(variant, number, number + 1)
                finally:
                    context.words[Frame.NEST_TICKS] = 0
                # The sums of readings may wrap around, and their differences are right all the same.
                ticks.append(np.diff(table.sum(axis=(1, 2))).tolist())
        return ticks

    def _read_kept(self, variant: _Variant, kept: Kept, results: dict[str, Array]) -> Array:
        if kept.space == "output":
            return results[kept.target]
        if kept.space == "weight":
            return fetch(kept, self.places[Ref(kept.target)], self._unit.weights)
        return fetch(kept, kept.place, self._arena if kept.space == "arena" else variant.constants)

    @in_standard_mode
    def watch(self, variant: int, inputs: Sequence[Array], see: Callable[[Kept, Array], None]) -> dict[str, Array]:
        with self._lock:
            results, chosen = self._enter(variant, inputs), self._variants[variant]
            for kernel in range(chosen.kernels.stop):
                if kernel in chosen.kernels:
                    self._run_kernels(variant, kernel, kernel + 1)
                for kept in chosen.plan.kept:
                    if kept.kernel == kernel:
                        see(kept, self._read_kept(chosen, kept, results))
        return results


def _pause_calls() -> None:
    """A fork in the middle of another thread's call would give the child half of an update."""
    _forking.acquire()
    for program in _loaded:
        program._lock.acquire()
        _paused.append(program)


def _resume_calls(*, has_workers: bool) -> None:
    for program in _paused:
        program._started &= has_workers
        program._lock.release()
    _paused.clear()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_calls,
        after_in_parent=partial(_resume_calls, has_workers=True),
        after_in_child=partial(_resume_calls, has_workers=False),
    )
