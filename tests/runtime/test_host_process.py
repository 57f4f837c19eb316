"""Programs in a process that is not at its defaults: its float mode, address space, semaphores and limits."""

import ctypes
import os
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.targets import float_mode, host
from ocannlc.passes.codegen.cpu import native
from ocannlc.passes.export.public import LIBRARY
from tests.support import shell, tool, write

# Where glibc's `fenv_t` has the control register, and its bits for each mode.
REGISTER, MODES = {
    "x86_64": (28, {"flush": 0x8000, "denormals are zero": 0x40, "down": 0x2000, "up": 0x4000, "to zero": 0x6000}),
    "aarch64": (0, {"flush": 1 << 24, "up": 1 << 22, "down": 2 << 22, "to zero": 3 << 22}),
}[host.architecture()]
LIBC = ctypes.CDLL(None)


def environment():
    LIBC.fegetenv(found := ctypes.create_string_buffer(64))
    return found, struct.unpack_from("I", found, REGISTER)[0]


@contextmanager
def changed_mode(bits):
    (before, register), (changed, _) = environment(), environment()
    struct.pack_into("I", changed, REGISTER, register | bits)
    LIBC.fesetenv(changed)
    try:
        yield
        assert environment()[1] & bits == bits and not float_mode.is_standard(), "the caller's mode is restored"
    finally:
        LIBC.fesetenv(before)


@pytest.mark.parametrize("reference", [False, True])
def test_the_callers_float_mode_changes_no_bit(reference):
    draw = np.random.default_rng(0)
    x, w, tiny = draw.standard_normal((200, 150)) * 1e-39, draw.standard_normal((70, 150)), draw.random(70) * 1e-39

    def bits():
        product = oc.param("w", w, input=150) @ oc.input("x", "200|150")
        derived_at_setup = oc.param("b", output=70) * oc.constant(tiny) / 3
        program = oc.compile(product * 0.1 + derived_at_setup + 1e-40, set={"threads": 3}, reference=reference)
        first = program(x=x)["out"]
        program.weights["b"] = w[:, 0]
        return first.tobytes(), program(x=x)["out"].tobytes()

    expected = bits()
    assert 0 < np.abs(np.frombuffer(expected[0], np.float32)).max() < np.finfo(np.float32).tiny
    for name, mode in MODES.items():
        with changed_mode(mode):
            assert bits() == expected, name


def test_a_model_file_that_changes_the_float_mode_does_not_reach_the_passes():
    Path("model.py").write_text(
        "import ctypes, ocannlc as oc\n"
        "def main():\n"
        f"    ctypes.CDLL(None).fesetround({0x800 if host.architecture() == 'x86_64' else 1 << 22})\n"
        "    return oc.constant([0.7]) + 0"
    )
    assert oc.compile("model.py", reference=True)()["out"] == np.float32(0.7) and float_mode.is_standard()


LOADING = """
import atexit, mmap, numpy as np
# Registered first, so that it runs after the workers have been stopped.
atexit.register(lambda: print(*{round(float(program(x=x)["out"].mean()), 4) for program in programs}))
import ocannlc as oc
x, programs, walls = np.ones((300, 300), np.float32), [], []
for _ in range(12):
    # Sections that are mapped one by one soon land on both sides of such a wall.
    walls.append(mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, 0))
    programs += [oc.load("model.ocir", set={"threads": 1}) for _ in range(20)]
programs.append(oc.load("model.ocir", set={"threads": 3}))
programs[-1](x=x)
"""


def test_objects_load_in_a_scattered_address_space_and_run_until_exit():
    oc.compile(oc.tanh(oc.input("x", "300|300")), set={"threads": 2}).save("model.ocir")
    done = subprocess.run([sys.executable, "-c", LOADING], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0.7616\n", "")


def test_compiling_needs_no_semaphores(monkeypatch, tmp_path):
    monkeypatch.setenv("OCANNLC_CACHE_DIR", str(tmp_path))
    tried = []

    def missing(*arguments, **keywords):
        tried.append(arguments)
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("multiprocessing.synchronize.SemLock.__init__", missing)
    monkeypatch.setattr(native, "cores_to_fork_for", lambda: 4)
    monkeypatch.setattr(native, "_MODULES_PER_WORKER", 1)
    assert oc.compile(oc.input("x", "3") + 1)(x=[1, 2, 3])["out"].tolist() == [2, 3, 4] and tried


SECOND_MODEL = """
import os, sys, threading, numpy as np, ocannlc as oc
from ocannlc.passes.codegen.cpu import native
from ocannlc.passes.common import forking
forking.usable_cores, native._MODULES_PER_WORKER, forks = lambda: 2, 1, []
os.register_at_fork(after_in_parent=lambda: forks.append(1))
x, ones = oc.input("x", "900|900"), np.ones((900, 900), np.float32)
first = oc.compile(oc.exp(x), set={"threads": 2})
before = first(x=ones)["out"]
assert threading.active_count() == 2
if sys.argv[1:]:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
forks.clear()
assert (oc.compile(x + 1)(x=ones)["out"] == 2).all() and (first(x=ones)["out"] == before).all()
print(len(forks))
"""


@pytest.mark.parametrize(("arguments", "forks"), [([], "2"), (["with a thread of the caller's"], "0")])
def test_a_running_program_does_not_keep_the_next_compilation_on_one_core(arguments, forks, monkeypatch, tmp_path):
    monkeypatch.setenv("OCANNLC_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", SECOND_MODEL, *arguments], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, forks, "")


V1_QUOTA = {"cpu.cfs_quota_us": "150000", "cpu.cfs_period_us": "100000"}
V1_FREE = {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}
V2_QUOTA, V2_FREE = {"cpu.max": "200000 100000", "memory.max": "5000"}, {"cpu.max": "max 100000", "memory.max": "max"}
V1_MEMORY = {"memory.limit_in_bytes": "5000"}
# The content of /proc/self/cgroup, and the files in each folder of /sys/fs/cgroup. Each gives 2 cores and 5000 bytes.
GROUPS = [
    ("0::/", {"": V2_QUOTA}),
    (None, {"": V2_QUOTA}),
    ("0::/jobs/7", {"jobs/7": V2_FREE, "jobs": V2_QUOTA}),
    ("0::/jobs/7", {"jobs/7": V2_QUOTA, "jobs": {"cpu.max": "800000 100000", "memory.max": "9000"}}),
    (
        "5:cpuset:/other\n4:memory:/a/b\n2:cpu,cpuacct:/a/b\n0::/",
        {"cpu,cpuacct/a/b": V1_FREE, "cpu,cpuacct/a": V1_QUOTA, "memory/a/b": V1_MEMORY},
    ),
    ("4:memory:/docker/id\n1:cpuacct,cpu:/docker/id", {"cpu": V1_QUOTA, "memory": V1_MEMORY}),
    ("4:memory:/docker/id/job\n1:cpu:/docker/id/job", {"cpu": V1_FREE, "cpu/job": V1_QUOTA, "memory/job": V1_MEMORY}),
]


def test_limits_of_control_groups_in_python_and_in_c(tmp_path, monkeypatch):
    Path("constants.h").write_text("#define MAX_THREADS 1024\n")
    Path("main.c").write_text(
        '#include "internal.h"\n#include "limits.c"\n'
        "int sched_getaffinity(pid_t process, size_t size, cpu_set_t *set) { memset(set, 0xFF, size); return 0; }\n"
        'int main(void) { printf("%lld %lld", process_limits().cores, process_limits().bytes); }\n'
    )
    shell(f"""{tool("cc")} -Wall -Werror -I. -I{LIBRARY} -DROOT='"."' main.c -o limits""")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for number, (groups, folders) in enumerate(GROUPS):
        root, files = tmp_path / str(number), {"proc/self/cgroup": groups} if groups else {}
        files |= {f"sys/fs/cgroup/{at}/{name}": text for at, held in folders.items() for name, text in held.items()}
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
        assert (host.usable_cores(root), host.memory_bytes(root)) == (2, 5000), groups
        assert subprocess.check_output(tmp_path / "limits", cwd=root) == b"2 5000", groups
    assert host.usable_cores(tmp_path / "no groups") == 64


def test_a_compilation_leaves_few_objects_for_the_cycle_collector():
    script = """
        import gc
        import ocannlc as oc
        from ocannlc import nn

        def left_by(width):
            model = nn.multi_head_attention(oc.input("x", f"2,40|{width}"), "attention", 2, 8, causal=True)
            gc.collect()
            before, collected = len(gc.get_objects()), sum(each["collected"] for each in gc.get_stats())
            oc.compile(model)
            gc.collect()
            return len(gc.get_objects()) - before, sum(each["collected"] for each in gc.get_stats()) - collected

        left_by(16)  # It imports the passes.
        print(*left_by(24))
        """
    write("counting.py", script)
    kept, collected = map(int, shell("python counting.py").stdout.split())
    assert kept < 3000 and collected < 5000
