"""Kinds of model. Each takes a seed, and gives an ONNX model or tensors by name, and the inputs."""

import math

import numpy as np
from onnx import numpy_helper

import ocannlc as oc
from ocannlc import nn
from tests.fuzz.networks import networks
from tests.support.programs import Generator, random_model

MOST_TERMS = 12_000_000


def _size(g, least, most):
    """Half are at a multiple of a vector's width, or one away."""
    edges = [size + step for size in (4, 8, 16, 32, 48, 64, 96, 128) for step in (-1, 0, 0, 1)]
    edges = [size for size in edges if least <= size <= most]
    return g.random.choice(edges) if edges and g.random.random() < 0.5 else g.random.randint(least, most)


def _normal(g, shape, scale=1.0):
    return np.asarray(g.numbers.standard_normal(shape) * scale, np.float32)


def programs(seed):
    return random_model(seed, steps=(2, 4, 9)[seed % 3])


def _convolved(g, x, shape):
    batch, channels, *image = shape
    window, stride, dilation = (
        g.random.choice(sizes) for sizes in ((3, 3, 3, 5, 5, 1), (1, 1, 1, 1, 2), [1] * 9 + [2])
    )
    reach = dilation * (window - 1)
    pads = g.random.choice(([0] * 4, [reach // 2] * 4, [reach // 2] * 4, [g.random.randint(0, 3) for _ in range(4)]))
    pads = pads if min(image) > reach else [max(pad, reach // 2) for pad in pads]
    sizes = [(size + pads[axis] + pads[axis + 2] - reach - 1) // stride + 1 for axis, size in enumerate(image)]
    divisors = [count for count in range(1, channels + 1) if channels % count == 0]
    groups = g.random.choice((1, 1, 1, 1, channels, g.random.choice(divisors)))
    filters, terms = groups * _size(g, 1, 70 // groups), channels // groups * window**2
    if any(pads) and g.random.random() < 0.2:
        value = g.constant(np.float32(g.random.choice((0, 0, 2))))
        x, pads = g.node("Pad", x, g.constant([0, 0, *pads[:2], 0, 0, *pads[2:]]), value), [0] * 4
    weights = _normal(g, [filters, channels // groups, window, window], terms**-0.5)
    operands = [x, (g.feed if g.random.random() < 0.15 else g.constant)(weights)]
    operands += [g.constant(_normal(g, filters))] * (g.random.random() < 0.6)
    y = g.node("Conv", *operands, group=groups, pads=pads, strides=[stride] * 2, dilations=[dilation] * 2)
    return y, [batch, filters, *sizes]


def _other_windows(g):
    """One to three windows of any sizes on part of a signal, with channels enough for Winograd's convolution."""
    least, most, taps = g.random.choice(((150, 400, [7]), (12, 26, [7, 5]), (12, 26, [5, 7]), (6, 10, [3] * 3)))
    taps, channels, filters = [g.random.randint(2, count) for count in taps], _size(g, 40, 70), _size(g, 40, 70)
    image = [g.random.randint(least, most) for _ in taps]
    x = g.node("Tanh", g.feed(_normal(g, [1, channels, *image[:-1], image[-1] + 3])))
    start, pads = g.random.randint(0, 3), [g.random.randint(0, count) for count in taps * 2]
    x = g.node("Slice", x, *(g.constant([n]) for n in (start, start + image[-1], len(image) + 1, 1)))
    weights = g.constant(_normal(g, [filters, channels, *taps], (channels * math.prod(taps)) ** -0.5))
    y = g.node("Conv", x, weights, group=1, pads=pads, strides=[1] * len(taps))
    return g.model({y: [1, filters, *(n + sum(pads[a :: len(taps)]) - taps[a] + 1 for a, n in enumerate(image))]})


def convolutions(seed):
    if seed % 3 == 2:
        return _other_windows(Generator(seed))
    g, shape = Generator(seed), [MOST_TERMS]
    while math.prod(shape) * 9 * 70 > 2 * MOST_TERMS:
        shape = [g.random.choice((1, 1, 2, 3)), _size(g, 1, 70), _size(g, 3, 33), _size(g, 3, 33)]
    layers = g.random.choice((1, 1, 2, 2, 3))
    if g.random.random() < 0.2:
        batch, channels, height, width = shape
        y = oc.input("x", f"{batch}|{height},{width},{channels}")
        for layer in range(layers):
            window = g.random.choice((3, 3, 5))
            padded = min(height, width) <= 4 * layers or g.random.random() < 0.6
            y = nn.conv2d(oc.tanh(y) if layer else y, f"conv{layer}", _size(g, 1, 70), window, padded=padded)
        return {"out": y}, {"x": _normal(g, (batch, height, width, channels))}
    g.pool.append((g.feed(_normal(g, shape)), shape))
    for _ in range(layers):
        g.pool.append(_convolved(g, *g.pool[-1]))
        for move in g.random.sample((g.unary, g.unary, g.binary, g.window), g.random.choice((0, 1, 1, 2))):
            made = move(*g.pool[-1]) if g.pool[-1][1][1] <= 4 or move != g.window else g.pool[-1]
            g.pool.append(made if made[1][1] <= 70 else g.pool[-1])
    return g.model(dict([g.pool[-1], *g.random.sample(g.pool[1:], g.random.choice((0, 0, 1)))]))


def _mask(g, queries, keys):
    """Where a query sees a key. Each sees at least one."""
    ahead = np.arange(keys) - np.arange(queries)[:, None] - g.random.choice((0, max(keys - queries, 0)))
    back, forward = g.random.randint(0, keys), g.random.choice((0, 0, g.random.randint(0, keys)))
    band = (-back <= ahead) & (ahead <= forward)
    seen = g.random.choice((ahead <= 0, ahead <= 0, ahead <= 0, ahead >= 0, band, band)).copy()
    if g.random.random() < 0.15:
        seen[g.random.randrange(queries), g.random.randrange(keys)] ^= True
    seen[~seen.any(axis=1), -1] = True
    return seen


def _fixed(g, values):
    return g.node("Constant", value=numpy_helper.from_array(np.asarray(values)))


def _masked(g, scores, seen):
    lowest = np.float32(g.random.choice((-np.inf, -np.inf, -np.inf, -1e4)))
    seen = seen[(None,) * g.random.choice((0, 2))]
    stated = g.random.choice((g.constant, g.feed, lambda values: _fixed(g, values)))
    match g.random.randrange(4):
        case 0:
            return g.node("Where", stated(seen), scores, _fixed(g, lowest))
        case 1:
            return g.node("Where", stated(~seen), _fixed(g, lowest), scores)
        case 2:
            return g.node("Add", scores, _fixed(g, np.where(seen, np.float32(0), lowest)))
    return g.node("Add", scores, g.node("Where", stated(seen), _fixed(g, np.float32(0)), _fixed(g, lowest)))


def attention(seed, lengths=(3, 140), widths=(1, 64), projected=0.4):
    g = Generator(seed)
    batch, heads = g.random.randint(1, 2), g.random.randint(1, 3)
    width, queries = _size(g, *widths), _size(g, *lengths)
    if g.random.random() < 0.25:
        x = oc.input("x", f"{batch},{queries}|{(features := _size(g, 2, 40))}")
        back, mask = g.random.randrange(1, queries), None
        if g.random.random() < 0.4:
            steps = oc.arange(queries, "i64")
            mask = oc.einsum("|t => t|", steps) - oc.einsum("|t => |t->", steps) <= back
        y = nn.multi_head_attention(x, "attention", heads, width, mask=mask, causal=True)
        return {"out": y}, {"x": _normal(g, (batch, queries, features))}
    keys = queries if g.random.random() < 0.7 else _size(g, *lengths)
    order = g.random.choice(([0, 1, 2, 3], [0, 2, 1, 3]))

    def operand(length):
        x = g.feed(_normal(g, [(batch, heads, length, width)[axis] for axis in order]))
        if g.random.random() < projected:
            x = g.node("MatMul", x, g.constant(_normal(g, (width, width), width**-0.5)))
        return g.node("Transpose", x, perm=order)

    q, k, v = operand(queries), g.node("Transpose", operand(keys), perm=[0, 1, 3, 2]), operand(keys)
    scale = _fixed(g, np.float32(width**-0.5))
    early = g.random.random() < 0.5
    scores = g.node("MatMul", g.node("Mul", q, scale), k) if early else g.node("Mul", g.node("MatMul", q, k), scale)
    shares = g.node("Softmax", _masked(g, scores, _mask(g, queries, keys)), axis=-1)
    mixed = g.node("Transpose", g.node("MatMul", shares, v), perm=order)
    outputs = {mixed: [(batch, heads, queries, width)[axis] for axis in order]}
    return g.model(outputs | ({shares: [batch, heads, queries, keys]} if g.random.random() < 0.15 else {}))


def bands(seed):
    """Attention that CUDA keeps in registers. Inputs are never rounded, so none is used. Every third is for f32."""
    return attention(seed, (97, 330), (1, 128) if seed % 3 else (64, 64), projected=1)


def products(seed):
    """Products that a GPU stages, with maps of them. Several are outputs, so that the maps may ride."""
    g = Generator(seed)
    shape = [*g.random.choice(([], [], [2], [3, 1])), _size(g, 60, 300), _size(g, 40, 140)]
    g.pool.append((g.feed(_normal(g, shape)), shape))
    for _ in range(g.random.randint(1, 2)):
        (x, (*rows, terms)), columns = g.pool[-1], _size(g, 40, 300)
        g.pool.append((g.node("MatMul", x, g.leaf([terms, columns], terms**-0.5)), [*rows, columns]))
        for _ in range(g.random.randint(1, 3)):
            g.pool.append(g.random.choice((g.unary, g.binary))(*g.pool[-1]))
    return g.model(dict([g.pool[-1], *g.random.sample(g.pool[1:], 2)]))


FAMILIES = {family.__name__: family for family in (programs, convolutions, attention, bands, products, networks)}
