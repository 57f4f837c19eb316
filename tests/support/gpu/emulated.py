"""A driver whose device is the emulator, so that a whole object's launch plan runs on the CPU."""

from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ocannlc.runtime.gpu import program as runtime
from ocannlc.runtime.gpu.driver import Device, Driver
from tests.support.gpu.emulator import Fault, Module

MARGIN, POISON = 4096, 0xFF


class Emulator(Driver):
    """Poison surrounds each buffer. A read of it spoils a result, and a write to it is a fault."""

    def __init__(self, device, build):
        super().__init__(device)
        self.build, self.allocations = build, []

    def current(self):
        return nullcontext()

    def load(self, source, gpu, cache):
        return self.build(source)

    def allocate(self, size):
        whole = np.full(size + 2 * MARGIN, POISON, np.uint8)
        start = MARGIN - whole.ctypes.data % 256
        whole[start : start + size] = 0
        self.allocations.append((whole[:start], whole[start + size :]))
        return whole[start : start + size]

    def pinned(self, size):
        return np.full(size, POISON, np.uint8)

    def copy(self, to, source, size):
        self.upload(to, source[0][source[1] :][:size])

    def upload(self, place, data):
        place[0][place[1] :][: data.size] = data

    def download(self, place, into):
        into[:] = place[0][place[1] :][: into.size]

    def bind(self, module, launch, arguments):
        return module, launch, [buffer.ctypes.data + offset for buffer, offset in arguments]

    def launch(self, kernel):
        module, launch, addresses = kernel
        module.launch(launch.symbol, launch.blocks, launch.threads, launch.shared_bytes, addresses)

    def time(self, kernels):
        raise NotImplementedError("an emulator says nothing of speed")

    def wait(self):
        if any((margin != POISON).any() for margins in self.allocations for margin in margins):
            raise Fault("a write outside a buffer")


def emulated(unit, **options):
    """An object as a program that runs under the emulator. The options are those of `Module`."""
    gpu = unit.program.target
    symbols = [launch.symbol for plan in unit.program.plans for launch in plan.launches if launch.blocks]
    device = Device(0, "emulator", "cpu", gpu, 1, 1e9, 1 << 32, 1 << 32, "fibers")
    driver = Emulator(device, lambda source: Module(source, symbols, warp=gpu.warp, **options))
    with (
        patch.object(runtime, "choose_device", lambda *_: device),
        patch.object(runtime, "open_driver", lambda _: driver),
    ):
        return runtime.GpuProgram(unit, "auto", Path())
