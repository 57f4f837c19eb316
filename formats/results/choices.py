"""What the search decides for one subgraph, with no cost in it. Lock files hold these."""

from ocannlc.formats.frozen import frozen, interned
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.refs import Ref


@interned
class Form:
    """The axes along a nest's lanes and down its tile's rows, and how a product's operands are packed for that."""

    across: tuple[AxisName, ...] = ()
    down: tuple[AxisName, ...] = ()
    # The operand along the lanes lies in panels this wide: in a copy, or else as a weight that is stored so.
    panels: int = 0
    copied: bool = False
    # The other operand is copied into panels of this many rows.
    row_panels: int = 0


@frozen
class NestChoice:
    """The copies of a stage `x` are the nests `x.pack` and `x.rows`. The rest is as in `Tiling`."""

    name: Ref
    form: Form
    rows: int = 1
    vectors: int = 1
    rows_outside: bool = True
    unroll: int = 1
    rolled: bool = False
    prefetch: bool = False
    blocking: Blocking | None = None


@frozen
class KernelChoice:
    """`grid` has axes of the first nest, each with a task's size along it."""

    grid: tuple[tuple[int, int], ...]
    nests: tuple[NestChoice, ...]


@frozen
class Choices:
    """`stages` names all the subgraph's stages in order, so that other names for the same content can be matched."""

    stages: tuple[Ref, ...]
    inlined: tuple[Ref, ...]
    kernels: tuple[KernelChoice, ...]
