"""Where in the model each tensor comes from: a line such as `model.py:12`, or an ONNX node.

The table lists the model's own tensors, and travels beside the program, so no pass has to keep it and no lock or
cache depends on it. A pass names a new tensor by adding a suffix to the name of the one that it is made for, as in
`scores_mul_grad_2` or `conv_dot_padded`, and the new tensor then has that one's origin.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ocannlc.formats.errors import listed
from ocannlc.formats.ir.program import TRAINING_PREFIX, Weight
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.terminal import printable

if TYPE_CHECKING:
    from ocannlc.formats.ir.graph import Graph
    from ocannlc.formats.ir.scheduled import Entry

Origins = Mapping[Ref, str]
Group = tuple[str, tuple[Ref, ...]]
"""An origin and its tensors."""

OPTIMIZER: Origins = {Ref("optimizer"): "the optimizer"}
"""For what a training step computes once for all its parameters, such as the learning rate."""

_MOST_LISTED = 6


def origins_in(model: "Graph") -> Origins:
    """An input, a weight or a number counts as part of the first operation that reads it."""
    from ocannlc.formats.ir import graph

    origins = {node.name: node.origin.place for node in model.nodes}
    leaves = {node.name for node in model.nodes if isinstance(node.operation, graph.Leaf)}
    for node in reversed(model.nodes):
        origins |= dict.fromkeys(leaves.intersection(graph.operands(node.operation)), node.origin.place)
    return origins


def places_of(tensors: Iterable[Ref], origins: Origins) -> tuple[str, ...]:
    """The distinct origins of these tensors, where they are known."""
    places: dict[str, None] = {}
    for name in tensors:
        while name and name not in origins:
            name = Ref(name.rpartition("_")[0])
        if name:
            places[origins[name]] = None
    return tuple(places)


class KernelSources(NamedTuple):
    """What a kernel is in the model's terms."""

    origins: tuple[str, ...]
    weights: tuple[str, ...]


def kernel_sources(entry: "Entry", weights: Iterable[Weight], origins: Origins) -> Iterator[KernelSources]:
    """The sources of each kernel, with the weights that it reads through setup kernels, copies and casts."""
    own = (weight for weight in weights if not (weight.name or "").startswith(TRAINING_PREFIX))
    # The tensors that are made of weights alone, and the names of those weights.
    made_of = {weight.tensor: [weight.name] if weight.name else [] for weight in own}
    for kernel in entry.kernels:
        read: list[str] = []
        for stage in (nest.stage for nest in kernel.nests):
            names = list(dict.fromkeys(name for load in stage.loads for name in made_of.get(load.tensor, ())))
            is_copy = len(names) == 1 and not stage.reduce and all(load.tensor in made_of for load in stage.loads)
            if kernel.setup or is_copy:
                made_of[stage.name] = names
            read += names
        tensors = (name for nest in kernel.nests for name in (*nest.inlined, nest.stage.name))
        yield KernelSources(places_of(tensors, origins), tuple(dict.fromkeys(read)))


def by_place(origins: Origins) -> tuple[Group, ...]:
    """The table as files hold it."""
    tensors: dict[str, list[Ref]] = {}
    for name, place in origins.items():
        tensors.setdefault(place, []).append(name)
    return tuple((place, tuple(names)) for place, names in tensors.items())


def by_tensor(groups: Iterable[Group]) -> Origins:
    return {name: place for place, names in groups for name in names}


def origin_text(origins: Sequence[str], weights: Sequence[str]) -> str:
    """One line that says which part of the model a kernel is."""
    parts = {"from": origins, "weights": weights}
    text = "; ".join(f"{word} {listed(names, _MOST_LISTED)}" for word, names in parts.items() if names)
    return printable(text).replace("\n", " ")
