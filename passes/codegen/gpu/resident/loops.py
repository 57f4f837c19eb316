"""A resident kernel's loop of turns.

A turn waits for its buffers, starts to fill those of a later turn, and then runs its nests, so it has one barrier.
The part of a total is never formed: its terms go straight into the total's accumulators.
"""

from collections.abc import Sequence
from dataclasses import replace

from ocannlc.formats.ir.indexing.index import ZERO, Index, axis
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Nest
from ocannlc.formats.ir.verifiers.resident import as_tile, axes_of, blocking_of, has_fixed_operand, part_of
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.fragments import WarpTile, tile_for
from ocannlc.passes.codegen.gpu.resident.nests import ResidentNests
from ocannlc.passes.codegen.gpu.staging import Staged, operands_in
from ocannlc.passes.codegen.gpu.turns import needed_turns


class ResidentLoop:
    """Making one writes what comes before the first turn. Its tables go by the names of stages."""

    def __init__(self, nests: ResidentNests, loop: Sequence[Nest]) -> None:
        self.nests, self.out = nests, nests.out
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
        ptx.wait_for_copies(out, self.buffers - 2)
        if nests.unit.reads_shared:
            ptx.publish_shared(out)
        out.barrier()
        early = {name: self._start(name, number, turn) for name in self.fixed}
        self._fill(number + (self.buffers - 1))
        for tile in early.values():
            tile.settle(0)
        for name, nest in self.in_a_turn.items():
            if name in self.partial:
                nests.accumulate(nest, turn, self.partial[name])
            elif name not in self.staged:
                nests.compute(nest, turn)
            elif name in self.tiles:
                if name not in early:
                    self._start(name, number, turn)
            elif name in early:
                nests.finish(nest, turn, early[name].by_rows())
            else:
                tile = self._start(name, number, turn)
                tile.settle(0)
                nests.finish(nest, turn, tile.by_rows())
        for tile in self.tiles.values():
            tile.settle(0)

    def write(self) -> None:
        with self.out.loop(self.count, self.most, unroll=1) as number:
            self._turn(number)
        # The next loop fills the same shared memory.
        ptx.wait_for_copies(self.out, 0)
        self.out.barrier()
        for name, total in self.totals.items():
            if name in self.partial:
                self.nests.fold(total, self.partial[name])
            self.nests.finish(total, totals=self.partial.get(name) or self.tiles[name].by_rows())
