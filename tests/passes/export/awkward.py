"""A model with a checked index, a setup kernel, weights in panels and in narrow types, and names that are not C's."""

import ocannlc as oc
from ocannlc import nn

ODD = 'naïve "%s" */ \\ ??/ 😀\n#error'


def main():
    image, label = oc.input("int", "batch|6,6,5"), oc.input(ODD, "batch|", dtype="i64")
    features = nn.batch_norm2d(nn.conv2d(image, "conv", 19), "norm", training=False)
    hidden = oc.relu(oc.param("eight", output=70) @ features + oc.exp(oc.param(ODD, output=70)))
    hidden = oc.param("brain", output=21) @ oc.tanh(oc.param("half", output=37) @ hidden)
    logits = oc.param("plain", output=10) @ hidden
    return {"a.b": logits, "a_b": hidden, "A B 1": nn.cross_entropy(logits, label), "損失": image * 2.0**-130}
