"""A bench row: one checked measurement of one variant of a program, as a line of JSON.

The fields that have defaults are optional, so adding one needs no new version of the format.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ocannlc.formats.errors import FormatError
from ocannlc.formats.results.json_lines import Record, read_records

ROW_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class KernelRow:
    """A zero in `bytes`, `floor_ms` or `estimate_ms` means that the figure is not known."""

    name: str
    instructions: str
    tasks: int
    ms: float
    gflops: float
    bytes: int
    floor_ms: float
    # What sets the floor: `compute`, or the level of memory.
    bound: str
    estimate_ms: float
    # The source lines or ONNX nodes that it computes, and the weights that it reads or updates.
    origins: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    # With `bench --nests`, each loop nest's part of `ms`, by the name of its stage.
    nests_ms: dict[str, float] = field(default_factory=dict)

    @property
    def flops(self) -> float:
        return self.gflops * self.ms * 1e6


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    backend: str
    chosen_by: str = field(metadata={"key": "pass"})
    fixture_sha256: str
    program_sha256: str
    samples_ms: tuple[float, ...]
    compile_s: float
    search_s: float
    checked_against: str
    rtol: float
    atol: float | None
    threads: int
    machine: dict[str, Any]
    kernels: tuple[KernelRow, ...]
    compiled_from: str
    precision: str
    rms_tolerance: float | None
    time: str
    label: str
    # Of the cores in use: GFLOP/s under `compute`, and GB/s under each level of memory.
    peaks: dict[str, float]
    # The inputs' names and types, which tell an object's variants apart.
    inputs: str = ""
    # The file that `bench` was given, and the options that chose a program from it.
    source: str = ""
    profile: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    # Of the ocannlc that timed it.
    version: str = ""

    @property
    def benchmark(self) -> tuple[str, str, str]:
        """Only rows that agree in this can be compared."""
        return self.name, self.backend, self.fixture_sha256

    @property
    def title(self) -> str:
        return self.name if self.backend == "cpu" else f"{self.name} ({self.backend})"

    @property
    def inputs_text(self) -> str:
        return self.inputs or f"inputs {self.fixture_sha256[:12]}"

    @property
    def machine_name(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in sorted(self.machine.items()))

    @property
    def kernels_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    @property
    def floor_ms(self) -> float:
        """0 unless every kernel has one."""
        is_known = all(kernel.bound for kernel in self.kernels)
        return sum(kernel.floor_ms for kernel in self.kernels) if is_known else 0

    def percentile(self, share: int) -> float:
        return float(np.percentile(self.samples_ms, share))


def row_line(row: Row) -> str:
    fields = {"pass" if key == "chosen_by" else key: value for key, value in asdict(row).items()}
    first = {"format_version": ROW_VERSION, "name": row.name, "checked": True}
    return json.dumps(first | {f"p{share}_ms": row.percentile(share) for share in (10, 50, 90)} | fields) + "\n"


def read_row(record: Record) -> Row:
    record.require_version(ROW_VERSION)
    if not record.has("samples_ms"):
        record.refuse("this is not a row of `ocannlc bench --json`: it has no samples_ms")
    if not record.get("checked", bool):
        record.refuse("the row's result was not checked, so its times mean nothing")
    row = record.to(Row)
    if not min(row.samples_ms, default=0):
        record.refuse("samples_ms must hold at least one time, and each must be above 0")
    return row


def read_rows(data: bytes, source: str) -> list[Row]:
    if rows := [read_row(record) for record in read_records(data, source)]:
        return rows
    raise FormatError(f"{source} holds no rows")
