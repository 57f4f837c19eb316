"""`torch.export` programs as a source."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F

import ocannlc as oc
from tests.support import assert_close, ocannlc, write


class Tagger(nn.Module):
    """It has tied, frozen and unused weights, buffers of each kind, and a block with no gradient."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(9, 6, padding_idx=0), nn.BatchNorm1d(6), nn.Linear(6, 9)
        self.frozen, self.unused = nn.Linear(6, 6).requires_grad_(False), nn.Linear(2, 2)
        self.head.weight = self.table.weight
        self.register_buffer("offsets", torch.randn(6), persistent=False)

    def forward(self, ids, labels):
        h = self.norm(self.frozen(self.table(ids)) + self.offsets)
        with torch.no_grad():
            scale = h.square().mean()
        logits = self.head(h * scale + h.detach())
        return {"loss": F.cross_entropy(logits, labels, label_smoothing=0.1), "logits": logits}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    module, batch, path = Tagger(), {0: Dim("batch", max=50)}, tmp_path_factory.mktemp("exported") / "tagger.pt2"
    example = torch.arange(4), torch.arange(4)
    torch.export.save(export(copy.deepcopy(module), example, dynamic_shapes=[batch, batch]), path)
    return module, path


def test_a_saved_program_trains_as_in_pytorch_and_its_checkpoint_loads_back(tagger):
    (module, path), ids, labels = copy.deepcopy(tagger), np.array([0, 3, 3, 8, 1, 5]), np.array([2, 0, 1, 1, 7, 4])
    np.savez("data.npz", ids=ids, labels=labels)
    ocannlc(f"compile {path} --dim ids.0=6 --optimizer sgd --set train.lr=0.1 -o step.ocir")
    ocannlc("train step.ocir --data data.npz --steps 4 --checkpoint tuned.safetensors")
    assert sorted(oc.load("step.ocir").trainable_params) == ["head.bias", "norm.bias", "norm.weight", "table.weight"]
    loaded, optimizer = Tagger(), torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        module(torch.tensor(ids), torch.tensor(labels))["loss"].backward()
        optimizer.step()
    oc.load_into(loaded, "tuned.safetensors")
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    held_out = oc.load("step.ocir")
    held_out.weights.assign(oc.open_checkpoint("tuned.safetensors"))
    expected = module.eval()(torch.tensor(ids), torch.tensor(labels))["logits"]
    assert_close(held_out.evaluate(ids=ids, labels=labels)["logits"], expected.detach().numpy())


def test_a_dynamic_size_is_free_within_its_range(tagger):
    module, program = copy.deepcopy(tagger[0]), oc.compile(tagger[1], outputs="logits")
    assert program.outputs["logits"].shape == ("ids.0", 9)
    for count in (2, 50):
        ids = torch.arange(count) % 9
        assert_close(program(ids=ids.numpy())["logits"], module(ids, ids)["logits"].detach().numpy(), 1e-4)
    with pytest.raises(oc.InputError, match=r"ids\.0 was exported as at most 50"):
        program(ids=np.zeros(51, int))


def test_a_branch_on_a_size_holds_only_where_it_was_traced():
    class Branching(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] * x.shape[1] > 10 and x.shape[1] % 2 else -x

    traced = export(Branching(), (torch.ones(4, 3),), dynamic_shapes=[[Dim.AUTO] * 2])
    torch.export.save(traced, "branching.pt2")
    for source in (traced, "branching.pt2"):
        program = oc.compile(source, reference=True)
        assert (program(x=np.ones((3, 5)))["out"] == 2).all()
        for shape in ((3, 3), (4, 4)):
            with pytest.raises(oc.InputError, match="exported"):
                program(x=np.ones(shape))


def test_a_checkpoint_that_does_not_fit_loads_nothing(tagger):
    module, before = Tagger(), {name: x.numpy() for name, x in tagger[0].state_dict().items()}
    state = copy.deepcopy(module.state_dict())
    changes = {"extra": np.ones(1), "norm.bias": np.ones(7), "head.weight": np.ones((9, 6), "f4")}
    with pytest.raises(oc.InputError) as raised:
        oc.load_into(module, {name: x for name, x in before.items() if name != "frozen.bias"} | changes)
    assert str(raised.value).split(": ")[1].split("; ") == [
        "it lacks frozen.bias",
        "the module has no extra",
        "the shapes differ for norm.bias",
        "it has different values for the tied weights table.weight and head.weight",
    ]
    torch.testing.assert_close(module.state_dict(), state)


def test_a_model_is_built_on_it_and_dropout_keeps_its_mode():
    module = nn.Sequential(nn.Linear(4, 300), nn.Dropout(0.5)).bfloat16()
    traced = export(module, (torch.ones(2, 4).bfloat16(),), dynamic_shapes=[{0: Dim("batch")}])
    features = oc.cast(oc.from_torch(traced, input=oc.input("x", "3|4"))["out"], "f32")
    step = oc.compile({"loss": oc.nn.mean(features**2), "features": features}, optimizer="sgd")
    expected = module.eval()(torch.ones(3, 4).bfloat16()).detach().float().numpy()
    assert_close(step.evaluate(x=np.ones((3, 4)))["features"], expected, 0.01)
    assert 0.4 < (step(x=np.ones((3, 4)))["features"] == 0).mean() < 0.6
    oc.load_into(module, step.weights)
    assert torch.equal(module[0].bias, torch.tensor(step.weights["0.bias"]).bfloat16())


def test_no_kind_of_dropout_acts_in_a_held_out_evaluation():
    class Model(nn.Linear):
        def forward(self, x):
            h = F.alpha_dropout(F.dropout2d(F.dropout(super().forward(x), inplace=True)), training=True)
            return {"loss": h.square().mean()}

    module, x = Model(3, 4), torch.randn(2, 5, 2, 3)
    step, plain = oc.compile(export(module, (x,)), optimizer="sgd", reference=True), F.linear(x, *module.parameters())
    assert_close(step.evaluate(x=x.numpy())["loss"], plain.square().mean().item())
    assert step(x=x.numpy())["loss"] != pytest.approx(plain.square().mean().item(), 0.01)


@pytest.mark.parametrize("changed", ["parameter weight", "an activation in place"])
def test_grad_refuses_what_no_grad_changes_in_place(changed):
    class Clamping(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            with torch.no_grad():
                (self.weight if "weight" in changed else h).clamp_(-0.1, 0.1)
            return (h + super().forward(x)).sum()

    module, x = Clamping(3, 4), torch.randn(2, 3)
    traced = export(copy.deepcopy(module), (x,))
    assert_close(oc.compile(traced, reference=True)(x=x.numpy())["out"], module(x).item())
    with pytest.raises(oc.UnsupportedError, match=changed):
        oc.compile(traced, optimizer="sgd", reference=True)


def test_a_size_may_come_from_data():
    class Counting(nn.Module):
        def forward(self, x, count):
            return torch.arange(count.item()) * x[x > 0].sum() + x.max().item()

    program = oc.compile(export(Counting(), (torch.ones(4), torch.tensor(3))))
    assert program(x=[1, -2, 0.5, 0], count=2)["out"].tolist() == [1, 2.5]


def test_a_derived_size_and_a_row_must_be_there():
    class Second(nn.Module):
        def forward(self, x, y):
            return x[1] + y.sum()

    traced = export(Second(), (torch.ones(3), torch.ones(4)), dynamic_shapes=[[Dim.AUTO], [2 * Dim("half")]])
    program = oc.compile(traced, reference=True)
    assert program(x=[1, 2], y=np.ones(6))["out"] == 8
    for x, y, problem in ((1, 6, "out of range"), (2, 5, "was exported as 2")):
        with pytest.raises(oc.InputError, match=problem):
            program(x=np.ones(x), y=np.ones(y))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_loops(kind):
    module, x = kind(3, 4, 2, batch_first=True, bidirectional=kind is not nn.GRU), torch.randn(2, 7, 3)
    with warnings.catch_warnings(action="ignore"):
        program = oc.compile(export(module, (x,)), reference=True)
    assert program.entries[0].has_control
    expected = torch.utils._pytree.tree_leaves(module(x))
    for got, theirs in zip(program(input=x.numpy()).values(), expected, strict=True):
        assert_close(got, theirs.detach().numpy())


def test_what_cannot_be_read_is_named():
    class Lacking(nn.Module):
        def forward(self, x):
            return x.lgamma().sin().digamma()

    with pytest.raises(oc.UnsupportedError, match=r"not supported: aten\.digamma\.default, aten\.lgamma\.default$"):
        oc.compile(export(Lacking(), (torch.ones(2),)))
    with pytest.raises(oc.InputError, match="must be exported first"):
        oc.compile(Lacking())
    torch.save(nn.Linear(1, 1).state_dict(), "weights.pt2")
    for path in ("weights.pt2", write("text.pt2", "not a model")):
        with pytest.raises(oc.FormatError, match=path):
            oc.compile(path)
