"""Gradients against PyTorch and against finite differences."""

import io

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.codec import binary
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.text.document import show_text
from tests.support import CLASSIFIER, TARGETS, assert_close, both_ways, inputs_for, seeds, shell, write
from tests.support.programs import random_model
from tests.support.torch_twin import torch_gradients


def with_loss(seed, dtype):
    """A random model whose one output weighs all its results at random, its inputs, and the tensors to vary."""
    model, inputs = random_model(seed, steps=7)
    graph, draw, total = model.graph, np.random.default_rng(seed), None
    for number, output in enumerate(graph.output):
        shape = [dim.dim_value for dim in output.type.tensor_type.shape.dim]
        weights = numpy_helper.from_array(draw.standard_normal(shape).astype("f4").astype(dtype), f"weights{number}")
        graph.initializer.append(weights)
        graph.node.append(helper.make_node("Mul", [output.name, weights.name], [f"weighed{number}"]))
        graph.node.append(helper.make_node("ReduceSum", [f"weighed{number}"], [part := f"sum{number}"], keepdims=0))
        if total:
            graph.node.append(helper.make_node("Add", [total, part], [part := f"total{number}"]))
        total = part
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(total, kind, []))
    for tensor in (tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    for declared in (declared for declared in graph.input if inputs[declared.name].dtype.kind == "f"):
        declared.type.tensor_type.elem_type, inputs[declared.name] = kind, inputs[declared.name].astype(dtype)
    parameters = oc.compile(model, reference=True).weights
    varied = [name for name in parameters if parameters[name].ndim]
    return model, inputs, varied + [name for name, array in inputs.items() if array.dtype.kind == "f"]


def all_stages(model, wrt, **keys):
    settings = resolve(Request({key.replace("_", "."): value for key, value in keys.items()}))
    units = [driver.grad(driver.shapes(driver.frontend(model, settings, {}, None), settings, {}), settings, wrt)]
    for step in (driver.lower, driver.schedule, driver.codegen):
        units.append(step(units[-1], settings))
    return units, settings


@pytest.mark.parametrize("seed", seeds(400, quick=16, slow=24))
def test_random_programs_match_pytorch_at_every_stage(seed):
    model, inputs, names = with_loss(seed, "f4")
    expected = torch_gradients(model, inputs, names)
    # A gradient that cancels to nothing still carries the rounding of the others.
    scale = max(np.abs(gradient).max() for gradient in expected.values())
    units, settings = all_stages(model, names, threads=1 + seed % 3, cpu_target=TARGETS[seed % len(TARGETS)])
    for unit in units:
        got = driver.runnable(unit, settings)(**inputs)
        for name in names:
            atol = 5e-5 * max(np.abs(expected[name]).max(), scale / 10)
            np.testing.assert_allclose(got[f"grad.{name}"], expected[name], rtol=0, atol=atol, err_msg=unit.stage)


def assert_matches_differences(program, loss, inputs, names):
    """Along a random direction for each tensor, in float64."""
    draw, gradients = np.random.default_rng(0), program(**inputs)

    def value(name, array):
        if name not in inputs:
            program.weights[name] = array
        return program(**(inputs | {name: array} if name in inputs else inputs))[loss].sum()

    for name in names:
        start = inputs[name] if name in inputs else program.weights[name]
        step = draw.standard_normal(start.shape) * 1e-7
        difference = (value(name, start + step) - value(name, start - step)) / 2
        value(name, start)
        terms = gradients[f"grad.{name}"] * step
        assert terms.sum() == pytest.approx(difference, abs=1e-6 * np.linalg.norm(terms) + 1e-12), name


@pytest.mark.parametrize("seed", seeds(500, quick=9, slow=11))
def test_random_programs_match_finite_differences(seed):
    model, inputs, names = with_loss(seed, "f8")
    assert_matches_differences(oc.compile(model, wrt=names), model.graph.output[0].name, inputs, names)


@pytest.mark.parametrize(
    ("call", "spec", "shapes"),
    [
        (oc.einsum, "ii=>i", ["5,5"]),
        (oc.einsum, "i=>ii", ["5"]),
        (oc.einsum, "i2;j=>j1i", ["4,3", "6"]),
        (oc.einsum, "ij;jk;kl=>il", ["3,4", "4,17", "17,2"]),
        (oc.einsum, "3*i+1=>i", ["12"]),
        (oc.einsum, "i=>2*i+1", ["9"]),
        (oc.einsum, "2*i+1,2,c;c,d=>i,d", ["10,4,6", "6,5"]),
        (oc.einsum, "2*o<+k,c;k,c,d=>o,d", ["11,3", "3,3,18"]),
        (oc.einsum, "3*o<+k,c;k,c,d=>o,d", ["11,3", "2,3,5"]),
        (oc.einsum, "2*o=+2*k;k=>o", ["12", "3"]),
        (oc.einsum, "3*o=+2*k,c;k,c=>o,c", ["12,9", "4,9"]),
        (oc.einsum, "o,c;k,c,d=>2*o<+k,d", ["6,3", "4,3,5"]),
        (oc.einsum, "a^2=>a", ["7"]),
        (oc.concat, "a,c;b,c=>a^b,c", ["3,5", "4,5"]),
        (oc.einmax, "ijk=>j", ["3,19,4"]),
        (oc.tropical, "ij;jk=>ik", ["5,7", "7,9"]),
        (oc.tropical, "2*o=+k;k=>o", ["14", "5"]),
    ],
)
@pytest.mark.parametrize("reference", [False, True])
def test_specs_match_finite_differences(call, spec, shapes, reference):
    operands = {name: oc.input(name, shape, "f64") for name, shape in zip("abc", shapes, strict=False)}
    program = oc.compile(oc.sin(call(spec, *operands.values())), wrt=list(operands), reference=reference)
    assert_matches_differences(program, "out", inputs_for(program), operands)


FUNCTIONS = {
    **{
        name: lambda m, a, b, name=name: getattr(m, name)(a) * b for name in ("exp", "tanh", "erf", "sin", "cos", "abs")
    },
    **{name: lambda m, a, b, name=name: getattr(m, name)(a) + b for name in ("sigmoid", "relu", "floor", "round")},
    **{name: lambda m, a, b, name=name: getattr(m, name)(a * a + 1) - b for name in ("log", "sqrt", "rsqrt")},
    "maximum": lambda m, a, b: m.maximum(a, b),
    "minimum": lambda m, a, b: m.minimum(a, b),
    "where": lambda m, a, b: m.where(a < b, a * a, -b),
    "quotient": lambda m, a, b: a / (b + 0.25),
    "powers": lambda m, a, b: a**3 + a**0 + b**2 + b**1,
    "power": lambda m, a, b: m.abs(a) ** (b * b + 1),
    "detach": lambda m, a, b: m.detach(a) * a * b,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_pytorch_at_zeros_and_ties_too(name):
    arrays = {"a": np.arange(-12, 12).reshape(4, 6) / 4, "b": np.array([-3, -1, 0, 0.5, 1, 2.75])}
    twins = {key: torch.tensor(array, requires_grad=True) for key, array in arrays.items()}
    FUNCTIONS[name](torch, **twins).sum().backward()
    for got in both_ways(FUNCTIONS[name](oc, oc.input("a", "4,6"), oc.input("b", "6")), arrays, wrt=["a", "b"]):
        for key, twin in twins.items():
            assert_close(got[f"grad.{key}"], twin.grad.numpy())


@pytest.mark.parametrize(
    ("spec", "width", "values", "expected"),
    [
        ("o<+k=>o", 2, [5, 3, 1, 2, 5], [1, 1, 0, 1, 1]),
        ("o<+k=>o", 3, [2, 2, 2, 2], [1, 1, 0, 0]),
        ("o=+k=>o", 3, [-np.inf, -np.inf, -np.inf], [2, 1, 0]),
    ],
)
def test_the_first_cell_that_attains_a_maximum_takes_its_gradient(spec, width, values, expected):
    pooled = oc.einmax(spec, oc.input("x", len(values)), dims={"k": width})
    for got in both_ways(pooled, {"x": values}, wrt="x"):
        assert got["grad.x"].tolist() == expected


def onnx_model(nodes, **inputs):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    graph = helper.make_graph(nodes, "model", declared, [helper.make_empty_tensor_value_info("y")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


@pytest.mark.parametrize(
    ("node", "twin"),
    [
        (helper.make_node("ReduceProd", ["x", "axes"], ["y"]), lambda x: x.prod(1)),
        (helper.make_node("Elu", ["x"], ["y"]), torch.nn.functional.elu),
        (helper.make_node("LeakyRelu", ["x"], ["y"]), torch.nn.functional.leaky_relu),
        (helper.make_node("LogSoftmax", ["x"], ["y"]), lambda x: x.log_softmax(1)),
    ],
)
def test_operators_at_zeros_and_large_values(node, twin):
    x = np.array([[2, 3, -4], [0, 200, 5], [0, 0, 7]], "f4")
    model = onnx_model([helper.make_node("Constant", [], ["axes"], value_ints=[1]), node], x=x)
    twin(tensor := torch.tensor(x, requires_grad=True)).sum().backward()
    for got in both_ways(model, {"x": x}, wrt="x"):
        assert_close(got["grad.x"], tensor.grad.numpy())


def test_normalising_a_row_of_zeros_has_a_finite_gradient():
    x = np.array([[0, 0, 0], [3, -4, 1]], "f4")
    rows = oc.input("x", "2|3")
    normed = rows / oc.maximum(oc.sqrt(oc.einsum("c =>", rows * rows)), 0.5)
    torch.nn.functional.normalize(twin := torch.tensor(x, requires_grad=True), eps=0.5).sum().backward()
    for got in both_ways(normed, {"x": x}, wrt="x"):
        assert_close(got["grad.x"], twin.grad.numpy())


def embedding_loss(vocabulary, width, tokens):
    rows = nn.embedding(oc.input("ids", f"{tokens}|", "i64"), oc.param("table", input=width, output=vocabulary))
    return rows * oc.input("weights", f"{tokens}|{width}")


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_scatter_adds_repeated_rows_in_order(threads):
    draw = np.random.default_rng(0)
    ids, weights = draw.integers(0, 50, 3000), draw.standard_normal((3000, 203)).astype("f4")
    np.add.at(expected := np.zeros((70, 203), "f4"), ids, weights)
    program = oc.compile(embedding_loss(70, 203, 3000), wrt="table", set={"threads": threads})
    np.testing.assert_array_equal(program(ids=ids, weights=weights)["grad.table"], expected)


def test_an_embedding_is_not_a_product_and_reads_back_as_text():
    units, _ = all_stages(embedding_loss(5000, 24, 700), ["table"])
    assert [kernel.flops for kernel in units[-1].program.plans[0].kernels if kernel.flops] == []
    assert sum(stage.scatters for stage in units[1].program.entries[0].stages) == 1
    for unit in units[:-1]:
        assert binary.header(read_unit(io.BytesIO(show_text(unit).encode()), "text")) == binary.header(unit)


@pytest.mark.parametrize("window", ["2*y", "2*y=+p", "y<+2*p", "3*y<+p"])
def test_both_gradients_of_a_window_are_products(window):
    taps = "p," * ("p" in window)
    x, w = oc.input("x", f"{12 + 3 * ('3' in window)},8"), oc.input("w", "3," * bool(taps) + "8,8")
    units, _ = all_stages(oc.einsum(f"{window},c;{taps}c,d=>y,d", x, w), ["x", "w"])
    # With 3 taps and a stride of 2, the even and the odd cells of x's gradient each have a product.
    products = 4 if window == "2*y=+p" else 3
    # A kernel that is an input is also tested for NaNs, and only one that has any starts the sum with a limit.
    sums = [s for s in units[1].program.entries[0].stages if s.reduce and s.type.dtype.is_float and not s.limit]
    assert [len(stage.reduce.operands) for stage in sums] == [2] * products


def test_the_pipe_gives_the_same_object_as_compile():
    write("model.py", CLASSIFIER)
    options = "--of loss --wrt 'w*' --optimizer adam --set train.lr=0.5"
    shell(
        f"""
        ocannlc frontend model.py | ocannlc shapes | ocannlc grad {options} | ocannlc show | ocannlc lower |
            ocannlc show | ocannlc schedule | ocannlc codegen -o piped.ocir
        ocannlc compile model.py {options} | cmp - piped.ocir
        """
    )
    assert oc.load("piped.ocir").trainable_params == ["w1", "w2"]


def mixed_model():
    x = oc.input("x", "4|3")
    hidden = nn.batch_norm1d(oc.param("frozen", output=5, trainable=False) @ x, "norm", training=True)
    aside = oc.param("aside", output=2) @ x
    return {"cost": nn.mean(nn.linear(hidden, "head", 2) ** 2), "aside": aside, "sign": x < 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd"}, "no output is named loss: choose one of cost, aside, sign"),
        ({"of": "cots"}, "did you mean 'cost'"),
        ({"of": "sign"}, "only floats have gradients"),
        ({"of": "aside", "optimizer": "sgd"}, r"needs one number, and it is f32\[4, 2\]"),
        ({"of": "cost", "wrt": "haed.*"}, "no trainable parameter has such a name"),
        ({"of": "cost", "wrt": "norm.running_*"}, "norm.running_mean is frozen or is state"),
        ({"of": "cost", "wrt": "x", "optimizer": "sgd"}, "no trainable parameter has such a name"),
        ({"of": "cost", "wrt": "aside", "optimizer": "sgd"}, "nothing to train: no gradient of cost reaches aside"),
        ({"of": "cost", "optimizer": "adam", "set": {"train.momentum": 0.9}}, "no meaning with --optimizer adam"),
        ({"of": "cost", "optimizer": "sgd", "set": {"train.nesterov": True}}, "needs a train.momentum"),
        ({"of": "cost", "optimizer": "sgd", "set": {"train.lr": "nan"}}, "expected a finite number from 0"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(oc.Error, match=message):
        oc.compile(mixed_model(), **options)


def test_an_empty_trainable_set_is_an_error():
    frozen = nn.mean(oc.param("w", output=2, trainable=False) @ oc.input("x", "3"))
    with pytest.raises(oc.InputError, match="no trainable parameter"):
        oc.compile(frozen, optimizer="sgd")


def test_only_trainable_parameters_that_the_loss_reaches_are_trained_or_decayed():
    program = oc.compile(mixed_model(), of="cost", optimizer="adamw", set={"train.weight_decay": 0.5})
    assert program.trainable_params == ["norm.weight", "norm.bias", "head.weight", "head.bias"]
    before, x = dict(program.weights), np.arange(12).reshape(4, 3)
    program(x=x)
    changed = {name for name in before if not np.array_equal(before[name], program.weights[name])}
    assert changed.isdisjoint(["frozen", "aside"]) and changed.issuperset(program.trainable_params)
    assert_close(program.weights["norm.running_mean"], 0.1 * (x @ before["frozen"].T).mean(0))
