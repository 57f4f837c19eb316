"""`shapes`: solves every size of a graph, and gives each operation its loops."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from ocannlc.formats.errors import ShapeError, UnsupportedError, suggestion
from ocannlc.formats.ir.graph import Compose, Graph, Pointwise
from ocannlc.formats.ir.refs import parts
from ocannlc.formats.ir.shaped import Shaped
from ocannlc.formats.ir.sizes import Named, dim_options
from ocannlc.formats.ir.verifying import verify_program
from ocannlc.passes.shapes.projection import Projector
from ocannlc.passes.shapes.ranks import Ranks
from ocannlc.passes.shapes.solution import Solution

MAX_VARIANTS = 64


def infer_shapes(graph: Graph, dims: Mapping[str, Sequence[int]], seed: int) -> Shaped:
    """One entry for each combination of the sizes in `dims`. They share their weights."""
    sized = (node.operation for node in graph.nodes if not isinstance(node.operation, Pointwise | Compose))
    names = {part.name: None for operation in sized for part in parts(operation) if isinstance(part, Named)}
    for name in dims:
        if name not in names:
            raise ShapeError(f"--dim {name}: the model has no size of that name{suggestion(name, names)}")
    if unbound := [name for name in names if name not in dims]:
        raise ShapeError(f"named sizes are not bound; add {dim_options(unbound)}")
    choices = {name: sorted(set(dims[name])) for name in names}
    if (count := prod(map(len, choices.values()))) > MAX_VARIANTS:
        raise UnsupportedError(f"--dim asks for {count} variants, and the limit is {MAX_VARIANTS}")
    ranks = Ranks(graph)
    projector = Projector(graph, seed)
    entries = []
    for sizes in product(*choices.values()):
        bindings = dict(zip(names, sizes, strict=True))
        label = ",".join(f"{name}={size}" for name, size in bindings.items() if len(choices[name]) > 1)
        entries.append(projector.entry(label or "main", Solution(graph, ranks, bindings)))
    weights = tuple(projector.weights.values())
    # What the graph states and this pass only copies can be checked once sizes are known.
    verify_program(weights, entries)
    return Shaped(weights, tuple(entries))
