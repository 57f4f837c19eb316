"""A transposed convolution's stages read only the terms that it has."""

import numpy as np

from ocannlc import driver
from ocannlc.formats.config.settings import Request, resolve
from tests.passes.frontend.test_onnx_import import parse


def test_random_transposed_convolutions_keep_a_nan_inside_their_kernel():
    rng, settings = np.random.default_rng(0), resolve(Request({}))
    for _ in range(80):
        size, taps, stride, dilation = (int(rng.integers(1, most + 1)) for most in (5, 7, 4, 2))
        full = (size - 1) * stride + (taps - 1) * dilation + 1
        pad, extra = int(rng.integers((full + 1) // 2)), int(rng.integers(stride))
        x, w = (rng.integers(1, 9, shape).astype(np.float32) for shape in ((1, 2, size), (2, 1, taps)))
        x[0, 1, rng.integers(size)] = np.nan
        want = np.zeros(full + extra, np.float32)
        for place, tap in np.ndindex(size, taps):
            want[place * stride + tap * dilation] += (x[0, :, place] * w[:, 0, tap]).sum()
        window = f"strides=[{stride}], dilations=[{dilation}], pads=[{pad},{pad}], output_padding=[{extra}]"
        node = f"ConvTranspose<{window}>"
        graph = driver.frontend(
            parse(f"g (float[1,2,{size}] x) => (float y) {{ y = {node}(x, w) }}", w=w), settings, {}, None
        )
        got = driver.runnable(driver.lower(driver.shapes(graph, settings, {}), settings), settings)(x=x)["y"]
        np.testing.assert_array_equal(got[0, 0], want[pad : len(want) - pad], f"{node} of {size} by {taps}")
