"""Shapes that an obvious schedule makes slow. Each keeps the choice that avoids it, and gives the right result."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.formats.ir.unit import verify
from ocannlc.passes.codegen import listing
from tests.fuzz.guards import GuardedProgram
from tests.passes.schedule.test_near_lanes import model_of
from tests.support import TARGETS, assert_close, inputs_for, stages
from tests.support.machines import inner_loops
from tests.support.programs import run_onnxruntime
from tests.support.schedules import with_kernels

MULTIPLY_ADD = r"vfmadd|fmla"


def scheduled(signature, nodes, target="x86-64-v4", **weights):
    model = model_of(f"({signature}) => (float[] y)", nodes)
    draw = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(draw.standard_normal(shape, "f4") / 8, name))
    units, settings = stages(model, cpu_target=target, threads=2)
    return model, units[-1], settings


def nests_of(unit):
    return [nest for entry in unit.program.entries for kernel, nest in entry.nests() if not kernel.setup]


def powers_in(unit):
    return [nest for nest in nests_of(unit) if any(getattr(step, "function", "") == "exp" for step in nest.stage.body)]


def assembly_of(unit):
    return "".join(listing(unit.program, unit.program.target, assembly=True))


def inner_loops_of(unit):
    return inner_loops(assembly_of(unit))


def assert_right(signature, nodes, target="host", **weights):
    """It also stays inside its buffers."""
    model, unit, settings = scheduled(signature, nodes, target, **weights)
    inputs = inputs_for(Shaped((), unit.source))
    assert_close(GuardedProgram(unit, settings, at_end=True)(**inputs)["y"], run_onnxruntime(model, inputs)["y"])


@pytest.mark.parametrize("shape", ["1244, 607", "4, 200003", "2, 1000003"])
def test_a_large_softmax_computes_each_power_once_in_its_output(shape):
    _, unit, _ = scheduled(f"float[{shape}] x", "y = Softmax(x)")
    (powers,) = powers_in(unit)
    assert (powers.storage.space, nests_of(unit)[-1].storage.over) == ("output", powers.stage.name)
    assert_right(f"float[{shape}] x", "y = Softmax(x)")


@pytest.mark.parametrize(("shape", "times"), [("3, 666000", 1), ("3, 150000", 1), ("8, 8000000", 2)])
def test_a_softmax_of_few_rows_computes_its_powers_again_only_if_no_cache_holds_them(shape, times):
    _, unit, _ = scheduled(f"float[{shape}] x", "y = Softmax(x)", "znver3")
    assert len(powers_in(unit)) == times
    assert {nest.tiling.across for nest in powers_in(unit) if nest.stage.reduce} <= {("k0",)}


def test_a_softmax_down_its_columns_computes_each_power_once():
    _, unit, _ = scheduled("float[450, 4444] x", "y = Softmax<axis=0>(x)", "znver3")
    assert len(powers_in(unit)) == 1


def test_only_what_an_output_overwrites_may_lie_in_it():
    _, unit, _ = scheduled("float[1244, 607] x", "y = Softmax(x)")
    (kernel,) = unit.program.entries[0].kernels
    *others, last = kernel.nests
    apart = replace(kernel, nests=(*others, replace(last, storage=replace(last.storage, over=None))))
    with pytest.raises(oc.Error, match="the output space is for outputs"):
        verify(with_kernels(unit, [apart]))
    (entry,) = unit.program.entries
    both = (*entry.outputs, replace(entry.outputs[0], name="powers", tensor=last.storage.over))
    with pytest.raises(oc.Error, match="the output powers is overwritten"):
        verify(replace(unit, program=replace(unit.program, entries=(replace(entry, outputs=both),)), source=()))


@pytest.mark.parametrize(("shape", "node"), [("39819, 50", "Softmax"), ("51, 6287", "Trilu")])
def test_no_map_transposes_what_it_could_read_in_order(shape, node):
    _, unit, _ = scheduled(f"float[{shape}] x", f"y = {node}(x)")
    maps = [nest for nest in nests_of(unit) if not nest.stage.reduce and nest.stage.shape[-1] > 1]
    assert {(nest.tiling.across[-1], nest.tiling.rows) for nest in maps} == {("i1", 1)}


def test_tasks_do_not_share_out_the_cells_of_a_cache_line():
    _, unit, _ = scheduled("float[33, 30, 28, 6] x", "y = Transpose<perm=[3, 0, 1, 2]>(x)")
    (nest,) = nests_of(unit)
    assert nest.bound
    assert 0 not in nest.bound


@pytest.mark.parametrize("shape", ["3001, 3001", "5467, 1950"])
def test_a_transpose_beyond_the_caches_goes_block_by_block(shape):
    _, unit, _ = scheduled(f"float[{shape}] x", "y = Transpose(x)", "znver3")
    ((kernel, nest),) = unit.program.entries[0].nests()
    cut = {axis: size for axis, (_, size) in zip(nest.bound, kernel.grid, strict=True)}
    task = dict(enumerate(nest.stage.shape)) | cut
    assert task[0] >= 128
    assert 128 <= task[1] <= 1100
    assert_right(f"float[{shape}] x", "y = Transpose(x)")


@pytest.mark.parametrize("shapes", [("850, 20", "20, 594"), ("1500, 16", "16, 1900")])
def test_threads_do_not_meet_within_every_row_of_a_short_product(shapes):
    _, unit, _ = scheduled("float[{}] a, float[{}] b".format(*shapes), "y = MatMul(a, b)", "znver3")
    assert nests_of(unit)[-1].bound == (0,)


@pytest.mark.parametrize("hidden", [66, 128])
def test_every_gate_of_a_fused_weight_has_its_lanes_along_the_units(hidden):
    parts = "float[5, 2, 32] x", f"y = LSTM<hidden_size={hidden}>(x, w, r)"
    weights = {"w": (1, 4 * hidden, 32), "r": (1, 4 * hidden, hidden)}
    model, unit, _ = scheduled(*parts, **weights)
    gates = [nest for nest in nests_of(unit) if nest.stage.dot and nest.stage.shape[-1] == hidden]
    assert [nest.tiling.across for nest in gates] == [("i2",)] * 4
    is_copied = any(kernel.setup for entry in unit.program.entries for kernel in entry.kernels)
    assert is_copied == bool(hidden % 16)
    x = np.random.default_rng(1).standard_normal((5, 2, 32), "f4")
    assert_close(oc.compile(model)(x=x)["y"], run_onnxruntime(model, {"x": x})["y"])


def test_lanes_keep_off_a_free_batch():
    nodes = "t = ConvTranspose(x, a)  y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(t, b)"
    _, unit, _ = scheduled("float[n, 100, 1, 1] x", nodes, a=(100, 84, 4, 4), b=(84, 42, 4, 4))
    assert [nest.tiling.across[-1] == "i0" for nest in nests_of(unit) if nest.stage.dot] == [False, False]


@pytest.mark.parametrize("axis", [0, 2])
def test_a_masked_load_of_a_concatenation_stays_near_its_part(axis):
    """Where no lane is set, it is pointed at its tensor's start."""
    parts = "float[30, 5, 1370] a, float[30, 5, 1370] b", f"y = Concat<axis={axis}>(a, b)"
    _, unit, _ = scheduled(*parts)
    code = "".join(listing(unit.program, unit.program.target, assembly=False))
    assert re.search(r"select i1 \S+, ptr \S+, ptr %t\d", code)
    assert_right(*parts)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", ["7, 333", "123, 7633"])
def test_a_scatter_onto_a_reshaped_tensor_copies_it_in_vectors(shape, target):
    rows = shape.partition(",")[0]
    signature = f"float[{shape}] x, int64[{rows}, 3] at, float[{rows}, 3] terms"
    parts = signature, 'y = ScatterElements<axis=1, reduction="add">(x, at, terms)', target
    _, unit, _ = scheduled(*parts)
    scatters = [module for module in listing(unit.program, unit.program.target, assembly=False) if "fadd" in module]
    assert {bool(re.search(r"store <\d+ x float>", module)) for module in scatters} == {True}
    assert_right(*parts)


WINDOWS = {
    "depthwise": ("1, 6, 23, 45", "Conv<group=6, pads=[3, 3, 3, 3]>", (6, 1, 7, 7)),
    "strided": ("1, 5, 41, 77", "Conv<group=5, strides=[2, 2], pads=[6, 6, 6, 6]>", (5, 1, 7, 7)),
    "dilated": ("2, 3, 30, 50", "Conv<group=3, dilations=[2, 2]>", (3, 1, 5, 5)),
    "transposed": ("1, 3, 30, 50", "ConvTranspose<group=3>", (3, 1, 5, 4)),
}


@pytest.mark.parametrize("kind", WINDOWS)
def test_the_rows_of_a_tile_share_the_vectors_under_a_window(kind):
    shape, operator, kernel = WINDOWS[kind]
    for target in (name for name in TARGETS if name != "x86-64-v2"):
        model, unit, settings = scheduled(f"float[{shape}] x", f"y = {operator}(x, w)", target, w=kernel)
        loop = max(inner_loops_of(unit), key=lambda text: len(re.findall(MULTIPLY_ADD, text)))
        loads = re.findall(r"vmov\w+\s+\S*\(.*, %[yz]mm|vfmadd\w+\s+\S*\(\S*\),|\bld\w+\s+q", loop)
        assert 0 < len(loads) < 0.8 * len(re.findall(MULTIPLY_ADD, loop))
        inputs = inputs_for(Shaped((), unit.source))
        assert_close(GuardedProgram(unit, settings, at_end=True)(**inputs)["y"], run_onnxruntime(model, inputs)["y"])


@pytest.mark.parametrize("stride", [2, 4])
def test_a_transposed_convolution_does_not_scatter(stride):
    signature, nodes = "float[1, 120, 13, 50] x", f"y = ConvTranspose<strides=[{stride}, {stride}]>(x, w)"
    _, unit, _ = scheduled(signature, nodes, w=(120, 25, 2 * stride, 2 * stride))
    assert "vscatter" not in assembly_of(unit)


@pytest.mark.parametrize(
    ("target", "shape", "operator", "kernel"),
    [
        ("x86-64-v4", "1, 120, 13, 50", "ConvTranspose<strides=[2, 2]>", (120, 25, 4, 4)),
        ("x86-64-v4", "1, 120, 13, 50", "ConvTranspose<strides=[4, 4]>", (120, 25, 8, 8)),
        ("znver3", "1, 138, 12, 25", "ConvTranspose<strides=[2, 2]>", (138, 72, 4, 4)),
        ("znver3", "2, 8, 85, 71", "Conv<strides=[2, 2], pads=[4, 4, 4, 4]>", (19, 8, 5, 5)),
    ],
)
def test_the_taps_of_a_window_do_not_spill_a_tile(target, shape, operator, kernel):
    _, unit, _ = scheduled(f"float[{shape}] x", f"y = {operator}(x, w)", target, w=kernel)
    loops = [loop for loop in inner_loops_of(unit) if len(re.findall(MULTIPLY_ADD, loop)) >= 8]
    assert loops and not re.findall(r".*(?:\(%rsp\).*%[yz]mm|%[yz]mm.*\(%rsp\)).*", "".join(loops))


@pytest.mark.parametrize("turns", [2, 3, 4, 6, 7, 8])
@pytest.mark.parametrize("shape", ["{turns}, 4133", "4133, {turns}"])
def test_a_transpose_with_a_short_axis_moves_whole_vectors(shape, turns):
    parts = f"float[{shape.format(turns=turns)}] x", "y = Transpose(x)"
    _, unit, _ = scheduled(*parts)
    assert not re.search("vscatter|vgather|vinsertps|vextractps", "".join(inner_loops_of(unit)))
    assert_right(*parts, target=TARGETS[turns % len(TARGETS)])


def stage_names(unit):
    return [str(nest.stage.name) for nest in nests_of(unit)]


@pytest.mark.parametrize(
    ("shape", "signal", "copies"),
    [
        ("2, 72, 23, 18", "Identity(x)", 1),
        ("1, 72, 23, 18", "Relu(x)", 1),
        ("1, 23, 18, 72", "Transpose<perm=[0, 3, 1, 2]>(x)", 0),
        ("1, 72, 99, 99", "Pad(x, crop)", 0),
    ],
)
def test_winograds_convolution_copies_a_whole_input_whose_channels_come_first(shape, signal, copies):
    nodes = f"""crop = Constant<value_ints=[0, 0, -38, -38, 0, 0, -38, -38]>()
        a = {signal}  y = Conv<pads=[1, 1, 1, 1]>(a, w)"""
    model, unit, settings = scheduled(f"float[{shape}] x", nodes, "host", w=(80, 72, 3, 3))
    assert any(name.endswith("_points") for name in stage_names(unit))
    assert sum(name.endswith("_turned") for name in stage_names(unit)) == copies
    inputs = inputs_for(Shaped((), unit.source))
    inputs["x"][0, 7, 9, 11] = 1e30
    got, expected = GuardedProgram(unit, settings, at_end=True)(**inputs)["y"], run_onnxruntime(model, inputs)["y"]
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("groups", "sides"), [(1, "19, 23"), (4, "27, 31"), (2, "1100")])
def test_a_group_norm_between_convolutions_sums_each_channel_first(groups, sides):
    nodes = f"""a = Conv(x, w)  size = Shape(a)  grouped = Constant<value_ints=[0, {groups}, -1]>()
        b = Reshape(a, grouped)  c = InstanceNormalization(b, scale, bias)  d = Reshape(c, size)  y = Conv(d, v)"""
    taps = (1,) * len(sides.split())
    weights = {"w": (48, 9, *taps), "v": (20, 48, *taps), "scale": groups, "bias": groups}
    _, unit, _ = scheduled(f"float[2, 9, {sides}] x", nodes, **weights)
    assert sum("_channels" in name for name in stage_names(unit)) == 2
    assert_right(f"float[2, 9, {sides}] x", nodes, **weights)


@pytest.mark.parametrize("order", ["exclusive = 0", "exclusive = 1", "reverse = 1", "exclusive = 1, reverse = 1"])
def test_the_rows_of_a_running_total_share_their_sums_whichever_way_it_runs(order):
    nodes = f"a = Constant<value_int = 0>() y = CumSum<{order}>(x, a)"
    _, unit, _ = scheduled("float[851, 350] x", nodes)
    assert nests_of(unit)[-1].tiling.rows == 8
    assert_right("float[851, 350] x", nodes)


@pytest.mark.parametrize(("rows", "length"), [(1169, 1710), (1582, 1264)])
def test_the_kernels_of_a_running_total_all_share_out_its_rows(rows, length):
    """Sums that one kernel shared out by rows, and the next by columns, would pass between the cores."""
    _, unit, _ = scheduled(f"float[{rows}, {length}] x", "a = Constant<value_int = 0>() y = CumSum(x, a)", "znver5")
    large = [nest for nest in nests_of(unit) if nest.stage.type.cells > 100_000]
    assert len(large) == 3
    assert all(nest.stage.shape[nest.bound[0]] != length for nest in large)


@pytest.mark.parametrize(("columns", "prefetches"), [(768, False), (9000, True)])
def test_a_thin_product_fetches_its_panels_ahead_only_from_memory(columns, prefetches):
    _, unit, _ = scheduled("float[4, 1000] x", "y = MatMul(x, w)", "znver3", w=(1000, columns))
    assert {bool(nest.tiling.prefetch) for nest in nests_of(unit) if nest.stage.dot} == {prefetches}
    assert_right("float[4, 1000] x", "y = MatMul(x, w)", w=(1000, columns))


@pytest.mark.parametrize(("terms", "columns"), [(3122, 1575), (4000, 1203)])
def test_a_task_reads_the_long_rows_of_a_matrix_from_end_to_end(terms, columns):
    _, unit, _ = scheduled(f"float[1, {terms}] x", "y = MatMul(x, w)", "znver3", w=(terms, columns))
    (chunks,) = [nest for nest in nests_of(unit) if nest.stage.dot]
    assert [chunks.stage.shape[axis] for axis in chunks.bound] == [columns]
    assert_right(f"float[1, {terms}] x", "y = MatMul(x, w)", w=(terms, columns))


@pytest.mark.parametrize("length", [10, 11, 12])
def test_an_arg_max_of_short_rows_does_not_gather(length):
    signature, nodes = f"float[20011, {length}] x", "at = ArgMax<axis = 1>(x) y = Cast<to = 1>(at)"
    _, unit, _ = scheduled(signature, nodes, "znver5")
    assert "gather" not in assembly_of(unit)
    assert_right(signature, nodes)


def test_the_sums_of_short_rows_do_not_wait_for_each_other():
    signature, nodes = "float[20011, 14] x", "a = Constant<value_ints = [1]>() y = ReduceSum(x, a)"
    _, unit, _ = scheduled(signature, nodes, "znver5")
    assert [nest.tiling.across for nest in nests_of(unit)] == [("k0",)]
    assert "vexpand" not in assembly_of(unit)
    assert_right(signature, nodes)


def test_a_mean_over_a_free_image_divides_in_the_nest_of_its_sum():
    nodes = "m = GlobalAveragePool(x) y = Mul(x, m)"
    _, unit, _ = scheduled("float[batch, 24, height, width] x", nodes)
    assert all(nest.stage.loads for nest in nests_of(unit))
    assert len(nests_of(unit)) == 2


@pytest.mark.parametrize(("fill", "nests"), [("0.0", 2), ("-0.0", 3), ("1.0", 3)])
def test_padding_with_a_stated_zero_needs_no_copy(fill, nests):
    """PyTorch's exports state it."""
    nodes = f"""p = Constant<value_ints = [0, 0, 0, 0, 0, 0, 1, 1]>()  z = Constant<value_float = {fill}>()
        a = Conv(x, u)  b = Pad(a, p, z)  y = Conv<group = 48, strides = [2, 2]>(b, w)"""
    weights = {"u": (48, 8, 1, 1), "w": (48, 1, 3, 3)}
    _, unit, _ = scheduled("float[1, 8, 28, 28] x", nodes, **weights)
    assert len([nest for nest in nests_of(unit) if "." not in nest.stage.name]) == nests
    assert_right("float[1, 8, 28, 28] x", nodes, **weights)


@pytest.mark.parametrize("length", [101, 117])
def test_a_softmax_sums_its_padded_rows_by_vectors(length):
    _, unit, _ = scheduled(f"float[19759, {length}] x", "y = Softmax<axis = 1>(x)", "znver5")
    assert all(nest.tiling.across for nest in nests_of(unit))
