"""A resident kernel's loop of turns.

A turn waits for its buffers, starts to fill those of a later turn, and then runs its nests, so it has one barrier.
With one buffer it fills its own, and other blocks must keep the unit busy meanwhile.
The part of a total is never formed: its terms go straight into the total's accumulators.
"""

from dataclasses import replace
from itertools import chain
from math import inf

from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Nest
from ocannlc.formats.ir.verifiers.resident import as_tile, axes_of, blocking_of, has_fixed_operand, part_of
from ocannlc.passes.codegen.common.functions import apply
from ocannlc.passes.codegen.common.values import primitive
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.fragments import WarpTile, tile_for
from ocannlc.passes.codegen.gpu.resident.nests import Held, ResidentNests
from ocannlc.passes.codegen.gpu.staging import Staged, operands_in
from ocannlc.passes.codegen.gpu.turns import needed_turns
from ocannlc.passes.common.running_peak import Pass

_GREATEST = float.fromhex("0x1.fffffep127")


class ResidentLoop:
    """Making one writes what comes before the first turn. Its tables go by the names of stages."""

    def __init__(self, nests: ResidentNests, whole: Pass) -> None:
        self.nests, self.out, loop = nests, nests.out, whole.nests
        self.count, self.buffers = loop[0].stage.shape[0], nests.blocking.buffers
        self.in_a_turn = {nest.stage.name: nest for nest in loop if nest.is_per_turn}
        self.totals = {part_of(nest): nest for nest in loop if not nest.is_per_turn}
        self.first, self.most = needed_turns([nests.body(total) for total in self.totals.values()], self.count)
        products = {name: nest for name, nest in self.in_a_turn.items() if axes_of(nest).is_product}
        self.staged = self._with_buffers(products)
        self.fixed = {name: self._fixed_operand(nest) for name, nest in products.items() if has_fixed_operand(nest)}
        for early in range(self.buffers - 1):
            self._fill(ZERO + early)
        self.tiles = {name: self._tile(products[name]) for name in self.totals if name in products}
        self.partial = {name: nests.empty_totals(total) for name, total in self.totals.items() if name not in products}
        self.scaled = [self._held(name) for name, total in self.totals.items() if total.stage.name in whole.scaled]
        self.peak = next((name for name, total in self.totals.items() if total.stage.name == whole.peak), None)
        if self.peak:
            # It is never minus infinity, which would make NaNs of the turns before a row's first unmasked score.
            self.shift = nests.hold(self.totals[self.peak], self.out.constant(DType.F32, -_GREATEST))

    def _held(self, part: Ref) -> Held:
        return self.partial.get(part) or self.tiles[part].by_rows()

    def _move_shift(self, part: Ref, least: float) -> None:
        """Brings the totals in line with the peak so far."""
        out = self.out
        with out.scope():
            for (peak,), (shift,), *totals in zip(self.partial[part], self.shift, *self.scaled, strict=True):
                new = primitive("max", out.now(DType.F32, peak.text), least)
                factor = apply("exp", out.now(DType.F32, shift.text) - new)
                out.line(f"{shift} = {new};")
                for total in chain(*totals):
                    out.line(f"{total} *= {factor};")

    def _fixed_operand(self, product: Nest) -> Staged:
        """It waits in shared memory. In registers, ptxas 13.0 takes it for dead after a `wgmma`, and overwrites it."""
        body, (blocking, _) = self.nests.body(product), blocking_of(as_tile(product))
        staged = Staged(body, 0, operands_in(body, blocking)[0], replace(blocking, buffers=1))
        with self.out.scope():
            staged.fill(ZERO)
        return staged

    def _tile(self, product: Nest) -> WarpTile:
        return tile_for(self.nests.body(product), *blocking_of(as_tile(product)))

    def _shared_operand(self, product: Nest, turn: Index, start: int | None) -> Staged:
        body, (blocking, _) = self.nests.body(product, turn), blocking_of(as_tile(product))
        return Staged(body, 1, operands_in(body, blocking)[1], blocking, start)

    def _with_buffers(self, products: dict[Ref, Nest]) -> dict[Ref, Staged]:
        """Products that read the same cells share their buffers, even if one takes them transposed."""
        found, starts, turn = dict[Ref, Staged](), dict[object, int](), axis("turn", self.count)
        for name, product in products.items():
            cells = self._shared_operand(product, turn, 0).source_cells() or name
            found[name] = self._shared_operand(product, turn, starts.get(cells))
            starts[cells] = found[name].start
        return found

    def _fill(self, number: Index) -> None:
        """Begins to bring the operands of the turn that has so many before it."""
        out, readers = self.out, {staged.start: self.in_a_turn[name] for name, staged in self.staged.items()}
        with out.when(f"{out.index(number)} < {self.most or self.count}"):
            turn = out.clamped(self.first + number, self.count)
            for start, product in readers.items():
                with out.scope():
                    self._shared_operand(product, turn, start).fill(number % self.buffers)
        # Even an empty group is committed, so that the groups can be counted.
        ptx.commit_copies(out)

    def _start(self, name: Ref, number: Index, turn: Index) -> WarpTile:
        product, staged, afresh = self.in_a_turn[name], self.staged[name], name not in self.tiles
        tile, buffer = self._tile(product) if afresh else self.tiles[name], staged.buffer(number % self.buffers)
        if fixed := self.fixed.get(name):
            tile.accumulate([fixed, staged], [fixed.buffer(ZERO), buffer], afresh=afresh)
        else:
            tile.accumulate([staged], [buffer], self.nests.own_operand(product, turn), afresh=afresh)
        return tile

    def _turn(self, number: Index) -> None:
        out, nests, turn = self.out, self.nests, self.out.clamped(self.first + number, self.count)
        if self.buffers == 1:
            out.barrier()
            self._fill(number)
        ptx.wait_for_copies(out, max(self.buffers - 2, 0))
        if nests.unit.reads_shared:
            ptx.publish_shared(out)
        out.barrier()
        early = {name: self._start(name, number, turn) for name in self.fixed}
        if self.buffers > 1:
            self._fill(number + (self.buffers - 1))
        for tile in early.values():
            tile.settle(0)
        running = {name: tile for name, tile in self.tiles.items() if name not in early}
        for name, nest in self.in_a_turn.items():
            if name in self.partial:
                nests.accumulate(nest, turn, self.partial[name])
                if name == self.peak:
                    nests.fold(self.totals[name], self.partial[name])
                    self._move_shift(name, -_GREATEST)
            elif name not in self.staged:
                nests.compute(nest, turn)
            elif name in self.tiles:
                if name in running:
                    self._start(name, number, turn)
                    if nests.unit.pieces > 1:
                        # That frees the registers of its pieces and of the turn's own sums.
                        running.pop(name).settle(0)
            elif name in early:
                nests.finish(nest, turn, early[name].by_rows())
            else:
                tile = self._start(name, number, turn)
                tile.settle(0)
                nests.finish(nest, turn, tile.by_rows())
        for tile in running.values():
            tile.settle(0)

    def write(self) -> None:
        with self.out.loop(self.count, self.most, unroll=1) as number:
            self._turn(number)
        # The next loop fills the same shared memory.
        ptx.wait_for_copies(self.out, 0)
        self.out.barrier()
        if self.peak:
            self._move_shift(self.peak, -inf)
        for name, total in self.totals.items():
            if name in self.partial:
                self.nests.fold(total, self.partial[name])
            self.nests.finish(total, totals=self._held(name))
