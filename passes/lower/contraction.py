"""Lowers a contraction, which may scatter into its result, to a stage in which each cell gathers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import gcd, inf, prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Limit
from ocannlc.formats.ir.body import BodyBuilder, Guard
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import neutral
from ocannlc.formats.ir.indexing.axes import LOOP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Axis, Index, Quotient, axes, axis, named, names_in
from ocannlc.formats.ir.indexing.symbolic import is_free, largest, typical
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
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

    def reads(self, contract: Contract) -> list[Access]:
        return [Access(r.tensor, tuple(index.substitute(self.loops) for index in r.index)) for r in contract.operands]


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
        multiple, stride = (gap + axis(name, extent) * scale) * (1 if scale >= 0 else -1), abs(scale)
        saving = typical(extent) + is_free(extent)
        yield saving, saving, name, ({name: multiple // stride}, [(multiple % stride, 1), (multiple // stride, extent)])
        for tap, width, _ in free if not is_free(stride) and stride > 1 else ():
            if (sign := -(multiple.stride(tap) or 0)) in (1, -1):
                # Of a strided window's taps, only every `stride`th reaches a given cell, so visit just those.
                reach, turns = multiple * sign + axis(tap, width), -(-width // stride)
                values = {
                    name: (reach // stride - axis(tap, turns)) * sign,
                    tap: axis(tap, turns) * stride + reach % stride,
                }
                fewer_taps = max(typical(width), 1) / max(typical(turns), 1)
                yield saving * fewer_taps, saving, name, (values, [(values[name], extent), (values[tap], width)])


def _with_groups_as_loops(contract: Contract) -> Contract:
    """A grouped convolution's gradient writes at `filter // size`. With that as a loop, cells skip other groups."""
    for atom in (atom for subscript in contract.result for atom in subscript.atoms()):
        if isinstance(atom, Quotient) and (loop := atom.of.sole_axis()) and loop.extent % atom.by == 0:
            group = axis(RESULT.axis(len(contract.loops)), groups := loop.extent // atom.by)
            extents = (atom.by if n == loop.name.number else extent for n, extent in enumerate(contract.loops))
            split = with_loops(contract, (*extents, groups), {loop.name: group * atom.by + axis(loop.name, atom.by)})
            return _with_groups_as_loops(split)
    return contract


def _is_dot(contract: Contract) -> bool:
    return len(contract.operands) == 2 and (contract.combine, contract.reduction) == ("mul", "sum")


def _invert(contract: Contract, shape: Shape) -> Gathering:
    """Solve each of the result's subscripts for a loop. The loops left over are reduced."""
    loops = named(RESULT, axes(LOOP, contract.loops))
    of_data = names_in(index.substitute(loops) for index in contract.operands[0].index)
    taps = names_in(loops.values()) - of_data if _is_dot(contract) else set()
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
    # A window whose stride and dilation share a factor reads only every so many cells.
    steps = [gcd(*(1 if is_free(scale) else scale for _, scale in index.terms)) or 1 for index in access.index]
    padded = tuple(largest((high - low) // step + 1, 0) for low, high, step in zip(lows, highs, steps, strict=True))
    body, places = BodyBuilder(), zip(axes(RESULT, padded), steps, lows, strict=True)
    cell = stages.load(body, access.tensor, [place * step + low for place, step, low in places])
    name = stages.add(stages.fresh(f"{access.tensor}_padded"), padded, body, cell)
    return Access(
        name, tuple((index - low) // step for index, low, step in zip(access.index, lows, steps, strict=True))
    )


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


def _bounds(stages: Stages, read: Access) -> list[Guard]:
    return list(zip(read.index, stages.types[read.tensor].shape, strict=True))


def _guarded_sum(stages: Stages, node: Node, contract: Contract, reads: Sequence[Access], gathering: Gathering) -> Sum:
    """The terms of each cell, without those where a guard fails or a read lies outside its tensor."""
    identity, guards = neutral(contract.reduction, node.dtype), gathering.guards
    # A load outside its tensor is zero already, which is all that a plain sum needs.
    if len(reads) == 2 or identity != 0:
        guards = guards + [guard for read in reads for guard in _bounds(stages, read)]
    guards = [(index, extent) for index, extent in guards if not index.is_within(extent)]

    def terms(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> tuple[int, ...]:
        at = named(RESULT, cell) | named(REDUCED, point)
        factors = [stages.read(body, read, at) for read in reads]
        if _is_dot(contract) and not guards:
            return tuple(factors)
        term = body.apply(contract.combine, *factors) if len(factors) == 2 else factors[0]
        here = [(index.substitute(at), extent) for index, extent in guards]
        return (body.guarded(here, term, body.const(node.dtype, identity)),)

    def limit(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> Limit:
        assert contract.limit
        index = contract.limit.index.substitute(gathering.loops).substitute(named(RESULT, cell) | named(REDUCED, point))
        return Limit(index, load_index(stages, body, Access(contract.limit.tensor, ()), {}))

    along_memory = _runs_along_memory(contract, reads)
    return Sum(contract.reduction, gathering.extents, terms, along_memory, limit if contract.limit else None)


def lower_contraction(stages: Stages, node: Node, contract: Contract) -> None:
    if not prod(contract.loops) or not all(stages.types[read.tensor].cells for read in contract.operands):
        body = BodyBuilder()
        stages.add(node.name, node.shape, body, body.const(node.dtype, neutral(contract.reduction, node.dtype)))
        return
    if _is_dot(contract) and not contract.limit:
        contract = _with_groups_as_loops(contract)
        if parts := by_phases(contract, node.shape):
            _lower_phases(stages, node, parts)
            return
    gathering = _invert(contract, node.shape)
    if gathering.guards and gathering.extents and (dense := _without_gaps(stages, node, contract)):
        for part in dense:
            lower_contraction(stages, *part)
        return
    reads = gathering.reads(contract)
    # Zeros around the data do a guard's work. Zeros around a kernel would carry the data's NaNs beyond it.
    gathering = replace(gathering, guards=[g for g in gathering.guards if g not in _bounds(stages, reads[0])])
    if _is_dot(contract) and gathering.extents and not gathering.guards:
        reads = [_zero_padded(stages, read) for read in reads]
    add_reduction(stages, node.name, node.shape, _guarded_sum(stages, node, contract, reads, gathering))


def transposed_kernel(node: Node) -> Ref | None:
    """The kernel of a transposed convolution in which some cells lack some taps, so that its data gets padded."""
    contract = node.operation
    if not (isinstance(contract, Contract) and _is_dot(contract) and node.dtype.is_float and not contract.limit):
        return None
    if not prod(contract.loops) or all(len(index.terms) < 2 for index in contract.result):
        return None
    gathering = _invert(contract, node.shape)
    data = gathering.reads(contract)[0]
    is_padded = gathering.extents and any(index in data.index for index, _ in gathering.guards)
    return contract.operands[1].tensor if is_padded else None


def lower_with_any_kernel(stages: Stages, node: Node, contract: Contract) -> None:
    """Lowers a transposed convolution whose kernel may hold a NaN or an infinity.

    Times the zeros around the data, that would reach cells which its tap misses. So such a call sums term by term:

        fast = dot(padded x, w)
        y    = where(w is finite, fast, sum of the terms that lie inside x)    no term is visited if w is finite
    """
    fast = replace(node, name=stages.fresh(f"{node.name}_fast"))
    lower_contraction(stages, fast, contract)
    kernel, gathering, body = contract.operands[1].tensor, _invert(contract, node.shape), BodyBuilder()

    def count_if_not_finite(body: BodyBuilder, cell: Sequence[Index], point: Sequence[Index]) -> tuple[int, ...]:
        finite = body.apply("lt", body.apply("abs", stages.load(body, kernel, point)), body.const(node.dtype, inf))
        return (body.apply("where", finite, body.const(DType.I64, 0), body.const(DType.I64, gathering.extents[0])),)

    largest = Sum("max", stages.types[kernel].shape, count_if_not_finite, along_memory=True)
    count = stages.load(body, add_reduction(stages, stages.fresh(f"{node.name}_redone"), (), largest), ())
    exact = _guarded_sum(stages, node, contract, gathering.reads(contract), gathering)
    exact = replace(exact, along_memory=False, limit=lambda body, cell, point: Limit(point[0], count))
    cell, is_finite = axes(RESULT, node.shape), body.apply("eq", count, body.const(DType.I64, 0))
    total = exact.step(body, cell, exact.extents, axes(REDUCED, exact.extents))
    stages.add(node.name, node.shape, body, body.apply("where", is_finite, stages.load(body, fast.name, cell), total))
