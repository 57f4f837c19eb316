"""Stores weights as integers of 8 or 4 bits, in groups along the axis that their product sums, with a scale each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from warnings import warn

from ocannlc.formats.config.settings import ConfigWarning
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.control.bodies import Entered
from ocannlc.formats.ir.data import Filled
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.axes import RESULT
from ocannlc.formats.ir.indexing.index import Index, axes, flatten, named, names_in, unflatten
from ocannlc.formats.ir.program import Weight, leaf_types
from ocannlc.formats.ir.refs import Namer, Ref, rename_refs
from ocannlc.formats.ir.shaped import Access, Contract, Reshape, Shaped, namer_for
from ocannlc.formats.ir.words import FEWEST_DECODED, GROUP, Grouping, Part, place_in_word, terms_per_word
from ocannlc.passes.common.dependence import sources_of, upstream
from ocannlc.passes.common.values import Builder, Value
from ocannlc.passes.lower.roles import Roles, is_product, moved_by, must_stay_exact, widened_by

# name: the part of a word that holds one code
INTEGERS: dict[str, Part] = {"int8": "byte", "int4": "nibble"}
# In the order of preference.
_GROUP_SIZES = (GROUP, 40, 24, 48, 16, 56)


def _behind_views(read: Access, roles: Roles) -> Access:
    while node := roles.nodes.get(read.tensor):
        match node.operation:
            case Contract(_, result, (source,)) if moved_by(node) and result == axes(RESULT, node.shape):
                at = named(RESULT, read.index)
                read = Access(source.tensor, tuple(index.substitute(at) for index in source.index))
            case Reshape(source) | Entered(_, source):
                read = Access(source, unflatten(flatten(read.index, node.shape), roles.types[source].shape))
            case _ if narrow := widened_by(node, roles.types):
                read = Access(narrow, read.index)
            case _:
                break
    return read


def _summed_axes(entries: Sequence[Roles]) -> dict[Ref, list[int]]:
    """For each tensor that a product reads, the axes that the first such product sums."""
    found: dict[Ref, list[int]] = {}
    for roles in entries:
        for product in (node.operation for node in roles.nodes.values() if is_product(node)):
            assert isinstance(product, Contract)
            for read in (_behind_views(read, roles) for read in product.operands):
                summed = [n for n, at in enumerate(read.index) if at.names().isdisjoint(names_in(product.result))]
                found.setdefault(read.tensor, summed)
    return found


def _grouping(weight: Weight, part: Part, candidates: Sequence[int]) -> Grouping | None:
    """Along the longest of these axes that groups can divide."""
    longest_first = sorted(candidates, key=lambda axis: -weight.shape[axis])
    fitting = ((axis, size) for axis in longest_first for size in _GROUP_SIZES if weight.shape[axis] % size == 0)
    return next((Grouping(part, axis, size) for axis, size in fitting), None)


def _last_layers(entries: Sequence[Roles]) -> Iterator[Ref]:
    """What reaches an output through one product. No later layer averages out its error."""
    for roles in entries:
        nodes = list(roles.nodes.values())
        ends = upstream(nodes, roles.outputs, lambda node: () if is_product(node) else sources_of(node))
        last = [node for node in nodes if is_product(node) and node.name in ends]
        # With residual connections, every layer's last product does.
        yield from (_behind_views(read, roles).tensor for node in last[-1:] for read in shaped.accesses(node.operation))


def _small(weights: Sequence[Weight]) -> list[Ref]:
    """Those with under a quarter of the cells of the weight that the median cell is in, such as shared keys' are.

    More bits cost little there, and as much passes through them as through the others.
    """
    sizes = sorted(prod(weight.shape) for weight in weights)
    median = next((size for size, total in zip(sizes, accumulate(sizes), strict=True) if 2 * total >= sum(sizes)), 0)
    return [weight.tensor for weight in weights if 4 * prod(weight.shape) < median]


def groupings(
    weights: Sequence[Weight], entries: Sequence[Roles], storage: str, asked: Mapping[Ref, str], state: set[Ref]
) -> dict[Ref, Grouping]:
    """`asked` has the types that were asked for by name."""
    summed, found = _summed_axes(entries), {}
    tables = {tensor for roles in entries for tensor in roles.tables}
    multiplied = [weight for weight in weights if weight.tensor in summed and weight.tensor not in tables]
    sensitive = tables.union(_last_layers(entries), _small(multiplied))
    for weight in weights:
        tensor, wanted = weight.tensor, asked.get(weight.tensor, storage)
        if wanted in INTEGERS and tensor in asked and tensor in state:
            raise ConfigError(f"precision.weights: {weight.name} is trained or is state, so it cannot be {wanted}")
        if wanted not in INTEGERS or weight.dtype.widened is not DType.F32 or tensor in state:
            continue
        part: Part = "byte" if tensor in sensitive and tensor not in asked else INTEGERS[wanted]
        last = range(len(weight.shape))[-1:]
        grouping = _grouping(weight, part, summed.get(tensor, last if tensor in tables or tensor in asked else ()))
        if tensor in asked and not grouping:
            raise ConfigError(
                f"precision.weights: {weight.name} has the shape {list(weight.shape)}, and {wanted} needs an axis "
                "that its product sums to be a multiple of 16, 24, 40 or 56"
            )
        is_worthwhile = weight.name and not must_stay_exact(tensor, entries) and prod(weight.shape) >= FEWEST_DECODED
        if grouping and (tensor in asked or is_worthwhile):
            found[tensor] = grouping
    if storage in INTEGERS and not found:
        warn(
            f"precision.storage is {storage}, and no weight of this model can be stored so", ConfigWarning, stacklevel=1
        )
    return found


def _decoded(builder: Builder, weight: Weight) -> Value:
    grouping, shape, builder.stem = weight.grouping, weight.values_shape, f"{weight.tensor}_decoded"
    assert grouping and weight.scale
    cell, terms = axes(RESULT, shape), terms_per_word(grouping.part)

    def shared_by(count: int) -> list[Index]:
        return [index // count if axis == grouping.axis else index for axis, index in enumerate(cell)]

    places = builder.add(shaped.Iota(), DType.U32, (terms,))
    place = places.at([place_in_word(grouping.part, cell[grouping.axis] % terms)], shape)
    codes = builder.pointwise(grouping.part, builder.whole(weight.tensor).at(shared_by(terms), shape), place)
    scales = builder.whole(weight.scale).cast(DType.F32).at(shared_by(grouping.size), shape)
    return (codes.cast(DType.I32) - grouping.zero).cast(DType.F32) * scales


def _reading_codes(entry: shaped.Entry, roles: Roles, weights: Sequence[Weight], namer: Namer) -> shaped.Entry:
    builder, renamed = Builder(leaf_types(weights, entry.inputs), (), namer), dict[Ref, Ref]()
    grouped, wide = {weight.tensor: weight for weight in weights if weight.grouping}, dict[Ref, Value]()

    def current(name: Ref) -> Ref:
        """A weight is decoded just before it is first read."""
        if name in grouped and name not in wide:
            wide[name] = _decoded(builder, grouped[name])
        return wide[name].cast(roles.types[name].dtype).tensor if name in grouped else renamed.get(name, name)

    for node in entry.nodes:
        if (narrow := widened_by(node, roles.types)) in grouped:
            current(narrow)
            renamed[node.name] = wide[narrow].tensor
        else:
            builder.keep(rename_refs(node, current))
    outputs, updates = rename_refs((entry.outputs, entry.updates), current)
    own = (name for name in roles.nodes if name not in renamed)
    nodes = builder.needed_by([*own, *(end.tensor for ends in (outputs, updates) for end in ends)])
    return replace(entry, nodes=nodes, outputs=outputs, updates=updates)


def with_integer_weights(program: Shaped, entries: Sequence[Roles], chosen: Mapping[Ref, Grouping]) -> Shaped:
    namer, weights = namer_for(program), list[Weight]()
    for weight in program.weights:
        if not (grouping := chosen.get(weight.tensor)):
            weights.append(weight)
            continue
        words, groups = (grouping.divided(weight.shape, n) for n in (terms_per_word(grouping.part), grouping.size))
        rows = "|->" + ",".join(map(str, groups))
        scales = Weight(None, namer(f"{weight.tensor}_scales"), DType.BF16, groups, rows, Filled(1.0), False)
        weights += (replace(weight.retyped(DType.U32), shape=words, scale=scales.tensor, grouping=grouping), scales)
    pairs = zip(program.entries, entries, strict=True)
    return Shaped(tuple(weights), tuple(_reading_codes(*pair, weights, namer.copy()) for pair in pairs))
