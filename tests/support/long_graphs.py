"""Graphs that repeat one piece any number of times, each in a way that could make compiling superlinear."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ocannlc as oc


class Onnx:
    """Calling it adds a node. Arrays and lists among the inputs become initializers."""

    def __init__(self, **inputs):
        self.nodes, self.initializers = [], []
        self.inputs = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, shape) for n, shape in inputs.items()]

    def _name(self, value):
        if not isinstance(value, str):
            self.initializers.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.initializers)}"))
            return self.initializers[-1].name
        return value

    def __call__(self, operator, *inputs, **attributes):
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._name, inputs)), [name], **attributes))
        return name

    def model(self, *outputs):
        ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "long", self.inputs, ports, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def chain(shape, piece):
    """`piece(node, x, number)` gives the next `x`. It may also read the input `u`."""

    def build(count):
        node, x = Onnx(x=shape, u=shape), "x"
        for number in range(count):
            x = piece(node, x, number)
        return node.model(x)

    return build


def row(node, x, number):
    return node("Slice", x, [number], [number + 1], [0])


def shuffle(node, x, number):
    return node("Reshape", node("Transpose", x, perm=[2, 0, 1]), [6, 10, 14])


def concat_wide(count):
    node = Onnx(x=[256, 8])
    return node.model(node("Concat", *(node("Tanh", row(node, "x", n)) for n in reversed(range(count))), axis=0))


def concat_chain(count):
    node, x = Onnx(x=[1, 8], u=[256, 8]), "x"
    for number in range(count):
        x = node("Concat", x, row(node, "u", number), axis=0)
    return node.model(x)


def many_outputs(count):
    node = Onnx(x=[256, 8])
    shared = node("Tanh", "x")
    return node.model(*(node("Neg", row(node, shared, number)) for number in range(count)))


def wide_sum(count):
    node = Onnx(x=[256, 8])
    return node.model(node("Sum", *(row(node, "x", number) for number in range(count))))


def scatters(count):
    x, u = oc.input("x", "256,8"), oc.input("u", "8")
    for number in range(count):
        x = oc.scatter("r,c; c; => r,c", x, u * (number + 2), oc.cast(number, "i64"), along="r")
    return {"y": x}


SHAPE = [256, 8]
FAMILIES = {
    "shuffles": chain([6, 10, 14], shuffle),
    "shuffled_maps": chain([6, 10, 14], lambda node, x, n: node("Tanh", shuffle(node, x, n))),
    "shuffled_sums": chain([6, 10, 14], lambda node, x, n: node("Add", shuffle(node, x, n), "u")),
    "row_assignments": chain(SHAPE, lambda node, x, n: node("ScatterND", x, [[n]], row(node, "u", n))),
    "row_updates": chain(SHAPE, lambda node, x, n: node("ScatterND", x, [[n + 1]], node("Tanh", row(node, x, n)))),
    "cell_assignments": chain(
        SHAPE,
        lambda node, x, n: node(
            "ScatterND", x, [[[n, c] for c in range(2, 6)]], node("Slice", "u", [n, 0], [n + 1, 4])
        ),
    ),
    "scatters": scatters,
    "concat_wide": concat_wide,
    "concat_chain": concat_chain,
    "rolls": chain(
        SHAPE, lambda node, x, n: node("Concat", node("Slice", x, [3], [256]), node("Slice", x, [0], [3]), axis=0)
    ),
    "shifts": chain(SHAPE, lambda node, x, n: node("Slice", node("Pad", x, [1, 0, 0, 0]), [0], [256])),
    "reflections": chain(
        SHAPE, lambda node, x, n: node("Slice", node("Pad", x, [2, 0, 0, 0], mode="reflect"), [0], [256])
    ),
    "tiles": chain([30, 7], lambda node, x, n: node("Slice", node("Tile", x, [3, 1]), [1], [61], [0], [2])),
    "maps": chain(SHAPE, lambda node, x, n: node("Tanh", node("Mul", x, "u"))),
    "diamonds": chain(SHAPE, lambda node, x, n: node("Add", node("Tanh", x), node("Sigmoid", x))),
    "transposed_diamonds": chain([12, 12], lambda node, x, n: node("Sub", x, node("Transpose", node("Tanh", x)))),
    "softmaxes": chain(SHAPE, lambda node, x, n: node("Softmax", node("Add", x, "u"))),
    "many_outputs": many_outputs,
    "wide_sum": wide_sum,
}
