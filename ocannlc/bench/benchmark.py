"""Benchmarks a loaded object. A result that is wrong gives no row."""

import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import numpy as np

from ocannlc import __version__
from ocannlc.bench.calibration import calibrated
from ocannlc.bench.calls import WARM_UP_SECONDS, Call, loaded_anew, program_digest
from ocannlc.bench.roofline import Roofline
from ocannlc.bench.timing import repeat, warmed_timer
from ocannlc.bench.variants import Variants
from ocannlc.check.comparison import check_outputs
from ocannlc.check.tolerances import loosest, output_tolerances
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import CheckError, UnsupportedError
from ocannlc.formats.ir.program import signature
from ocannlc.formats.ir.scheduled import KernelInfo
from ocannlc.formats.results.bench_rows import KernelRow, Row
from ocannlc.formats.results.trace import Trace
from ocannlc.formats.targets.host import host_cpu, shared_cache_bytes, usable_cores
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.native import NativeProgram

_FEWEST_ROUNDS, _MOST_ROUNDS = 10, 50


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the user asked of `bench`. The fields before `seconds` go into each row as they are."""

    name: str
    label: str = ""
    source: str = ""
    compiled_from: str = "object"
    seconds: float
    nests: bool = False


def _ms_of(seconds: float) -> float:
    return float(f"{seconds * 1e3:.6g}")


def kernel_rows(
    kernels: Sequence[KernelInfo], seconds: Sequence[float], roofline: Roofline | None = None, hertz: float = 0
) -> tuple[KernelRow, ...]:
    floors = roofline.floors(kernels) if roofline else [(0.0, "")] * len(kernels)
    return tuple(
        KernelRow(
            name=kernel.name,
            instructions=kernel.instructions,
            tasks=kernel.tasks,
            ms=_ms_of(taken),
            gflops=kernel.flops / taken / 1e9,
            bytes=kernel.bytes,
            floor_ms=_ms_of(floor),
            bound=bound,
            estimate_ms=_ms_of(kernel.cycles / hertz) if hertz else 0.0,
            origins=kernel.origins,
            weights=kernel.weights,
        )
        for kernel, taken, (floor, bound) in zip(kernels, seconds, floors, strict=True)
    )


def _traced_kernels(call: Call, trace: Trace) -> list[float]:
    with trace.span("timing", "a call, a kernel at a time"):
        seconds = call.time_kernels()
        # The kernels ran back to back, and the last has just ended.
        end = time.perf_counter()
    for kernel, taken in zip(reversed(call.kernels), reversed(seconds), strict=True):
        details = {key: getattr(kernel, key) for key in ("stages", "instructions", "tasks", "flops", "bytes")}
        trace.add("kernel", kernel.name, end - taken, end, details)
        end -= taken
    return seconds


def _timed(call: Call, seconds: float, trace: Trace) -> tuple[list[float], list[float]]:
    """Returns samples of a whole call, and each kernel's median. Rounds time the one and then the other."""
    with trace.span("timing", "warm up"):
        timer = warmed_timer(call.run, WARM_UP_SECONDS)

    def one_round() -> tuple[list[float], list[float]]:
        with trace.span("timing", "samples"):
            samples = repeat(timer, seconds / _MOST_ROUNDS)
        return samples, _traced_kernels(call, trace)

    samples, kernels = zip(*repeat(one_round, seconds, _FEWEST_ROUNDS), strict=True)
    return np.concatenate(samples).tolist(), np.median(kernels, axis=0).tolist()


def _nest_shares(call: Call, seconds: float) -> list[dict[str, float]]:
    """Returns each nest's share of its kernel's time, for the kernels that have several."""
    if not isinstance(call.program, NativeProgram):
        raise UnsupportedError("--nests reads the CPU's cycle counter, so it needs the cpu back end")
    calls = repeat(partial(call.program.count_nest_ticks, call.variant, call.arrays), seconds, _FEWEST_ROUNDS)
    shares: list[dict[str, float]] = []
    for kernel, counts in zip(call.kernels, zip(*calls, strict=True), strict=True):
        # Where the counter is coarse, a quick kernel may take no tick in most calls.
        ticks = np.median(counts, axis=0) if np.median(counts, axis=0).any() else np.mean(counts, axis=0)
        shares.append(dict(zip(kernel.stages, (ticks / ticks.sum()).tolist(), strict=True)) if ticks.any() else {})
    if not any(shares) and any(len(kernel.stages) > 1 for kernel in call.kernels):
        raise UnsupportedError("this object's code counts no cycles in its nests; compile it again for --nests")
    return shares


def _profile_of(settings: Settings) -> str:
    sources = dict.fromkeys(setting.source for setting in settings.chosen.values())
    return ", ".join(source.removeprefix("profile ") for source in sources if source.startswith("profile "))


def _row(call: Call, settings: Settings, trace: Trace, job: Job) -> Row:
    program, fixture = call.program, call.fixture
    search, digest = program.unit.program.search, program_digest(program.unit)
    by_reference = not fixture.expected
    tolerances = output_tolerances(program, call.entry, settings, fixture.rtol, fixture.atol, by_reference=by_reference)
    with trace.span("checking", "check"):
        wanted = call.check(settings)
    samples, kernel_seconds = _timed(call, job.seconds, trace)
    nest_shares = _nest_shares(call, job.seconds / 4) if job.nests else [{}] * len(call.kernels)
    # Only a program with no state gives the same result after it has been timed.
    if not call.entry.updates:
        try:
            with trace.span("checking", "check again"):
                check_outputs(call.run(), wanted, tolerances)
        except CheckError as error:
            raise CheckError(f"the first result was right, and a later one is not:\n{error}") from None
    cpu, device = host_cpu(), program.device
    if device:
        # A device's peaks are not measured, and the host's say nothing of it.
        roofline, hertz = None, device.hertz if device.kind == "gpu" else 0
    else:
        peaks = calibrated(settings.cache)
        roofline = Roofline.of(peaks, cpu, shared_cache_bytes(), min(program.threads, usable_cores()))
        hertz = peaks.hertz
    tolerance = loosest(tolerances.values())
    used = {each.key: each.value for each in settings.recorded_after(program.unit.passes) if each.used_by}
    kernels = tuple(
        replace(kernel, nests_ms={stage: share * kernel.ms for stage, share in shares.items()})
        for kernel, shares in zip(kernel_rows(call.kernels, kernel_seconds, roofline, hertz), nest_shares, strict=True)
    )
    return Row(
        name=job.name,
        label=job.label,
        source=job.source,
        compiled_from=job.compiled_from,
        inputs=signature(call.entry),
        backend=settings.text("backend"),
        chosen_by=search.chosen_by,
        fixture_sha256=call.inputs_digest(),
        program_sha256=digest,
        samples_ms=tuple(map(_ms_of, samples)),
        compile_s=trace.seconds("compile"),
        search_s=trace.seconds("search") or search.seconds,
        checked_against="reference" if by_reference else "expected",
        precision=tolerance.precision,
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        rms_tolerance=tolerance.rms,
        threads=program.threads,
        machine={
            "cpu": cpu.tune,
            "architecture": cpu.architecture,
            "cores": usable_cores(),
            "system": platform.system(),
            **({"device": device.name, "device_kind": device.kind, "driver": device.driver} if device else {}),
        },
        kernels=kernels,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        peaks=roofline.peaks if roofline else {},
        profile=_profile_of(settings),
        settings=used | {"threads": program.threads},
        version=__version__,
    )


def bench(program: CompiledProgram, variants: Variants, settings: Settings, trace: Trace, job: Job) -> list[Row]:
    """Gives a row for each variant. `trace` holds what it took to build the program, and gains the rest."""
    # Each variant of a program with state starts from the weights as they were given.
    needs_copies = len(program.variants) > 1 and any(entry.updates for entry in program.entries)
    return [
        _row(Call(loaded_anew(program.unit, settings) if needs_copies else program, fixture), settings, trace, job)
        for _, fixture in variants.of(program)
    ]
