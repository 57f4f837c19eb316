"""Networks of ordinary layers. They are wide enough for the rewrites to apply, and branch so that those meet."""

import math

import numpy as np

from tests.support.programs import Generator

MOST_CELLS = 45_000


class Network(Generator):
    """A layer takes a tensor of [batch, channels, *image] with its shape, and gives another."""

    def weight(self, shape, terms):
        return self.constant(np.asarray(self.numbers.standard_normal(shape) * terms**-0.5, np.float32))

    def width(self, shape):
        """Often one of the tensor's own sizes, so that axes which are mixed up still fit."""
        return self.random.choice((*shape[1:], shape[1], 16, 24, 32, 33, 48, 64))

    def reshaped(self, x, *sizes):
        return self.node("Reshape", x, self.constant([-1, *sizes]))

    def with_channels_last(self, x, shape, layer):
        last = [0, *range(2, len(shape)), 1]
        y = layer(self.node("Transpose", x, perm=last))
        return self.node("Transpose", y, perm=np.argsort(last).tolist())

    def convolution(self, x, shape):
        batch, channels, *image = shape
        taps, stride = self.random.choice((3, 3, 3, 5, 1)), self.random.choice((1, 1, 1, 1, 2))
        pad = taps // 2 if min(image) < 2 * taps else self.random.choice((taps // 2, taps // 2, 0))
        groups, filters = self.random.choice([(1, self.width(shape))] * 4 + [(channels, channels)])
        kernel = [filters, channels // groups, *[taps] * len(image)]
        options = {"group": groups, "pads": [pad] * 2 * len(image), "strides": [stride] * len(image)}
        y = self.node("Conv", x, self.weight(kernel, math.prod(kernel[1:])), **options)
        return y, [batch, filters, *((size + 2 * pad - taps) // stride + 1 for size in image)]

    def mix_channels(self, x, shape):
        weight = self.weight([shape[1], width := self.width(shape)], shape[1])
        y = self.with_channels_last(x, shape, lambda rows: self.node("MatMul", rows, weight))
        return y, self.resized(shape, 1, width)

    def mix_positions(self, x, shape):
        return self.node("MatMul", x, self.weight([shape[-1]] * 2, shape[-1])), shape

    def layer_norm(self, x, shape):
        operands = self.weight(shape[1:2], 1), self.weight(shape[1:2], 1)
        normalised = self.with_channels_last(
            x, shape, lambda rows: self.node("LayerNormalization", rows, *operands, epsilon=0.1)
        )
        return normalised, shape

    def group_norm(self, x, shape):
        groups = self.random.choice([count for count in (1, 2, 4, 8, shape[1]) if shape[1] % count == 0])
        cells = math.prod(shape[1:]) // groups
        operands = self.constant(np.ones(cells, np.float32)), self.constant(np.zeros(cells, np.float32))
        y = self.node("LayerNormalization", self.reshaped(x, groups, cells), *operands, epsilon=0.1)
        return self.reshaped(y, *shape[1:]), shape

    def excite(self, x, shape):
        means = self.node("ReduceMean", x, self.constant(list(range(2, len(shape)))))
        weight = self.weight([shape[1]] * 2, shape[1])
        gates = self.with_channels_last(means, shape, lambda rows: self.node("MatMul", rows, weight))
        return self.node("Mul", x, self.node("Sigmoid", gates)), shape

    def attend(self, x, shape):
        if (positions := math.prod(shape[2:])) > 200:
            return x, shape
        keys = self.node("Tanh", self.reshaped(x, shape[1], positions))
        rows = self.node("Transpose", keys, perm=[0, 2, 1])
        queries = self.node("MatMul", rows, self.weight([shape[1]] * 2, shape[1] ** 2))
        mixed = self.node("MatMul", self.node("Softmax", self.node("MatMul", queries, keys), axis=-1), rows)
        return self.reshaped(self.node("Transpose", mixed, perm=[0, 2, 1]), *shape[1:]), shape

    def pooling(self, x, shape):
        if min(image := shape[2:]) < 8:
            return x, shape
        taps, stride, pad = self.random.choice(((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1)))
        options = {"kernel_shape": [taps] * len(image), "strides": [stride] * len(image)}
        y = self.node(self.random.choice(("MaxPool", "AveragePool")), x, pads=[pad] * 2 * len(image), **options)
        return y, [*shape[:2], *((size + 2 * pad - taps) // stride + 1 for size in image)]

    def skip(self, x, shape):
        other, theirs = self.random.choice([(name, each) for name, each in self.pool if each[2:] == shape[2:]])
        if theirs == shape and self.random.random() < 0.7:
            return self.node("Add", x, other), shape
        return self.node("Concat", x, other, axis=1), self.resized(shape, 1, shape[1] + theirs[1])

    def swap(self, x, shape):
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return self.node("Transpose", x, perm=order), [shape[axis] for axis in order]

    def contrast(self, x, shape):
        """Quiet patches beside loud ones make Winograd's convolution sum some tiles again."""
        patches = self.numbers.choice(np.float32([1, 0.01]), [-(-size // 5) for size in shape[2:]])
        gains = np.kron(patches, np.ones([5] * patches.ndim, np.float32))[tuple(map(slice, shape[2:]))]
        return self.node("Mul", x, self.constant(gains)), shape

    def own_contrast(self, x, shape):
        """The same at any size: an input is loud around the peaks of its own first channel."""
        sides = len(shape) - 2
        first = self.node("Slice", x, *map(self.constant, ([0], [1], [1])))
        peaks = self.node("MaxPool", first, kernel_shape=[5] * sides, pads=[2] * 2 * sides)
        least, loud, quiet = (self.constant(np.float32(number)) for number in (2, 1, 0.01))
        return self.node("Mul", x, self.node("Where", self.node("Greater", peaks, least), loud, quiet)), shape


def networks(seed, of_any_size=False):
    g = Network(seed)
    side = g.random.choice((10, 12, 16, 18, 24, 26))
    image = g.random.choice(([side, side], [side, side], [side, 14], [g.random.choice((64, 66, 130, 258))]))
    shape = [2, g.random.choice((3, side, 32, 48, 64)), *image]
    g.pool.append((g.feed(np.asarray(g.numbers.standard_normal(shape), np.float32)), shape))
    if of_any_size:
        g.pool += [g.own_contrast(*g.pool[0])] if seed % 2 else []
        layers = [g.convolution] * 5 + [g.mix_channels, g.unary, g.skip, g.layer_norm, g.excite, g.pooling]
    else:
        layers = [g.convolution] * 5 + [g.mix_channels, g.unary, g.contrast, g.skip] * 2
        layers += [g.mix_positions, g.layer_norm, g.group_norm, g.excite, g.attend, g.pooling, g.swap]
    for layer in g.random.choices(layers, k=g.random.randint(3, 8)):
        made = layer(*g.random.choice([g.pool[-1]] * 3 + g.pool[-2:]))
        g.pool += [made] if math.prod(made[1][1:]) <= MOST_CELLS and made not in g.pool else []
    read = {name for node in g.nodes for name in node.input}
    ends = {name: shape for name, shape in g.pool[1:] if name not in read}
    return g.model(ends or dict([g.unary(*g.pool[-1])]))
