"""What results were measured on."""

import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ocannlc.bench.calibration import calibrated
from ocannlc.formats.targets.host import host_cpu, usable_cores
from race.exported import CACHE

ROOT = Path(__file__).parents[2]


def peak_flops() -> float:
    """Just now: one core's multiply-adds, times the cores."""
    return usable_cores() * calibrated(CACHE, again=True).flops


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
