"""One rule for each shaped primitive."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from ocannlc.formats.ir import affine, shaped
from ocannlc.formats.ir.affine import NO_FAULT, Apply, Check, Const, IndexValue
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.control.statements import size_fault
from ocannlc.formats.ir.data import STREAM_BITS, STREAM_ROUNDS, STREAM_STEP, Drawn
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import MARKERS
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import ZERO, axes, flatten, names_in, unflatten
from ocannlc.formats.ir.indexing.symbolic import Formula
from ocannlc.formats.ir.program import Shape, TensorType, Weight, leaf_types
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.shaped import Node
from ocannlc.passes.common.dependence import downstream, upstream
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.lower.contraction import lower_contraction, lower_with_any_kernel, transposed_kernel
from ocannlc.passes.lower.lookups import lower_gather, lower_scatter, range_check
from ocannlc.passes.lower.roles import overwritten_by, widened_by

_CONCAT_FAN_IN = 8


def _may_not_be_finite(weight: Weight) -> bool:
    if not weight.dtype.is_float or isinstance(weight.data, Drawn):
        return False
    import numpy as np

    from ocannlc.formats.tensors.weights import values_of

    return weight.data is None or not np.isfinite(values_of(weight)).all()


def _with_doubtful_kernels(weights: Sequence[Weight], entry: shaped.Entry) -> set[Ref]:
    """The transposed convolutions whose kernels depend on an input, or on a weight that is not finite."""
    kernels = {node.name: kernel for node in entry.nodes if (kernel := transposed_kernel(node))}
    behind = upstream(entry.nodes, kernels.values())
    not_finite = [weight.tensor for weight in weights if weight.tensor in behind and _may_not_be_finite(weight)]
    doubtful = downstream(entry.nodes, [*not_finite, *(port.tensor for port in entry.inputs)])
    return {name for name, kernel in kernels.items() if kernel in doubtful}


class _Lowering:
    def __init__(self, weights: Sequence[Weight], entry: shaped.Entry) -> None:
        types = leaf_types(weights, entry.inputs)
        self.stages = Stages(types, Namer([*types, *(node.name for node in entry.nodes)]))
        self.checks: list[Check] = []
        self.checked: set[tuple[Ref, int, bool]] = set()
        self.constants: dict[Ref, Const] = {}
        # The weights, what is made of them alone, and caches with their new rows.
        self.stored = {weight.tensor for weight in weights}
        self.doubtful = _with_doubtful_kernels(weights, entry)

    def pointwise(self, body: BodyBuilder, node: Node, operation: shaped.Pointwise) -> int:
        operands = [self.stages.load(body, read.tensor, read.index) for read in operation.operands]
        if operation.function == "cast":
            return body.cast(operands[0], node.dtype)
        if operation.function == "bitcast":
            return body.add(Apply(node.dtype, "bitcast", (operands[0],)))
        if operation.function in MARKERS:
            return operands[0]
        exponent = self.constants.get(operation.operands[-1].tensor)
        if operation.function == "pow" and exponent and exponent.value in (-2, -1, 1, 2, 3, 4):
            power = operands[0]
            for _ in range(int(abs(exponent.value)) - 1):
                power = body.apply("mul", power, operands[0])
            return power if exponent.value > 0 else body.apply("div", body.const(node.dtype, 1), power)
        return body.apply(operation.function, *operands)

    def random(self, body: BodyBuilder, node: Node, operation: shaped.Random) -> int:
        def word(value: int) -> int:
            return body.const(DType.U64, value)

        bits = body.cast(body.add(IndexValue(flatten(axes(RESULT, node.shape), node.shape))), DType.U64)
        if operation.step:
            step = self.stages.load(body, operation.step, [ZERO] * len(self.stages.types[operation.step].shape))
            bits = body.apply("add", bits, body.apply("mul", body.cast(step, DType.U64), word(prod(node.shape))))
        bits = body.apply("add", body.apply("mul", bits, word(STREAM_STEP)), word(operation.key))
        for shift, multiplier in STREAM_ROUNDS:
            mixed = body.apply("xor", bits, body.apply("shr", bits, word(shift)))
            bits = body.apply("mul", mixed, word(multiplier))
        top = body.cast(body.apply("shr", bits, word(64 - STREAM_BITS)), DType.I32)
        return body.apply("mul", body.cast(top, DType.F32), body.const(DType.F32, 2.0**-STREAM_BITS))

    def check_indices(self, node: Node, lookup: shaped.Gather | shaped.Scatter, loops: Shape, extent: int) -> None:
        """Adds one check for all the lookups that take the same cells of the same indices into the same range."""
        indices = lookup.indices
        is_plain = all(index.sole_axis() or not index.terms for index in indices.index)
        cells = prod(loops[name.number] for name in names_in(indices.index))
        is_whole = is_plain and cells == self.stages.types[indices.tensor].cells
        key = indices.tensor if is_whole else node.name, extent, lookup.wrap
        if prod(loops) and key not in self.checked:
            self.checked.add(key)
            self.checks.append(range_check(self.stages, node, lookup, loops, extent))

    def require(self, body: BodyBuilder, node: Node, require: shaped.Require) -> int:
        test = BodyBuilder()
        holds, verdicts = self.stages.load(test, require.condition, ()), (NO_FAULT, 0)
        verdict = test.apply("where", holds, *(test.const(DType.I64, value) for value in verdicts))
        name = self.stages.add(self.stages.fresh(f"{node.name}_check"), (), test, verdict)
        self.checks.append(Check(name, require.message))
        return self.stages.load(body, require.source, axes(RESULT, node.shape))

    def measure(self, body: BodyBuilder, node: Node, measure: shaped.Measure) -> int:
        """Within a block, the size is known already."""
        test = BodyBuilder()
        found, fine = self.stages.load(test, measure.source, ()), test.const(DType.I64, NO_FAULT)
        reported = test.apply("max", found, test.const(DType.I64, NO_FAULT + 1))
        verdict = test.apply("where", test.apply("eq", found, test.const(DType.I64, measure.size)), fine, reported)
        name = self.stages.add(self.stages.fresh(f"{node.name}_check"), (), test, verdict)
        self.checks.append(Check(name, size_fault(measure.size, measure.origin)))
        return body.const(DType.I64, measure.size)

    def concat(self, body: BodyBuilder, node: Node, operands: Sequence[Ref], along: int) -> int:
        """Joins many operands as a tree, because every cell of a stage tests each of its operands."""
        stages = self.stages
        operands = [name for name in operands if stages.types[name].cells]
        if len(operands) > _CONCAT_FAN_IN:
            size, groups = -(-len(operands) // _CONCAT_FAN_IN), []
            for group in (operands[start : start + size] for start in range(0, len(operands), size)):
                length, inner = sum(stages.types[name].shape[along] for name in group), BodyBuilder()
                part = replace(node, shape=(*node.shape[:along], length, *node.shape[along + 1 :]))
                joined = self.concat(inner, part, group, along)
                groups.append(stages.add(stages.fresh(f"{node.name}_part"), part.shape, inner, joined))
            operands = groups
        cell, result = axes(RESULT, node.shape), None
        lengths = [stages.types[name].shape[along] for name in operands]
        for name, length, start in zip(operands, lengths, accumulate(lengths, initial=0), strict=False):
            piece = stages.load(body, name, (*cell[:along], cell[along] - start, *cell[along + 1 :]))
            result = piece if result is None else body.guarded([(cell[along] - start, length)], piece, result)
        assert result is not None
        return result

    def add(self, node: Node) -> None:
        stages, body, cell = self.stages, BodyBuilder(), axes(RESULT, node.shape)
        if self.stored.issuperset(shaped.operands(node.operation)) or overwritten_by(node) in self.stored:
            self.stored.add(node.name)
        if (narrow := widened_by(node, stages.types)) and narrow in self.stored:
            stages.types[node.name], stages.widenings[node.name] = TensorType(node.dtype, node.shape), narrow
            return
        operation = node.operation if prod(node.shape) else shaped.Constant(0)
        match operation:
            case shaped.Contract():
                lower = lower_with_any_kernel if node.name in self.doubtful else lower_contraction
                lower(stages, node, operation)
                return
            case shaped.Constant(Formula() as size):
                result = body.const(DType.I64, size)
            case shaped.Constant(value):
                result = body.const(node.dtype, value)
                self.constants[node.name] = Const(node.dtype, value)
            case shaped.Iota():
                result = body.cast(body.add(IndexValue(flatten(cell, node.shape))), node.dtype)
            case shaped.Random():
                result = self.random(body, node, operation)
            case shaped.Pointwise():
                result = self.pointwise(body, node, operation)
            case shaped.Gather():
                self.check_indices(node, operation, node.shape, operation.extent)
                result = lower_gather(stages, body, operation)
            case shaped.Scatter():
                self.check_indices(node, operation, operation.loops, node.shape[0])
                zeros = self.constants.get(operation.base) == Const(node.dtype, 0)
                result = lower_scatter(stages, body, node, operation, onto_zeros=zeros)
            case shaped.Require():
                result = self.require(body, node, operation)
            case shaped.Reshape(source) | shaped.Caveat(source):
                result = stages.load(body, source, unflatten(flatten(cell, node.shape), stages.types[source].shape))
            case shaped.Concat(operands, along):
                result = self.concat(body, node, operands, along)
            case shaped.Measure():
                result = self.measure(body, node, operation)
            case _:
                raise AssertionError("a block has no control")
        stages.add(node.name, node.shape, body, result)

    def copy(self, tensor: Ref) -> Ref:
        shape, body = self.stages.types[tensor].shape, BodyBuilder()
        cell = self.stages.load(body, tensor, axes(RESULT, shape))
        return self.stages.add(self.stages.fresh(f"{tensor}_out"), shape, body, cell)


def lower_entry(weights: Sequence[Weight], entry: shaped.Entry) -> affine.Entry:
    lowering = _Lowering(weights, entry)
    for node in entry.nodes:
        lowering.add(node)
    computed = {node.name for node in entry.nodes} - lowering.stages.widenings.keys()
    claims: Counter[Ref] = Counter()

    def own_stage(tensor: Ref) -> Ref:
        claims[tensor] += 1
        return tensor if tensor in computed and claims[tensor] == 1 else lowering.copy(tensor)

    outputs = tuple(replace(port, tensor=own_stage(port.tensor)) for port in entry.outputs)
    # A copy, so that readers of the new value need not wait for the update, unless that would undo a sparse write.
    scatters = {stage.name for stage in lowering.stages.made if stage.scatters}
    updates = tuple(
        replace(u, tensor=(own_stage if u.tensor in scatters else lowering.copy)(u.tensor)) for u in entry.updates
    )
    stages = tuple(lowering.stages.made)
    return affine.Entry(
        entry.name, entry.inputs, stages, outputs, updates, tuple(lowering.checks), entry.role, entry.requirements
    )
