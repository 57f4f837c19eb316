"""Runs an object of any GPU back end here: OpenCL on its device, and the others under the emulator."""

import random
import re

from ocannlc import driver
from ocannlc.formats.config.settings import Request, resolve
from tests.support.gpu.blockings import reblocked
from tests.support.gpu.emulated import emulated
from tests.support.schedules import drawn_schedule

ARCHS = {"opencl": "generic", "cuda": "sm_80", "hip": "gfx90a", "metal": "apple7"}


def hip_as_cpp(source):
    source = re.sub(r'extern "C" __attribute__\(\(device\)\).*', "", source)
    source = re.sub(r'extern "C" __attribute__\(\(global.*|__attribute__\(\(device, always_inline\)\)', "", source)
    return source.replace("__attribute__((shared, ", "EMU_SHARED __attribute__((")


def metal_as_cpp(source):
    """Buffers must be numbered in order, since the emulator passes them so."""
    for signature in re.findall(r"kernel void .*", source):
        numbers = re.findall(r"\[\[buffer\((\d+)\)\]\]", signature)
        assert numbers == [str(number) for number in range(min(len(numbers), 31))]
    positions = r",\s*u32 (\w+) \[\[thread_position_in_threadgroup]], u32 (\w+) \[\[threadgroup_position_in_grid]]\) \{"
    source = re.sub(positions, r") { const u32 \1 = emu::thread.x, \2 = emu::block.x;", source)
    source = re.sub(r"\[\[\w+\(\d+\)]]( kernel)?|#include <metal_stdlib>", "", source)
    source = re.sub(r"\bthread (?=\w+&)", "", source)
    return re.sub(r"threadgroup (u8 \w+\[)", r"EMU_SHARED \1", source)


SHIMS = {
    "cuda": {},
    "hip": {"header": "hip.h", "translate": hip_as_cpp},
    "metal": {"header": "metal.h", "translate": metal_as_cpp},
}


def loaded(scheduled, settings):
    return load_object(driver.codegen(scheduled, settings), settings)


def load_object(unit, settings):
    backend = unit.program.target.backend
    return driver.runnable(unit, settings) if backend == "opencl" else emulated(unit, **SHIMS[backend])


def scheduled_for(backend, model, keys=None, seed=None):
    """The shaped unit, the scheduled one and the settings. With a seed, the schedule is drawn at random."""
    settings = resolve(Request({"backend": backend, "gpu.arch": ARCHS[backend], **(keys or {})}))
    shaped = driver.shapes(driver.frontend(model, settings, {}, None), settings, {})
    shaped = driver.grad_if_asked(shaped, settings, ())
    affine = driver.lower(shaped, settings)
    if seed is None:
        return shaped, driver.schedule(affine, settings), settings
    return shaped, reblocked(drawn_schedule(affine, settings, seed), random.Random(seed)), settings


def with_reference(backend, model, keys=None, seed=None):
    """The program on a back end, and then on the reference evaluator."""
    shaped, scheduled, settings = scheduled_for(backend, model, keys, seed)
    return loaded(scheduled, settings), driver.runnable(shaped, settings)
