"""Measures the peaks of one core of this machine, once, and keeps them in the cache."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, c_int64, c_void_p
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
_BEYOND_CACHES = 192 << 20

_REREAD = """
define void @reread(ptr %memory, i64 %turns, i64 %times) {
entry:
  br label %time
time:
  %done = phi i64 [0, %entry], [%more, %time]
  call void @read(ptr %memory, i64 %turns)
  %more = add i64 %done, 1
  %again = icmp ult i64 %more, %times
  br i1 %again, label %time, label %end
end:
  ret void
}"""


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


def _loop(name: str, kind: str, chains: int, length: int, step: Callable[[str, str, int], str]) -> str:
    """`name(memory, turns)`. Each turn takes `chains` values through `length` steps."""
    lines = [f"define void @{name}(ptr %memory, i64 %turns) #0 {{", "entry:", f"%one = load {kind}, ptr %memory"]
    lines += [f"%start{n} = load volatile {kind}, ptr %memory" for n in range(chains)]
    lines += ["br label %turn", "turn:", "%done = phi i64 [0, %entry], [%more, %turn]"]
    lines += [f"%v{n}.0 = phi {kind} [%start{n}, %entry], [%v{n}.{length}, %turn]" for n in range(chains)]
    lines += [step(f"%v{n}.{at + 1}", f"%v{n}.{at}", n) for at in range(length) for n in range(chains)]
    lines += [
        "%more = add i64 %done, 1",
        "%again = icmp ult i64 %more, %turns",
        "br i1 %again, label %turn, label %end",
    ]
    lines += ["end:", *(f"store volatile {kind} %v{n}.{length}, ptr %memory" for n in range(chains)), "ret void", "}"]
    return "\n".join(lines)


def _chains(cpu: Cpu) -> int:
    return cpu.registers - 2


def _probes(cpu: Cpu) -> str:
    lanes = cpu.vector_bytes // 4
    vector, fused = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"

    def add(new: str, old: str, _: int) -> str:
        # The empty assembly keeps LLVM from merging the additions.
        return f'{new}.sum = add i64 {old}, %one\n{new} = call i64 asm "", "=r,0"(i64 {new}.sum)'

    def multiply_add(new: str, old: str, _: int) -> str:
        return f"{new} = call {vector} {fused}({vector} %one, {vector} {old}, {vector} %one)"

    def read(new: str, old: str, n: int) -> str:
        place = f"{new}.at = getelementptr [{_UNROLLED} x {vector}], ptr %memory, i64 %done, i64 {n}"
        return f"{place}\n{new}.cell = load volatile {vector}, ptr {new}.at\n{new} = freeze {vector} %one"

    bits = 8 * cpu.vector_bytes
    return "\n".join(
        [
            _loop("clock", "i64", 1, _UNROLLED, add),
            _loop("chained", vector, 1, _UNROLLED, multiply_add),
            _loop("independent", vector, _chains(cpu), _UNROLLED, multiply_add),
            _loop("read", vector, _UNROLLED, 1, read),
            f'attributes #0 = {{ "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}',
        ]
    )


@contextmanager
def _compiled(cpu: Cpu) -> Iterator[Callable[..., float]]:
    """Gives a probe's best calls each second, by its name and arguments."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in cpu.features)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(features=features, jit=True)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_probes(cpu) + _REREAD), machine) as engine:
        engine.finalize_object()

        def rate(name: str, memory: memoryview, *counts: int) -> float:
            probe = CFUNCTYPE(None, c_void_p, *[c_int64] * len(counts))(engine.get_function_address(name))
            timer = warmed_timer(partial(probe, address_of(memory), *counts))
            return 1 / min(repeat(timer, _PROBE_SECONDS, _FEWEST_TRIALS))

        yield rate


def clock_rate() -> float:
    """Cycles each second, just now."""
    with _compiled(host_cpu()) as rate:
        return rate("clock", allocate(64, "calibration"), _TURNS) * _TURNS * _UNROLLED


def _measured(cpu: Cpu) -> Peaks:
    memory = allocate(_BEYOND_CACHES, "calibration")
    # Pages that were never written are all one page of zeros.
    memory[::4096] = bytes(len(memory) // 4096)
    with _compiled(cpu) as rate:

        def bandwidth(size: int) -> float:
            times = max((32 << 20) // size, 1)
            return size * times * rate("reread", memory, size // (_UNROLLED * cpu.vector_bytes), times)

        return Peaks(
            clock_rate(),
            rate("independent", memory, _TURNS) * _TURNS * _UNROLLED * _chains(cpu) * 2 * (cpu.vector_bytes // 4),
            rate("chained", memory, _TURNS) * _TURNS * _UNROLLED,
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
        far_bytes_per_cycle=round(peaks.memory_bandwidth / peaks.hertz, 1),
    )
