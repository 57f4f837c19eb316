"""The verifier of an entry's statements. With the checks that a call makes, they cannot leave their memory."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ocannlc.formats.ir.calls import decided_in, symbols_for
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.statements import Statement, all_of, definitions, written_by
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.program import Role
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.verifiers.verifying import require

if TYPE_CHECKING:
    from ocannlc.formats.ir.affine import Entry

Variables = dict[Ref, DType | None]
"""The type of each variable that has a value. An empty one has none yet."""


class _Verifier:
    def __init__(self, entry: "Entry", blocks: Mapping[str, "Entry"]) -> None:
        self.blocks, self.last = blocks, entry.control[-1]
        self.rows = {each.target for each in all_of(entry.control) if isinstance(each, control.Row)}
        self.inputs = {port.tensor for port in entry.inputs}
        self.outputs = {port.tensor for port in entry.outputs}
        self.defined = {
            name for each in all_of(entry.control) if isinstance(each, control.Bind) for name in each.defines
        }

    def read(self, name: object, dtype: DType | None, variables: Variables) -> DType | None:
        if not isinstance(name, Ref):
            return None
        require(name in variables, f"the variable {name} is read before it has a value")
        require(not dtype or variables[name] in (None, dtype), f"the variable {name} must hold {dtype}")
        return variables[name] or dtype

    def run(self, run: control.Run, variables: Variables) -> None:
        require(run.block in self.blocks, f"there is no block {run.block!r}")
        block = self.blocks[run.block]
        fits = (len(run.inputs), len(set(run.outputs) - set(run.inputs))) == (len(block.inputs), len(block.outputs))
        require(
            fits and len(run.outputs) == len(block.outputs), f"{run.block!r} needs a variable for each of its ports"
        )
        require(not block.updates or run is self.last, "only an entry's last block may update weights")
        for name, port in zip(run.inputs, block.inputs, strict=True):
            self.read(name, port.dtype, variables)
        variables.update((name, port.dtype) for name, port in zip(run.outputs, block.outputs, strict=True))

    def statement(self, statement: Statement, variables: Variables, loop: control.While | None) -> None:
        protected = self.inputs | (set() if statement is self.last else self.outputs)
        protected |= set() if isinstance(statement, control.Row) else self.rows
        require(protected.isdisjoint(written_by(statement)), "a statement writes an input, an output or a row")
        match statement:
            case control.Run():
                self.run(statement, variables)
            case control.Bind(sizes, values, defines):
                defined = [symbol for symbol, _ in definitions(statement) if symbol.decided]
                require(len(sizes) == len(values) and len(defined) == len(defines), "each size needs a value")
                for value in values:
                    self.read(value, DType.I64, variables)
            case control.Copy(target, source):
                require(target != source, f"{target} is copied to itself")
                variables[target] = self.read(source, None, variables)
            case control.Append(target, source):
                require(target != source, f"{target} is appended to itself")
                variables[target] = self.read(target, self.read(source, None, variables), variables)
            case control.Row(target, source):
                changed = [name for each in all_of(loop.body if loop else ()) for name in written_by(each)]
                require(loop and source not in (loop.trip, *changed), "a row needs a loop that leaves its source alone")
                require(target not in variables, f"the row {target} is defined twice")
                variables[target] = self.read(source, None, variables)
            case control.Sort(target, source, dtype):
                require(target != source and not dtype.is_narrow, "a sort takes wide cells, and cannot overwrite them")
                self.read(source, dtype, variables)
                variables[target] = DType.I64
            case control.While(trip, body, count, condition):
                changed = [name for each in all_of(body) for name in written_by(each)]
                require(trip not in changed and condition != trip, f"only its loop may change {trip}")
                self.read(count, DType.I64, variables)
                self.read(condition, DType.BOOL, variables)
                variables[trip] = DType.I64
                self.body(body, variables, statement)
            case control.If(condition, then, otherwise):
                self.read(condition, DType.BOOL, variables)
                first, second = (self.body(side, variables, None) for side in (then, otherwise))
                for name in first.keys() & second.keys():
                    # A loop's stack may be empty, and so agrees with any type on the other side.
                    if len(types := {first[name], second[name]} - {None}) <= 1:
                        variables[name] = next(iter(types), None)

    def body(self, statements: Sequence[Statement], outer: Variables, loop: control.While | None) -> Variables:
        variables = dict(outer)
        for statement in statements:
            self.statement(statement, variables, loop)
        return variables


def verify_control(entry: "Entry", entries: Sequence["Entry"]) -> None:
    blocks = {other.name: other for other in entries if other.role is Role.BLOCK}
    is_bare = not (entry.stages or entry.updates or entry.checks) and entry.role is not Role.BLOCK
    require(is_bare, "an entry with statements is no block, and has no stages, updates or checks of its own")
    verifier, last = _Verifier(entry, blocks), entry.control[-1]
    verifier.body(entry.control, {port.tensor: port.dtype for port in entry.inputs}, None)
    given = zip(last.outputs, blocks[last.block].outputs, strict=True) if isinstance(last, control.Run) else ()
    same = [(name, p.dtype, p.shape) for name, p in given] == [(p.tensor, p.dtype, p.shape) for p in entry.outputs]
    require(same and entry.outputs, "an entry's last statement must run the block that gives its outputs")
    used = [blocks[each.block].sizes for each in all_of(entry.control) if isinstance(each, control.Run)]
    symbols = {*decided_in(entry), *(symbol for sizes in used for symbol in sizes), *symbols_for(entry)}
    require(len({symbol.name for symbol in symbols}) == len(symbols), "two free sizes have one name")
    for symbol in symbols.difference(symbols_for(entry)):
        require(symbol.name in verifier.defined, f"no statement defines the size {symbol}")
