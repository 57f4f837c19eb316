"""Says which values of its free sizes an entry is tuned for, and splits it where one schedule cannot serve them all.

With few rows, a product waits for its weights, so threads must share out the columns. With many, it is bound by
arithmetic, and each thread takes its own rows through several layers. So such a model gets a variant for each case.
For a decoder with a cache, few rows means one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from ocannlc.formats.ir.calls import decided_in, specialised, symbols_for
from ocannlc.formats.ir.indexing.symbolic import Count, Floor, Symbol, atoms_of, formula, is_free, symbols_of, value_at
from ocannlc.formats.ir.indexing.symbolic import typical as typical_of
from ocannlc.formats.ir.program import Shape, Weight, leaf_types
from ocannlc.formats.ir.shaped import Contract, Entry, Scatter
from ocannlc.passes.common.dependence import downstream

# They are odd, and stay so when halved, so that no schedule counts on whole vectors.
TYPICAL_LENGTH, _TYPICAL_SIDE, _FEW, _TYPICAL_FILL = 129, 257, 11, 513
_MANY_FRAMES, _LONGEST_SIGNAL = 32, (1 << 18) + 1
# The uses of each weight in one call, from which a product is bound by arithmetic.
_MANY_USES = 24
# Weights with fewer cells stay in the cache, and an example with fewer is too small to be a task.
_MANY_WEIGHTS, _LARGE_EXAMPLE = 1 << 18, 1 << 12


def symbol_for(name: str, values: range, typical: int = TYPICAL_LENGTH) -> Symbol:
    return Symbol(name, values[0], values[-1], min(max(typical, values[0]), values[-1]))


def _tuned(symbol: Symbol, typical: int) -> Count:
    return formula(replace(symbol, typical=min(max(typical, symbol.least), symbol.most)))


def _typical_signal(length: Symbol, extents: Iterable[Count]) -> int:
    """A signal, such as speech, is long enough to leave many frames after all its strides."""
    frames = [size for size in extents if symbols_of(size) == [length]]
    growing = [size for size in frames if value_at(size, {length.name: _LONGEST_SIGNAL}) >= _MANY_FRAMES]
    samples = _TYPICAL_SIDE
    while any(value_at(size, {length.name: samples}) < _MANY_FRAMES for size in growing):
        samples = 2 * samples - 1
    return samples


def _weight_products(entry: Entry, weights: Sequence[Weight]) -> Iterator[tuple[Shape, int]]:
    """The loops of each product with a weight, and the cells of that weight."""
    shapes = {name: kind.shape for name, kind in leaf_types(weights, ()).items()} | {
        n.name: n.shape for n in entry.nodes
    }
    varying = downstream(entry.nodes, [port.tensor for port in entry.inputs])
    for node in entry.nodes:
        if isinstance(product := node.operation, Contract) and len(product.operands) == 2 and node.name in varying:
            for read in product.operands:
                if read.tensor not in varying and not is_free(*shapes[read.tensor]):
                    yield product.loops, prod(shapes[read.tensor])


def _writes_a_cache(entry: Entry) -> bool:
    updated = {update.weight for update in entry.updates}
    scatters = (node.operation for node in entry.nodes if isinstance(node.operation, Scatter))
    return any(scatter.reduction == "last" and scatter.base in updated for scatter in scatters)


def _retuned(entry: Entry, values: Mapping[str, Count], twins: Mapping[str, Count]) -> Entry:
    values = dict(values)
    for symbol in sorted(decided_in(entry) if twins else (), key=lambda symbol: symbol.decided):
        if symbol.name in twins:
            values[symbol.name] = _tuned(symbol, typical_of(value_at(twins[symbol.name], values)))
    return specialised(entry, values)


def size_classes(entry: Entry, weights: Sequence[Weight], twins: Mapping[str, Count]) -> list[tuple[str, Entry]]:
    """The variants that take the entry's place, each with what its name gains.

    `twins` has the size that each twin within a branch stands for, from the outermost branch in.
    """
    if not (symbols := symbols_for(entry)):
        return [("", entry)]
    originals: dict[str, Count] = {}
    for name, size in twins.items():
        originals[name] = value_at(size, originals)
    products = list(_weight_products(entry, weights))
    work, weight_cells = sum(prod(loops) for loops, _ in products), sum(cells for _, cells in products)
    # Where there are products, only their extents count. A running total of positions divides a length too.
    shapes = [loops for loops, _ in products] or [node.shape for node in entry.nodes]
    extents = {value_at(size, originals) for size in {size for shape in shapes for size in shape}}
    sides = symbols_of(*(atom.of for size in extents for atom in atoms_of(size) if isinstance(atom, Floor)))
    lengths = symbols_of(*(size for port in entry.inputs for size in port.shape[1:]))
    typical = {symbol.name: _TYPICAL_SIDE if symbol in sides else TYPICAL_LENGTH for symbol in symbols}
    if products and len(sides) == 1:
        typical[sides[0].name] = _typical_signal(sides[0], extents)

    def uses(changed: Mapping[str, int]) -> float:
        return typical_of(value_at(value_at(work, originals), typical | dict(changed))) / weight_cells

    # A batch is tuned for one example, if one is enough to work on. More examples are then more tasks.
    for name in (symbol.name for symbol in symbols if symbol not in lengths):
        cells = max(value_at(prod(port.shape), typical | {name: 1}) for port in entry.inputs)
        if uses({name: 1}) >= _MANY_USES if weight_cells else cells >= _LARGE_EXAMPLE:
            typical[name] = 1
    values = {symbol.name: _tuned(symbol, typical[symbol.name]) for symbol in symbols}
    for symbol in symbols if weight_cells >= _MANY_WEIGHTS else ():
        name, whole = symbol.name, range(symbol.least, symbol.most + 1)
        enough = next((n for n in range(1, typical[name]) if uses({name: n}) >= _MANY_USES), 0)
        if enough > _FEW and 1 in whole and _writes_a_cache(entry):
            values |= {each.name: _tuned(each, _TYPICAL_FILL) for each in decided_in(entry) if each.is_bounded}
            one = _retuned(entry, values | {name: 1}, twins)
            return [(f"{name}=1", one), (f"{name}={symbol.range}", _retuned(entry, values, twins))]
        if symbol not in sides and enough > _FEW and enough in whole[1:]:
            classes = symbol_for(name, range(whole[0], enough), _FEW), symbol_for(name, range(enough, whole.stop))
            return [
                (f"{name}={each.range}", _retuned(entry, values | {name: formula(each)}, twins)) for each in classes
            ]
    return [("", _retuned(entry, values, twins))]
