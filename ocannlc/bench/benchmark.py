"""Benchmarks a loaded object. A result that is wrong gives no row."""

import hashlib
import math
import platform
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from ocannlc.bench.calibration import calibrated
from ocannlc.bench.calls import WARM_UP_SECONDS, Call, Verifier
from ocannlc.bench.roofline import Roofline
from ocannlc.bench.rounds import Rounds, ms_of
from ocannlc.bench.yardsticks import VERSION
from ocannlc.check.tolerances import loosest
from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.ir.scheduled import KernelInfo
from ocannlc.formats.results.bench_rows import KernelRow, Row, Series
from ocannlc.formats.results.trace import Trace
from ocannlc.formats.targets.host import host_cpu, shared_cache_bytes, usable_cores
from ocannlc.runtime.native import NativeProgram

# In units of `--seconds`: how long to wait for calm in all, and the least and most of that to spend on one thread.
_PATIENCE, _ONE_THREAD_LEAST, _ONE_THREAD_MOST = 4, 0.3, 2
# A program is timed on one thread too if this many such calls surely fit in the most.
_ONE_THREAD_CALLS = 20


def _kernel_rows(
    kernels: Sequence[KernelInfo], times: Sequence[float], roofline: Roofline | None, hertz: float
) -> tuple[KernelRow, ...]:
    floors = roofline.floors(kernels) if roofline else [(0.0, "")] * len(kernels)
    return tuple(
        KernelRow(
            name=kernel.name,
            instructions=kernel.instructions,
            tasks=kernel.tasks,
            ms=ms_of(taken),
            gflops=kernel.flops / taken / 1e9,
            bytes=kernel.bytes,
            floor_ms=ms_of(floor),
            bound=bound,
            estimate_ms=ms_of(kernel.cycles / hertz) if hertz else 0.0,
        )
        for kernel, taken, (floor, bound) in zip(kernels, times, floors, strict=True)
    )


def _timed(rounds: Rounds, settings: Settings, seconds: float, trace: Trace) -> tuple[Series, Series | None]:
    """One thread needs only one calm core, and does not care where the host has put the others."""
    call = rounds.call
    with trace.span("timing", "warm up"):
        batch, taken = call.warm_up(WARM_UP_SECONDS)
    longest_alone = taken * (call.program.threads if call.is_parallel else 1)
    if call.program.device or _ONE_THREAD_CALLS * longest_alone > _ONE_THREAD_MOST * seconds:
        return rounds.take(batch, taken, seconds, _PATIENCE * seconds), None
    series = rounds.take(batch, taken, seconds, (_PATIENCE - _ONE_THREAD_MOST) * seconds)
    with trace.span("timing", "on one thread"):
        # A thread's own clock stops while other work has its core, but some systems advance it only in ticks.
        clock = time.thread_time if len({time.thread_time() for _ in range(10)}) > 5 else time.perf_counter
        alone = Call(NativeProgram(call.program.unit, 1), call.fixture, clock)
        times = _ONE_THREAD_LEAST * seconds, _ONE_THREAD_MOST * seconds
        return series, Rounds(alone, settings.cache, None).take(*alone.warm_up(WARM_UP_SECONDS / 10), *times)


def bench(
    call: Call, settings: Settings, trace: Trace, *, name: str, label: str, seconds: float, compiled_from: str
) -> Row:
    """`trace` holds what it took to build the program, and gains the rest."""
    if math.isnan(seconds):
        raise ConfigError("--seconds must be a number")
    program, search = call.program, call.program.unit.program.search
    program_digest = hashlib.sha256(binary.header(program.unit)).hexdigest()
    with trace.span("checking", "check"):
        verifier = Verifier(call, settings)
    rounds = Rounds(call, settings.cache, trace)
    series, one_thread = _timed(rounds, settings, seconds, trace)
    with trace.span("checking", "check again"):
        verifier.check_again()
    cpu, device = host_cpu(), program.device
    if device:
        # A device's peaks are not measured, and the host's say nothing of it.
        roofline, hertz = None, device.hertz if device.kind == "gpu" else 0
    else:
        peaks = calibrated(settings.cache)
        roofline = Roofline.of(peaks, cpu, shared_cache_bytes(), min(program.threads, usable_cores()))
        hertz = peaks.hertz
    tolerance = loosest([verifier.tolerances[output] for output in verifier.wanted])
    return Row(
        **vars(series),
        name=name,
        backend=settings.text("backend"),
        chosen_by=search.chosen_by,
        fixture_sha256=call.inputs_digest(),
        program_sha256=program_digest,
        compile_s=trace.seconds("compile"),
        search_s=trace.seconds("search") or search.seconds,
        checked_against="reference" if call.fixture.expected is None else "expected",
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        threads=program.threads,
        machine={
            "cpu": cpu.tune,
            "architecture": cpu.architecture,
            "cores": usable_cores(),
            "system": platform.system(),
            **({"device": device.name, "device_kind": device.kind, "driver": device.driver} if device else {}),
        },
        kernels=_kernel_rows(call.kernels, rounds.kernel_seconds(), roofline, hertz),
        compiled_from=compiled_from,
        precision=tolerance.precision,
        rms_tolerance=tolerance.rms,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        label=label,
        peaks=roofline.peaks if roofline else {},
        yardstick_version=VERSION,
        calm_rounds=rounds.calm(),
        one_thread=one_thread,
    )
