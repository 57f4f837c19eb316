"""HIP, on AMD's runtime."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.gpu.driver import Buffer, Device, Kernel, Module, Place
from ocannlc.runtime.gpu.graphs import GraphDriver
from ocannlc.runtime.gpu.limits import out_of_memory, require_shared_memory
from ocannlc.runtime.gpu.rocm import NO_DEVICE, OUT_OF_MEMORY, HipError, cached_code_object, result, runtime

# Of hipDeviceAttribute_t: WarpSize, MaxThreadsPerBlock, MaxSharedMemoryPerBlock, MultiprocessorCount and ClockRate.
_ATTRIBUTES = (87, 56, 74, 63, 5)
_SHARED_SIZE_BYTES, _NON_BLOCKING, _RELAXED = 1, 1, 2
_NAME_BYTES, _MOST_PROPERTY_BYTES = 256, 8192


def _arch(number: int) -> str:
    """No attribute gives it, and its place among the properties depends on the release. They start with the name."""
    runtime().hipGetDeviceProperties(properties := ctypes.create_string_buffer(_MOST_PROPERTY_BYTES), number)
    if found := re.search(rb"gfx[0-9a-f]{3,4}", properties.raw[_NAME_BYTES:]):
        return found[0].decode()
    raise UnsupportedError(f"the HIP driver does not say what architecture device {number} has")


def _describe(number: int) -> Device:
    hip = runtime()
    hip.hipDeviceGetName(name := ctypes.create_string_buffer(_NAME_BYTES), _NAME_BYTES, number)
    warp, threads, shared, units, kilohertz = (result(c_int, hip.hipDeviceGetAttribute, a, number) for a in _ATTRIBUTES)
    gpu = Gpu("hip", _arch(number), warp, threads, shared, has_f64=True)
    memory, version = result(c_size_t, hip.hipDeviceTotalMem, number), result(c_int, hip.hipRuntimeGetVersion)
    driver = f"HIP {version // 10_000_000}.{version // 100_000 % 100}"
    return Device(number, name.value.decode(), "gpu", gpu, units, kilohertz * 1e3, memory, memory, driver)


def devices() -> list[Device]:
    try:
        return [_describe(number) for number in range(result(c_int, runtime().hipGetDeviceCount))]
    except HipError as error:
        if error.status == NO_DEVICE:
            return []
        raise UnsupportedError(f"the HIP driver gives no device: {error}") from None


@contextmanager
def _entering(device: Device) -> Iterator[None]:
    hip = runtime()
    try:
        before = result(c_int, hip.hipGetDevice)
        hip.hipSetDevice(device.number)
        try:
            yield
        finally:
            hip.hipSetDevice(before)
    except HipError as error:
        if error.status == OUT_OF_MEMORY:
            raise out_of_memory(device, error) from None
        raise UnsupportedError(f"{device.title} failed: {error}") from None


class Hip(GraphDriver):
    def __init__(self, device: Device) -> None:
        super().__init__(device, partial(_entering, device))
        self._hip = hip = runtime()
        self._events: list[int] = []
        with self.current():
            self._stream = self._new(hip.hipStreamDestroy, hip.hipStreamCreateWithFlags, _NON_BLOCKING)

    def _new(self, release: Any, create: Any, *arguments: Any) -> int:
        handle: int = result(c_void_p, create, *arguments)
        self.releases.append(partial(release, handle))
        return handle

    def load(self, source: str, gpu: Gpu, cache: Path) -> Module:
        # The runtime may read the image for as long as the module lives.
        self._image = cached_code_object(source, self.device.gpu.arch, cache)
        return self._new(self._hip.hipModuleUnload, self._hip.hipModuleLoadData, self._image)

    def allocate(self, size: int) -> Buffer:
        address = self._new(self._hip.hipFree, self._hip.hipMalloc, size)
        self._hip.hipMemsetAsync(address, 0, size, self._stream)
        return address

    def upload(self, place: Place, data: Array) -> None:
        self._hip.hipMemcpyHtoDAsync(sum(place), data.ctypes.data, data.nbytes, self._stream)

    def download(self, place: Place, into: Array) -> None:
        self._hip.hipMemcpyDtoHAsync(into.ctypes.data, sum(place), into.nbytes, self._stream)

    def bind(self, module: Module, launch: Launch, arguments: Sequence[Place]) -> Kernel:
        function = result(c_void_p, self._hip.hipModuleGetFunction, module, launch.symbol.encode())
        declared = result(c_int, self._hip.hipFuncGetAttribute, _SHARED_SIZE_BYTES, function)
        require_shared_memory(f"the kernel {launch.symbol}", declared + launch.shared_bytes, self.device)
        pointers = [c_void_p(sum(place)) for place in arguments]
        return function, launch, (c_void_p * len(pointers))(*map(ctypes.addressof, pointers)), pointers

    def launch(self, kernel: Kernel) -> None:
        function, launch, parameters, _ = kernel
        grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
        self._hip.hipModuleLaunchKernel(function, *grid, *block, launch.shared_bytes, self._stream, parameters, None)

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        hip, graph = self._hip, c_void_p()
        hip.hipStreamBeginCapture(self._stream, _RELAXED)
        try:
            queue()
        except BaseException:
            with suppress(HipError):
                hip.hipStreamEndCapture(self._stream, byref(graph))
            raise
        hip.hipStreamEndCapture(self._stream, byref(graph))
        self.releases.append(partial(hip.hipGraphDestroy, graph))
        ready = self._new(hip.hipGraphExecDestroy, hip.hipGraphInstantiateWithFlags, graph, 0)
        return partial(hip.hipGraphLaunch, ready, self._stream)

    def time(self, kernels: Sequence[Kernel]) -> list[float]:
        """A kernel that is shorter than a launch from Python is given the launch's time."""
        hip = self._hip
        while len(self._events) <= len(kernels):
            self._events.append(self._new(hip.hipEventDestroy, hip.hipEventCreate))
        events = self._events[: len(kernels) + 1]
        hip.hipEventRecord(events[0], self._stream)
        for kernel, event in zip(kernels, events[1:], strict=True):
            self.launch(kernel)
            hip.hipEventRecord(event, self._stream)
        self.wait()
        return [result(c_float, hip.hipEventElapsedTime, *pair) * 1e-3 for pair in pairwise(events)]

    def wait(self) -> None:
        self._hip.hipStreamSynchronize(self._stream)


DRIVER = Hip
