"""Has the system's C compiler and binutils make the two libraries."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from ocannlc.formats.errors import ConfigError, InputError, UnsupportedError
from ocannlc.formats.targets import host
from ocannlc.passes.export.public import LIBRARY, PREFIX, functions

# The runtime must run on any processor, to be able to say what that one lacks.
_BASELINES = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}
_DEBIAN_CROSS_PACKAGES = {
    "x86_64": "gcc-x86-64-linux-gnu libc6-dev-amd64-cross",
    "aarch64": "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
}
_LAST_LINES = 12


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnsupportedError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = "".join(f"\n  {line}" for line in done.stderr.splitlines()[-_LAST_LINES:])
        raise UnsupportedError(f"{command[0]} failed with status {done.returncode}{said}")
    return done.stdout.strip()


class Toolchain:
    """The compiler is `command`, or else `$CC`, or else the usual one for the architecture."""

    def __init__(self, architecture: str, command: str | None) -> None:
        is_native = (architecture, "linux") == (host.architecture(), sys.platform)
        usual = ["cc", "gcc", "clang"] if is_native else [f"{architecture}-linux-gnu-gcc"]
        command = command or os.environ.get("CC", "")
        try:
            compiler = shlex.split(command) or [next(filter(shutil.which, usual), usual[0])]
        except ValueError as error:
            raise ConfigError(f"the C compiler's command {command!r} cannot be split into words: {error}") from None
        packages = "gcc libc6-dev" if is_native else _DEBIAN_CROSS_PACKAGES[architecture]
        remedy = f"name one with --cc, or install one (on Debian: {packages})"
        needed = f"this needs a C compiler for {architecture} Linux"
        if not shutil.which(compiler[0]):
            raise UnsupportedError(f"{needed}, and there is no {compiler[0]}; {remedy}")
        machine = _run(*compiler, "-dumpmachine")
        if not (machine.startswith(f"{architecture}-") and "linux" in machine):
            raise UnsupportedError(f"{needed}, and {compiler[0]} is for {machine or 'something else'}; {remedy}")
        self.compiler, self.architecture = compiler, architecture

    def _companion(self, tool: str) -> str:
        if found := shutil.which(_run(*self.compiler, f"-print-prog-name={tool}")):
            return found
        remedy = f"install binutils for {self.architecture}"
        raise UnsupportedError(f"{self.compiler[0]} has no {tool} to go with it; {remedy}")

    def _link(self, name: str, sources: Mapping[str, str], code: Sequence[bytes], folder: Path) -> tuple[bytes, bytes]:
        objcopy, archiver = self._companion("objcopy"), self._companion("ar")
        parts = {file: text.encode() for file, text in sources.items()} | {f"{n}.o": c for n, c in enumerate(code)}
        for file, content in parts.items():
            (folder / file).write_bytes(content)
        inputs = [LIBRARY / "runtime.c", *(folder / file for file in parts if not file.endswith(".h"))]
        # There may be more of them than a command line holds.
        quoted = (str(path).replace("\\", "\\\\").replace('"', '\\"') for path in inputs)
        (listed := folder / "inputs").write_bytes(b"".join(os.fsencode(f'"{path}"\n') for path in quoted))

        whole, static, shared = folder / f"{name}.o", folder / f"lib{name}.a", folder / f"lib{name}.so"
        options = ["-std=gnu11", "-O2", "-fPIC", "-pthread", _BASELINES[self.architecture]]
        _run(*self.compiler, *options, f"-I{LIBRARY}", f"-I{folder}", "-r", "-nostdlib", f"@{listed}", "-o", whole)
        # Every export has a `step_0` and a `work`, so two can share a program only once those are local.
        _run(objcopy, *(f"--keep-global-symbol={PREFIX}{function}" for function in functions()), whole)
        _run(objcopy, *(f"--redefine-sym={PREFIX}{function}={name}{function}" for function in functions()), whole)
        _run(archiver, "rcsD", static, whole)
        linking = ["-shared", "-pthread", f"-Wl,-soname,{shared.name}", "-Wl,-z,defs", "-Wl,-z,noexecstack"]
        _run(*self.compiler, *linking, whole, "-lm", "-o", shared)
        return static.read_bytes(), shared.read_bytes()

    def libraries(self, name: str, sources: Mapping[str, str], code: Sequence[bytes]) -> tuple[bytes, bytes]:
        """Builds the static and the shared library from the runtime, these further sources, and an object's code."""
        try:
            with TemporaryDirectory(prefix="ocannlc-") as folder:
                return self._link(name, sources, code, Path(folder))
        except OSError as error:
            raise InputError(f"cannot build in the temporary folder: {error.strerror}") from None
