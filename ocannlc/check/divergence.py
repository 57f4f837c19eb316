"""Finds the first tensor in which an object's own code departs from the reference evaluator.

The evaluator goes on from each value that the native call stored. So a tensor differs only by what happened since the
stored tensors that it was made from, however deep it lies.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import attrgetter

import numpy as np

from ocannlc.check.comparison import Tolerance, mismatch, rms_error
from ocannlc.check.rounded_operands import RoundedOperands
from ocannlc.check.tolerances import default_tolerance, quantizers_in, quantizes_operands
from ocannlc.formats.errors import CheckError, InputError, UnsupportedError, listed
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import specialised
from ocannlc.formats.ir.control.bodies import Final
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.graph import Graph
from ocannlc.formats.ir.objects import Kept
from ocannlc.formats.ir.origins import places_of
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.tensors.weights import Array
from ocannlc.runtime.compiled import CompiledProgram
from ocannlc.runtime.program import Program
from ocannlc.runtime.reference import Item, evaluate_item, items_of, reads
from ocannlc.runtime.reference.arithmetic import widened
from ocannlc.runtime.reference.control import NodeRunner

_ROUNDING_MARGIN = 32
"""How much more than NumPy a kernel may lose to rounding. It sums in longer chains, and approximates functions."""
_NARROW_RTOL = {dtype: 2.0 ** (1 - dtype.encoding.fraction_bits) for dtype in DType if dtype.is_narrow}
"""Two units in the last place, because a value near a tie may be rounded either way."""
_MOST_PLACES = 12
_ONE = Ref("1")
# One code that was rounded the other way changes a product by less than rounding all its terms to bf16 does.
_AFTER_A_FLIP = replace(default_tolerance(["bf16"]), precision="one step of a quantized model")
_LEAST_RMS_OF_ROUNDING = 0.01


@dataclass(frozen=True)
class Value:
    """A tensor in float64, and as it comes out when every step is rounded to its own type."""

    exact: Array
    rounded: Array

    @staticmethod
    def of(array: Array) -> "Value":
        return Value(widened(array), array)


def _evaluate_rounded(item: Item, tensors: Mapping[Ref, Array]) -> Array:
    if (
        isinstance(item, shaped.Node)
        and isinstance(operation := item.operation, shaped.Contract)
        and (operation.reduction, len(operation.operands), item.dtype.is_float) == ("sum", 1, True)
    ):
        # Only a product accumulates in its operands' type.
        product = replace(operation, operands=(*operation.operands, shaped.Access(_ONE, ())), combine="mul")
        item, tensors = replace(item, operation=product), {**tensors, _ONE: np.ones((), item.dtype.numpy)}
    return evaluate_item(item, tensors).astype(item.dtype.numpy, copy=False)


def _measured_noise(value: Value, rtol: float) -> float:
    """NumPy's own rounding, with a margin, in the cells that cancel too much for `rtol` to cover it."""
    if value.exact.dtype.kind != "f":
        return 0
    with np.errstate(all="ignore"):
        sizes, rounding = np.abs(value.exact), _ROUNDING_MARGIN * np.abs(widened(value.rounded) - value.exact)
    return float(np.max(rounding, where=np.isfinite(rounding) & (rounding > rtol * sizes), initial=0))


def _with_rounded_operands(value: Value, noise: float) -> Tolerance:
    """So much noise would excuse anything, so it bounds only the worst cell, and the rest are judged as a whole."""
    usual = default_tolerance(["int8"])
    atol = max(noise / 8, usual.rtol * float(np.nan_to_num(np.median(np.abs(value.exact)), posinf=0)))
    rms = max(2 * rms_error(value.rounded, value.exact), _LEAST_RMS_OF_ROUNDING)
    return replace(usual, atol=atol, rms=rms, precision="a product with an operand of 8 bits")


class _Call:
    """One native call, and the tensors of the object's source that it was seen to store."""

    def __init__(self, program: CompiledProgram, variant: int, inputs: Sequence[Array]) -> None:
        self.program, self.plan = program, program.unit.program.plans[variant]
        self.entry = entry = program.entry_for(variant, inputs)
        self.items = {item.name: item for item in items_of(entry)}
        self.weights = {weight.tensor: weight for weight in program.declared_weights}
        self.quantizers = quantizers_in(entry)
        rounding = entry.nodes if isinstance(entry, shaped.Entry) and quantizes_operands(program) else ()
        self.rounding = RoundedOperands(rounding, entry.inputs)
        self.leaf_names = {port.tensor: port.name for port in entry.inputs} | {
            weight.tensor: weight.name for weight in program.declared_weights if weight.name
        }
        # The call overwrites its state, and the reference must start from the same.
        self.before = {port.tensor: array for port, array in zip(entry.inputs, inputs, strict=True)} | {
            update.weight: program.read_weight(self.weights[update.weight]) for update in entry.updates
        }
        self.results = {("output", port.name): port.tensor for port in entry.outputs} | {
            ("weight", update.weight): update.tensor for update in entry.updates
        }
        self.seen: dict[Ref, list[tuple[Kept, Array]]] = defaultdict(list)
        # At the call's sizes, unlike those of the plan.
        self.in_order: list[Kept] = []
        # Those that later stages read. A result may instead be a copy, under another name.
        self.stored: dict[Ref, Array] = {}

    def tensor_of(self, kept: Kept) -> Ref | None:
        """The source's tensor that this stage holds, or None for one that lowering or scheduling made up."""
        item = self.items.get(kept.name)
        is_same = item is not None and (item.dtype, prod(item.shape)) == (kept.dtype, prod(kept.shape))
        return self.results.get((kept.space, kept.target), kept.name if is_same else None)

    def see(self, kept: Kept, values: Array) -> None:
        if tensor := self.tensor_of(kept):
            self.seen[tensor].append((kept, values))
            self.in_order.append(kept)
            if tensor == kept.name:
                self.stored[tensor] = values

    def leaf(self, name: Ref) -> Array:
        return self.before[name] if name in self.before else self.program.read_weight(self.weights[name])

    def retraced(self) -> Iterator[tuple[Ref, Value]]:
        """The leaves that were copied to results, and then each tensor as computed from the stored ones before it."""
        yield from ((name, Value.of(self.leaf(name))) for name in self.seen.keys() - self.items.keys())
        uses = Counter(name for item in self.items.values() for name in set(reads(item)))
        live: dict[Ref, Value] = {}
        for name, item in self.items.items():
            operands = {read: live.get(read) or Value.of(self.leaf(read)) for read in set(reads(item))}
            with np.errstate(all="ignore"):
                exact = evaluate_item(item, {read: value.exact for read, value in operands.items()})
                rounded = _evaluate_rounded(
                    item, self.rounding.for_node(name, {n: x.rounded for n, x in operands.items()})
                )
            yield name, (value := Value(exact, rounded))
            live[name] = Value.of(self.stored[name].reshape(item.shape)) if name in self.stored else value
            uses.subtract(operands.keys())
            for used in (name, *operands):
                if not uses[used]:
                    live.pop(used, None)

    def ancestry(self, tensor: Ref) -> tuple[list[Ref], list[Ref]]:
        """The unstored tensors that lead to it, nearest first, and the leaves and stored ones that they start from."""
        fused, met = [tensor], {tensor}
        sources: list[Ref] = []
        for reader in fused:
            for name in reads(self.items[reader]) if reader in self.items else ():
                if name not in met:
                    met.add(name)
                    (fused if name in self.items and name not in self.stored else sources).append(name)
        return fused[1:], sources

    def problems(self, tensor: Ref, value: Value, tolerance: Tolerance) -> Iterator[tuple[Kept, str]]:
        for kept, values in self.seen.get(tensor, ()):
            fused = self.ancestry(tensor)[0]
            dtypes = [kept.dtype, *(self.items[name].dtype for name in fused)]
            if values.size != value.exact.size:
                yield kept, f"{tensor}: it has {values.size} cells, and should have {value.exact.size}"
                continue
            got, rounded = values.reshape(value.exact.shape), value.rounded
            # Rounding alone may overflow, or decide a comparison.
            expected = np.where((got == rounded) | ((got != got) & (rounded != rounded)), widened(got), value.exact)
            rtol = max([tolerance.rtol, *(_NARROW_RTOL.get(dtype, 0) for dtype in dtypes)])
            allowed = Tolerance(rtol, tolerance.atol)
            noise = _measured_noise(value, rtol)
            if kept.dtype.is_float and got.size and not self.rounding.products.keys().isdisjoint((tensor, *fused)):
                allowed, noise = allowed if tolerance.is_given else _with_rounded_operands(value, noise), 0
            if not self.quantizers.isdisjoint((tensor, *fused)):
                wider = allowed if tolerance.is_given else max(allowed, _AFTER_A_FLIP, key=attrgetter("rtol"))
                allowed = replace(wider, has_codes=True)
            if problem := mismatch(tensor, got, expected, allowed, noise):
                yield kept, problem

    def describe(self, kept: Kept, problem: str, graph: Graph | None) -> list[str]:
        tensor, kernel = self.tensor_of(kept), self.plan.kernels[kept.kernel]
        assert tensor is not None
        fused, sources = self.ancestry(tensor)
        role = {
            "output": f", the output {kept.target},",
            "weight": f", the new value of {self.leaf_names.get(Ref(kept.target))},",
        }.get(kept.space, "")
        lines = [f"the first tensor to diverge is {tensor}{role} in the kernel {kernel.name}", problem]
        lines += [f"fused into it: {listed(fused)}"] if fused else []
        # A name of the user's says more than one of ours.
        names = [self.leaf_names.get(name, name) for name in sorted(sources, key=lambda s: s not in self.leaf_names)]
        lines += [f"computed from: {listed(names)}"] if names else []
        places = places_of([tensor, *fused], self.program.unit.origins)[:_MOST_PLACES]
        code = {node.origin.place: node.origin.code for node in graph.nodes} if graph else {}
        return lines + [f"at {place}: {code.get(place, '')}".rstrip(": ") for place in places]


class _Leaves(dict[Ref, Array]):
    """Tensors by name. Inputs and weights are fetched as they are read."""

    def __init__(self, leaf: Callable[[Ref], Array]) -> None:
        self.leaf = leaf

    def __missing__(self, name: Ref) -> Array:
        return self.leaf(name)


class _CallWithControl(_Call):
    """A loop or a branch counts as one step, so only the tensors outside every body are compared."""

    def __init__(self, program: CompiledProgram, variant: int, inputs: Sequence[Array]) -> None:
        super().__init__(program, variant, inputs)
        if not isinstance(self.entry, shaped.Entry):
            raise UnsupportedError("the object has control and no shaped source, so its tensors cannot be followed")
        self.exact = _Leaves(lambda name: widened(self.leaf(name)))
        self.runner = NodeRunner(self.entry, self.exact)
        self.nodes = self.runner.regions.order[None]
        self.items = {node.name: node for node in self.nodes}
        self.finals = {n.operation.carried: n.name for n in self.nodes if isinstance(n.operation, Final)}

    def tensor_of(self, kept: Kept) -> Ref | None:
        if kept.space == "working":
            return kept.name if kept.name in self.items and self.items[kept.name].dtype is kept.dtype else None
        if kept.space != "variable":
            return super().tensor_of(kept)
        return self.finals.get(kept.name, kept.name if kept.name in self.items else None)

    def see(self, kept: Kept, values: Array) -> None:
        if kept.space == "variable" and (tensor := self.tensor_of(kept)):
            values = self.stored[tensor] = values.view(self.items[tensor].dtype.numpy)
        super().see(kept, values)

    def retraced(self) -> Iterator[tuple[Ref, Value]]:
        yield from ((name, Value.of(self.leaf(name))) for name in self.seen.keys() - self.items.keys())
        rounded = _Leaves(self.leaf)
        for node in self.nodes:
            with np.errstate(all="ignore"):
                exact = self.runner.value_of(node, 0)
                if isinstance(node.operation, shaped.Plain):
                    operands = self.rounding.for_node(node.name, {name: rounded[name] for name in reads(node)})
                    value = Value(exact, _evaluate_rounded(specialised(node, self.runner.sizes), operands))
                else:
                    value = Value(exact, exact.astype(node.dtype.numpy))
            yield node.name, value
            if node.name in self.stored and self.stored[node.name].size == exact.size:
                value = Value.of(self.stored[node.name].reshape(exact.shape))
            self.exact[node.name], rounded[node.name] = value.exact, value.rounded


def checked_call(
    program: Program, inputs: Mapping[str, Array], tolerance: Tolerance, graph: Graph | None
) -> tuple[dict[str, Array], int]:
    """A call's results, and how many tensors were compared. `graph` is the model, if it is at hand."""
    assert isinstance(program, CompiledProgram)
    return checked_step_by_step(program, *program.bind(inputs), tolerance, graph)


def checked_step_by_step(
    program: CompiledProgram, variant: int, arrays: Sequence[Array], tolerance: Tolerance, graph: Graph | None = None
) -> tuple[dict[str, Array], int]:
    call = (_CallWithControl if program.entries[variant].has_control else _Call)(program, variant, arrays)
    if not call.plan.kept:
        raise InputError("the object does not say where its tensors are kept; compile it again")
    results: dict[str, Array] = {}
    found: dict[Kept, str] = {}
    # An index out of range may be the work of an earlier divergence, which then is the thing to report.
    faults: list[InputError] = []
    try:
        results = program.watch(variant, arrays, call.see)
    except InputError as fault:
        faults.append(fault)
    try:
        for name, value in call.retraced():
            found.update(call.problems(name, value, tolerance))
    except InputError:
        if not found:
            raise
    if found:
        first, *others = (kept for kept in call.in_order if kept in found)
        lines, later = call.describe(first, found[first], graph), [str(call.tensor_of(kept)) for kept in others]
        raise CheckError("\n  ".join(lines + ([f"later ones that diverge too: {listed(later)}"] if later else [])))
    if faults:
        raise CheckError(f"the object fails where the reference evaluator does not: {faults[0]}")
    return results, sum(map(len, call.seen.values()))
