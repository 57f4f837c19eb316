"""What the machine that we are running on has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.targets.machine import LEVELS, Cpu


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, -(-int(quota) // int(period)))
    return cores


def _container_memory(root: Path) -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers):
                for level in (own := Path(group.lstrip("/")), *own.parents):
                    with suppress(OSError, ValueError):
                        yield int((root / "sys/fs/cgroup" / controllers / level / name).read_text())


@cache
def memory_bytes(root: Path = Path("/")) -> int | None:
    """Past a container's limit, the kernel kills the process with no message."""
    limits = list(_container_memory(root))
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=None)


def require_memory(needed: int, what: str) -> None:
    if (present := memory_bytes()) and needed > present:
        raise UnsupportedError(
            f"{what} needs {needed / 2**30:.1f} GiB of memory, and this machine has {present / 2**30:.1f} GiB"
        )


def architecture() -> str:
    import platform

    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def _aarch64_features() -> frozenset[str]:
    """As Linux lists them, for scalars and for vectors."""
    with suppress(OSError):
        if {"fphp", "asimdhp"} <= set(Path("/proc/cpuinfo").read_text().split()):
            return frozenset({"neon", "fullfp16"})
    return frozenset({"neon"})


@cache
def features() -> frozenset[str]:
    if architecture() == "aarch64":
        return _aarch64_features()
    from llvmlite import binding

    return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)


def _cache_bytes(level: int) -> int | None:
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with suppress(OSError, ValueError):
            found, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
    return None


def shared_cache_bytes() -> int:
    """Of the third level, or 0 if the system reports none."""
    return _cache_bytes(3) or 0


@cache
def host_cpu() -> Cpu:
    from llvmlite import binding

    for level in LEVELS.values():
        if level.architecture == architecture() and features().issuperset(level.features):
            return replace(
                level.with_extensions(features()),
                tune=binding.get_host_cpu_name(),
                l1_bytes=_cache_bytes(1) or level.l1_bytes,
                l2_bytes=_cache_bytes(2) or level.l2_bytes,
            )
    raise UnsupportedError(f"this {architecture()} processor is none of {', '.join(LEVELS)}")


def require_runnable(cpu: Cpu) -> None:
    if cpu.architecture != architecture():
        raise UnsupportedError(f"the code is for {cpu.architecture}, and this machine is {architecture()}")
    if missing := [name for name in cpu.features if name not in features()]:
        raise UnsupportedError(
            f"the code needs instructions that this processor lacks: {', '.join(missing)}; "
            "compile it again here, or with a lower cpu.target"
        )
