"""CUDA, through pycuda. Graphs, which it lacks, come from NVIDIA's own bindings."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.gpu.driver import Buffer, Device, GraphDriver, Kernel, Memory, Module, Place, bytes_at
from ocannlc.runtime.gpu.nvrtc import cached_cubin

# That of NVRTC, whose code an older driver cannot load.
_OLDEST_VERSION = 13
_TOO_OLD = f"install one for CUDA {_OLDEST_VERSION} (release 580 or later), or use --backend opencl"

try:
    from cuda.bindings import driver as bindings
    from pycuda import driver as pycuda
except ImportError as error:
    # pycuda names functions that only CUDA 13 has.
    if "undefined symbol: cu" in str(error):
        raise UnsupportedError(f"the NVIDIA driver is too old ({error}); {_TOO_OLD}") from None
    if "libcuda" in str(error) or "DLL" in str(error):
        raise UnsupportedError(f"no NVIDIA driver is installed ({error})") from None
    raise UnsupportedError(f"CUDA does not load ({error}); pip install 'ocannlc[cuda]'") from None


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        kind = pycuda.MemoryError if status == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY else pycuda.Error
        raise kind(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


def _describe(number: int, driver: str) -> Device:
    handle, named = pycuda.Device(number), pycuda.device_attribute
    attribute = handle.get_attribute
    arch = f"sm_{attribute(named.COMPUTE_CAPABILITY_MAJOR)}{attribute(named.COMPUTE_CAPABILITY_MINOR)}"
    threads, shared = attribute(named.MAX_THREADS_PER_BLOCK), attribute(named.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    gpu = Gpu("cuda", arch, attribute(named.WARP_SIZE), threads, shared, has_f64=True)
    units, kilohertz = attribute(named.MULTIPROCESSOR_COUNT), attribute(named.CLOCK_RATE)
    memory = handle.total_memory()
    return Device(number, handle.name(), "gpu", gpu, units, kilohertz * 1e3, memory, memory, driver)


def devices() -> list[Device]:
    try:
        pycuda.init()
        major, minor = divmod(pycuda.get_driver_version() // 10, 100)
        if major < _OLDEST_VERSION:
            raise UnsupportedError(f"the NVIDIA driver is for CUDA {major}.{minor}; {_TOO_OLD}")
        return [_describe(number, f"CUDA {major}.{minor}") for number in range(pycuda.Device.count())]
    except pycuda.Error as error:
        raise UnsupportedError(f"the NVIDIA driver gives no device: {error}") from None


@cache
def _context(number: int) -> Any:
    """The primary one, which PyTorch and others in this process share."""
    context = pycuda.Device(number).retain_primary_context()
    # Never dropped, even at exit: pycuda would detach it as if it were its own.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
    return context


@contextmanager
def _entering(device: Device) -> Iterator[None]:
    try:
        _context(device.number).push()
        try:
            yield
        finally:
            pycuda.Context.pop()
    except pycuda.Error as error:
        raise device.failure(error, out_of_memory=isinstance(error, pycuda.MemoryError)) from None


class Cuda(GraphDriver):
    """pycuda frees an object when it is dropped, and can only while the context is current. So `_owned` holds them."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, partial(_entering, device))
        self._owned: list[Any] = []
        self.releases.append(self._owned.clear)
        self._timers: dict[tuple[int, ...], tuple[Callable[[], None], list[Any]]] = {}
        with self.current():
            self._own(pycuda.Stream(int(bindings.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            self._handle = bindings.CUstream(self._stream.handle)

    @property
    def _stream(self) -> Any:
        return self._owned[0]

    def _own(self, resource: Any) -> int:
        self._owned.append(resource)
        return len(self._owned) - 1

    def load(self, source: str, gpu: Gpu, cache: Path) -> Module:
        return self._own(pycuda.module_from_buffer(cached_cubin(source, self.device.gpu.arch, cache)))

    def allocate(self, size: int) -> Buffer:
        address = int(self._owned[self._own(pycuda.mem_alloc(size))])
        pycuda.memset_d8_async(address, 0, size, self._stream)
        return address

    def allocate_apart(self, size: int) -> Memory:
        address = _call(bindings.cuMemAlloc, size)
        return Memory(int(address), self._entering, partial(_call, bindings.cuMemFree, address))

    def pinned(self, size: int) -> Array:
        address = _call(bindings.cuMemHostAlloc, size, 0)
        self.releases.append(partial(_call, bindings.cuMemFreeHost, address))
        return bytes_at(int(address), size)

    def copy(self, to: Place, source: Place, size: int) -> None:
        pycuda.memcpy_dtod_async(sum(to), sum(source), size, self._stream)

    def upload(self, place: Place, data: Array) -> None:
        pycuda.memcpy_htod_async(sum(place), data, self._stream)

    def download(self, place: Place, into: Array) -> None:
        pycuda.memcpy_dtoh_async(into, sum(place), self._stream)

    def bind(self, module: Module, launch: Launch, arguments: Sequence[Place]) -> Kernel:
        function, named = self._owned[module].get_function(launch.symbol), pycuda.function_attribute
        declared = function.get_attribute(named.SHARED_SIZE_BYTES)
        self.device.require_shared_memory(f"the kernel {launch.symbol}", declared + launch.shared_bytes)
        # Beyond 48 KiB, a kernel must ask.
        if launch.shared_bytes > function.get_attribute(named.MAX_DYNAMIC_SHARED_SIZE_BYTES):
            function.set_attribute(named.MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
        return self._own(function.prepare("P" * len(arguments))), launch, [sum(place) for place in arguments]

    def launch(self, kernel: Kernel) -> None:
        function, launch, pointers = kernel
        self._owned[function].prepared_async_call(
            (launch.blocks, 1, 1), (launch.threads, 1, 1), self._stream, *pointers, shared_size=launch.shared_bytes
        )

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        # Relaxed, because the collector may free another program's memory meanwhile.
        _call(bindings.cuStreamBeginCapture, self._handle, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            queue()
        except BaseException:
            bindings.cuStreamEndCapture(self._handle)
            raise
        graph = _call(bindings.cuStreamEndCapture, self._handle)
        self.releases.append(partial(_call, bindings.cuGraphDestroy, graph))
        ready = _call(bindings.cuGraphInstantiate, graph, 0)
        self.releases.append(partial(_call, bindings.cuGraphExecDestroy, ready))
        return partial(_call, bindings.cuGraphLaunch, ready, self._handle)

    def _timer(self, kernels: Sequence[Kernel]) -> tuple[Callable[[], None], list[Any]]:
        """A graph with an event between each two kernels, so that no kernel's time holds a wait for Python."""
        events = [_call(bindings.cuEventCreate, 0) for _ in range(len(kernels) + 1)]
        self.releases += [partial(_call, bindings.cuEventDestroy, event) for event in events]
        as_node = bindings.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL

        def queue() -> None:
            _call(bindings.cuEventRecordWithFlags, events[0], self._handle, as_node)
            for kernel, event in zip(kernels, events[1:], strict=True):
                self.launch(kernel)
                _call(bindings.cuEventRecordWithFlags, event, self._handle, as_node)

        return self.record(queue), events

    def time(self, kernels: Sequence[Kernel]) -> list[float]:
        if (key := tuple(function for function, _, _ in kernels)) not in self._timers:
            self._timers[key] = self._timer(kernels)
        replay, events = self._timers[key]
        replay()
        self.wait()
        return [_call(bindings.cuEventElapsedTime, *pair) * 1e-3 for pair in pairwise(events)]

    def wait(self) -> None:
        self._stream.synchronize()

    def synchronize(self) -> None:
        pycuda.Context.synchronize()


DRIVER = Cuda
