"""How a product with a `Blocking.depth` passes its operands through shared memory, and what that needs.

The scheduler, the verifier, the label and the generator all read this one account, so they cannot disagree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import gcd, prod

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import (
    Apply,
    Body,
    Const,
    Dot,
    Load,
    Stage,
    Step,
    dependencies,
    indices,
    inputs,
    reachable,
)
from ocannlc.formats.ir.axes import GRID, RESULT, AxisName
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking, Gpu
from ocannlc.formats.ir.index import ZERO, Index, axis, names_in, unflatten
from ocannlc.formats.ir.layout import Layout, row_major
from ocannlc.formats.ir.program import Shape
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Tiling
from ocannlc.formats.targets.matrix import INSTRUCTIONS, Instruction, in_type, takes

CHUNK = 16
"""The bytes of the widest load, and of one row of an `ldmatrix`."""
BANK_CHUNKS = 8
MOST_BUFFERS = 8
MOST_SUMS = 256
_MEMBER = AxisName("member")

Homes = Mapping[Ref, tuple[Shape, Layout]]
"""The tensors in the device's memory, which is all of them but scratch."""


def homes_of(program: Scheduled, entry: Entry) -> Homes:
    homes = {w.tensor: (w.shape, layout) for w, layout in zip(program.weights, program.layouts, strict=True)}
    homes |= {port.tensor: (port.shape, row_major(len(port.shape))) for port in entry.inputs}
    kept = (nest for _, nest in entry.nests() if nest.storage.space != "scratch")
    return homes | {nest.stage.name: (nest.stage.shape, nest.storage.layout) for nest in kept}


@frozen
class Tile:
    """One operand's cells in one buffer: `outer` rows or columns of the result, by `depth` terms."""

    dtype: DType
    outer: int
    depth: int
    terms_inner: bool
    swizzled: bool

    @property
    def chunks(self) -> int:
        """From one line to the next. An odd number of them spreads eight lines over all the banks."""
        used = -(-(self.depth if self.terms_inner else self.outer) * self.dtype.size // CHUNK)
        return used if self.swizzled else used | 1

    @property
    def swizzle(self) -> tuple[int, int]:
        """`period` and `phases`: in a line, chunk `c` is kept at `c ^ line // period % phases`."""
        phases = gcd(self.chunks, BANK_CHUNKS)
        return BANK_CHUNKS // phases, phases

    @property
    def bytes(self) -> int:
        return (self.outer if self.terms_inner else self.depth) * self.chunks * CHUNK


@frozen
class Operand:
    """A thread fetches `width` neighbours at a time, along the terms or else along the rows or columns."""

    tile: Tile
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


def instruction_of(blocking: Blocking) -> Instruction | None:
    return INSTRUCTIONS[blocking.instruction] if blocking.instruction else None


def block_tile(tiling: Tiling, blocking: Blocking) -> tuple[int, int]:
    """The rows and columns of the result that a block computes at a time."""
    unit = instruction_of(blocking)
    rows, columns = (unit.rows, unit.columns) if unit else (1, blocking.width)
    return blocking.down * tiling.rows * rows, blocking.across * tiling.vectors * columns


def block_threads(blocking: Blocking) -> int:
    unit = instruction_of(blocking)
    return blocking.down * blocking.across * (unit.warp if unit else 1)


def sides(stage: Stage, tiling: Tiling) -> tuple[int, int] | None:
    """The operand that is the same for every column, and the one that is the same for every row."""
    if not stage.dot:
        return None
    varies, (one, other) = dependencies(stage.body), stage.dot.operands
    for first, second in ((one, other), (other, one)):
        if varies[first].isdisjoint(tiling.across) and varies[second].isdisjoint(tiling.down):
            return first, second
    return None


def _staged_types(stage: Stage, blocking: Blocking) -> tuple[DType, DType]:
    assert stage.reduce
    unit = instruction_of(blocking)
    return unit.types if unit else (stage.reduce.dtype, stage.reduce.dtype)


def shared_bytes(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """For every buffer of both operands, however they lie in memory."""
    orders = (False, True) if blocking.instruction else (False,)
    return blocking.buffers * sum(
        max(Tile(dtype, outer, blocking.depth, order, blocking.swizzled).bytes for order in orders)
        for dtype, outer in zip(_staged_types(stage, blocking), block_tile(tiling, blocking), strict=True)
    )


def _sums(tiling: Tiling, blocking: Blocking) -> int:
    return prod(block_tile(tiling, blocking)) // block_threads(blocking)


def registers(stage: Stage, tiling: Tiling, blocking: Blocking) -> int:
    """An estimate of a thread's 32-bit registers: sums, operands, loads on their way to a buffer, and addresses."""
    types, unit, threads = _staged_types(stage, blocking), instruction_of(blocking), block_threads(blocking)
    cells = (unit.operands[0].cells, unit.operands[1].cells) if unit else (1, blocking.width)
    held = (tiling.rows * cells[0] + tiling.vectors * cells[1]) * types[0].size
    varies, moving = dependencies(stage.body), 0
    for operand, outer in zip(sides(stage, tiling) or (), block_tile(tiling, blocking), strict=False):
        loads = (n for n in reachable(stage.body, [operand]) if isinstance(stage.body[n], Load))
        size = sum(stage.body[n].dtype.size for n in loads if varies[n] == varies[operand])
        moving += -(-outer * blocking.depth // threads) * max(size, types[0].size)
    return _sums(tiling, blocking) * (2 if types[0].size == 8 else 1) + (held + moving) // 4 + 32


def product_problem(stage: Stage, tiling: Tiling, blocking: Blocking, gpu: Gpu) -> str | None:
    """Why a stage cannot be run with a blocking that has a depth."""
    reduce = stage.reduce
    if not isinstance(reduce, Dot) or reduce.arithmetic.is_narrow:
        return "only a sum of products in 32 bits or more is staged"
    if any(not name.is_result for name in tiling.across + tiling.down) or not (operands := sides(stage, tiling)):
        return "a staged product needs one operand that its columns share, and one that its rows share"
    limited = reduce.limit.index.names() if reduce.limit else set()
    if any(name.is_reduced for name in limited) and not limited.isdisjoint(tiling.across + tiling.down):
        return "its limit differs between the cells that share a term"
    if min(blocking.across, blocking.down, blocking.depth, tiling.rows, tiling.vectors) < 1:
        return "a staged product has at least one thread, one cell and one term"
    if not 1 <= blocking.buffers <= MOST_BUFFERS or blocking.width not in (1, 2, 4):
        return f"a staged product has 1 to {MOST_BUFFERS} buffers, and a width of 1, 2 or 4"
    if blocking.instruction:
        if not (unit := INSTRUCTIONS.get(blocking.instruction)) or not unit.runs_on(gpu):
            return f"{gpu.arch} has no instruction {blocking.instruction}"
        if not takes(unit, stage, operands):
            return f"{unit.name} cannot take its operands exactly"
        if blocking.depth % unit.depth or blocking.width != 1:
            return f"{unit.name} needs a depth that is a multiple of {unit.depth}, and a width of 1"
    if (threads := block_threads(blocking)) > gpu.most_threads:
        return f"it needs {threads} threads, and a block has at most {gpu.most_threads}"
    if _sums(tiling, blocking) > MOST_SUMS:
        return f"a thread keeps at most {MOST_SUMS} sums"
    if (needed := shared_bytes(stage, tiling, blocking)) > gpu.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and a block has {gpu.shared_bytes}"
    return None


def as_staged(stage: Stage, tiling: Tiling, blocking: Blocking) -> Stage:
    """With the operand of the rows first, and both in the types that shared memory holds."""
    builder, operands = BodyBuilder(), sides(stage, tiling)
    assert stage.reduce and operands
    order = 1 if operands == stage.reduce.operands else -1

    def rewrite(position: int, step: Step) -> int | None:
        if not isinstance(step, Dot):
            return None
        pairs = zip(step.operands[::order], _staged_types(stage, blocking), strict=True)
        rows, columns = (in_type(builder, *pair) for pair in pairs)
        return builder.add(replace(step, operands=(rows, columns)))

    return replace(stage, body=builder.finish(builder.copy(stage.body, {}, rewrite)))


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
    """Otherwise a limit leaves a cell all of its terms or none."""
    limit = stage.limit
    return limit is not None and any(name.is_reduced for name in limit.index.names())


def has_async_copies(gpu: Gpu) -> bool:
    return gpu.backend == "cuda" and int("".join(filter(str.isdigit, gpu.arch)) or 0) >= 80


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
    dtype, sizes = body[root].dtype, (block_tile(tiling, blocking)[side], blocking.depth)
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
        return whole * width, sum(address.stride(name) == 1 for address in addresses for name in fastest), -width

    ways = product((True, False), (n for n in (1, 2, 4, 8, 16) if n * dtype.size <= CHUNK))
    along_terms, width = max(((t, n) for t, n in ways if not gcd(sizes[t], lengths[t]) % n), key=merit)
    # A register tile reads neighbouring rows or columns of one term, so without an instruction those are innermost.
    tile = Tile(dtype, *sizes, bool(blocking.instruction) and along_terms, blocking.swizzled)
    is_async = False
    if has_async_copies(gpu) and (copy := copied(body, root)) and copy[0] in loads and width * dtype.size >= 4:
        place, tested = grouped(along_terms, width), [i for n in reachable(body, copy[1]) for i in indices(body[n])]
        tested += indices(stage.reduce) if limits_terms(stage) else ()
        # A looked-up position may differ between the members too.
        tested += (i for n in reachable(body, inputs(loads[copy[0]])) for i in indices(body[n]))
        alike = _MEMBER not in names_in(index.substitute(place) for index in tested)
        lands_whole = width == 1 or tile.terms_inner == along_terms
        is_async = alike and lands_whole and _is_one_access(loads[copy[0]], homes, place, width)
    by_ldmatrix = bool(blocking.instruction) and gpu.backend == "cuda" and (tile.terms_inner or dtype.size == 2)
    return Operand(tile, along_terms, width, is_async, by_ldmatrix)


def operands_of(staged: Stage, tiling: Tiling, blocking: Blocking, part: Part, gpu: Gpu, homes: Homes) -> list[Operand]:
    """How each operand of a stage from `as_staged` is moved."""
    return [_operand(staged, side, tiling, blocking, part, gpu, homes) for side in (0, 1)]


def _parts(kernel: Kernel, nest: Nest) -> Iterator[Part]:
    """A short last tile of the grid has code of its own."""
    choices = [
        [(tile, axis(GRID.axis(n), extent // tile) * tile), (extent % tile, ZERO + extent // tile * tile)]
        for n, (extent, tile) in enumerate(kernel.grid)
    ]
    names = [RESULT.axis(bound) for bound in nest.bound]
    for chosen in product(*choices):
        extents = nest.stage.extents | {name: size for name, (size, _) in zip(names, chosen, strict=True)}
        if all(extents.values()):
            yield Part(extents, {name: origin for name, (_, origin) in zip(names, chosen, strict=True)})


def product_label(kernel: Kernel, nest: Nest, gpu: Gpu, homes: Homes) -> str:
    """The arithmetic, a block's rows, columns and terms, and the instructions that move the operands."""
    tiling, blocking = nest.tiling, nest.blocking
    assert blocking and nest.stage.reduce
    unit, dtype, staged = instruction_of(blocking), nest.stage.reduce.dtype, as_staged(nest.stage, tiling, blocking)
    operands = [o for part in _parts(kernel, nest) for o in operands_of(staged, tiling, blocking, part, gpu, homes)]
    words = [unit.label(gpu.arch) if unit else f"{'fma' if dtype.is_float else 'mul+add'}.{dtype}"]
    words.append("x".join(map(str, (*block_tile(tiling, blocking), blocking.depth))))
    words += ["ldmatrix"] * any(operand.by_ldmatrix for operand in operands)
    words += ["cp.async"] * any(operand.is_async for operand in operands)
    return " ".join(words)
