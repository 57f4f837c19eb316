"""A warp's share of a product: fragments of both operands go from shared memory into a matrix instruction."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Backend, Blocking
from ocannlc.formats.ir.indexing.index import ZERO, Index
from ocannlc.formats.ir.verifiers.gpu_legality import CHUNK
from ocannlc.formats.targets.matrix import CELL, LANE, Fragment, Instruction
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.access import Buffer
from ocannlc.passes.codegen.gpu.body import GpuBody
from ocannlc.passes.codegen.gpu.folding import exchanged
from ocannlc.passes.codegen.gpu.printer import Printer
from ocannlc.passes.codegen.gpu.staging import Spot, Staged

Names = Sequence[str]
Words = Sequence[Sequence[Sequence[Value]]]
"""An operand of the rows in registers: for each of the instruction's depths, and each fragment down, its words."""


@frozen
class Run:
    """The accumulators that a thread holds for neighbouring cells of a block's tile, from a row and a column on."""

    row: Index
    column: Index
    accumulators: Sequence[Value]


def _in_cuda(unit: Instruction, c: Names, a: Names, b: Names) -> str:
    sums, first = ptx.registers(0, len(c)), ptx.registers(len(c), len(a))
    second = ptx.registers(len(c) + len(a), len(b))
    outputs, operands = ", ".join(f'"+f"({x})' for x in c), ", ".join(f'"r"({x})' for x in (*a, *b))
    return f'asm volatile("{unit.spelling} {sums}, {first}, {second}, {sums};"\n    : {outputs} : {operands});'


def _in_hip(unit: Instruction, c: Names, a: Names, b: Names) -> str:
    half = "_Float16" if unit.types[0] is DType.F16 else "i16"
    kinds = (("words", "u32", len(a)), ("halves", half, len(a)), ("sums", "f32", len(c)))
    lines = [f"typedef {cell} {name} __attribute__((vector_size({4 * count})));" for name, cell, count in kinds]
    lines += (f"const words {name} = {{{', '.join(words)}}};" for name, words in (("a", a), ("b", b)))
    lines.append(f"sums c = {{{', '.join(c)}}};")
    # The last three would broadcast some lanes' operands to others.
    lines.append(f"c = {unit.spelling}((halves)a, (halves)b, c{', 0, 0, 0' if 'mfma' in unit.spelling else ''});")
    return "\n".join([*lines, *(f"{name} = c[{number}];" for number, name in enumerate(c))])


def _in_metal(unit: Instruction, c: Names, a: Names, b: Names) -> str:
    lines = [f"metal::simdgroup_matrix<{unit.spelling}, 8, 8> a, b;", "metal::simdgroup_matrix<f32, 8, 8> c;"]
    for cell, total in enumerate(c):
        for name, (word,) in (("a", a), ("b", b)):
            lines.append(f"{name}.thread_elements()[{cell}] = as_type<{unit.spelling}>((u16)({word} >> {16 * cell}));")
        lines.append(f"c.thread_elements()[{cell}] = {total};")
    lines.append("metal::simdgroup_multiply_accumulate(c, a, b, c);")
    return "\n".join([*lines, *(f"{name} = c.thread_elements()[{cell}];" for cell, name in enumerate(c))])


# How a dialect passes a sum by reference, and the body of a helper that takes sums and then the operands' words.
_SPELLINGS: dict[Backend, tuple[str, Callable[[Instruction, Names, Names, Names], str]]] = {
    "cuda": ("f32&", _in_cuda),
    "hip": ("f32&", _in_hip),
    "metal": ("thread f32&", _in_metal),
}


def _multiply(out: Printer, unit: Instruction, *groups: Sequence[Value]) -> None:
    reference, body = _SPELLINGS[unit.backend]
    c, a, b = ([f"{letter}{n}" for n in range(len(group))] for letter, group in zip("cab", groups, strict=True))
    parameters = ", ".join([*(f"{reference} {name}" for name in c), *(f"u32 {name}" for name in a + b)])
    name = out.helper(unit.name.replace(".", "_"), "void", parameters, body(unit, c, a, b))
    out.line(f"{name}({', '.join(value.text for group in groups for value in group)});")


def _spot(fragment: Fragment, lane: Index, cell: Index) -> Spot:
    return fragment.outer.substitute({LANE: lane, CELL: cell}), fragment.inner.substitute({LANE: lane, CELL: cell})


class WarpTile:
    """A warp's accumulators: `Tiling.rows` by `Tiling.vectors` fragments that lie side by side."""

    def __init__(self, body: GpuBody, blocking: Blocking, unit: Instruction) -> None:
        out, tiling = body.out, body.tiling
        self.out, self.unit, self.depth, self.lane = out, unit, blocking.depth, out.thread % unit.warp
        self.fragments: Sequence[Fragment] = unit.operands or ()
        self.counts, self.sizes = (tiling.rows, tiling.vectors), (unit.rows, unit.columns)
        warp = out.clamped(out.thread // unit.warp, blocking.down * blocking.across)
        self.starts = (
            warp // blocking.across * (tiling.rows * unit.rows),
            warp % blocking.across * (tiling.vectors * unit.columns),
        )
        self.sums = {
            (row, column): [out.variable(body.neutral()) for _ in range(unit.sums.cells)]
            for row in range(tiling.rows)
            for column in range(tiling.vectors)
        }

    def _by_ldmatrix(self, side: int, staged: Staged, buffer: Buffer, term: int) -> Iterator[Value]:
        """Each register of a fragment is one matrix, and starts where the first lane's cells do."""
        fragment, packed = self.fragments[side], 4 // staged.tile.dtype.size
        each, terms_inner = fragment.cells // packed, staged.tile.terms_inner
        for first in range(0, total := self.counts[side] * each, 4):
            count = min(total - first, 4)
            matrix, line = self.lane // 8 % count + first, self.lane % 8
            outer, inner = _spot(fragment, ZERO, matrix % each * packed)
            outer += self.starts[side] + matrix // each * self.sizes[side]
            outer, inner = (outer + line, inner) if terms_inner else (outer, inner + line)
            address = staged.address(outer, inner + term)
            pointer = f"{buffer.pointer} + {self.out.index(address)}"
            yield from ptx.load_matrices(self.out, pointer, count, not terms_inner)

    def _by_cells(self, side: int, staged: Staged, buffer: Buffer, term: int) -> Iterator[Value]:
        out, fragment, size = self.out, self.fragments[side], staged.tile.dtype.size
        spots = [_spot(fragment, self.lane, ZERO + cell) for cell in range(fragment.cells)]
        for number in range(self.counts[side]):
            start = self.starts[side] + number * self.sizes[side]
            cells = buffer.load([staged.address(start + outer, inner + term) for outer, inner in spots])
            for first in range(0, len(cells), 4 // size):
                parts = (f"(u32){cell} << {8 * size * n}" for n, cell in enumerate(cells[first : first + 4 // size]))
                yield out.now(DType.U32, " | ".join(parts) if size < 4 else out.builtin("bits_of", cells[first]))

    def _fragments(self, side: int, staged: Staged, buffer: Buffer, term: int) -> list[list[Value]]:
        words = list((self._by_ldmatrix if staged.operand.by_ldmatrix else self._by_cells)(side, staged, buffer, term))
        if self.unit.rounds:
            words = ptx.rounded_to_tf32(self.out, words)
        each = len(words) // self.counts[side]
        return [words[first : first + each] for first in range(0, len(words), each)]

    def accumulate(
        self, operands: Sequence[Staged], buffers: Sequence[Buffer], held: Sequence[Words] = (), *, afresh: bool = False
    ) -> None:
        """The rows' operand is the first, or its pieces are `held`. `afresh` promises that nothing was added yet."""
        for number, term in enumerate(range(0, self.depth, self.unit.depth)):
            a = held[0][number] if held else self._fragments(0, operands[0], buffers[0], term)
            b = self._fragments(1, operands[-1], buffers[-1], term)
            for (row, column), sums in self.sums.items():
                _multiply(self.out, self.unit, sums, a[row], b[column])

    def settle(self, pending: int) -> None:
        """Waits until at most the last so many products are unfinished. A warp's own instruction ends at once."""

    def by_rows(self) -> list[list[Value]]:
        """The accumulators of a lane that has two rows of each fragment, and two columns."""
        rows, columns = map(range, self.counts)
        return [[x for n in columns for x in self.sums[row, n][half : half + 2]] for row in rows for half in (0, 2)]

    def _widened(self, left: Run, right: Run) -> Run:
        """Neighbouring lanes trade halves of two fragments, so that four lanes fill a sector with 16-bit cells."""
        out, odd, own, traded = self.out, self.lane % 2, [], []
        is_odd = out.let(DType.BOOL, f"{out.index(odd)} != 0")
        for first, second in zip(left.accumulators, right.accumulators, strict=True):
            other = exchanged(out, out.now(DType.F32, f"{is_odd} ? {first} : {second}"), 1)
            own.append(out.now(DType.F32, f"{is_odd} ? {other} : {first}"))
            traded.append(out.now(DType.F32, f"{is_odd} ? {second} : {other}"))
        start = left.column - self.lane % 4 * 2
        return Run(left.row, start + odd * self.unit.columns + self.lane % 4 // 2 * 4, own + traded)

    def runs(self) -> Iterator[Run]:
        """Row by row."""
        spots = [_spot(self.unit.sums, self.lane, ZERO + cell) for cell in range(self.unit.sums.cells)]
        width = 2 if spots[1] == (spots[0][0], spots[0][1] + 1) else 1
        for row, cell in product(range(self.counts[0]), range(0, len(spots), width)):
            top, left = self.starts[0] + row * self.sizes[0] + spots[cell][0], self.starts[1] + spots[cell][1]
            runs = [
                Run(top, left + n * self.sizes[1], self.sums[row, n][cell : cell + width])
                for n in range(self.counts[1])
            ]
            widens = self.unit.backend == "cuda" and len(runs) % 2 == 0
            yield from map(self._widened, runs[::2], runs[1::2]) if widens else runs


class GroupTile(WarpTile):
    """The accumulators of a group of warps, whose instruction reads shared memory itself and runs in the background.

    The instruction rounds towards zero, which would show in a long sum of f32. So with split operands each turn starts
    from nothing, takes its smallest products first, and is then added to the accumulators.
    """

    _running: dict[tuple[int, int], list[Value]]

    def _descriptor(self, staged: Staged, buffer: Buffer, outer: Index, term: int, plane: int) -> str:
        """The matrix that starts at a row or column and a term. The hardware swizzles the addresses within it."""
        tile, phases = staged.tile, staged.tile.swizzle[1]
        line, along = (outer, ZERO + term) if tile.terms_inner else (ZERO + term, outer)
        slab_cells = phases * CHUNK // tile.dtype.size
        start = (along // slab_cells * tile.lines + line) * slab_cells + along % slab_cells + plane * tile.plane_cells
        chunks = self.out.index(start // (CHUNK // tile.dtype.size))
        return ptx.descriptor(self.out, buffer.pointer, chunks, phases * CHUNK, tile.lines)

    def accumulate(
        self, operands: Sequence[Staged], buffers: Sequence[Buffer], held: Sequence[Words] = (), *, afresh: bool = False
    ) -> None:
        """It only starts the instructions. `settle` waits for them."""
        out, unit, transposed = self.out, self.unit, [not staged.tile.terms_inner for staged in operands]
        self._running, zero = self.sums, out.constant(DType.F32, 0)
        if unit.pieces > 1 and not afresh:
            self._running, afresh = {at: [out.variable(zero) for _ in sums] for at, sums in self.sums.items()}, True
        ptx.begin_products(out)
        steps = product(unit.pairs, range(0, self.depth, unit.depth))
        for (number, (pieces, term)), row in product(enumerate(steps), range(self.counts[0])):
            starts = [ZERO] if held else [self.starts[0] + row * self.sizes[0], ZERO]
            sides = zip(operands, buffers, starts, pieces[-len(operands) :], strict=True)
            matrices = [self._descriptor(staged, buffer, start, term, plane) for staged, buffer, start, plane in sides]
            sums = [total for column in range(self.counts[1]) for total in self._running[row, column]]
            words, keeps = held[pieces[0]][term // unit.depth][row] if held else (), bool(number) or not afresh
            ptx.multiply_shared(out, unit.spelling, sums, matrices, transposed, words, keeps=keeps)
        ptx.commit_products(out)

    def settle(self, pending: int) -> None:
        running = list(chain(*self._running.values()))
        ptx.wait_for_products(self.out, pending, running)
        if self._running is not self.sums:
            assert not pending
            for total, part in zip(chain(*self.sums.values()), running, strict=True):
                self.out.line(f"{total} += {part};")


def tile_for(body: GpuBody, blocking: Blocking, unit: Instruction) -> WarpTile:
    return (GroupTile if unit.reads_shared else WarpTile)(body, blocking, unit)
