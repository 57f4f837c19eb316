"""The level above kernels: which axes of a stage run along the lanes, how its operands are packed, and so its layout.

A product's vector operand is read in panels. A weight is simply stored that way. Anything else is packed by a nest
of its own, which copies any expression. Each form is judged by the cheapest kernels for the stage and its packs alone.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import lcm, prod
from typing import Any

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.affine import Load, Stage
from ocannlc.formats.ir.axes import RESULT
from ocannlc.formats.ir.index import names_in
from ocannlc.formats.ir.layout import Layout, Margins, row_major
from ocannlc.formats.ir.legality import order_problem, tiling_problem
from ocannlc.formats.ir.program import MAX_CELLS, MAX_RANK
from ocannlc.formats.ir.scheduled import Tiling, lanes_of
from ocannlc.formats.results.choices import Form
from ocannlc.passes.schedule.cpu.kernels import Grouping
from ocannlc.passes.schedule.cpu.operands import (
    is_partly_read,
    lanes_innermost,
    operand_along,
    panel_layout,
    summed_along_memory,
    with_pack,
)
from ocannlc.passes.schedule.cpu.orientation import Run, Storage, orient, plain_runs, product_runs
from ocannlc.passes.schedule.cpu.pricing import Arranged, Price, Priced
from ocannlc.passes.schedule.cpu.tiles import Tiles
from ocannlc.passes.schedule.search.branch_and_bound import Found, Refuted, Strategy, Tally
from ocannlc.passes.schedule.search.model import MOST_VECTORS, Model, unwidened
from ocannlc.passes.schedule.search.sharing import Effects
from ocannlc.passes.schedule.search.sites import TILE_REUSE
from ocannlc.passes.schedule.search.trees import Tree

# A constant is packed once, but a second copy of a weight should lose any tie.
_SETUP_SHARE = 0.01
_WIDEST_PANEL = 1024
_NO_EFFECTS = Effects(frozenset(), frozenset(), frozenset(), {})


@frozen
class Situation:
    """What a stage finds: how its operands lie, and its own layout if that is fixed."""

    storage: Storage
    layout: Layout | None
    # Of its operands: those that are the same in every call, the weights, and those whose layout it may still choose.
    constants: frozenset[Ref]
    weights: frozenset[Ref]
    unclaimed: frozenset[Ref]
    margins: Margins = ()

    def key(self) -> tuple[object, ...]:
        roles = self.constants, self.weights, self.unclaimed
        return (
            self.layout,
            self.margins,
            *((*lie, *(name in role for role in roles)) for name, lie in self.storage.items()),
        )


@frozen
class Formed:
    """A stage's packs and then itself. Some of the packs are constant, and one weight may be stored in panels."""

    nests: tuple[Priced[Any], ...]
    constants: frozenset[Ref]
    claims: tuple[tuple[Ref, Layout], ...]


@dataclass(slots=True)
class Verdict:
    """The search among one stage's forms, which equal stages in equal situations share."""

    chosen: Form
    floors: dict[Form, float]
    refuted: dict[Form, str] = field(default_factory=dict)


def lanes_last(stage: Stage, across: Run, lanes: int = 1) -> Layout:
    """Rows are padded to whole vectors of so many lanes, which keeps them aligned and spares them a mask."""
    inner = [name.number for name in across if name.is_result]
    order = (*(n for n in range(len(stage.shape)) if n not in inner), *inner)
    is_ragged = len(inner) == 1 and (size := stage.shape[inner[0]]) % lanes and 2 * size > lanes
    return Layout(order, multiple=lanes if is_ragged else 1)


class Former:
    """A CPU's levels below the sites. Another target has its own `grouping`, `_built` and `_searched`.

    Its tables go by a stage's `id`, which is sound because `_contents` keeps every stage alive.
    """

    reuse = TILE_REUSE

    def __init__(self, model: Model, strategy: Strategy) -> None:
        self.model, self.strategy = model, strategy
        self._texts: dict[str, int] = {}
        self._contents: dict[int, tuple[Stage, int]] = {}
        self._packs: dict[tuple[object, ...], tuple[Stage, Load, Stage]] = {}
        self._prices: dict[tuple[object, ...], Price] = {}
        self._pack_forms: dict[tuple[object, ...], Form] = {}
        self._verdicts: dict[tuple[object, ...], Verdict] = {}
        self._formed: dict[tuple[object, ...], tuple[Formed, Verdict | None]] = {}

    def grouping(
        self, nests: Sequence[Priced[Any]], kept: frozenset[Ref], effects: Effects, tallies: Mapping[Ref, Tally]
    ) -> Tree:
        return Grouping(nests, kept, effects, self.model, self.strategy, tallies)

    def _content(self, stage: Stage) -> int:
        """Equal for stages that differ only in their tensors' names."""
        if id(stage) not in self._contents:
            slots = {name: n for n, name in enumerate(dict.fromkeys(load.tensor for load in stage.loads))}
            steps = [(slots[s.tensor], s.dtype, *map(str, s.index)) if isinstance(s, Load) else s for s in stage.body]
            self._contents[id(stage)] = stage, self._texts.setdefault(repr((stage.shape, steps)), len(self._texts))
        return self._contents[id(stage)][1]

    def _key(self, stage: Stage, storage: Storage, layout: Layout) -> tuple[object, ...]:
        return self._content(stage), layout, *(storage[load.tensor] for load in stage.loads)

    def _arranged(self, stage: Stage, form: Form, storage: Storage, layout: Layout) -> Arranged:
        width, panelled = form.panels, None
        if (operand := operand_along(stage, form.across)) is not None:
            if not width and isinstance(step := stage.body[unwidened(stage, operand)], Load):
                stored = storage[step.tensor][0].width
                width = 0 if stored % lanes_of(stage, self.model.cpu) else stored
            fitting = (x for x in stage.loads if width and storage[x.tensor][0].width == width)
            panelled = next((x.tensor for x in fitting if names_in(x.index) & {*form.across}), None)
        if (key := (*self._key(stage, storage, layout), form)) not in self._prices:
            way = orient(stage, form.across, form.down, storage, layout, self.model)
            way = replace(way, width=width, height=form.row_panels)
            self._prices[key] = Price(stage, way, layout, storage, self.model)
        return Priced(stage, form, self._prices[key], tuple(load.tensor for load in stage.loads), panelled)

    def _plain_forms(self, stage: Stage, storage: Storage, layout: Layout | None) -> Iterator[Form]:
        if layout and layout.width and not stage.scatters:
            across = tuple(RESULT.axis(n) for n in layout.across)
            yield from (Form(across, down) for down in [(), *((RESULT.axis(n),) for n in layout.down)])
        for across, down in plain_runs(stage, storage, layout or row_major(len(stage.shape)), self.model):
            yield Form(across, down)

    def _packed(
        self, stage: Stage, name: Ref, run: Run, width: int, situation: Situation, pinned: Mapping[Ref, Form]
    ) -> tuple[Arranged, Stage]:
        """The nest that copies an operand into panels, turned the way with the lowest floor; and the product."""
        operand, storage = self._operand(stage, run), situation.storage
        if is_partly_read(stage, operand):
            raise Refuted("a copy would read all of an operand, of which a limit spares the product some")
        if isinstance(load := stage.body[unwidened(stage, operand)], Load) and load.tensor in situation.weights:
            lying = storage[load.tensor][0]
            is_panelled = lying.width and lying == panel_layout(load, run, lying.width)
            if is_panelled and lying.width % lanes_of(stage, self.model.cpu) == 0:
                raise Refuted("a weight that already lies in such panels gets no second copy")
        if (copy := (id(stage), self._content(stage), run, name, situation.constants)) not in self._packs:
            self._packs[copy] = with_pack(stage, operand, run, name, situation.constants)
        pack, load, product = self._packs[copy]
        panels = panel_layout(load, run, width)
        if len(pack.shape) > MAX_RANK or panels.cells(pack.shape) > MAX_CELLS:
            raise Refuted("the copy of its operand would be too large")
        if form := pinned.get(name):
            if form != Form(form.across, form.down):
                raise Refuted(f"{name} is itself a copy, and takes no panels, copied or row_panels")
            self._require_legal(pack, form)
        elif (key := self._key(pack, storage, panels)) not in self._pack_forms:
            ways = [self._arranged(pack, f, storage, panels) for f in self._plain_forms(pack, storage, panels)]
            self._pack_forms[key] = min(ways, key=lambda nest: nest.price.tiles.floor).form
        return self._arranged(pack, pinned.get(name) or self._pack_forms[key], storage, panels), product

    def _operand(self, stage: Stage, run: Run) -> int:
        if (operand := operand_along(stage, run)) is None:
            raise Refuted(f"it has no operand that alone varies along [{' '.join(run)}], so none can lie in panels")
        return operand

    def _require_legal(self, stage: Stage, form: Form) -> None:
        lanes = lanes_of(stage, self.model.cpu)
        if problem := tiling_problem(stage, Tiling(form.across, 1, form.down)):
            raise Refuted(problem)
        if form.panels % lanes or max(form.panels, form.row_panels) > _WIDEST_PANEL:
            raise Refuted(f"panels are whole vectors of {lanes} lanes, and at most {_WIDEST_PANEL} wide")
        if form.panels or form.copied:
            self._operand(stage, form.across if form.panels else ())
        dealt = Tiling(form.across, stage.virtual_lanes // lanes if stage.reduce else 1)
        if not self.model.reorder and (problem := order_problem(stage, dealt, self.model.cpu)):
            raise Refuted(f"numerics.reorder is false, and {problem}")

    def _built(self, stage: Stage, form: Form, situation: Situation, pinned: Mapping[Ref, Form]) -> Formed:
        self._require_legal(stage, form)
        storage, nests, claims = dict(situation.storage), [], []
        if form.panels and not form.copied:
            load = stage.body[unwidened(stage, self._operand(stage, form.across))]
            if not (isinstance(load, Load) and load.tensor in situation.unclaimed):
                raise Refuted("only a weight that nothing has laid out yet can be stored in panels without a copy")
            storage[load.tensor] = panel_layout(load, form.across, form.panels), storage[load.tensor][1]
            claims.append((load.tensor, storage[load.tensor][0]))
        elif stage.reduce and operand_along(stage, form.across) is None:
            # Both operands run along the lanes, as in a depthwise convolution, so neither is a panel.
            for name, load in {x.tensor: x for x in stage.loads if x.tensor in situation.unclaimed}.items():
                storage[name] = lanes_innermost(load, form.across), storage[name][1]
                claims.append((name, storage[name][0]))
        for suffix, run, width in (
            ("pack", form.across, form.panels * form.copied),
            ("rows", form.down, form.row_panels),
        ):
            if width:
                pack, stage = self._packed(
                    stage, Ref(f"{stage.name}.{suffix}"), run, width, replace(situation, storage=storage), pinned
                )
                storage[pack.name] = pack.price.layout, pack.stage.shape
                nests.append(pack)
        constants = frozenset(pack.name for pack in nests if situation.constants.issuperset(pack.reads))
        own = lanes_last(stage, form.across, lanes_of(stage, self.model.cpu))
        layout = situation.layout or replace(own, margins=situation.margins)
        nests.append(self._arranged(stage, form, storage, layout))
        return Formed(tuple(nests), constants, tuple(claims))

    def _forms(self, stage: Stage, situation: Situation) -> Iterator[Form]:
        lanes = lanes_of(stage, self.model.cpu)
        for across, down in product_runs(stage, situation.storage):
            yield Form(across, down)
            step = stage.body[unwidened(stage, self._operand(stage, across))]
            storable = isinstance(step, Load) and step.tensor in situation.unclaimed
            columns = prod(stage.extents[name] for name in across)
            for vectors in range(min(MOST_VECTORS, -(-columns // lanes)), 0, -1):
                yield from (Form(across, down, vectors * lanes, copied) for copied in (False, True)[not storable :])
        yield from self._plain_forms(stage, situation.storage, situation.layout)

    def _with_row_panels(self, product: Arranged) -> Form | None:
        """Worth a look if each term's rows lie far from the last's."""
        way = product.price.way
        if product.form.row_panels or not way.term.loads[0] or operand_along(product.stage, way.down) is None:
            return None
        if operand_along(product.stage, way.across) is None:
            return None
        unhindered = replace(way, term=replace(way.term, loads=(0, *way.term.loads[1:])), few_rows=True)
        tiles = Tiles(product.stage, unhindered, self.model)
        rows = min(tiles.legal, key=lambda tile: tiles.cycles(tile, tiles.whole)).rows
        return replace(product.form, row_panels=lcm(rows, way.lanes))

    def _searched(self, stage: Stage, situation: Situation, tally: Tally) -> Verdict:
        verdict, tallies = Verdict(Form(), {}), defaultdict[Ref, Tally](lambda: tally)
        branches, forms = [], list(dict.fromkeys(self._forms(stage, situation)))
        for form in forms:
            try:
                formed = self._built(stage, form, situation, {})
            except Refuted as reason:
                verdict.refuted[form] = str(reason)
                continue
            forms += filter(None, [self._with_row_panels(formed.nests[-1])])
            nests = [nest for nest in formed.nests if nest.name not in formed.constants]
            once = sum(nest.price.tiles.floor for nest in formed.nests if nest.name in formed.constants) * _SETUP_SHARE
            tree = Grouping(nests, frozenset([stage.name]), _NO_EFFECTS, self.model, self.strategy, tallies).counted()
            verdict.floors[form] = once + tree.floor()
            branches.append((verdict.floors[form], (form, once, tree)))
            tally.refuted += len(formed.nests[-1].price.tiles.refuted)
        tally.refuted += len(verdict.refuted)

        def solve(branch: tuple[Form, float, Grouping], ceiling: float) -> Found[Form] | None:
            form, once, tree = branch
            found = tree.cheapest(ceiling - once)
            return (once + found[0], form) if found else None

        found = self.strategy.cheapest(branches, solve, tally)
        assert found is not None
        verdict.chosen = found[1]
        return verdict

    def formed(
        self, stage: Stage, situation: Situation, pinned: Mapping[Ref, Form], tally: Tally
    ) -> tuple[Formed, Verdict | None]:
        """In its pinned form if it has one, which may be `Refuted`; and otherwise in its cheapest."""
        pins = [pinned.get(Ref(f"{stage.name}{suffix}")) for suffix in ("", ".pack", ".rows")]
        if (key := (id(stage), self._content(stage), *situation.key(), *pins)) not in self._formed:
            if self.model.reorder:
                stage = summed_along_memory(stage, situation.storage, situation.constants | situation.weights)
            verdict = None
            if not (form := pins[0]):
                if (problem := (self._content(stage), *situation.key())) not in self._verdicts:
                    self._verdicts[problem] = self._searched(stage, situation, tally)
                verdict = self._verdicts[problem]
                form = verdict.chosen
            self._formed[key] = self._built(stage, form, situation, pinned), verdict
        return self._formed[key]
