"""Inference packs weights once, and never serves stale ones."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from ocannlc.runtime.native import NativeProgram
from tests.support.pytorch import assert_same, compiled


@pytest.fixture
def packed(monkeypatch):
    """The program that each weight is packed into, in order."""
    programs, write = [], NativeProgram.write_weights
    monkeypatch.setattr(NativeProgram, "write_weights", lambda p, x: programs.append(weakref.ref(p)) or write(p, x))
    return programs


def fused_step(model):
    with torch.enable_grad():
        model(torch.randn(3, 8)).sum().backward()
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def through_an_array(model):
    model.weight.detach().numpy()[2, 3] = 7


CHANGES = [
    fused_step,
    lambda model: model.load_state_dict(nn.Linear(8, 5).state_dict()),
    lambda model: model.load_state_dict(nn.Linear(8, 5).state_dict(), assign=True),
    lambda model: model.weight.data[1, 1].fill_(9),
    lambda model: setattr(model.weight, "data", torch.randn(5, 8)),
    through_an_array,
    through_an_array,
]


@torch.no_grad()
def test_every_way_to_change_a_weight_is_noticed_by_every_graph(packed):
    model = nn.Linear(8, 5)
    function, inputs = compiled(lambda x: model(x), dynamic=False), [torch.randn(3, 8), torch.randn(4, 8)]
    for change in CHANGES:
        change(model)
        packed.clear()
        for x in inputs * 2:
            assert_same(function(x), model(x))
        assert len(packed) == 2


@torch.no_grad()
def test_a_weight_that_can_change_behind_pytorchs_back_is_read_in_place(packed):
    x, outside = torch.randn(3, 8), np.ones((5, 8), "f4")
    borrowing, first, second = (nn.Linear(8, 5) for _ in range(3))
    borrowing.weight = nn.Parameter(torch.from_numpy(outside))
    function = compiled(lambda model: model(x))
    for model, array in (
        (borrowing, outside),
        (first, first.weight.detach().numpy()),
        (second, torch.from_dlpack(second.weight.detach())),
    ):
        for value in (2, 3):
            array[1, 2] = value
            assert_same(function(model), model(x))
    assert not packed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which memory is a mapped file")
@torch.no_grad()
def test_weights_in_a_mapped_file_are_packed_and_watched_too(packed):
    model, x = nn.Linear(8, 5), torch.randn(3, 8)
    safetensors.torch.save_file(model.state_dict(), "weights.safetensors")
    model.load_state_dict(safetensors.torch.load_file("weights.safetensors"), assign=True)
    function = compiled(lambda: model(x))
    for changes in (1, 2):
        assert_same([function(), function()], [model(x)] * 2)
        assert len(packed) == changes
        model.weight.data[1, 1] = 5


@torch.no_grad()
def test_modules_that_share_a_graph_have_their_own_copies_which_go_with_them(packed, objects):
    x, models = torch.randn(3, 8), [nn.Linear(8, 5) for _ in range(3)]
    function = compiled(lambda model: model(x))
    assert_same([function(model) for model in models * 2], [model(x) for model in models * 2])
    assert (len(objects), len(packed)) == (1, 3)
    del models[1:]
    gc.collect()
    assert [bool(program()) for program in packed] == [True, False, False]


def test_a_watched_module_still_copies_saves_and_shares_its_memory():
    model, x = nn.Linear(8, 5), torch.randn(3, 8)
    function = compiled(lambda: model(x))
    with torch.inference_mode():
        expected = function()
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.share_memory().weight.data.mul_(2)
    with torch.inference_mode():
        assert_same([function(), *(other(x) for other in copies)], [model(x), expected, expected])
