"""A transposed convolution's stages read only the terms that it has."""

import numpy as np
import pytest

from ocannlc import driver
from ocannlc.formats.config.settings import Request, resolve
from tests.passes.frontend.test_onnx_import import parse


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("poisoned", "count"), [("x", 80), ("the weight w", 30), ("the input w", 30)])
def test_random_transposed_convolutions_keep_a_nan_inside_their_kernel(poisoned, count):
    rng, settings = np.random.default_rng(0), resolve(Request({}))
    for _ in range(count):
        size, taps, stride, dilation = (int(rng.integers(1, most + 1)) for most in (5, 7, 4, 2))
        full = (size - 1) * stride + (taps - 1) * dilation + 1
        pad, extra = int(rng.integers((full + 1) // 2)), int(rng.integers(stride))
        x, w = (rng.integers(1, 9, shape).astype(np.float32) for shape in ((1, 2, size), (2, 1, taps)))
        if poisoned == "x":
            x[0, 1, rng.integers(size)] = np.nan
        else:
            w[1, 0, rng.integers(taps)] = rng.choice([np.nan, np.inf, 1])
        want = np.zeros(full + extra, np.float32)
        for place, tap in np.ndindex(size, taps):
            want[place * stride + tap * dilation] += (x[0, :, place] * w[:, 0, tap]).sum()
        window = f"strides=[{stride}], dilations=[{dilation}], pads=[{pad},{pad}], output_padding=[{extra}]"
        node = f"ConvTranspose<{window}>"
        port, given, weights = (f", float[2,1,{taps}] w", {"w": w}, {}) if "input" in poisoned else ("", {}, {"w": w})
        model = parse(f"g (float[1,2,{size}] x{port}) => (float y) {{ y = {node}(x, w) }}", **weights)
        lowered = driver.lower(driver.shapes(driver.frontend(model, settings, {}, None), settings, {}), settings)
        got = driver.runnable(lowered, settings)(x=x, **given)["y"]
        np.testing.assert_array_equal(got[0, 0], want[pad : len(want) - pad], f"{node} of {size} by {taps}")
