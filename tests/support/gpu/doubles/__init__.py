"""Doubles of the CUDA and HIP driver libraries. The real host code runs over them, with emulated kernels."""

import ctypes
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from ocannlc.runtime.gpu.program import GpuProgram
from tests.support import ROOT, tool
from tests.support.gpu.dialects import SHIMS
from tests.support.gpu.emulator import Module

HERE = Path(__file__).parent
LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so"}


def _installed(package, pattern):
    spec = find_spec(package)
    found = [path for folder in (spec and spec.submodule_search_locations) or () for path in Path(folder).glob(pattern)]
    if not found:
        pytest.skip(f"{package} is not installed")
    return found[0]


def _refusing_the_rest(folder):
    """pycuda names far more of the driver than it calls here, and will not load unless all of that exists."""
    names = set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", _installed("pycuda", "_driver.*").read_bytes()))
    lines = (f"__attribute__((weak)) int {name.decode()}(void) {{ return 801; }}\n" for name in sorted(names))
    (path := folder / "rest.c").write_text("".join(lines))
    return ["-x", "c", path]


def build(backend, folder):
    """The environment in which a process finds the double."""
    (library := folder / "lib").mkdir()
    name, more = LIBRARIES[backend], []
    if backend == "cuda":
        more = [f"-I{_installed('nvidia', '*/include/cuda.h').parent}", *_refusing_the_rest(folder)]
    else:
        (library / "libhiprtc.so").symlink_to(name)
    options = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{name}", "-o", library / name]
    subprocess.run([tool("g++"), *options, HERE / f"{backend}.cpp", *more], check=True)
    return {"LD_LIBRARY_PATH": str(library), "ROCM_PATH": str(folder), "PYTHONPATH": str(ROOT)}


def emulate_kernels(backend):
    """From now on, the double knows the kernels of each program that is loaded. The result reads its counters."""
    double, load, modules = ctypes.CDLL(LIBRARIES[backend]), GpuProgram.__init__, {}

    def load_with_kernels(self, unit, *arguments):
        made = unit.program
        launches = {launch.symbol: launch for plan in made.plans for launch in plan.launches if launch.blocks}
        if made.code not in modules:
            modules[made.code] = Module(made.code[0].decode(), launches, warp=made.target.warp, **SHIMS[backend])
        for symbol, launch in launches.items():
            launcher = modules[made.code]._library[f"launch_{symbol}"]
            double.double_define(symbol.encode(), launcher, len(launch.arguments), 48 << 10)
        load(self, unit, *arguments)

    GpuProgram.__init__ = load_with_kernels
    double.double_count.restype = ctypes.c_long
    return lambda name: double.double_count(name.encode())
