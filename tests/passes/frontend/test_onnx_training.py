"""Training what PyTorch exported: its step where the notes tell it, and a refusal where they cannot.

The quick tests rebuild the exporter's notes. The slow ones run the exporter.
"""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import ocannlc as oc
from tests.passes.frontend.test_onnx_import import parse
from tests.support import assert_close, shell

X = np.random.default_rng(0).standard_normal((4, 3), np.float32) * 3
W = np.float32([0.5, -1, 2])


def note_call(node, aten, arguments, trace=""):
    """The call is named after the node's output."""
    call = f"call_function[target=torch.ops.aten.{aten}](args = ({arguments}), kwargs = {{}})"
    notes = {"fx_node": f"%{node.output[0]} : [num_users=1] = {call}", "stack_trace": trace}
    onnx.helper.set_metadata_props(node, {f"pkg.torch.onnx.{key}": value for key, value in notes.items()})


def exported(nodes, calls, parameters, buffers=(), signature="", x="float[4,3]", **constants):
    """A model of `x` whose loss is `y`. `calls` has the notes of nodes, by their outputs."""
    model = parse(f"g ({x} x) => (float y) {{ {nodes} }}", **parameters, **dict(buffers), **constants)
    for kind, names in (("PARAMETER", parameters), ("BUFFER", dict(buffers))):
        for name in names:
            signature += f"\n{kind[0].lower()}_{name}: {kind} target='{name}'"
            notes = {"pkg.torch.export.graph_signature.InputSpec.kind": kind}
            notes["pkg.torch.onnx.original_node_name"] = f"{kind[0].lower()}_{name}"
            onnx.helper.set_metadata_props(model.graph.value_info.add(name=name), notes)
    onnx.helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": signature})
    for node in model.graph.node:
        note_call(node, *calls.get(node.output[0], ("other.default", ", ".join(f"%{name}" for name in node.input))))
    return model


def assert_trains_as(model, loss, x=X, **parameters):
    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in parameters.items()}
    (want := loss(torch.tensor(x), **tensors)).sum().backward()
    got = (program := oc.compile(model, of="y", reference=True))(x=x)
    assert_close(got["y"], want.detach().numpy())
    for name, tensor in tensors.items():
        assert_close(got[f"grad.{name}"], tensor.grad.numpy(), 1e-4)
    return program


def detaching():
    nodes = "h = Mul(x, w)  detach = Identity(h)  p = Mul(h, detach)  y = ReduceSum<keepdims=0>(p)"
    return exported(nodes, {"detach": ("detach.default", "%h,")}, {"w": W})


def test_detach():
    assert_trains_as(detaching(), lambda x, w: (x * w * (x * w).detach()).sum(), w=W)


def test_an_exponent_that_is_a_parameter_is_trained():
    model = exported("r = Reciprocal(p)  a = Abs(x)  y = Pow(a, r)", {}, {"p": np.float32([3])})
    assert_trains_as(model, lambda x, p: x.abs() ** (1 / p), p=np.float32([3]))


def test_padding_idx():
    model = exported("y = Gather(w, x)", {"y": ("embedding.default", "%p_w, %x, 2")}, {"w": X}, x="int64[2,2]")
    assert_trains_as(model, lambda x, w: F.embedding(x, w, 2), np.int64([[2, 0], [1, 2]]), w=X)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_label_smoothing_applies_to_training_and_inference_follows_the_file(reduction):
    labels, classes = np.int64([2, -100, 0, 2]), np.float32([1, 2, 3])
    nodes = f'h = Mul(x, w)  y = SoftmaxCrossEntropyLoss<ignore_index=-100, reduction="{reduction}">(h, labels, c)'
    calls = {"y": ("cross_entropy_loss.default", "%h, %labels, %b_c, 1, -100, 0.2")}
    model = exported(nodes, calls, {"w": W}, {"c": classes}, labels=labels)

    def loss(x, w, smoothing=0.2):
        given = torch.tensor(labels), torch.tensor(classes)
        return F.cross_entropy(x * w, *given, reduction=reduction, label_smoothing=smoothing)

    assert_trains_as(model, loss, w=W)
    assert_close(oc.compile(model, reference=True)(x=X)["y"], loss(torch.tensor(X), torch.tensor(W), 0).numpy())


def test_batch_norm_in_training_mode():
    nodes = "n = BatchNormalization(x, w, b, mean, var)  s = Sin(n)  y = ReduceSum<keepdims=0>(s)"
    calls = {"n": ("_native_batch_norm_legit_functional.default", "%x, %p_w, %p_b, %b_mean, %b_var, True, 0.3, 1e-05")}
    start = {"mean": W * 2, "var": W * W}
    model = exported(nodes, calls, {"w": W, "b": -W}, start, "\nout: BUFFER_MUTATION target='mean'")
    running = [torch.tensor(values) for values in start.values()]
    settled = F.batch_norm(torch.tensor(X), *running, torch.tensor(W), -torch.tensor(W)).sin().sum().numpy()
    program = assert_trains_as(model, lambda x, w, b: F.batch_norm(x, *running, w, b, True, 0.3).sin().sum(), w=W, b=-W)
    for name, want in zip(start, running, strict=True):
        assert_close(program.weights[name], want.numpy())
    inference = oc.compile(model, reference=True)
    assert_close([inference(x=X)["y"] for _ in range(2)], [settled, settled])


@pytest.mark.parametrize("in_attention", [False, True])
def test_dropout_in_training_mode(in_attention):
    """Attention's is written with no mode, so only its note shows that it drops."""
    calls = {"y": ("scaled_dot_product_attention.default", "%x, %x, %x, None, 0.25")} if in_attention else {}
    nodes = "y = Dropout(x, rate)" if in_attention else "y = Dropout(x, rate, on)"
    model = exported(nodes, calls, {}, x="float[4000]", rate=np.float32(0.25), on=np.True_)
    program, x = oc.compile(model, wrt=["x"], reference=True), np.full(4000, 3, np.float32)
    first, second = (dict(program(x=x)) for _ in range(2))
    assert np.unique(first["y"].round(4)).tolist() == [0, 4]
    assert (first["y"] == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (first["y"] != second["y"]).any()
    assert_close(first["grad.x"] * 3, first["y"])
    assert oc.compile(model, reference=True)(x=x)["y"].all() == in_attention


BLOCK = 'File "<eval_with_key>.42", line 5, in forward\n    mul = torch.ops.aten.mul.Tensor(x, p_w)'
FUNCTION = 'File "m.py", line 9, in forward\n    Rev.apply(x)\n  File "m.py", line 3, in forward\n    return x * w'
TWO_LAYERS = "h = Mul(x, w)  p = Mul(h, v)  y = ReduceSum<keepdims=0>(p)"


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (("mul.Tensor", "%x, %p_w", BLOCK), "no_grad.*detach"),
        (("mul.Tensor", "%x, %p_w", FUNCTION), "autograd.Function.*detach"),
        (("mul.Tensor", "%x, %p_w", 'File "m.py", line 3, in forward\n    h = (x * w).detach_()'), r"detach_\(\)"),
        (("mul.Tensor", "%x, %detach_1"), "removed `detach_1`.*optimize=False"),
        (("linear.default", "%x, %p_w, %p_gone"), "gone: .*dropped.*optimize=False"),
        (("embedding.default", "%p_w, %x, -1, True"), "scale_grad_by_freq"),
    ],
)
def test_a_gradient_that_the_file_cannot_give_is_refused(call, advice):
    model = exported(TWO_LAYERS, {"h": call}, {"w": W, "v": -W}, signature="p_gone: PARAMETER target='gone'")
    with pytest.raises(oc.UnsupportedError, match=advice):
        oc.compile(model, optimizer="sgd", reference=True)
    assert_close(oc.compile(model, reference=True)(x=X)["y"], -(X * W * W).sum())
    assert_close(oc.compile(model, wrt=["v"], reference=True)(x=X)["grad.v"], (X * W).sum(0))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (("_native_batch_norm_legit_functional.default", "%x, %p_w, None, %b_mean, None, True, 0.1"), "batch norm"),
        (("scaled_dot_product_attention.default", "%x, %x, %x, None, 0.1"), "attention's dropout"),
        (("gru.input", "%x, %x, [%p_w], True, 2, 0.2, True, False, False"), "between recurrent layers"),
    ],
)
def test_a_loss_that_the_file_cannot_give_is_refused_whatever_is_trained(call, advice):
    model = exported(TWO_LAYERS, {"h": call}, {"w": W, "v": -W}, signature="b_mean: BUFFER target='mean'")
    with pytest.raises(oc.UnsupportedError, match=advice):
        oc.compile(model, wrt=["v"], reference=True)


def test_operations_that_the_optimizer_merged_are_refused():
    nodes = "tanh = Tanh(w)  p = Mul(tanh, tanh)  y = ReduceSum<keepdims=0>(p)"
    with pytest.raises(oc.UnsupportedError, match="removed `tanh_1`"):
        oc.compile(exported(nodes, {"p": ("mul.Tensor", "%tanh, %tanh_1")}, {"w": W}), of="y", reference=True)


@pytest.mark.parametrize("nodes", ["v = Identity(w)  " + TWO_LAYERS, TWO_LAYERS.replace("v)", '"onnx::Conv_7")')])
def test_what_the_torchscript_exporter_merged_or_folded_is_refused(nodes):
    model = parse(f"g (float[4,3] x) => (float y) {{ {nodes} }}", **{"w": W, "onnx::Conv_7": W})
    model.producer_name = "pytorch"
    with pytest.raises(oc.UnsupportedError, match="dynamo=True"):
        oc.compile(model, optimizer="sgd", reference=True)
    assert_close(oc.compile(model, wrt=["x"], reference=True)(x=X)["grad.x"], np.tile(W * W, (4, 1)))


def test_grad_says_what_it_will_train_unless_that_was_chosen(capsys):
    model = exported(TWO_LAYERS, {}, {"w": W, "v": W})
    oc.compile(model, optimizer="sgd", reference=True)
    assert capsys.readouterr().err.endswith("requires_grad=False, so these 2 are trained unless --wrt chooses: w, v\n")
    oc.compile(model, optimizer="sgd", wrt=["v"], reference=True)
    assert not capsys.readouterr().err


def test_the_notes_pass_through_pipes_of_text():
    onnx.save(detaching(), "detach.onnx")
    onnx.save(exported(TWO_LAYERS, {"h": ("mul.Tensor", "%x, %p_w", BLOCK)}, {"w": W, "v": W}), "block.onnx")
    pipe = "ocannlc frontend {}.onnx | ocannlc show | ocannlc shapes | ocannlc show | ocannlc grad -o step.ocir"
    assert "no_grad" in shell(pipe.format("block"), status=3).stderr
    shell(pipe.format("detach"))
    assert_close(oc.load("step.ocir", reference=True)(x=X)["grad.w"], (X * X * W).sum(0))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(5, 4, padding_idx=1), torch.nn.Linear(4, 3)
        self.norm, self.first, self.second = torch.nn.BatchNorm1d(4), torch.nn.LayerNorm(4), torch.nn.LayerNorm(4)

    def forward(self, x):
        h = self.second(F.relu6(self.first(self.norm(self.table(x)))))
        q = h.reshape(1, 1, 6, 4)
        h = h + F.scaled_dot_product_attention(q, q, q, (x > 0)[:, None] & (x > 0)).reshape(6, 4)
        return F.cross_entropy(self.head(h + (h.round() - h).detach()), x % 3, label_smoothing=0.1)


class Distilled(Net):
    def forward(self, x):
        with torch.no_grad():
            target = self.head(self.table(x)).tanh()
        return (self.head(self.table(x)) * target).sum()


class Twice(torch.nn.Sequential):
    """Its two layers start with equal parameters."""

    def __init__(self):
        super().__init__(torch.nn.LayerNorm(6), torch.nn.LayerNorm(6))

    def forward(self, x):
        return super().forward(x).sin().sum()


@pytest.mark.slow
def test_with_pytorchs_exporter():
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    net, x = Net(), torch.tensor([0, 1, 4, 1, 3, 2])
    options = {"input_names": ["x"], "output_names": ["loss"], "verbose": False}
    torch.onnx.export(net, (x,), "plain.onnx", dynamo=True, optimize=False, **options)
    torch.onnx.export(net, (x,), "optimized.onnx", dynamo=True, **options)
    torch.onnx.export(Distilled(), (x,), "no_grad.onnx", dynamo=True, optimize=False, **options)
    torch.onnx.export(Twice(), (x.float(),), "legacy.onnx", dynamo=False, **options)
    got = (program := oc.compile("plain.onnx", of="loss"))(x=x.numpy())
    (loss := net(x)).backward()
    assert_close(got["loss"], loss.detach().numpy())
    for name, parameter in net.named_parameters():
        assert_close(got[f"grad.{name}"], parameter.grad.numpy(), 1e-4)
    assert_close(program.weights["norm.running_var"], net.norm.running_var.numpy())
    for name in ("optimized", "no_grad", "legacy"):
        assert np.isfinite(oc.compile(f"{name}.onnx", reference=True)(x=x.numpy())["loss"])
        with pytest.raises(oc.UnsupportedError, match="export"):
            oc.compile(f"{name}.onnx", optimizer="sgd", reference=True)
