"""The ways in which makers' OpenCL drivers differ from PoCL, on PoCL's device in disguise."""

import ctypes
from types import SimpleNamespace

import pytest

import ocannlc as oc
from tests.support import opencl

cl = pytest.importorskip("pyopencl")
from ocannlc.runtime.gpu import opencl as ours  # noqa: E402


class Disguised:
    def __init__(self, **facts):
        opencl()
        self.real, self.facts = ours._handles()[0], facts

    def __getattr__(self, name):
        return self.facts[name] if name in self.facts else getattr(self.real, name)


def described(monkeypatch, **facts):
    handle = Disguised(**facts)
    monkeypatch.setattr(ours, "_handles", lambda: [handle])
    return ours.devices()[0]


def test_an_amd_device_is_described_without_its_own_queries(monkeypatch):
    assert described(monkeypatch, vendor_id=0x1002, extensions="cl_amd_device_attribute_query").gpu.warp == 64


def test_nvidias_compiler_is_left_room_in_local_memory(monkeypatch):
    assert described(monkeypatch, vendor_id=0x10DE, local_mem_size=48 << 10).gpu.shared_bytes == 47 << 10


def test_apples_events_count_ticks(monkeypatch):
    def of_apple_silicon(fraction):
        fraction[:] = 125, 3

    apple = Disguised(platform=SimpleNamespace(name="Apple"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mach_timebase_info=of_apple_silicon))
    assert (ours._tick_seconds(apple), ours._tick_seconds(apple.real)) == pytest.approx((125e-9 / 3, 1e-9))


def test_a_call_that_the_driver_calls_invalid_is_an_error_of_ours():
    driver = ours.OpenCl(opencl())
    with pytest.raises(oc.UnsupportedError, match="INVALID_BUFFER_SIZE"), driver.current():
        driver.allocate(0)


def test_binaries_are_cached_where_the_driver_has_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pyopencl.characterize.has_src_build_cache", lambda _: None)
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    device = opencl()
    ours.OpenCl(device).load("kernel void nothing() {}", device.gpu, tmp_path)
    assert list(tmp_path.glob("opencl/**/binary"))
