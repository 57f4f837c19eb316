"""ATen's operators and their gradients, by both routes. Many share a graph, because tracing one takes a while."""

import math
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ocannlc as oc
from tests.support.pytorch import assert_same, compiled, weighted_total

IDS = torch.tensor([[2, 0, 3], [1, 1, 4]])


def pointwise(x, y):
    kinks = x.round()
    return [
        *(f(x) for f in (torch.tan, torch.sinh, torch.asinh, torch.atan, torch.expm1, torch.exp2, F.gelu, F.silu)),
        *(f(x, y) for f in (torch.atan2, torch.hypot, torch.copysign, torch.fmax, torch.remainder, torch.fmod)),
        *(f(x + (kinks - x).detach()) for f in (F.relu, F.relu6, F.hardtanh, torch.abs, lambda k: k.clamp(0, 1))),
        F.gelu(x, approximate="tanh"),
        torch.atan2(x + (kinks - x).detach(), y + (y.round() - y).detach()) + torch.sinc(x + (kinks - x).detach()),
        F.binary_cross_entropy(x.clamp(0, 1), y.detach().sigmoid()) + torch.addcmul(x, x, y, value=2),
        (x.detach() * 99).clamp(-128, 127).to(torch.int8) // 10,
        torch.add(x, y, alpha=3) + x.detach() // 0.3 + x.abs().rsqrt() ** y.trunc() + x.abs().log2(),
        (kinks.int() % -2 + (kinks.long() >> 1) + kinks.int() // 2) * (x >= y),
    ]


def reductions(x, y):
    tied = x + (x.round() - x).detach()
    return [
        *(tied.amax((1, 3)), tied.max(2), tied.min(), x.argmin(1), x.prod(1), y.std(2), x.logsumexp(0), (x > 2).any(1)),
        *(x.norm(p, 3) for p in (1, 2, 3, math.inf)),
        *(
            x.cumsum(2),
            x.topk(2, 2),
            x.sort(1),
            (x * 0).norm(),
            (x * 0).std(),
            torch.searchsorted(y[0, 0, 0].sort()[0], x),
        ),
    ]


def movement(x, y):
    changed = x.clone()
    changed[:, 1::2, -3:] = y[:, :2, :3]
    changed[1].diagonal(1, 1, 2).mul_(3)
    return [
        *(changed, x.flip(1, 3).roll(2, 2), x.repeat(1, 2, 1, 1), x.unfold(2, 3, 2), torch.cat([x, y], 2).split(4, 2)),
        *(F.pad(x, (2, -1, 1, 3), mode) for mode in ("constant", "reflect", "replicate")),
        (x * y).as_strided((3, 4), (7, 2), 5),
    ]


def lookups(x, y):
    rows, ids = x[0, :2], IDS[..., None].expand(2, 3, 6)
    return [
        *(x[:, :, IDS], x[IDS % 2, :, -IDS], rows.gather(1, ids), x.index_select(3, IDS[1])),
        rows.index_put((IDS % 2, IDS), y[0, :2, :3], accumulate=True),
        *(rows.scatter_reduce(1, ids, y[0, :2, :3], kind, include_self=False) for kind in ("amax", "mean")),
        x.masked_scatter(y > 0, y),
        x.detach().histc(7, -1, 2),
        F.embedding(IDS, x[0, 0], padding_idx=1),
        F.cross_entropy(
            x[0, :2].mT.mT[..., :3], IDS, y[0, 0, :, 0].detach().abs(), ignore_index=3, label_smoothing=0.2
        ),
    ]


def windows(x, y):
    return [
        F.conv2d(x, y[:, :2, :3, :2], y[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
        F.conv_transpose1d(x[:, :, 0], y[0, :, :3, :4], None, 3, 2, 1, groups=2),
        F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True),
        F.max_pool3d(x, 2, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.adaptive_max_pool2d(x.relu(), (2, 4), return_indices=True),
        *(F.interpolate(x, (7, 12), mode=mode) for mode in ("nearest", "bilinear")),
    ]


def layers(x, y):
    shown = y[:, :1, :, :5] > 0
    shown = shown & (torch.arange(5) != 2)[:, None]
    return [
        F.scaled_dot_product_attention(x, y[:, :2], x[:, 2:], shown, scale=0.3, enable_gqa=True),
        F.scaled_dot_product_attention(x[:, :, :3], y, y, is_causal=True),
        F.layer_norm(x, (5, 6), y[0, 0], y[0, 1]) + F.rms_norm(x, (6,), y[0, 0, 0]),
        F.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0]) + F.instance_norm(x),
        torch._weight_norm(x, y[:, :1, :1, :1], 0),
        torch.baddbmm(x[0, :, :, :5], x[1], y[0].mT, beta=2, alpha=-1),
    ]


FAMILIES = [pointwise, reductions, movement, lookups, windows, layers]


def operands():
    return [torch.randn(2, 4, 5, 6, requires_grad=True) for _ in range(2)]


@pytest.mark.parametrize("family", FAMILIES)
def test_under_torch_compile(family):
    given = operands()
    results = compiled(family)(*given), family(*given)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(weighted_total(result), given) for result in results), 1e-4)


class Family(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.family = family

    def forward(self, x, y):
        return {"loss": weighted_total(self.family(x, y))}


@pytest.mark.parametrize("family", FAMILIES)
def test_exported_and_differentiated_here(family):
    module, (x, y) = Family(family), operands()
    program = oc.compile(torch.export.export(module, (x, y)), wrt=["x", "y"], reference=True)
    got, loss = program(x=x.detach().numpy(), y=y.detach().numpy()), module(x, y)["loss"]
    found = [torch.tensor(got[name]).float() for name in ("loss", "grad.x", "grad.y")]
    assert_same(found, [loss.detach(), *torch.autograd.grad(loss, (x, y))], 1e-4)


@torch.no_grad()
def test_the_fused_layers_of_inference():
    x, padding = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[4], [2]])
    first, second = (nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu", 1e-5, True, n > 0).eval() for n in range(2))

    def run(x):
        attended = first.self_attn(x, x, x, attn_mask=torch.ones(5, 5, dtype=torch.bool).triu(1))
        return first(x, src_key_padding_mask=padding), second(x), attended

    assert_same(compiled(run)(x), run(x))


PASSING_SAMPLES = 457


@pytest.mark.slow
def test_pytorchs_own_samples():
    """Each is right or refused. Those whose results are random or undefined are left out."""
    from torch.testing._internal.common_methods_invocations import op_db

    undefined = "rand|empty|dropout|normal|uniform|bernoulli|multinomial|cauchy|exponential|geometric|rrelu|fractional"
    strictly = partial(torch.compile, backend="ocannlc", fullgraph=True, options={"strict": True})
    passed = 0
    for operator in op_db:
        if torch.float32 not in operator.supported_dtypes("cpu") or re.search(
            f"{undefined}|lowrank|attention|resize|unpool|as_strided|jiterator|sparse", operator.name
        ):
            continue
        samples = list(operator.sample_inputs("cpu", torch.float32))
        for sample in samples[:1] + samples[len(samples) // 2 :][:1] + samples[-1:]:
            call = partial(operator.op, sample.input, *sample.args, **sample.kwargs)
            torch._dynamo.reset()
            try:
                # Dynamo's errors quote this line, so it must not name the back end.
                got = strictly(lambda call=call: call())()
            except RuntimeError as error:
                # Dynamo itself cannot trace a few, and its bound on the size of a broadcast selection is too low.
                cause = getattr(error, "inner_exception", None)
                assert isinstance(cause, oc.UnsupportedError) or not (cause or "ocannlc" in str(error)), operator.name
                break
            torch.testing.assert_close(got, call(), rtol=1e-3, atol=1e-4, equal_nan=True, msg=operator.name)
        else:
            passed += 1
    assert passed >= PASSING_SAMPLES
