"""The code of an entry's statements: it sizes their variables, and calls the blocks.

Data can make a size anything, so this code checks what a host checks before an ordinary call. Its arithmetic on sizes
notices overflow, and a count of bytes that has overflowed is a request for memory that no host grants.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, count
from math import prod

from ocannlc.formats.ir.calls import decided_in, symbols_for, symbols_in, unproved_extents
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.needs import sorting_bytes
from ocannlc.formats.ir.control.statements import Statement, all_of, written_by
from ocannlc.formats.ir.indexing.symbolic import Atom, Count, Floor, Formula, Symbol, formula, is_free, surely
from ocannlc.formats.ir.objects import NOT_GRANTED, WORKING, Frame, Variable
from ocannlc.formats.ir.program import Requirement, TensorType
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Scheduled, aligned
from ocannlc.formats.ir.verifiers.legality import MAX_TASKS
from ocannlc.formats.targets.machine import PAGE_BYTES
from ocannlc.passes.codegen.cpu import sorting
from ocannlc.passes.codegen.cpu.control_routines import OVERFLOWED, ROUTINES

# A loop whose end is not known asks its host this often whether to go on.
_TRIPS_PER_POLL = 1024


def setup_count(block: Entry) -> int:
    return sum(kernel.setup for kernel in block.kernels)


class ControlWriter:
    """Writes `step_N` for an entry with control.

    Its kernels, as `first` and `last` count them, are the setup kernels of all its blocks, and then for each outermost
    statement the other kernels of its block, or else one that stands for a whole loop, branch or sort.
    """

    def __init__(self, program: Scheduled, number: int) -> None:
        self.entry = entry = program.entries[number]
        self.numbers = {other.name: n for n, other in enumerate(program.entries)}
        runs = (each for each in all_of(entry.control) if isinstance(each, control.Run))
        self.blocks = {run.block: program.entries[self.numbers[run.block]] for run in runs}
        *offsets, self.constant_bytes = accumulate((b.bytes_in("constant") for b in self.blocks.values()), initial=0)
        self.constants = dict(zip(self.blocks, offsets, strict=True))
        names = [*(p.tensor for p in entry.inputs), *(name for s in all_of(entry.control) for name in written_by(s))]
        self.variables = {name: n for n, name in enumerate(dict.fromkeys(names), WORKING + 1)}
        self.variable_count = WORKING + 1 + len(self.variables)
        # The words of the entry's own arena: a failed check's value, the decided outputs' extents, and every size.
        self.extents = [size for port in entry.outputs if decided_in(port.shape) for size in port.shape]
        self.symbols = symbols_in((entry, tuple(block.sizes for block in self.blocks.values())))
        self.words = {symbol.name: n for n, symbol in enumerate(self.symbols, 1 + len(self.extents))}
        self.arena_bytes = aligned(8 * (1 + len(self.extents) + len(self.words)))
        self.faults = {"the call needs more memory than it can have": NOT_GRANTED}
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._serials = count()
        # The sizes that the present statement has worked out.
        self._known: dict[object, str] = {}
        self.text = self._module(f"step_{number}")

    def value(self, instruction: str) -> str:
        self.lines.append(f"  {(name := f'%v{next(self._serials)}')} = {instruction}")
        return name

    def effect(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def label(self) -> str:
        return f"at{next(self._serials)}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def word(self, base: str, number: int | str) -> str:
        return self.value(f"getelementptr i64, ptr {base}, i64 {int(number) if isinstance(number, int) else number}")

    def load(self, base: str, number: int, kind: str = "i64") -> str:
        return self.value(f"load {kind}, ptr {self.word(base, number)}")

    def store(self, value: str, base: str, number: int) -> None:
        self.effect(f"store {value}, ptr {self.word(base, number)}")

    def field(self, variable: Ref | int, field: Variable) -> int:
        return len(Variable) * (variable if isinstance(variable, int) else self.variables[variable]) + field

    def address(self, variable: Ref | int) -> str:
        return self.load("%table", self.field(variable, Variable.ADDRESS), "ptr")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        taken, after, known = self.label(), self.label(), dict(self._known)
        self.effect(f"br i1 {condition}, label %{taken}, label %{after}")
        self.start(taken)
        yield
        self.effect(f"br label %{after}")
        self.start(after)
        self._known = known

    def fail(self, message: str, value: str) -> None:
        self.store(f"i64 {value}", "%own", 0)
        self.effect(f"store i64 {self.faults.setdefault(message, len(self.faults) + 1)}, ptr %status")
        self.effect("br label %done")

    def require(self, holds: str, message: str = "", value: str = "0") -> None:
        """With no message, the host has the reason."""
        fine, failed = self.label(), self.label()
        self.effect(f"br i1 {holds}, label %{fine}, label %{failed}")
        self.start(failed)
        self.fail(message or next(iter(self.faults)), value)
        self.start(fine)

    def arithmetic(self, function: str, first: str, second: str) -> str:
        return self.value(f"call i64 @size.{function}(i64 {first}, i64 {second})")

    def atom(self, atom: Atom) -> str:
        if atom not in self._known:
            if isinstance(atom, Symbol):
                self._known[atom] = self.load("%own", self.words[atom.name])
            elif isinstance(atom, Floor):
                self._known[atom] = self.arithmetic("quotient", self.size(atom.of), self.size(atom.by))
            else:
                self._known[atom] = self.arithmetic("max", self.size(atom.of), "0")
        return self._known[atom]

    def size(self, size: Count | Ref) -> str:
        if isinstance(size, Ref):
            return self.value(f"load i64, ptr {self.sized(size, 8)}")
        if not isinstance(size, Formula):
            return str(size if size.bit_length() < 64 else OVERFLOWED)
        if size not in self._known:
            total = None
            for atoms, scale in size.terms:
                term, *factors = [*map(self.atom, atoms), *([self.size(scale)] if scale != 1 or not atoms else [])]
                for factor in factors:
                    term = self.arithmetic("mul", term, factor)
                total = self.arithmetic("add", total, term) if total else term
            self._known[size] = str(total)
        return self._known[size]

    def demand(self, need: Requirement) -> None:
        gap = self.size(need.right - need.left)
        holds = self.value(f"icmp {'eq' if need.is_equation else 'sge'} i64 {gap}, 0")
        self.require(holds, control.requirement_fault(need), self.value(f"call i64 @llvm.abs.i64(i64 {gap}, i1 false)"))

    def demand_natural(self, sizes: Iterable[Count]) -> None:
        for size in sizes:
            self.demand(Requirement(0, size, False, "an axis"))

    def sized(self, variable: Ref, size: Count) -> str:
        """The address of a variable that must hold so many bytes."""
        held = self.load("%table", self.field(variable, Variable.BYTES))
        self.require(
            self.value(f"icmp eq i64 {held}, {self.size(size)}"),
            "a tensor has {} bytes, which its shape does not fit",
            held,
        )
        return self.address(variable)

    def reserved(self, variable: Ref | int, size: str, kept: str = "0") -> str:
        """The address of a variable that is now to hold so many bytes."""
        number = variable if isinstance(variable, int) else self.variables[variable]
        self.require(self.value(f"call i1 @reserve(ptr %frame, ptr %table, i64 {number}, i64 {size}, i64 {kept})"))
        return self.address(variable)

    def working(self, size: str) -> str:
        """The address of memory for one statement. Its BYTES keep the most that any of this call has needed."""
        so_far = self.load("%table", self.field(WORKING, Variable.BYTES))
        return self.reserved(WORKING, self.arithmetic("max", size, so_far))

    def pages(self, size: Count) -> str:
        return self.value(f"and i64 {self.arithmetic('add', self.size(size), str(PAGE_BYTES - 1))}, {-PAGE_BYTES}")

    def call(self, block: Entry, first: str, last: str) -> None:
        arena, stride = self.pages(block.bytes_in("arena")), self.pages(block.bytes_in("scratch"))
        needed = self.arithmetic("add", arena, self.arithmetic("mul", stride, self.load("%frame", Frame.THREADS)))
        for tasks in dict.fromkeys(kernel.tasks for kernel in block.kernels if is_free(kernel.tasks)):
            self.require(
                self.value(f"icmp ule i64 {self.size(tasks)}, {MAX_TASKS}"), "a kernel would have over 2^30 tasks"
            )
        working = self.working(needed)
        for number, symbol in enumerate(block.sizes):
            self.store(f"i64 {self.atom(symbol)}", "%sizes", number)
        words = {
            Frame.ARENA: f"ptr {working}",
            Frame.SCRATCH: f"ptr {self.value(f'getelementptr i8, ptr {working}, i64 {arena}')}",
            Frame.SCRATCH_STRIDE: f"i64 {stride}",
            Frame.CONSTANTS: f"ptr {self.value(f'getelementptr i8, ptr %constants, i64 {self.constants[block.name]}')}",
        }
        for word, value in words.items():
            self.store(value, "%frame", word)
        self.declarations[f"declare i64 @step_{self.numbers[block.name]}(ptr, i64, i64)"] = None
        status = self.value(f"call i64 @step_{self.numbers[block.name]}(ptr %frame, i64 {first}, i64 {last})")
        if block.checks:
            self.pass_on(block, status, working)

    def pass_on(self, block: Entry, status: str, arena: str) -> None:
        """A block's failed check becomes the entry's."""
        offsets, fine = {nest.stage.name: nest.storage.offset for _, nest in block.nests()}, self.label()
        labels, known = [self.label() for _ in block.checks], self._known
        cases = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(labels, 1))
        self.effect(f"switch i64 {status}, label %{fine} [{cases}]")
        for label, check in zip(labels, block.checks, strict=True):
            self.start(label)
            self._known = dict(known)
            place = self.value(f"getelementptr i8, ptr {arena}, i64 {self.size(offsets[check.tensor])}")
            self.fail(check.message, self.value(f"load i64, ptr {place}"))
        self.start(fine)
        self._known = known

    def run(self, run: control.Run, first: str | None = None, last: str | None = None) -> None:
        block, is_last = self.blocks[run.block], run is self.entry.control[-1]
        self.demand_natural(unproved_extents(block))
        for number, (name, port) in enumerate(zip(run.inputs, block.inputs, strict=True)):
            self.store(f"ptr {self.sized(name, TensorType(port.dtype, port.shape).bytes)}", "%ports", number)
        for number, (name, port) in enumerate(zip(run.outputs, block.outputs, strict=True)):
            callers = len(self.entry.inputs) + number
            if is_last and not decided_in(port.shape):
                address = self.load("%given", callers, "ptr")
            else:
                address = self.reserved(name, self.size(TensorType(port.dtype, port.shape).bytes))
                if is_last:
                    self.store(f"ptr {address}", "%given", callers)
            self.store(f"ptr {address}", "%ports", len(run.inputs) + number)
        for number, extent in enumerate(self.extents if is_last else (), 1):
            self.store(f"i64 {self.size(extent)}", "%own", number)
        self.call(block, first or str(setup_count(block)), last or str(len(block.kernels)))

    def bind(self, bind: control.Bind) -> None:
        values = list(map(self.size, bind.values))
        for symbol, number in control.definitions(bind):
            above = self.value(f"sub i64 {values[number]}, {symbol.least}")
            fits = self.value(f"icmp ule i64 {above}, {symbol.most - symbol.least}")
            self.require(fits, control.range_fault(symbol, bind.origin), values[number])
            self.store(f"i64 {values[number]}", "%own", self.words[symbol.name])
        self._known = {}
        defined = {(formula(symbol), number) for symbol, number in control.definitions(bind)}
        for number, (size, value) in enumerate(zip(bind.sizes, values, strict=True)):
            if (size, number) not in defined:
                same = self.value(f"icmp eq i64 {value}, {self.size(size)}")
                self.require(same, control.size_fault(size, bind.origin), value)
        for need in bind.requirements:
            self.demand(need)

    def append(self, target: Ref, source: Ref, kept: str) -> None:
        size = self.load("%table", self.field(source, Variable.BYTES))
        start = self.reserved(target, self.arithmetic("add", kept, size), kept)
        end = self.value(f"getelementptr i8, ptr {start}, i64 {kept}")
        self.effect(f"call void @llvm.memcpy.p0.p0.i64(ptr {end}, ptr {self.address(source)}, i64 {size}, i1 false)")

    def row(self, row: control.Row, trip: str) -> None:
        self.demand_natural(size for size in (row.rows, row.bytes) if not surely(0, size))
        start, rows, size = self.sized(row.source, row.rows * row.bytes), self.size(row.rows), self.size(row.bytes)
        self.require(self.value(f"icmp slt i64 {trip}, {rows}"), control.row_fault(row.origin), rows)
        position = self.value(f"sub i64 {self.value(f'sub i64 {rows}, 1')}, {trip}") if row.reverse else trip
        address = self.value(f"getelementptr i8, ptr {start}, i64 {self.value(f'mul i64 {position}, {size}')}")
        self.point(row.target, address, size)

    def sort(self, sort: control.Sort) -> None:
        self.demand_natural(size for size in (sort.lines, sort.count) if not surely(0, size))
        self.demand(Requirement(sort.count, sort.length, False, "a sort"))
        lines, length, count = map(self.size, (sort.lines, sort.length, sort.count))
        fits = self.value(f"icmp ule i64 {length}, {sorting.MAX_LENGTH}")
        self.require(fits, "a sort takes lines of under 2^32 cells, and these have {}", length)
        source = self.sized(sort.source, sort.lines * sort.length * sort.dtype.size)
        target = self.reserved(sort.target, written := self.size(sort.lines * sort.count * 8))
        with self.when(self.value(f"icmp ne i64 {written}, 0")):
            tasks = self.size(sort.lines * sort.length // sorting.CELLS_PER_TASK + 1)
            for most in (lines, self.load("%frame", Frame.THREADS)):
                tasks = self.value(f"call i64 @llvm.smin.i64(i64 {tasks}, i64 {most})")
            each = self.size(sorting_bytes(sort))
            values = (source, target, self.working(self.arithmetic("mul", tasks, each)), lines, length, count, tasks)
            symbol, kinds = sorting.sort_symbol(sort.dtype, sort.descending), sorting.PARAMETERS.values()
            self.declarations[f"declare void @{symbol}(ptr, {', '.join(kinds)})"] = None
            arguments = ", ".join(f"{kind} {value}" for kind, value in zip(kinds, values, strict=True))
            self.effect(f"call void @{symbol}(ptr %frame, {arguments})")

    def point(self, variable: Ref, address: str, size: str) -> None:
        self.store(f"ptr {address}", "%table", self.field(variable, Variable.ADDRESS))
        self.store(f"i64 {size}", "%table", self.field(variable, Variable.BYTES))

    def holds(self, condition: Ref) -> str:
        return self.value(f"icmp ne i8 {self.value(f'load i8, ptr {self.sized(condition, 1)}')}, 0")

    def loop(self, loop: control.While) -> None:
        most = None if loop.count is None else self.size(loop.count)
        counter, head, end = self.reserved(loop.trip, "8"), self.label(), self.label()
        self.effect(f"store i64 0, ptr {counter}")
        self.effect(f"br label %{head}")
        self.start(head)
        trip = self.value(f"load i64, ptr {counter}")
        going = self.value(f"icmp slt i64 {trip}, {most}") if most else "true"
        going = self.value(f"and i1 {going}, {self.holds(loop.condition)}") if loop.condition else going
        with self.when(going):
            if loop.condition or isinstance(loop.count, Ref):
                phase = self.value(f"urem i64 {trip}, {_TRIPS_PER_POLL}")
                with self.when(self.value(f"icmp eq i64 {phase}, {_TRIPS_PER_POLL - 1}")):
                    self.require(self.value("call i1 @ask(ptr %frame, ptr %table, i64 0, i64 0, i64 0)"))
            self.statements(loop.body, trip)
            self.effect(f"store i64 {self.value(f'add i64 {trip}, 1')}, ptr {counter}")
            self.effect(f"br label %{head}")
            self.start(end)

    def statements(self, statements: Sequence[Statement], trip: str = "") -> None:
        for statement in statements:
            self._known = {}
            match statement:
                case control.Run():
                    self.run(statement)
                case control.Bind():
                    self.bind(statement)
                case control.Copy(target, None):
                    self.reserved(target, "0")
                case control.Copy(target, Ref() as source, take=True):
                    both = (self.word("%table", self.field(name, Variable.ADDRESS)) for name in (target, source))
                    self.effect(f"call void @swap({', '.join(f'ptr {place}' for place in both)})")
                case control.Copy(target, Ref() as source):
                    self.append(target, source, "0")
                case control.Append(target, source):
                    self.append(target, source, self.load("%table", self.field(target, Variable.BYTES)))
                case control.Row():
                    self.row(statement, trip)
                case control.Sort():
                    self.sort(statement)
                case control.While():
                    self.loop(statement)
                case control.If(condition, then, otherwise):
                    taken = self.holds(condition)
                    for wanted, body in ((taken, then), (self.value(f"xor i1 {taken}, true"), otherwise)):
                        with self.when(wanted):
                            self.statements(body)
        self._known = {}

    def kernels_of(self, statement: Statement) -> int:
        if isinstance(statement, control.Run):
            return len(self.blocks[statement.block].kernels) - setup_count(self.blocks[statement.block])
        return int(isinstance(statement, control.While | control.If | control.Sort))

    def begin(self) -> None:
        """Gives the inputs their variables, and every size a value within its range."""
        for symbol in self.symbols:
            given = [each.name for each in symbols_for(self.entry)]
            value = self.load("%given_sizes", given.index(symbol.name)) if symbol.name in given else symbol.least
            self.store(f"i64 {value}", "%own", self.words[symbol.name])
        for number, port in enumerate(self.entry.inputs):
            self.point(port.tensor, self.load("%given", number, "ptr"), self.size(prod(port.shape) * port.dtype.size))
        self.store("i64 0", "%table", self.field(WORKING, Variable.BYTES))

    def outermost(self, statement: Statement, start: int) -> None:
        """A statement whose kernels are numbered from `start`. One that has none runs with the next kernel."""
        end = start + max(self.kernels_of(statement), 1)
        begun, unfinished = self.value(f"icmp sgt i64 %last, {start}"), self.value(f"icmp slt i64 %first, {end}")
        with self.when(self.value(f"and i1 {begun}, {unfinished}")):
            # Only the nests of an outermost block have their own lines in the table of ticks.
            self.store(f"i64 {'%ticks' if isinstance(statement, control.Run) else 0}", "%frame", Frame.NEST_TICKS)
            if isinstance(statement, control.Run):
                setups = setup_count(self.blocks[statement.block])
                first, last = (self.value(f"sub i64 {bound}, {start - setups}") for bound in ("%first", "%last"))
                self.run(statement, self.arithmetic("max", first, str(setups)), last)
            else:
                self.statements([statement])

    def _module(self, name: str) -> str:
        blocks = self.blocks.values()
        # The blocks use these words of the frame, and the host finds them as it left them.
        saved = {"own": Frame.ARENA, "given": Frame.PORTS, "given_sizes": Frame.SIZES, "constants": Frame.CONSTANTS}
        self.effect("%status = alloca i64")
        self.effect(f"%ports = alloca ptr, i64 {max(len(b.inputs) + len(b.outputs) for b in blocks) + 1}")
        self.effect(f"%sizes = alloca i64, i64 {max(len(block.sizes) for block in blocks) + 1}")
        for own, word in (*saved.items(), ("table", Frame.VARIABLES)):
            self.effect(f"%{own} = load ptr, ptr {self.word('%frame', word)}")
        self.effect(f"%ticks = load i64, ptr {self.word('%frame', Frame.NEST_TICKS)}")
        self.effect("store i64 0, ptr %status")
        self.store("ptr %ports", "%frame", Frame.PORTS)
        self.store("ptr %sizes", "%frame", Frame.SIZES)
        start = sum(map(setup_count, blocks))
        with self.when(self.value(f"icmp sle i64 %first, {start}")):
            self.begin()
        with self.when(self.value(f"icmp slt i64 %first, {start}")):
            for block in filter(setup_count, blocks):
                self.call(block, "0", str(setup_count(block)))
        for statement in self.entry.control:
            self.outermost(statement, start)
            start += self.kernels_of(statement)
        self.effect("br label %done")
        self.start("done")
        for own, word in saved.items():
            self.store(f"ptr %{own}", "%frame", word)
        self.store("i64 %ticks", "%frame", Frame.NEST_TICKS)
        self.effect(f"ret i64 {self.value('load i64, ptr %status')}")
        head = f"define i64 @{name}(ptr %frame, i64 %first, i64 %last) nounwind {{"
        return "\n".join([head, *self.lines, "}", ROUTINES, *self.declarations, ""])
