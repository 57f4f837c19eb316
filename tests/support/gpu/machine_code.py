"""What the vendors' compilers really make of a source."""

import re
import subprocess
import tempfile
from importlib.metadata import files
from pathlib import Path

from ocannlc.runtime.gpu import nvrtc
from tests.support import tool


def _output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stdout


def of_nvidia(source, arch):
    """Each kernel's disassembly."""
    nvdisasm = next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cubin")).write_bytes(nvrtc.cubin(source, arch))
        _, *parts = re.split(r"^\.text\.(\w+):$", _output(nvdisasm, "--print-code", path), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def of_amd(source, arch):
    options = f"-x hip --offload-arch={arch} --cuda-device-only -nogpuinc -nogpulib -O3 -S -o - -"
    return _output(tool("clang-19"), *options.split(), input=source)
