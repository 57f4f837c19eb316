"""Loops, branches and sizes that data decides, in an exported library."""

import ctypes
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from tests.passes.export.support import VALGRIND, Failure, Options, aligned, assert_same_bits, build
from tests.passes.export.test_free_sizes import exported, memory_up_to
from tests.passes.frontend.test_onnx_control import floats
from tests.passes.frontend.test_onnx_import import parse
from tests.support import shell, tool

GROWING = """g (float[n] x, int64 trips, int64[2] shape) => (float[?] y, float[n] same, int64[1,?] at, float[?,?] wide)
<float zero = {0}> {
    y = Loop(trips, "", x) <body = step (int64 i, bool c, float[?] v) => (bool c2, float[?] w) {
        c2 = Identity(c)  t = Tanh(v)  w = Concat<axis=0>(t, x)
    }>
    same = Neg(x)  m = Greater(x, zero)  at = NonZero(m)  total = ReduceSum(x)  wide = Expand(total, shape)
}"""
RECURRENT = """g (float[t,3,8] x, bool flip) => (float[t,1,3,32] y, float[1,3,32] z, int64[t,3,2] top)
<int64[1] k = {2}> {
    best, top = TopK(x, k)
    y, h = LSTM<hidden_size=32>(x, w, r)
    z = If(flip) <then_branch = a () => (float[1,3,32] p) { p = Softmax(h) },
                  else_branch = b () => (float[1,3,32] q) { q = Exp(h) }>
}"""


def growing_inputs(n, trips, shape=(2, 3)):
    return {"x": floats(n), "trips": np.array(trips), "shape": np.array(shape)}


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("growing")):
        return exported(parse(GROWING, 17))


def test_decided_outputs_have_the_shapes_and_bits_of_python(growing):
    library, program = growing
    found = library.infer([(5,), (), (2,)])[1]
    assert [(s.shape[: s.rank], s.bytes) for s in found[:3]] == [([-1], 0), ([5], 20), ([1, -1], 0)]
    with library.context() as context:
        for given in [growing_inputs(*call) for call in [(5, 3), (0, 2), (900, 300), (900, 300), (7, 0, (0, 4))]]:
            assert_same_bits(context.run(given), program(**given))
        with pytest.raises(Failure, match="ARGUMENT: the data decides the shape of an output, so use run"):
            library.checked("call", context.handle, 0, None, None)


def test_a_size_that_cannot_be_had_fails_that_call_alone(growing):
    library, program = growing
    with library.context() as context:
        for shape, message in [
            ((1 << 22, 1 << 22), "RESOURCES: the context needs .* and this process may use"),
            (((1 << 31) - 1,) * 2, r"RESOURCES: .* over 2\^48 bytes"),
            ((-2, 1), "INPUT: .* the size -2"),
        ]:
            with pytest.raises(Failure, match=message):
                context.run(growing_inputs(5, 2, shape))
            assert_same_bits(context.run(given := growing_inputs(5, 2)), program(**given))


def test_decided_sizes_take_the_rest_of_the_callers_memory(growing):
    library, program = growing
    size = memory_up_to(library, [(50,), (), (2,)]) + 100_000
    memory, rooms = aligned(b"\xff" * (size + 4096)), [aligned(bytes(1000)) for _ in range(4)]
    with library.context(threads=2, memory=memory.ctypes.data, memory_bytes=size) as context:
        with pytest.raises(Failure, match=f"RESOURCES: .* data decides, .* was given {size}"):
            context.run(growing_inputs(50, 2000), rooms)
        with pytest.raises(Failure, match="RESOURCES: the output y needs 1200 bytes, and was given 1000"):
            context.run(growing_inputs(50, 5), rooms)
        assert_same_bits(context.run(given := growing_inputs(50, 4), rooms), program(**given))
    assert (memory[size:] == 255).all()


@pytest.mark.parametrize("dims", [{"t": 40}, {}])
def test_a_loop_of_known_sizes_runs_in_just_the_memory_that_was_asked_for(dims):
    model = parse(RECURRENT, 17, w=floats(1, 128, 8), r=floats(1, 128, 32) / 4)
    library, program = exported(model, dims=dims)
    fixed = library.memory_needed(ctypes.byref(Options(threads=2))).bytes
    size = fixed if dims else memory_up_to(library, [(40, 3, 8), ()])
    memory = aligned(b"\xff" * (size + 4096))
    with library.context(threads=2, memory=memory.ctypes.data, memory_bytes=size) as context:
        for flip, steps in [(True, 40), (False, dims.get("t", 7))]:
            given = {"x": floats(steps, 3, 8), "flip": np.array(flip)}
            assert_same_bits(context(given) if dims else context.with_shapes(given), program(**given))
    assert (memory[size:] == 255).all()


def test_the_starter_program_writes_decided_outputs_and_frees_everything(growing):
    library, program = growing
    build(library.folder / "main.c", library.folder, "net", "main")
    shutil.copy(library.weights, ".")
    for name, array in (given := growing_inputs(300, 20)).items():
        array.tofile(name)
    assert shell(f"{tool('valgrind') and VALGRIND} ./main x:300 trips shape y same at wide").stdout.startswith(
        "y [6300]"
    )
    for name, array in program(**given).items():
        assert Path(name).read_bytes() == array.tobytes()
