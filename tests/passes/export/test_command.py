"""What `export` writes, and what it refuses."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.targets.host import architecture
from ocannlc.formats.targets.machine import EXTENSIONS, LEVELS
from ocannlc.passes.export.c_text import distinct_words
from ocannlc.passes.export.public import LIBRARY
from tests.formats.test_stored import STEP
from tests.passes.export.support import Library, aarch64_compiler, assert_same_bits, build
from tests.support import TARGETS, shell, tool, write

LEARNER = Path(__file__).with_name("learner.py")
PRODUCT = "ocannlc compile --einsum 'ij;jk=>ik' --operand 4,8 8,16"
OTHER = "aarch64" if architecture() == "x86_64" else "x86-64-v2"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_exporting_again_repeats_the_bytes_and_keeps_the_users_files(net):
    os.mkdir("a b")
    for name in ("main.c", "notes.txt"):
        write(f"a b/{name}", "mine")
    shell(f"cp {net.folder}/net.h {net.folder}/net.weights {net.folder}/libnet.* 'a b'; truncate -s -1 'a b'/*net.*")
    os.mkdir('te"mp')
    done = shell(f"ocannlc export {net.folder}/net.ocir -o 'a b'", TMPDIR=os.path.abspath('te"mp'))
    assert "main.c was there already" in done.stderr and not os.listdir('te"mp')
    expected = {name: content for name, content in contents(net.folder).items() if name != "net.ocir"}
    assert contents("a b") == expected | {"main.c": b"mine", "notes.txt": b"mine"}


def test_files_that_it_did_not_write_stop_it(net):
    write("app.h", "mine")
    Path("libapp.a").write_bytes((net.folder / "libnet.a").read_bytes())
    before = contents(".")
    done = shell(f"ocannlc export {net.folder}/net.ocir -o . --name app", status=2)
    assert "its own app.h and libapp.a" in done.stderr
    assert "must be a folder" in shell(f"ocannlc export {net.folder}/net.ocir -o app.h", status=2).stderr
    assert contents(".") == before


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("ocannlc export -o out --name ../up", 2, "must be a letter"),
        ("ocannlc export -o out --name pthread", 2, "clash with names in the C library"),
        (f"ocannlc export {STEP}/scheduled.ocir -o out", 2, "ocannlc codegen"),
        (f"{PRODUCT} --backend cuda --set gpu.arch=sm_80 | ocannlc export -o out", 3, "only a CPU object"),
        (f"ocannlc compile {LEARNER} --optimizer sgd --set train.replicas=2 | ocannlc export -o out", 3, "replicas"),
        (f"PATH= {sys.executable} -m ocannlc export {STEP}/object.ocir -o out", 3, "needs a C compiler for x86_64"),
        (f"{PRODUCT} --set cpu.target={OTHER} | ocannlc export -o out --cc cc", 3, "and cc is for .*-cross"),
    ],
)
def test_refusals(command, status, message):
    assert re.search(message, shell(command, status).stderr)
    assert not os.listdir()


def test_an_object_of_version_1_exports_with_clang():
    if "x86-64-v2" not in TARGETS:
        pytest.skip("the stored object is for x86-64")
    done = shell(f"ocannlc export {STEP}/object.ocir -o deep/out --name m --cc '{tool('clang-19')} -Wall -Werror'")
    assert "libm would hide the system's own" in done.stderr
    program, inputs = oc.load(STEP / "object.ocir"), {"x": np.array([1, 5, 1]), "y": np.array([0, 3, 2])}
    with Library("deep/out", "m").context() as context:
        for _ in range(2):
            assert_same_bits(context(inputs), program(**inputs))


def test_a_processor_without_the_instructions_is_an_error(net):
    if architecture() != "x86_64":
        pytest.skip("the library is not for x86-64")
    build(net.folder / "main.c", net.folder, "net", "main")
    done = shell(f"{tool('qemu-x86_64')} -cpu core2duo ./main", status=1)
    assert "this processor lacks: popcnt, sse4.1, sse4.2" in done.stderr


@pytest.mark.slow
def test_an_arm_core_without_f16_arithmetic_is_an_error():
    compiler, qemu = aarch64_compiler(), tool("qemu-aarch64")
    write(
        "half.py",
        """
        import ocannlc as oc

        def main():
            return {"y": oc.param("w", output=16) @ oc.relu(oc.param("v", output=32) @ oc.input("x", "8|32"))}
        """,
    )
    keys = "--set cpu.target=neoverse-n1 --set precision.storage=f16 --set precision.compute=native"
    shell(f"ocannlc compile half.py {keys} | ocannlc export -o .")
    build("main.c", ".", "model", "main", compiler, "-static")
    assert "lacks: fullfp16;" in shell(f"{qemu} -cpu cortex-a53 ./main", status=1).stderr
    assert shell(f"{qemu} -cpu max ./main").stdout.startswith("y [8, 16]:")


def test_the_library_can_ask_for_every_feature():
    known = {name for cpu in LEVELS.values() for name in cpu.features} | {each.feature for each in EXTENSIONS}
    assert set(re.findall(r'\{"([\w.]+)", ', (LIBRARY / "machine.c").read_text())) == known


def test_any_names_become_distinct_identifiers():
    draw = np.random.default_rng(0)
    for _ in range(200):
        names = ["".join(draw.choice(list("aAé_.1損 "), draw.integers(4))) for _ in range(12)]
        words = distinct_words(names)
        assert len(set(words)) == 12 and all(re.fullmatch("[A-Z0-9]+(_[A-Z0-9]+)*", word) for word in words)
