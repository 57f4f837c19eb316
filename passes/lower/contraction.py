"""Lowers a contraction, which may scatter into its result, to a stage in which each cell gathers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Limit
from ocannlc.formats.ir.axes import LOOP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.body import BodyBuilder, Guard
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.index import ZERO, Axis, Index, Quotient, axes, axis, named, names_in
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.shaped import Access, Contract, Node
from ocannlc.passes.common.reductions import Sum, add_reduction
from ocannlc.passes.common.stages import Stages
from ocannlc.passes.lower.lookups import load_index
from ocannlc.passes.lower.phases import Phases, by_phases, with_loops


@frozen
class Gathering:
    """The contraction's loops in terms of the cell `i0`... and the reduced axes `k0`..., where `guards` hold."""

    loops: dict[AxisName, Index]
    extents: Shape
    guards: list[Guard]


Solution = tuple[dict[AxisName, Index], list[Guard]]


def _solutions(gap: Index, taps: Collection[AxisName]) -> Iterator[tuple[float, int, str, Solution]]:
    """Values of loops that make `gap` zero, and the guards under which they do.

    Each comes after the factor by which it cuts the points to visit, and what breaks a tie. A kernel's `taps` stay
    loops where they can, so that it is the data which is padded with zeros, and never the kernel.
    """
    free = [
        (atom.name, atom.extent, -scale)
        for atom, scale in gap.terms
        if isinstance(atom, Axis) and atom.name.kind is LOOP and gap.stride(atom.name) is not None
    ]
    yield 1, 0, "", ({}, [(gap, 1)])
    for name, extent, scale in [loop for loop in free if loop[0] not in taps] or free:
        multiple, stride = (gap + axis(name, extent) * scale) * (1 if scale > 0 else -1), abs(scale)
        yield extent, extent, name, ({name: multiple // stride}, [(multiple % stride, 1), (multiple // stride, extent)])
        for tap, width, _ in free if stride > 1 else ():
            if (sign := -(multiple.stride(tap) or 0)) in (1, -1):
                # Of a strided window's taps, only every `stride`th reaches a given cell, so visit just those.
                reach, turns = multiple * sign + axis(tap, width), -(-width // stride)
                values = {
                    name: (reach // stride - axis(tap, turns)) * sign,
                    tap: axis(tap, turns) * stride + reach % stride,
                }
                yield extent * width / turns, extent, name, (values, [(values[name], extent), (values[tap], width)])


def _with_groups_as_loops(contract: Contract) -> Contract:
    """A grouped convolution's gradient writes at `filter // size`. With that as a loop, cells skip other groups."""
    for atom in (atom for subscript in contract.result for atom in subscript.atoms()):
        if isinstance(atom, Quotient) and (loop := atom.of.sole_axis()) and loop.extent % atom.by == 0:
            group = axis(RESULT.axis(len(contract.loops)), groups := loop.extent // atom.by)
            extents = (atom.by if n == loop.name.number else extent for n, extent in enumerate(contract.loops))
            split = with_loops(contract, (*extents, groups), {loop.name: group * atom.by + axis(loop.name, atom.by)})
            return _with_groups_as_loops(split)
    return contract


def _invert(contract: Contract, shape: Shape, *, is_product: bool) -> Gathering:
    """Solve each of the result's subscripts for a loop. The loops left over are reduced."""
    loops = named(RESULT, axes(LOOP, contract.loops))
    of_data = names_in(index.substitute(loops) for index in contract.operands[0].index)
    taps = names_in(loops.values()) - of_data if is_product else set()
    guards: list[Guard] = []
    for subscript, cell in zip(contract.result, axes(RESULT, shape), strict=True):
        *_, (solved, needed) = max(_solutions(cell - subscript.substitute(loops), taps), key=lambda found: found[:3])
        guards = [(index.substitute(solved), size) for index, size in guards] + needed
        loops = {loop: index.substitute(solved) for loop, index in loops.items()}
    unsolved = {a.name: a.extent for index in loops.values() for a in index.atoms() if isinstance(a, Axis)}
    reduced = [name for n in range(len(contract.loops)) if (name := LOOP.axis(n)) in unsolved]
    extents = tuple(unsolved[name] for name in reduced)
    renamed = dict(zip(reduced, axes(REDUCED, extents), strict=True))
    return Gathering(
        {loop: index.substitute(renamed) for loop, index in loops.items()},
        extents,
        [(index.substitute(renamed), size) for index, size in guards if not index.is_within(size)],
    )


def _zero_padded(stages: Stages, access: Access) -> Access:
    """The same read from a copy with a border of zeros, so that a window's inner loop needs no guard."""
    shape = stages.types[access.tensor].shape
    if all(map(Index.is_within, access.index, shape)):
        return access
    lows, highs = zip(*(index.bounds() for index in access.index), strict=True)
    padded, body = tuple(high - low + 1 for low, high in zip(lows, highs, strict=True)), BodyBuilder()
    cell = stages.load(body, access.tensor, [i + low for i, low in zip(axes(RESULT, padded), lows, strict=True)])
    name = stages.add(stages.fresh(f"{access.tensor}_padded"), padded, body, cell)
    return Access(name, tuple(index - low for index, low in zip(access.index, lows, strict=True)))


def _runs_along_memory(contract: Contract, reads: Sequence[Access]) -> bool:
    """Whether this is a plain sum along its operands' last axes, and not a product of matrices.

    It counts axes, and never asks which of the result's a read uses: a batch of one leaves no trace in an index.
    """
    if len(reads) == 2 and any(len(read.index) != len(contract.loops) for read in reads):
        return False
    last = max((name for read in reads for name in names_in(read.index) if name.is_reduced), default="")
    return all(read.index and read.index[-1].stride(last) == 1 for read in reads)


def _without_gaps(stages: Stages, node: Node, contract: Contract) -> list[tuple[Node, Contract]]:
    """If strides or offsets leave cells unwritten: the contraction into the others alone, and their spreading out."""
    cell = list(axes(RESULT, node.shape))
    shape, packed = list(node.shape), list(contract.result)
    for dimension, index in enumerate(contract.result):
        match index.terms:
            case ((Axis(name, extent), _),) if index.is_within(shape[dimension]):
                shape[dimension], packed[dimension] = extent, axis(name, extent)
                cell[dimension] = index.substitute({name: axis(RESULT.axis(dimension), extent)})
            case () if index.is_within(shape[dimension]):
                shape[dimension], packed[dimension], cell[dimension] = 1, ZERO, index
    if tuple(shape) == node.shape:
        return []
    dense = replace(node, name=stages.fresh(f"{node.name}_dense"), shape=tuple(shape))
    spreading = Contract(dense.shape, tuple(cell), (Access(dense.name, axes(RESULT, shape)),), contract.reduction)
    return [(dense, replace(contract, result=tuple(packed))), (node, spreading)]


def _lower_phases(stages: Stages, node: Node, parts: Sequence[Phases]) -> None:
    body, loads = BodyBuilder(), []
    for part in parts:
        own = replace(node, name=stages.fresh(f"{node.name}_phases"), shape=part.shape)
        lower_contraction(stages, own, part.contract)
        loads.append(stages.load(body, own.name, part.cell))
    # Each cell lies in one part, and a load outside the other gives zero.
    stages.add(node.name, node.shape, body, body.apply("add", *loads) if len(loads) > 1 else loads[0])


def lower_contraction(stages: Stages, node: Node, contract: Contract) -> None:
    identity = neutral(contract.reduction, node.dtype)
    if not prod(contract.loops) or not all(stages.types[read.tensor].cells for read in contract.operands):
        body = BodyBuilder()
        stages.add(node.name, node.shape, body, body.const(node.dtype, identity))
        return
    is_product = len(contract.operands) == 2 and (contract.combine, contract.reduction) == ("mul", "sum")
    if is_product and not contract.limit:
        contract = _with_groups_as_loops(contract)
        if parts := by_phases(contract, node.shape):
            _lower_phases(stages, node, parts)
            return
    gathering = _invert(contract, node.shape, is_product=is_product)
    if gathering.guards and gathering.extents and (dense := _without_gaps(stages, node, contract)):
        for part in dense:
            lower_contraction(stages, *part)
        return
    reads = [
        Access(read.tensor, tuple(index.substitute(gathering.loops) for index in read.index))
        for read in contract.operands
    ]
    # Zeros around the data do a guard's work. Zeros around a kernel would carry the data's NaNs beyond it.
    edges = set(zip(reads[0].index, stages.types[reads[0].tensor].shape, strict=True))
    guards = [guard for guard in gathering.guards if guard not in edges]
    if is_product and gathering.extents and not guards:
        reads = [_zero_padded(stages, read) for read in reads]
    for read in reads:
        # A load outside its tensor is zero already, which is all that a plain sum needs.
        if len(reads) == 2 or identity != 0:
            guards += zip(read.index, stages.types[read.tensor].shape, strict=True)
    guards = [(index, extent) for index, extent in guards if not index.is_within(extent)]

    def terms(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> tuple[int, ...]:
        at = named(RESULT, cell) | named(REDUCED, point)
        factors = [stages.read(body, read, at) for read in reads]
        if is_product and not guards:
            return tuple(factors)
        term = body.apply(contract.combine, *factors) if len(factors) == 2 else factors[0]
        here = [(index.substitute(at), extent) for index, extent in guards]
        return (body.guarded(here, term, body.const(node.dtype, identity)),)

    total = Sum(contract.reduction, gathering.extents, terms, _runs_along_memory(contract, reads))
    if contract.limit:
        limited, bound = contract.limit.index.substitute(gathering.loops), Access(contract.limit.tensor, ())

        def limit(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> Limit:
            index = limited.substitute(named(RESULT, cell) | named(REDUCED, point))
            return Limit(index, load_index(stages, body, bound, {}))

        total = replace(total, limit=limit)
    add_reduction(stages, node.name, node.shape, total)
