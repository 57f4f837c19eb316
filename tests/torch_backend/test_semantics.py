"""`torch.compile(backend="ocannlc")` behaves as eager PyTorch does."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ocannlc as oc
from ocannlc.passes.frontend.torch.decompositions import decompositions
from tests.support import shell
from tests.support.pytorch import assert_same, assert_same_step, compiled, twins, weighted_total


def test_importing_ocannlc_imports_no_torch():
    shell(
        """python -c "import sys, ocannlc; ocannlc.compile, ocannlc.from_torch; assert 'torch' not in sys.modules" """
    )


def test_a_convolutional_network_trains_with_frozen_layers_and_channels_last():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 6, 3, groups=2), nn.BatchNorm2d(6, momentum=0.3).eval(), nn.AdaptiveAvgPool2d(2)),
    ).to(memory_format=torch.channels_last)
    model[0].requires_grad_(False)
    pair = twins(model)
    optimizers = [torch.optim.SGD(module.parameters(), 0.1, momentum=0.9) for module in pair]
    for _ in range(3):
        x = torch.randn(4, 3, 10, 10).contiguous(memory_format=torch.channels_last)
        assert_same_step(pair, x, tolerance=1e-4)
        for optimizer in optimizers:
            optimizer.step()
    assert pair[1](x).stride() == model(x).stride()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8, padding_idx=2), nn.Linear(8, 11)
        self.head.weight = self.table.weight

    def forward(self, ids):
        h = self.table(ids).unflatten(2, (2, 4)).transpose(1, 2)
        h = F.scaled_dot_product_attention(h, h, h, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(h).flatten(0, 1), ids.flatten(), ignore_index=3, label_smoothing=0.1)


def test_new_sizes_compile_nothing(objects):
    model = Tied()
    pair = model, compiled(copy.deepcopy(model), dynamic=True)
    for shape in ((3, 5), (2, 17), (7, 2)):
        assert_same_step(pair, torch.randint(11, shape))
        assert len(objects) == 2


def test_attention_keeps_nothing_that_is_quadratic_in_its_length(objects):
    q, k, v = (torch.randn(1, 2, 3000, 16, requires_grad=True) for _ in range(3))
    result = compiled(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True))()
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_same(*(torch.autograd.grad(weighted_total(y), (q, k, v)) for y in (result, expected)), 1e-4)
    assert [unit.program.plans[0].arena_bytes < 3000**2 for unit in objects] == [True, True]


def test_numbers_that_change_compile_nothing(objects):
    def shifted(x, start, scale):
        return x[start:] * scale + start

    function = compiled(shifted, dynamic=True)
    for start, scale in ((2, 0.5), (5, 1.25), (3, -7.0)):
        x = torch.randn(start + 4, 3)
        assert_same(function(x, start, scale), shifted(x, start, scale))
    assert len(objects) == 1
    assert_same(function(x, -2, 3.0), shifted(x, -2, 3.0))


def test_numbers_that_are_huge_or_come_from_data():
    def function(x, n, at):
        return x + n if n > 0 else x, x[: at.item()] * 2, x[at.item()] + (x.sum() > 0).item()

    fast, x = (
        torch.compile(function, backend="ocannlc", fullgraph=True, dynamic=True, options={"strict": True}),
        torch.rand(5, 3).double(),
    )
    for n, at in ((3, 2), (2**40, -1)):
        assert_same(fast(x, n, torch.tensor(at)), function(x, n, torch.tensor(at)))
    with pytest.raises((oc.InputError, IndexError), match="out of range"):
        fast(x, 3, torch.tensor(9))


@pytest.mark.filterwarnings("ignore:ocannlc leaves")
def test_a_checkpointed_dropout_draws_its_mask_again():
    x = torch.ones(500, requires_grad=True)
    result = compiled(lambda: checkpoint(lambda h: F.dropout(h * h), x, use_reentrant=False), strict=False)()
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], 2 * result)


def test_a_result_keeps_the_gaps_that_pytorch_gives_it():
    def with_gaps(x):
        y = torch.empty_strided((4, 6), (12, 2)).copy_(x)
        y[1] = 0
        return y, y.as_strided((2,), (2,), 24) + 1

    results, expected = compiled(with_gaps)(x := torch.randn(4, 6)), with_gaps(x)
    assert_same([results, results[0].stride()], [expected, (12, 2)])


def test_mutation_views_and_aliases():
    def changing(x, y):
        x[1:, ::2].mul_(y[1:, ::2])
        y.t().add_(1)
        doubled = x * 2
        return x[0], doubled, doubled.t()[1:], y.expand(2, 3, 4), doubled.clone()

    given = [torch.randn(3, 4) for _ in range(2)]
    copies = copy.deepcopy(given)
    results, expected = compiled(changing)(*given), changing(*copies)
    assert [x.stride() for x in results] == [x.stride() for x in expected]
    for each in (results, expected):
        each[0].zero_()
        each[2].add_(1)
    assert_same([results, given], [expected, copies])


def test_tensors_pass_by_address_unless_they_have_gaps():
    function, whole = compiled(lambda *tensors: sum(x * 2 for x in tensors)), torch.randn(9, 6)
    given = whole[3:], whole[:6].t(), whole[0].expand(6, 6)
    assert_same(function(*given), sum(x * 2 for x in given))
    with torch.profiler.profile() as profile:
        function(*given)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    assert_same(function(whole[::2, 1:4]), whole[::2, 1:4] * 2)


def test_graph_breaks_hooks_and_gradients_that_the_model_defines():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return -3 * gradient

    class Model(nn.Linear):
        def forward(self, x):
            h = Reversed.apply(super().forward(x))
            with torch.no_grad():
                scale = h.abs().mean()
            h = h.tanh() if scale > 0.1 else h
            h.register_hook(lambda gradient: gradient * 2)
            return checkpoint(torch.sin, h * scale + h.detach(), use_reentrant=False)

    assert_same_step(twins(Model(5, 4)), torch.randn(3, 5))


def test_autocast():
    pair = twins(nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 5)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(pair, x := torch.randn(7, 24), tolerance=0.02)
        assert pair[1](x).dtype == torch.bfloat16


def test_dropout_follows_the_seed_and_its_gradient_has_its_mask():
    function, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(99, 101, requires_grad=True)
    torch.manual_seed(7)
    (first, beside), (second, _) = function(x), function(x)
    torch.manual_seed(7)
    assert torch.equal(function(x)[0], first)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    for other in (beside, second):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(1 / 16, abs=0.01)


def test_sizes_that_data_decides():
    def selected(x):
        return x[x > 0] * 2, (x > 1).nonzero()

    function = torch.compile(selected, backend="ocannlc", fullgraph=True, options={"strict": True})
    for x in (torch.randn(5, 4), -torch.ones(5, 4)):
        assert_same(function(x), selected(x))


def lacking(x):
    return torch.fft.rfft(x.lgamma() * 2).abs().sin() + torch.linalg.inv(x).sum()


def test_what_is_lacking_runs_in_pytorch_with_one_warning(objects):
    x = (torch.rand(4, 4) + torch.eye(4)).requires_grad_()
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = compiled(lacking, strict=False)(x)
        assert_same(*(torch.autograd.grad(y.sum(), x) for y in (result, lacking(x))), 1e-4)
    (message,) = (str(warning.message) for warning in caught if "ocannlc" in str(warning.message))
    assert all(name in message for name in ("aten.lgamma", "aten.digamma", "aten._fft_r2c", "aten.linalg_inv_ex"))
    assert len(objects) > 1
    with pytest.raises(RuntimeError, match=r"ocannlc lacks these operators: .*aten\.lgamma"):
        compiled(lacking)(x)


def test_options_are_settings(objects):
    compiled(lambda x: x + 1, **{"cpu.target": "host", "schedule.search": "none"})(torch.ones(2))
    assert {setting.key: setting.value for setting in objects[0].settings}["schedule.search"] == "none"
    with pytest.raises(RuntimeError, match="unknown setting 'thread'; did you mean 'threads'"):
        compiled(lambda x: x + 2, thread=1)(torch.ones(2))


def test_an_index_out_of_range_fails_the_call():
    function = compiled(F.embedding)
    for index in (5, -1):
        with pytest.raises(oc.InputError, match=f"the index {index} is out of range"):
            function(torch.tensor([index]), torch.ones(5, 2))


def test_it_runs_on_pytorchs_own_threads(objects):
    function, x, before = compiled(lambda x: (x @ x).relu()), torch.randn(200, 200), torch.get_num_threads()
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            running = threading.enumerate()
            assert_same(function(x), (x @ x).relu())
            assert "ocannlc" not in {thread.name for thread in threading.enumerate() if thread not in running}
            assert (max(kernel.tasks for kernel in objects[-1].program.plans[0].kernels) > 1) == (threads > 1)
    finally:
        torch.set_num_threads(before)


def test_operators_on_a_gpus_tensors_are_decomposed_as_on_the_cpus():
    with FakeTensorMode():
        on_a_gpu, elsewhere = (torch.empty(3, device=device) for device in ("cuda", "meta"))
        silu = decompositions()[torch.ops.aten.silu.default]
        assert silu(on_a_gpu).is_cuda and silu(elsewhere) is NotImplemented
