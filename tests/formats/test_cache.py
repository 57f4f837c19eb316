"""The cache is bounded, and no state that it can be left in changes a result."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import driver
from ocannlc.formats import cache
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.data import digest
from tests.support import shell, write

MODEL = """
import numpy as np
import ocannlc as oc


def main():
    return oc.einsum("i =>", oc.param("w", np.arange(3000, dtype=np.float32)))
"""
TOTAL = "4.4985e+06"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OCANNLC_CACHE_DIR", str(tmp_path / "cache"))
    write("model.py", MODEL)


def planted(folder, name, hours_old, size=10_000):
    (path := Path("cache", folder, name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (then := time.time() - 3600 * hours_old, then))
    return path


def test_weights_are_bounded_but_for_those_that_a_build_may_still_need(monkeypatch):
    old, older, recent = (planted("weights", digest(bytes([n])), hours) for n, hours in enumerate((2, 3, 0.5)))
    drafts = [planted("weights", f".{old.name}.0{hours}.part", hours) for hours in (0, 2)]
    users = planted("weights", "resnet.safetensors", 1000)
    settings = resolve(Request())
    for limit, kept in ((35_000, [old, recent]), (0, [recent])):
        monkeypatch.setattr(cache, "MAX_WEIGHT_BYTES", limit)
        unit = driver.portable(driver.frontend("model.py", settings, {}, None), settings)
        assert [path for path in (old, older, recent, *drafts, users) if path.exists()] == [*kept, drafts[0], users]
        assert driver.runnable(driver.shapes(unit, settings, {}), settings)()["out"] == float(TOTAL)


def test_kernels_are_bounded_and_the_least_recently_used_go(monkeypatch):
    oc.compile("model.py")
    used = list(Path("cache/kernels").iterdir())
    for path in used:
        os.utime(path, (0, 0))
    unused = planted("kernels", digest(b""), 0.1, 1 << 20)
    oc.compile("model.py")
    monkeypatch.setattr(cache, "MAX_KERNEL_BYTES", 1 << 20)
    oc.compile(oc.exp(oc.input("x", "3")))
    assert (unused.exists(), all(path.exists() for path in used)) == (False, True)


def test_trimming_goes_on_when_another_build_deletes_an_entry_first(monkeypatch):
    entries, unlink = [planted("kernels", digest(bytes([n])), 1) for n in range(2)], os.unlink
    monkeypatch.setattr(cache, "MAX_KERNEL_BYTES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", lambda path: (unlink(path), unlink(path)))
        cache.CodeCache(Path("cache")).trim()
    assert not any(path.exists() for path in entries)


def test_damaged_entries_are_made_again():
    oc.compile("model.py")
    entries = {path: path.read_bytes() for path in Path("cache/kernels").iterdir()}
    for path, data in entries.items():
        path.write_bytes(data[:-40])
    assert oc.compile("model.py")()["out"] == float(TOTAL)
    assert {path: path.read_bytes() for path in entries} == entries


def test_a_build_that_is_killed_as_it_writes_leaves_no_entry():
    # Python ignores this signal. By default it kills a process in the write that passes the limit.
    dying = "import signal as s; s.signal(s.SIGXFSZ, s.SIG_DFL); import ocannlc.__main__"
    shell(f"ulimit -c 0 -f 1; python -B -c '{dying}' frontend model.py; exit", 128 + 25)
    assert [path.suffix for path in Path("cache/weights").iterdir()] == [".part"]
    assert TOTAL in shell("ocannlc frontend model.py | ocannlc run").stdout


def test_a_full_disk_costs_only_the_cache():
    done = shell("ulimit -f 0; ocannlc run model.py")
    assert (TOTAL in done.stdout, done.stderr.count("compiled kernels are not kept")) == (True, 1)
    assert "File too large; set cache.dir" in shell("ulimit -f 0; ocannlc frontend model.py", 2).stderr
    assert [path for path in Path("cache").rglob("*") if path.is_file()] == []


def test_builds_share_a_cache_while_each_trims_it():
    script = """
        import multiprocessing
        import ocannlc as oc
        from ocannlc.formats import cache

        def build(_):
            return oc.compile("model.py")()["out"].item()

        build(0)
        cache.MAX_KERNEL_BYTES = 0
        oc.compile(oc.input("x", "3") + 1)
        with multiprocessing.get_context("fork").Pool(3) as builders:
            print(set(builders.map(build, range(9), 1)))
        """
    done = shell(f"python {write('builds.py', script)}")
    assert (done.stdout, done.stderr) == (f"{{{np.arange(3000.0).sum()}}}\n", "")
