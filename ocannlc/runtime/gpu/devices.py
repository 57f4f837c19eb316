"""Lists a back end's devices, and chooses one by `gpu.device`."""

import os
from importlib import import_module
from types import ModuleType

from ocannlc.formats.config.keys import AUTO
from ocannlc.formats.errors import UnsupportedError, require_extra
from ocannlc.runtime.gpu.driver import Device, Driver

RUNNING_BACKENDS = ("opencl", "cuda", "hip")

_started_by: dict[str, int] = {}


def is_inherited(backend: str) -> bool:
    """A forked child inherits a driver's state without its threads, and would hang or crash if it used it."""
    return _started_by.setdefault(backend, os.getpid()) != os.getpid()


def require_same_process(backend: str) -> None:
    if is_inherited(backend):
        raise UnsupportedError(
            f"the {backend} driver was started before this process was forked, and cannot be used after; "
            "start processes with multiprocessing's `spawn`"
        )


def _driver_module(backend: str) -> ModuleType:
    if backend == "metal":
        raise UnsupportedError(
            "the metal back end's code can be printed but not run; on Apple's GPUs use --backend opencl"
        )
    if backend != "hip":
        require_extra(backend, f"running on {backend}")
    require_same_process(backend)
    return import_module(f"ocannlc.runtime.gpu.{backend}")


def devices_of(backend: str) -> list[Device]:
    """The back end's devices: at least one, with GPUs first."""
    found: list[Device] = _driver_module(backend).devices()
    if not found:
        raise UnsupportedError(f"the {backend} driver finds no device")
    return found


def choose_device(backend: str, wanted: str = AUTO) -> Device:
    """`wanted` is `auto`, a device's number, or a part of its name."""
    found = devices_of(backend)
    for device in found:
        if wanted in (AUTO, str(device.number)) or (not wanted.isdigit() and wanted.lower() in device.name.lower()):
            return device
    choices = ", ".join(f"{device.number} ({device.name})" for device in found)
    raise UnsupportedError(f"gpu.device is {wanted}, and {backend} has no such device; it has {choices}")


def open_driver(device: Device) -> Driver:
    driver: Driver = _driver_module(device.gpu.backend).DRIVER(device)
    return driver
