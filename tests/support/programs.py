"""Seeded random ONNX models: chains of operators on sizes that divide badly."""

import math
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48, 70)
MOST_CELLS = 60_000


class Generator:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.feeds = [], [], [], {}
        self.pool = []

    def name(self):
        return f"t{len(self.nodes)}_{len(self.initializers)}_{len(self.inputs)}"

    def constant(self, values):
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name := self.name()))
        return name

    def feed(self, values):
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        self.inputs.append(helper.make_tensor_value_info(name := self.name(), kind, values.shape))
        self.feeds[name] = values
        return name

    def leaf(self, shape, scale=1.0):
        values = np.asarray(self.numbers.standard_normal(shape) * scale, np.float32)
        return self.random.choice((self.feed, self.constant))(values)

    def node(self, operator, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [name := self.name()], **attributes))
        return name

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def unary(self, x, shape):
        return self.node(self.random.choice(("Relu", "Tanh", "Neg", "Sigmoid", "Erf", "Abs", "Gelu")), x), shape

    def binary(self, x, shape):
        narrowed = [size if self.random.random() < 0.6 else 1 for size in shape][self.axis(shape) :]
        others = [name for name, other in self.pool if other == shape] + [self.leaf(narrowed)]
        return self.node(self.random.choice(("Add", "Sub", "Mul", "Max")), x, self.random.choice(others)), shape

    def matmul(self, x, shape):
        columns, batch = self.random.choice(SIZES), shape[:-2] if self.random.random() < 0.4 else []
        return self.node("MatMul", x, self.leaf([*batch, shape[-1], columns], shape[-1] ** -0.5)), [
            *shape[:-1],
            columns,
        ]

    def gram(self, x, shape):
        if len(shape) < 2:
            return x, shape
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        bounded = self.node("Tanh", x)
        product = self.node("MatMul", bounded, self.node("Transpose", bounded, perm=order))
        return self.node("Div", product, self.constant(np.float32(shape[-1]))), [*shape[:-1], shape[-2]]

    def transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.node("Transpose", x, perm=order), [shape[axis] for axis in order]

    def reshape(self, x, shape):
        rest, new = math.prod(shape), []
        for _ in range(self.random.randrange(4)):
            new.append(self.random.choice([size for size in range(1, min(rest, 80) + 1) if rest % size == 0]))
            rest //= new[-1]
        return self.node("Reshape", x, self.constant([*new, -1])), [*new, rest]

    def reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        reduced = self.node(self.random.choice(("ReduceMean", "ReduceMax", "ReduceMin")), x, self.constant(axes))
        if self.random.random() < 0.5:
            return self.node("Sub", x, reduced), shape
        return reduced, [1 if axis in axes else size for axis, size in enumerate(shape)]

    def softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.axis(shape)), shape

    def normalise(self, x, shape):
        return self.node("LayerNormalization", x, self.leaf(shape[-1:]), self.leaf(shape[-1:]), epsilon=0.1), shape

    def resized(self, shape, axis, size):
        return [*shape[:axis], size, *shape[axis + 1 :]]

    def cut(self, x, shape):
        axis, step = self.axis(shape), self.random.choice((1, 2, -1, -3))
        start, end = self.random.randrange(shape[axis]), 10**6 * (1 if step > 0 else -1)
        sliced = self.node("Slice", x, *(self.constant([value]) for value in (start, end, axis, step)))
        return sliced, self.resized(shape, axis, len(range(shape[axis])[start::step]))

    def pad(self, x, shape):
        pads = [self.random.choice((0, 0, 1, 3)) for _ in range(2 * len(shape))]
        padded = self.node("Pad", x, self.constant(pads), self.constant(np.float32(self.random.choice((0, 2)))))
        return padded, [size + pads[axis] + pads[axis + len(shape)] for axis, size in enumerate(shape)]

    def concat(self, x, shape):
        axis, size = self.axis(shape), self.random.choice(SIZES)
        joined = self.node("Concat", x, self.leaf(self.resized(shape, axis, size)), x, axis=axis)
        return joined, self.resized(shape, axis, 2 * shape[axis] + size)

    def gather(self, x, shape):
        axis, count = self.axis(shape), self.random.choice(SIZES)
        indices = self.feed(self.numbers.integers(-shape[axis], shape[axis], count))
        return self.node("Gather", x, indices, axis=axis), self.resized(shape, axis, count)

    def window(self, x, shape):
        if len(shape) not in (3, 4) or min(shape[2:]) < 3:
            return x, shape
        spatial, stride, pad = len(shape) - 2, self.random.choice((1, 2)), self.random.choice((0, 1))
        options = {"kernel_shape": [3] * spatial, "strides": [stride] * spatial, "pads": [pad] * 2 * spatial}
        sizes = [(size + 2 * pad - 3) // stride + 1 for size in shape[2:]]
        if self.random.random() < 0.4:
            return self.node(self.random.choice(("MaxPool", "AveragePool")), x, **options), [*shape[:2], *sizes]
        groups = self.random.choice([count for count in (1, 1, 2, shape[1]) if shape[1] % count == 0])
        filters = groups * self.random.choice((1, 3, 16))
        weights = self.leaf([filters, shape[1] // groups, *options["kernel_shape"]], 0.3 / shape[1] ** 0.5)
        return self.node("Conv", x, weights, group=groups, **options), [shape[0], filters, *sizes]

    def model(self, shapes):
        """With those outputs, and its inputs."""
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return model, {declared.name: self.feeds[declared.name] for declared in self.inputs}


def random_model(seed, steps=9):
    """A model and its inputs."""
    g = Generator(seed)
    shape = [MOST_CELLS]
    while math.prod(shape) > MOST_CELLS // 4:
        shape = [g.random.choice(SIZES) for _ in range(g.random.randint(1, 4))]
    g.pool.append((g.feed(g.numbers.standard_normal(shape).astype(np.float32)), shape))
    moves = [g.unary, g.binary, g.binary, g.matmul, g.matmul, g.gram, g.transpose, g.reshape, g.reduce, g.softmax]
    moves += [g.normalise, g.cut, g.pad, g.concat, g.gather, g.window, g.window]
    while len(g.pool) <= steps:
        sizes = len(g.nodes), len(g.initializers), len(g.inputs)
        x, shape = g.pool[-1] if g.random.random() < 0.8 else g.random.choice(g.pool)
        made = g.random.choice(moves)(x, shape)
        if math.prod(made[1]) > MOST_CELLS:
            del g.nodes[sizes[0] :], g.initializers[sizes[1] :], g.inputs[sizes[2] :]
        elif made[0] != x:
            g.pool.append(made)
    kept = dict([g.pool[-1], *g.random.sample(g.pool[1:], g.random.randrange(3))])
    return g.model(kept)


def run_onnxruntime(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model if isinstance(model, str) else model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))
