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
from itertools import islice, pairwise
from math import prod
from typing import Any

import numpy as np

from ocannlc.formats.errors import InputError
from ocannlc.formats.ir.calls import Sizes, decided_in, specialised, symbols_for
from ocannlc.formats.ir.indexing.symbolic import is_free, is_plural, symbols_of, value_at
from ocannlc.formats.ir.objects import NOT_GRANTED, WORDS_PER_LINE, Frame, Kept, Object, Plan
from ocannlc.formats.ir.program import Shape, Weight, fault
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import aligned
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.ir.verifiers.legality import MAX_TASKS
from ocannlc.formats.targets.float_mode import in_standard_mode
from ocannlc.formats.targets.host import require_memory, usable_cores
from ocannlc.formats.tensors.memory import address_of, allocate
from ocannlc.formats.tensors.weights import Array, fetch
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.context import Context, OpenMp
from ocannlc.runtime.outputs import OutputPool, pointer_to
from ocannlc.runtime.pacing import Pace
from ocannlc.runtime.variables import Variables

Allocator = Callable[[int, Shape], int]
"""Gives the address of new memory for the output at this position, with this shape."""

_PAGE = 4096
_MOST_REMEMBERED = 1024
_SMALL_PART, _PATIENCE = 4, 64
_loaded: "weakref.WeakSet[NativeProgram]" = weakref.WeakSet()
_forking = threading.Lock()
_paused: "list[NativeProgram]" = []


@dataclass(slots=True)
class _Variant:
    plan: Plan
    constants: memoryview
    constants_at: int
    # Those of each call. The ones before them are setup kernels.
    kernels: range


@dataclass(slots=True)
class _Call:
    """What follows from a variant and the values of its free sizes."""

    sizes: Sizes
    # The same values, as the code reads them.
    table: "ctypes.Array[ctypes.c_int64]"
    outputs: list[tuple[str, Shape, np.dtype[Any], int]]
    arena_bytes: int
    scratch_bytes: int
    # Whether data decides the shape of an output. Such a one has no bytes in `outputs`.
    has_decided_outputs: bool
    # There is none without workers, or if data decides how long a call takes.
    pace: Pace | None


def _variant_of(plan: Plan) -> _Variant:
    constants = allocate(plan.constant_bytes, "the program's constants")
    kernels = range(sum(kernel.setup for kernel in plan.kernels), len(plan.kernels))
    return _Variant(plan, constants, address_of(constants), kernels)


class NativeProgram(CompiledProgram):
    def __init__(self, unit: Unit[Object], threads: int | None, open_mp: OpenMp | None = None) -> None:
        """With no number of threads, it uses this process's cores."""
        super().__init__(unit, threads or usable_cores(), (threads,))
        program = unit.program
        parallel = any(is_plural(kernel.tasks) for plan in program.plans for kernel in plan.kernels)
        # A child that was forked now would inherit LLVM's locks while they are held.
        with _forking:
            self._context = context = Context(program, self.threads if parallel else 1, open_mp)
        self._variants = list(map(_variant_of, program.plans))
        self._calls: dict[object, _Call] = {}
        self._arena, self._small_calls = allocate(0, "the program's arena"), 0
        # The call that the frame was last pointed at.
        self._current: _Call | None = None
        for number, entry in enumerate(self.entries):
            if not symbols_for(entry):
                self._calls[number] = self._call_at(number, {})
        self._pool = OutputPool(max(len(entry.outputs) for entry in self.entries))
        self._ports = (ctypes.c_void_p * max(len(e.inputs) + len(e.outputs) for e in self.entries))()
        context.words[Frame.WEIGHTS] = address_of(unit.weights)
        context.words[Frame.PORTS] = ctypes.addressof(self._ports)
        lasting = len(unit.weights) + sum(plan.constant_bytes for plan in program.plans)
        count = max(plan.variables for plan in program.plans)
        self._variables = Variables(count, lasting) if count else None
        self._started = False
        weakref.finalize(self, context.stop)
        with _forking:
            _loaded.add(self)

    def _call_at(self, number: int, sizes: Sizes) -> _Call:
        entry, plan, outputs = self.entries[number], self._variants[number].plan, []
        decided = False
        for port in entry.outputs:
            shape = tuple(value_at(size, sizes) for size in port.shape)
            if is_free(*shape):
                decided, shape = True, (0,)
            outputs.append((port.name, shape, np.dtype(port.dtype.numpy), prod(shape) * port.dtype.size))
        arena, scratch = (aligned(value_at(size, sizes), _PAGE) for size in (plan.arena_bytes, plan.scratch_bytes))
        lasting = len(self._unit.weights) + sum(len(variant.constants) for variant in self._variants)
        results = sum(size for *_, size in outputs)
        require_memory(lasting + arena + self._context.threads * scratch + results, "a call of the program")
        if any(value_at(tasks, sizes) > MAX_TASKS for tasks in {kernel.tasks for kernel in plan.kernels}):
            raise InputError(f"at the sizes {dict(sizes)}, a kernel would have over 2^30 tasks")
        values = [sizes[symbol.name] for symbol in symbols_for(entry)]
        pace = Pace() if self._context.threads > 1 and not plan.variables else None
        return _Call(sizes, (ctypes.c_int64 * len(values))(*values), outputs, arena, scratch, decided, pace)

    def _call_for(self, number: int, shapes: Sequence[Shape]) -> _Call:
        if (call := self._calls.get(key := (number, *shapes))) is None:
            if len(self._calls) > _MOST_REMEMBERED:
                self._calls = {fixed: call for fixed, call in self._calls.items() if not call.sizes}
            call = self._calls[key] = self._call_at(number, self.fit([number], shapes)[1])
        return call

    def _point_at(self, call: _Call) -> None:
        """The arena grows at once. It shrinks when many calls in a row have needed only a small part of it."""
        words, needed = self._context.words, call.arena_bytes + self._context.threads * call.scratch_bytes
        self._small_calls = self._small_calls + 1 if call.sizes and _SMALL_PART * needed < len(self._arena) else 0
        if needed > len(self._arena) or self._small_calls > _PATIENCE:
            # Untouched pages cost nothing, and spare a growing cache a new arena at every call.
            self._arena = allocate(needed + needed // 4 if call.sizes else needed, "the program's arena")
        words[Frame.ARENA] = address_of(self._arena)
        words[Frame.SCRATCH] = address_of(self._arena) + call.arena_bytes
        words[Frame.SCRATCH_STRIDE] = call.scratch_bytes
        words[Frame.SIZES] = ctypes.addressof(call.table)
        if self._variables:
            words[Frame.VARIABLES], words[Frame.GROW] = self._variables.table_address, self._variables.grow_address
        self._current = call

    def on_host(self, read: Sequence[Weight], written: Sequence[Weight] = ()) -> AbstractContextManager[object]:
        return self._lock

    def _prepare(self, number: int, call: _Call) -> None:
        """Point the frame at everything but the call's ports."""
        context, variant = self._context, self._variants[number]
        if not self._started:
            context.start()
            # That has cleared the frame.
            self._started, self._current = True, None
        if call is not self._current or self._small_calls:
            self._point_at(call)
            context.words[Frame.CONSTANTS] = variant.constants_at
        if number not in self._prepared:
            self._run_kernels(number, 0, variant.kernels.start)
            self._prepared.add(number)

    def _enter(self, number: int, inputs: Sequence[Array]) -> dict[str, Array]:
        """Point the frame at a call's arrays, and return those that it will fill. The caller keeps them alive."""
        call = self._calls.get(number) or self._call_for(number, [array.shape for array in inputs])
        self._prepare(number, call)
        ports, results = self._ports, {}
        for position, array in enumerate(inputs):
            ports[position] = pointer_to(array)
        for position, (name, shape, dtype, size) in enumerate(call.outputs, len(inputs)):
            results[name] = array = self._pool.new(shape, dtype, size)
            ports[position] = pointer_to(array)
        return results

    def _run_kernels(self, number: int, first: int, last: int) -> None:
        if failed := self._context.steps[number](self._context.frame, first, last):
            assert self._current
            if self._variables and self._variants[number].plan.variables and failed == NOT_GRANTED:
                raise self._variables.refusal()
            offset, message = specialised(self._variants[number].plan.checks[failed - 1], self._current.sizes)
            raise fault(message, self._arena[offset : offset + 8].cast("q")[0])

    def _run_at_pace(self, number: int, kernels: range, pace: Pace) -> None:
        context, start = self._context, time.perf_counter()
        context.words[Frame.THREADS] = 1 if pace.is_alone else context.threads
        try:
            self._run_kernels(number, kernels.start, kernels.stop)
        finally:
            context.words[Frame.THREADS] = context.threads
        if not pace.pause:
            pace.record(time.perf_counter() - start)

    def _copy_decided(self, number: int, new: Allocator) -> None:
        """Copies out the results whose shapes the call has decided."""
        if self._variables and self._current:
            entry, extents = self.entries[number], iter(self._arena.cast("q")[1:])
            for position, port in enumerate(entry.outputs if self._current.has_decided_outputs else ()):
                if any(symbol.decided for symbol in symbols_of(*port.shape)):
                    shape, source = tuple(islice(extents, len(port.shape))), self._ports[len(entry.inputs) + position]
                    ctypes.memmove(new(position, shape), source or 0, prod(shape) * port.dtype.size)
            self._variables.after_call()

    def _finished(self, number: int, results: dict[str, Array]) -> dict[str, Array]:
        def new(position: int, shape: Shape) -> int:
            port = self.entries[number].outputs[position]
            results[port.name] = self._pool.new(shape, results[port.name].dtype, prod(shape) * port.dtype.size)
            return pointer_to(results[port.name])

        self._copy_decided(number, new)
        return results

    @in_standard_mode
    def run_at(self, shapes: Sequence[Shape], addresses: Sequence[int], new: Allocator) -> None:
        """One call on memory that the caller owns. The inputs lie at these addresses, dense and in their own types.

        It is not paced, because a borrowed team of threads is started whatever it then does.
        """
        with self._lock:
            number = self.fit(self.variants, shapes)[0]
            self._prepare(number, call := self._calls.get(number) or self._call_for(number, shapes))
            # A shape that the call decides is not known yet.
            decided = call.has_decided_outputs and [bool(decided_in(port)) for port in self.entries[number].outputs]
            results = (0 if decided and decided[n] else new(n, shape) for n, (_, shape, *_) in enumerate(call.outputs))
            self._ports[: len(addresses) + len(call.outputs)] = [*addresses, *results]
            kernels = self._variants[number].kernels
            self._run_kernels(number, kernels.start, kernels.stop)
            self._copy_decided(number, new)

    @in_standard_mode
    def run(self, variant: int, inputs: Sequence[Array]) -> dict[str, Array]:
        with self._lock:
            results, kernels = self._enter(variant, inputs), self._variants[variant].kernels
            if (pace := self._current and self._current.pace) and (pace.is_alone or not pace.pause):
                self._run_at_pace(variant, kernels, pace)
            else:
                self._run_kernels(variant, kernels.start, kernels.stop)
            if pace and pace.pause:
                pace.pause -= 1
            return self._finished(variant, results) if self._variables else results

    @in_standard_mode
    def run_in_parts(
        self, variant: int, inputs: Sequence[Array], stops: Sequence[int], reached: Callable[[int], None]
    ) -> dict[str, Array]:
        with self._lock:
            results, kernels = self._enter(variant, inputs), self._variants[variant].kernels
            for first, last in pairwise([kernels.start, *stops, kernels.stop]):
                self._run_kernels(variant, first, last)
                reached(last)
            return self._finished(variant, results)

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
        if kept.space == "variable":
            assert self._variables
            return np.frombuffer(self._variables.content(kept.place.offset), np.uint8)
        if kept.space == "working":
            assert self._variables
            words = self._arena.cast("q")
            kept = specialised(kept, {name: words[word] for name, word in variant.plan.size_words})
            return fetch(kept, kept.place, self._variables.working())
        if kept.space == "weight":
            return fetch(kept, self.places[Ref(kept.target)], self._unit.weights)
        return fetch(kept, kept.place, self._arena if kept.space == "arena" else variant.constants)

    @in_standard_mode
    def watch(self, variant: int, inputs: Sequence[Array], see: Callable[[Kept, Array], None]) -> dict[str, Array]:
        with self._lock:
            results, chosen = self._enter(variant, inputs), self._variants[variant]
            assert self._current
            all_kept = specialised(chosen.plan.kept, self._current.sizes)
            for kernel in range(chosen.kernels.stop):
                if kernel in chosen.kernels:
                    self._run_kernels(variant, kernel, kernel + 1)
                if kernel == chosen.kernels.stop - 1:
                    results = self._finished(variant, results)
                for kept in all_kept:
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
