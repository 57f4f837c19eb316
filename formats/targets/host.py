"""What the machine that we are running on has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.targets.machine import LEVELS, Cpu

WORKER_NAME = "ocannlc"
"""That of a loaded program's threads. They stay in its code, and hold no lock across a fork."""

# extension: what Linux calls its parts
_ARM_FLAGS = {"fullfp16": {"fphp", "asimdhp"}, "dotprod": {"asimddp"}, "i8mm": {"i8mm"}}


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control group and of all groups above it, in cgroup v1 and v2."""
    lines = ["0::/"]
    with suppress(OSError):
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        if not os.path.isdir(mount):
            mount = mount.with_name(controller)
        # A container may have only its own subtree mounted, which then lacks the start of the group's path.
        parts = Path(group).parts[1:]
        while parts and not os.path.isdir(mount.joinpath(*parts)):
            parts = parts[1:]
        yield from (mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _limits(controller: str, root: Path, *layouts: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in each group's files. A layout names the files of one cgroup version."""
    for folder, files in product(_control_groups(controller, root), layouts):
        # A group with no limit says `max` or -1.
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in files for word in (folder / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, within the CPU quotas of its control groups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("cpu", root, ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([cores, *(-(-quota // period) for quota, period in quotas)])


@cache
def memory_bytes(root: Path = Path("/")) -> int | None:
    """The memory that this process may use. Past a container's limit, the kernel kills the process with no message."""
    limits = [limit for (limit,) in _limits("memory", root, ("memory.max",), ("memory.limit_in_bytes",))]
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


@cache
def features() -> frozenset[str]:
    if architecture() == "aarch64":
        listed = set[str]()
        with suppress(OSError):
            listed.update(Path("/proc/cpuinfo").read_text().split())
        return frozenset({"neon", *(name for name, flags in _ARM_FLAGS.items() if flags <= listed)})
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
    """The size of the third-level cache, or 0 if the system reports none."""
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
