"""What PyTorch's exporter writes, rebuilt without PyTorch."""

import numpy as np
import onnx
import pytest

import ocannlc as oc
from ocannlc.formats.ir import shaped
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, stages

KIND, FOLDED_FROM = "pkg.torch.export.graph_signature.InputSpec.kind", "pkg.onnxscript.optimizer.folded_from"


def test_only_what_comes_from_parameters_is_trained():
    notes = {
        "weight": {KIND: "PARAMETER"},
        "gain": {KIND: "PARAMETER"},
        "transposed": {FOLDED_FROM: "['head.weight', 'val_1']"},
        "fused": {},
        "buffer": {KIND: "BUFFER"},
        "attribute": {KIND: "CONSTANT_TENSOR"},
        "mask": {FOLDED_FROM: "['buffer', 'val_2']"},
        "epsilon": {},
    }
    weights = {name: np.ones(() if name in ("gain", "epsilon") else 2, np.float32) for name in notes}
    model = parse(f"g (float[2] x) => (float y) {{ s = Sum(x, {', '.join(notes)})  y = ReduceSum(s) }}", **weights)
    for name, noted in notes.items():
        onnx.helper.set_metadata_props(model.graph.value_info.add(name=name), noted)
    signature = "\np_head_weight: PARAMETER target='head.weight'\nb_buffer: BUFFER target='buffer' persistent=True\n"
    onnx.helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": signature})
    program = oc.compile(model, optimizer="sgd", reference=True)
    program(x=[0, 0])
    assert [name for name in notes if (program.weights[name] != 1).any()] == ["weight", "gain", "transposed", "fused"]


def test_a_range_of_floats_and_integers_is_of_floats():
    text = "g () => (float[3] y, float[3] z) <float h = {0.5}, int64 i = {1}, int64 n = {3}, float f = {3.5}>"
    got = oc.compile(parse(text + "{ y = Range(h, n, i)  z = Range(i, f, i) }"), reference=True)()
    assert (got["y"].tolist(), got["z"].tolist()) == ([0.5, 1.5, 2.5], [1, 2, 3])


@pytest.mark.parametrize(
    ("indices", "is_view"),
    [
        *((indices, True) for indices in (2, -1, [1], [4, 2, 0], [3, 3], [[0, 1], [2, 3]], [-3, -2, -1])),
        *((indices, False) for indices in ([0, 1, 3], [-1, 0, 1], [[0, 1], [2, 4]])),
    ],
)
def test_evenly_spaced_indices_are_a_view(indices, is_view):
    model = parse("g (float[2,5,3] x) => (float y) { y = Gather<axis=1>(x, i) }", i=np.array(indices, np.int64))
    assert bool(lookups(model)) != is_view
    x = np.arange(30, dtype=np.float32).reshape(2, 5, 3)
    assert_close(oc.compile(model, reference=True)(x=x)["y"], x[:, indices])
    uses = np.zeros_like(x)
    np.add.at(uses, (slice(None), indices), 1)
    assert_close(oc.compile(model, wrt=["x"], reference=True)(x=x)["grad.x"], uses)


def lookups(model):
    (entry,) = stages(model)[0][1].program.entries
    return [node for node in entry.nodes if isinstance(node.operation, shaped.Gather | shaped.Scatter)]


@pytest.mark.parametrize("cut", [(1, 200, 2), (3, 90, 1), (0, 150, 1), (140, 3, -3), (7, 8, 5)])
def test_a_long_slice_is_read_and_assigned_without_lookups(cut):
    bounds = {name: np.int64([bound]) for name, bound in zip("abc", cut, strict=True)}
    body = """all = Range(zero, n, one)  some = Slice(all, a, b, first, c)  column = Unsqueeze(some, last)
        rows = Gather(u, some)  written = ScatterND(x, column, rows)  y = Mul(written, written)"""
    numbers = {"zero": 0, "one": 1, "n": 150, "first": [0], "last": [-1]}
    constants = bounds | {name: np.array(number, np.int64) for name, number in numbers.items()}
    model = parse(f"g (float[150,2] x, float[150,2] u) => (float y) {{ {body} }}", **constants)
    assert not lookups(model)
    x, u = np.random.default_rng(0).standard_normal((2, 150, 2), np.float32)
    chosen = np.zeros((150, 2), bool)
    chosen[slice(*cut)] = True
    assert_close(oc.compile(model, reference=True)(x=x, u=u)["y"], np.where(chosen, u, x) ** 2)
    got = oc.compile(model, wrt=["x", "u"], reference=True)(x=x, u=u)
    assert_close(got["grad.x"], 2 * x * ~chosen)
    assert_close(got["grad.u"], 2 * u * chosen)


@pytest.mark.parametrize(
    ("indices", "is_slice"),
    [
        *((indices, True) for indices in ([[-1], [-1]], [[3, 1], [3, 1]])),
        *((indices, False) for indices in ([[0], [1]], [[2, 2], [2, 2]], [[1]])),
    ],
)
def test_an_assignment_of_elements(indices, is_slice):
    x, updates = np.int64([[1, 2, 3, 4], [5, 6, 7, 8]]), -np.arange(np.size(indices)).reshape(np.shape(indices))
    text = "g (int64[2,4] x) => (int64 y) { y = ScatterElements<axis=1>(x, i, u) }"
    model = parse(text, i=np.int64(indices), u=updates)
    assert bool(lookups(model)) != is_slice
    got = oc.compile(model, reference=True)(x=x)["y"]
    np.put_along_axis(x[: len(indices)], np.int64(indices), updates, 1)
    assert got.tolist() == x.tolist()


@pytest.mark.parametrize("index", [5, -6])
def test_a_constant_index_out_of_range_fails_the_call(index):
    program = oc.compile(parse("g (float[5] x) => (float y) { y = Gather(x, i) }", i=np.int64(index)), reference=True)
    with pytest.raises(oc.Error, match=str(index)):
        program(x=np.zeros(5, np.float32))
