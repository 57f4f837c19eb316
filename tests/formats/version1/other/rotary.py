import ocannlc as oc
from ocannlc import nn


def main():
    return {"y": nn.rope(nn.sinusoidal_positions(oc.input("x", "6|8")))}
