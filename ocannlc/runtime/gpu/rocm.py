"""AMD's libraries through ctypes: the HIP runtime, and hiprtc, which compiles for it."""

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ocannlc.formats.cache import CodeCache
from ocannlc.formats.errors import UnsupportedError
from ocannlc.runtime.gpu.driver import Rejected

OUT_OF_MEMORY, NO_DEVICE = 2, 100
# The source says where a product and a sum fuse.
OPTIONS = ("-O3", "-std=c++17", "-ffp-contract=off")


class HipError(Exception):
    def __init__(self, problem: str, status: int) -> None:
        super().__init__(problem)
        self.status = status


@cache
def _open(name: str) -> ctypes.CDLL:
    folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "lib"
    problems = []
    for candidate in (str(folder / f"{name}.so"), *(f"{name}.so{suffix}" for suffix in ("", ".7", ".6"))):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            # That a file is absent says less than why one that is there does not load.
            is_absent = str(error).startswith(f"{candidate}: cannot open shared object file: No such file")
            problems.append((is_absent, str(error)))
    _, problem = min(problems, key=lambda each: each[0])
    raise UnsupportedError(f"no HIP driver is installed, or it is broken ({problem}); install ROCm, or set ROCM_PATH")


def call(name: str, *arguments: Any) -> None:
    """Calls a function of either library, and raises `HipError` if it fails.

    Every parameter is an integer or a pointer, and on ROCm's systems each is passed in 64 bits. So no signatures are
    declared, and every `int` is widened, which ctypes would otherwise cut to 32 bits.
    """
    prefix, file = ("hiprtc", "libhiprtc") if name.startswith("hiprtc") else ("hip", "libamdhip64")
    if not hasattr(library := _open(file), name):
        raise UnsupportedError(f"this ROCm is too old (it lacks {name}); install version 6 or later")
    if status := getattr(library, name)(*(c_int64(each) if isinstance(each, int) else each for each in arguments)):
        describe = library[f"{prefix}GetErrorString"]
        describe.restype = c_char_p
        raise HipError(f"{name} failed: {describe(status).decode()}", status)


def result(kind: Any, name: str, *arguments: Any) -> Any:
    """What a function writes through its first parameter."""
    call(name, byref(value := kind()), *arguments)
    return value.value


def _text(program: int, what: str) -> bytes:
    call(f"hiprtcGet{what}Size", program, byref(size := c_size_t()))
    call(f"hiprtcGet{what}", program, data := ctypes.create_string_buffer(size.value))
    return data.raw


def _code_object(source: str, target: str) -> bytes:
    program = result(c_void_p, "hiprtcCreateProgram", source.encode(), b"kernels.hip", 0, None, None)
    options = [option.encode() for option in (f"--offload-arch={target}", *OPTIONS)]
    try:
        call("hiprtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
        return _text(program, "Code")
    except HipError as error:
        log = _text(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise Rejected(f"hiprtc cannot compile the object's source ({error}):\n{log}") from None
    finally:
        call("hiprtcDestroyProgram", byref(c_void_p(program)))


def cached_code_object(source: str, target: str, cache: Path) -> bytes:
    # hiprtc's own version stays the same from one release to the next.
    recipe = "hiprtc", result(c_int, "hipRuntimeGetVersion"), OPTIONS, target, source
    return CodeCache(cache).compiled(recipe, lambda: _code_object(source, target))
