"""Runs a function in eager PyTorch and through ocannlc, and compares them."""

import copy

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, *, dynamic=None, **options):
    return torch.compile(function, backend="ocannlc", dynamic=dynamic, options={"strict": True} | options)


def assert_same(got, expected, tolerance=1e-5):
    for own, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        bounds = {}
        if torch.is_tensor(theirs) and theirs.is_floating_point() and theirs.numel():
            scale = theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
            bounds = {"rtol": 10 * tolerance, "atol": tolerance * max(scale, 1e-2)}
        torch.testing.assert_close(own, theirs, equal_nan=True, **bounds)


def weighted_total(results):
    """A loss in which no two cells have the same gradient."""
    floats = [x for x in tree_leaves(results) if x.is_floating_point()]
    return sum((x * torch.linspace(-1, 2, x.numel()).sin().view(x.shape)).sum() for x in floats)


def twins(module):
    """The module, and a compiled copy of it."""
    return module, compiled(copy.deepcopy(module))


def assert_same_step(pair, *inputs, tolerance=1e-5):
    """Results, gradients and buffers agree."""
    results = [module(*inputs) for module in pair]
    for module, result in zip(pair, results, strict=True):
        module.zero_grad()
        weighted_total(result).backward()
    theirs, ours = ([[p.grad for p in module.parameters()], list(module.buffers())] for module in pair)
    assert_same([results[1], ours], [results[0], theirs], tolerance)
