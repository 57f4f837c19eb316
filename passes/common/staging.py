"""How a GPU's staged product moves each operand to shared memory.

The scheduler, a kernel's label and the generator all read this one account, so they cannot disagree.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import gcd, prod

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Apply, Body, Const, Dot, Load, Scatter, Stage, indices, inputs, reachable
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis, names_in, unflatten
from ocannlc.formats.ir.indexing.layout import Layout
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Tiling
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK, SharedTile, shared_tile, sides, staged_types
from ocannlc.formats.targets.matrix import in_type
from ocannlc.passes.common.stages import with_replaced

# The axis that runs across the neighbours that a thread fetches together.
_MEMBER = AxisName("member")

Homes = Mapping[Ref, tuple[Shape, Layout]]
"""The tensors in the device's memory, which is all of them but scratch."""


@frozen
class Operand:
    """A thread fetches `width` neighbours at a time, along the terms or else along the rows or columns."""

    tile: SharedTile
    along_terms: bool
    width: int
    # Whether `cp.async` moves it, and whether `ldmatrix` reads it.
    is_async: bool
    by_ldmatrix: bool


@frozen
class Part:
    """What a task runs of a stage: the extent of each axis, and where some of them start."""

    extents: Mapping[AxisName, int]
    origins: Mapping[AxisName, Index]


def lag_of(blocking: Blocking) -> int:
    """How many turns' products may still run when the next turn starts. Each keeps a buffer from being filled."""
    return int(blocking.reads_shared and blocking.buffers > 3 and blocking.pieces == 1)


def generation(gpu: Gpu) -> int:
    """The number in an NVIDIA architecture's name."""
    return int("".join(filter(str.isdigit, gpu.arch)) or 0)


def has_async_copies(gpu: Gpu) -> bool:
    return gpu.backend == "cuda" and generation(gpu) >= 80


def takes_ballots(stage: Stage, tiling: Tiling, blocking: Blocking, gpu: Gpu) -> bool:
    """Whether a warp finds its terms of a scatter by votes. That needs one warp across, and one row for each term."""
    if not (isinstance(scatter := stage.reduce, Scatter) and gpu.backend == "cuda" and blocking.across == gpu.warp):
        return False
    return prod(scatter.extents) > 1 and stage.varies[scatter.into].isdisjoint(tiling.across)


def as_staged(stage: Stage, tiling: Tiling, blocking: Blocking) -> Stage:
    """The stage with the operand of the rows first, and both in the types that shared memory holds."""
    is_in_order = stage.reduce and sides(stage, tiling) == stage.reduce.operands

    def converted(builder: BodyBuilder, dot: Dot) -> int:
        pairs = zip(dot.operands if is_in_order else dot.operands[::-1], staged_types(stage, blocking), strict=True)
        rows, columns = (in_type(builder, *pair) for pair in pairs)
        return builder.add(replace(dot, operands=(rows, columns)))

    return with_replaced(stage, Dot, converted)


def copied(body: Body, number: int) -> tuple[int, list[int]] | None:
    """If a step only gives a load or else zero: the load, and the conditions under which it is given."""
    conditions = []
    while isinstance(step := body[number], Apply) and step.function == "where":
        condition, number, otherwise = step.operands
        if not isinstance(fill := body[otherwise], Const) or any(fill.dtype.pack([fill.value])):
            return None
        conditions.append(condition)
    return (number, conditions) if isinstance(step, Load) else None


def limits_terms(stage: Stage) -> bool:
    """Whether a run-time limit varies along the terms. Otherwise it leaves a cell all of its terms or none."""
    limit = stage.limit
    return limit is not None and any(name.is_reduced for name in limit.index.names())


def _is_vector(address: Index, width: int) -> bool:
    """Whether the members of a group are neighbours, and the first is aligned to them all."""
    start = address.substitute({_MEMBER: ZERO})
    return address.stride(_MEMBER) == 1 and not any(n % width for n in (start.offset, *(n for _, n in start.terms)))


def _is_one_access(load: Load, homes: Homes, place: Mapping[AxisName, Index], width: int) -> bool:
    """Whether one vector under one guard gives a whole group."""
    (shape, layout), index = homes[load.tensor], [part.substitute(place) for part in load.index]
    guarded = ((part, size) for part, size in zip(index, shape, strict=True) if not part.is_within(size))
    together = all(_MEMBER not in part.names() or (_is_vector(part, width) and not n % width) for part, n in guarded)
    return width == 1 or (together and _is_vector(layout.address(index, shape), width))


def _operand(
    stage: Stage, side: int, tiling: Tiling, blocking: Blocking, part: Part, gpu: Gpu, homes: Homes
) -> Operand:
    assert stage.reduce
    body, root, extents = stage.body, stage.reduce.operands[side], part.extents
    dtype, sizes = body[root].dtype, (blocking.tile(tiling)[side], blocking.depth)
    runs = (tiling.down, tiling.across)[side], tuple(name for name in extents if name.is_reduced)
    lengths = [prod(extents[name] for name in run) for run in runs]
    loads = {n: s for n in reachable(body, [root]) if isinstance(s := body[n], Load) and s.tensor in homes}
    loads = {n: load for n, load in loads.items() if 0 not in homes[load.tensor][0]}

    def grouped(along_terms: bool, width: int) -> dict[AxisName, Index]:
        """The stage's axes at a member of a group."""
        run, position = runs[along_terms], axis("group", lengths[along_terms] // width) * width + axis(_MEMBER, width)
        place = {name: axis(name, extent) for name, extent in extents.items()}
        place.update(zip(run, unflatten(position, [extents[name] for name in run]), strict=True))
        return {name: index + part.origins.get(name, ZERO) for name, index in place.items()}

    def merit(way: tuple[bool, int]) -> tuple[int, ...]:
        """Wide accesses come first, and then those in which neighbouring threads touch neighbouring cells."""
        (along_terms, width), place = way, grouped(*way)
        fastest = [name for name in runs[along_terms] if extents[name] > 1][-1:]
        addresses = (homes[load.tensor][1].address(load.index, homes[load.tensor][0]) for load in loads.values())
        whole = width > 1 and any(_is_one_access(load, homes, place, width) for load in loads.values())
        coalesced = sum(address.stride(name) == 1 for address in addresses for name in fastest)
        return width if whole else 0, coalesced, -width

    ways = product((True, False), (n for n in (1, 2, 4, 8, 16) if n * dtype.size <= CHUNK))
    along_terms, width = max(((t, n) for t, n in ways if not gcd(sizes[t], lengths[t]) % n), key=merit)
    # A register tile reads whole chunks. If they cannot be terms, they are turned into rows or columns on the way.
    in_chunks = along_terms and not blocking.instruction and width * dtype.size == CHUNK
    terms_inner = along_terms if blocking.instruction else in_chunks
    tile = shared_tile(dtype, sizes[0], blocking, terms_inner, blocking.swizzled or in_chunks)
    is_async, may_copy = False, has_async_copies(gpu) and tile.planes == 1 and width * dtype.size >= 4
    if may_copy and (copy := copied(body, root)) and copy[0] in loads:
        place, tested = grouped(along_terms, width), [i for n in reachable(body, copy[1]) for i in indices(body[n])]
        tested += indices(stage.reduce) if limits_terms(stage) else ()
        # A looked-up position may differ between the members too.
        tested += (i for n in reachable(body, inputs(loads[copy[0]])) for i in indices(body[n]))
        alike = _MEMBER not in names_in(index.substitute(place) for index in tested)
        lands_whole = width == 1 or tile.terms_inner == along_terms
        is_async = alike and lands_whole and _is_one_access(loads[copy[0]], homes, place, width)
    in_registers = (unit := blocking.unit) is not None and not unit.reads_shared
    by_ldmatrix = in_registers and gpu.backend == "cuda" and (tile.terms_inner or dtype.size == 2)
    return Operand(tile, along_terms, width, is_async, by_ldmatrix)


def operands_of(staged: Stage, tiling: Tiling, blocking: Blocking, part: Part, gpu: Gpu, homes: Homes) -> list[Operand]:
    """How each operand of a stage from `as_staged` is moved."""
    return [_operand(staged, side, tiling, blocking, part, gpu, homes) for side in (0, 1)]
