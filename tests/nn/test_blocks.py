"""Each block against PyTorch, on the same random weights."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ocannlc as oc
from ocannlc import nn
from tests.support import FIXTURES, TARGETS, assert_close, inputs_for, rows_of

torch.set_num_threads(1)


class Twin:
    """The blocks in PyTorch's own functions, in float64. Images are channels-last, as ours are."""

    def __init__(self, weights):
        self.w = {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}

    def linear(self, x, name):
        weight, bias = self.w[f"{name}.weight"], self.w.get(f"{name}.bias")
        return F.linear(x, weight.reshape(-1, x.shape[-1]), None if bias is None else bias.ravel())

    def mlp(self, x, name, layers):
        for layer in range(layers - 1):
            x = F.relu(self.linear(x, f"{name}.{layer}"))
        return self.linear(x, f"{name}.{layers - 1}")

    def layer_norm(self, x, name):
        return F.layer_norm(x, self.w[f"{name}.weight"].shape, self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def batch_norm(self, x, name, training=False):
        state = (self.w[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(x.movedim(-1, 1), *state, training).movedim(1, -1)

    def conv(self, x, name, stride=1, padded=True, groups=1):
        weight = self.w[f"{name}.weight"]
        weight = weight.permute(0, 3, 1, 2) if groups == 1 else weight[:, None]
        y = F.conv2d(
            x.movedim(-1, 1), weight, self.w.get(f"{name}.bias"), stride, weight.shape[-1] // 2 * padded, 1, groups
        )
        return y.movedim(1, -1)

    def separable(self, x, name, stride=1):
        return self.conv(self.conv(x, f"{name}.depthwise", stride, groups=x.shape[-1]), f"{name}.pointwise")

    def conv_bn_relu(self, x, name, stride=1):
        return F.relu(self.batch_norm(self.conv(x, f"{name}.conv", stride), f"{name}.norm"))

    def resnet(self, x, name, stride):
        y = self.conv(self.conv_bn_relu(x, f"{name}.first", stride), f"{name}.second.conv")
        if stride > 1:
            x = self.batch_norm(self.conv(x, f"{name}.shortcut.conv", stride), f"{name}.shortcut.norm")
        return F.relu(x + self.batch_norm(y, f"{name}.second.norm"))

    def lenet(self, x, name):
        for layer in range(2):
            x = pooled(F.max_pool2d, F.relu(self.conv(x, f"{name}.conv{layer}", padded=False)), 2)
        return self.mlp(x.flatten(1), f"{name}.dense", 3)

    def mobile(self, x, name):
        x = self.conv_bn_relu(x, f"{name}.stem", 2)
        for stage, stride in enumerate((1, 2)):
            x = F.relu(self.batch_norm(self.separable(x, f"{name}.{stage}", stride), f"{name}.{stage}.norm"))
        return self.linear(x.mean((1, 2)), f"{name}.classifier")

    def attention(self, x, memory, name, causal=False, mask=None, rotary=False):
        heads = self.w[f"{name}.q.weight"].shape[0]
        q, k, v = (
            self.linear(s, f"{name}.{p}").unflatten(-1, (heads, -1))
            for s, p in ((x, "q"), (memory, "k"), (memory, "v"))
        )
        q, k = (rotated(q), rotated(k)) if rotary else (q, k)
        mixed = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), mask, is_causal=causal)
        return self.linear(mixed.transpose(1, 2).flatten(2), f"{name}.o")

    def feed_forward(self, x, name, activation=F.relu):
        return self.linear(activation(self.linear(x, f"{name}.up")), f"{name}.down")

    def post_norm(self, x, name, causal, memory=None):
        x = self.layer_norm(x + self.attention(x, x, f"{name}.attention", causal), f"{name}.norm1")
        if memory is not None:
            x = self.layer_norm(x + self.attention(x, memory, f"{name}.cross"), f"{name}.norm2")
        return self.layer_norm(x + self.feed_forward(x, name), f"{name}.norm{2 if memory is None else 3}")

    def pre_norm(self, x, name, activation=F.gelu):
        normed = self.layer_norm(x, f"{name}.norm1")
        x = x + self.attention(normed, normed, f"{name}.attention", causal=True)
        return x + self.feed_forward(self.layer_norm(x, f"{name}.norm2"), name, activation)


def pooled(pool, x, *arguments):
    return pool(x.movedim(-1, 1), *arguments).movedim(1, -1)


def turns(length, size):
    angles = torch.outer(torch.arange(length).double(), 10000.0 ** (-torch.arange(0, size, 2).double() / size))
    return torch.polar(torch.ones_like(angles), angles)


def rotated(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns(x.shape[1], x.shape[-1])[:, None]).flatten(-2)


def randomised(program):
    """Zero biases and unit scales would hide a mistake."""
    draw = np.random.default_rng(0)
    for name, values in program.weights.items():
        if values.dtype.kind == "f" and values.std() == 0:
            program.weights[name] = values + draw.uniform(-0.5, 0.5, values.shape)
    return Twin(program.weights)


ROWS, IMAGE, SEQUENCE = {"x": "5|19"}, {"x": "3|8,12,5"}, {"x": "2,9|20"}
WITH_MEMORY = SEQUENCE | {"m": "2,13|12"}

BLOCKS = {
    "mlp": (ROWS, lambda x: nn.mlp(x, "b", [33, 7, 4]), lambda t, x: t.mlp(x, "b", 3)),
    "mlp_layer": (ROWS, lambda x: nn.mlp_layer(x, "b", 6), lambda t, x: F.relu(t.linear(x, "b"))),
    "gelu": (ROWS, nn.gelu, lambda t, x: F.gelu(x)),
    "gelu_tanh": (ROWS, lambda x: nn.gelu(x, approximate=True), lambda t, x: F.gelu(x, approximate="tanh")),
    "silu": (ROWS, nn.silu, lambda t, x: F.silu(x)),
    "softmax": (ROWS, lambda x: nn.softmax(x, temperature=0.3), lambda t, x: F.softmax(x / 0.3, -1)),
    "softmax_axes": (IMAGE, lambda x: nn.softmax(x, "h..."), lambda t, x: F.softmax(x, 1)),
    "log_softmax": (ROWS, lambda x: nn.log_softmax(100 * x), lambda t, x: F.log_softmax(100 * x, -1)),
    "layer_norm": (IMAGE, lambda x: nn.layer_norm(x, "b"), lambda t, x: t.layer_norm(x, "b")),
    "rms_norm": (ROWS, lambda x: nn.rms_norm(x, "b"), lambda t, x: F.rms_norm(x, [19], t.w["b.weight"], 1e-5)),
    "batch_norm1d": (ROWS, lambda x: nn.batch_norm1d(x, "b"), lambda t, x: t.batch_norm(x, "b")),
    "batch_norm2d": (IMAGE, lambda x: nn.batch_norm2d(x, "b"), lambda t, x: t.batch_norm(x, "b")),
    "conv2d": (IMAGE, lambda x: nn.conv2d(x, "b", 18, stride=2), lambda t, x: t.conv(x, "b", 2)),
    "conv2d_valid": (IMAGE, lambda x: nn.conv2d(x, "b", 3, 5, padded=False), lambda t, x: t.conv(x, "b", 1, False)),
    "separable": (IMAGE, lambda x: nn.depthwise_separable_conv2d(x, "b", 7), lambda t, x: t.separable(x, "b")),
    "max_pool": (
        IMAGE,
        lambda x: nn.max_pool2d(x, 3, stride=2, padded=True),
        lambda t, x: pooled(F.max_pool2d, x, 3, 2, 1),
    ),
    "avg_pool": (IMAGE, lambda x: nn.avg_pool2d(x, 4), lambda t, x: pooled(F.avg_pool2d, x, 4)),
    "global_avg_pool": (IMAGE, nn.global_avg_pool2d, lambda t, x: x.mean((1, 2), keepdim=True)),
    "conv_bn_relu": (IMAGE, lambda x: nn.conv_bn_relu(x, "b", 6), lambda t, x: t.conv_bn_relu(x, "b")),
    "resnet": (IMAGE, lambda x: nn.resnet_block(x, "b", 5), lambda t, x: t.resnet(x, "b", 1)),
    "resnet_stride": (IMAGE, lambda x: nn.resnet_block(x, "b", 9, stride=2), lambda t, x: t.resnet(x, "b", 2)),
    "vgg": (
        IMAGE,
        lambda x: nn.vgg_block(x, "b", 6),
        lambda t, x: pooled(F.max_pool2d, t.conv_bn_relu(t.conv_bn_relu(x, "b.0"), "b.1"), 2),
    ),
    "lenet": ({"x": "2|32,32,1"}, lambda x: nn.lenet(x, "b"), lambda t, x: t.lenet(x, "b")),
    "mobile": (IMAGE, lambda x: nn.mobile_cnn(x, "b", 4, [(8, 1), (12, 2)], stem=6), lambda t, x: t.mobile(x, "b")),
    "rope": ({"x": "2,300|3,8"}, nn.rope, lambda t, x: rotated(x)),
    "sinusoidal": (
        SEQUENCE,
        nn.sinusoidal_positions,
        lambda t, x: x + torch.view_as_real(turns(9, 20)).flip(-1).flatten(1),
    ),
    "learned_positions": (SEQUENCE, lambda x: nn.learned_positions(x, "b"), lambda t, x: x + t.w["b"]),
    "attention": (
        SEQUENCE,
        lambda x: nn.multi_head_attention(x, "b", 3, 6, causal=True, rotary=True),
        lambda t, x: t.attention(x, x, "b", causal=True, rotary=True),
    ),
    "cross_attention": (
        WITH_MEMORY | {"keep": "9|13->"},
        lambda x, m, keep: nn.cross_attention(x, m, "b", 2, 5, mask=keep > -0.5),
        lambda t, x, m, keep: t.attention(x, m, "b", mask=keep > -0.5),
    ),
    "encoder": (
        SEQUENCE,
        lambda x: nn.transformer_encoder_block(x, "b", 2, 7, 31),
        lambda t, x: t.post_norm(x, "b", False),
    ),
    "decoder_only": (
        SEQUENCE,
        lambda x: nn.decoder_only_block(x, "b", 2, 7, 31),
        lambda t, x: t.post_norm(x, "b", True),
    ),
    "decoder": (
        WITH_MEMORY,
        lambda x, m: nn.transformer_decoder_block(x, m, "b", 2, 7, 31),
        lambda t, x, m: t.post_norm(x, "b", True, m),
    ),
    "pre_norm": (SEQUENCE, lambda x: nn.pre_norm_block(x, "b", 4, 5, 31), lambda t, x: t.pre_norm(x, "b")),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block_matches_pytorch(name):
    shapes, ours, theirs = BLOCKS[name]
    program = oc.compile(ours(*(oc.input(*item) for item in shapes.items())))
    twin, inputs = randomised(program), inputs_for(program)
    assert_close(
        program(**inputs)["out"], theirs(twin, *(torch.tensor(inputs[key]).double() for key in shapes)).numpy()
    )


def test_gpt2_mini_matches_pytorch():
    sizes = {"batch": 2, "sequence": 21, "layers": 2, "heads": 3, "head_size": 8, "hidden": 50, "vocabulary": 77}
    program = oc.compile(FIXTURES / "gpt2_mini/model.py", define=sizes | {"logits": True})
    twin, inputs = randomised(program), inputs_for(program)
    x = F.embedding(torch.tensor(inputs["x"]), twin.w["wte"]) + twin.w["wpe"]
    for layer in range(2):
        x = twin.pre_norm(x, f"h{layer}", lambda h: F.gelu(h, approximate="tanh"))
    logits, got = twin.layer_norm(x, "norm") @ twin.w["wte"].T, program(**inputs)
    assert_close(got["logits"], logits.numpy())
    assert_close(got["loss"], F.cross_entropy(logits.flatten(0, 1), torch.tensor(inputs["y"]).ravel()).numpy())


@pytest.mark.parametrize(("block", "shape"), [(nn.batch_norm1d, "6|19"), (nn.batch_norm2d, "3|4,5,7")])
def test_batch_norm_in_training_updates_its_statistics(block, shape):
    program = oc.compile(block(oc.input("x", shape), "b", training=True))
    twin = randomised(program)
    for seed in range(3):
        x = inputs_for(program, seed)["x"] * 2 + 1
        assert_close(program(x=x)["out"], twin.batch_norm(torch.tensor(x).double(), "b", training=True).numpy())
    for name, values in program.weights.items():
        assert_close(values, twin.w[name].numpy())


def test_cross_entropy_leaves_out_ignored_labels_even_across_micro_batches():
    x, y = np.random.default_rng(0).standard_normal((6, 4)), np.array([-100, -100, 2, 0, -100, 4])
    loss = nn.cross_entropy(nn.linear(oc.input("x", "2|4"), "head", 5), oc.input("y", "2|", "i64"), ignore_index=-100)
    step = oc.compile(loss, optimizer="sgd", set={"train.lr": 1, "train.accumulate": 3})
    twin = Twin({name: step.weights[name] for name in step.trainable_params})
    weight = twin.w["head.weight"].requires_grad_()
    logits = twin.linear(torch.tensor(x), "head")
    F.cross_entropy(logits, torch.tensor(y)).backward()
    losses = [step(x=x[n : n + 2], y=y[n : n + 2])["out"] for n in (0, 2, 4)]
    assert_close(losses[2], F.cross_entropy(logits[4:], torch.tensor(y[4:])).item())
    assert_close(step.weights["head.weight"], (weight - weight.grad).detach().numpy())
    with pytest.raises(oc.InputError, match="-1"):
        step(x=x[:2], y=[-1, 0])


def test_accuracy_counts_a_tie_or_a_nan_as_wrong():
    program = oc.compile(nn.accuracy(oc.input("x", "5|3"), oc.input("y", "5|", "i64")))
    logits = [[1, 2, 0], [3, 1, 2], [0, 1, 2], [2, 2, 0], [math.nan, 5, 0]]
    assert_close(program(x=logits, y=[1, 0, 1, 0, 1])["out"], 0.4)


ROW_BLOCKS = {
    "softmax": nn.softmax,
    "log_softmax": lambda h: nn.log_softmax(h, "c"),
    "layer_norm": lambda h: nn.layer_norm(h, "b"),
    "rms_norm": lambda h: nn.rms_norm(h, "b"),
    "batch_norm": lambda h: nn.batch_norm1d(h, "b", training=True),
    "rope": nn.rope,
    "sinusoidal": nn.sinusoidal_positions,
    "learned_positions": lambda h: nn.learned_positions(h, "b"),
    "attention": lambda h: nn.multi_head_attention(h, "b", 2, 4, causal=True, rotary=True),
    "encoder": lambda h: nn.transformer_encoder_block(h, "b", 2, 4, 16),
    "pre_norm": lambda h: nn.pre_norm_block(h, "b", 2, 4, 16),
}


@pytest.mark.parametrize("name", ROW_BLOCKS)
def test_a_block_neither_sizes_an_open_width_nor_hides_its_offer(name):
    h = oc.param("w") @ oc.input("x", "2,7|5")
    y = ROW_BLOCKS[name](h)
    with pytest.raises(oc.ShapeError, match=r"output row of parameter 'w'.*output="):
        rows_of(oc.param("top", output=10) @ y)
    rows = rows_of({"y": y, "z": h + oc.input("target", "8")})
    assert (rows["w"], rows["y"]) == ("|5->8", "2,7|->8")


@pytest.mark.parametrize("name", ROW_BLOCKS)
def test_a_block_keeps_bases_and_no_later_use_widens_its_parameters(name):
    y = ROW_BLOCKS[name](oc.input("x", "2,t=7|d=6"))
    alone = rows_of(y)
    assert alone["out"] == "2,t=7|->d=6"
    assert rows_of(y + oc.input("wider", "3,d=6")) == alone | {"out": "2,t=7|->3,d=6"}


def test_a_model_row_of_several_axes_acts_as_their_product():
    flat, split = (oc.compile(ROW_BLOCKS["encoder"](oc.input("x", f"2,7|{row}"))) for row in ("6", "2,3"))
    randomised(flat)
    for name, values in flat.weights.items():
        split.weights[name] = values.reshape(split.weights[name].shape)
    x = inputs_for(flat)["x"]
    assert_close(split(x=x.reshape(2, 7, 2, 3))["out"], flat(x=x)["out"].reshape(2, 7, 2, 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: nn.softmax(x, -1), "a slot, such as"),
        (lambda x: nn.softmax(x, temperature=0), "above 0"),
        (lambda x: nn.mlp(x, "m", []), "a width for each layer"),
        (lambda x: nn.max_pool2d(x, stride=0), "a stride is one whole number"),
        (lambda x: nn.conv2d(x, "c", 2, stride=(1, 2)), "a stride is one whole number"),
        (lambda x: nn.batch_norm1d(x, "b", training=True), "values_per_channel_less_one.*comes to 0"),
        (lambda x: nn.cross_entropy(oc.param("w") @ x, oc.input("y", "1|", "i64")), "parameter 'w'.*output="),
    ],
)
def test_a_misused_block_names_the_cause(build, message):
    with pytest.raises(oc.Error, match=message):
        rows_of(build(oc.input("x", "1|5")))


def test_mismatched_labels_get_no_hint_about_the_spec_inside_the_loss():
    with pytest.raises(oc.ShapeError, match="sizes 3 and 4 conflict") as caught:
        rows_of(nn.cross_entropy(oc.input("x", "4|5"), oc.input("y", "3|", "i64")))
    assert "hint" not in str(caught.value)


def test_one_hot_keeps_the_basis_of_its_classes():
    scores = oc.input("scores", "4|class=5")
    classes = oc.dim(oc.einsum("c =>", scores), "c")
    assert rows_of(nn.one_hot(oc.input("ids", "4|", "i64"), classes) * scores)["out"] == "4|->class=5"


def test_one_hot():
    got = oc.compile(nn.one_hot(oc.input("ids", "2|3", "i64"), 5))(ids=(ids := [[0, 4, 2], [1, 1, 3]]))
    assert_close(got["out"], F.one_hot(torch.tensor(ids), 5).numpy())


def test_dropout_draws_the_same_masks_everywhere_and_a_new_one_each_call():
    x, ones = oc.input("x", "200|301"), np.ones((200, 301), np.float32)
    assert nn.dropout(x, "off", 0.3, training=False) is x
    model = {name: nn.dropout(x, name, 0.3, training=True) for name in ("a", "b")}
    programs = [oc.compile(model, set={"cpu.target": target, "threads": n}) for n, target in enumerate(TARGETS, 1)]
    first, *others = ([program(x=ones) for _ in range(2)] for program in [*programs, oc.compile(model, reference=True)])
    np.testing.assert_equal(others, [first] * len(others))
    masks = np.array([call[name].ravel() for call in first for name in model])
    assert_close(np.unique(masks), [0, 1 / 0.7])
    assert np.abs(masks.mean(1) - 1).max() < 0.01
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 4 / math.sqrt(ones.size)
