"""What the verifiers of all stages share. A verifier states what it requires, and stops at the first failure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod

from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.calls import sources_of, symbols_for, symbols_in
from ocannlc.formats.ir.data import Inline
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.functions import result_type
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.indexing.index import Axis, Index
from ocannlc.formats.ir.indexing.symbolic import LARGEST_SIZE, at_shortest, is_free, is_plural, typical
from ocannlc.formats.ir.program import MAX_CELLS, AnyEntry, Role, TensorType, Types, Weight, declare
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.words import Grouping, terms_per_word


def require(holds: object, problem: str) -> None:
    if not holds:
        raise FormatError(problem)


def refuse(problem: str | None) -> None:
    """Fails on the answer of a check that gives its reason, as those that passes also use do."""
    if problem:
        raise FormatError(problem)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts the name of the tensor that is being verified before any problem."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None


def _verify_distinct(kind: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        require(name not in seen, f"two {kind} are named {name!r}")
        seen.add(name)


def verify_symbols(entry: AnyEntry) -> None:
    """It walks the whole entry, so it is spared one that shows no sign of free sizes."""
    symbols, is_block = symbols_in(entry), entry.role is Role.BLOCK
    given = symbols_for(entry) if is_block else [symbol for symbol in sources_of(entry.inputs) if not symbol.decided]
    _verify_distinct("free sizes", (symbol.name for symbol in symbols))
    for symbol in symbols:
        is_decided = symbol.decided and entry.has_control and symbol not in symbols_for(entry)
        require(symbol in given or is_decided, f"no axis of an input gives the size {symbol} alone")
        in_order = 0 <= symbol.least <= symbol.typical <= symbol.most <= LARGEST_SIZE
        require(in_order, f"the size {symbol} needs a range, and a typical value within it")


def _verify_grouping(weight: Weight, grouping: Grouping, scales: Weight | None) -> None:
    shape, size = weight.values_shape, grouping.size
    divides = 0 <= grouping.axis < len(shape) and size > 0 and shape[grouping.axis] % size == 0
    require(divides and size % terms_per_word(grouping.part) == 0, f"{weight.tensor} cannot be cut into those groups")
    expected = DType.U32, DType.BF16, grouping.divided(shape, size)
    is_complete = scales and (weight.dtype, scales.dtype, scales.shape) == expected
    require(is_complete, f"{weight.tensor} has a grouping, so it must be u32, and have a bf16 scale for each group")
    require(weight.given_as and weight.given_as.is_float, f"{weight.tensor} has a grouping, which only floats can")


def verify_program(weights: Sequence[Weight], entries: Sequence[AnyEntry]) -> None:
    """The rules that do not look inside an entry."""
    require(entries, "the program has no entry point")
    _verify_distinct("entry points", (entry.name for entry in entries))
    _verify_distinct("weights", (weight.name for weight in weights if weight.name is not None))
    scalars = {weight.tensor for weight in weights if (weight.dtype, weight.shape) == (DType.F32, ())}
    by_tensor: dict[Ref | None, Weight] = {weight.tensor: weight for weight in weights}
    is_block = [entry.role is Role.BLOCK for entry in entries]
    require(not is_block[0] and is_block == sorted(is_block), "blocks come after all other entry points")
    for entry in (entry for entry in entries if symbols_for(entry) or entry.has_control):
        verify_symbols(entry)
    for weight in weights:
        require(not is_free(*weight.shape), f"the weight {weight.tensor} has a free size")
        if weight.grouping:
            _verify_grouping(weight, weight.grouping, by_tensor.get(weight.scale))
        elif weight.scale and (weight.scale not in scalars or not weight.dtype.is_narrow):
            raise FormatError(f"{weight.tensor} has a scale, so it must be narrow, and {weight.scale} a scalar f32")
        elif not all(dtype.is_float and weight.dtype.is_float for dtype in (weight.storage, weight.given_as) if dtype):
            raise FormatError(f"{weight.tensor} changes its type, which only floats can")
        expected = prod(weight.values_shape) * (weight.given_as or weight.dtype).size
        if isinstance(weight.data, Inline) and len(weight.data.cells) != expected:
            raise FormatError(f"{weight.tensor} holds {len(weight.data.cells)} bytes, not {expected}")


def verify_interface(entry: AnyEntry, weights: Iterable[Weight], types: Types) -> None:
    """An entry's ports and updates, given the types of all its tensors."""
    _verify_distinct("inputs", (port.name for port in entry.inputs))
    _verify_distinct("outputs", (port.name for port in entry.outputs))
    require(entry.outputs or entry.role is Role.BLOCK, "the program has no output")
    for port in entry.outputs:
        declare({}, port.tensor, port.dtype, port.shape)
        found = types.get(port.tensor)
        matches = found and found.dtype is port.dtype and found.cells == prod(port.shape)
        require(matches, f"output {port.name!r} does not match its tensor {port.tensor}")
    unchanged = {weight.tensor for weight in weights if weight.name is not None}
    for update in entry.updates:
        is_like = update.weight in unchanged and types[update.weight] == types.get(update.tensor)
        require(is_like, f"{update.weight} must be a weight like {update.tensor}, and updated only once")
        unchanged.remove(update.weight)


def verify_function(function: str, operands: Sequence[DType], dtype: DType) -> None:
    if (found := result_type(function, operands, dtype)) is not dtype:
        raise FormatError(found if isinstance(found, str) else f"{function} gives {found}, and not {dtype}")


def verify_indices(indices: Iterable[Index], extents: Mapping[AxisName, int]) -> None:
    """These index expressions stand where only those axes exist."""
    for index in indices:
        if (plain := index.sole_axis()) and extents.get(plain.name) == plain.extent and is_plural(plain.extent):
            continue
        for atom in index.atoms():
            if not isinstance(atom, Axis):
                require(is_free(atom.by) or atom.by >= 1, f"an index is divided by {atom.by}")
            elif extents.get(atom.name) != atom.extent or not is_plural(atom.extent):
                raise FormatError(f"there is no axis {atom.name} of extent {atom.extent} here")
        inner = [atom.of for atom in index.atoms() if not isinstance(atom, Axis)]
        # A typical size is only a guess, which is quick to look at.
        large = (x for part in (index, *inner) for x in part.bounds() if abs(typical(x)) > MAX_CELLS << 8)
        if any(abs(at_shortest(bound)) > MAX_CELLS << 8 for bound in large):
            raise FormatError(f"the index {index} is too large")


def type_of(tensor: Ref, types: Types, index: Sequence[Index] | None = None) -> TensorType:
    """The type of an operand, which must be defined and, if it is read at an index, have an axis for each subscript."""
    if (found := types.get(tensor)) is None:
        raise FormatError(f"{tensor} is not defined before it")
    if index is not None and len(index) != len(found.shape):
        raise FormatError(f"{tensor} has {len(found.shape)} axes, but {len(index)} subscripts")
    return found
