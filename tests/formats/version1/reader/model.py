"""Masked attention over embedded tokens, beside a cache that each call adds a row to."""

import math

import ocannlc as oc
from ocannlc import nn


def main():
    x = nn.embedding(oc.input("tokens", "batch,32|", "i64"), oc.param("table", input=6, output=4))
    q, k, v = (oc.param(name, output=4) @ x for name in "qkv")
    visible = oc.einsum("t => t->", oc.arange(32)) <= oc.einsum("|s => s|", oc.arange(32))
    shares = nn.softmax(oc.where(visible, oc.einsum("bs|d; bt|d => bs|t->", q, k), -math.inf), "t->")
    y = oc.einsum("bs|t->; bt|d => bs|d", shares, v)
    filled = oc.param("filled", 0, output=(), input=(), dtype="i64")
    cache = oc.param("cache", 0.0, output=(8, 4), input=())
    grown = oc.scatter("nd; d; | => nd", cache, oc.einsum("bs|d => |d", y), filled, along="n")
    past = oc.einsum("nd => d", grown, below={"n": filled + 1})
    return {"y": y, "past": oc.with_updates(past, {cache: grown, filled: filled + 1})}
