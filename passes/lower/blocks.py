"""Cuts an entry with control into blocks, which have none, and writes the statements that run them.

    a = f(x)                                   run("block 0", [x], [a])           a = f(x)
    n = measure(count(a))               ->     bind([n], [count])
    y = g(a), of n rows                        run("block 1", [a], [y])           y = g(a)

A node goes in the last block that can hold it, which keeps it beside its readers. Constants and views are not passed
between blocks: each block that reads one makes its own, so that weights are still packed, and views still cost nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import cast

from ocannlc.formats.ir import shaped
from ocannlc.formats.ir.calls import symbols_in
from ocannlc.formats.ir.control import bodies
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.bodies import Scope
from ocannlc.formats.ir.control.regions import Regions
from ocannlc.formats.ir.indexing.symbolic import Count, Symbol, formula, is_free, symbols_of
from ocannlc.formats.ir.program import Port, Requirement, Role, Shape, TensorType, Weight, leaf_types
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.shaped import Node
from ocannlc.passes.lower.roles import moved_by, widened_by


@dataclass(eq=False)
class _Block:
    """Its ports are tensors with their variables. It gains outputs as later blocks ask for them."""

    name: str
    nodes: list[Node]
    inputs: dict[Ref, Ref]
    outputs: dict[Ref, Ref] = field(default_factory=dict)


@dataclass
class _Nested:
    """A loop or a branch whose blocks may still gain outputs."""

    statement: control.While | control.If
    bodies: list["_Steps"]


_Steps = list[control.Statement | _Block | _Nested]


def _finished(steps: _Steps) -> tuple[control.Statement, ...]:
    def finish(step: control.Statement | _Block | _Nested) -> control.Statement:
        if isinstance(step, _Block):
            return control.Run(step.name, tuple(step.inputs.values()), tuple(step.outputs.values()))
        if not isinstance(step, _Nested):
            return step
        first, *second = map(_finished, step.bodies)
        if isinstance(step.statement, control.While):
            return replace(step.statement, body=first)
        return replace(step.statement, then=first, otherwise=second[0])

    return tuple(map(finish, steps))


class Outliner:
    """`fixed` are the weights that no call changes."""

    def __init__(self, entry: shaped.Entry, weights: Sequence[Weight], fixed: set[Ref]) -> None:
        self.entry, self.regions = entry, Regions(entry)
        self.types = leaf_types(weights, entry.inputs) | {n.name: TensorType(n.dtype, n.shape) for n in entry.nodes}
        self.namer, self.weights = Namer(self.types), {weight.tensor for weight in weights}
        self.positions = {node.name: number for number, node in enumerate(entry.nodes)}
        # The nodes that become stages, and among them those that each reader makes for itself.
        self.plain: dict[Ref, Node] = {}
        self.repeated: set[Ref] = set()
        self._classify(fixed)
        self.blocks: list[_Block] = []
        self.homes: dict[Ref, _Block] = {}
        # The variables of the inputs and of what control makes, and the body in which each variable is written.
        self.variables = {port.tensor: port.tensor for port in entry.inputs}
        self.writers: dict[Ref, Scope] = {}
        # The true shapes of the variables that pass into or out of a body.
        self.shapes: dict[Ref, Shape] = {}
        # For each carried or scanned tensor, the variable that it starts from.
        self.starts: dict[Ref, Ref] = {}
        self.read = {name for node in entry.nodes for name in shaped.operands(node.operation)}

    def _classify(self, fixed: set[Ref]) -> None:
        constants, weighty = set(fixed), set(self.weights)
        for node in self.entry.nodes:
            operation, sources = node.operation, shaped.operands(node.operation)
            if isinstance(operation, bodies.Entered) and operation.source in weighty:
                node, sources = replace(node, operation=shaped.Reshape(operation.source)), (operation.source,)
            elif isinstance(operation, bodies.Body) and not self._is_loop(node.name):
                node, sources = replace(node, operation=shaped.Constant(0)), ()
            elif isinstance(operation, shaped.Measure) and not self.regions.defines[node.name]:
                # It only checks a size, and so need not end a block. Two formulas need no block at all.
                self.plain |= {node.name: node} if self._number(operation.source) is None else {}
            if not isinstance(node.operation, shaped.Plain):
                continue
            self.plain[node.name] = node
            is_view = not isinstance(operation, shaped.Gather) and (moved_by(node) or widened_by(node, self.types))
            if constants.issuperset(sources) and not symbols_in(node):
                constants.add(node.name)
            if node.name in constants or (is_view and weighty.issuperset(sources) and not is_free(*node.shape)):
                weighty.add(node.name)
            if is_view or not sources or node.name in constants:
                self.repeated.add(node.name)

    def _is_loop(self, body: Ref) -> bool:
        return isinstance(self.regions.operations.get(self.regions.runners.get(body, body)), bodies.Repeat)

    def _unplaced(self, tensors: Iterable[Ref]) -> tuple[list[Node], list[Ref]]:
        """The nodes that a new block needs for these tensors, and the tensors that it must be given."""
        found, given, pending = dict[Ref, Node](), dict[Ref, None](), list(tensors)
        while pending:
            if (name := pending.pop()) in found or name in self.weights:
                continue
            if name in self.plain and name not in self.homes:
                found[name] = self.plain[name]
                pending += shaped.operands(found[name].operation)
            else:
                given[name] = None
        return sorted(found.values(), key=lambda node: self.positions[node.name]), list(given)

    def _block(self, tensors: Iterable[Ref], scope: Scope, steps: _Steps) -> _Block:
        nodes, given = self._unplaced(tensors)
        inputs = dict(zip(given, self._stored(given, scope, steps), strict=True))
        block = _Block(f"{self.entry.name} block {len(self.blocks)}", nodes, inputs)
        self.homes.update((node.name, block) for node in nodes if node.name not in self.repeated)
        self.blocks.append(block)
        steps.append(block)
        return block

    def _output(self, block: _Block, tensor: Ref, scope: Scope) -> Ref:
        if tensor not in block.outputs:
            block.outputs[tensor] = self.namer(f"{tensor}_kept")
            self.writers[block.outputs[tensor]] = scope
        return block.outputs[tensor]

    def _same_cells(self, tensor: Ref) -> Ref:
        """The earliest tensor that has these cells in this order."""
        while (node := self.regions.nodes.get(tensor)) and isinstance(node.operation, shaped.Reshape | bodies.Entered):
            tensor = node.operation.source
        return tensor

    def _variable(self, tensor: Ref) -> Ref:
        """The variable of a tensor that has been computed."""
        tensor = self._same_cells(tensor)
        if tensor in self.variables:
            return self.variables[tensor]
        return self._output(self.homes[tensor], tensor, self.regions.scopes[tensor])

    def _stored(self, tensors: Sequence[Ref], scope: Scope, steps: _Steps, also: Sequence[Ref] = ()) -> list[Ref]:
        """The variables of these tensors. What is missing of them, and `also` of those, is computed in a new block."""
        sources = list(map(self._same_cells, tensors))
        missing = [name for name in (*sources, *also) if name not in self.variables and name not in self.homes]
        block = self._block(missing, scope, steps) if missing else None
        return [self._output(block, x, scope) if block and x in missing else self._variable(x) for x in sources]

    def _read_by_bodies(self, runner: Ref, scope: Scope) -> list[Ref]:
        """What a loop's or a branch's bodies read of this scope, and cannot make for themselves."""
        found, seen, pending = [], set(), sorted(self.regions.before[runner])
        while pending:
            if (name := pending.pop()) in seen or name not in self.plain:
                continue
            seen.add(name)
            if name in self.repeated:
                pending += shaped.operands(self.plain[name].operation)
            elif self.regions.scopes[name] == scope:
                found.append(name)
        return found

    def _number(self, tensor: Ref) -> Count | None:
        """The value of an i64 scalar, if it needs no computing."""
        match self.regions.nodes.get(self._same_cells(tensor)):
            case Node(operation=shaped.Constant(value)):
                return cast(Count, value)
        return None

    def steps_of(self, scope: Scope, ends: Sequence[Ref]) -> tuple[_Steps, list[Ref]]:
        """The steps of a body, and the variables of the tensors that it `ends` with."""
        steps, unread = self._control_of(scope)
        return steps, self._stored(ends, scope, steps, unread)

    def _control_of(self, scope: Scope) -> tuple[_Steps, list[Ref]]:
        """The steps up to a body's last control, and the nodes that nothing reads, which may still fail a call."""
        steps: _Steps = []
        for node in self.regions.order[scope]:
            if node.name not in self.plain:
                self._add(node, scope, steps)
        own = (node.name for node in self.regions.order[scope] if node.name in self.plain)
        return steps, [name for name in own if name not in self.read and name not in self.repeated]

    def _add(self, node: Node, scope: Scope, steps: _Steps) -> None:
        match operation := node.operation:
            case shaped.Measure(source, size, origin):
                value = self._number(source)
                values = (self._stored([source], scope, steps)[0] if value is None else value,)
                steps.append(self._bind(node.name, (size,), values, origin))
            case shaped.Sort(source, descending):
                (cells,), kind = self._stored([source], scope, steps), self.types[source]
                lines, length = prod(kind.shape[:-1]), kind.shape[-1]
                target = self._written(node.name, scope)
                steps.append(control.Sort(target, cells, kind.dtype, lines, length, node.shape[-1], descending))
            case bodies.Repeat():
                self._loop(node.name, operation, scope, steps)
            case bodies.Branch():
                self._branch(node.name, operation, scope, steps)
            case bodies.Scanned(_, source, reverse):
                size, origin = self.types[node.name].bytes, self.regions.origin(node.name)
                self.variables[node.name] = node.name
                steps.append(
                    control.Row(node.name, self.starts[node.name], self.types[source].shape[0], size, origin, reverse)
                )
            case bodies.Carried() | bodies.Final() | bodies.Stacked() | bodies.Chosen():
                pairs = zip(node.shape, self.shapes[node.name], strict=True)
                if differing := [(stated, true) for stated, true in pairs if stated != true]:
                    sizes, true = zip(*differing, strict=True)
                    steps.append(self._bind(node.name, sizes, true, self.regions.origin(node.name)))

    def _written(self, tensor: Ref, scope: Scope) -> Ref:
        self.variables[tensor], self.writers[tensor] = tensor, scope
        return tensor

    def _bind(self, node: Ref, sizes: Shape, values: tuple[Count | Ref, ...], origin: str) -> control.Bind:
        defines = tuple(symbol.name for symbol in self.regions.defines[node])
        return control.Bind(sizes, values, defines, origin, tuple(self.regions.demands[node]))

    def _true_shape(self, tensor: Ref, *shapes: Shape) -> Shape:
        """Where these shapes differ, a size of its own holds whichever applies."""
        self.shapes[tensor] = tuple(
            first if all(other == first for other in others) else formula(Symbol(f"{tensor}#true{axis}", decided=1))
            for axis, (first, *others) in enumerate(zip(*shapes, strict=True))
        )
        return self.shapes[tensor]

    def _assigned(self, pairs: Iterable[tuple[Shape, Shape]], origin: str) -> _Steps:
        """Gives each true shape the sizes of the shape beside it."""
        changed = {held: new for pair in pairs for held, new in zip(*pair, strict=True) if held != new}
        names = tuple(symbol.name for symbol in symbols_of(*changed))
        return [control.Bind(tuple(changed), tuple(changed.values()), names, origin)] if changed else []

    def _copies(self, targets: Sequence[Ref], sources: Sequence[Ref], scope: Scope) -> _Steps:
        """At the end of a body, whose own variables can give up their memory."""
        pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target != source]
        # One target may be another's source, as when two states swap.
        saved = {source: self.namer(f"{source}_old") for _, source in pairs if source in dict(pairs)}
        steps: _Steps = [control.Copy(copy, source) for source, copy in saved.items()]
        for number, (target, source) in enumerate(pairs, 1):
            is_spare = self.writers.get(source) == scope and all(source != later for _, later in pairs[number:])
            steps.append(control.Copy(target, saved.get(source, source), take=is_spare))
        return steps

    def _loop(self, name: Ref, loop: bodies.Repeat, scope: Scope, steps: _Steps) -> None:
        regions, types, origin = self.regions, self.types, self.regions.origin(name)
        state, stacks = dict(loop.carried), regions.stacks(name)
        openings = {
            node.name: shaped.operands(node.operation)[1]
            for node in regions.order[loop.body]
            if isinstance(node.operation, bodies.Carried | bodies.Scanned)
        }
        count: Count | Ref | None = self._number(loop.count) if loop.count else None
        counted = [loop.count] if loop.count and count is None else []
        given = self._stored([*openings.values(), *counted], scope, steps, self._read_by_bodies(name, scope))
        self.starts.update(zip(openings, given, strict=False))
        self.variables[loop.body] = self.variables[name] = loop.body
        for old, new in state.items():
            self._true_shape(old, types[old].shape, types[openings[old]].shape, types[new].shape)
            steps.append(control.Copy(self._written(old, scope), self.starts[old]))
        steps += self._assigned(((self.shapes[old], types[openings[old]].shape) for old in state), origin)
        body, ends = self.steps_of(loop.body, [*state.values(), *(stacked.source for _, stacked in stacks)])
        for (node, stacked), row in zip(stacks, ends[len(state) :], strict=True):
            before, each_trip = self._stack_sizes(node, stacked, origin)
            steps += [control.Copy(self._written(node.name, scope)), *before]
            body += [control.Append(node.name, row), *each_trip]
        body += self._assigned(((self.shapes[old], types[new].shape) for old, new in state.items()), origin)
        body += self._copies(list(state), ends[: len(state)], loop.body)
        steps.append(_Nested(control.While(loop.body, (), given[-1] if counted else count, loop.condition), [body]))
        for node in regions.results[name]:
            if isinstance(final := node.operation, bodies.Final):
                self.variables[node.name], self.shapes[node.name] = final.carried, self.shapes[final.carried]

    def _stack_sizes(self, node: Node, stacked: bodies.Stacked, origin: str) -> tuple[_Steps, _Steps]:
        """What keeps a stack's true shape, before its loop and in each trip. Its rows must all have one shape."""
        row = self.types[stacked.source].shape
        true = self._true_shape(node.name, node.shape, (-1,) if stacked.joined else (node.shape[0], *row))
        if stacked.joined:
            return self._assigned([(true, (0,))], origin), self._assigned([(true, (true[0] + row[0],))], origin)
        if not (sizes := {held: size for held, size in zip(true[1:], row, strict=True) if held != size}):
            return [], []
        seen = formula(Symbol(f"{node.name}#seen", most=1, decided=1))
        same = tuple(Requirement(seen * held, seen * size, True, origin) for held, size in sizes.items())
        before = self._assigned([((seen, *sizes), (0,) * (len(sizes) + 1))], origin)
        after = self._assigned([((seen, *sizes), (1, *sizes.values()))], origin)
        return before, [control.Bind((), (), (), origin, same), *after]

    def _branch(self, name: Ref, branch: bodies.Branch, scope: Scope, steps: _Steps) -> None:
        results, origin = self.regions.results[name], self.regions.origin(name)
        (self.variables[name],) = self._stored([branch.condition], scope, steps, self._read_by_bodies(name, scope))
        sources = [shaped.operands(node.operation)[1:] for node in results]
        for node, pair in zip(results, sources, strict=True):
            self._true_shape(self._written(node.name, scope), node.shape, *(self.types[x].shape for x in pair))
        sides = []
        for side, body in enumerate(bodies.bodies_of(branch)):
            own, ends = self.steps_of(body, [pair[side] for pair in sources])
            shapes = (
                (self.shapes[n.name], self.types[pair[side]].shape) for n, pair in zip(results, sources, strict=True)
            )
            sides.append(own + self._assigned(shapes, origin) + self._copies([n.name for n in results], ends, body))
        steps.append(_Nested(control.If(self.variables[name], (), ()), sides))

    def outlined(self) -> tuple[tuple[control.Statement, ...], tuple[Port, ...], list[shaped.Entry]]:
        """The statements, the entry's outputs as their variables, and the blocks. The last gives the results."""
        entry, (steps, unread) = self.entry, self._control_of(None)
        last = self._block(
            [*(end.tensor for ends in (entry.outputs, entry.updates) for end in ends), *unread], None, steps
        )
        outputs = tuple(replace(port, tensor=self.namer(f"{port.tensor}_result")) for port in entry.outputs)

        def ports(tensors: Iterable[Ref]) -> tuple[Port, ...]:
            return tuple(Port(str(x), x, self.types[x].dtype, self.types[x].shape, "") for x in tensors)

        blocks = [
            shaped.Entry(b.name, ports(b.inputs), tuple(b.nodes), ports(b.outputs), role=Role.BLOCK)
            for b in self.blocks
        ]
        blocks[-1] = replace(blocks[-1], outputs=entry.outputs, updates=entry.updates)
        final = control.Run(last.name, tuple(last.inputs.values()), tuple(port.tensor for port in outputs))
        return (*_finished(steps[:-1]), final), outputs, blocks
