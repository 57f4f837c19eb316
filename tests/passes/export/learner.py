"""A classifier of the digits that is small enough for emulators. Its state has random draws and running statistics."""

import ocannlc as oc
from ocannlc import nn


def main():
    x, y = oc.input("x", "32|8,8,1"), oc.input("y", "32|", dtype="i64")
    hidden = oc.relu(nn.batch_norm1d(oc.param("w1", output=72) @ x, "norm", training=True))
    logits = oc.param("w2", output=10) @ nn.dropout(hidden, "dropout", 0.1, training=True)
    return {"logits": logits, "loss": nn.cross_entropy(logits, y)}
