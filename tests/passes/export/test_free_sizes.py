"""One exported library serves every size, with the bits and the refusals of Python."""

import ctypes
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc import nn
from tests.passes.export.support import (
    PLAIN_TARGET,
    VALGRIND,
    Failure,
    Library,
    Memory,
    Options,
    aligned,
    assert_same_bits,
    build,
    pointers,
    shape_pointers,
)
from tests.support import shell, tool
from tests.test_free_sizes import DECODER, PYRAMID, arrays, decoder_inputs

LARGEST = (1 << 31) - 1
PREFIX_SUM = """
<ir_version: 10, opset_import: ["": 20]>
m (float[a] x, float[b] z) => (float[b] y, float[a, a, a] cube) <int64[1] start = {0}> {
    end = Shape(z)
    prefix = Slice(x, start, end)
    y = Add(prefix, z)
    cube = Einsum<equation = "i,j,k->ijk">(x, x, x)
}
"""


def exported(model, keys=None, **options):
    tool("cc")
    program = oc.compile(model, set={"cpu.target": PLAIN_TARGET, "threads": 2} | (keys or {}), **options)
    program.save("net.ocir")
    shell("ocannlc export net.ocir -o .")
    return Library(".", "net"), program


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("decoder")):
        return exported(onnx.parser.parse_model(DECODER))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """It has enough weights to get a variant for few rows and one for many, and it checks its labels."""
    hidden = oc.relu(oc.param("w", output=512) @ oc.input("x", "length|512"))
    logits = oc.param("v", output=10) @ hidden
    model = {"logits": logits, "loss": nn.cross_entropy(logits, oc.input("y", "length|", dtype="i64"))}
    with chdir(tmp_path_factory.mktemp("wide")):
        return exported(model)


def examples(length, width=512):
    return arrays({"x": (length, width)}) | {"y": np.arange(length) % 3}


def assert_same_refusal(library, program, given):
    with pytest.raises(oc.InputError) as expected:
        program(**given)
    with library.context() as context, pytest.raises(Failure) as got:
        context.with_shapes(given)
    assert str(got.value) == f"INPUT: {expected.value}"
    return str(got.value)


def memory_up_to(library, shapes):
    needed = Memory()
    library.checked(
        "memory_needed_up_to", ctypes.byref(Options(threads=2)), shape_pointers(shapes), ctypes.byref(needed)
    )
    return needed.bytes


@pytest.mark.parametrize("threads", [1, 3])
def test_every_size_gives_the_same_bits(decoder, threads):
    library, program = decoder
    with library.context(threads=threads) as context:
        for sizes in np.random.default_rng(0).choice([0, 1, 2, 7, 16, 33, 300], (40, 3)):
            given = decoder_inputs(min(sizes[0], 3), *sizes[1:])
            assert_same_bits(context.with_shapes(given), program(**given))


def test_the_automatic_variants_give_the_same_bits(wide):
    library, program = wide
    assert [library.describe(n).contents.name for n in range(2)] == [b"length=0..23", b"length=24.."]
    described = library.describe(0).contents.inputs[0]
    assert (described.shape[:2], described.cells, described.bytes) == ([-1, 512], 0, 0)
    with library.context() as context:
        for length in (0, 1, 23, 24, 500, 5, 0):
            assert library.find_entry(shape_pointers([(length, 512), (length,)]), 0) == (length > 23)
            assert_same_bits(context.with_shapes(examples(length)), program(**examples(length)))


def test_what_does_not_fit_has_the_message_that_python_gives(decoder, wide):
    for change in ({"cache": (3, 4, 8)}, {"mask": (2, 1, 8)}, {"x": (2, 5, 9)}):
        assert_same_refusal(*decoder, decoder_inputs(2, 5, 4) | arrays(change))
    for length in (3, 200):
        assert "must be length" in assert_same_refusal(*wide, examples(length) | {"y": np.arange(30)})
        assert "-77" in assert_same_refusal(*wide, examples(length) | {"y": np.full(length, -77)})


def test_windows_and_resizing_take_the_sizes_that_python_takes():
    library, program = exported(onnx.parser.parse_model(PYRAMID), dims={"w": "4..20"})
    with library.context() as context:
        for shape in [(1, 3, 4, 4), (1, 3, 28, 20)]:
            assert_same_bits(context.with_shapes(given := arrays({"x": shape})), program(**given))
    for height, width in [(0, 4), (6, 4), (7, 4), (8, 10), (8, 24)]:
        assert re.search(
            "[hw] is .* of the input x", assert_same_refusal(library, program, arrays({"x": (1, 3, height, width)}))
        )


def test_a_requirement_is_checked_and_an_output_cannot_overflow():
    library, program = exported(onnx.parser.parse_model(PREFIX_SUM))
    with library.context() as context:
        assert_same_bits(context.with_shapes(given := arrays({"x": (9,), "z": (4,)})), program(**given))
    assert "the Add node y needs" in assert_same_refusal(library, program, arrays({"x": (4,), "z": (9,)}))
    with pytest.raises(Failure, match="INPUT: the output cube would be too large: a is 4194304 in axis 0"):
        library.infer([(1 << 22,), (1,)])


def test_fixed_and_free_variants_share_a_library_whatever_the_size_is_called():
    model, odd = onnx.parser.parse_model(DECODER), '*/ "%s" /* é??/\n!'
    for port in (model.graph.input[0], model.graph.output[0]):
        port.type.tensor_type.shape.dim[1].dim_param = odd
    library, program = exported(model, dims={odd: "2,5..9", "batch": 1, "past": 3})
    build("main.c", ".", "net", "main")
    with library.context() as context:
        for length in (9, 2, 5):
            assert_same_bits(context.with_shapes(given := decoder_inputs(1, length, 3)), program(**given))
        assert_same_bits(context(given := decoder_inputs(1, 2, 3)), program(**given))
    assert "no variant takes" in assert_same_refusal(library, program, decoder_inputs(1, 3, 3))


def test_sizes_beyond_any_machine_are_refused(decoder, wide):
    def shapes(batch, length, past):
        return [(batch, length, 8), (batch, past, 8), (batch, 1, length + past)]

    for sizes, message in [
        ((-1, 1, 1), "batch must lie in the range 0..: batch is -1 in axis 0 of the input x"),
        ((LARGEST + 1, 1, 1), "batch must lie in the range"),
        ((1, 1 << 62, 1 << 62), "past is 4611686018427387904 in axis 1 of the input cache|must lie in the range"),
        ((LARGEST, LARGEST, 0), f"the input x would be too large: batch is {LARGEST}"),
        ((1 << 30, 1 << 29, 0), "the input x would be too large"),  # Its bytes would wrap around to 0.
    ]:
        with pytest.raises(Failure, match=f"INPUT: .*({message})"):
            decoder[0].infer(shapes(*sizes))
    # The arrays are never touched, so they need only lie apart.
    far = (ctypes.c_void_p * 2)(1 << 50, 1 << 51), (ctypes.c_void_p * 2)(1 << 52, 1 << 53)
    with wide[0].context() as context:
        with pytest.raises(Failure, match=f"RESOURCES: the context needs .* length is {LARGEST} in axis 0"):
            wide[0].checked("call_with_shapes", context.handle, 1, shape_pointers([(LARGEST, 512), (LARGEST,)]), *far)
        assert_same_bits(context.with_shapes(examples(30)), wide[1](**examples(30)))


def test_wrong_arguments_are_errors(wide):
    library, (x, y) = wide[0], examples(30).values()
    shapes, inputs = shape_pointers([x.shape, y.shape]), pointers([x, y])
    with library.context() as context:
        for function, arguments, message in [
            ("call", (0, inputs, None), "ARGUMENT: the size length is free"),
            ("call_with_shapes", (0, shapes, inputs, None), r"INPUT: .* range 0\.\.23: length is 30"),
            (
                "call_with_shapes",
                (1, (ctypes.c_void_p * 2)(), inputs, None),
                "ARGUMENT: the shape of the input x is NULL",
            ),
            ("call_with_shapes", (1, shapes, inputs, pointers([x[29]] * 2)), "ARGUMENT: the output logits overlaps x"),
        ]:
            with pytest.raises(Failure, match=message):
                library.checked(function, context.handle, *arguments)
    with pytest.raises(Failure, match="ARGUMENT: only a training step"):
        library.infer([x.shape, y.shape], evaluates=True)


def test_the_callers_memory_serves_the_sizes_that_it_was_measured_for(wide):
    library, program = wide
    for most in (24, 100):
        needed = memory_up_to(library, [(most, 512), (most,)])
        memory = aligned(b"\xff" * (needed + 4096))
        with library.context(threads=2, memory=memory.ctypes.data, memory_bytes=needed) as context:
            with pytest.raises(Failure, match=f"RESOURCES: .* was given {needed}: length is 3000") as failure:
                context.with_shapes(examples(3000))
            for length in range(most, -1, -1):
                assert_same_bits(context.with_shapes(examples(length)), program(**examples(length)))
        assert (memory[needed:] == 255).all()
        assert f"needs {memory_up_to(library, [(3000, 512), (3000,)])} bytes" in str(failure.value)


def test_working_memory_is_given_back_after_many_small_calls(wide):
    def mapped_bytes():
        return int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    library, large, small = wide[0], examples(10_000), examples(1)
    with library.context(threads=1) as context:
        context.with_shapes(large)
        before = mapped_bytes()
        for _ in range(65):
            context.with_shapes(small)
        assert before - mapped_bytes() > large["x"].nbytes // 2


def test_a_step_takes_another_batch_at_each_call():
    logits = oc.param("w2", output=3) @ oc.relu(oc.param("w1", output=40) @ oc.input("x", "batch|12"))
    loss = nn.cross_entropy(logits, oc.input("y", "batch|", dtype="i64"))
    library, program = exported({"logits": logits, "loss": loss}, optimizer="adam")
    with library.context() as context:
        for batch in (5, 300, 1):
            assert_same_bits(context.with_shapes(given := examples(batch, 12)), program(**given))
        for batch in (0, 77):
            assert_same_bits(context.with_shapes(given := examples(batch, 12), True), program.evaluate(**given))
        assert_same_bits(context.weights(), dict(program.weights))


def test_the_starter_program_takes_shapes_and_stays_within_its_arrays(decoder):
    library, program = decoder
    build(library.folder / "main.c", library.folder, "net", "main")
    shutil.copy(library.weights, ".")
    assert re.match(r"y \[\d+, \d+, 8\]: 0 0", shell("./main").stdout)
    for sizes, runner in [((2, 5, 0), ""), ((3, 7, 19), tool("valgrind") and VALGRIND)]:
        for name, array in (given := decoder_inputs(*sizes)).items():
            array.tofile(name)
        files = " ".join(f"{name}:{','.join(map(str, array.shape))}" for name, array in given.items())
        shell(f"{runner} ./main {files} y present")
        for name, array in program(**given).items():
            assert Path(name).read_bytes() == array.tobytes()
    assert "must be length + past" in shell("./main x:3,7,8 cache:3,19,8 mask:3,1,9", status=1).stderr
    assert "one size for each axis" in shell("./main x:3,7 cache mask", status=1).stderr
    assert "a shape may follow" in shell("./main x cache mask", status=1).stderr
