"""Staged products with forced blockings, each beside what NumPy says it gives.

Every sum is exact in f32, in any order, so results must be equal.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ocannlc.formats.ir.affine import Dot, Limit, Load, Stage
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import axes
from ocannlc.formats.ir.indexing.layout import row_major
from ocannlc.formats.ir.program import Port
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel, Nest, Scheduled, Search, Storage, Tiling
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.ir.verifiers import legality
from ocannlc.passes.codegen import generate

F32, F16, BF16, E4M3, E5M2 = DType.F32, DType.F16, DType.BF16, DType.E4M3, DType.E5M2


@dataclass
class Plan:
    """A warp or a thread has `rows` by `vectors`."""

    blocking: Blocking
    rows: int = 1
    vectors: int = 1


ROWS, COLUMNS = (RESULT.axis(0),), (RESULT.axis(1),)


class Batch:
    """One entry with a kernel for each product, so that they all compile at once."""

    def __init__(self, gpu, seed=0):
        self.gpu, self.random = gpu, np.random.default_rng(seed)
        self.ports, self.inputs, self.kernels, self.expected = [], {}, [], {}
        self.body = BodyBuilder()

    def given(self, dtype, shape, index, values=None):
        """A new input: the step that loads it and widens it, and its values."""
        name = f"x{len(self.ports)}"
        values = self.random.integers(-3, 4, shape) if values is None else np.asarray(values)
        self.ports.append(Port(name, Ref(name), dtype, tuple(shape), ""))
        self.inputs[name] = values.astype(np.float64).astype(dtype.numpy)
        step = self.body.cast(self.body.add(Load(dtype, Ref(name), tuple(index))), dtype.widened)
        return step, self.inputs[name].astype(np.float64)

    def dot(self, first, second, extents, limit=None):
        return self.body.add(Dot(self.body.steps[first].dtype, (first, second), extents, limit=limit and Limit(*limit)))

    def nest(self, result, shape, plan, down, across, bound=(), space="output"):
        stage = Stage(Ref(f"y{len(self.kernels)}{space}"), shape, self.body.finish(result))
        self.body = BodyBuilder()
        tiling = Tiling(across, plan.vectors, down, plan.rows)
        return Nest(stage, bound, tiling, Storage(space, row_major(len(shape))), (), plan.blocking)

    def kernel(self, nests, expected, grid=()):
        name = nests[-1].stage.name
        self.kernels.append(Kernel(f"k_{name}", grid, tuple(nests), threads=nests[-1].blocking.threads))
        self.expected[name] = expected.astype(nests[-1].stage.dtype.numpy)

    def add(self, result, expected, plan, down=ROWS, across=COLUMNS):
        self.kernel([self.nest(result, expected.shape, plan, down, across)], expected)

    def matrices(self, types, sizes, transposed, values=(None, None)):
        """The steps and values of rows by terms, and of terms by columns."""
        (m, n, k), (i, j), (t,) = sizes, axes(RESULT, sizes[:2]), axes(REDUCED, sizes[2:])
        for dtype, shape, index, flip, cells in zip(
            types, ((m, k), (k, n)), ((i, t), (t, j)), transposed, values, strict=True
        ):
            order = -1 if flip else 1
            step, found = self.given(
                dtype, shape[::order], index[::order], cells.T if flip and cells is not None else cells
            )
            yield step, found.T if flip else found

    def plain(self, plan, types, sizes, transposed=(False, False)):
        (a, x), (b, y) = self.matrices(types, sizes, transposed)
        self.add(self.dot(a, b, sizes[2:]), x @ y, plan)

    def wide_sums(self, plan, types, sizes=(16, 16, 64)):
        """Each sum has one term of 2**16 among ones, so it needs 17 bits."""
        x, y = (self.random.integers(0, 2, shape).astype(float) for shape in (sizes[::2], sizes[:0:-1]))
        x[:, 0] = y[0] = 256
        (a, _), (b, _) = self.matrices(types, sizes, (False, False), (x, y))
        self.add(self.dot(a, b, sizes[2:]), x @ y, plan)

    def subnormals(self, plan, types, sizes=(16, 16, 64)):
        """One operand's cells are below its least normal number, unless that is as small as f32's."""
        step = types[0].encoding.size_of(1) if types[0] in (F16, E4M3, E5M2) else 2.0**-24
        x = step * self.random.integers(-3, 4, sizes[::2])
        (a, _), (b, y) = self.matrices(types, sizes, (False, False), (x, None))
        self.add(self.dot(a, b, sizes[2:]), x @ y, plan)

    def every_bit(self, plan, sizes=(16, 16, 64)):
        """Each sum of f32 has one term, which needs all 24 bits: of either operand, or 12 of each."""
        for bits in (24, 12, 0):
            x, y = np.zeros(sizes[::2]), self.random.integers(1, 1 + (1 << 24 - bits), sizes[:0:-1])
            x[np.arange(sizes[0]), self.random.integers(0, sizes[2], sizes[0])] = self.random.integers(
                -(1 << bits), 0, sizes[0]
            )
            (a, _), (b, _) = self.matrices((F32, F32), sizes, (False, False), (x, y))
            self.add(self.dot(a, b, sizes[2:]), x @ y, plan)

    def overflows(self, plan, terms=64):
        """Every product of f32 is infinite, but for the greatest number times one."""
        greatest = np.finfo(np.float32).max
        rows, columns = [np.inf, -np.inf, greatest, -greatest], [1, np.pi, -1.2345e30, 1.9999e30, np.inf]
        x, y = np.zeros((len(rows), terms)), np.zeros((terms, len(columns)))
        x[:, 5], y[5] = rows, columns
        (a, _), (b, _) = self.matrices((F32, F32), (len(rows), len(columns), terms), (False, False), (x, y))
        with np.errstate(over="ignore"):
            self.add(self.dot(a, b, (terms,)), np.outer(rows, columns), plan)

    def fused(self, plan, dtype, sizes):
        """An operand that is computed and rounded, and a bias and a rounding after the sum."""
        (a, x), (b, y) = self.matrices((F32, dtype), sizes, (False, True))
        a = self.body.cast(self.body.cast(self.body.apply("add", a, self.body.const(F32, 1)), dtype), F32)
        bias, z = self.given(F32, sizes[1:2], axes(RESULT, sizes[:2])[1:])
        total = self.body.apply("relu", self.body.apply("add", self.dot(b, a, sizes[2:]), bias))
        self.add(self.body.cast(total, BF16), np.maximum((x + 1) @ y + z, 0), plan)

    def attention(self, plan, dtype, heads=3, length=19, width=16):
        """Scores of heads that lie side by side in a row."""
        (h, s, t), (d,) = axes(RESULT, (heads, length, length)), axes(REDUCED, (width,))
        (q, x), (k, y) = (self.given(dtype, (length, heads * width), (row, h * width + d)) for row in (s, t))
        expected = np.einsum("shd,thd->hst", *(each.reshape(length, heads, width) for each in (x, y)))
        self.add(self.dot(q, k, (width,)), expected, plan, (RESULT.axis(1),), (RESULT.axis(2),))

    def convolution(self, plan, dtype, channels):
        """Three by three with padding, channels last."""
        shape = 2, 5, 6, 10
        (n, y, x, f), (dy, dx, c) = axes(RESULT, shape), axes(REDUCED, (3, 3, channels))
        a, image = self.given(dtype, (*shape[:3], channels), (n, y + dy - 1, x + dx - 1, c))
        b, filters = self.given(dtype, (10, 3, 3, channels), (f, dy, dx, c))
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
        )
        expected = np.einsum("nyxcij,fijc->nyxf", windows, filters)
        self.add(
            self.dot(a, b, (3, 3, channels)),
            expected,
            plan,
            (RESULT.axis(0), RESULT.axis(1), RESULT.axis(2)),
            (RESULT.axis(3),),
        )

    def limited(self, plan, dtype, along, bound, sizes=(20, 40, 72)):
        """What lies beyond the limit is NaN, as the unfilled part of a cache may be."""
        m, n, k = sizes
        x, y = (self.random.integers(-3, 4, shape).astype(float) for shape in ((m, k), (k, n)))
        counts = np.arange(k if along == REDUCED.axis(0) else n) < bound
        expected = x[:, counts] @ y[counts] if along == REDUCED.axis(0) else x @ y * counts
        if along == REDUCED.axis(0):
            x[:, ~counts] = y[~counts] = np.nan
        else:
            y[:, ~counts] = np.nan
        (a, _), (b, _) = self.matrices((dtype, dtype), sizes, (False, False), (x, y))
        limit, _ = self.given(DType.I64, (), (), bound)
        index = axes(REDUCED, (k,))[0] if along == REDUCED.axis(0) else axes(RESULT, (m, n))[1]
        self.add(self.dot(a, b, (k,), (index, limit)), expected, plan)

    def gathered(self, plan, dtype):
        """Rows that are looked up, and terms that a guard cuts off."""
        (i, j), (t,) = axes(RESULT, (20, 16)), axes(REDUCED, (48,))
        chosen, rows = self.given(DType.I64, (20,), (i,), self.random.integers(0, 9, 20))
        a, table = self.given(dtype, (9, 48), (self.body.position(chosen, 9), t))
        b, y = self.given(dtype, (48, 16), (t, j))
        b = self.body.guarded([(t - 3, 30)], b, self.body.const(F32, 0))
        self.add(self.dot(a, b, (48,)), table[rows.astype(int), 3:33] @ y[3:33], plan)

    def chained(self, plan, dtype, rows=40, tile=24):
        """Two products in one kernel, with the first's result in shared memory. With no `tile` it has no grid."""
        bound, grid = ((0,), ((rows, tile),)) if tile else ((), ())
        (a, x), (b, y) = self.matrices((dtype, dtype), (rows, 48, 8), (False, False))
        rounded = self.body.cast(self.dot(a, b, (8,)), dtype)
        first = self.nest(rounded, (rows, 48), plan, ROWS, COLUMNS, bound, "scratch")
        (i, j), (t,) = axes(RESULT, (rows, 24)), axes(REDUCED, (48,))
        hidden = self.body.cast(self.body.add(Load(dtype, first.stage.name, (i, t))), dtype.widened)
        c, z = self.given(dtype, (48, 24), (t, j))
        second = self.nest(self.dot(hidden, c, (48,)), (rows, 24), plan, ROWS, COLUMNS, bound)
        self.kernel([first, second], x @ y @ z, grid)

    def scheduled(self):
        stages = [kernel.nests[-1].stage for kernel in self.kernels]
        outputs = tuple(Port(str(s.name), s.name, s.dtype, s.shape, "") for s in stages)
        entry = Entry("", tuple(self.ports), tuple(self.kernels), outputs)
        program = Scheduled((), (), (entry,), self.gpu, 1, Search("model", 0, 0, 0, 0, 0, 0, 0))
        legality.verify(program)
        return Unit(program, (), ())

    def unit(self):
        made, weights = generate(self.scheduled().program, (), {}, Path())
        return Unit(made, (), (), weights=weights)

    def wrong(self, program):
        """The kernels whose results differ from NumPy's."""
        found = program.run(0, list(self.inputs.values()))
        kernels = zip(self.expected.items(), program.unit.program.plans[0].kernels, strict=True)
        return [
            f"{name} {info.instructions}" for (name, cells), info in kernels if not np.array_equal(found[name], cells)
        ]


def with_source(unit, source):
    return replace(unit, program=replace(unit.program, code=(source.encode(),)))
