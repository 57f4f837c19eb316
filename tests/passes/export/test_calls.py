"""An exported library gives the bits that `run` gives, and an error code for whatever it cannot do."""

import ctypes
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ocannlc as oc
from tests.passes.export.awkward import ODD
from tests.passes.export.support import STRICT, VALGRIND, Failure, Options, aligned, assert_same_bits, build, pointers
from tests.support import shell, tool


def batch_of(size):
    draw = np.random.default_rng(size)
    return {"int": draw.standard_normal((size, 6, 6, 5), "f4"), ODD: draw.integers(10, size=size)}


@pytest.fixture(scope="module")
def program(net):
    program = oc.load(net.folder / "net.ocir")
    kernels = [kernel for plan in program.unit.program.plans for kernel in plan.kernels]
    assert any(kernel.setup for kernel in kernels) and any(kernel.tasks > 1 for kernel in kernels)
    return program


def test_the_starter_program_gives_the_bits_of_run_with_no_python(net):
    np.savez("in.npz", **(inputs := batch_of(3)))
    for number, array in enumerate(inputs.values()):
        array.tofile(f"in{number}")
    for file in ("main.c", "net.h", "libnet.a", "net.weights"):
        shutil.copy(net.folder / file, file)
    build("main.c", ".", "net", "main")
    shell(f"ocannlc run {net.folder}/net.ocir --inputs in.npz -o out.npz; env -i ./main in0 in1 0 1 2 3")
    assert [Path(str(n)).read_bytes() for n in range(4)] == [array.tobytes() for array in np.load("out.npz").values()]
    assert shell("./main $'\\e[2J' in1", status=1).stderr == "\\u001b[2J: cannot be read\n"
    # As its own comment says.
    command = next(line for line in Path("main.c").read_text().splitlines() if "./main" in line)
    assert shell(command.strip(" *")).stdout.startswith("a.b [3, 10]: ")


@pytest.mark.parametrize("threads", [0, 1, 5])
def test_every_variant_gives_the_same_bits(net, program, threads):
    with net.context(threads=threads) as context:
        for size in (70, 3, 70):
            assert_same_bits(context(batch_of(size)), program(**batch_of(size)))


def test_the_callers_memory_may_hold_anything_and_is_not_exceeded(net, program):
    needed = net.memory_needed(ctypes.byref(Options(threads=2)))
    memory = aligned(b"\xff" * (needed.bytes + 4096))
    with net.context(threads=2, memory=memory.ctypes.data, memory_bytes=needed.bytes) as context:
        assert_same_bits(context(batch_of(70)), program(**batch_of(70)))
    assert needed.alignment == 64 and (memory[needed.bytes :] == 255).all() and (memory[:4096] != 255).any()
    with pytest.raises(Failure, match=f"RESOURCES: the context needs {needed.bytes} bytes"):
        net.context(threads=2, memory=memory.ctypes.data, memory_bytes=needed.bytes - 1)
    with pytest.raises(Failure, match=r"ARGUMENT: .* aligned to 64"):
        net.context(threads=2, memory=memory.ctypes.data + 8, memory_bytes=needed.bytes)


def test_contexts_on_several_threads_share_one_copy_of_the_weights(net, program):
    image = aligned(net.weights.read_bytes())
    options = {"weights_path": None, "weights": image.ctypes.data, "weights_bytes": image.size}
    own, sharing = (net.memory_needed(ctypes.byref(Options(**keys))).bytes for keys in ({}, options))
    assert own - sharing >= image.size - 4096

    def serve(size):
        with net.context(**options) as context:
            with pytest.raises(Failure, match="only borrows its weights"):
                context.move("write_weight", ODD, np.zeros(70, "f4"))
            return [context(batch_of(size)) for _ in range(10)][-1]

    with ThreadPoolExecutor(4) as threads:
        for size, got in zip(sizes := (70, 3, 70, 70), threads.map(serve, sizes), strict=True):
            assert_same_bits(got, program(**batch_of(size)))
    assert image.tobytes() == net.weights.read_bytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_call_and_destroy(net, program):
    expected = program(**batch_of(70))
    with net.context(threads=3) as context:
        context(batch_of(70))
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(60)
                assert_same_bits(context(batch_of(70)), expected)
                net.destroy(context.handle)
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


def test_a_bad_index_has_the_message_that_python_gives(net, program):
    bad = batch_of(3) | {ODD: np.array([1, -77, 2])}
    with pytest.raises(oc.InputError, match="-77") as expected:
        program(**bad)
    with net.context() as context:
        with pytest.raises(Failure) as got:
            context(bad)
        assert str(got.value) == f"INPUT: {expected.value}"
        assert_same_bits(context(batch_of(3)), program(**batch_of(3)))


def test_wrong_arguments_are_errors(net):
    for options, message in [
        ({"weights_path": None}, "either weights_path or weights"),
        ({"threads": -1}, "threads is -1"),
        ({"threads": 1025}, "must be 0 to 1024"),
        ({"memory_bytes": 8}, "memory is NULL"),
        ({"total_steps": 5}, "no decay"),
    ]:
        with pytest.raises(Failure, match=f"ARGUMENT: .*{message}"):
            net.context(**options)
    inputs, block = list(batch_of(3).values()), np.zeros(634, "f4")
    # They touch, and do not overlap.
    outputs = [block[63:], block, block[93:], block[94:]]
    with net.context() as context:
        net.checked("call", context.handle, 0, pointers(inputs), pointers(outputs))
        for arguments, message in [
            ((None, 0, None, None), "the context is NULL"),
            ((context.handle, 2, None, None), "there is no entry 2"),
            ((context.handle, 0, None, None), "the input int is NULL"),
            ((context.handle, 0, pointers(inputs), None), "the output a.b is NULL"),
            ((context.handle, 0, pointers([np.zeros(9, "u1")[1:]] * 2), None), "the input int is not aligned"),
            (
                (context.handle, 0, pointers(inputs), pointers([*outputs[:3], inputs[0]])),
                ".* 損失 overlaps int",
            ),
            (
                (context.handle, 0, pointers(inputs), pointers([block[62:], *outputs[1:]])),
                ".* a_b overlaps a.b",
            ),
        ]:
            with pytest.raises(Failure, match=f"ARGUMENT: {message}"):
                net.checked("call", *arguments)
        for name, message in (("nothing", "has no weight nothing"), ("plain", "has 840 bytes, not 8")):
            with pytest.raises(Failure, match=f"ARGUMENT: .*{message}"):
                context.move("read_weight", name, np.zeros(1))
    shapes = [np.array([4, 6, 6, 5]), np.array([4])]
    assert net.find_entry(pointers(shapes), 0) == -1 and not net.describe(-1) and not net.describe(2)


def test_wrong_weights_are_errors(net, step):
    good = net.weights.read_bytes()
    cases = [(b"", "not a weights file"), ((net.folder / "net.ocir").read_bytes(), "not a weights file")]
    cases += [(step.weights.read_bytes(), "another export"), (good + b"\0", "bytes after its end")]
    cases += [(good[:length], "ends too early") for length in (30, 4096, len(good) - 1)]
    for at in (0, 24, 32, 40, 48, 56, 4096, len(good) - 1, *np.random.default_rng(0).integers(4096, len(good), 30)):
        cases.append((good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :], "checksum" if at >= 56 else ""))
    for content, message in cases:
        Path("wrong").write_bytes(content)
        image = aligned(content + b"!")
        in_memory = {"weights_path": None, "weights": image.ctypes.data, "weights_bytes": len(content)}
        for options in ({"weights_path": b"wrong"}, in_memory):
            with pytest.raises(Failure, match=f"WEIGHTS: .*{message}"):
                net.context(**options)
    for path, message in ((b"absent", "No such file"), (b".", "Is a directory")):
        with pytest.raises(Failure, match=f"FILE: cannot read .*{message}"):
            net.context(weights_path=path)


def test_two_models_share_a_program(net, step):
    source = f"{STRICT} {Path(__file__).parent}/together.c"
    counting = "-DCOUNTING -static -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=mmap"
    shell(
        f"""
        cp {net.folder}/*net.* {step.folder}/*step.* .
        cc -std=c99 -I. {counting} {source} libnet.a libstep.a -ffast-math -lm -lpthread -o static
        {tool("g++")} -std=c++11 -I. -x c++ {source} -L. -lnet -lstep -lpthread -o shared
        ./static
        LD_LIBRARY_PATH=. {tool("valgrind") and VALGRIND} ./shared
        """
    )


def test_only_its_own_functions_show_and_only_the_c_library_is_needed(net):
    for listing in (f"nm -g --defined-only {net.folder}/libnet.a", f"nm -D --defined-only {net.folder}/libnet.so"):
        symbols = [line.split()[2] for line in shell(listing).stdout.splitlines() if len(line.split()) == 3]
        assert len(symbols) == 16 and all(f"{symbol}(" in (net.folder / "net.h").read_text() for symbol in symbols)
    needed = [line for line in shell(f"readelf -d {net.folder}/libnet.so").stdout.splitlines() if "(NEEDED)" in line]
    assert needed and all(any(f"[{name}" in line for name in ("libc.", "libm.", "libpthread.")) for line in needed)
