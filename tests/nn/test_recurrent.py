"""Recurrent layers beside PyTorch's, from `nn` and from ONNX."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.ir import shaped
from tests.support import assert_close, stages

torch = pytest.importorskip("torch")


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def twin_of(kind, tmp_path, **options):
    """PyTorch's layer, and a file of its weights."""
    torch.manual_seed(0)
    twin = getattr(torch.nn, kind.upper())(3, 4, batch_first=True, **options)
    np.savez(path := tmp_path / "weights.npz", **{f"rnn.{name}": w.numpy() for name, w in twin.state_dict().items()})
    return twin, path


def parts_of(state):
    return state if isinstance(state, tuple) else (state,)


@pytest.mark.parametrize(("kind", "layers", "reference"), [("lstm", 2, True), ("gru", 2, True), ("gru", 1, False)])
def test_outputs_states_and_gradients_at_any_lengths(kind, layers, reference, tmp_path):
    twin, weights = twin_of(kind, tmp_path, num_layers=layers, bidirectional=True)
    x, lengths, h = oc.input("x", "n,t|3"), oc.input("lengths", "n|", "i64"), oc.input("h", f"{2 * layers},n|4")
    state = (h, h * 2) if kind == "lstm" else h
    y, last = getattr(nn, kind)(x, "rnn", 4, layers=layers, bidirectional=True, lengths=lengths, state=state)
    outputs = {"y": y, "last": parts_of(last)[-1], "loss": (y * y).sum() + sum(oc.sin(s).sum() for s in parts_of(last))}
    program = oc.compile(outputs, weights=weights, wrt=["*", "x", "h"], reference=reference)
    for ends in ([5, 1, 3], [1]):
        given = {"x": floats(len(ends), max(ends), 3), "h": floats(2 * layers, len(ends), 4, seed=1)}
        x, h = (torch.tensor(array, requires_grad=True) for array in given.values())
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, ends, batch_first=True, enforce_sorted=False)
        y, last = twin(packed, (h, h * 2) if kind == "lstm" else h)
        y = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0]
        twin.zero_grad()
        ((y * y).sum() + sum(s.sin().sum() for s in parts_of(last))).backward()
        for row, end in zip(given["x"], ends, strict=True):
            row[end:] = np.nan
        results = program(**given, lengths=ends)
        expected = {"y": y, "last": parts_of(last)[-1], "grad.x": x.grad, "grad.h": h.grad}
        for name, values in (expected | {f"grad.rnn.{n}": w.grad for n, w in twin.named_parameters()}).items():
            assert_close(results[name], values.detach().numpy())


@pytest.mark.parametrize(
    ("storage", "tolerance"), [("f32", 1e-5), ("f16", 5e-3), pytest.param("bf16", 3e-2, marks=pytest.mark.slow)]
)
def test_optimizer_steps(storage, tolerance, tmp_path):
    twin, weights = twin_of("lstm", tmp_path)
    y, _ = nn.lstm(oc.input("x", "2,6|3"), "rnn", 4)
    settings = {"train.lr": 0.5, "train.momentum": 0.9} | ({} if storage == "f32" else {"precision.storage": storage})
    step = oc.compile({"loss": nn.mean((y - 0.5) ** 2)}, weights=weights, optimizer="sgd", set=settings)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5, 0.9)
    for seed in range(4):
        optimizer.zero_grad()
        (loss := ((twin(torch.tensor(x := floats(2, 6, 3, seed=seed)))[0] - 0.5) ** 2).mean()).backward()
        optimizer.step()
        assert_close(step(x=x)["loss"], loss.detach().numpy(), tolerance)
    assert_close(step.weights["rnn.weight_hh_l0"], twin.weight_hh_l0.detach().numpy(), tolerance)


def test_narrow_storage_keeps_the_recurrent_weights_narrow():
    y, _ = nn.lstm(oc.input("x", "2,t|3"), "rnn", 4)
    narrow, x = oc.compile(y, set={"precision.storage": "bf16"}), floats(2, 7, 3)
    assert {str(weight.dtype) for weight in narrow.declared_weights if weight.name} == {"bf16"}
    assert_close(narrow(x=x)["out"], oc.compile(y, reference=True)(x=x)["out"], 2e-2)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_recurrent_weights_gradient_is_one_product_after_the_loop(batch):
    def entry(steps):
        y, _ = nn.gru(oc.input("x", f"{batch},{steps}|3"), "rnn", 4)
        return oc.compile(y.sum(), wrt="rnn.weight_hh_l0", reference=True).entries[0]

    short, long = entry(20), entry(5000)
    assert len(short.nodes) == len(long.nodes)
    (gradient,) = (node for node in long.nodes if node.shape == (12, 4))
    assert isinstance(gradient.operation, shaped.Contract)
    assert 5000 in gradient.operation.loops


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_an_exported_layer_has_pytorchs_gradient(kind, tmp_path):
    twin, _ = twin_of(kind, tmp_path, bidirectional=True)
    x, path = torch.tensor(floats(2, 5, 3), requires_grad=True), tmp_path / "layer.onnx"
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n", 1: "t"}}}
    torch.onnx.export(twin, (x,), path, dynamo=False, **names)
    twin(x)[0].sum().backward()
    program = oc.compile(path, of="y", wrt="x", reference=kind == "gru")
    assert_close(program(x=x.detach().numpy())["grad.x"], x.grad.numpy())


def test_bad_arguments_are_named():
    x = oc.input("x", "2,5|3")
    with pytest.raises(oc.InputError, match="the state of rnn is a pair"):
        nn.lstm(x, "rnn", 4, state=oc.input("h", "1,2|4"))
    with pytest.raises(oc.InputError, match="the number of layers of rnn"):
        nn.gru(x, "rnn", 4, layers=0)
    with pytest.raises(oc.ShapeError, match=r"test_recurrent\.py"):
        stages(nn.gru(x, "rnn", 4, layers=2, state=oc.input("h", "3,2|4"))[0])
