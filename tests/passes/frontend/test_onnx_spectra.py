"""Fourier transforms, against NumPy's in f64."""

import numpy as np
import pytest
import torch

import ocannlc as oc
from tests.passes.frontend.test_onnx_gradients import assert_gradients, normal
from tests.passes.frontend.test_onnx_import import parse
from tests.support.programs import run_onnxruntime

SLOW = pytest.mark.slow


def as_complex(x):
    return x.astype("f8") @ np.array([1, 1j])[: x.shape[-1]]


def assert_spectrum(got, want, tolerance=1e-6):
    assert got.shape == (*want.shape, 2 if np.iscomplexobj(want) else 1)
    assert np.linalg.norm(as_complex(got) - want) <= tolerance * np.linalg.norm(want)


TRANSFORMS = [
    ("", 2, np.fft.fft),
    ("<inverse=1>", 2, np.fft.ifft),
    ("<onesided=1>", 1, lambda x, *rest: np.fft.rfft(x.real, *rest)),
    ("<inverse=1, onesided=1>", 2, np.fft.irfft),
]


@pytest.mark.parametrize(("attributes", "parts", "twin"), TRANSFORMS)
@pytest.mark.parametrize(
    ("given", "length"),
    [(1, 1), (9, 6), (70, 130), pytest.param(67, 67, marks=SLOW), pytest.param(300, 134, marks=SLOW)],
)
def test_a_transform_crops_or_pads_to_its_length(attributes, parts, twin, given, length):
    text = f"g (double[2,{given},3,{parts}] x) => (double[] y) {{ y = DFT{attributes}(x, n) }}"
    x = normal(2, given, 3, parts).astype("f8")
    got = oc.compile(parse(text, 17, n=np.int64(length)), reference=True)(x=x)["y"]
    assert_spectrum(got, twin(as_complex(x), length, 1), 1e-14)


@pytest.mark.parametrize("length", [400, pytest.param(2**18, marks=SLOW), pytest.param(100_003, marks=SLOW)])
def test_long_transforms_of_any_batch_are_accurate(length):
    program = oc.compile(parse(f"g (float[batch,{length},2] x) => (float[] y) {{ y = DFT(x) }}", 20))
    for x in (normal(batch, length, 2) for batch in (3, 0)):
        assert_spectrum(program(x=x)["y"], np.fft.fft(as_complex(x)))


@pytest.mark.parametrize(
    ("attributes", "parts", "twin", "reference"),
    [(*TRANSFORMS[2], True), *(pytest.param(*each, False, marks=SLOW) for each in TRANSFORMS)],
)
def test_a_transform_of_a_free_length(attributes, parts, twin, reference):
    model = parse(f"g (float[2,n,{parts}] x) => (float[] y) {{ y = DFT{attributes}(x) }}", 20)
    program = oc.compile(model, reference=reference)
    for x in (normal(2, length, parts) for length in (2, 45, 2311)):
        assert_spectrum(program(x=x)["y"], twin(as_complex(x)))


@pytest.mark.parametrize("shape", ["batch,samples", "batch,samples,1"])
def test_short_time_transform_of_any_signal(shape):
    text = f"g (float[{shape}] x) => (float[] y) {{ y = STFT(x, hop, window) }}"
    model = parse(text, 17, hop=np.int64(5), window=np.hanning(20).astype("f4"))
    program = oc.compile(model, reference=shape.endswith("1"))
    for sizes in ((1, 20), (3, 333)):
        x = normal(*sizes, 1).reshape((*sizes, 1)[: len(shape.split(","))])
        got = program(x=x)["y"]
        assert_spectrum(got, as_complex(run_onnxruntime(model, {"x": x})["y"]), 1e-5)
        assert not got[:, :, [0, -1], 1].any()
    with pytest.raises(oc.InputError, match="samples"):
        program(x=x[:, :19])


@pytest.mark.parametrize("length", [12, 67, 96])
def test_gradients_of_a_short_time_transform(length):
    def twin(x, window):
        return torch.view_as_real(torch.stft(x, length, 7, window=window, center=False, return_complex=True).mT)

    text = f"g (float[2,120] x, float[{length}] window) => (float[] y) {{ y = STFT(x, hop, window) }}"
    assert_gradients(parse(text, 17, hop=np.int64(7)), twin, x=normal(2, 120), window=normal(length))


@pytest.mark.parametrize(("bands", "length", "rate"), [(80, 400, 16000), (13, 1023, 22050)])
def test_mel_weights(bands, length, rate):
    sizes = {"bands": np.int64(bands), "length": np.int64(length), "rate": np.int64(rate)}
    text = "g (float low, float high) => (float[] y) { y = MelWeightMatrix(bands, length, rate, low, high) }"
    model, edges = parse(text, 17, **sizes), {"low": np.array(20, "f4"), "high": np.array(7600, "f4")}
    np.testing.assert_allclose(
        oc.compile(model, reference=True)(**edges)["y"], run_onnxruntime(model, edges)["y"], 1e-6
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [("DFT<axis=2>(x)", "last axis holds"), ("DFT<onesided=1>(x)", "real signal"), ("DFT(x, zero)", "at least 1")],
)
def test_a_transform_that_means_nothing_is_an_error(node, message):
    with pytest.raises(oc.ShapeError, match=message):
        oc.compile(parse(f"g (float[1,4,2] x) => (float[] y) {{ y = {node} }}", 17, zero=np.int64(0)))
