"""AMD's libraries through ctypes: the HIP runtime, and hiprtc, which compiles for it."""

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ocannlc.formats.cache import KernelCache
from ocannlc.formats.errors import UnsupportedError
from ocannlc.runtime.gpu.driver import Rejected

OUT_OF_MEMORY, NO_DEVICE = 2, 100
# The source says where a product and a sum fuse.
OPTIONS = ("-O3", "-std=c++17", "-ffp-contract=off")

_HANDLE, _NEW, _INT = c_void_p, POINTER(c_void_p), POINTER(c_int)
_RUNTIME = {
    "hipGetDeviceCount": (_INT,),
    "hipGetDevice": (_INT,),
    "hipSetDevice": (c_int,),
    "hipRuntimeGetVersion": (_INT,),
    "hipDeviceGetName": (c_char_p, c_int, c_int),
    "hipDeviceTotalMem": (POINTER(c_size_t), c_int),
    "hipDeviceGetAttribute": (_INT, c_int, c_int),
    "hipGetDeviceProperties": (c_void_p, c_int),
    "hipStreamCreateWithFlags": (_NEW, c_uint),
    "hipStreamSynchronize": (_HANDLE,),
    "hipStreamDestroy": (_HANDLE,),
    "hipMalloc": (_NEW, c_size_t),
    "hipFree": (c_void_p,),
    "hipMemsetAsync": (c_void_p, c_int, c_size_t, _HANDLE),
    "hipMemcpyHtoDAsync": (c_void_p, c_void_p, c_size_t, _HANDLE),
    "hipMemcpyDtoHAsync": (c_void_p, c_void_p, c_size_t, _HANDLE),
    "hipModuleLoadData": (_NEW, c_char_p),
    "hipModuleUnload": (_HANDLE,),
    "hipModuleGetFunction": (_NEW, _HANDLE, c_char_p),
    "hipFuncGetAttribute": (_INT, c_int, _HANDLE),
    "hipModuleLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p),
    "hipStreamBeginCapture": (_HANDLE, c_int),
    "hipStreamEndCapture": (_HANDLE, _NEW),
    "hipGraphInstantiateWithFlags": (_NEW, _HANDLE, c_ulonglong),
    "hipGraphLaunch": (_HANDLE, _HANDLE),
    "hipGraphDestroy": (_HANDLE,),
    "hipGraphExecDestroy": (_HANDLE,),
    "hipEventCreate": (_NEW,),
    "hipEventRecord": (_HANDLE, _HANDLE),
    "hipEventElapsedTime": (POINTER(c_float), _HANDLE, _HANDLE),
    "hipEventDestroy": (_HANDLE,),
}
_COMPILER = {
    "hiprtcCreateProgram": (_NEW, c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "hiprtcCompileProgram": (_HANDLE, c_int, POINTER(c_char_p)),
    "hiprtcGetProgramLogSize": (_HANDLE, POINTER(c_size_t)),
    "hiprtcGetProgramLog": (_HANDLE, c_char_p),
    "hiprtcGetCodeSize": (_HANDLE, POINTER(c_size_t)),
    "hiprtcGetCode": (_HANDLE, c_char_p),
    "hiprtcDestroyProgram": (_NEW,),
}


class HipError(Exception):
    def __init__(self, problem: str, status: int) -> None:
        super().__init__(problem)
        self.status = status


def _open(name: str) -> ctypes.CDLL:
    folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "lib"
    for candidate in (str(folder / f"{name}.so"), *(f"{name}.so{suffix}" for suffix in ("", ".7", ".6"))):
        try:
            return ctypes.CDLL(candidate)
        except OSError:
            continue
    raise UnsupportedError(f"no HIP driver is installed: {name}.so does not load; install ROCm, or set ROCM_PATH")


def _library(name: str, signatures: dict[str, Any], describer: str) -> Any:
    """Each of the functions raises `HipError` if it fails."""
    library = _open(name)

    def check(status: Any, function: Any, _: Any) -> Any:
        if status:
            raise HipError(f"{function.__name__} failed: {describe(status).decode()}", status)

    try:
        describe = getattr(library, describer)
        describe.restype = c_char_p
        for symbol, parameters in signatures.items():
            function = getattr(library, symbol)
            function.argtypes, function.errcheck = parameters, check
    except AttributeError as error:
        raise UnsupportedError(f"this ROCm is too old ({error}); install version 6 or later") from None
    return library


@cache
def runtime() -> Any:
    return _library("libamdhip64", _RUNTIME, "hipGetErrorString")


@cache
def _compiler() -> Any:
    return _library("libhiprtc", _COMPILER, "hiprtcGetErrorString")


def result(kind: Any, function: Any, *arguments: Any) -> Any:
    """What a function writes through its first parameter."""
    function(byref(value := kind()), *arguments)
    return value.value


def _text(program: c_void_p, what: str) -> bytes:
    getattr(_compiler(), f"hiprtcGet{what}Size")(program, byref(size := c_size_t()))
    getattr(_compiler(), f"hiprtcGet{what}")(program, data := ctypes.create_string_buffer(size.value))
    return data.raw


def _code_object(source: str, target: str) -> bytes:
    hiprtc = _compiler()
    program = c_void_p(result(c_void_p, hiprtc.hiprtcCreateProgram, source.encode(), b"kernels.hip", 0, None, None))
    options = [option.encode() for option in (f"--offload-arch={target}", *OPTIONS)]
    try:
        hiprtc.hiprtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
        return _text(program, "Code")
    except HipError as error:
        log = _text(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise Rejected(f"hiprtc cannot compile the object's source ({error}):\n{log}") from None
    finally:
        hiprtc.hiprtcDestroyProgram(byref(program))


def cached_code_object(source: str, target: str, cache: Path) -> bytes:
    # hiprtc's own version stays the same from one release to the next.
    version = result(c_int, runtime().hipRuntimeGetVersion)
    recipe = "hiprtc", version, OPTIONS, target, source
    return KernelCache(cache).compiled(recipe, lambda: _code_object(source, target))
