"""What a race measured, and on what, as a JSON file of its own."""

import json
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median

from ocannlc.formats.errors import InputError
from ocannlc.formats.files import writing
from ocannlc.formats.targets.host import host_cpu, usable_cores
from race.workloads import ROOT

VERSION = 1


@dataclass(frozen=True)
class Run:
    rounds_ms: list[float]
    error: float
    # Of the direct algorithm, whichever the engine uses.
    flops: int
    resident_mib: float
    # Only ocannlc has one.
    compile_s: float | None = None

    @property
    def ms(self) -> float:
        return median(self.rounds_ms)

    def share_of(self, peak_flops: float) -> float:
        return self.flops / (self.ms / 1e3) / peak_flops


Runs = dict[str, Run]


@dataclass(frozen=True)
class Result:
    # The machine, the versions and the options, in words.
    conditions: str
    # Of all the cores, for one second.
    peak_flops: float = 0.0
    # By case. There are none if any failed.
    runs: Runs = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def _versions() -> Iterator[str]:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        yield f"ocannlc {subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()}"
    for package in ("torch", "onnxruntime", "openvino", "jax", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            yield f"{package} {metadata.version(package)}"


def conditions(rounds: int, settings: Mapping[str, str]) -> str:
    cpu, named = host_cpu(), re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{named[1] if named else cpu.architecture} ({cpu.tune}, {8 * cpu.vector_bytes}-bit vectors)"
    options = [f"cores: {usable_cores()}", f"rounds: {rounds}", *(f"{key}: {value}" for key, value in settings.items())]
    return "; ".join([machine, *options, ", ".join(_versions())])


def save(result: Result, folder: Path, name: str) -> None:
    with writing(folder / f"{name}.json") as file:
        file.write(json.dumps({"version": VERSION} | asdict(result), indent=1).encode())


def load(folder: Path, name: str) -> Result:
    if not (path := folder / f"{name}.json").exists():
        return Result("", failures=[f"there is no result in {folder}"])
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("version")) != VERSION:
            raise InputError(f"{path} has version {version}, and this race reads version {VERSION}")
        return Result(**fields | {"runs": {case: Run(**run) for case, run in fields["runs"].items()}})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a result of the race: {error!r}") from None
