"""A bench row: one checked measurement of one program, as a line of JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ocannlc.formats.errors import FormatError
from ocannlc.formats.results.json_lines import Record, read_records

ROW_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class KernelRow:
    """A zero in `bytes` or after it means that the figure is not known."""

    name: str
    instructions: str = ""
    tasks: int = 1
    ms: float
    gflops: float = 0.0
    bytes: int = 0
    floor_ms: float = 0.0
    # What sets the floor: `compute`, or the level of memory.
    bound: str = ""
    estimate_ms: float = 0.0

    @property
    def flops(self) -> float:
        return self.gflops * self.ms * 1e6


@dataclass(frozen=True, kw_only=True)
class Series:
    """Samples, and what the machine was like meanwhile. The fields are as in a row."""

    samples_ms: tuple[float, ...]
    yardsticks_ms: Mapping[str, tuple[float, ...]]
    best_pace: float
    waiting: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    backend: str
    chosen_by: str
    fixture_sha256: str
    program_sha256: str
    samples_ms: tuple[float, ...]
    compile_s: float
    search_s: float
    checked_against: str
    rtol: float
    atol: float | None
    threads: int
    machine: Mapping[str, Any]
    kernels: tuple[KernelRow, ...]
    compiled_from: str = "object"
    precision: str = ""
    rms_tolerance: float | None = None
    time: str = ""
    label: str = ""
    # Of the cores in use: GFLOP/s under `compute`, and GB/s under each level of memory.
    peaks: Mapping[str, float] = field(default_factory=dict)
    # Each yardstick's time before each round, and after the last. The rounds share out the samples evenly, in order.
    yardsticks_ms: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    yardstick_version: str = ""
    # The best that the yardsticks have been seen to do on this machine, and how many rounds came near it.
    best_pace: float = 0.0
    calm_rounds: int = 0
    # For each round, how long threads waited for a core, over the round's length.
    waiting: tuple[float, ...] = ()
    # The same code on one thread and by that thread's clock, if it is quick.
    one_thread: Series | None = None

    @property
    def series(self) -> Series:
        return Series(
            samples_ms=self.samples_ms, yardsticks_ms=self.yardsticks_ms, best_pace=self.best_pace, waiting=self.waiting
        )

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.backend

    @property
    def title(self) -> str:
        return self.name if self.backend == "cpu" else f"{self.name} ({self.backend})"

    @property
    def machine_name(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in sorted(self.machine.items()))

    @property
    def runs_on(self) -> str:
        if "device" in self.machine:
            return f"the {self.backend} {self.machine.get('device_kind', 'device')} {self.machine['device']}"
        return f"{self.threads} threads"

    @property
    def kernels_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    @property
    def floor_ms(self) -> float:
        return sum(kernel.floor_ms for kernel in self.kernels)

    def percentile(self, share: int) -> float:
        return float(np.percentile(self.samples_ms, share))


def row_line(row: Row) -> str:
    fields = {"pass" if key == "chosen_by" else key: value for key, value in asdict(row).items()}
    first = {"format_version": ROW_VERSION, "name": row.name, "checked": True}
    return json.dumps(first | {f"p{share}_ms": row.percentile(share) for share in (10, 50, 90)} | fields) + "\n"


def _kernel_row(record: Record) -> KernelRow:
    return KernelRow(
        name=record.get("name", str),
        instructions=record.get("instructions", str, ""),
        tasks=record.get("tasks", int, 1),
        ms=record.amount("ms"),
        gflops=record.amount("gflops", 0),
        bytes=int(record.amount("bytes", 0)),
        floor_ms=record.amount("floor_ms", 0),
        bound=record.get("bound", str, ""),
        estimate_ms=record.amount("estimate_ms", 0),
    )


def _series(record: Record) -> Series:
    yardsticks = record.part("yardsticks_ms")
    return Series(
        samples_ms=record.durations("samples_ms"),
        yardsticks_ms={name: yardsticks.durations(name) for name in yardsticks.fields},
        best_pace=record.amount("best_pace", 0),
        waiting=record.amounts("waiting"),
    )


def read_row(record: Record) -> Row:
    """Percentiles are taken from the samples again, and fields that this version does not know are passed over."""
    record.require_version(ROW_VERSION)
    if not record.has("samples_ms"):
        record.refuse("this is not a row of `ocannlc bench --json`: it has no samples_ms")
    if not record.get("checked", bool):
        record.refuse("the row's result was not checked, so its times mean nothing")
    peaks = record.part("peaks")
    return Row(
        **vars(_series(record)),
        name=record.name("name"),
        backend=record.get("backend", str),
        chosen_by=record.get("pass", str),
        fixture_sha256=record.get("fixture_sha256", str),
        program_sha256=record.get("program_sha256", str),
        compile_s=record.amount("compile_s", 0),
        search_s=record.amount("search_s", 0),
        checked_against=record.get("checked_against", str, ""),
        rtol=record.amount("rtol", 0),
        atol=record.amount("atol") if record.has("atol") else None,
        threads=record.get("threads", int, 0),
        machine=record.get("machine", dict),
        kernels=tuple(map(_kernel_row, record.parts("kernels"))),
        compiled_from=record.get("compiled_from", str, "object"),
        precision=record.get("precision", str, ""),
        rms_tolerance=record.amount("rms_tolerance") if record.has("rms_tolerance") else None,
        time=record.get("time", str, ""),
        label=record.get("label", str, ""),
        peaks={name: peaks.amount(name) for name in peaks.fields},
        yardstick_version=record.get("yardstick_version", str, ""),
        calm_rounds=record.get("calm_rounds", int, 0),
        one_thread=_series(record.part("one_thread")) if record.has("one_thread") else None,
    )


def read_rows(data: bytes, source: str) -> list[Row]:
    if rows := [read_row(record) for record in read_records(data, source)]:
        return rows
    raise FormatError(f"{source} holds no rows")
