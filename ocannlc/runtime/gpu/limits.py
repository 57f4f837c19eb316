"""Refuses an object that a device cannot run, before anything is compiled for it."""

from collections.abc import Mapping, Sequence

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.objects import Object
from ocannlc.runtime.gpu.driver import Device

_ADVICE = "use a smaller batch, memory.budget or precision.storage"


def require_fit(program: Object, gpu: Gpu, device: Device) -> None:
    has, launches = device.gpu, [launch for plan in program.plans for launch in plan.launches]
    threads = max((launch.threads for launch in launches), default=0)
    # A later architecture might run the source, but not by the instructions that its kernels are labelled with.
    if gpu.arch != has.arch:
        problem = f"is for {gpu.arch}, and {device.title} is {has.arch}"
    elif threads > has.most_threads:
        problem = f"has blocks of {threads} threads, and {device.title} allows {has.most_threads}"
    elif gpu.has_f64 and not has.has_f64:
        problem = f"relies on f64, which {device.title} lacks"
    else:
        return
    raise UnsupportedError(f"the object {problem}; compile it again for this device")


def require_shared_memory(what: str, size: int, device: Device) -> None:
    """Only the driver knows how much a kernel declares."""
    if size > device.gpu.shared_bytes:
        raise UnsupportedError(
            f"{what} needs {size} bytes of shared memory, and {device.title} has "
            f"{device.gpu.shared_bytes}; compile it again for this device"
        )


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB"


def require_room(buffers: Mapping[str, Sequence[int]], device: Device) -> None:
    """`buffers` holds the sizes of the buffers of each purpose."""
    if (total := sum(map(sum, buffers.values()))) > device.memory_bytes:
        parts = ", ".join(f"{what} {_mebibytes(sum(sizes))}" for what, sizes in buffers.items())
        raise UnsupportedError(
            f"the program needs {_mebibytes(total)} of device memory ({parts}), "
            f"and {device.title} has {_mebibytes(device.memory_bytes)}; {_ADVICE}"
        )
    for what, sizes in buffers.items():
        if (size := max(sizes, default=0)) > device.most_buffer_bytes:
            raise UnsupportedError(
                f"the program needs {_mebibytes(size)} of device memory in one piece for its {what}, "
                f"and {device.title} gives at most {_mebibytes(device.most_buffer_bytes)}; {_ADVICE}"
            )


def out_of_memory(device: Device, cause: object) -> UnsupportedError:
    return UnsupportedError(f"{device.title} has too little free memory ({cause}); free some, or {_ADVICE}")
