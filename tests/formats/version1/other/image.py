"""Two convolutions that are large enough for Winograd's algorithm."""

import ocannlc as oc
from ocannlc import nn


def main(batch: int = 2):
    x = oc.input("x", f"{batch}|12,12,32")
    y = nn.conv2d(oc.relu(nn.conv2d(x, "first", 32)), "second", 32)
    return {"loss": oc.einsum("b|hwc; b|hwc => |", y, y) / 1000}
