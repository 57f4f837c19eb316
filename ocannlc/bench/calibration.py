"""Measures the peaks of one core of this machine, once, and keeps them in the cache."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, c_void_p
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from llvmlite import binding as llvm

from ocannlc.bench.timing import repeat, warmed_timer
from ocannlc.formats.errors import ConfigError, InputError
from ocannlc.formats.files import writing
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.data import digest
from ocannlc.formats.targets.description import Machine
from ocannlc.formats.targets.host import host_cpu
from ocannlc.formats.targets.machine import Cpu
from ocannlc.formats.tensors.memory import address_of, allocate

_VERSION = 1
_FEWEST_TRIALS, _PROBE_SECONDS = 12, 0.024
_UNROLLED = 16
_TURNS = 1 << 13
_LEAST_READ, _BEYOND_CACHES = 32 << 20, 192 << 20

Step = Callable[[str, str, int], str]
"""Writes the LLVM IR of one step of a probe, given the names of its result and its operand, and its chain's number."""


@frozen
class Peaks:
    """Each is the best of several trials, for one core and one second. Bandwidths count bytes read."""

    hertz: float
    # Of f32 multiply-adds, counting two for each lane.
    flops: float
    # Multiply-adds that each wait for the one before.
    chained: float
    l1_bandwidth: float
    l2_bandwidth: float
    l3_bandwidth: float
    memory_bandwidth: float


def _probe(cpu: Cpu, kind: str, step: Step, chains: int, length: int, turns: int) -> str:
    """A loop in LLVM IR. Each turn takes `chains` independent values of the type `kind` through `length` steps."""
    bits = 8 * cpu.vector_bytes
    lines = [
        f'define void @probe(ptr %memory) "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" {{',
        "entry:",
        f"%one = load {kind}, ptr %memory",
        *(f"%start{n} = load volatile {kind}, ptr %memory" for n in range(chains)),
        "br label %turn",
        "turn:",
        "%done = phi i64 [0, %entry], [%more, %turn]",
        *(f"%v{n}.0 = phi {kind} [%start{n}, %entry], [%v{n}.{length}, %turn]" for n in range(chains)),
        *(step(f"%v{n}.{at + 1}", f"%v{n}.{at}", n) for at in range(length) for n in range(chains)),
        "%more = add i64 %done, 1",
        f"%again = icmp ult i64 %more, {turns}",
        "br i1 %again, label %turn, label %end",
        "end:",
        *(f"store volatile {kind} %v{n}.{length}, ptr %memory" for n in range(chains)),
        "ret void }",
    ]
    return "\n".join(lines)


def _steps_per_second(
    kind: str, step: Step, chains: int = 1, length: int = _UNROLLED, turns: int = _TURNS, memory_bytes: int = 4096
) -> float:
    """Compiles a probe, and returns the best rate of several runs."""
    cpu, memory = host_cpu(), allocate(memory_bytes, "calibration")
    # Pages that were never written are all one page of zeros.
    memory[::4096] = bytes(len(memory[::4096]))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in cpu.features)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(features=features, jit=True)
    module = llvm.parse_assembly(_probe(cpu, kind, step, chains, length, turns))
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        probe = CFUNCTYPE(None, c_void_p)(engine.get_function_address("probe"))
        timer = warmed_timer(partial(probe, address_of(memory)))
        return turns * chains * length / min(repeat(timer, _PROBE_SECONDS, _FEWEST_TRIALS))


def clock_rate() -> float:
    """Cycles each second just now, by a chain of additions that take one cycle each."""

    def add(new: str, old: str, _: int) -> str:
        # The empty assembly keeps LLVM from merging the additions.
        return f'{new}.sum = add i64 {old}, %one\n{new} = call i64 asm "", "=r,0"(i64 {new}.sum)'

    return _steps_per_second("i64", add)


def _measured(cpu: Cpu) -> Peaks:
    lanes = cpu.vector_bytes // 4
    vector, turn_bytes = f"<{lanes} x float>", _UNROLLED * cpu.vector_bytes

    def multiply_add(new: str, old: str, _: int) -> str:
        return f"{new} = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %one, {vector} {old}, {vector} %one)"

    def bandwidth(size: int) -> float:
        def read(new: str, _: str, chain: int) -> str:
            return f"""
                {new}.row = urem i64 %done, {size // turn_bytes}
                {new}.at = getelementptr [{_UNROLLED} x {vector}], ptr %memory, i64 {new}.row, i64 {chain}
                {new}.cell = load volatile {vector}, ptr {new}.at
                {new} = freeze {vector} %one"""

        turns = max(size, _LEAST_READ) // turn_bytes
        return cpu.vector_bytes * _steps_per_second(vector, read, _UNROLLED, 1, turns, size)

    return Peaks(
        clock_rate(),
        2 * lanes * _steps_per_second(vector, multiply_add, chains=cpu.registers - 2),
        _steps_per_second(vector, multiply_add),
        *map(bandwidth, (cpu.l1_bytes // 2, cpu.l2_bytes // 2, 6 * cpu.l2_bytes, _BEYOND_CACHES)),
    )


def calibrated(cache: Path, *, again: bool = False) -> Peaks:
    """A damaged record is measured again, and so is one that the cache could not keep."""
    cpu = host_cpu()
    path = cache / "machines" / f"{cpu.tune}-{digest(repr((_VERSION, cpu)).encode())[:12]}.json"
    with suppress(OSError, ValueError, TypeError):
        kept = Peaks(**json.loads(path.read_bytes()))
        if not again and all(0 < value < math.inf for value in asdict(kept).values()):
            return kept
    peaks = _measured(cpu)
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as file:
            file.write(json.dumps(asdict(peaks)).encode())
    return peaks


def with_measured_rates(machine: Machine, cache: Path, *, again: bool = False) -> Machine:
    """Ports and latency are whole numbers, which noise can only have lowered and raised."""
    if machine.cpu.with_extensions(()).features != (cpu := host_cpu()).with_extensions(()).features:
        raise ConfigError(f"only this machine can be calibrated, and {machine.target} has another vector unit")
    peaks = calibrated(cache, again=again)
    return replace(
        machine,
        vector_ports=max(round(peaks.flops / peaks.hertz / (cpu.vector_bytes // 2)), 1),
        load_ports=math.ceil(peaks.l1_bandwidth / peaks.hertz / cpu.vector_bytes - 0.25) or 1,
        latency=max(round(peaks.hertz / peaks.chained), 1),
        l2_bytes_per_cycle=round(peaks.l2_bandwidth / peaks.hertz, 1),
        l3_bytes_per_cycle=round(peaks.l3_bandwidth / peaks.hertz, 1),
        far_bytes_per_cycle=round(peaks.memory_bandwidth / peaks.hertz, 1),
    )
