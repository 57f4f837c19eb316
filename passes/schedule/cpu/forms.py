"""A CPU's forms: which axes of a stage run along the vector lanes, and how its operands are packed.

A product's vector operand is read in panels, so that its micro-kernel reads memory in order. A weight is simply stored
that way. Anything else is packed by a nest of its own, which copies any expression. Each form is judged by the cheapest
kernels for the stage and its packs alone. Stages keep their free sizes, and are priced at typical ones.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import gcd, lcm, prod

from ocannlc.formats.ir.affine import Load, Stage, reachable
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.indexing.axes import REDUCED, RESULT
from ocannlc.formats.ir.indexing.index import axes, axis, flatten, names_in
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.indexing.symbolic import at_shortest, is_free, typical
from ocannlc.formats.ir.program import MAX_CELLS, MAX_RANK
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Tiling, lanes_of
from ocannlc.formats.ir.verifiers.legality import order_problem, tiling_problem
from ocannlc.formats.results.choices import Form
from ocannlc.formats.targets.machine import ALIASING_BYTES
from ocannlc.passes.common.windows import slide_of
from ocannlc.passes.schedule.cpu.kernels import CpuFusion
from ocannlc.passes.schedule.cpu.orientation import Work, gather_loads, orient, plain_runs
from ocannlc.passes.schedule.cpu.pricing import NestCost
from ocannlc.passes.schedule.cpu.proposals import channels_last, readers_lanes, scalar_totals
from ocannlc.passes.schedule.cpu.tiles import RegisterTiles
from ocannlc.passes.schedule.dataflow import BAND_ROWS, sources_of, undecoded
from ocannlc.passes.schedule.model import MOST_VECTORS, CpuModel
from ocannlc.passes.schedule.search.accesses import Run, Storage, follows_of, lanes_last, product_runs
from ocannlc.passes.schedule.search.branch_and_bound import Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.forms import (
    Costing,
    FormedStage,
    FormSearch,
    LayoutContext,
    cost_key,
    summed_in_order,
)
from ocannlc.passes.schedule.search.fusion import Kernels
from ocannlc.passes.schedule.search.nests import Effects, FormedNest

# A constant is packed once, but a second copy of a weight should lose any tie.
_SETUP_SHARE = 0.01
_WIDEST_PANEL, _EXACT_ROWS, _MANY_ROWS = 1024, 8, 8
# Rows that are padded to a multiple of so many vectors spread over the cache.
_ODD_VECTORS = 3


def _typical(storage: Storage) -> Storage:
    return {name: (layout, tuple(map(typical, shape))) for name, (layout, shape) in storage.items()}


def _panel_layout(load: Load, across: Run, width: int) -> Layout:
    """Sorts a tensor's dimensions by the axes that index them."""
    names = [sorted(index.names()) for index in load.index]
    columns = [n for n, used in enumerate(names) if used and set(used) <= set(across)]
    terms = [n for n, used in enumerate(names) if n not in columns and any(name.is_reduced for name in used)]
    columns.sort(key=lambda n: across.index(names[n][0]))
    terms.sort(key=lambda n: names[n][-1])
    outer = tuple(n for n in range(len(names)) if n not in columns + terms)
    return Layout(outer, tuple(terms), tuple(columns), width) if columns else row_major(len(names))


def _is_its_own_copy(stage: Stage, load: Load, across: Run, storage: Storage) -> bool:
    """Whether a weight in panels has each cell that a product reads just where a copy in panels would have it."""
    layout, shape, extents = _panel_layout(load, across, 1), storage[load.tensor][1], stage.extents
    used = [name for name in extents if name in names_in(load.index) and name not in across]
    parts = [name for name in used if name.is_result], [name for name in used if name.is_reduced], across
    return all(
        flatten([load.index[n] for n in dimensions], [shape[n] for n in dimensions])
        == flatten([axis(name, extents[name]) for name in names], [extents[name] for name in names])
        for dimensions, names in zip((layout.order, layout.down, layout.across), parts, strict=True)
    ) and not layout.escapes(load.index, shape)


def _lanes_innermost(load: Load, across: Run) -> Layout:
    """A layout with the dimensions that these axes index last, in their order."""
    ranks = [max((across.index(name) for name in index.names() & {*across}), default=-1) for index in load.index]
    return Layout(tuple(sorted(range(len(ranks)), key=ranks.__getitem__)))


def _rows_collide(stage: Stage, layout: Layout) -> bool:
    """Whether neighbouring rows would fall into the same few sets of the first cache."""
    length = stage.shape[layout.order[-1]] if layout.order else 1
    return not is_free(length) and length * stage.dtype.size % (ALIASING_BYTES // 2) == 0


def _may_idle_lanes(nest: FormedNest[NestCost]) -> bool:
    """Whether a product's lanes run along a free size, such as a batch, that some calls will leave short of a vector.

    Its arithmetic then counts twice, since the typical size is only a guess.
    """
    columns = prod(nest.stage.extents[name] for name in nest.form.across)
    if not (nest.stage.dot and is_free(columns)):
        return False
    return at_shortest(columns) < nest.cost.orientation.lanes


def _with_pack(
    stage: Stage, operand: int, run: Run, name: Ref, constants: Collection[Ref]
) -> tuple[Stage, Load, Stage]:
    """The stage that copies an operand with a run of axes last, the load of that, and the product that loads it.

    A constant stays narrow or coded, for it comes from memory. Anything else is widened once, as it is packed.
    """
    source = undecoded(stage, operand)
    loads = (step for number in reachable(stage.body, [source]) if isinstance(step := stage.body[number], Load))
    root = source if all(load.tensor in constants for load in loads) else operand
    extents, used = stage.extents, stage.varies[root]
    order = [*(each for each in extents if each in used and each not in run), *run]
    shape, builder = tuple(extents[each] for each in order), BodyBuilder()
    value = builder.copy(stage.body, dict(zip(order, axes(RESULT, shape), strict=True)), root=root)
    pack = Stage(name, shape, builder.finish(value))
    load, reader = Load(pack.dtype, name, tuple(axis(each, extents[each]) for each in order)), BodyBuilder()
    result = reader.copy(stage.body, {}, lambda number, _: reader.add(load) if number == root else None)
    return pack, load, replace(stage, body=reader.finish(result))


def _operand_along(stage: Stage, run: Run) -> int | None:
    """The operand of a product that varies with every one of these axes of the result, if the other does with none."""
    if not (stage.dot and run and all(name.is_result for name in run)):
        return None
    varies, operands = stage.varies, stage.dot.operands
    pairs = (operands, operands[::-1])
    return next((n for n, other in pairs if varies[n].issuperset(run) and varies[other].isdisjoint(run)), None)


def _with_taps_innermost(stage: Stage, form: Form) -> Stage:
    """The rows of a tile share a window's vectors only among the terms of its innermost loop."""
    if not (slide := slide_of(stage, form.across, form.down)):
        return stage
    reduced = [name for name in stage.extents if name.is_reduced]
    order = sorted(reduced, key=lambda name: name == slide.tap)
    return stage if order == reduced else summed_in_order(stage, order)


def _panelled_operand(stage: Stage, run: Run) -> int:
    if (operand := _operand_along(stage, run)) is None:
        raise Refuted(f"it has no operand that alone varies along [{' '.join(run)}], so none can lie in panels")
    return operand


def _group_parameters(stage: Stage, across: Run) -> Iterator[Load]:
    operand = _panelled_operand(stage, across)
    if (codes := undecoded(stage, operand)) != operand or stage.group_steps:
        for number in sorted({*sources_of(stage, operand), *stage.group_steps} - {codes}):
            is_by_group = any(name.is_reduced for name in stage.varies[number])
            if isinstance(load := stage.body[number], Load) and is_by_group and stage.varies[number].issuperset(across):
                yield load


class CpuForms(FormSearch[CpuModel]):
    fusion = CpuFusion
    reuse = 16
    proposals = (channels_last, readers_lanes, scalar_totals)

    def __init__(self, model: CpuModel, strategy: Strategy) -> None:
        super().__init__(model, strategy)
        self._packs: dict[tuple[object, ...], tuple[Stage, Load, Stage]] = {}
        self._pack_forms: dict[tuple[object, ...], Form] = {}

    def _reads_panels(self, stage: Stage, load: Load, across: Run, storage: Storage) -> bool:
        """Whether a load reads whole vectors of its tensor's panels. A slice of them may start within a vector."""
        lying, lanes = storage[load.tensor][0], lanes_of(stage, self.model.target)
        if not lying.width or lying.width % lanes or lying != _panel_layout(load, across, lying.width):
            return False
        return typical(load.index[lying.across[-1]].offset) % lanes == 0

    def _nest(
        self, stage: Stage, form: Form, storage: Storage, layout: Layout, near: Collection[Ref] = ()
    ) -> FormedNest[NestCost]:
        width, panelled = form.panels, None
        if (operand := _operand_along(stage, form.across)) is not None:
            if not width and isinstance(step := stage.body[undecoded(stage, operand)], Load):
                stored = storage[step.tensor][0].width
                width = 0 if stored % lanes_of(stage, self.model.target) else stored
            fitting = (x for x in stage.loads if width and storage[x.tensor][0].width == width)
            panelled = next((x.tensor for x in fitting if names_in(x.index) & {*form.across}), None)
        if (
            key := (*cost_key(stage, storage, layout), form, *(x.tensor in near for x in stage.loads if near))
        ) not in self.costs:
            priced, shapes = stage.typical, _typical(storage)
            orientation = orient(priced, form, width, shapes, layout, self.model, near)
            self.costs[key] = NestCost(priced, follows_of(stage), orientation, layout, shapes, self.model)
        return FormedNest(stage, form, self.costs[key], panelled)

    def _plain_forms(self, stage: Stage, storage: Storage, layout: Layout | None) -> Iterator[Form]:
        if layout and layout.width and not stage.scatters:
            across = tuple(RESULT.axis(n) for n in layout.across)
            yield from (Form(across, down) for down in [(), *((RESULT.axis(n),) for n in layout.down)])
        for across, down in plain_runs(
            stage.typical, _typical(storage), layout or row_major(len(stage.shape)), self.model
        ):
            yield Form(across, down)
        if stage.reduce and stage.virtual_lanes > 1 and typical(stage.reduce.extents[-1]) == 1:
            # The canonical order runs along this free axis, though the typical stage has no loop for it.
            yield Form((REDUCED.axis(len(stage.reduce.extents) - 1),), ())

    def _packed(
        self, stage: Stage, name: Ref, run: Run, width: int, context: LayoutContext, pinned: Mapping[Ref, Form]
    ) -> tuple[FormedNest[NestCost], Stage]:
        """The nest that copies an operand into panels, and the product."""
        operand, storage = _panelled_operand(stage, run), context.storage
        if stage.limit and not stage.limit.index.names().isdisjoint(stage.varies[operand]):
            raise Refuted("a copy would read all of an operand, of which a limit spares the product some")
        read = stage.body[undecoded(stage, operand)]
        if isinstance(read, Load) and read.tensor in context.weights and self._reads_panels(stage, read, run, storage):
            raise Refuted("a weight that already lies in such panels gets no second copy")
        copy = (name, stage.signature, stage.tensors, run, context.constants)
        if copy not in self._packs:
            self._packs[copy] = _with_pack(stage, operand, run, name, context.constants)
        pack, load, product = self._packs[copy]
        if any(source.tensor in context.in_band for source in pack.loads):
            raise Refuted("long attention does not copy its scores")
        panels = _panel_layout(load, run, width)
        if len(pack.shape) > MAX_RANK or panels.cells(pack.typical.shape) > MAX_CELLS:
            raise Refuted("the copy of its operand would be too large")
        if form := pinned.get(name):
            if form != Form(form.across, form.down):
                raise Refuted(f"{name} is itself a copy, and takes no panels, copied or row_panels")
            self._require_legal(pack, form)
        return self._nest(pack, form or self._pack_form(pack, storage, panels), storage, panels), product

    def _pack_form(self, pack: Stage, storage: Storage, panels: Layout) -> Form:
        """The way round with the lowest floor. Panels of any number of whole vectors are copied alike."""
        panels = replace(panels, width=gcd(panels.width, lanes_of(pack, self.model.target))) if panels.width else panels
        if (key := cost_key(pack, storage, panels)) not in self._pack_forms:
            ways = [self._nest(pack, form, storage, panels) for form in self._plain_forms(pack, storage, panels)]
            self._pack_forms[key] = min(ways, key=lambda nest: nest.cost.tiles.floor).form
        return self._pack_forms[key]

    def _require_legal(self, stage: Stage, form: Form) -> None:
        lanes = lanes_of(stage, self.model.target)
        if problem := tiling_problem(stage, Tiling(form.across, 1, form.down)):
            raise Refuted(problem)
        if form.panels % lanes or max(form.panels, form.row_panels) > _WIDEST_PANEL:
            raise Refuted(f"panels are whole vectors of {lanes} lanes, and at most {_WIDEST_PANEL} wide")
        if form.panels or form.copied:
            _panelled_operand(stage, form.across if form.panels else ())
        dealt = Tiling(form.across, stage.virtual_lanes // lanes if stage.reduce else 1)
        if not self.model.reorder and (problem := order_problem(stage, dealt, self.model.target)):
            raise Refuted(f"numerics.reorder is false, and {problem}")

    def built(self, stage: Stage, form: Form, context: LayoutContext, pinned: Mapping[Ref, Form]) -> FormedStage:
        self._require_legal(stage, form)
        storage, nests, claims = dict(context.storage), [], []
        if form.panels and not form.copied:
            load = stage.body[undecoded(stage, _panelled_operand(stage, form.across))]
            if not (isinstance(load, Load) and load.tensor in context.unclaimed):
                raise Refuted("only a weight that nothing has laid out yet can be stored in panels without a copy")
            storage[load.tensor] = _panel_layout(load, form.across, form.panels), storage[load.tensor][1]
            claims.append((load.tensor, storage[load.tensor][0]))
        if form.panels:
            # Scales and zero points that change along the sum lie in the same panels as their codes.
            for load in _group_parameters(stage, form.across):
                if load.tensor in context.unclaimed and load.tensor not in dict(claims):
                    storage[load.tensor] = _panel_layout(load, form.across, form.panels), storage[load.tensor][1]
                    claims.append((load.tensor, storage[load.tensor][0]))
        elif stage.reduce and _operand_along(stage, form.across) is None:
            # Both operands run along the lanes, as in a depthwise convolution, so neither is a panel.
            for name, load in {x.tensor: x for x in stage.loads if x.tensor in context.unclaimed}.items():
                storage[name] = _lanes_innermost(load, form.across), storage[name][1]
                claims.append((name, storage[name][0]))
        packs = {"pack": (form.across, form.panels if form.copied else 0), "rows": (form.down, form.row_panels)}
        for suffix, (run, width) in packs.items():
            if width:
                name = Ref(f"{stage.name}.{suffix}")
                pack, stage = self._packed(stage, name, run, width, replace(context, storage=storage), pinned)
                storage[pack.name] = pack.cost.layout, pack.stage.shape
                nests.append(pack)
        if self.model.reorder:
            stage = _with_taps_innermost(stage, form)
        own = lanes_last(stage, form.across, lanes_of(stage, self.model.target))
        if context.band_axis is not None and _rows_collide(stage, own):
            own = replace(own, multiple=_ODD_VECTORS * lanes_of(stage, self.model.target))
        layout = replace(context.layout or own, margins=context.margins)
        nests.append(self._nest(stage, form, storage, layout, context.in_band))
        if context.band_axis == len(stage.shape):
            if nests[-1].cost.orientation.horizontal:
                raise Refuted("long attention cuts its terms, so lanes cannot run along them")
        elif context.band_axis is not None and (
            not (rows := nests[-1].cost.granules[context.band_axis]) or BAND_ROWS % rows
        ):
            raise Refuted(f"long attention needs tasks of {BAND_ROWS} along i{context.band_axis}")
        return FormedStage(tuple(nests), tuple(claims))

    def candidates(self, stage: Stage, context: LayoutContext) -> Iterator[Form]:
        """A product each way round, unpacked and in panels of each width; then the forms that any stage may have."""
        lanes, extents, fills_a_tile = lanes_of(stage, self.model.target), stage.typical.extents, False
        for across, down in product_runs(stage.typical, _typical(context.storage)):
            yield Form(across, down)
            if (operand := _operand_along(stage, across)) is None:
                continue
            step = stage.body[undecoded(stage, operand)]
            ways = [True]
            if isinstance(step, Load) and step.tensor in context.unclaimed:
                is_same = step is stage.body[operand] and _is_its_own_copy(stage, step, across, context.storage)
                ways = [False] if is_same else [False, True]
            columns, rows = (prod(extents[name] for name in run) for run in (across, down))
            fills_a_tile |= columns >= lanes and rows >= _MANY_ROWS
            for vectors in range(min(MOST_VECTORS, -(-columns // lanes)), 0, -1):
                yield from (Form(across, down, vectors * lanes, copied) for copied in ways)
        # A tile of one row, or of one lane, cannot beat a full one.
        plain = self._plain_forms(stage, context.storage, context.layout)
        yield from (form for form in plain if (form.across and form.down) or not fills_a_tile)

    def refinements(self, formed: FormedStage, behind: float) -> Sequence[Form]:
        """A copy of the rows' operand is worth a look if only the misses of reading it in place keep a form behind."""
        product = formed.nests[-1]
        orientation, stage = product.cost.orientation, product.stage
        if not orientation.inner_loop.loads.per_tile:
            return ()
        if _operand_along(stage, orientation.down) is None or _operand_along(stage, orientation.across) is None:
            return ()
        operations, loads = orientation.inner_loop.operations, orientation.inner_loop.loads
        unhindered = Work(replace(operations, per_row=0), replace(loads, per_tile=0, per_row=1))
        tiles = RegisterTiles(stage.typical, replace(orientation, inner_loop=unhindered, few_rows=True), self.model)
        if (product.cost.tiles.floor - tiles.floor) / self.model.threads < behind:
            return ()
        rows = min(tiles.choices.legal, key=lambda tile: tiles.cycles(tile, tiles.whole)).rows
        # Panels just as wide as a tile are read with no gaps.
        widths = dict.fromkeys((lcm(rows, orientation.lanes), min(orientation.lanes, _EXACT_ROWS)))
        return [replace(product.form, row_panels=width) for width in widths]

    def scatters_lanes(self, nest: FormedNest[NestCost]) -> bool:
        orientation = nest.cost.orientation
        moved = orientation.epilogue.loads.per_register
        return bool(nest.stage.dot) and moved >= gather_loads(orientation.lanes, self.model)

    def costed(self, formed: FormedStage, context: LayoutContext, tally: Tally) -> tuple[float, Costing]:
        (*packs, product), tallies = formed.nests, defaultdict[Ref, Tally](lambda: tally)
        nests = [*(pack for pack in packs if not pack.is_constant(context.constants)), product]
        extra = sum(pack.cost.tiles.floor for pack in packs if pack.is_constant(context.constants)) * _SETUP_SHARE
        if _may_idle_lanes(product):
            extra += product.cost.tiles.floor / self.model.threads
        effects = Effects(frozenset([product.name]), frozenset(), frozenset(), {}, {})
        kernels = Kernels(CpuFusion(nests, effects, self.model, self.strategy, tallies))
        tally.refuted += len(product.cost.tiles.choices.refuted)

        def costing(ceiling: float) -> float | None:
            return None if (cycles := kernels.cheapest(ceiling - extra)) is None else extra + cycles

        return extra + kernels.floor(), costing
