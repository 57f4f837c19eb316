"""`shapes`: solves every size of a graph, and gives each operation its loops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from ocannlc.formats.errors import ShapeError, UnsupportedError, suggestion
from ocannlc.formats.ir.graph import Compose, Graph, Input, Pointwise
from ocannlc.formats.ir.indexing.symbolic import ANY_SIZE, Count, Dims, dim_options, formula
from ocannlc.formats.ir.refs import parts
from ocannlc.formats.ir.shaped import Entry, Shaped
from ocannlc.formats.ir.sizes import Named
from ocannlc.formats.ir.verifiers.verifying import verify_program
from ocannlc.passes.shapes.branches import lies_in_a_loop, other_side, with_only
from ocannlc.passes.shapes.control import Taken
from ocannlc.passes.shapes.free_sizes import FreeSizes, Refined
from ocannlc.passes.shapes.projection import Projector
from ocannlc.passes.shapes.ranks import Ranks
from ocannlc.passes.shapes.size_classes import size_classes, symbol_for
from ocannlc.passes.shapes.solution import Solution

MAX_VARIANTS = 64
_MOST_REFINEMENTS = 200


def _names_in(operations: Sequence[object]) -> dict[str, None]:
    return {part.name: None for operation in operations for part in parts(operation) if isinstance(part, Named)}


def _choices(name: str, given: Sequence[int | range]) -> dict[str, Count]:
    """The sizes of a name's variants, by their labels. A call takes the first that fits, so fixed ones come first."""
    fixed = sorted({size for size in given if isinstance(size, int)})
    free = [symbol_for(name, values) for values in given if isinstance(values, range)]
    return {f"{name}={size}": size for size in fixed} | {f"{name}={each.range}": formula(each) for each in free}


def _entry(ranks: Ranks, projector: Projector, bindings: Mapping[str, Count]) -> tuple[Entry, FreeSizes]:
    free, weights = FreeSizes(bindings), dict(projector.weights)
    # A branch in a loop is judged by the first trip's sizes. If one turns out to change, this graph comes back.
    unjudged: Ranks | None = None
    for _ in range(_MOST_REFINEMENTS + len(ranks.graph.nodes) // 4):
        free.start_round()
        projector.weights, varying = dict(weights), len(free.varying)
        try:
            return replace(
                projector.entry("main", Solution(ranks.graph, ranks, free)), requirements=free.requirements
            ), free
        except Refined:
            if unjudged and len(free.varying) > varying:
                ranks, unjudged, free = unjudged, None, FreeSizes(bindings, free.varying)
            continue
        except Taken as taken:
            body, failure = taken.body, None
        except ShapeError as error:
            if not (other := other_side(ranks.graph, free.tensor)):
                raise
            body, failure = other, f"the call takes a branch that its sizes do not fit: {error}"
        unjudged = unjudged or (ranks if lies_in_a_loop(ranks.graph, body) else None)
        ranks, free = Ranks(with_only(ranks.graph, ranks, body, failure)), FreeSizes(bindings, free.varying)
    raise UnsupportedError(f"the free sizes have too many conditions; fix them with {dim_options(bindings)}")


def infer_shapes(graph: Graph, dims: Dims, seed: int) -> Shaped:
    """One entry for each combination of the sizes in `dims`. They share their weights. Any other name is free."""
    operations = [node.operation for node in graph.nodes if not isinstance(node.operation, Pointwise | Compose)]
    names = _names_in(operations)
    for name in dims:
        if name not in names:
            raise ShapeError(f"--dim {name}: the model has no size of that name{suggestion(name, names)}")
    given = {name: dims.get(name, [ANY_SIZE]) for name in names}
    of_inputs = _names_in([operation for operation in operations if isinstance(operation, Input)])
    if unknown := [n for n in names if n not in of_inputs and any(isinstance(size, range) for size in given[n])]:
        raise ShapeError(f"only the size of an input's axis can be free; add {dim_options(unknown)}")
    choices = [_choices(name, given[name]) for name in names]
    if (count := prod(map(len, choices))) > MAX_VARIANTS:
        raise UnsupportedError(f"--dim asks for {count} variants, and the limit is {MAX_VARIANTS}")
    ranks, projector, entries = Ranks(graph), Projector(graph, seed), []
    for labels in product(*choices):
        bindings = {name: sizes[label] for name, sizes, label in zip(names, choices, labels, strict=True)}
        entry, free = _entry(ranks, projector, bindings)
        telling = [label for label, sizes in zip(labels, choices, strict=True) if len(sizes) > 1]
        for label, variant in size_classes(entry, list(projector.weights.values()), free.twins):
            entries.append(replace(variant, name=",".join(filter(None, [*telling, label])) or "main"))
    weights = tuple(projector.weights.values())
    # What the graph states and this pass only copies can be checked once sizes are known.
    verify_program(weights, entries)
    return Shaped(weights, tuple(entries))
