"""OpenCL, through pyopencl.

OpenCL cannot point into a buffer, so each of a launch's arguments is two parameters of the kernel: the buffer, and a
`ulong` offset in bytes. If the launch supplies shared memory, a `local` pointer comes last.
"""

import ctypes
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyopencl as cl

from ocannlc.formats.cache import make_folder
from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.gpu.driver import Buffer, Device, Driver, Kernel, Module, Place, Rejected

_AMD, _NVIDIA = 0x1002, 0x10DE


def _kind(handle: Any) -> Literal["gpu", "cpu", "accelerator"]:
    return "gpu" if handle.type & cl.device_type.GPU else "cpu" if handle.type & cl.device_type.CPU else "accelerator"


@cache
def _handles() -> list[Any]:
    """GPUs come first, whichever platform has them."""
    try:
        handles = [handle for platform in cl.get_platforms() for handle in platform.get_devices()]
    except cl.Error as error:
        is_absent = error.code == cl.status_code.PLATFORM_NOT_FOUND_KHR
        cause = "no OpenCL driver is installed" if is_absent else f"OpenCL does not start: {error}"
        raise UnsupportedError(f"{cause}; install your GPU maker's driver, or PoCL to run on the CPU") from None
    return sorted(handles, key=lambda handle: ("gpu", "accelerator", "cpu").index(_kind(handle)))


def _reserved_bytes(handle: Any) -> int:
    """NVIDIA's compiler adds local memory of its own to a kernel's, so not all that the device reports can be had."""
    return 1024 if handle.vendor_id == _NVIDIA else 0


def _tick_seconds(handle: Any) -> float:
    """Events should count nanoseconds, but Apple's count the ticks of the system's clock."""
    if handle.platform.name != "Apple":
        return 1e-9
    ctypes.CDLL(None).mach_timebase_info(fraction := (ctypes.c_uint32 * 2)())
    return float(1e-9 * fraction[0] / fraction[1])


def _describe(number: int, handle: Any) -> Device:
    # No OpenCL kernel relies on the warp's size. It only guides the search, and AMD's 64 suits its cards of 32 too.
    warp, extensions = 64 if handle.vendor_id == _AMD else 32, handle.extensions.split()
    threads = min(handle.max_work_group_size, handle.max_work_item_sizes[0])
    shared = handle.local_mem_size - _reserved_bytes(handle)
    gpu = Gpu("opencl", "generic", warp, threads, shared, "cl_khr_fp64" in extensions)
    units, hertz = handle.max_compute_units, handle.max_clock_frequency * 1e6
    memory, most_buffer = handle.global_mem_size, handle.max_mem_alloc_size
    driver = f"{handle.platform.name} {handle.driver_version}"
    return Device(number, handle.name.strip(), _kind(handle), gpu, units, hertz, memory, most_buffer, driver)


def devices() -> list[Device]:
    try:
        return [_describe(number, handle) for number, handle in enumerate(_handles())]
    except cl.Error as error:
        raise UnsupportedError(f"an OpenCL driver does not describe its device: {error}") from None


@cache
def _context(number: int) -> Any:
    return cl.Context([_handles()[number]])


class OpenCl(Driver):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        with self.current():
            self._handle, self._context = _handles()[device.number], _context(device.number)
            self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        # pyopencl waits for a copy as soon as its event is dropped.
        self._copies: list[Any] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self.device.failure(error, out_of_memory=isinstance(error, cl.MemoryError)) from None

    def load(self, source: str, gpu: Gpu, cache: Path) -> Module:
        """pyopencl caches binaries, unless it knows that the driver does."""
        with suppress(OSError):
            make_folder(cache / "opencl")
        options = []
        if self._handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                return cl.Program(self._context, source).build(["-w", *options], cache_dir=str(cache / "opencl"))
            except cl.Error as error:
                # NVIDIA's driver reports its assembler's refusals as an invalid binary.
                if error.code not in (cl.status_code.BUILD_PROGRAM_FAILURE, cl.status_code.INVALID_BINARY):
                    raise
                # Some drivers refuse too much shared memory here.
                self.device.require_shared_memory("the object", gpu.shared_bytes)
                raise Rejected(f"{self.device.driver} cannot compile the object's source: {error}") from None

    def allocate(self, size: int) -> Buffer:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_fill_buffer(self._queue, buffer, np.uint8(0), 0, size)
        return buffer

    def pinned(self, size: int) -> Array:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        mapped: Array
        mapped, _ = cl.enqueue_map_buffer(self._queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, size, "u1")
        return mapped

    def copy(self, to: Place, source: Place, size: int) -> None:
        cl.enqueue_copy(self._queue, to[0], source[0], byte_count=size, dst_offset=to[1], src_offset=source[1])

    def upload(self, place: Place, data: Array) -> None:
        self._copies.append(cl.enqueue_copy(self._queue, place[0], data, dst_offset=place[1], is_blocking=False))

    def download(self, place: Place, into: Array) -> None:
        self._copies.append(cl.enqueue_copy(self._queue, into, place[0], src_offset=place[1], is_blocking=False))

    def bind(self, module: Module, launch: Launch, arguments: Sequence[Place]) -> Kernel:
        kernel = cl.Kernel(module, launch.symbol)
        values: list[Any] = [value for buffer, offset in arguments for value in (buffer, np.uint64(offset))]
        if launch.shared_bytes:
            values.append(cl.LocalMemory(launch.shared_bytes))
        assert kernel.num_args == len(values), f"{launch.symbol} takes {kernel.num_args} values, not {len(values)}"
        for position, value in enumerate(values):
            kernel.set_arg(position, value)
        shared = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, self._handle)
        self.device.require_shared_memory(f"the kernel {launch.symbol}", shared - _reserved_bytes(self._handle))
        return kernel, (launch.blocks * launch.threads,), (launch.threads,)

    def launch(self, kernel: Kernel) -> Any:
        """Gives the kernel's event."""
        try:
            return cl.enqueue_nd_range_kernel(self._queue, *kernel)
        except cl.LogicError as error:
            if error.code != cl.status_code.INVALID_WORK_GROUP_SIZE:
                raise
            most = kernel[0].get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._handle)
            problem = f"{self.device.title} runs {kernel[0].function_name} with at most {most} threads in a block"
            raise UnsupportedError(f"{problem}, and its schedule has {kernel[2][0]}") from None

    def time(self, kernels: Sequence[Kernel]) -> list[float]:
        events = [self.launch(kernel) for kernel in kernels]
        self.wait()
        return [(event.profile.end - event.profile.start) * _tick_seconds(self._handle) for event in events]

    def wait(self) -> None:
        self._queue.finish()
        self._copies.clear()


DRIVER = OpenCl
