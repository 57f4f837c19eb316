"""DLPack capsules both ways, with PyTorch as the other side. Its tensors here are on the CPU."""

import gc
import weakref

import numpy as np
import pytest
import torch

import ocannlc as oc
from ocannlc import torch_backend
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import Port
from ocannlc.formats.ir.refs import Ref
from ocannlc.runtime.gpu.dlpack import DeviceArray, _borrowed
from tests.support import opencl

HOST = 1, 0


def port(dtype):
    return Port("x", Ref("x"), dtype, (2, 3), "")


@pytest.mark.parametrize("dtype", DType)
def test_pytorch_takes_our_array_without_a_copy_and_we_take_its(dtype):
    cells = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    array = DeviceArray(cells.shape, dtype, HOST, cells.ctypes.data, cells)
    tensor, ours = torch.from_dlpack(array), weakref.ref(array)
    assert (str(tensor.dtype), tensor.data_ptr()) == (f"torch.{cells.dtype.name}", cells.ctypes.data)
    assert tensor.double().tolist() == cells.astype(float).tolist()
    assert _borrowed(tensor, port(dtype), (2, 3)).address == cells.ctypes.data
    del array
    assert ours()
    del tensor
    gc.collect()
    assert not ours()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(2, 3, dtype=torch.int32), "must hold f32"),
        (torch.zeros(3, 2), r"has the shape \[3, 2\]"),
        (torch.zeros(3, 2).T, "must be contiguous"),
        (torch.zeros(2, 3, requires_grad=True), "cannot be shared: .*detach"),
    ],
)
def test_what_a_port_does_not_take_as_it_is_is_refused(tensor, message):
    with pytest.raises(oc.InputError, match=f"the input x, which is on a GPU, {message}"):
        _borrowed(tensor, port(DType.F32), (2, 3))


def test_other_back_ends_refuse_an_array_on_a_gpu():
    opencl()
    array, model = DeviceArray((3,), DType.F32, (2, 0), 256, None), oc.input("x", 3) + 1
    with pytest.raises(oc.InputError, match="it is on a GPU"):
        oc.compile(model)(x=array)
    with pytest.raises(oc.UnsupportedError, match="only the cuda and hip"):
        oc.compile(model, set={"backend": "opencl"})(x=array)


def test_a_graph_runs_on_the_gpu_that_its_tensors_are_on():
    graph = torch.fx.Graph()
    with torch._subclasses.FakeTensorMode():
        for device in ("cpu", "cuda:1"):
            graph.placeholder(device[:3]).meta["example_value"] = torch.empty(3, device=device)
    graph.output(None)
    device = torch_backend.device_of(torch.fx.GraphModule({}, graph))
    assert torch_backend.place_of(device) == {"backend": "cuda", "gpu.device": "1"}
